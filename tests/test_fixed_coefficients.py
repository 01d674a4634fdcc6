"""A fixed coefficient means the same on any study, or else it is refused."""

import re

import numpy as np
import pandas as pd
import pytest

import pmjoint as pj

from .studies import PBC, fixed

VISITS, SUBJECTS = pj.datasets.pbc()
STUDY = pj.Study(VISITS, SUBJECTS, **PBC)
YOUNGER = STUDY.select(SUBJECTS.query("age < 50 and years < 9")["id"])
DEAD = ["dead", "transplanted"]


def model(formula, baseline="constant", priors=None, study=STUDY, markers=None, **options):
    hazard = pj.Hazard(formula, baseline, DEAD, **options)
    return pj.JointModel(study, markers or {}, {"d": hazard}, priors)


def written_out(model, call):
    return re.search(rf"{re.escape(call)} (?:is|has) (.*)", repr(model))[1]


@pytest.mark.parametrize(
    "call",
    [
        *("ns(age, 1)", "ns(age, 3)", "cr(age, knots=[45])", "bs(age, 5)", "bs(age, 2, degree=2)"),
        *("poly(age, 3)", "scale(age)", "center(age - 90)"),
    ],
)
def test_what_a_model_prints_gives_a_younger_study_the_same_hazards(call):
    source = model(call)
    values = np.r_[np.linspace(0.3, 0.9, len(source.parameters) - 1), -3]
    expected = source.log_likelihood(dict(zip(source.parameters, values, strict=True)))
    formula = written_out(source, call)
    params = dict(zip(model(formula).parameters, values, strict=True))
    moved = model(formula, priors=params, study=YOUNGER)
    np.testing.assert_allclose(moved.log_likelihood(params), expected[YOUNGER.ids], atol=1e-9)
    assert "Learned" not in repr(moved)


def test_a_natural_spline_with_a_boundary_passes_through_its_coefficients():
    own = model("ns(age, knots=[55], boundary=[30, 80])", study=YOUNGER)
    params = dict(zip(own.parameters, [0.4, 1.5, -3], strict=True))
    risks = fixed(own, params).population_risk(pd.DataFrame({"age": [30, 55, 80]}), times=[2])
    expected = 1 - np.exp(-2 * np.exp([-3, -2.6, -1.5]))
    np.testing.assert_allclose(risks.query("cause == 'd'")["mean"], expected, atol=1e-4)


@pytest.mark.parametrize("baseline", ["spline", "piecewise"])
def test_a_baseline_moves_to_a_shorter_study_with_its_knots_and_boundary(baseline):
    source = model("1", baseline)
    params = source.maximize().params
    options = eval(f"dict({written_out(source, 'the baseline')})")
    moved = model("1", baseline, dict(params), YOUNGER, **options)
    expected = source.log_likelihood(params)[YOUNGER.ids]
    np.testing.assert_allclose(moved.log_likelihood(params), expected, atol=1e-6)
    with pytest.raises(pj.SpecificationError, match=r"d_baseline\[0\].*Hazard.*knots=\["):
        model("1", baseline, dict(params), YOUNGER)


@pytest.mark.parametrize(
    ("formula", "priors", "advice"),
    [
        ("ns(age, 2)", {"d_coef[ns(age, 2)[1]]": 0.5}, r"ns\(age, knots=\[.*boundary=\[26\."),
        ("ns(age, knots=[50])", {"d_coef": 0.5}, "boundary="),
        ("ns(age, 2, boundary=[20, 80])", {"d_coef": 0.5}, "knots="),
        ("bs(age, 4):drug", {"d_coef": 0.5}, "boundary="),
        ("poly(age, 2)", {"d_coef": 0.5}, r"\*\* 2"),
        ("scale(age)", {"d_coef": 0.5}, r"I\(\(age - 50\.\d+\) / 10\.\d+\)"),
        ("I(center(age) ** 2)", {"d_coef": 0.01}, r"I\(age - 50\."),
        ("center(age)", {"d_log_rate": -3}, r"d_log_rate.*I\(age - 50\."),
        ("center(age)", {"d_log_rate": 0, "d_coef": 0.1}, "d_log_rate"),
        ("drug * center(age)", {"d_coef[drug[T.placebo]]": 0.2}, "placebo.*center"),
    ],
)
def test_fixing_what_rests_on_the_study_is_refused(formula, priors, advice):
    with pytest.raises(pj.SpecificationError, match=advice):
        model(formula, priors=priors)


@pytest.mark.parametrize(
    ("marker", "formula", "key"),
    [
        (pj.Marker("log(bili) ~ ns(year, 2)"), "1", "y_coef[ns(year, 2)[2]]"),
        (pj.Marker("log(bili) ~ center(year)"), "1", "y_coef[Intercept]"),
        (pj.Marker("log(bili) ~ 0 + sex + center(year)"), "1", "y_coef[sex[f]]"),
        (pj.Marker("scale(bili) ~ year"), "1", "y_coef[year]"),
        (pj.Marker("center(bili) ~ year"), "1", "y_coef[Intercept]"),
        (pj.Marker("log(bili) ~ year", "scale(year)"), "1", "re_sd[y:scale(year)]"),
        (
            pj.Marker("log(bili) ~ year", "center(year)"),
            "shared(y)",
            "d_coef[shared(y)[Intercept]]",
        ),
        (pj.Marker("log(bili) ~ year"), "ns(value(y), 2)", "d_coef"),
    ],
)
def test_so_it_is_in_markers_effects_and_curves(marker, formula, key):
    with pytest.raises(pj.SpecificationError, match="cannot be fixed, since its meaning"):
        model(formula, priors={key: 0.5}, markers={"y": marker})


def test_what_means_the_same_everywhere_can_be_fixed():
    model("ns(age, 2)", priors={"d_coef": 0, "d_log_rate": -3})
    model("center(age)", priors={"d_coef": 0.05})
    model("ns(age, 2) + drug", priors={"d_coef[drug[T.placebo]]": 0.2})
    model("1", "spline", priors={"d_baseline": -3, "d_baseline_sd": 0.2})


def test_a_saved_fit_with_such_a_coefficient_opens_but_cannot_move(tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("pmjoint._inference.bound.refuse_fixed_on_learned", lambda *_: None)
        own = model("ns(age, 2)", priors={"d_coef": 0.5})
    own.fit(draws=500, random_seed=1, progressbar=False).save(tmp_path / "fit.nc")
    loaded = pj.load(tmp_path / "fit.nc")
    with pytest.raises(pj.SpecificationError, match="cannot be fixed"):
        loaded.model.with_study(YOUNGER)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: model("ns(age, 2, Boundary.knots=c(20, 80))"), r"write boundary=\[low, high\]"),
        (lambda: model("ns(age, 2, boundary=[80, 20])"), "two rising numbers"),
        (lambda: model("bs(age, knots=[90], boundary=[20, 80])"), "inside boundary"),
        (lambda: model("1", "spline", knots=[9], boundary=[0, 8]), "inside boundary"),
        (lambda: model("1", "spline", knots=[20]), "give boundary="),
        (lambda: model("1", "spline", boundary=[-1, 8]), "from 0 on"),
        (lambda: model("1", "weibull", boundary=[0, 8]), "Only a spline"),
    ],
)
def test_a_wrong_boundary_gets_a_message(make, message):
    with pytest.raises(pj.SpecificationError, match=message):
        make()
