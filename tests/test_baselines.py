"""The default baseline follows the data. Every study here is simulated without pmjoint."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtr

import pmjoint as pj

from .studies import QUIET, SIMULATED, pbc_model

GRID = np.unique(np.r_[0, np.geomspace(1e-8, 10, 250), np.linspace(0, 10, 251)])


def peak(t, median, log_sd):
    return ndtr(np.log(np.maximum(t, 1e-300) / median) / log_sd)


CUMULATIVE = {
    "constant": lambda t: 0.1 * t,
    "early peak": lambda t: 0.9 * peak(t, 0.05, 0.4) + 0.03 * t,
    "late peak": lambda t: 0.05 * t + 0.6 * peak(t, 7, 0.02),
    "two peaks": lambda t: 0.03 * t + 0.3 * peak(t, 0.2, 0.3) + 0.4 * peak(t, 4, 0.06),
    "Weibull 0.4": lambda t: (t / 8) ** 0.4,
    "thin tail": lambda t: 2.5 * peak(t, 0.2, 0.6) + 0.02 * t,
}


def draw_times(shape, rng, size):
    return np.interp(rng.exponential(size=size), CUMULATIVE[shape](GRID), GRID, right=np.inf)


def subjects_with(shape, n=1500, seed=0):
    rng = np.random.default_rng(seed)
    time, censoring = draw_times(shape, rng, n), np.minimum(rng.uniform(4, 20, n), 10)
    status = np.where(time < censoring, "a", "censored")
    return pd.DataFrame(
        {"id": range(n), "follow_up": np.minimum(time, censoring), "status": status}
    )


def model_of(subjects, hazard="1", **columns):
    return pj.JointModel(pj.Study(None, subjects, **SIMULATED, **columns), {}, {"a": hazard})


def fitted_cumulative(fit, cause="a", grid=GRID, stratum=None):
    """Integrate the baseline by the midpoint rule, without pmjoint's own rules."""
    table = fit.baseline_hazard((grid[:-1] + grid[1:]) / 2, typical=False)
    table = table[table["cause"] == cause]
    table = table if stratum is None else table[table["stratum"] == stratum]
    return np.r_[0, np.cumsum(table["median"].to_numpy() * np.diff(grid))]


def error(fit, shape, since=0.0, **options):
    """Return the largest error in the risk from `since`, by any time."""
    grid = GRID[since <= GRID]
    truth = CUMULATIVE[shape](grid) - CUMULATIVE[shape](grid[0])
    return np.abs(np.exp(-fitted_cumulative(fit, grid=grid, **options)) - np.exp(-truth)).max()


def kolmogorov(n):
    """Return the error that an empirical distribution passes once in twenty samples."""
    return 1.36 / np.sqrt(n)


@pytest.mark.parametrize(
    ("shape", "baseline"),
    [
        *((shape, "spline") for shape in ("early peak", "late peak", "two peaks", "Weibull 0.4")),
        ("late peak", "piecewise"),
    ],
)
def test_risks_follow_the_hazards_shape(shape, baseline):
    model = model_of(subjects_with(shape), pj.Hazard("1", baseline))
    fit = model.fit(**QUIET)
    assert fit.model is model
    assert error(fit, shape) < kolmogorov(1500)


def test_causes_on_different_time_scales_in_whole_days():
    """As after a transplant: most events come within weeks, and follow-up lasts for years."""
    rng, n = np.random.default_rng(0), 1000
    times = {
        "a": np.where(rng.random(n) < 0.5, rng.lognormal(np.log(16), 0.4, n), np.inf),
        "b": np.where(rng.random(n) < 0.7, rng.lognormal(np.log(28), 0.4, n), np.inf),
        "c": 6000 * rng.weibull(0.6, n),
        "censored": rng.uniform(200, 6000, n),
    }
    times = pd.DataFrame(times)
    end, status = np.maximum(times.min(axis=1).round(), 1), times.idxmin(axis=1)
    study = pj.Study(
        None, pd.DataFrame({"id": range(n), "follow_up": end, "status": status}), **SIMULATED
    )
    fit = pj.JointModel(study, {}, dict.fromkeys("abc", "1")).fit(**QUIET)
    # Nobody is censored by then, so Aalen and Johansen's estimate is a share of the subjects.
    days = [7.5, 10.5, 20.5, 30.5, 100.5]
    risks = fit.population_risk(times=days).set_index(["cause", "time"])["mean"]
    for cause in "abc":
        observed = [((end <= day) & (status == cause)).mean() for day in days]
        np.testing.assert_allclose(risks[cause], observed, atol=0.015)


@pytest.mark.slow
def test_each_stratum_has_its_own_peak():
    shapes = ["early peak", "late peak"]
    parts = [subjects_with(shape, 600).assign(group=shape) for shape in shapes]
    subjects = pd.concat(parts).assign(id=range(1200))
    fit = model_of(subjects, pj.Hazard("1", strata="group")).fit(**QUIET)
    for shape in shapes:
        assert error(fit, shape, stratum=shape) < kolmogorov(600)


def test_strata_share_knots_that_serve_them_all():
    parts = [subjects_with(shape, 1000).assign(group=shape) for shape in ("constant", "late peak")]
    model = model_of(pd.concat(parts).assign(id=range(2000)), pj.Hazard("1", strata="group"))
    knots = np.array(model._design.causes["a"].baseline.knots)
    assert (np.abs(knots - 7) < 0.5).sum() >= 3


def test_a_peak_on_a_gap_clock():
    times = draw_times("early peak", np.random.default_rng(0), (300, 30)).cumsum(axis=1)
    events = pd.DataFrame({"id": np.nonzero(times < 10)[0], "t": times[times < 10], "status": "a"})
    subjects = pd.DataFrame({"id": range(300), "follow_up": 10.0, "status": "censored"})
    model = model_of(subjects, pj.Hazard("1", recurrent=True, clock="gap"), events=events)
    assert error(model.fit(**QUIET), "early peak") < kolmogorov(len(events))


def test_a_peak_after_delayed_entry():
    subjects = subjects_with("late peak").assign(entry=np.linspace(2, 4, 1500))
    subjects = subjects.query("entry < follow_up")
    fit = model_of(subjects, entry="entry").fit(**QUIET)
    assert error(fit, "late peak", since=4) < kolmogorov(len(subjects))


def test_a_peak_among_events_in_intervals():
    subjects, step = subjects_with("late peak", 600), 0.1
    phase, is_event = np.linspace(0, step, 600), subjects["status"] == "a"
    found = np.ceil((subjects["follow_up"] - phase) / step) * step + phase
    subjects["after"] = (found - step).clip(lower=0).where(is_event)
    subjects["follow_up"] = found.where(is_event, subjects["follow_up"])
    fit = model_of(subjects, event_after="after").fit(**QUIET)
    assert error(fit, "late peak") < kolmogorov(600)


@pytest.mark.parametrize("rounded", [1.0, 0.5])
def test_ties_make_no_spikes(rounded):
    subjects = subjects_with("constant", 3000)
    is_rounded = subjects["id"] < 3000 * rounded
    subjects.loc[is_rounded, "follow_up"] = np.ceil(2 * subjects["follow_up"]) / 2
    fit = model_of(subjects).fit(**QUIET)
    hazard = fit.baseline_hazard(np.arange(1, 9, 0.125))["median"]
    np.testing.assert_allclose(hazard, 0.1, rtol=0.25)


def test_a_lone_heap_of_events_leaves_the_risks_around_it_alone():
    subjects = subjects_with("constant")
    subjects.loc[subjects.eval("id % 4 == 0 and follow_up > 3"), ["follow_up", "status"]] = 3, "a"
    survival = np.exp(-fitted_cumulative(model_of(subjects).fit(**QUIET)))
    truth = np.exp(-0.1 * GRID) * np.where(GRID > 3, 0.75, 1)
    assert np.abs(survival - truth)[np.abs(GRID - 3) > 0.3].max() < kolmogorov(1500)


def test_smooth_hazards_keep_five_knots():
    assert "dead_baseline[9]" not in pbc_model("pbc_competing").parameters
    for seed in range(10):
        subjects = subjects_with("constant", 500, seed)
        assert repr(model_of(subjects)) == repr(model_of(subjects, pj.Hazard("1", knots=5)))


def test_the_knots_depend_on_neither_units_nor_ids():
    subjects = subjects_with("two peaks").assign(group=np.arange(1500) % 2)
    other = subjects.assign(id=-subjects["id"], follow_up=365.25 * subjects["follow_up"])
    first, second = (
        model_of(each, pj.Hazard("1", strata="group"))._design.causes["a"].baseline.edges
        for each in (subjects, other)
    )
    np.testing.assert_allclose(365.25 * first, second, rtol=1e-6)


def test_given_knots_and_priors_are_kept():
    study = pj.Study(None, subjects_with("early peak"), **SIMULATED)
    prior = {"a_baseline": pj.Prior("Normal", mu=np.zeros(9), sigma=3)}
    assert len(pj.JointModel(study, {}, {"a": "1"}, prior).parameters) == 10
    assert len(pj.JointModel(study, {}, {"a": pj.Hazard("1", knots=5)}).parameters) == 10


def test_the_coarsest_rule_sees_a_narrow_peak_between_given_knots():
    subjects = subjects_with("constant", 50)
    model = model_of(subjects, pj.Hazard("1", knots=[2.7, 2.8, 2.9, 3, 3.1, 3.2, 3.3]))
    params = dict.fromkeys(model.parameters[:-1], -20.0)
    params |= {f"a_baseline[{j}]": 0.0 for j in (4, 5, 6)}
    outlasts = subjects.query("follow_up > 4 and status == 'censored'")["id"]
    coarse = model.log_likelihood(params, pj.GaussHermite(1, time_nodes=7))[outlasts]
    # The hazard is 1 at 3, and above 0.03 from 2.9 to 3.1 only.
    assert coarse.between(-0.2, -0.05).all()


@pytest.fixture(scope="module")
def surge():
    """All markers surge at time 4, but the hazard follows only the differences between them."""
    rng, n = np.random.default_rng(1), 800
    level = rng.normal(size=n)
    time, censoring = rng.exponential(np.exp(-0.8 * level) / 0.08), rng.uniform(5, 10, n)
    end, status = np.minimum(time, censoring), np.where(time < censoring, "a", "censored")
    who = np.repeat(range(n), 10)
    t = np.c_[np.zeros(n), rng.uniform(0, 10, (n, 9))].ravel()
    y = rng.normal(level[who] + 4 * np.exp(-((t - 4) ** 2) / 0.18), 0.4)
    visits = pd.DataFrame({"id": who, "t": t, "y": y})[t <= end[who]]
    subjects = pd.DataFrame({"id": range(n), "follow_up": end, "status": status})
    marker = "y ~ I(exp(-((t - 4) ** 2) / 0.18))"
    return pj.JointModel(pj.Study(visits, subjects, **SIMULATED), {"y": marker}, {"a": "value(y)"})


def test_a_fit_adds_the_knots_that_only_it_shows_a_need_for(surge, tmp_path):
    fit = surge.fit(**QUIET)
    assert fit.params["a_coef[value(y)]"] == pytest.approx(0.8, abs=0.15)
    assert len(fit.model.parameters) > len(surge.parameters)
    with pytest.raises(pj.SpecificationError, match=r"fit\.model\.simulate"):
        surge.simulate(fit.params)
    fit.save(tmp_path / "fit.nc")
    for copy in (pj.load(tmp_path / "fit.nc"), pickle.loads(pickle.dumps(fit))):
        assert "'a' needs more knots" in " ".join(copy.notes)
        assert repr(copy.model) == repr(fit.model)


def test_so_does_maximum_likelihood(surge):
    estimate = surge.maximize()
    assert estimate.params["a_coef[value(y)]"] == pytest.approx(0.8, abs=0.15)
    assert "needs more knots" in estimate.report
    total = estimate.model.log_likelihood(estimate.params).sum()
    assert total == pytest.approx(estimate.log_likelihood, abs=0.5)


@pytest.mark.slow
def test_a_built_model_cannot_add_knots_and_so_fails_a_check(surge):
    with pytest.warns(pj.ConvergenceWarning, match=r"too stiff.*knots=\["):
        surge.fit(pymc_model=surge.build(), **QUIET)


@pytest.mark.slow
@pytest.mark.parametrize("n", [100, 5000])
@pytest.mark.parametrize("shape", CUMULATIVE)
def test_small_and_large_studies(shape, n):
    assert error(model_of(subjects_with(shape, n)).fit(**QUIET), shape) < 1.25 * kolmogorov(n)
