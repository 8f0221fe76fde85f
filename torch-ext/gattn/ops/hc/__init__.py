"""Hyper-connections (arXiv:2409.19606), in their manifold-constrained form (arXiv:2512.24880)."""

from .head import hc_head
from .post import hc_post
from .post_pre import hc_post_pre
from .pre import hc_pre

__all__ = ["hc_head", "hc_post", "hc_post_pre", "hc_pre"]
