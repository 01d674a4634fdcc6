"""The further groups of ArviZ's tree, which its plots and sensitivity checks read."""

from typing import Any

import numpy as np
import xarray as xr

from .._inference.posterior import Posterior
from .._inference.space import Space
from .._model.rows import factors
from .._report import tree
from .._typing import Floats

COMPUTED = "computed_by_pmjoint"  # marks a group that is made again, and so is not saved
_MOST_REPLICATED = 20_000_000  # draws times values


def add_groups(posterior: Posterior, idata: xr.DataTree) -> None:
    """Add those that are missing, and that can be known."""
    model, found = posterior.model, {}
    if not posterior.record.get("pymc_model") and "prior" not in idata.children:
        draws = posterior.priors.draw_parameters(model.design, np.random.default_rng(0), 2000)
        found["prior"] = tree.parameters(model.design, draws[None])
        found["log_prior"] = xr.Dataset({"joint": (tree.DRAW, _log_prior(posterior))})
    if model.has_study and model.design.markers and "observed_data" not in idata.children:
        values = model.records.values
        ids = model.study.ids.to_numpy()
        coords: dict[str, Any] = {}
        for name, own in values.items():
            coords[f"{name}_subject"] = f"{name}_value", ids[own.subject]
            coords[f"{name}_time"] = f"{name}_value", own.time
        markers = model.design.markers
        observed = {k: (f"{k}_value", markers[k].on_scale(own.y)) for k, own in values.items()}
        found["observed_data"] = xr.Dataset(observed, coords)
    if model.has_study and model.design.markers and "posterior_predictive" not in idata.children:
        size = posterior.params[..., 0].size * sum(len(v.y) for v in model.records.values.values())
        if "re" in idata["posterior"] and size <= _MOST_REPLICATED:
            found["posterior_predictive"] = _replicates(
                posterior, idata["posterior"].to_dataset()["re"].to_numpy()
            )
    coords = {name: idata["posterior"].to_dataset()[name].to_numpy() for name in tree.DRAW}
    for name, group in found.items():
        if name not in idata.children:
            group = group if name in ("prior", "observed_data") else group.assign_coords(coords)
            idata[name] = group.assign_attrs({COMPUTED: 1})


def without_groups(idata: xr.DataTree) -> xr.DataTree:
    return idata.drop_nodes(
        [name for name, each in idata.children.items() if COMPUTED in each.attrs]
    )


def _log_prior(posterior: Posterior) -> Floats:
    """Return it up to a constant, without the parts that shrink coefficients given a scale."""
    priors, flat = posterior.priors, posterior.params.reshape(-1, posterior.params.shape[-1])
    space, coordinates = Space(posterior.model.design, priors), priors.coordinates_of(flat)
    found = np.array([space.log_prior(each) for each in coordinates])
    for parent, children in space.smoothed.items():
        sd = priors.coordinates[children[0]].sd(coordinates[:, [parent]])
        found += (0.5 * (coordinates[:, children] / sd) ** 2 + np.log(sd)).sum(axis=1)
    return found.reshape(posterior.params.shape[:2])


def _replicates(posterior: Posterior, effects: Floats) -> xr.Dataset:
    """Draw each marker's values again, at the same visits and given the subjects' effects."""
    records, rng, found = posterior.model.records, np.random.default_rng(0), {}
    params = posterior.params.reshape(-1, posterior.params.shape[-1])
    effects, size = effects.reshape(len(params), *effects.shape[2:]), effects.shape[2]
    classes = np.zeros((len(params), size), np.intp)
    if records.is_mixture:
        likelihoods = [part.likelihood for part in posterior.classes]
        membership = records.design.membership
        assert membership is not None
        odds = np.log(membership.probabilities(records.cohort, records.outcomes.entry, params))
        for i, (p, b) in enumerate(zip(params, effects, strict=True)):
            odds[i] += np.transpose([each.conditional(p, b) for each in likelihoods])
        classes = (odds + rng.gumbel(size=odds.shape)).argmax(axis=2)
    for name, marker in records.design.markers.items():
        values = records.values[name]
        at = values.subject, values.time
        gaps, drawn = marker.gaps(records.cohort, *at), np.empty((len(params), len(values.y)))
        rows = [marker.trajectories(own.cohort, *at, values.subject) for own in records.classes]
        for i, (p, b) in enumerate(zip(params, effects, strict=True)):
            every = np.array([[r.predictor(factors(p), b) for r in own] for own in rows])
            u, *second = every[classes[i, values.subject], :, np.arange(len(values.y))].T
            drawn[i] = marker.draw(rng, p, values.trials, gaps, u + values.offset, *second)
        if marker.spec.has_limits:
            drawn = np.clip(
                drawn,
                *marker.response_limits(
                    records.cohort, marker.frame(records.cohort).index.to_numpy()
                ),
            )
        drawn = marker.on_scale(drawn)
        found[name] = (*tree.DRAW, f"{name}_value"), drawn.reshape(*posterior.params.shape[:2], -1)
    return xr.Dataset(found)
