"""Age clocks, ties, sparse visits and mixtures. Their times are in benchmarks/."""

import numpy as np
import pandas as pd
import pytest

import pmjoint as pj
from pmjoint._inference.plan import Plan

from .studies import LINE, QUIET, SIMULATED, TRUTH, WEIBULL, by_hand, fixed, simulated


def by_age(n, seed=0):
    """People who enter aged 55 to 85. Their diabetes at entry goes with their marker's level."""
    rng = np.random.default_rng(seed)
    entry, level, slope = rng.uniform(55, 85, n), rng.normal(size=n), rng.normal(0.02, 0.03, n)
    dm = 1 * (level + rng.normal(size=n) > 1)
    # The log hazard is a line in age, so its integral inverts in closed form.
    start = -3.3 + 0.08 * (entry - 70) + 0.7 * dm + 0.5 * (level + slope * (entry - 70))
    rise = 0.08 + 0.5 * slope
    wait = np.log1p(rise * rng.exponential(size=n) / np.exp(start)) / rise
    subjects = pd.DataFrame({"id": range(n), "entry": entry, "dm": dm})
    subjects["follow_up"] = entry + np.minimum(wait, 10)
    subjects["status"] = np.where(wait < 10, "a", "censored")
    who, since = np.repeat(range(n), 5), np.tile(np.arange(0.0, 10, 2), n)
    age = entry[who] + since
    y = rng.normal(level[who] + slope[who] * (age - 70), 0.4)
    return pd.DataFrame({"id": who, "t": age, "y": y})[since < wait[who]], subjects


def age_model(visits, subjects, random="t", **options):
    study = pj.Study(visits, subjects, entry="entry", **SIMULATED)
    marker = pj.Marker("y ~ t + I(t ** 2)", random)
    return pj.JointModel(study, {"y": marker}, {"a": "dm + value(y)"}, **options)


@pytest.fixture(scope="module")
def aged():
    return age_model(*by_age(1500)).fit(**QUIET)


def test_a_covariate_measured_at_entry_is_not_carried_back_to_birth(aged):
    truth = pd.Series({"a_coef[dm]": 0.7, "a_coef[value(y)]": 0.5, "re_sd[y:t]": 0.03})
    assert ((aged.params - truth) / aged.summary()["sd"]).abs().max() < 3
    assert aged.model.population == aged.model.with_study(aged.model.study).population == "entrants"


def test_years_taken_off_an_age_clock_change_nothing(aged):
    visits, subjects = by_age(1500)
    subjects[["entry", "follow_up"]] -= 50
    other = age_model(visits.assign(t=visits["t"] - 50), subjects).fit(**QUIET)
    rows = ["a_coef[dm]", "a_coef[value(y)]", "re_sd[y:t]", "y_coef[I(t ** 2)]"]
    assert ((aged.params - other.params) / aged.summary()["sd"])[rows].abs().max() < 0.15


def test_a_risk_on_an_age_clock_starts_at_a_landmark(aged):
    profile = pd.DataFrame({"dm": [0]})
    for question in ({"times": 10}, {"times": 70}, {"landmark": 40, "times": 70}):
        with pytest.raises(pj.SpecificationError, match=r"Nobody was observed before t = 55"):
            aged.population_risk(profile, **question)
    rng = np.random.default_rng(0)
    level, slope = rng.normal(size=100_000), rng.normal(0.02, 0.03, 100_000)
    rise = 0.08 + 0.5 * slope
    exact = -np.expm1(-np.exp(-3.3 + 0.5 * level) * np.expm1(10 * rise) / rise).mean()
    found = aged.population_risk(profile, landmark=70, times=80, ci_prob=0.998).iloc[0]
    assert found["lower"] < exact < found["upper"]


def test_a_prediction_counts_survival_from_entry(aged):
    fit, visits = (
        fixed(aged.model, aged.params),
        pd.DataFrame({"id": 1, "t": [60.0, 62], "y": [1.0, 2]}),
    )

    def risk(**entry):
        subjects = pd.DataFrame({"id": [1], "dm": 1, **entry})
        return fit.predict_risk(visits, subjects, landmark=80, times=85)["mean"][0]

    # Having survived for longer under observation is better news.
    assert risk(entry=56) < risk(entry=60) < risk(entry=79)
    with pytest.raises(pj.DataError, match="no column 'entry'"):
        risk(entered=60)


@pytest.mark.parametrize("population", ["entrants", "origin"])
def test_simulated_entrants_are_selected_only_from_the_origin(population):
    truth = {"y_coef[Intercept]": 0, "y_sigma": 0.01, "re_sd[y:Intercept]": 1}
    study = pj.simulate_study(
        {"y": "y ~ 1"},
        {"a": pj.Hazard("value(y)", "constant")},
        truth | {"a_log_rate": 0, "a_coef[value(y)]": 1},
        subjects=pd.DataFrame({"entered": np.ones(5000)}),
        entry="entered",
        visits=[1],
        censoring=2,
        population=population,
        random_seed=0,
    )
    b = np.linspace(-8, 8, 801)
    weights = np.exp(-(b**2) / 2 - np.exp(b) * (population == "origin"))
    assert study.visits["y"].mean() == pytest.approx(np.average(b, weights=weights), abs=0.05)


@pytest.mark.parametrize("grid", [0, 3])
def test_heavy_ties_leave_a_spline_smooth(grid):
    visits, subjects, *_ = by_hand(200, 3)
    if grid:
        subjects["follow_up"] = np.ceil(subjects["follow_up"] / grid) * grid
    else:
        # Many events are found only at the closing visit.
        subjects.loc[(subjects["follow_up"] > 5) & (subjects["status"] == "b"), "follow_up"] = 10
        subjects.loc[subjects["follow_up"] == 10, "status"] = "b"
    study = pj.Study(visits, subjects, **SIMULATED)
    model = pj.JointModel(study, LINE, dict.fromkeys("ab", "x + w + value(y)"))
    fit, weibull = model.fit(**QUIET), pj.JointModel(study, LINE, WEIBULL).maximize()
    rows = ["a_coef[value(y)]", "b_coef[value(y)]"]
    for params in (fit.params, model.maximize().params):
        assert ((params - weibull.params) / weibull.standard_errors)[rows].abs().max() < 1
    assert fit.integration.time_nodes <= 32
    assert "'b' are tied" in repr(fit)


def test_about_one_early_visit_each():
    _, subjects, *_ = by_hand(400, 0)
    visits = by_hand(400, 0)[0].query("t < 2.5")
    visits = visits[np.random.default_rng(0).random(len(visits)) < 400 / len(visits)]
    fit = pj.JointModel(pj.Study(visits, subjects, **SIMULATED), LINE, WEIBULL).fit(**QUIET)
    assert ((fit.params - pd.Series(TRUTH)) / fit.summary()["sd"]).abs().max() < 4
    assert fit.idata["sample_stats"]["n_steps"].sum() < 40_000


def test_terms_that_only_seem_to_follow_time_are_refused():
    visits, subjects, *_ = by_hand(100, 0)
    study = pj.Study(visits.assign(week=visits["t"].round()), subjects, **SIMULATED)
    hazards = dict.fromkeys("ab", pj.Hazard("value(y)", "constant"))
    for term in ("week", "C(week)"):
        model = pj.JointModel(study, {"y": f"y ~ {term}"}, hazards)
        with pytest.raises(pj.SpecificationError, match="'week' moves with time"):
            fixed(model, model.maximize().params).score(landmark=2, horizon=5)
    with pytest.raises(pj.SpecificationError, match="holds for a moment only"):
        pj.JointModel(study, {"y": "y ~ I(t == 1)"}, hazards)


def mixture(seed, points=None):
    rng = np.random.default_rng(seed)
    weights = rng.dirichlet([4] * 3)
    points = rng.normal(size=(3, 2)) * [1, 0.3] if points is None else points
    points = (points - weights @ points)[np.argsort(points[:, 0])]
    truth = {"y_coef[Intercept]": 1, "y_coef[time]": 0.2, "y_sigma": 0.4, "a_log_rate": -3.5}
    truth["a_coef[value(y)]"] = 0.5
    for c, (point, weight) in enumerate(zip(points, weights, strict=True)):
        truth |= {f"re_support[{c}, y:Intercept]": point[0], f"re_support[{c}, y:time]": point[1]}
        truth[f"re_weight[{c}]"] = weight
    specification = {"y": pj.Marker("y ~ time", "time")}, {"a": pj.Hazard("value(y)", "constant")}
    options = {"random_effects": pj.Discrete(3)}
    study = pj.simulate_study(
        *specification, truth, subjects=400, visits=range(6), censoring=6, random_seed=0, **options
    )
    return pj.JointModel(study, *specification, **options), truth


@pytest.mark.filterwarnings("ignore::pmjoint.ConvergenceWarning")
@pytest.mark.parametrize("seed", range(12))
def test_a_mixture_reaches_the_truths_likelihood(seed):
    model, truth = mixture(seed)
    assert model.maximize().log_likelihood > model.log_likelihood(truth).sum()


def test_a_mixture_with_two_equal_modes_says_so():
    # Three equal classes in a row, for two points: the middle one can join either side.
    rng = np.random.default_rng(0)
    values = np.add.outer([-2.0, 0, 2], rng.normal(0, 0.3, (30, 6))).reshape(90, 6)
    values[45:] = -values[:45]
    table = pd.DataFrame({"id": np.repeat(range(90), 6), "t": np.tile(range(6), 90)})
    table = table.assign(y=values.ravel(), follow_up=6 + table["id"] / 90, status="a")
    model = pj.JointModel(
        pj.Study(table, **SIMULATED),
        {"y": "y ~ 1"},
        {"a": pj.Hazard("1", "constant")},
        random_effects=pj.Discrete(2),
    )
    for call in (model.maximize, lambda: model.fit(**QUIET)):
        with pytest.warns(pj.ConvergenceWarning, match="other modes? of comparable mass"):
            call()


def test_the_gradient_is_exact_where_effects_are_all_but_collinear():
    # On an age clock, a quadratic's correlations are within 1e-8 of singular if an sd is small.
    markers = {"y": pj.Marker("y ~ t + x", "I(t + 70) + I((t + 70) ** 2)")}
    bound = pj.JointModel(simulated(200), markers, WEIBULL)._bound
    laplace = Plan.make(bound.records, bound.priors, "marginal", pj.GaussHermite(5), 2).laplace
    space, steps = laplace.space, 1e-3 * laplace.mode.root.T
    coordinates = space.at(laplace.mode.x).rows[0].copy()
    coordinates[-5] *= 0.0003
    x = space.locate(coordinates)
    a, b, c = space.at(x).params[-3:]
    assert np.linalg.eigvalsh([[1, a, b], [a, 1, c], [b, c, 1]])[0] < 1e-8
    differences = [laplace.density(x + each)[0] - laplace.density(x - each)[0] for each in steps]
    assert steps @ laplace.density(x)[1] / 1e-3 == pytest.approx(
        np.array(differences) / 2e-3, abs=0.02
    )
