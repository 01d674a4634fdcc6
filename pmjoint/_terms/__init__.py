"""What a model is made of: formulas, families, baselines, associations and effects."""
