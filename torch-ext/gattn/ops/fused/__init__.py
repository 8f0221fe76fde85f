"""The delta rules' fused forward for Hopper. `kernel_sm90.py` has the design."""
