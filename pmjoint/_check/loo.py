"""Leave-one-subject-out cross-validation, by ArviZ's PSIS."""

from typing import Any

import xarray as xr

from .._errors import choose
from .._inference.posterior import Posterior
from .._kernel.likelihood import Likelihood
from .._report import tree
from .._threads import CORES

MOST_LOO_VALUES = 30_000_000  # draws times subjects; ArviZ makes several copies


def leave_one_out(
    posterior: Posterior, idata: xr.DataTree, target: str, options: dict[str, Any]
) -> Any:
    import arviz as az

    choose(dict.fromkeys(["joint", "events"]), target, "target")
    model = posterior.model
    if "log_likelihood" in idata.children:
        values = idata["log_likelihood"]["joint"].to_numpy()
    else:
        values = tree.pointwise(posterior.pointwise, posterior.params, CORES)
    if target == "events":
        model.design.require("hazards")
        before = model.records.without_events(model.records.outcomes.entry)
        markers = posterior.checked(before, Likelihood(before, posterior.likelihood.time_nodes))
        values = values - tree.pointwise(markers, posterior.params, CORES)
    population = idata["posterior"].to_dataset()[list(model.design.layout.variables)]
    groups = {
        "posterior": population.drop_vars([name for name, v in population.items() if not v.std()]),
        "log_likelihood": tree.by_subject(model, values).to_dataset(name=target),
    }
    return az.loo(xr.DataTree.from_dict(groups), **{"pointwise": True} | options)
