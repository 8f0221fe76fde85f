"""The gated RMS norm that comes after a delta rule."""

from .api import rms_norm_gated

__all__ = ["rms_norm_gated"]
