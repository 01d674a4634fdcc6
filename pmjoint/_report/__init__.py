"""Tables, plots, printed summaries and ArviZ's tree."""
