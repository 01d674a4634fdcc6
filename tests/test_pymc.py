"""The PyMC model says what the model is. These tests compile nothing."""

import pickle

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph import graph_replace
from scipy import special, stats

import pmjoint as pj
from pmjoint._inference.plan import Plan

from . import oracle
from .cases import CASES, VISITS
from .studies import pbc_model

FAST = {"mode": "FAST_COMPILE"}
RULE = pj.GaussHermite(9, time_nodes=32)


def shapes(built):
    return [built.initial_point()[value.name].shape for value in built.value_vars]


def params_of(model, built):
    return pm.math.concatenate([built[name].ravel() for name in model._design.layout.variables])


def of_parameters(model, built, output, **more):
    """Return a vector of the parameters, and `output` as a function of it."""
    vector = pt.vector("params", shape=(len(model.parameters),))
    values = {
        built[v.name]: vector[v.positions] if v.dim else vector[v.positions[0]]
        for v in model._design.layout.variables.values()
    }
    values |= {built[name]: pt.as_tensor(value) for name, value in more.items()}
    return vector, graph_replace(output, values, strict=False)


def evaluate(model, built, outputs, params, **more):
    vector, outputs = of_parameters(model, built, outputs, **more)
    function = pytensor.function([vector], outputs, on_unused_input="ignore", **FAST)
    return function(model._design.vector(params))


def intervene(model, built, params, **more):
    vector, variables = model._design.vector(params), model._design.layout.variables.values()
    values = {v.name: vector[v.positions if v.dim else v.positions[0]] for v in variables}
    return pm.do(built, values | more)


@pytest.mark.parametrize("name", CASES)
def test_the_sampled_model_is_the_likelihood_written_by_hand(name):
    case = CASES[name]
    model = case.model()
    built = model.build("sampled", integration=RULE)
    assert [rv.name for rv in built.observed_RVs] == list(model.markers)
    covariance = oracle.covariance(case.truth)
    subjects = case.subjects.drop_duplicates("id", keep="last")
    b = np.random.default_rng(0).multivariate_normal(0 * covariance[0], covariance, len(subjects))
    events, prior = evaluate(
        model, built, [built["events"], pm.logp(built["re"], b)], case.truth, re=b
    )
    markers = intervene(model, built, case.truth, re=b).observedlogp.eval(**FAST)
    each = list(zip(subjects.itertuples(), b[:, None], strict=True))
    by_hand = [case.log_markers(VISITS[VISITS.id == s.id], own, s).item() for s, own in each]
    assert markers == pytest.approx(sum(by_hand), rel=1e-8)
    assert events == pytest.approx([case.log_event(s, own).item() for s, own in each], abs=5e-4)
    assert prior == pytest.approx(stats.multivariate_normal.logpdf(b, cov=covariance))


def discrete_truth(case):
    truth = {k: v for k, v in case.truth.items() if not k.startswith("re_")}
    for c, (level, slope, weight) in enumerate([(-1, 0.1, 0.4), (0.7, -0.1, 0.6)]):
        truth |= {f"re_support[{c}, y:Intercept]": level, f"re_support[{c}, y:t]": slope}
        truth[f"re_weight[{c}]"] = weight
    return truth


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((name, "adaptive") for name in CASES),
        ("interval and entry", "discrete"),
        ("entry", "fixed nodes"),
        ("two markers", "quasi-random"),
    ],
)
def test_the_pytensor_quadrature_agrees_with_the_kernel(name, kind):
    case = CASES[name]
    model = case.model(random_effects=pj.Discrete(2) if kind == "discrete" else "normal")
    truth = discrete_truth(case) if kind == "discrete" else case.truth
    rule = {
        "fixed nodes": pj.GaussHermite(9, adaptive=False, time_nodes=8),
        "quasi-random": pj.QuasiMonteCarlo(2048, time_nodes=8),
    }.get(kind, pj.GaussHermite(31 if name == "student_t" else 13, time_nodes=8))
    built = model.build("marginal", integration=rule, quadrature="pytensor")
    vector, terms = of_parameters(model, built, built["marginal"])
    params = model._design.vector(truth)
    values, gradient = pytensor.function([vector], [terms, pt.grad(terms.sum(), vector)], **FAST)(
        params
    )
    assert values == pytest.approx(model.log_likelihood(truth, rule).to_numpy(), abs=1e-5)
    # One gradient follows the nodes and one does not, so they differ by the rule's own error.
    likelihood = model._bound.likelihood(8)
    tolerance = 1e-2 if name == "student_t" or kind == "quasi-random" else 5e-4
    expected = likelihood.gradient(params, likelihood.rule(rule))[1]
    assert gradient == pytest.approx(expected, rel=tolerance, abs=tolerance)


@pytest.mark.parametrize(
    "name", ["weibull", "unlinked marker", "interval and entry", "limits", "ordinal"]
)
def test_second_derivatives_match_differences_of_the_kernels_gradient(name):
    model, rule = CASES[name].model(), pj.GaussHermite(13, time_nodes=8)
    built = model.build("marginal", integration=rule, quadrature="pytensor")
    vector, terms = of_parameters(model, built, built["marginal"])
    params, likelihood = model._design.vector(CASES[name].truth), model._bound.likelihood(8)
    direction = np.random.default_rng(0).normal(size=len(params)) / 10
    product = pt.grad(pt.grad(terms.sum(), vector) @ direction, vector)
    up, down = (
        likelihood.gradient(params + h * direction, likelihood.rule(rule))[1] for h in (1e-4, -1e-4)
    )
    assert product.eval({vector: params}, **FAST) == pytest.approx(
        (up - down) / 2e-4, rel=2e-3, abs=2e-3
    )


EXTRAS = {
    "mild": lambda xp, b, w: -xp.log1p(xp.exp(w * b[..., 0])),
    "sharp": lambda xp, b, w: -0.5 * ((b[..., 0] + 2 * b[..., 1] - w / 3) / 0.05) ** 2,
}


@pytest.mark.parametrize("term", EXTRAS)
@pytest.mark.parametrize("name", ["weibull", "interval and entrants"])
def test_a_users_term_goes_inside_the_integral(name, term):
    case, w = CASES[name], np.arange(6.0) - 2
    model = case.model()
    built = model.build("marginal", extra=lambda re: EXTRAS[term](pt, re, w))
    (found,) = evaluate(model, built, [built["marginal"]], case.truth)
    expected = [
        oracle.log_integral(
            lambda b, s=s: (
                case.log_markers(VISITS[VISITS.id == s.id], b, s)
                + case.log_event(s, b)
                + EXTRAS[term](np, b, w[s.id])
            ),
            oracle.covariance(case.truth),
        )
        for s in case.subjects.itertuples()
    ]
    assert found == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("spline", {}),
        ("two markers", {}),
        ("ordinal", {}),
        ("ordinal", {"priors": {"y_cutpoints[1|2]": pj.Prior("Gamma", alpha=2, beta=1)}}),
        ("piecewise", {"priors": {"a_baseline[1]": pj.Prior("Normal", mu=-3)}}),
        ("strata", {}),
        ("entrants", {"random_effects": pj.Discrete(3)}),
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
    for v in np.random.default_rng(0).normal(size=(3, space.size)) / 4:
        log_density, params = theirs(v)
        jacobian = (
            np.array([theirs(v + h)[1] - theirs(v - h)[1] for h in 1e-5 * np.eye(len(v))]).T / 2e-5
        )
        x = space.locate(space.priors.coordinates_of(params[None])[0])
        differences.append(log_density - volume(jacobian) - ours(x)[0] + volume(space.jacobian(x)))
    assert np.ptp(differences) < 1e-6, differences


def test_the_transform_of_the_effects_has_the_right_jacobian():
    built = CASES["constant"].model().build("sampled", integration=RULE)
    rv, z = built["re"], pt.matrix(shape=(6, 2))
    transform, inputs = built.rvs_to_transforms[rv], [None, np.array([[0.5, 0.1], [0.1, 0.3]])]
    inputs[1] = pt.as_tensor(inputs[1])
    b = transform.backward(z, *inputs)
    outputs = [b, transform.forward(b, *inputs), transform.log_jac_det(z, *inputs)]
    function, point = (
        pytensor.function([z], outputs, **FAST),
        np.random.default_rng(0).normal(size=(6, 2)),
    )
    b, back, log_volume = function(point)
    columns = [function(point + step)[0] - b for step in np.eye(12).reshape(12, 6, 2)]
    assert back == pytest.approx(point)
    assert log_volume.sum() == pytest.approx(np.linalg.slogdet(np.reshape(columns, (12, 12)))[1])


@pytest.mark.parametrize("formulation", ["marginal", "sampled"])
def test_a_built_model_reads_like_a_methods_section(formulation):
    built = pbc_model("pbc_competing").build(formulation)
    key, *printed = built.str_repr().splitlines()
    assert "build_key = Data" in key
    lines = {line.split(" ~ ")[0].strip(): line.split(" ~ ")[1] for line in printed}
    assert lines["dead_baseline"] == "PSpline(f(dead_coef), dead_baseline_sd)"
    assert lines["re_corr"] == "LKJ(2)"
    assert [lines[name].split("(")[0] for name in ("dead_coef", "bili_sigma")] == [
        "MvNormal",
        "HalfNormal",
    ]
    parents = pm.model_graph.ModelGraph(built).make_compute_graph()
    assert parents["dead_baseline"] == {"dead_coef", "dead_baseline_sd"}
    assert not parents["dead_coef"] | parents["re_sd"]
    if formulation == "sampled":
        assert parents["bili"] == {"bili_coef", "bili_sigma", "re"}
        assert parents["re"] == {"re_sd", "re_corr"}


@pytest.mark.parametrize("quadrature", ["kernel", "pytensor"])
def test_an_intervention_reaches_the_likelihood(quadrature):
    case = CASES["weibull"]
    model = case.model()
    built = intervene(
        model, model.build("marginal", integration=RULE, quadrature=quadrature), case.truth
    )
    total = built["marginal"].sum().eval(**FAST)
    assert total == pytest.approx(sum(case.expected()), abs=0.005)


@pytest.mark.parametrize("name", ["serial", "limits"])
def test_markers_can_be_drawn_given_the_parameters(name):
    case = CASES[name]
    model = case.model()
    built = intervene(model, model.build("sampled", integration=RULE), case.truth)
    y = pm.draw(built["y"], 3000, random_seed=0, **FAST)[:, :3]
    t = np.array([0, 1, 5])
    z = np.c_[np.ones(3), t]
    between = z @ oracle.covariance(case.truth) @ z.T
    if name == "serial":
        assert y.mean(axis=0) == pytest.approx(1 + 0.2 * t, abs=0.1)
        expected = between + 0.16 * np.exp(-np.abs(t - t[:, None]) / 1.5)
        assert np.var(y[:, 1] - y[:, 0]) == pytest.approx(
            expected[0, 0] + expected[1, 1] - 2 * expected[0, 1], rel=0.1
        )
    else:
        below = special.ndtr((0.5 - 1 - 0.2 * t) / np.sqrt(np.diag(between) + 0.16))
        assert (y == 0.5).mean(axis=0) == pytest.approx(below, abs=0.03)


def test_prior_draws_follow_the_printed_priors():
    model = CASES["spline"].model(priors={"y_sigma": pj.Prior("Normal", mu=0.5)})
    built = model.build("sampled", integration=RULE)
    names = ["a_baseline", "a_baseline_sd", "y_sigma", "re", "re_sd"]
    spline, scale, sigma, b, sd = pm.draw([built[n] for n in names], 1000, random_seed=0, **FAST)
    assert stats.kstest(sigma, stats.truncnorm(-0.5, np.inf, 0.5).cdf).pvalue > 1e-3
    assert stats.kstest((b / sd[:, None])[:, 0].ravel(), "norm").pvalue > 1e-3
    assert stats.kstest(np.log(scale / 0.2), "norm").pvalue > 1e-3
    # The marker's mean is a line, which adds little to second differences on these knots.
    assert np.median(np.abs(np.diff(spline, 2, axis=1)) / scale[:, None]) > 0.5


def test_two_studies_share_a_users_variable():
    cases = {"one": CASES["weibull"], "two": CASES["changing covariate"]}
    models = {name: case.model() for name, case in cases.items()}
    with pm.Model() as both:
        shared = pm.Normal("shared")
        for name, model in models.items():
            given = {"a_coef[value(y)]": shared, "re_sd": pm.HalfNormal(f"{name}_sd", shape=2)}
            assert model.build("marginal", integration=RULE, given=given, name=name) is both
        with pytest.raises(pj.SpecificationError, match="Give `name=`"):
            models["one"].build("marginal", name="one")
    assert [len(both.coords[f"{name}::a_term"]) for name in cases] == [2, 2]
    drawn, *coefficients = pm.draw([shared, both["one::a_coef"], both["two::a_coef"]], **FAST)
    assert [each[1] for each in coefficients] == [drawn, drawn]
    assert np.isfinite(both.compile_logp(**FAST)(both.initial_point()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"given": {"a_cof": 1.0}}, "Did you mean 'a_coef'"),
        ({"given": {"a_coef": np.ones(3)}}, "1 value or 2"),
        ({"extra": lambda re: re.sum()}, "one term for each subject"),
        ({"extra": lambda re: re[..., 0], "quadrature": "kernel"}, "quadrature='pytensor'"),
    ],
)
def test_what_cannot_be_built_is_named(options, message):
    with pytest.raises(pj.SpecificationError, match=message):
        CASES["weibull"].model().build("marginal", integration=RULE, **options)


def test_a_built_model_survives_pickling():
    case = CASES["poisson"]
    op = case.model().build("marginal", integration=RULE)["marginal"].owner.op
    total = pickle.loads(pickle.dumps(op)).compute(case.model()._design.vector(case.truth))[0]
    assert total == pytest.approx(sum(case.expected()), abs=0.005)
