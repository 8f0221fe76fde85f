"""The short causal depthwise convolution in front of a delta rule."""

from .api import causal_conv1d
from .update import causal_conv1d_update

__all__ = ["causal_conv1d", "causal_conv1d_update"]
