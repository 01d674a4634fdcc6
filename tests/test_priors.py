"""Default priors stay weak, whatever the marker's scale, trend, origin or outliers."""

import logging

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import pmjoint as pj

from .studies import LINE, PBC, QUIET, SIMULATED, WEIBULL, pbc_model, simulated

EVENT = ["dead", "transplanted"]


def moves(fit, estimate):
    """The posterior means less the maximum, in posterior sds."""
    return ((fit.params - estimate.params) / fit.summary()["sd"]).dropna()


def level_study(n, seed, draw, per_sd=0.8):
    """Subjects with a standard normal level z, a constant hazard, and values `draw(rng, z, t)`."""
    rng = np.random.default_rng(seed)
    z = rng.normal(size=n)
    time = rng.exponential(8 * np.exp(-per_sd * z))
    subjects = pd.DataFrame({"id": range(n), "follow_up": np.minimum(time, 8)})
    subjects["status"] = np.where(time < 8, "a", "censored")
    who, t = np.repeat(range(n), 8), np.tile(np.arange(8.0), n)
    visits = pd.DataFrame({"id": who, "t": t, "y": draw(rng, z[who], t)})
    return pj.Study(visits[t < time[who]], subjects, **SIMULATED)


def albumin(typo, family):
    visits, subjects = pj.datasets.pbc()
    visits.loc[100, "albumin"] = typo or visits.loc[100, "albumin"]
    marker = pj.Marker("albumin ~ year", "year", family)
    hazard = pj.Hazard("age + value(y)", status=EVENT)
    return pj.JointModel(pj.Study(visits, subjects, **PBC), {"y": marker}, {"e": hazard})


def test_one_typo_leaves_a_student_t_association_alone():
    fit = albumin(999, "student_t").fit(**QUIET)
    clean = albumin(None, "student_t").maximize().params
    assert fit.params["e_coef[value(y)]"] == pytest.approx(clean["e_coef[value(y)]"], abs=0.15)


def test_one_typo_fails_a_normal_fit():
    with pytest.warns(pj.ConvergenceWarning, match="'y' has 1 gross outlier"):
        albumin(35, "normal").fit(draws=200, **QUIET)
    with pytest.warns(pj.ConvergenceWarning, match="gross outlier"):
        albumin(35, "normal").maximize()
    assert albumin(None, "normal").maximize().converged


FAMILIES = {
    "large counts": ("poisson", 0.05, lambda rng, u: rng.poisson(200_000 * np.exp(u)), {}),
    "small counts": ("poisson", 0.6, lambda rng, u: rng.poisson(np.exp(u)), {}),
    "overdispersed": (
        "negative_binomial",
        0.1,
        lambda rng, u: rng.poisson(rng.gamma(300, 5000 * np.exp(u) / 300)),
        {},
    ),
    "many trials": (
        "binomial",
        0.04,
        lambda rng, u: rng.binomial(50_000, expit(u - 2)),
        {"trials": 50_000},
    ),
    "gamma": ("gamma", 0.02, lambda rng, u: rng.gamma(5000, 1e6 * np.exp(u)), {}),
    "beta": ("beta", 0.05, lambda rng, u: rng.beta(4000 * expit(u), 4000 * expit(-u)), {}),
    "tiny": ("normal", 1e-4, lambda rng, u: rng.normal(7 + u, 5e-5), {}),
    "heavy tails": ("student_t", 100.0, lambda rng, u: u + 30 * rng.standard_t(2, len(u)), {}),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_with_ample_data_the_fit_is_the_maximum(name):
    family, sd, draw, options = FAMILIES[name]
    trend = sd * (0.2 if name == "small counts" else 5.0)
    study = level_study(500, 0, lambda rng, z, t: draw(rng, sd * z + trend * t))
    marker = pj.Marker("y ~ t", family=family, **options)
    model = pj.JointModel(study, {"y": marker}, {"a": pj.Hazard("shared(y)", "constant")})
    fit, row = model.fit(**QUIET), "a_coef[shared(y)[Intercept]]"
    assert moves(fit, model.maximize()).abs().max() < 0.35
    assert fit.params[row] == pytest.approx(0.8 / sd, abs=3 * fit.summary()["sd"][row])
    assert not fit.notes


@pytest.mark.parametrize("term", ["shared(y)", "t + value(y)"])
def test_a_steep_trend_does_not_shrink_the_association(term):
    study = level_study(400, 1, lambda rng, z, t: 50 + 15 * t + z + 0.5 * rng.normal(size=len(t)))
    model = pj.JointModel(study, {"y": "y ~ t"}, {"a": pj.Hazard(term, "constant")})
    fit = model.fit(**QUIET)
    assert moves(fit, model.maximize()).abs().max() < 0.35
    assert fit.params.filter(like="(y)").item() == pytest.approx(0.8, abs=0.2)


@pytest.mark.parametrize("association", ["value(y)", "shared(y)"])
def test_the_origin_of_a_random_slope_changes_nothing(association):
    def fit(random):
        marker = pj.Marker("log(bili) ~ year", random)
        hazard = pj.Hazard(f"age + {association}", status=EVENT)
        return pj.JointModel(pbc_model("pbc_value").study, {"y": marker}, {"e": hazard}).fit(
            **QUIET
        )

    plain, far = fit("year"), fit("I(year + 2000)")
    for ours, theirs in [("re_sd[y:year]", "re_sd[y:I(year + 2000)]"), ("e_coef[age]",) * 2]:
        sd = plain.summary()["sd"][ours]
        assert far.params[theirs] == pytest.approx(plain.params[ours], abs=0.12 * sd)
    steps = [each.idata["sample_stats"]["n_steps"].mean() for each in (plain, far)]
    assert steps[1] < 3.1 and steps[0] < 3.1


@pytest.mark.parametrize(
    ("term", "baseline"),
    [
        ("value(y) + value(y):I(year > 5)", {"baseline": "piecewise", "knots": [2, 5, 8]}),
        ("area(y)", {}),
        ("value(y) + value(y):year", {}),
        ("value(y) + value(y):ns(year, 2)", {}),
        ("value(y) + age + age:year", {}),
        ("value(y) + age * year", {}),
    ],
)
def test_a_term_that_varies_with_time_does_not_depend_on_an_origin(term, baseline):
    def fit(unit, born):
        visits, subjects = pj.datasets.pbc()
        tables = (
            visits.assign(y=np.log(visits["protime"] / unit)),
            subjects.assign(age=subjects["age"] - born),
        )
        hazard = pj.Hazard(term, status=EVENT, **baseline)
        return pj.JointModel(
            pj.Study(*tables, **PBC), {"y": pj.Marker("y ~ year", "year")}, {"e": hazard}
        ).fit(**QUIET)

    centred, far = fit(11, 50), fit(1, -1900)
    difference = ((far.params - centred.params) / centred.summary()["sd"]).filter(like="e_coef")
    assert difference.drop("e_coef[year]", errors="ignore").abs().max() < 0.25


def test_the_baseline_absorbs_a_markers_trend():
    def association(trend):
        study = level_study(400, 1, lambda rng, z, t: trend * t + z + 0.5 * rng.normal(size=len(t)))
        fit = pj.JointModel(study, {"y": "y ~ t"}, {"a": "value(y)"}).fit(**QUIET)
        return fit.params["a_coef[value(y)]"]

    assert association(50) == pytest.approx(association(0), abs=0.02)


def test_a_covariates_outlier_leaves_its_prior_weak():
    study = simulated(400)
    subjects = study.subjects
    subjects.loc[(subjects["status"] == "censored").idxmax(), "w"] = -99_999
    hazards = WEIBULL | {"b": pj.Hazard("value(y)", "weibull")}
    model = pj.JointModel(pj.Study(study.visits, subjects, **SIMULATED), LINE, hazards)
    assert abs(moves(model.fit(**QUIET), model.maximize())["a_coef[w]"]) < 0.2


def test_a_prior_that_the_data_overrule_is_widened(tmp_path):
    # A log hazard ratio of 15 for one sd is six prior sds out.
    rng, n = np.random.default_rng(0), 40
    w = rng.normal(size=n)
    time = rng.exponential(np.exp(-15 * w))
    table = pd.DataFrame({"id": range(n), "w": w, "t": 0, "follow_up": np.minimum(time, 1)})
    table["status"], level = np.where(time < 1, "a", "censored"), rng.normal(size=n)
    table = pd.concat([table.assign(y=rng.normal(level, 0.5)) for _ in range(4)])
    specification = pj.Study(table, **SIMULATED), {"y": "y ~ 1"}, {"a": pj.Hazard("w", "constant")}
    fit, estimate = (
        pj.JointModel(*specification).fit(**QUIET),
        pj.JointModel(*specification).maximize(),
    )
    assert "overruled the default prior of 'a_coef[w]'" in repr(fit)
    assert abs(moves(fit, estimate)["a_coef[w]"]) < 0.3
    stubborn = pj.JointModel(*specification, {"a_coef[w]": pj.Prior("Normal", sigma=2.5 / w.std())})
    assert moves(stubborn.fit(**QUIET), estimate)["a_coef[w]"] < -0.6
    fit.save(tmp_path / "fit.nc")
    assert pj.load(tmp_path / "fit.nc").extend(200, **QUIET).notes == fit.notes


def test_the_origin_of_a_covariate_in_an_ordinal_marker_changes_nothing():
    study = level_study(300, 0, lambda rng, z, t: np.digitize(rng.logistic(1.5 * z), [-1, 0, 1]))

    def fit(origin):
        subjects = study.subjects.assign(
            year=lambda s: origin + s["id"] % 10, arm=lambda s: s["id"] % 2
        )
        marker = pj.Marker("y ~ t + year", family="ordinal")
        hazards = {"a": "arm * value(y)"}
        return pj.JointModel(
            pj.Study(study.visits, subjects, **SIMULATED), {"y": marker}, hazards
        ).fit(**QUIET)

    plain, far = fit(0), fit(2000)
    rows = ["y_coef[year]", "a_coef[value(y)]", "a_coef[arm:value(y)]", "re_sd[y:Intercept]"]
    assert ((far.params - plain.params) / plain.summary()["sd"])[rows].abs().max() < 0.15


def test_where_the_data_say_little_the_prior_is_said_to_speak(caplog):
    study = simulated(200)
    spared = (study.subjects["status"] != "a") & (study.subjects["id"] % 10 == 0)
    study = pj.Study(study.visits, study.subjects.assign(spared=1 * spared), **SIMULATED)
    hazards = WEIBULL | {"a": pj.Hazard("spared + value(y)", "weibull")}
    with caplog.at_level(logging.WARNING, "pmjoint"):
        fit = pj.JointModel(study, LINE, hazards).fit(random_seed=1)
    (note,) = fit.notes
    assert "say little about 'a_coef[spared]'" in note
    assert note in caplog.text
    assert fit.prior_influence()["share"].drop("a_coef[spared]").max() < 0.1


def test_the_reported_move_is_what_a_flat_prior_would_undo():
    visits, subjects = (table[table["id"] <= 30] for table in pj.datasets.pbc())
    flat = {"re_corr": pj.Prior("LKJCorr", eta=1)}
    fit, other = (
        pbc_model("pbc_value", "constant", (visits, subjects), priors=priors).fit(
            draws=4000, **QUIET
        )
        for priors in ({}, flat)
    )
    row = "re_corr[bili:Intercept, bili:year]"
    moved = (fit.params[row] - other.params[row]) / fit.summary()["sd"][row]
    assert moved < -0.05
    assert fit.prior_influence()["moved"][row] == pytest.approx(moved, abs=0.1)
