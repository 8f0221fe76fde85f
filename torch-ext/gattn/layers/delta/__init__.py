"""Layers for the delta rules, and for the convolution and the norm around them."""
