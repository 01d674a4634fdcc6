"""Makes the draws of any sampler into the tree of a fit."""

import json
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from .._errors import SpecificationError, few, suggest
from .._inference.accuracy import Quadrature
from .._inference.bound import BoundModel
from .._inference.diagnostics import evenly_spaced
from .._inference.posterior import Posterior, record_run, stuck_subjects
from .._inference.sampling import Options, Run, sample
from .._inference.shifts import measure
from .._progress import logger
from .._quadrature.rules import GaussHermite, encode
from .._report import tree
from .._report.tree import statistics
from .._threads import CORES
from .._typing import Floats

if TYPE_CHECKING:
    import pymc as pm

    from .._pymc.build import Built

_LEAST_CHECKED = 20  # draws, below which they cannot show an error of integration


def constants_of(source: xr.DataTree | pm.Model) -> dict[str, Floats]:
    """Return the values of a PyMC model's data, which include those that `pm.do` set."""
    if isinstance(source, xr.DataTree):
        found: Any = source["constant_data"].data_vars if "constant_data" in source.children else {}
        return {str(name): values.to_numpy() for name, values in found.items()}
    from pymc.backends.arviz import find_constants

    return {name: np.array(value) for name, value in find_constants(source).items()}


def is_of_another(builds: Sequence[Built], idata: xr.DataTree, name: str | None) -> bool:
    """Say if a fit's tree was made for another of the models that were sampled together."""
    if "prefix" not in idata.attrs:
        return False
    own = idata.attrs["prefix"]
    if name is not None:
        return own != (f"{name}::" if name else "")
    keys = json.loads(idata.attrs["build_keys"])
    prefixes = [b.prefix for b in builds if keys.get(f"{b.prefix}build_key") == b.key]
    return bool(prefixes) and own not in prefixes


def as_sampled(idata: xr.DataTree) -> xr.DataTree:
    """Undo `adopt` for the model that it was for, so that another can take the draws."""
    prefix, posterior = idata.attrs["prefix"], idata["posterior"].to_dataset()
    own, clashes = (json.loads(idata.attrs[key]) for key in ("own_names", "renamed"))
    present = {*posterior.variables, *posterior.dims}
    back = {name: prefix + name for name in own if name in present and prefix}
    posterior = posterior.rename({old: new + "_" * (new in present) for old, new in back.items()})
    # What was drawn for that model's subjects afterwards is no part of the PyMC model.
    posterior = posterior.drop_vars(
        [n for n in ("re", "subject", "effect") if n not in own], errors="ignore"
    )
    posterior = posterior.rename({f"{name}_": name for name in clashes})
    constants = json.loads(idata.attrs["build_keys"])
    groups = {"posterior": posterior, "constant_data": xr.Dataset(constants)}
    if "constant_data" in idata.children:
        groups["constant_data"] = idata["constant_data"].to_dataset()
    if "sample_stats" in idata.children:
        groups["sample_stats"] = idata["sample_stats"].to_dataset()
    return xr.DataTree.from_dict(groups)


def refuse_other_posterior(old: Floats, new: Floats, rows: list[str]) -> None:
    """Refuse to join draws (chains, draws, parameters) that differ by far more than chance."""
    from arviz_stats.base import array_stats

    with np.errstate(all="ignore"):
        errors = [array_stats.mcse(each, chain_axis=0, draw_axis=1) for each in (old, new)]
    change = np.abs(old.mean(axis=(0, 1)) - new.mean(axis=(0, 1)))
    if (differs := change > 6 * np.hypot(*np.nan_to_num(errors)) + 1e-9 * np.abs(old[0, 0])).any():
        raise SpecificationError(
            f"The new draws of {few(np.array(rows)[differs], 3)} disagree with the old. The PyMC "
            "model or its data have changed since, or the old draws were of a changed copy or had "
            "not converged. Give the model that you mean to `fit(pymc_model=)`."
        )


def find_build(
    builds: Sequence[Built], constants: Mapping[str, Floats], name: str | None
) -> Built | None:
    """Return the build whose key is among the `constants`."""
    found = {
        built.prefix.removesuffix("::"): built
        for built in builds
        if np.any(constants.get(f"{built.prefix}build_key") == built.key)
    }
    if name is None and len(found) > 1:
        raise SpecificationError(f"This model was built as {few(found)}. Say which with `name=`.")
    return next(iter(found.values()), None) if name is None else found.get(name)


def sampled_model(built: Built, idata: xr.DataTree) -> pm.Model | None:
    """Return the build's PyMC model, unless the draws are of a changed copy, as from `pm.do`."""
    from .._pymc.added_terms import DensityCheck

    is_copy = any(v.name not in idata["posterior"] for v in built.root.free_RVs)
    now = constants_of(built.root)
    is_copy |= any(
        name not in now or not np.array_equal(value.ravel(), now[name].ravel(), equal_nan=True)
        for name, value in constants_of(idata).items()
    )
    is_copy = is_copy or DensityCheck(built, idata, constants_of(idata)).shows_a_change()
    return None if is_copy else built.root


def sample_pymc_model(
    model: BoundModel, built: Built, root: pm.Model, options: Options
) -> tuple[xr.DataTree, Run[Any]]:
    """Sample a built model that a user has added to. The tree has PyMC's names."""
    from .._pymc.target import PymcTarget

    began, design = time.perf_counter(), model.design
    variables = design.layout.variables
    smooth = [n for n, v in variables.items() if v.positions[0] in design.baseline_coefficients]
    reported, baselines = ([built.prefix + name for name in each] for each in (variables, smooth))
    target = PymcTarget(root, reported, baselines)
    options.refuse_too_many(target.size)
    run = sample(target, options)
    groups = {"posterior": target.posterior(run.chains.z), "sample_stats": statistics(run.chains)}
    result = xr.DataTree.from_dict(groups)
    result.attrs = record_run(run, began)
    return result, run


def adopt(
    model: BoundModel,
    idata: xr.DataTree,
    built: Built | None,
    root: pm.Model | None,
    name: str | None,
) -> xr.DataTree:
    """Return a copy of a sampler's tree with this model's names, and a record of its checks.

    `root` is the PyMC model that was sampled, if that is known.
    """
    prefix = built.prefix if built else f"{name}::" if name else ""
    result = idata.copy()
    original = result["posterior"].to_dataset()
    constants = ({} if root is None else constants_of(root)) | constants_of(idata)
    posterior, renaming = _own_names(model, original, constants, prefix)
    if "log_likelihood" in result.children:
        # PyMC's holds the markers alone, so ArviZ must not take it for the subjects' likelihood.
        result["pymc_log_likelihood"] = result["log_likelihood"].to_dataset()
        del result["log_likelihood"]
    if (own := posterior.get("log_likelihood_by_subject")) is not None:
        result["log_likelihood"] = own.to_dataset(name="joint")
        posterior = posterior.drop_vars("log_likelihood_by_subject")
    result["posterior"] = posterior

    record = dict(built.record) if built else _assumed_record(posterior)
    record |= {"pymc_model": 1, "own_term": int(own is not None), "prefix": prefix}
    keys = {name: int(key.item()) for name, key in constants.items() if name.endswith("build_key")}
    record |= renaming
    record["build_keys"] = json.dumps(keys)
    params = tree.from_tree(model.design, result)
    if not np.isfinite(params).all():
        raise SpecificationError("The draws hold values that are not finite.")
    model.design.vector(dict(zip(model.design.layout.rows, params[0, -1], strict=True)))
    if built is not None:
        from .._pymc.own_terms import has_own_term

        added = [
            variable
            for group in ("posterior", "observed_data")
            if root is None and group in idata.children
            for variable in idata[group].data_vars
            if variable not in built.root.named_vars
        ]
        is_copy, root = root is None, built.root if root is None else root
        has_term = has_own_term(built, root) or f"{prefix}re" in constants
        if is_copy and "re" in posterior and not has_term:
            has_term = _may_read_effects(built, idata, bool(added))
        record["own_term"] = int(has_term)
        if params[..., 0].size >= _LEAST_CHECKED:
            shift = _integration_shift(model, built, original, constants, params)
            record["integration_shift"] = shift
        if "re" in posterior and not record["own_term"]:
            draws = Posterior(model, params, record)
            record["stuck_subjects"] = stuck_subjects(draws, posterior["re"].to_numpy())
        theirs = [v.name for v in root.free_RVs if v.name not in built.names]
        theirs = [name for name in (*theirs, *added) if name in original]
        record["other_variables"] = json.dumps(theirs)
    result.attrs = dict(idata.attrs) | record
    return result


def _may_read_effects(built: Built, idata: xr.DataTree, has_new_variables: bool) -> bool:
    """Say if the copy that was sampled may have had a term of the user's in the random effects."""
    from .._pymc.added_terms import Added, DensityCheck

    added = DensityCheck(built, idata, constants_of(idata)).added()
    if added is Added.OTHER_TERM:
        logger.warning(
            "These draws are of a model with a term that the built model lacks. It may read the "
            "random effects, so this fit cannot predict. If it does not, give your model to "
            "`fit(pymc_model=)`, which can see that."
        )
    return has_new_variables if added is Added.UNKNOWN else added is Added.OTHER_TERM


def _own_names(
    model: BoundModel, draws: xr.Dataset, constants: Mapping[str, Floats], prefix: str
) -> tuple[xr.Dataset, dict[str, str]]:
    """Drop the prefix from this model's variables and dimensions, and check their labels.

    Also record the names that lost the prefix, and those of others that had to make way.
    """
    design = model.design
    labels = {
        v.name: {v.dim: list(v.labels)} if v.dim else {} for v in design.layout.variables.values()
    }
    for name, more in (
        ("re", {"effect": design.effects.labels}),
        ("log_likelihood_by_subject", {}),
    ):
        if prefix + name in draws or prefix + name in constants:
            labels[name] = {"subject": model.study.ids.to_numpy(), **more}
    own = {}
    for name, coords in labels.items():
        if prefix + name in draws:
            values = draws[prefix + name].transpose("chain", "draw", ...)
        elif prefix + name in constants:  # as after `pm.do`
            values = xr.DataArray(constants[prefix + name])
            values = values.expand_dims(chain=draws["chain"], draw=draws["draw"])
        else:
            raise SpecificationError(
                f"The posterior has no variable {prefix + name!r}. If the model was built with "
                f"`name=`, give that. {suggest(prefix + name, draws.data_vars)}"
            )
        shape = (*values.shape[:2], *map(len, coords.values()))
        if values.size != np.prod(shape):
            raise SpecificationError(
                f"{prefix + name!r} has shape {values.shape}, and not {shape}."
            )
        for dim, (key, wanted) in zip(values.dims[2:], coords.items(), strict=False):
            found = values[dim].to_numpy().tolist()
            if (
                dim == prefix + key
                and dim in values.coords
                and list(map(str, found)) != list(map(str, wanted))
            ):
                raise SpecificationError(
                    f"{prefix + name!r} is of {few(found)}, but this model has {few(wanted)}."
                )
        own[name] = xr.DataArray(
            values.to_numpy().reshape(shape),
            {"chain": draws["chain"], "draw": draws["draw"], **coords},
            ("chain", "draw", *coords),
        )
    rest = draws.drop_vars([prefix + name for name in own], errors="ignore")
    clashes = [
        name
        for name in {"re", *own, *(dim for each in own.values() for dim in each.dims[2:])}
        if prefix and (name in rest.variables or name in rest.dims)
    ]
    rest = rest.rename({name: f"{name}_" for name in clashes})
    dims = list({str(dim): None for each in own.values() for dim in each.dims[2:]})
    used = {dim for variable in rest.data_vars.values() for dim in variable.dims}
    spare = [prefix + dim for dim in dims if prefix + dim not in used]
    rest = rest.drop_vars([*dims, *spare], errors="ignore")
    return rest.assign(own), {
        "own_names": json.dumps([*own, *dims]),
        "renamed": json.dumps(clashes),
    }


def _assumed_record(posterior: xr.Dataset) -> dict[str, Any]:
    """Describe draws from elsewhere. The rule serves only for what is computed from them."""
    rule = GaussHermite(9, time_nodes=15)
    return {
        "formulation": "sampled" if "re" in posterior else "marginal",
        "integration": json.dumps(encode(rule)),
    }


def _integration_shift(
    model: BoundModel,
    built: Built,
    draws: xr.Dataset,
    constants: Mapping[str, Floats],
    params: Floats,
) -> float:
    flat = params.reshape(-1, params.shape[-1])
    chosen = np.random.default_rng(0).permutation(evenly_spaced(len(flat), 200))
    quadrature = Quadrature.first(model.records, built.rule).on(model.records)
    if built.record["formulation"] == "sampled":
        quadrature = quadrature.for_sampled_effects()
    shift = measure((quadrature, None), None, flat[chosen], flat[chosen], CORES)
    if (
        built.extra is None
        or built.record["formulation"] == "sampled"
        or not model.design.effects.is_continuous
    ):
        return shift.both
    from .._pymc.own_terms import extra_shift

    stacked = draws.stack(sample=("chain", "draw")).isel(sample=chosen[::2])
    return max(shift.time, extra_shift(model, built, stacked, constants, flat[chosen[::2]]))
