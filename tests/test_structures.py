"""Curves, second predictors, classes and groups, against likelihoods and studies made by hand."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytensor
import pytest
from scipy import interpolate, special, stats

import pmjoint as pj

from . import oracle
from .cases import STUDY, SUBJECTS, VISITS, line
from .structures import CLASSES, GROUPS, STRUCTURES
from .studies import LINE, QUIET, assert_recovers, fixed, pbc_model
from .test_likelihood import assert_gradient
from .test_pymc import FAST, of_parameters

EVERY = STRUCTURES | {"groups": GROUPS}
NEW = SUBJECTS.drop(columns=["end", "status"])


@pytest.mark.parametrize("name", EVERY)
def test_likelihood_and_gradient_match_brute_force(name):
    case = EVERY[name]
    model = case.model()
    assert model.log_likelihood(case.truth).tolist() == pytest.approx(case.expected(), abs=1e-3)
    likelihood = model._bound.likelihood(12)
    rule = likelihood.rule(pj.GaussHermite(15 if likelihood.rank < 4 else 5))
    assert_gradient(lambda p: likelihood.gradient(p, rule), model._design.vector(case.truth), 1e-4)


@pytest.mark.parametrize(
    "name",
    ["square", "scale", "inflated negative binomial", "hurdle gamma", "classes", "groups"],
)
def test_the_pytensor_quadrature_matches_brute_force(name):
    case = EVERY[name]
    model, rule = case.model(), pj.GaussHermite(9, time_nodes=15)
    built = model.build("marginal", integration=rule, quadrature="pytensor")
    vector, terms = of_parameters(model, built, built["marginal"])
    values = pytensor.function([vector], terms, on_unused_input="ignore", **FAST)(
        model._design.vector(case.truth)
    )
    assert values == pytest.approx(case.expected(), abs=2e-3)


@pytest.mark.parametrize("name", STRUCTURES)
def test_the_truth_is_recovered_from_an_independent_simulation(name):
    case = STRUCTURES[name]
    assert_recovers(case.simulated(500).maximize(), case.truth)


@pytest.mark.parametrize("name", ["square", "scale", "hurdle negative binomial", "classes"])
def test_our_own_simulation_is_like_the_independent_one(name):
    case = STRUCTURES[name]
    model = case.simulated(4000)
    ours = model.simulate(case.truth, 1, visits=np.arange(0, 6, 0.75), censoring=(4.5, 6))
    assert stats.ks_2samp(ours.subjects["end"], model.study.subjects["end"]).pvalue > 1e-3
    column = "count" if "hurdle" in name else "y"
    late = [each.visits.query("t == 1.5")[column] for each in (ours, model.study)]
    assert stats.ks_2samp(*late).pvalue > 1e-3


def risk_by_brute_force(case, s, covariance):
    """Return the probability of no event in (2, 5], given the values until 2."""
    visits, totals = VISITS[(VISITS.id == s.id) & (VISITS.t <= 2)], []
    for end in (2, 5):

        def log_f(b, member, end=end):
            survival = oracle.log_survival(case.hazards(member), b, end, case.breaks)
            return case.log_markers(visits, b, member) + survival

        totals.append(
            sum(
                share * np.exp(oracle.log_integral(lambda b, m=member: log_f(b, m), covariance))
                for share, member in case.classes(s)
            )
        )
    return totals[1] / totals[0]


@pytest.mark.parametrize("name", ["square", "windows", "scale", "classes", "groups"])
def test_risks_match_brute_force(name):
    case = EVERY[name]
    found = fixed(case.model(), case.truth).predict_risk(VISITS, NEW, landmark=2, times=5)
    covariance = oracle.covariance(case.truth)
    expected = [risk_by_brute_force(case, s, covariance) for s in SUBJECTS.itertuples()]
    assert found.query("cause == 'event-free'")["mean"].tolist() == pytest.approx(
        expected, abs=2e-3
    )


def test_a_new_centre_is_integrated_over():
    def moved(b):
        return np.c_[b[:, 0] + b[:, 2], b[:, 1]]

    new = replace(
        GROUPS,
        log_hazard=lambda t, b, s: -3 + 0.8 * line(t, moved(b), s) + b[:, 3:],
        log_markers=lambda v, b, s: STRUCTURES["square"].log_markers(v, moved(b), s),
        value=lambda t, b, s: line(t, moved(b), s),
    )
    covariance = np.diag([0, 0, 0.25, 0.49])
    covariance[:2, :2] = oracle.covariance(GROUPS.truth)
    found = fixed(GROUPS.model(), GROUPS.truth).predict_risk(
        VISITS[VISITS.id == 0], NEW[:1].assign(arm="elsewhere"), landmark=2, times=5
    )
    expected = risk_by_brute_force(new, next(SUBJECTS.itertuples()), covariance)
    assert found["mean"].iloc[-1] == pytest.approx(expected, abs=2e-3)


def test_a_spline_of_an_association_is_the_natural_cubic_through_its_knots():
    case = STRUCTURES["square"]
    hazards = {
        "a": pj.Hazard("ns(value(y), 3)", "constant"),
        "b": pj.Hazard("value(y)", "constant"),
    }
    model = pj.JointModel(pj.Study(VISITS, SUBJECTS, **STUDY), LINE, hazards)
    rows = [row for row in model.parameters if row.startswith("a_coef")]
    truth = {k: v for k, v in case.truth.items() if not k.startswith("a_coef")}
    truth |= dict(zip(rows, [0.8, 0.3, 1.5], strict=True))
    (state,) = model._design.causes["a"].formulas["terms"].state["transforms"].values()
    knots = np.unique(state["knots"])
    spline = interpolate.CubicSpline(knots, [0, 0.8, 0.3, 1.5], bc_type="natural")

    def log_hazard(t, b, s):
        inside = np.clip(line(t, b, s), knots[0], knots[-1])
        return -3 + spline(inside) + spline(inside, 1) * (line(t, b, s) - inside)

    expected = replace(case, log_hazard=log_hazard).expected()
    assert model.log_likelihood(truth).tolist() == pytest.approx(expected, abs=1e-3)


def test_the_hazard_ratio_curve_is_the_formula():
    case = STRUCTURES["square"]
    curve = fixed(case.model(), case.truth).hazard_ratio_curve("value(y)", [0, 3], reference=1)
    expected = np.exp([-0.6, 1.8, 0.4, -0.8])
    assert curve["median"].tolist() == pytest.approx(expected)
    drawn = curve.plot().axes[0].lines[0].get_ydata()
    assert drawn == pytest.approx(expected[:2])


def test_class_probabilities_follow_bayes_rule():
    fit, expected = fixed(CLASSES.model(), CLASSES.truth), []
    for s in SUBJECTS.itertuples():
        shares, members = zip(*CLASSES.classes(s), strict=True)
        own = [
            oracle.log_integral(
                lambda b, m=m: (
                    CLASSES.log_markers(VISITS[VISITS.id == m.id], b, m) + CLASSES.log_event(m, b)
                ),
                oracle.covariance(CLASSES.truth),
            )
            for m in members
        ]
        expected.append(special.softmax(np.log(shares) + own))
    np.testing.assert_allclose(fit.class_probabilities(), expected, atol=1e-3)


@pytest.mark.filterwarnings(
    "ignore::pmjoint.ConvergenceWarning", "ignore:Estimated shape parameter"
)
@pytest.mark.parametrize("name", ["square", "inflated poisson", "hurdle lognormal", "classes"])
def test_a_structure_works_in_every_call(name, tmp_path):
    model = STRUCTURES[name].simulated(100)
    short = {"draws": 150, "tune": 100, "target_accept": 0.8} | QUIET
    fit, other = model.fit("marginal", **short), model.fit("sampled", **short)
    assert pj.compare_formulations(fit, other).parameters["difference_mcse"].abs().max() < 5
    assert fit.loo().elpd == pytest.approx(other.loo().elpd, abs=3)
    assert abs(fit.residuals(draws=20)["residual"].mean()) < 0.2
    assert fit.posterior_predictive(30).summary["p"].mean() > 0.2
    fit.save(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(
        *(
            each.score(landmark=2, horizon=4, draws=5)
            for each in (fit, pj.load(tmp_path / "fit.nc"))
        )
    )


def test_a_square_on_pbc_has_the_posterior_of_jmbayes2():
    study, formula = pbc_model("pbc_value").study, "age + drug + value(bili) + I(value(bili) ** 2)"
    hazards = {"event": pj.Hazard(formula, status=["dead", "transplanted"])}
    found = pj.JointModel(study, {"bili": pj.Marker("log(bili) ~ year", "year")}, hazards)
    means = found.fit(**QUIET).params
    for term, mean, sd in [("value(bili)", 1.29, 0.258), ("I(value(bili) ** 2)", 0.0107, 0.0733)]:
        assert abs(means[f"event_coef[{term}]"] - mean) < 0.5 * sd


def exponential_study(log_rates, columns, seed):
    time = np.random.default_rng(seed).exponential(np.exp(-log_rates))
    table = pd.DataFrame(columns).assign(id=range(len(time)), end=np.minimum(time, 3))
    return pj.Study(None, table.assign(status=np.where(time < 3, "a", "none")), **STUDY)


def test_centres_are_pooled_as_a_grid_over_their_sd_says():
    rng = np.random.default_rng(0)
    centre = np.repeat(range(15), 20)
    study = exponential_study(rng.normal(-1, 0.5, 15)[centre], {"centre": centre}, 1)
    priors = {"a_log_rate": -1.0, "a_centre_sd": pj.Prior("HalfNormal", sigma=1)}
    hazards = {"a": pj.Hazard("(1 | centre)", "constant")}
    fit = pj.JointModel(study, {}, hazards, priors=priors).fit(**QUIET)
    sums = study.subjects.assign(d=lambda f: f["status"] == "a").groupby("centre")[["d", "end"]]
    events, exposure = sums.sum().to_numpy(float).T[..., None, None]
    sd, u = np.linspace(0.02, 2, 100)[:, None], np.linspace(-4, 4, 801)
    joint = np.exp(events * u - exposure * np.exp(u - 1)) * stats.norm.pdf(u, 0, sd)
    weights = special.softmax(np.log(joint.sum(axis=2)).sum(axis=0) - sd[:, 0] ** 2 / 2)
    assert fit.params["a_centre_sd"] == pytest.approx(weights @ sd[:, 0], abs=0.015)
    means = (joint @ u / joint.sum(axis=2)) @ weights
    assert fit.params.filter(like="a_centre[").tolist() == pytest.approx(means, abs=0.03)


def test_a_horseshoe_keeps_the_signal_and_shrinks_the_noise():
    x = np.random.default_rng(0).normal(size=(400, 12)) * np.geomspace(0.01, 100, 12)
    truth = np.r_[0.8, np.zeros(11)] / x.std(axis=0)
    study = exponential_study(x @ truth - 1, {f"x{j}": x[:, j] for j in range(12)}, 1)
    hazards = {"a": pj.Hazard(" + ".join(f"x{j}" for j in range(12)), "constant")}
    plain = pj.JointModel(study, {}, hazards).maximize().params.filter(like="a_coef")
    model = pj.JointModel(study, {}, hazards, priors={"a_coef": pj.Prior("Horseshoe")})
    shrunk = model.fit(**QUIET).params[plain.index]
    assert shrunk.iloc[0] == pytest.approx(plain.iloc[0], rel=0.05)
    noise = [np.linalg.norm((each * x.std(axis=0))[1:]) for each in (shrunk, plain)]
    assert noise[0] < 0.6 * noise[1]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("I(value(y) > 1)", "must not jump"),
        ("log(value(y))", "not finite"),
        ("I(shared(y) ** 2)", "several effects"),
        ("log_sigma(y)", "needs a marker with `scale=`"),
        ("slope(y, window=1)", "options of slope"),
    ],
)
def test_what_cannot_work_says_what_can(formula, message):
    with pytest.raises(pj.SpecificationError, match=message):
        pj.JointModel(pj.Study(VISITS, SUBJECTS, **STUDY), LINE, {"a": formula, "b": "1"})


def pbc_classes(formula):
    hazards = {"a": pj.Hazard(formula, "constant", ["dead", "transplanted"])}
    markers = {"y": pj.Marker("log(bili) ~ year * latent_class", "year")}
    study = pbc_model("pbc_value").study
    return pj.JointModel(study, markers, hazards, random_effects=pj.LatentClasses(2))


@pytest.mark.filterwarnings("ignore:.*other mode of comparable mass")
def test_a_class_inside_a_curve_has_the_maximum_of_the_same_class_outside_it():
    same = ["value(y):I(1 * (latent_class == 0))", "I(value(y) * (latent_class == 0))"]
    linear, curved = (pbc_classes(formula).maximize().log_likelihood for formula in same)
    assert curved == pytest.approx(linear, abs=0.05)


@pytest.mark.filterwarnings("ignore:.*other mode of comparable mass")
def test_a_hazard_ratio_curve_averages_over_the_classes():
    model = pbc_classes("value(y) * latent_class")
    params = model.maximize().params
    fit = fixed(model, params)
    share = fit.class_probabilities()[1].mean()
    mean = params["a_coef[value(y)]"] + share * params["a_coef[value(y):latent_class[T.1]]"]
    found = fit.hazard_ratio_curve("value(y)", 1, reference=0)["median"].item()
    assert np.log(found) == pytest.approx(mean, abs=0.05)


def test_a_given_class_and_a_simulated_new_centre_are_refused():
    with pytest.raises(pj.DataError, match="never known"):
        fixed(CLASSES.model(), CLASSES.truth).predict_risk(
            None, NEW.assign(latent_class=1), landmark=0, times=1
        )
    with pytest.raises(pj.DataError, match="simulate new groups"):
        GROUPS.model().simulate(GROUPS.truth, 1, subjects=NEW.assign(arm="elsewhere"))
