"""Importance sampling of the standard normal variables behind a person's random effects."""

from dataclasses import dataclass

import numpy as np
from scipy import special, stats

PILOT_POINTS = 512
MOST_ROUNDS = 60
LEAST_SHARE = 0.3  # of the points, that tempering keeps as the effective sample
LOGISTIC_SCALE = 0.6  # gives an sd of 1.09


@dataclass(frozen=True)
class Proposal:
    """A linear map of independent logistic variables, whose tails are longer than a normal's."""

    centre: np.ndarray
    factor: np.ndarray  # lower triangular

    @classmethod
    def of_prior(cls, dimension, spread=1.0):
        return cls(np.zeros(dimension), spread * np.eye(dimension))

    def draw(self, rng, size):
        """Scrambled Sobol points (size, dimension), and the log of the prior over the proposal."""
        sobol = stats.qmc.Sobol(len(self.centre), seed=rng)
        uniform = sobol.random_base2(int(np.ceil(np.log2(size))))[:size] + 2.0**-31  # never 0
        factor = LOGISTIC_SCALE * self.factor
        normals = self.centre + special.logit(uniform) @ factor.T
        log_proposal = np.log(uniform * (1 - uniform)).sum(axis=1) - np.log(np.diag(factor)).sum()
        return normals, -(normals**2).sum(axis=1) / 2 - log_proposal


def effective_share(log_weights):
    return 1 / (special.softmax(log_weights) ** 2).sum() / len(log_weights)


def adapt(rng, dimension, log_likelihood):
    """A proposal with the posterior's moments, by adaptive importance sampling.

    While the weights are very uneven they are tempered, so the proposal moves there in steps.
    """
    proposal, untempered = Proposal.of_prior(dimension), 0
    for _ in range(MOST_ROUNDS):
        normals, log_weights = proposal.draw(rng, PILOT_POINTS)
        log_weights += log_likelihood(normals)
        untempered += effective_share(log_weights) >= LEAST_SHARE
        while effective_share(log_weights) < LEAST_SHARE and np.ptp(log_weights) > 1:
            log_weights *= 0.7
        weights = special.softmax(log_weights)
        covariance = np.atleast_2d(np.cov(normals.T, aweights=weights))
        proposal = Proposal(weights @ normals, np.linalg.cholesky(covariance))
        if untempered == 2:
            break
    return proposal
