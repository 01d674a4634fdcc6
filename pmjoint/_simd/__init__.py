"""Compilation, and a number type that holds sixteen subjects at once."""
