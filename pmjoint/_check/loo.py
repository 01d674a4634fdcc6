"""Leave-one-subject-out cross-validation, by ArviZ's PSIS."""

from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from .._errors import choose
from .._inference.posterior import Posterior
from .._kernel.likelihood import Likelihood
from .._predict.regression import Regression
from .._report import tree
from .._threads import CORES, spread
from .._typing import Floats, Ints

MOST_LOO_VALUES = 30_000_000  # draws times subjects; ArviZ makes several copies
_MANY_SUBJECTS = 5000
# A subject whose log-likelihood has at most this sd, and this residual sd, needs no smoothing.
_QUIET, _LINEAR = 0.15, 0.02
_AT_ONCE = 1000  # subjects


def leave_one_out(
    posterior: Posterior, idata: xr.DataTree, target: str, options: dict[str, Any]
) -> Any:
    choose(dict.fromkeys(["joint", "events"]), target, "target")
    model, params = posterior.model, posterior.params
    stored = idata["log_likelihood"]["joint"].to_numpy() if "log_likelihood" in idata else None
    # The log-likelihood is a sum of these, each with its sign.
    terms = [(1, model.records, posterior.pointwise)] if stored is None else []
    if target == "events":
        model.design.require("hazards")
        before = model.records.without_events(model.records.outcomes.entry)
        markers = posterior.checked(before, Likelihood(before, posterior.likelihood.time_nodes))
        terms.append((-1, before, markers))

    def evaluate(draws: Floats, subjects: Ints | None = None) -> Floats:
        each = [(s, p if subjects is None else p.among(r, subjects)) for s, r, p in terms]
        return sum(sign * tree.pointwise(p, draws, CORES) for sign, p in each)  # type: ignore[return-value]

    ids, flat = model.study.ids.to_numpy(), params.reshape(-1, params.shape[-1])
    if stored is None and len(ids) > _MANY_SUBJECTS:
        regression = Regression(flat, with_distance=True)
        if regression.is_worth_it:
            elpd, lpd, noisiness = _by_regression(regression, evaluate(flat[regression.chosen]))
            loud = np.flatnonzero(noisiness >= min(noisiness.max(), 1))
            found = _smoothed(posterior, idata, evaluate(params, loud), ids[loud], target, options)
            return _merged(found, loud, elpd, lpd, ids, options.get("pointwise", True))
    values = evaluate(params) + (0 if stored is None else stored)
    return _smoothed(posterior, idata, values, ids, target, options, options.get("pointwise", True))


def _smoothed(
    posterior: Posterior,
    idata: xr.DataTree,
    values: Floats,
    ids: Any,
    target: str,
    options: dict[str, Any],
    pointwise: bool = True,
) -> Any:
    """Run ArviZ on log-likelihoods of shape (chains, draws, subjects)."""
    import arviz as az

    population = idata["posterior"].to_dataset()[list(posterior.model.design.layout.variables)]
    groups = {
        "posterior": population.drop_vars([name for name, v in population.items() if not v.std()]),
        "log_likelihood": xr.Dataset({target: ((*tree.DRAW, "subject"), values)}, {"subject": ids}),
    }
    return az.loo(xr.DataTree.from_dict(groups), **options | {"pointwise": pointwise})


def _by_regression(regression: Regression, values: Floats) -> Floats:
    """Return each subject's elpd by plain importance sampling, its lpd, and its noisiness.

    Those two hold where the last is below 1.
    """

    def summarise(start: int) -> Floats:
        every, residuals = regression.predict(values[:, start : start + _AT_ONCE])
        mean = every.mean(axis=0)
        every -= mean
        noisiness = np.maximum(every.std(axis=0) / _QUIET, residuals / _LINEAR)
        ratios = np.exp(every.clip(-50, 50))
        elpd, lpd = -np.log((1 / ratios).mean(axis=0)), np.log(ratios.mean(axis=0))
        return np.array([mean + elpd, mean + lpd, np.nan_to_num(noisiness, nan=np.inf)])

    return np.hstack(spread(summarise, range(0, values.shape[1], _AT_ONCE)))


def _merged(found: Any, loud: Ints, elpd: Floats, lpd: Floats, ids: Any, pointwise: bool) -> Any:
    """Add the other subjects to ArviZ's result for the `loud` ones."""
    shapes, p = np.full(len(ids), np.nan), found.p + np.delete(lpd - elpd, loud).sum()
    elpd[loud], shapes[loud] = found.elpd_i, found.pareto_k
    by_subject = {
        name: xr.DataArray(values, {"subject": ids}, name=name) if pointwise else None
        for name, values in {"elpd_i": elpd, "pareto_k": shapes}.items()
    }
    totals = {"elpd": elpd.sum(), "se": np.sqrt(len(ids) * elpd.var()), "p": p}
    return replace(found, **totals, **by_subject, n_data_points=len(ids), log_weights=None)
