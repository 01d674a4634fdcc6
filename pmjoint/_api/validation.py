"""Cross-validation by subject."""

import warnings
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from .._check import scores
from .._check.alignment import PANEL, align
from .._check.measures import Scores
from .._check.windows import Predictions
from .._errors import ConvergenceWarning, check_count
from .._inference.diagnostics import evenly_spaced
from .._inference.sampling import Options
from .._predict import assumed
from .._progress import waiting
from .._spec.assume import Assume, read_assumptions
from .._typing import Seed
from .model import JointModel

_DRAWS = 400  # of each fold's posterior, over which a mean risk is taken


@waiting("Fitting each fold")
def cross_validate(
    model: JointModel,
    *,
    landmark: Any,
    horizon: Any,
    folds: int = 5,
    executor: Executor | None = None,
    random_seed: Seed = 0,
    ci_prob: float = 0.95,
    censoring: str = "cox",
    assume: Assume | None = None,
    formulation: str = "auto",
    draws: int | None = None,
    tune: int | None = None,
    chains: int | None = None,
    cores: int | None = None,
    progressbar: bool = False,
) -> Scores:
    """Score risks that were each predicted by a fit to the other folds of subjects.

    Each fold learns its own knots and prior scales. The folds hold even shares of each outcome,
    and their predictions are scored together, as in `Fit.score`.

    Parameters
    ----------
    censoring, assume
        As for `Fit.score`.
    executor : concurrent.futures.Executor, optional
        Runs the folds, such as `distributed.Client().get_executor()`.
    formulation, draws, tune, chains, cores, progressbar
        As for `JointModel.fit`.
    """
    ids, rng = model.study.ids, np.random.default_rng(random_seed)
    check_count("folds", folds, 2, len(ids))
    scores.windows(landmark, horizon)
    uses_cox, assume = scores.read_censoring(censoring), read_assumptions(assume)
    assumed.refuse_unread([model._design], assume)
    # A held-out value may lie far from the other folds', but it is the study's own.
    assume = replace(assume, outside_range=True)
    order = np.lexsort([rng.random(len(ids)), model._bound.records.outcomes.cause])
    held_out = [ids[order[fold::folds]] for fold in range(folds)]
    options = [
        Options(draws, tune, chains, cores, None, int(seed), progressbar)
        for seed in rng.integers(2**63, size=folds)
    ]
    panel = ids[order[evenly_spaced(len(ids), PANEL)]]
    task = partial(_fold, model, landmark, horizon, assume, formulation, panel)
    results = list((executor.map if executor else map)(task, held_out, options))
    for fold, (_, problems) in enumerate(results, 1):
        if problems:
            warnings.warn(f"In fold {fold}: {' '.join(problems)}", ConvergenceWarning, stacklevel=2)
    pooled = [
        _pooled(parts, held_out, panel)
        for parts in zip(*(predictions for predictions, _ in results), strict=True)
    ]
    return scores.score(pooled, model._bound.records, uses_cox, f"{folds}-fold", ci_prob)


def _pooled(
    parts: tuple[Predictions, ...], held_out: list[pd.Index], panel: pd.Index
) -> Predictions:
    """Join the folds' predictions for those whom they held out. Each also predicted the `panel`."""
    panels = [part.risk[pd.Index(part.ids).isin(panel)] for part in parts]
    common, kept = np.mean(panels, axis=0), []
    for part, ids, own in zip(parts, held_out, panels, strict=True):
        part = part.take(pd.Index(part.ids).isin(ids))
        columns = zip(part.risk.T, own.T[:, None], common.T, strict=True)
        kept.append(part._replace(aligned=np.transpose([align(*each) for each in columns])))
    return Predictions(*kept[0][:3], *map(np.concatenate, list(zip(*kept, strict=True))[3:]))


def _fold(
    model: JointModel,
    landmark: Any,
    horizon: Any,
    assume: Assume,
    formulation: str,
    panel: pd.Index,
    held_out: pd.Index,
    options: Options,
) -> tuple[list[Predictions], list[str]]:
    study = model.study
    trained = model.with_study(study.select(study.ids.difference(held_out)))
    fit, run = trained._sample(formulation, None, options)
    if run.chains.interrupted:
        raise run.chains.error or KeyboardInterrupt
    held = model._bound.study.select(held_out.union(panel, sort=False))
    (part,), records = fit._parts(_DRAWS), scores.read_records(fit.model._bound, held)
    predictions = scores.predict(part, held, records, landmark, horizon, assume)
    return predictions, fit.problems
