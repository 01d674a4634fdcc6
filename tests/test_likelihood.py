"""Every feature's likelihood against brute force, and its gradient against finite differences."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import pmjoint as pj
from pmjoint._inference.plan import Plan

from . import oracle
from .cases import CASES, SUBJECTS, VISITS, normal
from .studies import BILI, PBC, pbc_model


@pytest.mark.parametrize("name", CASES)
def test_each_subject_matches_brute_force(name):
    case = CASES[name]
    model, expected = case.model(), case.expected()
    assert model.log_likelihood(case.truth, pj.GaussHermite(15)).tolist() == pytest.approx(
        expected, abs=1e-3
    )
    assert model.log_likelihood(case.truth).tolist() == pytest.approx(expected, abs=0.005)


def assert_gradient(function, point, tolerance):
    steps = 1e-5 * np.eye(len(point))
    differences = [(function(point + step)[0] - function(point - step)[0]) / 2e-5 for step in steps]
    assert function(point)[1] == pytest.approx(differences, rel=tolerance, abs=tolerance)


@pytest.mark.parametrize("name", CASES)
def test_gradient_matches_finite_differences(name):
    case = CASES[name]
    model = case.model()
    likelihood = model._bound.likelihood(12)
    rule = likelihood.rule(pj.GaussHermite(15 if likelihood.rank < 4 else 5))
    tolerance = 2e-3 if name == "student_t" else 1e-5
    assert_gradient(
        lambda p: likelihood.gradient(p, rule), model._design.vector(case.truth), tolerance
    )


@pytest.mark.parametrize(
    "integration", [pj.GaussHermite(1), pj.GaussHermite(4, adaptive=False), pj.MonteCarlo(7)]
)
@pytest.mark.parametrize("name", ["two markers", "interval and entry", "negative_binomial"])
def test_a_coarse_rule_has_its_own_exact_gradient(name, integration):
    model = CASES[name].model()
    likelihood = model._bound.likelihood(8)
    rule = likelihood.rule(integration)
    assert_gradient(
        lambda p: likelihood.gradient(p, rule), model._design.vector(CASES[name].truth), 1e-4
    )


@pytest.mark.parametrize(
    ("name", "formulation", "options"),
    [
        ("spline", "marginal", {}),
        ("spline", "sampled", {}),
        ("two markers", "sampled", {}),
        ("interval and entry", "sampled", {}),
        ("serial", "sampled", {}),
        ("ordinal", "sampled", {}),
        ("ordinal", "marginal", {}),
        ("gamma", "sampled", {}),
        ("student_t", "sampled", {}),
        ("entry", "marginal", {"random_effects": pj.Discrete(3)}),
        ("constant", "marginal", {"priors": {"y_sigma": pj.Prior("Uniform", lower=0.1, upper=2)}}),
    ],
)
def test_the_sampler_sees_the_right_gradient(name, formulation, options):
    model = CASES[name].model(**options)
    plan = Plan.make(
        model._bound.records, model._bound.priors, formulation, pj.GaussHermite(15, time_nodes=8), 1
    )
    assert_gradient(plan.density(1), np.random.default_rng(0).normal(size=plan.size) / 3, 1e-4)


@pytest.mark.parametrize("name", ["constant", "interval and entry", "poisson"])
def test_discrete_effects_are_summed_exactly(name):
    case = CASES[name]
    points = np.array([[-1, 0.1], [0.2, -0.2], [1, 0.25]])
    weights = [0.3, 0.5, 0.2]
    params = {k: v for k, v in case.truth.items() if not k.startswith("re_")}
    for c, point in enumerate(points):
        params |= {
            f"re_support[{c}, y:Intercept]": point[0],
            f"re_support[{c}, y:t]": point[1],
            f"re_weight[{c}]": weights[c],
        }
    expected = case.expected(lambda f: special.logsumexp(f(points), b=weights))
    assert case.model(random_effects=pj.Discrete(3)).log_likelihood(
        params
    ).tolist() == pytest.approx(expected, abs=1e-5)


def test_conditional_terms_take_a_frame_in_any_order():
    case, b = CASES["constant"], np.random.default_rng(0).normal(size=(6, 2)) / 3
    frame = pd.DataFrame(b, columns=["y:Intercept", "y:t"]).iloc[::-1, ::-1]
    terms = case.model().conditional_log_likelihood(case.truth, frame)
    expected = [
        normal(VISITS[VISITS.id == s.id], b[None, s.id], s).item() for s in SUBJECTS.itertuples()
    ]
    assert terms["markers"].tolist() == pytest.approx(expected)
    assert terms["prior"].tolist() == pytest.approx(
        stats.multivariate_normal.logpdf(b, cov=[[0.81, 0.054], [0.054, 0.04]])
    )


def test_separate_integrals_are_the_likelihood_only_without_association():
    case = CASES["entry"]
    model, separate = case.model(), "separate (not the likelihood)"
    unlinked = model.likelihood_shortcuts(
        case.truth | {"a_coef[value(y)]": 0, "b_coef[value(y)]": 0}
    )
    assert unlinked[separate].tolist() == pytest.approx(unlinked["joint"].tolist(), abs=1e-10)
    linked = model.likelihood_shortcuts(case.truth)
    assert (linked[separate] - linked["joint"]).abs().max() > 0.1


def test_splines_in_the_random_part_match_importance_sampling():
    visits, subjects = pj.datasets.pbc()
    study = pj.Study(visits, subjects, **PBC)
    marker = pj.Marker("log(bili) ~ ns(year, 2) * drug", "ns(year, 2)")
    model = pj.JointModel(
        study,
        {"bili": marker},
        {"e": pj.Hazard("value(bili) + slope(bili)", "weibull", ["dead", "transplanted"])},
    )
    params = model.maximize().params
    reference = model.log_likelihood(params)
    assert (model.log_likelihood(params, pj.QuasiMonteCarlo(4096)) - reference).abs().max() < 0.01


def test_monte_carlo_reports_an_honest_standard_error():
    case = CASES["weibull"]
    model = case.model()
    total = sum(case.expected())
    table = model.check_integration(case.truth, [pj.MonteCarlo(400), pj.GaussHermite(21)])
    errors = [
        model.log_likelihood(case.truth, pj.MonteCarlo(400, seed)).sum() - total
        for seed in range(100, 160)
    ]
    assert table["standard_error"].iloc[0] == pytest.approx(
        np.sqrt(np.mean(np.square(errors))), rel=0.5
    )


def test_the_integration_table_settles_and_names_the_worst_subject(competing, marginal):
    table = competing.check_integration(marginal.params)
    errors = (
        competing.log_likelihood(marginal.params, pj.GaussHermite(3))
        - competing.log_likelihood(marginal.params)
    ).abs()
    assert table.iloc[2]["worst_subjects"][0] == errors.idxmax()
    assert table["worst_error"].iloc[2:].is_monotonic_decreasing


def test_the_integrand_is_the_one_written_by_hand():
    case, s = CASES["constant"], next(SUBJECTS.itertuples())
    visits, covariance = VISITS[VISITS.id == s.id], oracle.covariance(case.truth)
    table = case.model().integrand(case.truth, s.id)
    grid, terms = oracle.grid(lambda b: normal(visits, b, s) + case.log_event(s, b), covariance)
    slope = special.softmax(terms) @ grid[:, 1]  # the other effect is held at its mean
    b = np.c_[table.index, np.full(len(table), slope)]
    expected = {
        "markers": normal(visits, b, s),
        "event": case.log_event(s, b),
        "prior": stats.multivariate_normal.logpdf(b, cov=covariance),
    }
    for name, values in (expected | {"product": sum(expected.values())}).items():
        assert table[name].tolist() == pytest.approx(values, rel=1e-4, abs=1e-3)


def test_too_large_a_grid_is_refused_at_once():
    markers = BILI | {
        k: pj.Marker(f"{k} ~ year", "ns(year, 3)", "gamma") for k in ("albumin", "protime", "ast")
    }
    model = pj.JointModel(
        pbc_model("pbc_value").study, markers, {"dead": "value(bili)", "transplanted": "1"}
    )
    with pytest.raises(pj.SpecificationError, match=r"14 directions.*QuasiMonteCarlo"):
        model.fit(integration=pj.GaussHermite(15))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y_sigma": -1}, "y_sigma must be"),
        ({"y_sigmaa": 1}, "Did you mean 'y_sigma'"),
        ({"re_corr[y:Intercept, y:t]": 1.2}, "not a correlation matrix"),
        ({"re_sd[y:t]": 0}, "above 0"),
        ({"a_log_rate": np.nan}, "not finite"),
    ],
)
def test_impossible_parameters_are_named(change, message):
    case = CASES["constant"]
    with pytest.raises(pj.SpecificationError, match=message):
        case.model().log_likelihood(case.truth | change)
