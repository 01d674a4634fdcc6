"""Results depend neither on what columns are called, nor on who else is in the table."""

import numpy as np
import pandas as pd
import pytest

import pmjoint as pj

from .studies import SIMULATED, fixed

ROLES = ["t", "y", "count", "days", "a", "b", "group", "sw"]
PLAIN = {role: role for role in ROLES}
HOSTILE = [
    ["CD4+", "CD4-", "CD4_", "age.base", "age_base", "age base", "a.b.c", "a.b"],
    ["C", "I", "log", "scale", "center", "ns", "value", "Intercept"],
    ["µg", "x²", "x2", "âge", "体重", "lambda", "True", "_0_"],
    ["1", "log(a)", "Crohn's", 'in "quotes"', "a:b", "x | id", "y ~ t", "__class__"],
]
FIXED = [
    "ns({t}, 2) * {group} + scale({a}) + scale({b})",
    "C({t}) + poly({a}, 2) + I(center({b}) * center({b}))",
    "bs({t}, 4) + C({group}, reference='v') + ns({b}, 1) + {a}",
    "{t} + maximum({t} - {sw}, 0) + scale(center({a}) - {b})",
]
HAZARDS = [
    "{a} + center({b}):I({t} > {sw}) + value({y})",
    "I(({a} > 0) + ({b} > 5)) + C(scale({t}) > 0) + area({y}) + value({count})",
    "{b} * {group} + slope({y}) + mean({y}, lag=0.5)",
]


def tables(rng, size=24):
    subjects = pd.DataFrame(
        {
            "id": range(size),
            "follow_up": rng.uniform(3, 6, size),
            "status": np.resize(["event", "censored"], size),
            "a": rng.normal(size=size),
            "b": rng.normal(5, 2, size),
            "group": rng.choice(list("uvw"), size),
            "sw": rng.uniform(0, 5, size),
        }
    )
    visits = pd.DataFrame({"id": np.repeat(range(size), 4), "t": np.tile(np.arange(4.0), size)})
    rows = len(visits)
    values = {"y": rng.normal(size=rows), "count": rng.poisson(2, rows)}
    return visits.assign(**values, days=rng.uniform(1, 9, rows)), subjects


def build(seed, names):
    """Return a fit at random parameters, its parameters and its tables."""
    rng = np.random.default_rng(seed)
    visits, subjects = (table.rename(columns=names) for table in tables(rng))
    quoted = {role: f"`{name}`" for role, name in names.items()}
    markers = {
        "m": f"{{y}} ~ {FIXED[seed % len(FIXED)]}".format(**quoted),
        "n": pj.Marker(
            "{count} ~ 1".format(**quoted),
            family="poisson",
            offset="center(log({days}))".format(**quoted),
        ),
    }
    terms = HAZARDS[seed % len(HAZARDS)].format(**quoted | {"y": "m", "count": "n"})
    study = pj.Study(visits, subjects, **SIMULATED | {"time": names["t"]})
    model = pj.JointModel(study, markers, {"event": pj.Hazard(terms, "constant")})
    params = {row: rng.uniform(0.05, 0.2) for row in model.parameters}
    params |= {"event_log_rate": -4.0, "m_sigma": 1.0}
    return fixed(model, params), params, (visits, subjects)


def predictions(fit, tables):
    risks = fit.predict_risk(*tables, landmark=2.5, times=[4, 8])
    return risks, fit.predict_marker(*tables, landmark=2.5, times=[1.5, 8])


@pytest.mark.parametrize("seed", range(8))
def test_results_do_not_depend_on_the_names_of_columns(seed):
    names = np.random.default_rng(seed).permutation(HOSTILE[seed // 2]).tolist()
    results = []
    for each in (PLAIN, dict(zip(ROLES, names, strict=True))):
        fit, params, data = build(seed, each)
        means = [table["mean"] for table in predictions(fit, data)]
        results.append(np.concatenate([fit.model.log_likelihood(params), *means]))
    assert results[1] == pytest.approx(results[0], rel=1e-9)


@pytest.mark.parametrize("seed", range(4))
def test_a_prediction_does_not_depend_on_the_batch(seed):
    fit, _, data = build(seed, PLAIN)
    together = predictions(fit, data)
    for ids in ([seed], [5, 11, 17]):
        apart = predictions(fit, [table[table["id"].isin(ids)] for table in data])
        for whole, part in zip(together, apart, strict=True):
            expected = whole["mean"][whole["id"].isin(ids)].to_numpy()
            assert part["mean"].to_numpy() == pytest.approx(expected, rel=1e-6)


def test_a_marker_may_be_named_with_a_micro_sign():
    visits, subjects = tables(np.random.default_rng(0))
    study = pj.Study(visits.rename(columns={"y": "µg"}), subjects, **SIMULATED)
    model = pj.JointModel(study, {"µg": "µg ~ t"}, {"event": "value(µg) + shared(µg)"})
    rows = {"µg_coef[t]", "event_coef[value(µg)]", "event_coef[shared(µg)[Intercept]]"}
    assert rows <= set(model.parameters)
