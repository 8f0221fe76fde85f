"""Every op under several releases of Triton, or from several checkouts, timed in turns."""
