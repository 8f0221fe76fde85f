"""A decode step of a mixture of experts. Only the layers call it."""
