"""A specification with what it learned from a study, and the rows that it makes."""
