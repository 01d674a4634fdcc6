"""Starting points for a mixture, whose posterior has many modes."""

import warnings
from collections.abc import Iterator

import numpy as np
from scipy.cluster.vq import kmeans2

from .._terms.effects import DiscreteEffects
from .._typing import Floats

STARTS = 30


def support_starts(effects: DiscreteEffects, means: Floats) -> Iterator[tuple[Floats, Floats]]:
    """Yield points (k, q) and weights, from clusters of subjects' `means` under normal effects.

    The starts vary in the metric, and in how far k-means has gone from its random seeds.
    """
    rng, basis = np.random.default_rng(0), effects.scales.basis
    centred = np.linalg.solve(basis, means.T).T
    for start in range(STARTS):
        unit = centred.std(axis=0) * np.exp(rng.normal(size=effects.q) * (start > 1) / 2) + 1e-300
        data = centred / unit + 1e-3 * rng.normal(size=centred.shape)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # an empty cluster keeps its seed, which serves
            points, labels = kmeans2(data, effects.k, 1 if start % 2 else 10, minit="++", rng=rng)
        counts = np.bincount(labels, minlength=effects.k) + 1.0
        yield points * unit @ basis.T, counts / counts.sum()
