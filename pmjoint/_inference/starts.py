"""Where to search from, in a model with latent classes."""

from collections.abc import Iterator

import numpy as np

from .._model.clusters import clusters
from .._model.records import Records
from .._typing import Floats

_STARTS_A_CLASS = 6  # beyond the first
_SUBJECTS = 500  # on whom a cluster's trajectory is matched
_NOISE = 3.0  # standard errors, by which hazards and all else differ among the starts
_WITHIN = 0.8  # the share of each effect's sd that is left within a class


def class_starts(
    records: Records, params: Floats, covariance: Floats, means: Floats
) -> Iterator[Floats]:
    """Yield parameters, given those of a fit with arbitrary classes, and its subjects' `means`."""
    design, rng = records.design, np.random.default_rng(0)
    membership, head = design.membership, design.n_regression
    assert membership is not None
    subject = np.arange(0, len(records.cohort), len(records.cohort) // _SUBJECTS + 1)
    entry, end = records.outcomes.entry[subject], records.outcomes.end[subject]
    time = entry + (end - entry) * rng.random(len(subject))
    rows = {
        name: [p.split(p.design(each.cohort, subject, time))[:2] for each in records.classes]
        for name, p in design.sources.predictors.items()
    }
    odds = membership.formulas["terms"].rows(records.cohort, subject, entry)
    level = np.linalg.lstsq(odds, np.ones(len(subject)))[0]
    coef, sds = (
        design.regression_coefficients,
        design.effects.covariance_index(len(params))[: design.effects.q],
    )
    levels = [i for c in design.causes.values() for at in c.baseline_index for i in at[:1]]
    varied = np.setdiff1d(np.r_[coef, levels], membership.coef).astype(np.intp)
    variances, axes = np.linalg.eigh(covariance[np.ix_(varied, varied)])
    count = _STARTS_A_CLASS * (membership.k - 1)
    for centres, weights in clusters(means, design.effects.scales.basis, membership.k, count):
        start = params.copy()
        start[varied] += (
            _NOISE * axes @ (np.sqrt(np.maximum(variances, 0)) * rng.normal(size=len(varied)))
        )
        for name, p in design.sources.predictors.items():
            shifts = [
                z @ centre[p.effects] for (_, z), centre in zip(rows[name], centres, strict=True)
            ]
            start[p.coef] += np.linalg.lstsq(
                np.vstack([x for x, _ in rows[name]]), np.concatenate(shifts)
            )[0]
        start[membership.by_class] = np.log(weights[1:, None] / weights[0]) * level
        start[sds[sds >= head]] *= _WITHIN
        yield start
