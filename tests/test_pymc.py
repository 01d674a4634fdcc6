"""`build` gives plain PyMC models with the density that `fit` samples."""

import pickle

import numpy as np
import pymc as pm
import pytest

import pmjoint as pj
from pmjoint._inference.plan import Plan

from .cases import CASES
from .studies import pbc_model

FAST = {"mode": "FAST_COMPILE"}
RULE = pj.GaussHermite(9, time_nodes=32)


def at_random(built, outputs, seed):
    rng = np.random.default_rng(seed)
    point = {
        v.name: rng.normal(size=shape) / 4
        for v, shape in zip(built.value_vars, shapes(built), strict=True)
    }
    function = built.compile_fn(
        built.replace_rvs_by_values(outputs),
        inputs=built.value_vars,
        on_unused_input="ignore",
        **FAST,
    )
    return function(point)


def shapes(built):
    return [tuple(rv.shape.eval(**FAST)) for rv in built.free_RVs]


def params_of(model, built):
    return pm.math.concatenate([built[name].ravel() for name in model._design.layout.variables])


@pytest.mark.parametrize("name", CASES)
def test_the_sampled_model_is_the_textbook_likelihood(name):
    model = CASES[name].model()
    built = model.build("sampled", integration=RULE)
    assert [rv.name for rv in built.observed_RVs] == list(model.markers)
    markers = built.logp(built.observed_RVs)
    params, effects, by_markers, by_events = at_random(
        built, [params_of(model, built), built["re"], markers, built["events"]], 0
    )
    terms = model.conditional_log_likelihood(
        dict(zip(model.parameters, params, strict=True)), effects
    )
    assert by_markers == pytest.approx(terms["markers"].sum(), rel=1e-7)
    assert by_events == pytest.approx(terms["event"].to_numpy(), rel=1e-7)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("spline", {}),
        ("two markers", {}),
        ("ordinal", {}),
        ("entry", {"random_effects": pj.Discrete(3)}),
        (
            "weibull",
            {
                "priors": {
                    "a_coef[x]": pj.Prior("StudentT", nu=3, sigma=2),
                    "y_sigma": pj.Prior("Normal", mu=1),
                    "y_coef": pj.Prior("Normal"),
                }
            },
        ),
    ],
)
def test_the_marginal_model_has_the_density_that_fit_samples(name, options):
    model = CASES[name].model(**options)
    built = model.build("marginal", integration=RULE)
    plan = Plan.make(model._bound.records, model._bound.priors, "marginal", RULE, 1)
    space, likelihood = plan.space, plan.quadrature.likelihood
    ours = space.posterior(lambda p: likelihood.gradient(p, plan.quadrature.rule))
    values = built.value_vars
    outputs = [built.logp(), *built.replace_rvs_by_values([params_of(model, built)])]
    function = built.compile_fn(outputs, inputs=values, **FAST)
    sizes = shapes(built)

    def theirs(v):
        parts = np.split(v, np.cumsum([np.prod(s, dtype=int) for s in sizes])[:-1])
        return function(
            {var.name: part.reshape(s) for var, part, s in zip(values, parts, sizes, strict=True)}
        )

    # The two use different coordinates, so compare densities of the parameters themselves.
    def volume(jacobian):
        return np.linalg.slogdet(jacobian.T @ jacobian)[1] / 2

    differences = []
    for v in np.random.default_rng(0).normal(size=(3, space.size)) / 40:
        log_density, params = theirs(v)
        jacobian = (
            np.array([theirs(v + h)[1] - theirs(v - h)[1] for h in 1e-5 * np.eye(len(v))]).T / 2e-5
        )
        x = space.locate(space.priors.coordinates_of(params[None])[0])
        differences.append(log_density - volume(jacobian) - ours(x)[0] + volume(space.jacobian(x)))
    assert np.ptp(differences) < 1e-6


@pytest.mark.parametrize("formulation", ["marginal", "sampled"])
def test_pm_sample_gives_the_same_posterior(formulation):
    visits, subjects = pj.datasets.pbc()
    model = pbc_model("pbc_value", "weibull", (visits[visits["id"] <= 80], subjects[:80]))
    with model.build(formulation) as built:
        pm.Deterministic("ratio", pm.math.exp(built["event_coef"]))
        posterior = pm.sample(400, tune=300, chains=2, random_seed=1, progressbar=False)[
            "posterior"
        ]
    summary = model.fit(random_seed=1, progressbar=False).summary()
    means = np.concatenate(
        [
            posterior[name].mean(("chain", "draw")).to_numpy().ravel()
            for name in model._design.layout.variables
        ]
    )
    assert ((means - summary["mean"]) / summary["sd"]).abs().max() < 0.3
    assert "ratio" in posterior


def test_the_op_survives_pickling():
    built = CASES["poisson"].model().build("marginal", integration=RULE)
    op = built["marginal"].owner.op
    params = CASES["poisson"].model()._design.vector(CASES["poisson"].truth)
    assert pickle.loads(pickle.dumps(op)).compute(params)[0] == op.compute(params)[0]
