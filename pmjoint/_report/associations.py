"""A hazard ratio as a function of one association."""

from typing import Any

import numpy as np
import pandas as pd

from .._errors import SpecificationError, suggest
from .._inference.posterior import Posterior
from .._kernel.shard import Shard
from .._model import slots
from .._model.coefficients import Source
from .._model.curves import ASSOCIATION
from .._model.hazard import HazardModel
from .._model.records import Records
from .._model.rows import Rows, Term, factors
from .._model.trajectory import Trajectory
from .._typing import Floats
from .table import Estimates

_SUBJECTS = 100  # over whom interactions are averaged


def _names(cause: HazardModel, records: Records) -> dict[str, Source]:
    """Name a hazard's associations as its formula writes them."""
    sources = records.design.sources
    found: dict[str, Source] = {}
    for text, tree in cause.formulas["terms"].special.items():
        if not text.startswith("shared"):
            own = sources.in_curve(text, tree)[1]
            found |= {name.removeprefix(ASSOCIATION): source for name, source in own.items()}
    return {name: source for name, source in found.items() if source in cause.sources}


def hazard_ratio_curve(
    posterior: Posterior, draws: Floats, association: str, values: Any, reference: float | None
) -> Estimates:
    """Each subject's terms are taken at the end of follow-up, and the log ratios are averaged."""
    records, design = posterior.model.records, posterior.model.design
    design.require("hazards")
    classes = np.zeros(len(records.cohort), np.intp)
    if records.is_mixture:
        shares = posterior.class_shares(posterior.params.mean(axis=(0, 1)))
        # Even numbers in order of follow-up deal the subjects into classes by their probabilities.
        uniform = np.argsort(np.argsort(records.outcomes.end)) * 0.618034 % 1
        classes = (shares.cumsum(axis=1)[:, :-1] < uniform[:, None]).sum(axis=1)
        records = records.in_classes(classes)
    cohort, end, params = records.cohort, records.outcomes.end, posterior.params.mean(axis=(0, 1))
    subject = np.lexsort([end, classes])[:: len(end) // _SUBJECTS + 1]
    effects = posterior.pointwise.by_subject(Shard.means, params)[subject]
    named = {cause: _names(cause, records) for cause in design.causes.values()}
    known = {
        name.replace(" ", ""): source for own in named.values() for name, source in own.items()
    }
    if (wanted := known.get(association.replace(" ", ""))) is None:
        raise SpecificationError(f"No hazard has {association!r}. {suggest(association, known)}")

    def estimated(source: Source) -> Floats:
        if source.effect is not None:
            return effects[:, source.effect]
        p = design.sources.predictors[source.link.marker]
        rows = Trajectory(p, cohort, design.horizon).rows(source.link, subject, end[subject])
        terms = p.terms(cohort, subject, rows, design.layout.one)
        return Rows(slots.FAMILY, np.arange(len(subject)), tuple(terms)).predictor(
            factors(params), effects
        )

    low, middle, high = np.quantile(estimated(wanted), [0.025, 0.5, 0.975])
    grid = (
        np.linspace(low, high, 41) if values is None else pd.to_numeric(np.ravel(values), "coerce")
    )
    if (
        not (reference is None or pd.api.types.is_number(reference))
        or not np.isfinite([*grid, reference or 0]).all()
    ):
        raise SpecificationError("`values` are numbers, and `reference` is one.")
    points, frames = np.r_[middle if reference is None else reference, grid], []
    parts = []
    who, draws, one = (
        np.tile(np.arange(len(subject)), len(points)),
        factors(draws),
        design.layout.one,
    )
    for cause in (cause for cause, own in named.items() if wanted in own.values()):
        formula = cause.formulas["terms"]
        frame = formula.frame(cohort, subject[who], end[subject][who], True)
        columns = formula.evaluate(frame, cohort.ids[subject[who]])
        held = {source: estimated(source)[who] for source in named[cause].values()}
        held[wanted] = np.repeat(points, len(subject))
        terms = [
            Term(slots.OFFSET, columns[:, c.column] * held[wanted], position, one)
            for position, c in zip(cause.coef, cause.coefficients, strict=True)
            if c.link and Source(c.link, c.effect) == wanted
        ]
        inputs = {source: [Term(slots.OFFSET, x, one, one)] for source, x in held.items()}
        curve = cause.curve(frame, columns, inputs.__getitem__)
        log_hazard = Rows(slots.EVENT, who, tuple(terms), curve=curve).predictor(draws, effects)
        means = log_hazard.reshape(len(draws), len(points), -1).mean(axis=2)
        parts.append(np.exp(means[:, 1:] - means[:, :1]))
        frames.append(pd.DataFrame({"cause": cause.name, "value": grid}))
    keys, extras = (
        pd.concat(frames, ignore_index=True),
        {"label": association, "reference": points[0]},
    )
    return Estimates(keys, np.hstack(parts), "estimates.association", extras, "median")
