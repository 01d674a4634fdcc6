"""Clusters of subjects' effects, from which the search for a mixture's modes starts."""

import warnings
from collections.abc import Iterator

import numpy as np

from .._typing import Floats


def clusters(means: Floats, basis: Floats, k: int, count: int) -> Iterator[tuple[Floats, Floats]]:
    """Yield `count` sets of k centres, shape (k, q), each with their weights.

    They vary in the metric, and in how far k-means has gone from its seeds.
    """
    from scipy.cluster.vq import kmeans2  # slow to import

    rng, q = np.random.default_rng(0), means.shape[1]
    centred = np.linalg.solve(basis, means.T).T
    for start in range(count):
        if not q:
            yield np.empty((k, 0)), rng.dirichlet(np.full(k, 3.0))
            continue
        unit = centred.std(axis=0) * np.exp(rng.normal(size=q) * (start > 1) / 2) + 1e-300
        data = centred / unit + 1e-3 * rng.normal(size=centred.shape)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # an empty cluster keeps its seed, which serves
            points, labels = kmeans2(data, k, 1 if start % 2 else 10, minit="++", rng=rng)
        counts = np.bincount(labels, minlength=k) + 1.0
        yield points * unit @ basis.T, counts / counts.sum()
