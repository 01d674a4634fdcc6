"""Between arrays of draws and ArviZ's tree."""

from typing import Any

import numpy as np
import xarray as xr

from .._errors import SpecificationError
from .._inference.bound import BoundModel
from .._inference.nuts import Chains
from .._inference.pointwise import Pointwise
from .._inference.resampling import EffectSampler
from .._inference.sampling import MAX_VALUES, Run
from .._model.design import Design
from .._threads import split, spread
from .._typing import Floats, Seed

_FEW_SUBJECTS = 2_000
DRAW = ("chain", "draw")


def parameters(design: Design, params: Floats) -> xr.Dataset:
    """Label draws of shape (chains, draws, parameters)."""
    variables = design.layout.variables.values()
    coords: dict[str, Any] = dict(zip(DRAW, map(np.arange, params.shape), strict=False))
    return xr.Dataset(
        {
            v.name: ((*DRAW, v.dim), params[..., v.positions])
            if v.dim
            else (DRAW, params[..., v.positions[0]])
            for v in variables
        },
        coords | {v.dim: list(v.labels) for v in variables if v.dim},
    )


def to_tree(model: BoundModel, run: Run[Any], effects: Floats | None) -> xr.DataTree:
    posterior = parameters(model.design, run.params)
    if effects is not None:
        posterior["re"] = by_subject(model, effects)
    return xr.DataTree.from_dict({"posterior": posterior, "sample_stats": statistics(run.chains)})


def statistics(chains: Chains) -> xr.Dataset:
    coords = dict(zip(DRAW, map(np.arange, chains.z.shape), strict=False))
    return xr.Dataset({name: (DRAW, value) for name, value in chains.statistics.items()}, coords)


def from_tree(design: Design, idata: xr.DataTree) -> Floats:
    """Return the population parameters, shape (chains, draws, parameters)."""
    posterior = idata["posterior"]
    parts = [np.atleast_3d(posterior[name].to_numpy()) for name in design.layout.variables]
    # Sums round by the order in memory, which must be the same after loading.
    return np.ascontiguousarray(np.concatenate(parts, axis=2))


def by_subject(model: BoundModel, values: Floats) -> xr.DataArray:
    """Label (chains, draws, subjects), or the same by effect."""
    labels = [
        *map(np.arange, values.shape[:2]),
        model.study.ids.to_numpy(),
        model.design.effects.labels,
    ]
    return xr.DataArray(
        values, list(zip((*DRAW, "subject", "effect")[: values.ndim], labels, strict=False))
    )


def _subject_values(model: BoundModel, params: Floats) -> int:
    return params[..., 0].size * len(model.study) * (1 + model.design.effects.q)


def is_small(model: BoundModel, params: Floats) -> bool:
    """Say if `re` and `log_likelihood` are cheap enough to compute unasked."""
    return len(model.study) <= _FEW_SUBJECTS and _subject_values(model, params) <= MAX_VALUES


def refuse_too_many(model: BoundModel, params: Floats) -> None:
    if (values := _subject_values(model, params)) > MAX_VALUES:
        raise SpecificationError(
            f"That would hold {values:,} numbers, and the limit is {MAX_VALUES:,}. Keep fewer "
            "draws with `fit.thin()`. `fit.random_effects()` and `fit.loo()` need no such array."
        )


def _each_draw(
    function: Any, params: Floats, shape: tuple[int, ...], cores: int, seed: Seed = 0
) -> Floats:
    flat = params.reshape(-1, params.shape[-1])
    out = np.empty((len(flat), *shape))
    # Fixed batches, so that the random numbers do not depend on the number of cores.
    batches = split(len(flat), 16)

    def fill(work: tuple[Any, np.random.Generator]) -> None:
        for i in work[0]:
            out[i] = function(np.ascontiguousarray(flat[i]), work[1])

    spread(fill, zip(batches, np.random.default_rng(seed).spawn(len(batches)), strict=True), cores)
    return out.reshape(*params.shape[:-1], *shape)


def pointwise(likelihood: Pointwise, params: Floats, cores: int) -> Floats:
    """Return log L_i, shape (..., subjects)."""
    shape = (likelihood.size,)
    return _each_draw(lambda p, _: likelihood.log_likelihood(p, 1), params, shape, cores)


def effects(sampler: EffectSampler, params: Floats, cores: int, seed: Seed) -> Floats:
    """Draw b given each draw of the parameters, shape (..., subjects, q)."""
    return _each_draw(sampler.draw, params, (sampler.size, sampler.effects.q), cores, seed)


def join(first: xr.DataTree, second: xr.DataTree) -> xr.DataTree:
    """Append the second's draws to each chain of the first.

    What a user added to the first is kept, and is missing for the new draws.
    """
    groups = {node.path: node.to_dataset(inherit=False) for node in first.subtree}
    for name, more in second.children.items():
        if name not in first.children:
            continue
        old, new = first[name].to_dataset(), more.to_dataset()
        fixed = [key for key, variable in old.items() if "draw" not in variable.dims]
        joined = xr.concat([old.drop_vars(fixed), new], "draw").merge(old[fixed])
        groups[f"/{name}"] = joined.assign_coords(draw=np.arange(joined.sizes["draw"]))
    tree = xr.DataTree.from_dict(groups)
    tree.attrs = (
        first.attrs
        | second.attrs
        | {k: first.attrs.get(k, 0) + second.attrs[k] for k in ("seconds", "sampling_seconds")}
    )
    return tree
