"""Draws parameters from the prior."""

import numpy as np

from .._errors import check_count
from .._inference.bound import BoundModel
from .._typing import Floats, Seed

FEWEST_STUDIES = 100  # simulated in a predictive check; with fewer, no p could reach 0.01


def prior_draws(model: BoundModel, draws: int, seed: Seed) -> Floats:
    """Draw parameters for a predictive check from the prior, shape (studies, parameters)."""
    check_count("draws", draws, 2, 10_000)
    rng = np.random.default_rng(seed)
    return model.priors.draw_parameters(model.design, rng, max(draws, FEWEST_STUDIES))
