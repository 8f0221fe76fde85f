"""`self_check`: whether the kernels are right on this card, under this Triton."""

from .run import self_check

__all__ = ["self_check"]
