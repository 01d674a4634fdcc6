"""The mode, the choice of rules, sampling and maximum likelihood."""
