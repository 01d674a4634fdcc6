"""Studies drawn from a model."""
