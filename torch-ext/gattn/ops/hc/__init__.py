"""Hyper-connections (arXiv:2409.19606), in their manifold-constrained form, mHC (arXiv:2512.24880).

The kernels are memory-bound, so what counts is the number of passes over the residual streams x [T, n, D]. In them
T is the number of tokens, N of streams and R of fn's rows. BT, BN, BD and BR are the tile sizes along T, N, D and R.
"""

from .head import hc_head
from .post import hc_post
from .post_pre import hc_post_pre
from .pre import hc_pre

__all__ = ["hc_head", "hc_post", "hc_post_pre", "hc_pre"]
