"""The families, baselines and associations that a model is made of."""
