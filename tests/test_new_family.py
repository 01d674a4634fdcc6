"""A family is one class and one entry, as docs/architecture.md says."""

import numpy as np
import pytest
from scipy import stats

import pmjoint as pj
from pmjoint._simd.lanes import log
from pmjoint._simd.special import logistic
from pmjoint._terms.families import FAMILIES, Family
from pmjoint._terms.parameters import half_normal

from .cases import family
from .studies import QUIET, TRUTH, WEIBULL, assert_recovers, covariates, simulated


class Logistic(Family):
    example = -3.0

    @staticmethod
    def density(u, y, n, scale, b):
        z = (y - u) / scale
        p, softplus = logistic(z)
        pull, curve = (2.0 * p - 1.0) / scale, 2.0 * p * (1.0 - p) / (scale * scale)
        return z - 2.0 * softplus - log(scale), pull, curve, pull * z - 1.0 / scale, 0.0 * u

    def allows(self, y, n):
        return y != 1

    def parameters(self, spread):
        return {"sigma": half_normal(spread)}

    def variance(self, mean, n, a, b):
        return (np.pi * a) ** 2 / 3

    def sample(self, rng, mean, n, a, b):
        return rng.logistic(mean, a)

    def distribution(self, pm, u, n, scale):
        return pm.Logistic.dist(u, scale)


@pytest.fixture(autouse=True)
def _listed(monkeypatch):
    monkeypatch.setitem(FAMILIES, "logistic", Logistic())


def test_its_likelihood_is_the_brute_force_integral():
    case = family(
        "y", "logistic", lambda y, u, n: stats.logistic.logpdf(y, u, 0.4), {"y_sigma": 0.4}
    )
    assert case.model().log_likelihood(case.truth).tolist() == pytest.approx(
        case.expected(), abs=1e-5
    )


def test_it_simulates_fits_and_predicts():
    markers = {"y": pj.Marker("y ~ t + x", "t", "logistic")}
    model = pj.JointModel(simulated(300, markers=markers), markers, WEIBULL)
    assert_recovers(model.maximize(), TRUTH)
    assert model.build("sampled")["y"].owner.op.name == "logistic"
    fit = model.fit(**QUIET)
    assert fit.residuals()["residual"].std() == pytest.approx(0.9, abs=0.1)
    at_start = fit.population_marker(covariates(1).assign(x=0), times=0)
    assert at_start["mean"].item() == pytest.approx(fit.params["y_coef[Intercept]"], abs=0.02)
