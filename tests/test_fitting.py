"""Hard fits, priors, and the sampler's own checks."""

import _thread
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pmjoint as pj
from pmjoint._inference import accuracy, nuts, plan, shortcut
from pmjoint._inference.plan import Plan
from pmjoint._inference.sampling import Options, sample
from pmjoint._report import tree

from .studies import BILI, LINE, PBC, QUIET, SIMULATED, TRUTH, WEIBULL, pbc_model, simulated


def assert_close_to(fit, truth, limit=4.0):
    summary = fit.summary()
    assert not fit.problems
    assert ((summary["mean"] - pd.Series(truth)) / summary["sd"]).abs().max() < limit


@pytest.mark.parametrize("baseline", ["spline", "weibull"])
def test_units_change_nothing(baseline):
    visits, subjects = pj.datasets.pbc()

    def fit(days, scale, origin):
        tables = (
            visits.assign(year=visits["year"] * days, y=visits["albumin"] * scale),
            subjects.assign(years=subjects["years"] * days, age=subjects["age"] + origin),
        )
        hazard = pj.Hazard("age * value(y)", baseline, ["dead", "transplanted"])
        return pj.JointModel(
            pj.Study(*tables, **PBC), {"y": pj.Marker("y ~ year * age", "year")}, {"e": hazard}
        ).fit(**QUIET)

    plain = fit(1, 1, 0)
    for days, scale in [(365.25, 1e3), (1 / 100, 1e-3)]:
        other = fit(days, scale, 1950)
        factors = {
            "y_sigma": scale,
            "y_coef[year:age]": scale / days,
            "re_sd[y:year]": scale / days,
            "e_coef[age:value(y)]": 1 / scale,
        }
        for row, factor in factors.items():
            assert other.params[row] / factor == pytest.approx(
                plain.params[row], abs=0.12 * plain.summary()["sd"][row]
            )
        steps = [f.idata["sample_stats"]["n_steps"].mean() for f in (plain, other)]
        assert steps[1] < 1.2 * steps[0]
        assert other.integration == plain.integration


def test_a_random_intercept_alone():
    markers, truth = {"y": "y ~ t + x"}, {k: v for k, v in TRUTH.items() if "y:t" not in k}
    assert_close_to(
        pj.JointModel(simulated(300, 0, markers, truth=truth), markers, WEIBULL).fit(**QUIET), truth
    )


@pytest.mark.parametrize("formulation", ["marginal", "sampled"])
@pytest.mark.parametrize("change", [{"re_sd[y:t]": 1e-4}, {"re_corr[y:Intercept, y:t]": 0.999}])
def test_a_covariance_at_its_boundary(change, formulation):
    fit = pj.JointModel(simulated(300, truth=TRUTH | change), LINE, WEIBULL).fit(
        formulation, **QUIET
    )
    assert_close_to(fit, TRUTH | change)


def test_a_gross_outlier_at_a_lone_visit_leaves_the_effect_to_its_prior():
    table = pd.DataFrame({"id": [1, 2], "t": 0.0, "y": [8.0, 0.5], "follow_up": 1.0})
    model = pj.JointModel(
        pj.Study(table.assign(status="censored"), **SIMULATED),
        {"y": pj.Marker("y ~ 1", family="student_t")},
        {"a": pj.Hazard("1", "constant")},
    )
    params = {"y_coef[Intercept]": 0, "y_sigma": 0.2, "y_nu": 3, "re_sd[y:Intercept]": 1}
    b = np.linspace(-10, 12, 20_001)
    exact = np.log(np.trapezoid(stats.norm.pdf(b) * stats.t.pdf(8, 3, b, 0.2), b)) - 1
    assert model.log_likelihood(params | {"a_log_rate": 0})[1] == pytest.approx(exact, abs=1e-3)


@pytest.mark.slow
def test_heavy_tails_agree_under_both_formulations():
    visits, subjects = (table[table["id"] <= 100] for table in pj.datasets.pbc())
    marker = replace(BILI["bili"], family="student_t")
    hazard = pj.Hazard("value(y)", "constant", ["dead", "transplanted"])
    model = pj.JointModel(pj.Study(visits, subjects, **PBC), {"y": marker}, {"event": hazard})
    marginal, sampled = (model.fit(each, **QUIET) for each in ("marginal", "sampled"))
    assert pj.compare_formulations(marginal, sampled).agree
    assert sampled.idata["sample_stats"]["n_steps"].mean() < 40


def test_maximum_likelihood_reports_a_boundary():
    study = simulated(300, truth=TRUTH | {"re_sd[y:t]": 1e-4})
    # Noise that alternates gives subjects more alike slopes than chance would.
    level = np.random.default_rng(0).normal(size=301)[study.visits["id"]]
    visits = study.visits.assign(y=lambda v: level + 0.2 * v["t"] + 0.4 * (-1) ** v["t"])
    model = pj.JointModel(pj.Study(visits, study.subjects, **SIMULATED), LINE, WEIBULL)
    with pytest.warns(pj.ConvergenceWarning, match="re_"):
        assert not model.maximize().converged


def test_few_visits_for_most_and_500_for_one():
    study = simulated(400, visits=np.linspace(0, 8, 500))
    visits, rng = study.visits, np.random.default_rng(0)
    busy = visits["id"].value_counts().idxmax()
    visits = visits[(rng.random(len(visits)) < 1 / 500) | (visits["id"] == busy)]
    counts = visits["id"].value_counts()
    assert (counts.max(), counts.median(), len(counts) < 300) == (500, 1, True)
    model = pj.JointModel(pj.Study(visits, study.subjects, **SIMULATED), LINE, WEIBULL)
    assert_close_to(model.fit(**QUIET), TRUTH)
    assert len(model._bound.records.marker_rows(np.arange(400))[0].unit) < len(visits) - 490


def test_markers_on_different_days_use_their_own_values():
    visits, subjects = pj.datasets.pbc()
    apart = pd.concat([visits[["id", "year", name]] for name in ("bili", "albumin", "protime")])
    together, stacked = pbc_model("pbc_three"), pbc_model("pbc_three", tables=(apart, subjects))
    params = together.maximize().params
    assert stacked.log_likelihood(params).tolist() == pytest.approx(
        together.log_likelihood(params).tolist(), abs=1e-9
    )


@pytest.mark.parametrize("baseline", ["spline", "piecewise"])
def test_five_events_and_many_ties(baseline):
    visits, subjects = pj.datasets.pbc()
    subjects.loc[subjects.index[subjects["status"] == "transplanted"][5:], "status"] = "alive"
    subjects["years"] = np.ceil(subjects["years"] / 4) * 4
    model = pbc_model("pbc_competing", baseline, (visits, subjects))
    assert all(
        np.diff(cause.baseline.knots).min(initial=1) > 0 for cause in model._design.causes.values()
    )
    assert not model.fit(**QUIET).problems


@pytest.mark.parametrize(
    ("hazards", "message"),
    [
        ({"lost": "age"}, "'lost', no subject has the status 'lost'"),
        (
            {"dead": "age + I(age / 12 + 3)"},
            r"'I\(age / 12 \+ 3\)' is collinear with 'Intercept', 'age'",
        ),
        ({"dead": "I(age > 0)"}, "is constant"),
        ({"dead": "site"}, "'site' has one level"),
        ({"dead": pj.Hazard("sex", strata="sex")}, "collinear"),
    ],
)
def test_what_cannot_be_estimated_is_named_at_fit(hazards, message):
    visits, subjects = pj.datasets.pbc()
    study = pj.Study(visits, subjects.assign(site="Mayo"), **PBC)
    model = pj.JointModel(study, BILI, {"dead": "1", "transplanted": "1"} | hazards)
    for call in (model.fit, model.maximize):
        with pytest.raises(pj.SpecificationError, match=message):
            call()


def test_a_short_run_says_so_and_can_be_continued(competing):
    with pytest.warns(pj.ConvergenceWarning, match="effective sample size"):
        short = competing.fit(draws=40, **QUIET)
    longer = short.extend(2000, **QUIET)
    assert not longer.problems
    for group, name in [
        ("posterior", "re"),
        ("posterior", "dead_coef"),
        ("log_likelihood", "joint"),
    ]:
        assert longer.idata[group][name].sizes["draw"] == 2040
        assert longer.idata[group][name][:, :40].equals(short.idata[group][name])
    assert not np.isin(longer._params[:, 40:], short._params).any()


def test_an_interrupt_keeps_the_draws(competing, monkeypatch, request):
    # A shell's background jobs ignore interrupts.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    density, calls = plan.Plan.density, iter(range(10**9))

    def interrupting(self, cores):
        inner = density(self, cores)

        def function(z):
            if next(calls) == 6000:
                threading.Thread(target=_thread.interrupt_main).start()
            return inner(z)

        return function

    monkeypatch.setattr(plan.Plan, "density", interrupting)
    with pytest.warns(pj.ConvergenceWarning, match="interrupted"):
        fit = competing.fit(draws=100_000, **QUIET)
    assert 50 < fit._params.shape[1] < 20_000
    assert fit.params["dead_coef[value(bili)]"] == pytest.approx(1.37, abs=0.05)
    assert not fit.extend(2000, **QUIET).problems


def test_a_seed_gives_the_same_fit_on_any_cores(competing, marginal):
    with ThreadPoolExecutor(1) as pool:
        again = pool.submit(
            competing.fit, "marginal", chains=len(marginal._params), cores=1, **QUIET
        ).result()
    assert again.idata["posterior"].equals(marginal.idata["posterior"])


@pytest.mark.parametrize("shape", [6, 400])
def test_the_exact_normal_integrator_gets_skewed_tails_right(shape):
    def log_gamma(z):  # centred at its mode, and scaled by the curvature there
        x = z / np.sqrt(shape)
        return shape * (x - np.exp(x)).sum(), np.sqrt(shape) * (1 - np.exp(x))

    chains = nuts.run(log_gamma, 10, 2, 10_000, nuts.SamplerSettings(80, 0.75, True), 1, 0, False)
    levels = stats.gamma.cdf(shape * np.exp(chains.z / np.sqrt(shape)), shape)
    assert [(levels < 0.01).mean(), (levels > 0.99).mean()] == pytest.approx([0.01] * 2, rel=0.15)
    assert chains.statistics["n_steps"].mean() < (3.1 if shape == 6 else 1.1)


@pytest.mark.slow
def test_a_long_tail_towards_a_boundary_is_explored(marginal):
    model = pj.JointModel(simulated(150, 2, truth=TRUTH | {"re_sd[y:t]": 0.05}), LINE, WEIBULL)
    fits = [model.fit(draws=4000, target_accept=accept, **QUIET) for accept in (None, 0.95)]
    ours, careful = (fit.idata["posterior"]["re_sd"][..., 1] for fit in fits)
    assert (ours < careful.quantile(0.02)).mean() == pytest.approx(0.02, rel=0.4)
    assert (fits[0].idata.attrs["exact_normal"], marginal.idata.attrs["exact_normal"]) == (0, 1)


def test_subjects_results_do_not_depend_on_when_they_are_asked_for(competing, marginal):
    fit = competing.fit("marginal", **QUIET)
    assert fit.thin(50).idata["posterior"].equals(marginal.thin(50).idata["posterior"])
    fit = competing.fit("marginal", **QUIET)
    assert len(fit.summary(var_names=["re"], kind="stats")) == 2 * len(competing.study)
    assert fit.add_subjects(5).idata["posterior"].equals(marginal.idata["posterior"])


def test_a_run_too_long_for_subjects_results_still_saves(competing, monkeypatch, tmp_path):
    monkeypatch.setattr(tree, "MAX_VALUES", 1_000_000)
    fit = competing.fit(**QUIET).extend(100, **QUIET)
    fit.save(tmp_path / "fit.nc")
    assert pj.load(tmp_path / "fit.nc").params.equals(fit.params)
    with pytest.raises(pj.SpecificationError, match="thin"):
        fit.add_subjects()
    assert "re" in fit.thin(100).add_subjects().idata["posterior"]


@pytest.mark.slow
def test_a_large_study_does_not_trust_a_mode_from_a_coarse_rule():
    study = simulated(30_000, censoring=10)
    model = pj.JointModel(study, LINE, dict.fromkeys("ab", "x + w + value(y)"))
    ours, fine = model.maximize(), model.maximize(integration=pj.GaussHermite(5, time_nodes=40))
    assert ours.integration.time_nodes < 32
    assert ((ours.params - fine.params) / fine.standard_errors).abs().max() < 0.1


@pytest.mark.slow
def test_a_coarse_start_refines_itself(monkeypatch):
    model = pj.JointModel(simulated(1000, censoring=10), LINE, dict.fromkeys("ab", "value(y)"))
    careful = model.fit(integration=pj.GaussHermite(5, time_nodes=20), **QUIET)
    monkeypatch.setattr(accuracy.Probe, "choose_time", lambda _, s: replace(s, time_level=0))
    fit = model.fit(**QUIET)
    assert fit.integration.time_nodes > 5
    assert ((fit.params - careful.params) / careful.summary()["sd"]).abs().max() < 0.15


@pytest.mark.slow
def test_the_reported_shift_is_how_far_a_coarse_rule_moves_a_mean():
    model, options = pbc_model("pbc_binary", "weibull"), {"draws": 3000} | QUIET
    with pytest.warns(pj.ConvergenceWarning, match="finer integration"):
        coarse = model.fit(integration=pj.GaussHermite(1), **options)
    fine = model.fit(**options)
    moved = ((fine.params - coarse.params) / fine.summary()["sd"]).abs().max()
    assert coarse.idata.attrs["integration_shift"] == pytest.approx(moved, rel=0.3)


def test_priors_are_in_the_users_units():
    priors = {
        "event_coef[age]": pj.Prior("Normal", mu=-0.02, sigma=1e-4),
        "event_coef": pj.Prior("Uniform", lower=[0.5, 1], upper=[0.6, 2]),
        "re_sd": pj.Prior("Exponential", lam=1),
        "re_corr": pj.Prior("LKJCorr", eta=5000),
    }
    summary = pbc_model("pbc_value", priors=priors).fit(**QUIET).summary()
    assert summary.loc["event_coef[age]", ["mean", "sd"]].tolist() == pytest.approx(
        [-0.02, 1e-4], rel=0.1
    )
    assert 0.5 < summary["mean"]["event_coef[drug[T.placebo]]"] < 0.55
    assert summary["sd"]["re_corr[bili:Intercept, bili:year]"] == pytest.approx(0.01, rel=0.1)


def test_the_correlation_prior_is_lkj():
    from pmjoint._simulate.priors import prior_draws

    correlations = prior_draws(pbc_model("pbc_three")._bound, 4000, 0)[:, -15:]
    marginal = stats.beta(4, 4, loc=-1, scale=2)  # eta - 1 + q / 2
    assert min(stats.kstest(column, marginal.cdf).pvalue for column in correlations.T) > 1e-4


@pytest.mark.slow
def test_a_shortcut_gives_the_posterior_of_the_whole_study():
    model = pj.JointModel(simulated(2000), LINE, WEIBULL)
    plan = Plan.make(model._bound.records, model._bound.priors, "marginal", None, 2).with_shortcut()
    assert plan.shortcut[0].likelihood.subjects < 2000
    ours = model.fit(draws=4000, **QUIET).summary()
    whole = model.fit(draws=4000, integration=pj.GaussHermite(4, time_nodes=10), **QUIET).summary()
    assert ((ours["mean"] - whole["mean"]) / whole["sd"]).abs().max() < 0.08
    assert (ours["sd"] / whole["sd"] - 1).abs().max() < 0.08


def test_a_shortcut_that_is_wrong_is_caught_on_the_draws(monkeypatch):
    # Three subjects alone inform a coefficient, whose likelihood is then far from quadratic.
    study = simulated(2000)
    subjects = study.subjects.assign(rare=0)
    subjects.loc[subjects.index[subjects["status"] == "censored"][:3], "rare"] = 1
    hazards = WEIBULL | {"a": pj.Hazard("rare + value(y)", "weibull")}
    priors = {"a_coef[rare]": pj.Prior("Normal", mu=0, sigma=3)}
    model = pj.JointModel(pj.Study(study.visits, subjects, **SIMULATED), LINE, hazards, priors)
    monkeypatch.setattr(shortcut, "_MARGIN", 1e9)
    monkeypatch.setattr(shortcut, "_WIDE_MARGIN", np.inf)
    plan = Plan.make(model._bound.records, model._bound.priors, "marginal", None, 2)
    plan = replace(plan, shortcut=shortcut.find_shortcut(plan.laplace, shortcut.SUBJECTS))
    run = sample(plan, Options(None, None, None, None, None, 1, False))
    assert plan._is_subsampled and not run.plan._is_subsampled
