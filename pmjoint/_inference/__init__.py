"""From a likelihood and priors to estimates and draws."""
