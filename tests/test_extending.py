"""Fits of PyMC models that users have added to, other samplers' draws, and fixed parameters."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import special, stats

import pmjoint as pj
from pmjoint._pymc.ops import MarginalLogLikelihood

from .studies import PBC, QUIET, pbc_model

VISITS, SUBJECTS = (table[table["id"] <= 100] for table in pj.datasets.pbc())
ALPHA = "event_coef[value(bili)]"


pytestmark = pytest.mark.filterwarnings("ignore:Estimated shape parameter")


def small(**options):
    hazard = pj.Hazard("value(bili)", "constant", ["dead", "transplanted"])
    study = pj.Study(VISITS, SUBJECTS, **PBC)
    return pj.JointModel(study, {"bili": "log(bili) ~ year"}, {"event": hazard}, **options)


@pytest.fixture(scope="module")
def plain():
    return small().fit(**QUIET)


def as_draws_of(built, posterior):
    constants = {v.name: v.get_value() for v in built.data_vars}
    constants = {name: xr.DataArray(np.squeeze(value)) for name, value in constants.items()}
    return xr.DataTree.from_dict({"posterior": posterior, "constant_data": xr.Dataset(constants)})


def assert_agree(fit, other, limit=0.2):
    assert ((fit.params - other.params) / other.summary()["sd"]).abs().max() < limit
    assert (fit.summary()["sd"] / other.summary()["sd"] - 1).abs().max() < limit


@pytest.mark.parametrize(
    "formulation", ["marginal", pytest.param("sampled", marks=pytest.mark.slow)]
)
def test_pm_sample_at_its_defaults_makes_a_whole_fit(formulation, tmp_path):
    model = pbc_model("pbc_value", tables=(VISITS, SUBJECTS))
    with model.build(formulation):
        idata = pm.sample(random_seed=1, progressbar=False)
    assert not idata["sample_stats"]["diverging"].any()
    before, ours, fit = set(idata.children), model.fit(**QUIET), pj.Fit(model, idata)
    assert fit.formulation == formulation
    assert_agree(fit, ours, 0.35)
    assert fit.loo().elpd == pytest.approx(ours.loo().elpd, abs=1.5)
    assert set(idata.children) == before
    fit.save(tmp_path / "fit.nc")
    again = pj.load(tmp_path / "fit.nc")
    assert again.score(landmark=2, horizon=5)["auc"].item() == pytest.approx(
        ours.score(landmark=2, horizon=5)["auc"].item(), abs=0.01
    )
    with pytest.raises(pj.SpecificationError, match="is not here"):
        again.extend()


def test_outside_evidence_is_the_same_as_a_prior():
    model = small()
    with pm.Model() as built:
        alpha = pm.Flat("alpha")
        model.build("marginal", given={ALPHA: alpha}, name="pbc")
        pm.Normal("published", alpha, 0.1, observed=0.7)
    fit = model.fit(pymc_model=built, **QUIET)
    assert_agree(fit, small(priors={ALPHA: pj.Prior("Normal", mu=0.7, sigma=0.1)}).fit(**QUIET))
    posterior = fit.extend(100, **QUIET).idata["posterior"]
    assert posterior["re"].sizes["draw"] == len(fit._params[0]) + 100
    assert (posterior["alpha"] == posterior["event_coef"].squeeze()).all()
    assert fit.predict_risk(None, SUBJECTS[:1][["id"]], landmark=0, times=5)["mean"][0] > 0.1


@pytest.mark.slow
def test_a_term_in_the_effects_is_the_same_as_a_marker():
    # One more value of the marker at time 0, written by hand.
    first = VISITS.drop_duplicates("id")
    again = np.log(first["bili"].to_numpy()) + np.random.default_rng(0).normal(0, 0.5, 100)
    both = pd.concat([VISITS, first.assign(bili=np.exp(again))])
    expected = small().with_study(pj.Study(both, SUBJECTS, **PBC)).fit(**QUIET)

    model = small()
    with pm.Model() as built:

        def extra(re):
            mean = built["bili_coef"][0] + re[..., 0]
            return (
                stats.norm.logpdf(0)
                - ((again - mean) / built["bili_sigma"]) ** 2 / 2
                - pm.math.log(built["bili_sigma"])
            )

        model.build("marginal", extra=extra)
    fit = model.fit(pymc_model=built, **QUIET)
    assert_agree(fit, expected)
    assert 0 < fit.idata.attrs["integration_shift"] < 0.05
    assert fit.loo().elpd == pytest.approx(expected.loo().elpd, abs=1.5)
    for call in (
        lambda: fit.score(landmark=2, horizon=5),
        lambda: fit.loo("events"),
        fit.random_effects,
        fit.posterior_predictive,
    ):
        with pytest.raises(pj.SpecificationError, match="a term of yours"):
            call()


def test_a_users_potential_in_sampled_effects_is_noticed(plain):
    model = small()
    with model.build("sampled") as built:
        pm.Deterministic("highest", built["re"].max())
    draws = as_draws_of(built, plain.idata["posterior"].to_dataset())
    assert pj.Fit(model, draws).loo().elpd == pytest.approx(plain.loo().elpd, abs=0.01)
    with built:
        pm.Potential("pull", -(built["re"] ** 2).sum())
    model.build("sampled")  # a later build, without the term, is not taken for this one
    fit = pj.Fit(model, draws)
    assert fit.random_effects().equals(plain.random_effects())
    with pytest.raises(pj.SpecificationError, match="a term of yours"):
        fit.loo()


def test_a_model_or_its_draws_are_traced_to_their_own_build(plain):
    model, posterior = small(), plain.idata["posterior"].to_dataset().drop_vars("re")
    coarse, fine = (model.build("marginal", integration=pj.GaussHermite(n)) for n in (3, 15))
    for built, nodes in ((coarse, 3), (fine, 15)):
        assert pj.Fit(model, as_draws_of(built, posterior)).integration.nodes == nodes
    other = model.with_study(model.study.select(model.study.ids[::2]))
    with pytest.raises(pj.SpecificationError, match="from this model's `build`"):
        model.fit(pymc_model=other.build("marginal"))
    with pm.Model() as twice:
        model.build("marginal", name="a"), model.build("marginal", name="b")
    with pytest.raises(pj.SpecificationError, match="Say which"):
        model.fit(pymc_model=twice)

    draws = as_draws_of(pm.do(fine, {"bili_sigma": 0.4}), posterior.drop_vars("bili_sigma"))
    assert pj.Fit(model, draws).params["bili_sigma"] == pytest.approx(0.4)
    with pytest.raises(pj.SpecificationError, match="is not here"):
        pj.Fit(model, draws).extend()


@pytest.mark.slow
def test_a_term_that_is_switched_off_by_pm_do_changes_nothing(plain):
    model = small()
    with pm.Model() as built:
        weight = pm.Normal("weight")
        model.build("marginal", extra=lambda re: weight * re[..., 0])
    fit = model.fit(pymc_model=pm.do(built, {"weight": 0.0}), **QUIET)
    assert_agree(fit, plain)
    assert fit.loo().elpd == pytest.approx(plain.loo().elpd, abs=1.5)


def test_pymc_computes_the_markers_likelihood_of_sampled_draws(plain):
    posterior = plain.idata["posterior"].to_dataset().isel(chain=[0], draw=[0])
    draws = xr.DataTree.from_dict({"posterior": posterior})
    pm.compute_log_likelihood(draws, model=small().build("sampled"), progressbar=False)
    draw = posterior.squeeze(["chain", "draw"])
    mean = draw["bili_coef"].values @ [np.ones(len(VISITS)), VISITS["year"]]
    mean += draw["re"].sel(subject=VISITS["id"].values).values[:, 0]
    expected = stats.norm.logpdf(np.log(VISITS["bili"]), mean, draw["bili_sigma"].item()).sum()
    assert draws["log_likelihood"]["bili"].sum().item() == pytest.approx(expected)


@pytest.mark.parametrize("key", ["re_corr", "bili_sigma", ALPHA])
def test_a_number_can_be_fixed_where_an_sd_is_uncertain(key):
    study = pj.Study(*(table[table["id"] <= 40] for table in (VISITS, SUBJECTS)), **PBC)
    markers = {"bili": pj.Marker("log(bili) ~ year", random="year")}
    hazards = {"event": pj.Hazard("value(bili)", "constant", ["dead", "transplanted"])}
    fit = pj.JointModel(study, markers, hazards, {key: 0.4}).fit(**QUIET)
    assert fit.params.filter(like=key).item() == pytest.approx(0.4)
    assert not fit.problems


def test_draws_from_elsewhere_are_checked(plain):
    posterior = plain.idata["posterior"].to_dataset().drop_vars("re")

    def fit(posterior):
        return pj.Fit(small(), xr.DataTree.from_dict({"posterior": posterior}))

    assert fit(posterior.transpose(..., "draw", "chain")).params.equals(plain.params)
    assert "made elsewhere" in repr(fit(posterior))
    apart = posterior.assign(bili_sigma=posterior["bili_sigma"] + posterior["chain"])
    assert "R-hat" in fit(apart).problems[0]
    with pytest.raises(pj.SpecificationError, match="no variable 'bili_sigma'"):
        fit(posterior.drop_vars("bili_sigma"))
    with pytest.raises(pj.SpecificationError, match="but this model has"):
        fit(posterior.isel(bili_term=[1, 0]))


def test_a_number_fixes_a_parameter(tmp_path):
    model = small(priors={ALPHA: 0.0, "bili_sigma": 0.5})
    estimate, fit = model.maximize(), model.fit(**QUIET)
    # With no association, the rate has a closed form.
    events, exposure = (SUBJECTS["status"] != "alive").sum(), SUBJECTS["years"].sum()
    assert estimate.params[[ALPHA, "bili_sigma", "event_log_rate"]].tolist() == pytest.approx(
        [0, 0.5, np.log(events / exposure)], abs=1e-3
    )
    assert estimate.standard_errors["event_log_rate"] == pytest.approx(events**-0.5, rel=0.01)
    summary = fit.summary()
    assert summary.loc[["bili_sigma", ALPHA], ["mean", "sd"]].to_numpy().tolist() == [
        [0.5, 0],
        [0, 0],
    ]
    assert summary["mean"]["event_log_rate"] == pytest.approx(
        special.digamma(events) - np.log(exposure), abs=0.012
    )
    assert not fit.notes
    assert "fixed at 0.5" in repr(model)
    assert np.isfinite(fit.loo().elpd)
    fit.save(tmp_path / "fit.nc")
    assert pj.load(tmp_path / "fit.nc").model.priors == model.priors
    built = model.build("marginal")
    assert [rv.name for rv in built.free_RVs] == ["bili_coef", "event_log_rate", "re_sd"]
    assert built["bili_sigma"].eval(mode="FAST_COMPILE") == 0.5


def test_correlations_and_smoothing_can_be_fixed():
    model = pbc_model("pbc_three", priors={"re_corr": 0, "event_baseline_sd": 0.1})
    for params in (model.fit(**QUIET).params, model.maximize().params):
        assert (params.filter(like="re_corr") == 0).sum() == 15
        assert params["event_baseline_sd"] == pytest.approx(0.1)
    assert np.isfinite(model.build("marginal").point_logps().get("event_baseline"))


@pytest.mark.parametrize(
    ("priors", "message"),
    [({"bili_sigma": 0}, r"in \(0, inf\)"), ({"bili_sigma": "0.5"}, "or a number")],
)
def test_an_impossible_number_is_refused(priors, message):
    with pytest.raises(pj.SpecificationError, match=message):
        small(priors=priors)


def test_compiled_code_that_is_kept_on_disk_reads_its_own_study():
    visits, subjects = pj.datasets.pbc()
    rule, found = pj.GaussHermite(9, time_nodes=32), []
    for factor in (1.0, 2.0, 1.0):
        tables = visits.assign(bili=visits["bili"] * factor), subjects
        model = pbc_model("pbc_value", "weibull", tables)
        params = found[0][0] if found else model.maximize().params
        op = MarginalLogLikelihood(model._bound, rule, False)
        vector = pt.vector()
        total = pm.compile([vector], op(vector)[0], mode="NUMBA")(params.to_numpy())
        found.append((params, total))
        assert total == pytest.approx(model.log_likelihood(params).sum(), abs=0.01)
    assert found[1][1] < found[0][1] - 50


def test_each_site_gets_its_own_draws_from_a_fit_of_both():
    study = small().study
    flipped = pj.Study(study.visits.assign(bili=1 / study.visits["bili"]), study.subjects, **PBC)
    sites = {"a": small(), "b": small().with_study(flipped.select(flipped.ids[:80]))}
    scores = {name: np.zeros(len(site.study)) for name, site in sites.items()}
    with pm.Model() as both:
        for name, site in sites.items():
            site.build("marginal", name=name)
    first = sites["a"].fit(pymc_model=both, **QUIET)
    second = pj.Fit(sites["b"], first.idata)
    assert first.params[ALPHA] > 0.8 and second.params[ALPHA] < -0.8
    assert len(second.random_effects()) == 80
    assert pj.Fit(sites["a"], second.idata).params.equals(first.params)

    # A function that closes over a loop's variable is read when the model is built.
    with pm.Model():
        for name, site in sites.items():
            site.build("sampled", name=name, extra=lambda re: -re[..., 0] * scores[name])  # noqa: B023
    assert sites["a"]._builds[-1].extra(pt.zeros((100, 1))).eval(mode="FAST_COMPILE").shape == (
        100,
    )


def test_draws_of_another_posterior_are_not_joined(plain):
    model = plain.model
    built = model.build("marginal")
    moved = plain.idata["posterior"].to_dataset().drop_vars("re")
    moved["bili_sigma"] = moved["bili_sigma"] + 0.01
    with pytest.raises(pj.SpecificationError, match="'bili_sigma' disagree with the old"):
        pj.Fit(model, as_draws_of(built, moved)).extend(300, **QUIET)


def test_a_row_of_effects_that_are_given_whole_is_refused():
    with pytest.raises(pj.SpecificationError, match="given as a whole"):
        small(priors={"re_sd[bili:Intercept]": 0.2}).build(given={"re_sd": [1.0]})


def test_effects_that_pm_do_set_stay_set(plain):
    built, b = plain.model.build("sampled"), np.full((100, 1), 0.1)
    idata = as_draws_of(built, plain.idata["posterior"].to_dataset().drop_vars("re"))
    idata["constant_data"]["re"] = xr.DataArray(b)
    fit = pj.Fit(plain.model, idata)
    assert fit.random_effects()["mean"].to_numpy() == pytest.approx(b)
    with pytest.raises(pj.SpecificationError, match="term of yours"):
        fit.loo()
