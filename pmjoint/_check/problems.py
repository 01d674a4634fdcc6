"""The checks that a fit failed, and what else its reader should know."""

import json

import numpy as np
import pandas as pd
import xarray as xr

from .._errors import few
from .._inference import influence
from .._inference.accuracy import TOLERANCE
from .._inference.baseline_check import describe_refit
from .._inference.diagnostics import Diagnostics
from .._inference.laplace import describe_rivals
from .._inference.posterior import Posterior
from .._model.knots import as_arguments

_MOST_CHECKED = 200  # values of one variable


def failed_checks(posterior: Posterior, draws: xr.Dataset) -> list[str]:
    """`draws` hold any variables that a user added to the PyMC model."""
    record, found = posterior.record, posterior.diagnostics.problems
    shift = record.get("integration_shift", 0.0)
    if record.get("interrupted"):
        found.insert(0, "The fit was interrupted. It holds the draws so far.")
    elif not shift <= TOLERANCE:
        found.append(
            f"A finer integration would move a posterior mean or sd by {shift:.2f} sd. Give "
            "a finer `integration=`, or use formulation='sampled'."
        )
    found += _mixing(draws, json.loads(record.get("other_variables", "[]")))
    if rivals := json.loads(record.get("rival_modes", "[]")):
        found.append(describe_rivals(rivals))
    for name, knots in posterior.needed_knots.items():
        spec = posterior.model.design.causes[name].spec
        found.append(
            f"The baseline of {name!r} is too stiff for the fitted hazards, so risks may be wrong. "
            f"Give its Hazard {as_arguments(spec, knots)}."
        )
    if stuck := record.get("stuck_subjects"):
        found.append(
            f"The sampled effects of {stuck} subject(s) stuck in one of several modes. "
            "Use formulation='marginal', which covers them all."
        )
    return found + [text for m in posterior.model.design.markers.values() for text in m.outliers]


def _mixing(draws: xr.Dataset, names: list[str]) -> list[str]:
    """Check these variables, unless they are as many as subjects' effects are."""
    rows, columns = [], []
    for name in (name for name in names if name in draws):
        values = draws[name].transpose("chain", "draw", ...).to_numpy().astype(float)
        values = values.reshape(*values.shape[:2], -1)
        if values.shape[2] <= _MOST_CHECKED:
            rows += [name] * values.shape[2]
            columns.append(values)
    return Diagnostics.of(np.concatenate(columns, axis=2), rows, 0).problems if rows else []


def prior_influence(posterior: Posterior) -> pd.DataFrame:
    draws = posterior.params.reshape(-1, posterior.params.shape[-1])
    return influence.measure(posterior.model.design, posterior.priors, draws)


def notes(posterior: Posterior) -> list[str]:
    design, found = posterior.model.design, []
    if widened := [
        design.coordinates[i][1] for i in np.flatnonzero(posterior.priors.weights < 0.25)
    ]:
        found.append(f"The data overruled the default prior of {few(widened)}, so it was widened.")
    if design.refitted:
        found.append(describe_refit(design))
    for name, cause in design.causes.items():
        if not cause.spec.recurrent and cause.state["ties"] > max(cause.state["count"] / 4, 10):
            found.append(
                f"Many times of {name!r} are tied, and are taken as exact. If events are found "
                "only at visits, give `event_after=`, or risks by those times will be too low."
            )
    has_enough_draws = posterior.params[..., 0].size >= 200
    if has_enough_draws and (rows := influence.speaking(prior_influence(posterior))):
        found.append(
            f"The data say little about {few(rows)}, so there the default prior is speaking. "
            "See `fit.prior_influence()`."
        )
    return found
