"""Sparse attention: `api.py` has the op, and the other files a kernel each, or a part of Hopper's."""
