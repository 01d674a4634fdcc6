"""Draws parameters from the prior."""

import numpy as np

from .._errors import check_count
from .._inference.bound import BoundModel
from .._typing import Floats, Seed


def prior_draws(model: BoundModel, draws: int, seed: Seed) -> Floats:
    """Draw parameters from the prior, shape (draws, parameters)."""
    check_count("draws", draws, 2, 10_000)
    return model.priors.draw_parameters(model.design, np.random.default_rng(seed), draws)
