"""ArviZ's plots of the population parameters."""

from typing import Any

import xarray as xr

from ..._errors import choose
from ..._model.design import Design


def plot_draws(
    design: Design, idata: xr.DataTree, kind: str, kinds: list[str], options: dict[str, Any]
) -> Any:
    """Draw one of the `kinds`, without baselines' coefficients, centres or fixed parameters."""
    import arviz as az

    choose(dict.fromkeys(kinds), kind, "kind")
    posterior = idata["posterior"].to_dataset()
    names = [
        name
        for name, variable in design.layout.variables.items()
        if variable.positions[0] not in design.baseline_coefficients
        and name in posterior
        and posterior[name].std(["chain", "draw"]).any()
    ]
    with az.rc_context({"plot.max_subplots": None}):
        return getattr(az, f"plot_{kind}")(idata, **{"var_names": names} | options)
