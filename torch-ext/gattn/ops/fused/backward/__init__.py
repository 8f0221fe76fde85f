"""The delta rules' backward for Hopper. `launches.py` has the order of its kernels."""
