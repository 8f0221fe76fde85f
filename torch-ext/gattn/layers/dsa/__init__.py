"""Layers for DSA's indexers and attention. None of them builds anything of size queries × keys."""
