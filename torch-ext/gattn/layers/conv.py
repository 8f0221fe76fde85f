"""Where pickled models look for the convolution's hook layers."""

from .delta.conv import causal_conv1d_fn, causal_conv1d_forward, causal_conv1d_update

__all__ = ["causal_conv1d_fn", "causal_conv1d_forward", "causal_conv1d_update"]
