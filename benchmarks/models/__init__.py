"""One-layer DSA models in transformers, stock against kernelized."""
