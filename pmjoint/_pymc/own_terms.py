"""Finds and checks what a user has added to a built model's random effects."""

from collections.abc import Mapping

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.graph import ancestors, graph_replace

from .._inference.bound import BoundModel
from .._inference.shifts import reweighted_move
from .._quadrature.rules import coarser_over_effects, finer_over_effects
from .._typing import Floats
from .build import Built
from .graphs import compile_function
from .marginal import Marginal


def has_own_term(built: Built, root: pm.Model) -> bool:
    """Say if the user's part of `root` has a density that reads the random effects."""
    if built.extra is not None:
        return True
    effects = root.named_vars.get(f"{built.prefix}re")
    theirs = [v for v in (*root.basic_RVs, *root.potentials) if v.name not in built.names]
    return effects is not None and any(v is effects for v in ancestors(theirs))


def extra_shift(
    model: BoundModel,
    built: Built,
    posterior: xr.Dataset,
    constants: Mapping[str, Floats],
    params: Floats,
) -> float:
    """Return how far a finer rule over b, with the user's term in it, would move the `params`.

    `posterior` holds the model's variables along one dimension, "sample", as `params` does.
    """
    used, q = built.rule, model.design.effects.q
    finer = finer_over_effects(used.spanning(q, q), q, q) or coarser_over_effects(used)
    coarse, fine = (
        Marginal(model, built.conditional, rule).log_likelihood(built.extra)
        for rule in (used, finer)
    )
    change = (fine - coarse).sum()
    # The walk back from the term stops at the first variables that were recorded.
    recorded = [
        v for name, v in built.root.named_vars.items() if name in posterior or name in constants
    ]
    read = [
        v for v in ancestors([change], blockers=recorded) if any(v is each for each in recorded)
    ]
    inputs = [v.type() for v in read]
    function = compile_function(
        inputs, [graph_replace(change, dict(zip(read, inputs, strict=True)))]
    )
    draws = [
        posterior[v.name].transpose("sample", ...).to_numpy()
        if v.name in posterior
        else [np.array(constants[v.name], v.dtype).reshape(v.shape.eval())] * len(params)
        for v in read
    ]
    changes = [function(*(np.array(each[i]) for each in draws))[0] for i in range(len(params))]
    return float(np.abs(reweighted_move(params, np.array(changes))).max())
