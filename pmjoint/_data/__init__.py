"""Checks users' tables, and looks covariates up at (subject, time)."""
