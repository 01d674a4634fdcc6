"""Studies and models that several tests use."""

import numpy as np
import pandas as pd
import xarray as xr

import pmjoint as pj

QUIET = {"random_seed": 1, "progressbar": False}
PBC = {"id": "id", "time": "year", "follow_up": "years", "status": "status", "censored": "alive"}
SIMULATED = {
    "id": "id",
    "time": "t",
    "follow_up": "follow_up",
    "status": "status",
    "censored": "censored",
}
BILI = {"bili": pj.Marker("log(bili) ~ year", random="year")}
MARKERS = {
    "pbc_three": BILI
    | {
        "albumin": pj.Marker("albumin ~ year", "year"),
        "protime": pj.Marker("log(protime) ~ year", "year"),
    },
    "pbc_binary": BILI | {"hepato": pj.Marker("hepato ~ year", "1", "bernoulli")},
}


def pbc_model(name, baseline="spline", tables=None, **options):
    markers = MARKERS.get(name, BILI)
    formula = " + ".join(["age + drug", *(f"value({m})" for m in markers)])
    formula += " + slope(bili)" * (name == "pbc_slope")
    hazards = {"event": pj.Hazard(formula, baseline, ["dead", "transplanted"])}
    if name == "pbc_competing":
        hazards = {cause: pj.Hazard(formula, baseline) for cause in ("dead", "transplanted")}
    return pj.JointModel(
        pj.Study(*(tables or pj.datasets.pbc()), **PBC), markers, hazards, **options
    )


LINE = {"y": pj.Marker("y ~ t + x", "t")}
WEIBULL = {cause: pj.Hazard("x + w + value(y)", "weibull") for cause in "ab"}
MARKER_TRUTH = {
    "y_coef[Intercept]": 1.0,
    "y_coef[t]": 0.2,
    "y_coef[x]": -0.3,
    "y_sigma": 0.4,
    "re_sd[y:Intercept]": 0.9,
    "re_sd[y:t]": 0.2,
    "re_corr[y:Intercept, y:t]": 0.3,
}
TRUTH = MARKER_TRUTH | {
    f"{cause}_{name}": value
    for cause, values in {
        "a": (-4.6, 1.3, 0.5, 0.3, 0.8),
        "b": (-2.8, 1.0, -0.4, 0.0, -0.4),
    }.items()
    for name, value in zip(
        ("log_rate", "shape", "coef[x]", "coef[w]", "coef[value(y)]"), values, strict=True
    )
}


def covariates(n, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame({"x": rng.integers(2, size=n), "w": rng.normal(size=n)})


def simulated(n, seed=0, markers=LINE, hazards=WEIBULL, truth=TRUTH, **options):
    defaults = {
        "subjects": covariates(n, seed),
        "visits": range(10),
        "censoring": (2, 12),
        "time": "t",
    }
    return pj.simulate_study(markers, hazards, truth, random_seed=seed, **defaults | options)


def by_hand(n, seed):
    """Simulate TRUTH with none of pmjoint's code. Also return the times before censoring."""
    rng, subjects = np.random.default_rng(seed), covariates(n, seed + 1)
    x, w = subjects.to_numpy().T
    b = rng.multivariate_normal([0, 0], [[0.81, 0.054], [0.054, 0.04]], n)
    start, slope = 1 - 0.3 * x + b[:, 0], 0.2 + b[:, 1]
    edges = np.linspace(0, 12, 601)
    value = start[:, None] + slope[:, None] * (edges[1:] + edges[:-1]) / 2
    times = []
    for rate, shape, by_x, by_w, alpha in [(-4.6, 1.3, 0.5, 0.3, 0.8), (-2.8, 1.0, -0.4, 0, -0.4)]:
        steps = np.exp((rate + by_x * x + by_w * w)[:, None] + alpha * value) * np.diff(
            edges**shape
        )
        totals = np.pad(steps.cumsum(axis=1), ((0, 0), (1, 0)))
        levels = rng.exponential(size=n)
        times.append(
            [np.interp(e, h, edges, right=np.inf) for e, h in zip(levels, totals, strict=True)]
        )
    time, cause = np.min(times, axis=0), np.array(["a", "b"])[np.argmin(times, axis=0)]
    censoring = np.minimum(rng.uniform(2, 14, n), 10)
    end = np.minimum(time, censoring)
    subjects = subjects.assign(
        id=range(n), follow_up=end, status=np.where(time < censoring, cause, "censored")
    )
    who = np.repeat(range(n), 10)
    t = np.tile(np.arange(10.0), n)
    t = t + (t > 0) * rng.uniform(-0.2, 0.2, len(t))
    visits = pd.DataFrame({"id": who, "t": t, "y": rng.normal(start[who] + slope[who] * t, 0.4)})
    return visits[t <= end[who]], subjects, time, cause


def fixed(model, params, draws=1):
    """Make a fit whose every draw is `params`."""
    values = np.tile(model._design.vector(params), (1, draws, 1))
    posterior = {
        v.name: (("chain", "draw", v.dim), values[..., v.positions])
        if v.dim
        else (("chain", "draw"), values[..., v.positions[0]])
        for v in model._design.layout.variables.values()
    }
    tree = xr.DataTree.from_dict({"posterior": xr.Dataset(posterior)})
    tree.attrs["integration"] = '{"rule": "GaussHermite", "nodes": 5, "time_nodes": 15}'
    return pj.Fit(model, tree)


def assert_recovers(result, truth, limit=4.5):
    # Some 400 estimates are checked in all, so the limit is a simultaneous one.
    z = ((result.params - pd.Series(truth)) / result.standard_errors).dropna()
    assert len(z) == len(truth)
    assert z.abs().max() < limit, z.round(1).to_dict()
