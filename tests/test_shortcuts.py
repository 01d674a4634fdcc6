"""Cheap ways to the posterior and to LOO, against closed forms and against the long way."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from threadpoolctl import threadpool_info, threadpool_limits

import pmjoint as pj
from pmjoint._inference import nuts
from pmjoint._inference.accuracy import Quadrature
from pmjoint._inference.plan import Plan
from pmjoint._inference.reweighting import reweighted
from pmjoint._inference.sampling import Options, sample
from pmjoint._inference.shifts import measure
from pmjoint._progress import waiting

from .studies import LINE, SIMULATED, TRUTH, WEIBULL, simulated


def standard_normal_chains():
    z = np.random.default_rng(0).normal(size=(2, 20_000, 1))
    return nuts.Chains(z, {"lp": -0.5 * z[..., 0] ** 2, "diverging": z[..., 0] < -3.5})


def test_reweighted_draws_have_the_new_distribution():
    chains, law = standard_normal_chains(), stats.norm(0.4, 0.9)
    found = reweighted(chains, lambda z: law.logpdf(z[:, 0]), np.random.default_rng(0))
    levels = [0.025, 0.5, 0.975]
    assert np.quantile(found.z, levels) == pytest.approx(law.ppf(levels), abs=0.03)
    assert found.statistics["lp"] == pytest.approx(law.logpdf(found.z[..., 0]))
    assert found.divergences == chains.divergences > 0


@pytest.mark.parametrize("law", [stats.norm(1.5, 1), stats.norm(0, 2), stats.t(3)])
def test_draws_are_not_reweighted_to_what_they_do_not_cover(law):
    rng = np.random.default_rng(0)
    assert reweighted(standard_normal_chains(), lambda z: law.logpdf(z[:, 0]), rng) is None


@pytest.fixture(scope="module")
def large():
    return pj.JointModel(simulated(2500), LINE, WEIBULL)


@pytest.mark.parametrize("error", [0.15, 0.4])
def test_a_shortcut_with_a_wrong_slope_is_put_right_without_sampling_again(large, error):
    bound = large._bound
    plan = Plan.make(bound.records, bound.priors, "marginal", None, 2).with_shortcut()
    (cheap, correction), sd = plan.shortcut, np.sqrt(plan.laplace.mode.covariance[0, 0])
    slopes = correction.slopes + np.eye(plan.size)[0] * error / sd
    tilted = replace(plan, shortcut=(cheap, correction._replace(slopes=slopes)))
    options = Options(2000, None, None, None, None, 1, False)
    right, mended = (sample(each, options) for each in (plan, tilted))
    x = [run.plan.x(run.chains.z.reshape(-1, plan.size))[:, 0] for run in (right, mended)]
    assert abs(x[0].mean() - x[1].mean()) < 0.07 * sd
    assert (mended.plan.shortcut is not None) == (error < 0.2)  # or else it was dropped


def test_a_weighted_subsample_stands_for_everyone(large):
    records = large._bound.records.sample(256)
    assert sum(len(run) * weight for run, weight in records.only) == pytest.approx(2500)
    assert records.outcomes.end[records.only[0][0]].max() == records.outcomes.end.max()
    whole, params = Quadrature.first(large._bound.records, None), np.array(large.maximize().params)
    totals = [q.likelihood.total(params, q.rule) for q in (whole, whole.on(records))]
    assert totals[1] == pytest.approx(totals[0], rel=0.05)


def test_blas_gets_its_threads_back():
    def threads():
        return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}

    with threadpool_limits(2, "blas"):
        with pytest.raises(ZeroDivisionError), waiting("Dividing"):
            inside = threads()
            raise ZeroDivisionError
        assert (inside, threads()) == ({1}, {2})


def test_a_curve_leaves_a_varying_sigma_its_nested_nodes():
    study = simulated(200)
    markers = {"y": pj.Marker("y ~ t + x", "t", scale="1", scale_random="1")}
    curved = WEIBULL | {"a": pj.Hazard("x + w + value(y) + I(value(y) ** 2)", "weibull")}
    models = [pj.JointModel(study, markers, hazards) for hazards in (WEIBULL, curved)]
    known = TRUTH | {"y_scale_coef[Intercept]": -0.9, "re_sd[y_scale:Intercept]": 0.6}
    fine, coarse = (
        model.log_likelihood(
            {row: known.get(row, 0.0) for row in model.parameters},
            integration=pj.GaussHermite(nodes),
        )
        for model, nodes in zip(models, (25, (7, 5, 4)), strict=True)
    )
    assert np.asarray(coarse) == pytest.approx(np.asarray(fine), abs=0.005)


def test_the_check_over_time_sees_no_error_in_a_constant_hazard(large):
    study = large.study
    visits = study.visits.assign(high=1 * (study.visits["y"] > 1.5))
    model = pj.JointModel(
        pj.Study(visits, study.subjects, **SIMULATED),
        {"high": pj.Marker("high ~ 1", family="bernoulli")},
        dict.fromkeys("ab", pj.Hazard("value(high)", "constant")),
    )
    plan = Plan.make(model._bound.records, model._bound.priors, "marginal", None, 2).with_shortcut()
    x = plan.x(np.random.default_rng(0).normal(size=(100, plan.size)))
    params = np.array([plan.space.at(each).params for each in x])
    assert measure((plan.quadrature, None), None, params, x, 2).time < 1e-3


def test_sampled_effects_spend_nodes_on_the_chance_of_entering_alone():
    rng, markers = np.random.default_rng(0), LINE | {"z": pj.Marker("z ~ t", "t", "bernoulli")}
    truth = TRUTH | {"z_coef[Intercept]": 0, "z_coef[t]": 0.1}
    truth |= {"re_sd[z:Intercept]": 2.5, "re_sd[z:t]": 0.5, "re_corr[z:Intercept, z:t]": 0}
    study = pj.simulate_study(
        markers,
        WEIBULL,
        truth,
        subjects=pd.DataFrame(
            {"x": rng.integers(2, size=250), "w": rng.normal(size=250), "v": rng.uniform(0, 6, 250)}
        ),
        visits=range(10),
        censoring=10,
        time="t",
        entry="v",
        population="origin",
        random_effects="by_marker",
        random_seed=rng,
    )
    model = pj.JointModel(study, markers, WEIBULL, random_effects="by_marker", population="origin")
    plan = Plan.make(model._bound.records, model._bound.priors, "sampled", None, 2)
    used, likelihood, params = plan.quadrature, plan.quadrature.likelihood, plan.laplace.params
    assert (len(used.integration.nodes), likelihood.rank) == (2, 4)
    found, exact = (
        likelihood.gradient(params, rule, entry_only=True)
        for rule in (used.rule, likelihood.rule(pj.GaussHermite(11)))
    )
    assert found[0] == pytest.approx(exact[0], abs=0.01)
    assert found[1] == pytest.approx(exact[1], rel=0.005, abs=0.01)
    # The check passes that rule, though it is far too coarse for the marker, and fails one node.
    z = np.random.default_rng(0).normal(size=(1, 100, plan.space.size))
    one_node = replace(plan.laplace, quadrature=used.fixed_at(pj.GaussHermite(1, time_nodes=15)))
    assert not plan.check_integration(z, 2).has_failed
    assert replace(plan, laplace=one_node).check_integration(z, 2).has_failed
