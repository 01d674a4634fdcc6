"""`Fit` sees a term that was added to a copy of a built model, in the draws' own log density."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pmjoint as pj
from pmjoint._pymc.stepwise import is_function_of

from .studies import PBC, QUIET

VISITS, SUBJECTS = (table[table["id"] <= 25] for table in pj.datasets.pbc())
SAMPLERS = ["nutpie", "pymc"]


def mixed_model():
    return pj.JointModel(pj.Study(VISITS, SUBJECTS, **PBC), {"y": "log(bili) ~ 1"}, {})


def joint_model():
    hazards = {"e": pj.Hazard("value(y)", status=["dead", "transplanted"], knots=1)}
    markers = {"y": pj.Marker("log(bili) ~ year", "year")}
    return pj.JointModel(pj.Study(VISITS, SUBJECTS, **PBC), markers, hazards)


def sample(built, sampler):
    options = {"tune": 200, "chains": 1, "compute_convergence_checks": False} | QUIET
    return pm.sample(400, model=built, nuts_sampler=sampler, **options)


def predicts(model, idata):
    try:
        pj.Fit(model, idata).predict_marker(VISITS[:1], times=1, draws=5)
    except pj.SpecificationError as error:
        assert "a term of yours" in str(error)
        return False
    return True


def thinned(idata):
    """List the ways in which draws are thinned: with their statistics, or apart from them."""
    whole = idata.isel(draw=slice(1, None, 2), missing_dims="ignore")
    posterior = whole["posterior"].to_dataset()
    apart, renumbered = idata.copy(), idata.copy()
    apart["posterior"] = posterior
    renumbered["posterior"] = posterior.assign_coords(draw=range(posterior.sizes["draw"]))
    return [whole, apart, renumbered]


def test_a_potential_on_a_copy_is_seen_in_pymcs_draws(caplog):
    model = mixed_model()
    built = model.build("sampled")
    with built.copy() as changed:
        pm.Potential("pull", -(changed["re"] ** 2).sum() / 10)
    idata = sample(changed, "nutpie")
    assert not any(predicts(model, each) for each in (idata, *thinned(idata)))
    assert "a term that the built model lacks" in caplog.text

    # Without that term, the record is what the sampler would have kept for the built model.
    draws = idata["posterior"].to_dataset()
    plain = idata["sample_stats"]["logp"] + (draws["re"] ** 2).sum(["subject", "effect"]) / 10
    idata["sample_stats"]["logp"] = plain
    assert all(predicts(model, each) for each in (idata, *thinned(idata)))
    idata["sample_stats"]["logp"] = plain - abs(draws["y_coef"].squeeze("y_term", drop=True) - 1)
    assert predicts(model, idata)
    with pytest.raises(pj.SpecificationError, match="is not here"):
        pj.Fit(model, idata).extend()


TERMS = {
    "normal": lambda x: -((x[:, 0] - 1) ** 2),
    "contrast": lambda x: -((x[:, 0] - x[:, 1] + x[:, 2]) ** 2),
    "lasso": lambda x: -abs(x[:, :3]).sum(axis=1),
    "ridge": lambda x: -(x**2).sum(axis=1),
    "student": lambda x: stats.t(3).logpdf(x[:, 0]),
    "gamma": lambda x: stats.gamma(3).logpdf(x[:, -1]),
}


@pytest.mark.parametrize("term", TERMS)
def test_a_function_of_the_parameters_is_told_from_one_with_more_in_it(term):
    rng = np.random.default_rng(0)
    x = np.c_[rng.normal(size=(1000, 9)), rng.lognormal(0, 0.4, 1000)]
    assert is_function_of(TERMS[term](x), x, 0.02)
    assert not is_function_of(TERMS[term](x) + rng.normal(0, 0.03, 1000), x, 0.02)


@pytest.mark.slow
@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("formulation", ["sampled", "marginal"])
def test_plain_draws_raise_no_alarm(sampler, formulation, caplog):
    model = joint_model()
    built = model.build(formulation, name="trial")
    idata = sample(built, sampler)
    for each in (idata, *thinned(idata)):
        assert predicts(model, each) and pj.Fit(model, each)._source[1] is built
    assert "built model" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize(
    ("change", "expected"),
    [("do", True), ("evidence", True), ("effects", False), ("observed effects", False)],
)
def test_a_changed_copy_predicts_unless_its_term_reads_the_effects(sampler, change, expected):
    model = joint_model()
    fixed = {"y_sigma": 0.4, "e_baseline_sd": 0.3}
    with pm.do(model.build("sampled"), fixed) as changed:
        pm.Deterministic("mean_effect", changed["re"].mean())
        if change == "evidence":
            pm.StudentT("published", nu=4, mu=changed["e_coef"][0], sigma=0.3, observed=1.0)
        elif change == "effects":
            pm.Potential("centred", -(changed["mean_effect"] ** 2) * 20)
        elif change == "observed effects":
            pm.Normal("score", changed["re"][:, 0], observed=np.zeros(25))
    assert predicts(model, sample(changed, sampler)) is expected


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pmjoint.ConvergenceWarning")
def test_a_term_is_seen_in_the_fit_of_another_site():
    sites = {name: mixed_model() for name in "ab"}
    with pm.Model() as both:
        for name, site in sites.items():
            site.build("sampled", name=name)
    assert predicts(sites["b"], sites["a"].fit(pymc_model=both, draws=200, **QUIET).idata)
    with both.copy() as changed:
        pm.Potential("pull", -(changed["b::re"] ** 2).sum() / 10)
    first = sites["a"].fit(pymc_model=changed, draws=200, **QUIET)
    assert not predicts(sites["b"], first.idata)
