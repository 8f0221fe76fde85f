"""Sparse attention. `api.py` has the op, `fwd*.py` and `bwd*.py` its kernels, and `*_sm90.py` the Gluon for Hopper."""
