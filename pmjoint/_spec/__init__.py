"""What users write to specify a model. It knows nothing of any data."""
