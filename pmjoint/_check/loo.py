"""Leave-one-subject-out cross-validation, by Pareto-smoothed importance sampling.

The method is that of Vehtari, Gelman and Gabry (2017), and ArviZ does the smoothing, one subject at
a time. In a large study that is slow, and most subjects' importance weights are nearly equal and
have no tail to smooth. So those subjects get plain importance sampling.
"""

from dataclasses import replace
from inspect import signature
from typing import Any

import numpy as np
import xarray as xr

from .._errors import SpecificationError, choose, few
from .._inference.posterior import Posterior
from .._kernel.likelihood import Likelihood
from .._report import tree
from .._threads import CORES
from .._typing import Floats

MOST_LOO_VALUES = 12_000_000  # draws times subjects; a large study's weights are nearly equal
_MANY_SUBJECTS = 5000  # up to which ArviZ smooths everyone's weights, in a few seconds
# Times the mean weight. In a simulated study of 5,500, smoothing the subjects below this too moved
# none of their scores by over 0.0001, and the total by 0.03.
_LARGEST_PLAIN_WEIGHT = 1.5
_AT_ONCE = 1000  # subjects, so that temporary arrays stay small
_OF_OTHER_MODELS = ("log_lik_fn", "moment_match", "model")
_OF_OTHER_WEIGHTS = ("log_weights", "pareto_k", "mixture")


def leave_one_out(
    posterior: Posterior, idata: xr.DataTree, target: str, options: dict[str, Any]
) -> Any:
    """Return what `arviz.loo` does with these `options`, for each subject's log-likelihood."""
    import arviz as az

    choose(dict.fromkeys(["joint", "events"]), target, "target")
    ids = posterior.model.study.ids.to_numpy()
    options = _read_options(options, ids)
    values = _log_likelihood(posterior, idata, target)
    population = idata["posterior"].to_dataset()[list(posterior.model.design.layout.variables)]
    groups = {
        "posterior": population.drop_vars([name for name, v in population.items() if not v.std()]),
        "log_likelihood": xr.Dataset({target: ((*tree.DRAW, "subject"), values)}, {"subject": ids}),
    }
    data = xr.DataTree.from_dict(groups)
    if len(ids) <= _MANY_SUBJECTS or any(_is_set(options.get(k)) for k in _OF_OTHER_WEIGHTS):
        return az.loo(data, **options)
    return _smoothing_where_needed(data, target, options)


def _is_set(option: Any) -> bool:
    return option is not None and option is not False


def _read_options(options: dict[str, Any], ids: Any) -> dict[str, Any]:
    import arviz as az

    known = dict.fromkeys(list(signature(az.loo).parameters)[1:])
    for name, value in options.items():
        choose(known, name, "option of `loo`")
        if name in _OF_OTHER_MODELS and _is_set(value):
            raise SpecificationError(
                f"`loo` cannot take `{name}=`, as it scores each subject's likelihood with the "
                "random effects integrated out. Where Pareto k is high, use `cross_validate`."
            )
    options = {"pointwise": True} | options
    if options["pointwise"] is None:
        options["pointwise"] = az.rcParams["stats.ic_pointwise"]
    if options.get("log_jacobian") is not None:
        options["log_jacobian"] = _read_jacobian(options["log_jacobian"], ids)
    return options


def _read_jacobian(given: Any, ids: Any) -> xr.DataArray:
    """Put it in the order of `ids`. ArviZ would give an elpd of NaN if a subject were missing."""
    example = "xr.DataArray(values, {'subject': study.ids.to_numpy()})"
    if not isinstance(given, xr.DataArray) or given.dims != ("subject",):
        raise SpecificationError(f"`log_jacobian=` takes one value a subject, as in {example}.")
    if "subject" not in given.coords and len(given) == len(ids):
        given = given.assign_coords(subject=ids)
    is_labelled = "subject" in given.indexes and given.indexes["subject"].is_unique
    if not is_labelled:
        raise SpecificationError(f"`log_jacobian=` needs each subject once, as in {example}.")
    given = given.reindex(subject=ids)
    if (is_bad := ~np.isfinite(given.to_numpy())).any():
        raise SpecificationError(
            f"`log_jacobian=` is missing or infinite for subjects {few(ids[is_bad])}. Give 0 for "
            "a subject with no values."
        )
    return given


def _log_likelihood(posterior: Posterior, idata: xr.DataTree, target: str) -> Floats:
    """Return each subject's, shape (chains, draws, subjects)."""
    model, params = posterior.model, posterior.params
    if target == "events":
        model.design.require("hazards")
    if "log_likelihood" in idata:
        joint = idata["log_likelihood"]["joint"].to_numpy()
    else:
        joint = tree.pointwise(posterior.pointwise, params, CORES)
    if target == "joint":
        return joint
    before = model.records.without_events(model.records.outcomes.entry)
    markers = posterior.checked(before, Likelihood(before, posterior.likelihood.time_nodes))
    return joint - tree.pointwise(markers, params, CORES)


def _smoothing_where_needed(data: xr.DataTree, target: str, options: dict[str, Any]) -> Any:
    """As `arviz.loo`, but the subjects whose weights are not smoothed have no Pareto k."""
    import arviz as az

    log_likelihood = data["log_likelihood"].to_dataset()[target]
    values = log_likelihood.to_numpy().reshape(-1, log_likelihood.sizes["subject"])
    log_weights, elpd, lpd = _plain_importance_sampling(values)
    largest = np.exp(log_weights.max(axis=0)) * len(values)
    needs_smoothing = ~(largest <= _LARGEST_PLAIN_WEIGHT)
    needs_smoothing[np.argsort(largest)[-2:]] = True  # ArviZ warns of a study of one
    chosen = np.flatnonzero(needs_smoothing)
    smoothed = az.loo(
        data.isel(subject=chosen, missing_dims="ignore"),
        **options | {"pointwise": True, "log_jacobian": None},
    )

    pareto_k = np.full(len(elpd), np.nan)
    pareto_k[chosen] = smoothed.pareto_k
    elpd[chosen] = smoothed.elpd_i
    log_weights = log_weights.reshape(log_likelihood.shape)
    log_weights[..., chosen] = smoothed.log_weights.transpose(*log_likelihood.dims)
    effective_parameters = (lpd - elpd).sum()
    if options.get("log_jacobian") is not None:
        elpd += options["log_jacobian"].to_numpy()
    by_subject = log_likelihood.isel(chain=0, draw=0, drop=True)
    return replace(
        smoothed,
        elpd=elpd.sum(),
        se=np.sqrt(len(elpd) * elpd.var(ddof=1)),
        p=effective_parameters,
        n_data_points=len(elpd),
        elpd_i=by_subject.copy(data=elpd) if options["pointwise"] else None,
        pareto_k=by_subject.copy(data=pareto_k) if options["pointwise"] else None,
        log_weights=log_likelihood.copy(data=log_weights).transpose(*smoothed.log_weights.dims),
    )


def _plain_importance_sampling(values: Floats) -> tuple[Floats, Floats, Floats]:
    """Leave each subject out by weights of 1 / likelihood. `values` are (draws, subjects) logs.

    Returns
    -------
    log_weights : (draws, subjects)
        Each subject's weights add up to 1.
    elpd, lpd : (subjects,)
        The logs of the harmonic mean and of the mean of the likelihood.
    """
    log_weights = np.empty_like(values)
    elpd, lpd = np.empty((2, values.shape[1]))
    for start in range(0, values.shape[1], _AT_ONCE):
        part = slice(start, start + _AT_ONCE)
        lowest, highest = values[:, part].min(axis=0), values[:, part].max(axis=0)
        elpd[part] = lowest - np.log(np.exp(lowest - values[:, part]).mean(axis=0))
        lpd[part] = highest + np.log(np.exp(values[:, part] - highest).mean(axis=0))
        log_weights[:, part] = elpd[part] - values[:, part] - np.log(len(values))
    return log_weights, elpd, lpd
