"""Nodes and weights for integrals over the random effects."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from .._simd.lanes import WIDTH, aligned
from .._typing import Floats


@lru_cache(maxsize=64)
def gauss_hermite(nodes: tuple[int, ...]) -> tuple[Floats, Floats]:
    """Return a tensor grid, shape (points, len(nodes)), and its log weights."""
    axes = [np.polynomial.hermite_e.hermegauss(n) for n in nodes]
    points = np.meshgrid(*(x for x, _ in axes), indexing="ij")
    weights = np.meshgrid(*(np.log(w / w.sum()) for _, w in axes), indexing="ij")
    return np.stack(points, axis=-1).reshape(-1, len(nodes)), np.sum(weights, axis=0).ravel()


@lru_cache(maxsize=8)
def sobol(draws: int, dimensions: int, seed: int) -> Floats:
    """Return scrambled Sobol' points, shape (draws, dimensions, WIDTH), each lane its own.

    Mirrored and rescaled, they integrate cubics exactly, so the error comes only from how far
    the integrand is from normal. Separate scrambles keep subjects' errors from adding up.
    """
    from scipy.stats import qmc

    lanes = []
    for rng in np.random.default_rng(seed).spawn(WIDTH):
        half = ndtri(qmc.Sobol(dimensions, rng=rng).random(draws // 2) + 2.0**-31)
        variances, axes = np.linalg.eigh(half.T @ half / len(half))
        half = half @ (axes / np.sqrt(variances)) @ axes.T
        lanes.append(np.vstack([half, -half]))
    return np.stack(lanes, axis=-1)


class Nodes(NamedTuple):
    """A rule as the kernel takes it. See `kernel.integrate`."""

    points: Floats  # (nodes, r, WIDTH)
    log_weights: Floats
    tolerance: float
    rotated: bool = False
    guided: bool = False  # placed by each family's guide, not by its density
    is_warm: bool = False  # see `Blocks.keep_modes`
    corrections: Floats = np.empty((0, WIDTH))  # (nodes, WIDTH), added to the log weights
    entry: Nodes | None = None  # for the probability of entering, if it has its own


def in_every_lane(points: Floats) -> Floats:
    out = aligned(points.size)
    out[:] = points.reshape(-1, 1)
    return out.reshape(*points.shape, WIDTH)
