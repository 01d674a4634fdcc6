"""The data and models that the benchmarks time."""

from pathlib import Path
from typing import Any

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
    "pbc_three": (THREE, False),
    "pbc_binary": (BILI | {"hepato": pj.Marker("hepato ~ year", "1", "bernoulli")}, False),
    "pbc_spline": ({"bili": CURVES["bili"]}, True),
    "pbc_three_competing": (THREE, True),
    "pbc_five": (CURVES | COUNTS, True),
}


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


def write(name: str, folder: Path) -> None:
    """Write a model's tables, so that each package reads the same files."""
    data = "pbc" if name in PBC_MODELS else name
    if (folder / f"{data}_visits.csv").exists():
        return
    if data == "pbc":
        visits, subjects = pj.datasets.pbc()
    else:
        schedule = np.linspace(0, 10, 180) if name == "many_visits" else range(10)
        study = simulate(int("".join(filter(str.isdigit, name)) or 1000), visits=schedule)
        visits, subjects = study.visits, study.subjects
        if name == "many_covariates":
            noise = np.random.default_rng(1).normal(size=(len(subjects), 48))
            subjects = subjects.join(pd.DataFrame(noise).add_prefix("z"))
    visits.to_csv(folder / f"{data}_visits.csv", index=False)
    subjects.to_csv(folder / f"{data}_subjects.csv", index=False)


def load(name: str, folder: Path) -> pj.JointModel:
    """Read a model's tables. "sim5000" has value(y), and "shared5000" has shared(y)."""
    data = "pbc" if name in PBC_MODELS else name
    visits, subjects = (
        pd.read_csv(folder / f"{data}_{table}.csv") for table in ("visits", "subjects")
    )
    if data != "pbc":
        covariates = " + ".join(subjects.columns.difference(["id", "follow_up", "status"]))
        formula = f"{covariates} + {'shared' if name.startswith('shared') else 'value'}(y)"
        return pj.JointModel(
            pj.Study(visits, subjects, **SIMULATED), LINE, dict.fromkeys("ab", formula)
        )
    markers, compete = PBC_MODELS[name]
    formula = " + ".join(["age + drug", *(f"value({m})" for m in markers)])
    causes = ["dead", "transplanted"]
    hazards: dict[str, Any] = (
        dict.fromkeys(causes, formula) if compete else {"event": pj.Hazard(formula, status=causes)}
    )
    return pj.JointModel(pj.Study(visits, subjects, **PBC), markers, hazards)
