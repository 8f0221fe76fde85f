"""The kernels and the reference that the delta rules share."""
