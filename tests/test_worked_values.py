"""Values small enough to work out by hand."""

import numpy as np
import pandas as pd
import pytest

import pmjoint as pj


def one_subject(values, end, status, rates, times=None, **options):
    times = np.linspace(0, end, len(values)) if times is None else times
    visits = pd.DataFrame({"id": 1, "t": times, "y": np.array(values, float)})
    subjects = pd.DataFrame({"id": [1], "end": [end], "status": [status]})
    study = pj.Study(
        visits,
        subjects,
        id="id",
        time="t",
        follow_up="end",
        status="status",
        censored="no",
        unknown="?",
    )
    causes = dict(zip("ab", rates, strict=False))
    model = pj.JointModel(
        study, {"y": "y ~ 1"}, {c: pj.Hazard("shared(y)", "constant") for c in causes}, **options
    )
    params = {"y_coef[Intercept]": 0.0, "y_sigma": 0.45} | (
        {} if options else {"re_sd[y:Intercept]": 1.0}
    )
    for cause, rate in causes.items():
        params |= {f"{cause}_log_rate": np.log(rate), f"{cause}_coef[shared(y)[Intercept]]": 1.0}
    return model, params


@pytest.mark.parametrize(
    ("b", "rate", "end", "status", "expected"),
    [
        (-0.2, 0.15, 0.0481, "a", [0.6630, 0.12209, 0.08094, 0.03165]),
        (-0.3, 0.20, 1.315, "no", [0.6630, 0.8230, 0.5456, 0.2081]),
    ],
)
def test_terms_at_a_fixed_effect(b, rate, end, status, expected):
    model, params = one_subject([b + 0.0526, b + 0.2572], end, status, [rate])
    terms = np.exp(model.conditional_log_likelihood(params, [b]).loc[1])
    product = terms["markers"] * terms["event"]
    assert [terms["markers"], terms["event"], product, product * terms["prior"]] == pytest.approx(
        expected, rel=2e-4
    )


@pytest.mark.parametrize(
    ("b", "rates", "end", "status", "expected"),
    [
        (-0.5, [0.10, 0.05], 2, "a", 0.05056),
        (0, [0.10, 0.05], 2, "no", 0.7408),
        (0, [0.10, 0.05], 2, "b", 0.03704),
        (0, [0.10, 0.05], 2, "?", 0.11112),
        (0, [0.20, 0.10], 1, "a", 0.1482),
        (0, [0.05, 0.03], 4, "no", 0.7261),
    ],
)
def test_survival_counts_every_cause(b, rates, end, status, expected):
    model, params = one_subject([], end, status, rates)
    terms = model.conditional_log_likelihood(params, [b]).loc[1]
    assert np.exp(terms["event"]) == pytest.approx(expected, rel=3e-4)
    assert terms["markers"] == 0
    assert terms["b_hazard"] == pytest.approx(rates[1] * np.exp(b))
    assert terms["a_cumulative_hazard"] == pytest.approx(rates[0] * np.exp(b) * end)
    assert terms["survival"] == pytest.approx(np.exp(-sum(rates) * np.exp(b) * end))


def test_integrating_differs_from_plugging_in():
    model, params = one_subject([], 1, "no", [1.0])
    plain = pj.GaussHermite(3, adaptive=False)
    assert np.exp(model.log_likelihood(params, plain)[1]) == pytest.approx(0.3855, abs=5e-5)
    assert np.exp(model.log_likelihood(params)[1]) == pytest.approx(0.38176, abs=5e-6)
    plug_in = model.likelihood_shortcuts(params, [0.0])["plug_in (not the likelihood)"]
    assert np.exp(plug_in[1]) == pytest.approx(0.3679, abs=5e-5)


def test_two_support_points():
    model, params = one_subject([0.2, 0.7], 2, "a", [0.10, 0.05], random_effects=pj.Discrete(2))
    params |= {"y_sigma": 1.0, "re_weight[0]": 0.5, "re_weight[1]": 0.5}
    params |= {"re_support[0, y:Intercept]": -0.5, "re_support[1, y:Intercept]": 0.5}
    assert np.exp(model.log_likelihood(params)[1]) == pytest.approx(0.009030, abs=5e-7)
    for b, expected in [(-0.5, 0.003066), (0.5, 0.01499)]:
        terms = model.conditional_log_likelihood(params, [b]).loc[1]
        assert np.exp(terms["markers"] + terms["event"]) == pytest.approx(expected, rel=3e-4)


def test_a_missed_visit_contributes_nothing():
    missed, params = one_subject([4.8, 5.1, np.nan], 2.4, "a", [0.1], times=[0, 1, 2])
    absent, _ = one_subject([4.8, 5.1], 2.4, "a", [0.1], times=[0, 1])
    assert missed.log_likelihood(params)[1] == absent.log_likelihood(params)[1]
