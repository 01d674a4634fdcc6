"""Leaves out of a shared fit the groups that are so small as to stand for their subjects.

The draws that remain are of the same posterior, with those groups' effects integrated out. To the
fit that is loaded, such a group is a new one.
"""

import json
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np
import xarray as xr

from .._inference.bound import BoundModel
from .._model.design import Design
from .._progress import logger
from .._spec.prior import Prior
from .._typing import Bools, Ints

FEWEST_SUBJECTS = 5  # the usual threshold below which a published table's cell is suppressed


def is_mostly_small(sizes: Ints) -> bool:
    return bool((sizes < FEWEST_SUBJECTS).mean() > 0.5)


def without_small_groups(model: BoundModel, idata: xr.DataTree) -> tuple[BoundModel, xr.DataTree]:
    """Return the model without its study, and its draws, with no trace of any small group."""
    design = model.design
    kept = _choose_groups(model)
    reduced = Design.create(design.names, _state(design.state, kept), design.specification)
    remaining = set(reduced.layout.rows)
    lost_rows = [row for row in design.layout.rows if row not in remaining]
    by_variable = {group.name: kept[group.column] for group in design.groups}
    lost = {*lost_rows, *(name for name, chosen in by_variable.items() if not chosen.any())}

    posterior = idata["posterior"].to_dataset()
    for name, chosen in by_variable.items():
        dim = design.layout.variables[name].dim
        posterior = posterior.isel({dim: chosen}) if chosen.any() else posterior.drop_dims([dim])
    result = idata.copy()
    result["posterior"] = posterior
    result.attrs = _attributes(idata.attrs, design, lost)
    return BoundModel(None, reduced, _priors(model.given_priors, by_variable, lost)), result


def _choose_groups(model: BoundModel) -> dict[str, Bools]:
    """Mark the levels of each group's column that stay, and say what is left out."""
    kept = {}
    for column, group in {group.column: group for group in model.design.groups}.items():
        sizes = np.bincount(group.codes(model.records.cohort), minlength=len(group.levels))
        kept[column] = sizes >= FEWEST_SUBJECTS
        which = f"{(~kept[column]).sum():,} of the {len(sizes):,} groups of {column!r}, as each has"
        if is_mostly_small(sizes):
            kept[column][:] = False
            which = f"all {len(sizes):,} groups of {column!r}, as most have"
        if kept[column].all():
            continue
        message = (
            f"The file leaves out {which} fewer than {FEWEST_SUBJECTS} subjects. The loaded fit "
            "will treat them as new groups."
        )
        if any(column in formula.columns for formula in model.design.predictors):
            message += f" But {column!r} is a covariate too, and as one it keeps any levels."
        logger.warning("%s", message)
    return kept


def _state(state: dict[str, Any], kept: Mapping[str, Bools]) -> dict[str, Any]:
    state = deepcopy(state)
    markers = list(state["markers"].values())
    seconds = [marker["second"] for marker in markers if marker.get("second")]
    for submodel in [*markers, *seconds, *state["causes"].values()]:
        for column, levels in submodel.get("groups", {}).items():
            submodel["groups"][column] = [levels[i] for i in np.flatnonzero(kept[column])]
    return state


def _priors(
    given: Mapping[Any, Prior | float], kept: Mapping[str, Bools], lost: set[str]
) -> dict[Any, Prior | float]:
    """Drop the priors of `lost` rows and variables. `kept` marks each variable's levels."""
    priors: dict[Any, Prior | float] = {}
    for key, prior in given.items():
        keys = [each for each in (key if isinstance(key, tuple) else [key]) if each not in lost]
        if not keys:
            continue
        # An argument may have a value for each level, and then each variable needs its own.
        if isinstance(prior, Prior) and any(np.size(v) > 1 for v in prior.arguments.values()):
            for each in keys:
                priors[each] = _for_levels(prior, kept[each]) if each in kept else prior
        else:
            priors[tuple(keys) if isinstance(key, tuple) else key] = prior
    return priors


def _for_levels(prior: Prior, chosen: Bools) -> Prior:
    arguments = {
        name: np.asarray(value)[chosen] if np.shape(value) == chosen.shape else value
        for name, value in prior.arguments.items()
    }
    return Prior(prior.distribution, **arguments)


def _attributes(attributes: Mapping[Any, Any], design: Design, lost: set[str]) -> dict[Any, Any]:
    """Restate the record of a fit without the `lost` rows and variables."""
    result = dict(attributes)
    if "prior_weights" in result:
        pairs = zip(design.coordinates, json.loads(result["prior_weights"]), strict=True)
        result["prior_weights"] = json.dumps([w for (_, row), w in pairs if row not in lost])
    if "given" in result:
        result["given"] = json.dumps([k for k in json.loads(result["given"]) if k not in lost])
    # Any other text may name a row too, plainly or inside JSON.
    rows = lost.intersection(design.layout.rows)
    spellings = [*rows, *(json.dumps(row)[1:-1] for row in rows)]
    for key, value in result.items():
        if isinstance(value, str):
            for spelling in spellings:
                value = value.replace(spelling, "(a small group)")
            result[key] = value
    return result
