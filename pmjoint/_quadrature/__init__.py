"""Rules for integrals over the random effects and over time."""
