"""Risks and trajectories, from a design and draws."""
