"""The data and models that the benchmarks time."""

from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import pmjoint as pj

QUIET: dict[str, Any] = {"random_seed": 1, "progressbar": False}
PBC: dict[str, Any] = {
    "id": "id",
    "time": "year",
    "follow_up": "years",
    "status": "status",
    "censored": "alive",
}
SIMULATED: dict[str, Any] = PBC | {"time": "t", "follow_up": "follow_up", "censored": "censored"}

HISTORIES = ("recurrent", "illness")
LINE = {"y": pj.Marker("y ~ t + x", "t")}
WEIBULL = {cause: pj.Hazard("x + w + value(y)", "weibull") for cause in "ab"}
TRUTH = {
    "y_coef[Intercept]": 1.0,
    "y_coef[t]": 0.2,
    "y_coef[x]": -0.3,
    "y_sigma": 0.4,
    "a_coef[x]": 0.5,
    "a_coef[w]": 0.3,
    "a_coef[value(y)]": 0.8,
    "a_log_rate": -4.6,
    "a_shape": 1.3,
    "b_coef[x]": -0.4,
    "b_coef[w]": 0.0,
    "b_coef[value(y)]": -0.4,
    "b_log_rate": -2.8,
    "b_shape": 1.0,
    "re_sd[y:Intercept]": 0.9,
    "re_sd[y:t]": 0.2,
    "re_corr[y:Intercept, y:t]": 0.3,
}

BILI = {"bili": pj.Marker("log(bili) ~ year", "year")}
CURVES = {
    name: pj.Marker(f"{response} ~ ns(year, 3)", "ns(year, 3)")
    for name, response in {"bili": "log(bili)", "ast": "log(ast)", "albumin": "albumin"}.items()
}
THREE = BILI | {
    "albumin": pj.Marker("albumin ~ year", "year"),
    "protime": pj.Marker("log(protime) ~ year", "year"),
}
COUNTS = {
    "platelet": pj.Marker("platelet ~ year", "year", "poisson"),
    "spiders": pj.Marker("spiders ~ year", "year", "bernoulli"),
}
# Each model's markers, and whether death and transplantation compete or count as one event.
PBC_MODELS = {
    "pbc_value": (BILI, False),
    "pbc_competing": (BILI, True),
    "pbc_square": (BILI, False),
    "pbc_three": (THREE, False),
    "pbc_binary": (BILI | {"hepato": pj.Marker("hepato ~ year", "1", "bernoulli")}, False),
    "pbc_student": ({"bili": pj.Marker("log(bili) ~ year", "year", "student_t")}, False),
    "pbc_spline": ({"bili": CURVES["bili"]}, True),
    "pbc_five": (CURVES | COUNTS, True),
}


class Shape(NamedTuple):
    subjects: int
    visits: int  # planned
    markers: dict[str, pj.Marker]
    causes: str
    rate: float  # on the log scale
    links: tuple[str, ...] = ("value",)
    sigma: float = 0.5
    missing: float = 0.0

    @property
    def formula(self) -> str:
        return " + ".join(["x", *(f"{link}({m})" for m in self.markers for link in self.links)])


def lines(count: int, family: str = "normal") -> dict[str, pj.Marker]:
    return {f"y{k}": pj.Marker(f"y{k} ~ t + x", "t", family) for k in range(count)}


SHAPES = {
    "sparse": Shape(256, 7, lines(3), "a", -4.4, ("value", "slope"), 1.0, 0.25),
    "binary_visits": Shape(400, 320, lines(1, "bernoulli"), "a", -3.3),
    "eight_markers": Shape(1500, 11, lines(8), "ab", -3.6),
}


def history_hazards(name: str, baseline: str = "spline") -> dict[str, pj.Hazard]:
    if name.startswith("recurrent"):
        formula = "x + value(y) + frailty(flare)"
        flare = pj.Hazard(formula, baseline, recurrent=True, clock="gap")
        return {"flare": flare, "dead": pj.Hazard(formula, baseline)}
    hazards = {name: pj.Hazard("x + value(y)", baseline) for name in ("ill", "dead")}
    return hazards | {"dead_ill": pj.Hazard("x + value(y)", baseline, "dead", after="ill")}


def simulate_histories(name: str, n: int) -> pj.Study:
    truth = {k: v for k, v in TRUTH.items() if k.startswith(("y_", "re_"))}
    hazards = {
        "ill": (-3.3, 1.2, -0.4, 0.6),
        "dead": (-4.2, 1.1, 0.3, 0.4),
        "dead_ill": (-3.2, 1, 0, 0.5),
    }
    if name.startswith("recurrent"):
        hazards = {"flare": (-1.6, 1.2, -0.4, 0.4), "dead": (-4.4, 1.3, 0.3, 0.7)}
        truth |= {"re_sd[flare:frailty]": 0.6, "dead_coef[frailty(flare)]": 0.8}
    for hazard, values in hazards.items():
        rows = (f"{hazard}_{row}" for row in ("log_rate", "shape", "coef[x]", "coef[value(y)]"))
        truth |= dict(zip(rows, values, strict=True))
    rng = np.random.default_rng(0)
    return pj.simulate_study(
        LINE,
        history_hazards(name, "weibull"),
        truth,
        subjects=pd.DataFrame({"x": rng.integers(2, size=n)}),
        visits=range(10),
        censoring=np.minimum(rng.uniform(2, 14, n), 10),
        time="t",
        random_seed=rng,
    )


def simulate(n: int, seed: int = 0, visits: Any = range(10), entry: float = 0) -> pj.Study:
    """Simulate TRUTH. Censoring is uniform on (2, 14), and at 10 at the latest."""
    rng = np.random.default_rng(seed)
    subjects = pd.DataFrame({"x": rng.integers(2, size=n), "w": rng.normal(size=n)})
    censoring = np.minimum(rng.uniform(2, 14, n), 10)
    if entry:
        subjects["entry"] = entry * censoring * rng.random(n)
    return pj.simulate_study(
        LINE,
        WEIBULL,
        TRUTH,
        subjects=subjects,
        visits=visits,
        censoring=censoring,
        time="t",
        entry="entry" if entry else None,
        population="origin",
        random_seed=rng,
    )


def simulate_markers(shape: Shape) -> pj.Study:
    """Simulate straight lines whose intercepts, and whose slopes, correlate by 0.3."""
    rng, names, truth = np.random.default_rng(0), list(shape.markers), {}
    for k, (name, marker) in enumerate(shape.markers.items()):
        truth |= {f"{name}_coef[Intercept]": 0, f"{name}_coef[t]": 0.1, f"{name}_coef[x]": -0.3}
        truth |= {f"re_sd[{name}:Intercept]": 0.9, f"re_sd[{name}:t]": 0.15}
        truth |= {f"{name}_sigma": shape.sigma} if marker.family == "normal" else {}
        for j, cause in enumerate(shape.causes):
            truth[f"{cause}_coef[value({name})]"] = 0.6 * np.cos(k + 2 * j) / np.sqrt(len(names))
            truth |= {f"{cause}_coef[slope({name})]": 0.5} if "slope" in shape.links else {}
    for cause in shape.causes:
        truth |= {f"{cause}_coef[x]": 0.4, f"{cause}_log_rate": shape.rate, f"{cause}_shape": 1.2}
    effects = [(name, term) for name in names for term in ("Intercept", "t")]
    for a, b in combinations(effects, 2):
        truth[f"re_corr[{':'.join(a)}, {':'.join(b)}]"] = 0.3 * (a[1] == b[1])
    study = pj.simulate_study(
        shape.markers,
        {cause: pj.Hazard(shape.formula, "weibull") for cause in shape.causes},
        truth,
        subjects=pd.DataFrame({"x": rng.integers(2, size=shape.subjects)}),
        visits=np.linspace(0, 10, shape.visits),
        censoring=np.minimum(rng.uniform(1, 12, shape.subjects), 10),
        time="t",
        random_seed=rng,
    )
    visits = study.visits.copy()
    visits[names] = visits[names].mask(rng.random(visits[names].shape) < shape.missing)
    return pj.Study(visits, study.subjects, **SIMULATED)


def write(name: str, folder: Path) -> None:
    """Write a model's tables, so that each package reads the same files."""
    data = "pbc" if name in PBC_MODELS else name
    if (folder / f"{data}_visits.csv").exists():
        return
    if data == "pbc":
        visits, subjects = pj.datasets.pbc()
    elif name in SHAPES:
        study = simulate_markers(SHAPES[name])
        visits, subjects = study.visits, study.subjects
    elif name.startswith(HISTORIES):
        study = simulate_histories(name, int("".join(filter(str.isdigit, name))))
        visits, subjects = study.visits, study.subjects
        study.events.to_csv(folder / f"{data}_events.csv", index=False)
    else:
        schedule = np.linspace(0, 10, 180) if name == "many_visits" else range(10)
        study = simulate(int("".join(filter(str.isdigit, name)) or 1000), visits=schedule)
        visits, subjects = study.visits, study.subjects
        if name == "many_covariates":
            noise = np.random.default_rng(1).normal(size=(len(subjects), 48))
            subjects = subjects.join(pd.DataFrame(noise).add_prefix("z"))
    visits.to_csv(folder / f"{data}_visits.csv", index=False)
    subjects.to_csv(folder / f"{data}_subjects.csv", index=False)


def heart_valve(table: pd.DataFrame) -> pj.JointModel:
    """Model joineRML's `heart.valve`, which is not ours to ship."""
    names = {"id": "num", "time": "time", "follow_up": "fuyrs", "status": "status"}
    responses = {"gradient": "log(grad)", "mass": "log(lvmi)", "ef": "ef"}
    links = " + ".join(f"value({name}) + slope({name})" for name in responses)
    return pj.JointModel(
        pj.Study(table, **names, censored=0),
        {name: pj.Marker(f"{each} ~ time + sex + hs", "time") for name, each in responses.items()},
        {"dead": pj.Hazard(f"age + {links}", status=1)},
    )


def load(name: str, folder: Path) -> pj.JointModel:
    """Read a model's tables. "sim5000" has value(y), and "shared5000" has shared(y)."""
    if name == "heart_valve":
        return heart_valve(pd.read_csv(folder / "heart_valve_visits.csv"))
    data = "pbc" if name in PBC_MODELS else name
    visits, subjects = (
        pd.read_csv(folder / f"{data}_{table}.csv") for table in ("visits", "subjects")
    )
    if name.startswith(HISTORIES):
        events = pd.read_csv(folder / f"{data}_events.csv")
        return pj.JointModel(
            pj.Study(visits, subjects, events=events, **SIMULATED), LINE, history_hazards(name)
        )
    if shape := SHAPES.get(name):
        hazards = dict.fromkeys(shape.causes, shape.formula)
        return pj.JointModel(pj.Study(visits, subjects, **SIMULATED), shape.markers, hazards)
    if data != "pbc":
        covariates = " + ".join(subjects.columns.difference(["id", "follow_up", "status"]))
        formula = f"{covariates} + {'shared' if name.startswith('shared') else 'value'}(y)"
        return pj.JointModel(
            pj.Study(visits, subjects, **SIMULATED), LINE, dict.fromkeys("ab", formula)
        )
    markers, compete = PBC_MODELS[name]
    formula = " + ".join(["age + drug", *(f"value({m})" for m in markers)])
    formula += " + I(value(bili) ** 2)" * (name == "pbc_square")
    causes = ["dead", "transplanted"]
    hazards: dict[str, Any] = (
        dict.fromkeys(causes, formula) if compete else {"event": pj.Hazard(formula, status=causes)}
    )
    return pj.JointModel(pj.Study(visits, subjects, **PBC), markers, hazards)
