"""Integrals are checked wherever they are used, and every check can fail."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special, stats

import pmjoint as pj
from pmjoint._inference.pointwise import refine

from .studies import QUIET, SIMULATED, fixed

PARAMS = {
    "y_coef[Intercept]": 0.0,
    "y_sigma": 0.15,
    "y_nu": 3.0,
    "re_sd[y:Intercept]": 1.0,
    "re_sd[y:t]": 0.2,
    "re_corr[y:Intercept, y:t]": 0.0,
    "a_log_rate": -3.0,
    "a_coef[value(y)]": 1.0,
}
B0, B1 = np.linspace(-6, 7, 521)[:, None], np.linspace(-1.5, 1.5, 240)
CELL = 0.025 * 3 / 239


def cumulative_hazard(t):
    return np.exp(-3 + B0) * np.expm1(t * B1) / B1


def log_integrand(rows, end):
    """The prior of b, Student-t values and survival to `end`, on a dense grid."""
    total = stats.norm.logpdf(B0) + stats.norm.logpdf(B1, 0, 0.2) - cumulative_hazard(end)
    for t, y in zip(rows["t"], rows["y"], strict=True):
        total += stats.t.logpdf(0, 3, 0, 0.15) - 2 * np.log1p((y - B0 - B1 * t) ** 2 / 0.0675)
    return total


@pytest.fixture(scope="module")
def quarrelling():
    """Subjects of whose few values a third are far off, so that most have several modes."""
    rng, parts = np.random.default_rng(0), []
    for i in range(40):
        t = np.sort(rng.uniform(0, rng.choice([0.2, 4]), rng.integers(1, 6)))
        slips = (rng.random(len(t)) < 0.35) * rng.choice([-2.3, 2.3, 1, 4])
        y = rng.normal() + 0.2 * rng.normal() * t + 0.15 * rng.normal(size=len(t)) + slips
        parts.append(pd.DataFrame({"id": i, "t": t, "y": y}))
    parts.append(pd.DataFrame({"id": 40, "t": [0, 0.05], "y": np.log([0.8, 8])}))
    table = pd.concat(parts).assign(follow_up=4.0, status="censored")
    model = pj.JointModel(
        pj.Study(table, **SIMULATED),
        {"y": pj.Marker("y ~ 1", "t", "student_t")},
        {"a": pj.Hazard("value(y)", "constant")},
    )
    grids = np.array([log_integrand(rows, 4) for rows in parts])
    return model, table, grids


def test_several_modes_in_the_likelihood_and_in_loo(quarrelling):
    model, _, grids = quarrelling
    exact = special.logsumexp(grids, axis=(1, 2)) + np.log(CELL)
    assert model.log_likelihood(PARAMS).tolist() == pytest.approx(exact, abs=0.004)
    stored = fixed(model, PARAMS).add_subjects().idata["log_likelihood"]["joint"]
    assert stored.to_numpy().ravel() == pytest.approx(exact, abs=0.02)


def test_several_modes_in_the_draws_of_effects(quarrelling):
    model, _, grids = quarrelling
    weights = special.softmax(grids, axis=(1, 2)).sum(axis=2)
    mean = weights @ B0[:, 0]
    sd = np.sqrt(weights @ B0[:, 0] ** 2 - mean**2)
    drawn = fixed(model, PARAMS, 1500).add_subjects().idata["posterior"]["re"][0, :, :, 0]
    assert np.abs((drawn.mean("draw") - mean) / sd).max() < 0.12
    assert np.abs(drawn.std("draw") / sd - 1).max() < 0.2
    assert np.mean(drawn.std("draw") / sd).item() == pytest.approx(1, abs=0.02)


def test_several_modes_in_predictions(quarrelling):
    model, table, grids = quarrelling
    weights, new = special.softmax(grids, axis=(1, 2)), table[["id", "t", "y"]]
    risk = -np.expm1(cumulative_hazard(4) - cumulative_hazard(8))
    found = fixed(model, PARAMS).predict_risk(new, landmark=4, times=8).query("cause == 'a'")
    assert found["mean"].tolist() == pytest.approx((weights * risk).sum(axis=(1, 2)), abs=0.001)
    alone = fixed(model, PARAMS).predict_risk(new[new["id"] == 40], landmark=4, times=8)
    assert alone["mean"][0] == found["mean"].iloc[-1]
    path = fixed(model, PARAMS, 500).predict_marker(new, landmark=4, times=0)
    assert path["mean"].tolist() == pytest.approx((weights * B0).sum(axis=(1, 2)), abs=0.08)


def test_sampled_effects_that_stick_in_one_mode_fail_a_check():
    rng, n = np.random.default_rng(0), 60
    y = rng.normal(size=(n, 1)) + 0.1 * rng.standard_t(3, (n, 10))
    y[:6, :5] -= 2 * y[:6, :1] + 0.5  # half of the values tell another story
    table = pd.DataFrame({"id": np.repeat(range(n), 10), "t": 0, "y": y.ravel()})
    model = pj.JointModel(
        pj.Study(table.assign(follow_up=6, status="a"), **SIMULATED),
        {"y": pj.Marker("y ~ 1", family="student_t")},
        {"a": pj.Hazard("1", "constant")},
    )
    with pytest.warns(pj.ConvergenceWarning, match="stuck in one of several modes"):
        model.fit("sampled", draws=150, tune=100, target_accept=0.6, **QUIET)


def test_draws_of_a_skewed_effect_have_its_spread():
    # Twelve zeros bound b from above, and leave its lower tail to a wide prior.
    table = pd.DataFrame({"id": 0, "t": range(12), "y": 0, "follow_up": 12, "status": "censored"})
    model = pj.JointModel(
        pj.Study(table, **SIMULATED),
        {"y": pj.Marker("y ~ 1", family="bernoulli")},
        {"a": pj.Hazard("1", "constant")},
    )
    params = {"y_coef[Intercept]": 0, "re_sd[y:Intercept]": 5, "a_log_rate": -3}
    b = np.linspace(-30, 5, 3501)
    weights = special.softmax(stats.norm.logpdf(b, 0, 5) + 12 * special.log_expit(-b))
    drawn = fixed(model, params, 4000).add_subjects().idata["posterior"]["re"]
    assert drawn.mean().item() == pytest.approx(weights @ b, abs=0.15)
    assert drawn.std().item() == pytest.approx(
        np.sqrt(weights @ b**2 - (weights @ b) ** 2), rel=0.05
    )


def plain_model(hazard, **columns):
    table = pd.DataFrame({"id": [1, 2], "t": 0, "y": [0, 1], "follow_up": 10, **columns})
    return pj.JointModel(pj.Study(table.assign(status="a"), **SIMULATED), {"y": "y ~ 1"}, hazard)


MARKER = {"y_coef[Intercept]": 0, "y_sigma": 1, "re_sd[y:Intercept]": 1}


@pytest.mark.parametrize("shape", [0.15, 0.5, 6])
def test_a_risk_under_any_weibull_shape(shape):
    model = plain_model({"a": pj.Hazard("value(y)", "weibull")})
    rate = 0.4 / 5**shape
    params = MARKER | {"a_shape": shape, "a_log_rate": np.log(rate), "a_coef[value(y)]": 1}
    exact = integrate.quad(lambda b: stats.norm.pdf(b) * -np.expm1(-0.4 * np.exp(b)), -9, 9)[0]
    risk = fixed(model, params).population_risk(times=5)["mean"][0]
    assert risk == pytest.approx(exact, abs=5e-4)
    # Two events at 10, whose hazard and survival are known given b.
    total = rate * 10**shape

    def joint(b):
        event = total * shape / 10 * np.exp(b - total * np.exp(b))
        return stats.norm.pdf(b) * stats.norm.pdf(0, b) * event

    exact = np.log(integrate.quad(joint, -9, 9)[0])
    assert model.log_likelihood(params)[1] == pytest.approx(exact, abs=1e-3)


def test_a_risk_follows_each_subjects_own_jump():
    model = plain_model({"a": pj.Hazard("I(t > sw)", "constant")}, sw=[3, 4])
    params = MARKER | {"a_log_rate": -3, "a_coef[I(t > sw)]": 1}
    sw = np.linspace(8, 8.6, 7)
    found = fixed(model, params).population_risk(pd.DataFrame({"sw": sw}), times=10)
    exact = -np.expm1(-np.exp(-3) * sw - np.exp(-2) * (10 - sw))
    assert found.query("cause == 'a'")["mean"].tolist() == pytest.approx(exact, abs=1e-6)


def falling_hazard(term):
    """A hazard of 3 until 0.33, and of 0.02 from then on."""
    rng, n = np.random.default_rng(0), 1000
    level = rng.exponential(size=n)
    time = np.where(level < 0.99, level / 3, 0.33 + (level - 0.99) / 0.02)
    table = pd.DataFrame({"id": range(n), "follow_up": np.minimum(time, 10), "sw": 0.33})
    table["status"], level = np.where(time < 10, "a", "censored"), rng.normal(size=n)
    table = pd.concat([table.assign(t=0, y=rng.normal(level)) for _ in range(2)])
    hazards = {"a": pj.Hazard(term, "constant")}
    return pj.JointModel(pj.Study(table, **SIMULATED), {"y": "y ~ 1"}, hazards), time


def test_a_jump_at_a_columns_value_gives_the_closed_form():
    model, time = falling_hazard("I(t > sw)")
    early = (time < 0.33).sum() / np.minimum(time, 0.33).sum()
    late = ((time > 0.33) & (time < 10)).sum() / (np.clip(time, 0.33, 10) - 0.33).sum()
    params = model.maximize().params
    assert params[["a_log_rate", "a_coef[I(t > sw)]"]].tolist() == pytest.approx(
        np.log([early, late / early]), abs=1e-3
    )


@pytest.mark.parametrize("time_nodes", [None, 72, 200])
def test_a_check_that_has_run_out_of_rules_fails(time_nodes):
    # The same fall, written as a smooth step too sharp for any rule.
    model, _ = falling_hazard("I(1 / (1 + exp(minimum((0.33 - t) * 1e4 + 0 * sw, 1e9))))")
    rule = time_nodes and pj.GaussHermite(3, time_nodes=time_nodes)
    with pytest.warns(pj.ConvergenceWarning) as caught:
        model.maximize(integration=rule)
    assert any("finer integration" in str(each.message) for each in caught)
    with pytest.warns(pj.ConvergenceWarning, match="finer integration"):
        model.fit(integration=rule, draws=300, **QUIET)


def test_the_mean_of_a_probability_over_wide_effects():
    table = pd.DataFrame({"id": [0, 1], "t": 0, "y": [0, 1], "follow_up": 1, "status": "a"})
    marker = pj.Marker("y ~ 1", family="bernoulli")
    hazards = {"a": pj.Hazard("1", "constant")}
    model = pj.JointModel(pj.Study(table, **SIMULATED), {"y": marker}, hazards)
    params = {"y_coef[Intercept]": -3, "re_sd[y:Intercept]": 7, "a_log_rate": 0}
    exact = integrate.quad(lambda z: stats.norm.pdf(z) * special.expit(7 * z - 3), -9, 9)[0]
    found = fixed(model, params).population_marker(times=0)["mean"].item()
    assert found == pytest.approx(exact, abs=5e-4)


def test_the_finest_rule_over_the_effects_is_checked_over_time_too():
    def evaluate(subjects, rule):
        return np.full((len(subjects), 1), 0.1 / rule.nodes + 1 / rule.time_nodes**2)

    def finer(rule):
        return replace(rule, nodes=2 * rule.nodes) if rule.nodes < 20 else None

    first = pj.GaussHermite(5, time_nodes=8)
    ((_, rule),) = refine(1, first, evaluate, 1e-3, finer, "risk", np.arange(1))
    assert rule == pj.GaussHermite(20, time_nodes=32)
