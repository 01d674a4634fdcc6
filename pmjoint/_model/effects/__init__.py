"""The distributions of the random effects."""
