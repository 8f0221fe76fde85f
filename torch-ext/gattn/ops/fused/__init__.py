"""The delta rules' fused kernels for Hopper. `kernel_sm90.py` has the forward's design, and `backward/` the rest."""
