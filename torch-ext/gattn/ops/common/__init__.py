"""The kernels and the reference that the delta rules share. DSA's expanded form borrows two `_sm90` helpers."""
