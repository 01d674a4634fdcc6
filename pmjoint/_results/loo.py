"""Leave-one-subject-out cross-validation, by ArviZ's PSIS."""

from typing import TYPE_CHECKING, Any

import xarray as xr

from .._errors import choose
from .._likelihood import Likelihood
from .._threads import CORES
from . import posterior

if TYPE_CHECKING:
    from .._fit import Fit

_MOST_VALUES = 30_000_000  # draws times subjects; ArviZ makes several copies


def loo(fit: "Fit", target: str, options: dict[str, Any]) -> Any:
    import arviz as az

    choose(dict.fromkeys(["joint", "events"]), target, "target")
    model = fit.model
    if fit._params[..., 0].size * len(model.study) > _MOST_VALUES:
        fit = fit.thin(max(_MOST_VALUES // len(model.study) // len(fit._params), 100))
    if "log_likelihood" in fit.idata.children:
        values = fit.idata["log_likelihood"]["joint"].to_numpy()
    else:
        values = posterior.pointwise(fit._pointwise, fit._params, CORES)
    if target == "events":
        before = model._records.without_events(model._records.outcomes.entry)
        markers = fit._checked(before, Likelihood(before, fit._likelihood.time_nodes))
        values = values - posterior.pointwise(markers, fit._params, CORES)
    groups = {
        "posterior": fit.idata["posterior"].to_dataset()[list(model._design.layout.variables)],
        "log_likelihood": posterior.by_subject(model, values).to_dataset(name=target),
    }
    return az.loo(xr.DataTree.from_dict(groups), **{"pointwise": True} | options)
