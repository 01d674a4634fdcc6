"""The choices around NUTS, on log densities whose shape is known."""

import threading
import weakref
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats
from scipy.optimize import approx_fprime

import pmjoint as pj
from pmjoint._inference import nuts
from pmjoint._inference.plan import Plan
from pmjoint._inference.rescaling import Rescaling
from pmjoint._inference.sampling import Options, sample
from pmjoint._inference.shifts import Shift
from pmjoint._inference.tails import has_long_tail

from .studies import LINE, WEIBULL, simulated

SETTINGS = nuts.SamplerSettings(50, 0.8, False)


def normal(z):
    return -0.5 * float(z @ z), -z


def student(z):
    return float(-2 * np.log1p(z**2 / 4).sum()), -z / (1 + z**2 / 4)


def funnel(z):
    """Normal along every axis, with the others' precision growing away from the first's 0."""
    squares, precision = z[1:] @ z[1:], 1 + z[0] ** 2
    gradient = np.r_[-z[0] * (1 + squares), -precision * z[1:]]
    return -0.5 * float(z[0] ** 2 + precision * squares), gradient


def ridge(z):
    """All but normal along every axis, with a long tail along a diagonal."""
    along = z.sum() / np.sqrt(len(z))
    value, slope = student(np.array([along]))
    return normal(z)[0] + along**2 / 2 + value, -z + (along + slope) / np.sqrt(len(z))


@pytest.mark.parametrize("density", [normal, student, funnel, ridge])
def test_long_steps_are_kept_from_long_tails_and_funnels(density):
    assert has_long_tail(density, 10, 10) == (density is not normal)


@pytest.mark.parametrize("chains", [2, 5])
def test_a_chain_keeps_its_thread_state_and_frees_it_at_the_end(chains):
    local, marks = threading.local(), []

    def density(z):
        if not hasattr(local, "mark"):
            local.mark = set()
            marks.append(weakref.ref(local.mark))
        return normal(z)

    found = nuts.run(density, 3, chains, 500, SETTINGS, 2, 0, False)
    assert found.z.shape == (chains, 500, 3)
    assert len(marks) < 50 * chains < found.statistics["n_steps"].sum()  # only before a first draw
    assert not any(mark() is not None for mark in marks)


@pytest.mark.slow
def test_a_chain_that_runs_off_under_a_shortcut_is_drawn_again_without_it():
    bound = pj.JointModel(simulated(2500), LINE, WEIBULL)._bound
    plan = Plan.make(bound.records, bound.priors, "marginal", None, 2).with_shortcut()
    (cheap, correction), mode = plan.shortcut, plan.laplace.mode
    # With its sign either way, this bend leaves the first or the second coordinate unbounded.
    signs = np.eye(plan.size)[0] - np.eye(plan.size)[1]
    bend = mode.x, np.diag(3 * signs * np.diag(np.linalg.inv(mode.covariance)))
    unbounded = replace(plan, shortcut=(cheap, correction._replace(bend=bend)))
    with pytest.raises(nuts.AboveCeiling):
        nuts.run(unbounded.density(1), plan.size, 2, 500, SETTINGS, 2, 0, False, unbounded.ceiling)
    options = Options(None, None, None, None, None, 1, False)
    right, mended = (sample(each, options).params for each in (plan, unbounded))
    sd = right.std(axis=(0, 1))
    assert mended.mean(axis=(0, 1)) / sd == pytest.approx(right.mean(axis=(0, 1)) / sd, abs=0.15)
    assert mended.std(axis=(0, 1)) == pytest.approx(sd, rel=0.15)


def test_a_rescaling_makes_a_normal_standard_and_keeps_its_values():
    rng, centre = np.random.default_rng(0), np.array([1.0, -2.0, 0.0, 0.5])
    root = np.linalg.qr(rng.normal(size=(4, 4)))[0] * [0.5, 1, 2, 3]
    precision = np.linalg.inv(root @ root.T)

    def density(z):
        return -0.5 * (z - centre) @ precision @ (z - centre), precision @ (centre - z)

    draws = centre + rng.normal(size=(2, 250, 4)) @ root.T
    rescaling, u = Rescaling.learn(density, draws, 2), rng.normal(size=4)
    assert rescaling.matrix @ precision @ rescaling.matrix == pytest.approx(np.eye(4), abs=0.05)
    value, gradient = rescaling.wrap(density)(u)
    assert value == density(rescaling.z(u))[0]
    assert gradient == pytest.approx(
        approx_fprime(u, lambda u: density(rescaling.z(u))[0]), abs=1e-5
    )
    assert Rescaling.learn(density, draws[:, :5], 2) is None


def test_draws_that_follow_a_rescaling_have_the_same_distribution():
    law = stats.gamma(3)  # z is its log, shifted and stretched, so the first scales are poor

    def density(z):
        x = 0.4 * z + 0.5
        return float((3 * x - np.exp(x)).sum()), 0.4 * (3 - np.exp(x))

    target = SimpleNamespace(
        size=3, tune=100, rows=list("abc"), baselines=np.empty(0, int), ceiling=np.inf
    )
    target.has_rivals, target.has_long_tail = False, True
    target.density, target.params = lambda cores: density, lambda z: np.exp(0.4 * z + 0.5)
    target.check_integration, target.refined = lambda *_: Shift(0, 0, 0), lambda *_: None
    run = sample(target, Options(None, None, None, None, None, 1, False))
    assert stats.kstest(run.params[:, 300::2].ravel(), law.cdf).statistic < 0.04
    lp = [density(z)[0] for z in run.chains.z[0]]
    assert run.chains.statistics["lp"][0] == pytest.approx(lp)
