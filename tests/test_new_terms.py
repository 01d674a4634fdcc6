"""An association or a kind of random effect is one definition and one entry in a table."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

import pmjoint as pj
from pmjoint._model.effects.base import CoordinateGroup
from pmjoint._model.effects.kinds import EFFECTS
from pmjoint._model.effects.normal import AbstractNormalEffects
from pmjoint._terms.associations import ASSOCIATIONS, Association
from pmjoint._terms.parameters import half_normal

from . import oracle
from .cases import SUBJECTS, VISITS, Case, association, line
from .studies import QUIET, assert_recovers, fixed
from .test_prediction import posterior_grid
from .test_pymc import FAST, RULE, evaluate


def change(marker, subject, time):
    start = np.zeros_like(time)
    return marker.at(subject, time, time) - marker.at(subject, start, start)


class IndependentEffects(AbstractNormalEffects):
    """D is diagonal. The coordinates are the parameters: the sds of b."""

    def add_to(self, layout):
        layout.add("re_sd", "effect", self.labels)
        return [("re_sd", row) for row in layout.variables["re_sd"].rows]

    def priors(self):
        _, large, likely = self.scales.in_users_units()
        return list(map(half_normal, large, likely, strict=True))

    def natural(self, values):
        return values.copy()

    def pullback(self, values, bar):
        return bar

    def coordinates_of(self, params):
        return params[:, -self.q :]

    def coordinate_groups(self):
        return [CoordinateGroup("re_sd", "effect", self.labels)]

    def symbolic(self, xp, groups):
        return {"re_sd": groups[0]}

    def covariance_index(self, size):
        return np.r_[np.arange(size - self.q, size), np.full(self.q * (self.q - 1) // 2, -1)]


@pytest.fixture(autouse=True)
def _listed(monkeypatch):
    monkeypatch.setitem(ASSOCIATIONS, "change", Association(change))
    monkeypatch.setitem(EFFECTS, "independent", IndependentEffects)


CORRELATION = "re_corr[y:Intercept, y:t]"


@pytest.fixture(params=["change", "independent"])
def new(request):
    """Give a case for brute force, and the model and parameters that should agree with it."""
    if request.param == "change":
        case = association("change(y)", lambda t, b, s: line(t, b, s) - line(0, b, s))
        return case, case.model(), case.truth
    case = Case(more={CORRELATION: 0.0})
    truth = replace(case, more={CORRELATION: None}).truth
    return case, case.model(random_effects="independent"), truth


def test_its_likelihood_is_the_brute_force_integral(new):
    case, model, truth = new
    assert set(model.parameters) == set(truth)
    assert model.log_likelihood(truth).tolist() == pytest.approx(case.expected(), abs=1e-3)


def test_its_risks_match_brute_force(new):
    case, model, truth = new
    found = fixed(model, truth).predict_risk(VISITS, SUBJECTS[["id", "x"]], landmark=2, times=5)
    found = found.set_index(["id", "cause"])["mean"]
    for s in SUBJECTS[:2].itertuples():
        b, weights, hazards = posterior_grid(case, s, 2)
        log_risk = oracle.log_event(hazards, b, 5, [0], after=2)
        expected = weights @ np.exp(log_risk - oracle.log_survival(hazards, b, 2))
        assert found[s.id, "a"] == pytest.approx(expected, abs=0.002)


def test_it_simulates_fits_and_is_saved(new, tmp_path):
    case, small, truth = new
    study = small.simulate(truth, 4, subjects=300, visits=range(6), censoring=(4.5, 6))
    model = small.with_study(study)
    assert_recovers(model.maximize(), truth)
    for formulation in ("sampled", "marginal"):
        fit = model.fit(formulation, **QUIET)
        summary = fit.summary()
        assert ((summary["mean"] - pd.Series(truth)) / summary["sd"]).abs().max() < 4
    fit.save(tmp_path / "fit.nc")
    loaded = pj.load(tmp_path / "fit.nc")
    pd.testing.assert_series_equal(loaded.params, fit.params)
    found = loaded.model.with_study(small.study).log_likelihood(truth)
    assert found.tolist() == pytest.approx(case.expected(), abs=1e-3)


def test_its_sampled_pymc_model_is_the_likelihood_written_by_hand(new):
    case, model, truth = new
    built = model.build("sampled", integration=RULE)
    b = np.random.default_rng(0).normal(size=(6, 2)) / 3
    events, prior = evaluate(model, built, [built["events"], pm.logp(built["re"], b)], truth, re=b)
    expected = [case.log_event(s, b[None, s.id]).item() for s in SUBJECTS.itertuples()]
    assert events == pytest.approx(expected, abs=5e-4)
    assert prior == pytest.approx(
        stats.multivariate_normal.logpdf(b, cov=oracle.covariance(case.truth))
    )
    assert np.isfinite(built.compile_logp(**FAST)(built.initial_point()))


@pytest.mark.parametrize("quadrature", ["kernel", "pytensor"])
def test_its_marginal_pymc_model_is_the_brute_force_integral(new, quadrature):
    case, model, truth = new
    built = model.build("marginal", integration=RULE, quadrature=quadrature)
    found = evaluate(model, built, built["marginal"], truth)
    assert found.sum() == pytest.approx(sum(case.expected()), abs=1e-3)
