"""The numba back end: the integral over the random effects, and its gradient."""
