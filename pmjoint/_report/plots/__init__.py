"""Every picture. Each function returns a matplotlib figure."""
