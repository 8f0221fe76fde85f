"""Layers for hyper-connections."""
