"""What users get from a model or a fit: tables, checks, predictions, plots and files."""
