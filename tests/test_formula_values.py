"""A formula's columns hold what a statistician reads it to mean."""

import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.interpolate import CubicSpline

import pmjoint as pj
from pmjoint._formula.formula import Formula
from pmjoint._formula.parsing import parse
from pmjoint._model.measurement import learn_measurement
from pmjoint._storage.encoding import loads
from pmjoint._storage.format1 import upgrade_formula

from .studies import SIMULATED, fixed

AGE = np.array([35.0, 45, 55, 65, 52, 41])
OTHER = np.array([3.0, 1, 4, 1, 5, 9])
TIME = np.array([0.0, 1, 2, 4, 6, 10])


def study(visits=None, **covariates):
    """One subject for each value of the covariates, with one visit."""
    size = len(next(iter(covariates.values()), AGE))
    subjects = pd.DataFrame({"id": range(size), "follow_up": 10.0, "status": "a", **covariates})
    visits = pd.DataFrame({"id": range(size), "t": np.resize(TIME, size), **(visits or {})})
    return pj.Study(visits, subjects, **SIMULATED)


def design(text, **covariates):
    cohort = study(**covariates)._data.cohort
    where = cohort, cohort.visits.subject, cohort.visits.time
    formula = Formula.read(parse(text)).learn(*where)
    return pd.DataFrame(formula.rows(*where), columns=formula.labels)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("I((age > 40) + (age > 50) + (age > 60))", [0, 1, 2, 3, 2, 1]),
        ("I(-(age > 50))", [0, 0, -1, -1, -1, 0]),
        ("I((age > 60) - (age < 40))", [-1, 0, 0, 1, 0, 0]),
        ("exp(age > 50)", np.exp([0.0, 0, 1, 1, 1, 0])),
        ("I(40 < age <= 52)", [0, 1, 0, 0, 1, 1]),
        ("I((age > 60) | flag)", [1, 0, 0, 1, 0, 1]),
        ("I(center(age) * center(age))", (AGE - AGE.mean()) ** 2),
        ("I(dose > 0.1)", [0, 0, 1, 0, 0, 1]),
        ("I(dose == 0.1)", [1, 0, 0, 1, 0, 0]),
        ("ns(age, 1)", (AGE - 35) / 30),
    ],
)
def test_an_expression_is_arithmetic(text, expected):
    dose = np.array([0.1, 0, 0.2] * 2, np.float32)
    found = design(f"0 + {text}", age=AGE, flag=[1, 0, 0, 0, 0, 1], dose=dose)
    assert found.to_numpy().ravel() == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    ("a", "b"), [("CD4+", "CD4-"), ("age.base", "age_base"), ("x²", "x2"), ("a.b.c", "a.b")]
)
def test_columns_with_similar_names_keep_their_own_scales(a, b):
    found = design(f"0 + scale(`{a}`) + scale(`{b}`) + I(`{a}` - `{b}`)", **{a: AGE, b: OTHER})
    scaled = [(x - x.mean()) / x.std(ddof=1) for x in (AGE, OTHER)]
    assert pytest.approx(np.array([*scaled, AGE - OTHER])) == found.to_numpy().T


def test_a_column_called_intercept_has_its_own_coefficient():
    data = study({"y": OTHER}, Intercept=AGE)
    model = pj.JointModel(data, {"y": "y ~ Intercept"}, {"a": "Intercept"})
    for row in ("y_coef[Intercept]", "y_coef[`Intercept`]", "a_coef[`Intercept`]"):
        assert row in model.parameters


def test_a_natural_spline_is_zero_at_its_lowest_knot():
    curves = CubicSpline([0, 3, 5, 10], np.eye(4)[:, 1:], bc_type="natural")
    assert design("0 + ns(t, knots=[3, 5])").to_numpy() == pytest.approx(curves(TIME), abs=1e-12)
    assert design("0 + ns(t, 2)").iloc[0].tolist() == pytest.approx([0, 0], abs=1e-12)


def test_too_many_columns_are_refused_before_they_are_built():
    site, doctor = np.random.default_rng(0).integers(150, size=(2, 20_000))
    tracemalloc.start()
    with pytest.raises(pj.SpecificationError, match="at least 22,500 columns"):
        design("C(site) * C(doctor)", site=site, doctor=doctor)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6


@pytest.mark.parametrize("limit", [0.1, np.float32(0.1), "narrow", "wide"])
@pytest.mark.parametrize("dtype", ["float32", "Float32", "float64"])
def test_a_value_at_its_limit_is_censored_in_any_precision(limit, dtype):
    y = pd.Series([0.1, 0.1001, 0.05, 0.7, 0.1, 0.3], dtype=dtype)
    cohort = study({"y": y, "narrow": np.float32(0.1), "wide": 0.1})._data.cohort
    marker = pj.Marker("y ~ 1", lower_limit=limit, upper_limit=0.7)
    assert learn_measurement(marker, cohort).read(cohort).side.tolist() == [-1, 0, -1, 1, -1, 0]


def test_an_offset_keeps_the_centre_that_it_learned():
    data = study({"y": OTHER, "days": AGE})
    marker = pj.Marker("y ~ 1", family="poisson", offset="center(log(days))")
    alone = learn_measurement(marker, data._data.cohort).read(data.select([2])._data.cohort)
    assert alone.offset == pytest.approx([np.log(55) - np.log(AGE).mean()])


def test_an_offset_that_format_1_did_not_store_is_not_learned_from_new_subjects():
    cohort = study({"y": OTHER, "days": AGE})._data.cohort
    marker = pj.Marker("y ~ 1", family="poisson", offset="center(days)")
    saved = learn_measurement(marker, cohort)
    state = upgrade_formula({"levels": {"days": None}, "changing": []}, "offset", "t")
    saved.formulas["offset"] = saved.formulas["offset"].restore(state)
    assert saved.read(cohort).offset == pytest.approx(AGE - AGE.mean())
    with pytest.raises(pj.SpecificationError, match="Fit the model again"):
        saved.read(replace(cohort, landmark=TIME))


@pytest.mark.parametrize("trials", [10.0, np.int64(10), np.float32(10)])
def test_trials_of_any_numeric_type_are_counted(trials):
    marker = pj.Marker("y ~ 1", family="binomial", trials=trials)
    model = pj.JointModel(study({"y": OTHER}), {"y": marker}, {"a": pj.Hazard("1", "constant")})
    params = {"y_coef[Intercept]": 0.0, "a_log_rate": -2.0, "re_sd[y:Intercept]": 1.0}
    assert fixed(model, params).population_marker(times=1)["mean"].item() == pytest.approx(5)


SAVED = loads((Path(__file__).parent / "saved" / "format-1-formulas.json").read_text())


@pytest.mark.parametrize("text", SAVED["formulas"])
def test_a_formula_saved_in_format_1_keeps_its_columns(text):
    # The first release wrote both the state and the rows.
    saved, cohort = SAVED["formulas"][text], study(**SAVED["covariates"])._data.cohort
    formula = Formula.read(parse(text)).restore(upgrade_formula(saved["state"], "fixed", "t"))
    for row in range(len(TIME)):
        found = formula.rows(cohort, np.array([row]), TIME[row : row + 1])
        assert found[0] == pytest.approx(saved["rows"][row], abs=1e-12)
