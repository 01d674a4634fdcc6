"""Whether a model fits, and how well it predicts."""
