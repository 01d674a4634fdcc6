"""Event histories through fitting, simulation, checks, scores and saving."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import pmjoint as pj

from .histories import NAMES, WORLDS
from .studies import LINE, QUIET, assert_recovers, covariates, fixed

pytestmark = pytest.mark.filterwarnings("ignore:Estimated shape parameter")


def model_of(name, n, seed=0, baseline="weibull"):
    world = WORLDS[name]
    return world.model(
        *world.tables(n, seed), baseline, **{"resume": "resume"} if world.stay else {}
    )


@pytest.mark.parametrize("name", WORLDS)
def test_the_truth_is_recovered_from_an_independent_simulation_and_from_our_own(name):
    model, truth = model_of(name, 500), WORLDS[name].truth
    assert_recovers(model.maximize(), truth)
    assert_recovers(model.with_study(model.simulate(truth, 1)).maximize(), truth)


def test_a_study_is_simulated_from_a_specification_alone():
    world = WORLDS["flares and illness"]
    design = {"subjects": covariates(600), "visits": range(8), "censoring": (2, 9), "time": "t"}
    study = pj.simulate_study(LINE, world.hazards(), world.truth, random_seed=0, **design)
    assert set(study.events["status"]) == {"flare", "ill"}
    assert_recovers(pj.JointModel(study, LINE, world.hazards()).maximize(), world.truth)


def test_a_count_that_explodes_is_refused():
    hazards = {"flare": pj.Hazard("count(flare)", "constant", recurrent=True)}
    params = {"flare_log_rate": 0.0, "flare_coef[count(flare)]": 1.0}
    with pytest.raises(pj.SpecificationError, match="explodes"):
        pj.simulate_study({}, hazards, params, subjects=2, visits=[0], censoring=50)


def found_at_visits(n, seed):
    world = WORLDS["illness"]
    visits, subjects, events = world.tables(n, seed)
    visits = visits[visits["t"] % 2 == 0]
    events = events.assign(well=events["t"] // 2 * 2, t=events["t"] // 2 * 2 + 2)
    seen = events.merge(visits[["id", "t"]])
    return world.model(visits, subjects, seen, event_after="well")


def test_an_illness_found_only_at_visits_is_recovered_and_simulated_so():
    model, truth = found_at_visits(1000, 0), WORLDS["illness"].truth
    assert_recovers(model.maximize(), truth)
    study = model.simulate(truth, 1)
    assert (study.events["t"] - study.events["well"] == 2).all()
    assert len(study.events) == pytest.approx(len(model.study.events), rel=0.2)
    assert_recovers(model.with_study(study).maximize(), truth)


@pytest.fixture(scope="module")
def flares():
    return model_of("gap", 200).fit(**QUIET)


def test_both_formulations_agree(flares):
    comparison = pj.compare_formulations(flares, flares.model.fit("sampled", **QUIET))
    assert comparison.agree, comparison.verdict


def test_a_saved_history_predicts_and_refits_the_same(flares, tmp_path):
    study = flares.model.study.select(range(4))
    tables = study.visits, study.subjects[["id", "x"]]
    question = {"events": study.events, "landmark": 1, "times": 4, "draws": 10}
    fit = flares.thin(50)
    for subjects in (False, True):
        fit.save(tmp_path / "fit.nc", subjects=subjects)
        again = pj.load(tmp_path / "fit.nc")
        pd.testing.assert_frame_equal(
            again.predict_count(*tables, **question), fit.predict_count(*tables, **question)
        )
    assert again.model.log_likelihood(fit.params).equals(fit.model.log_likelihood(fit.params))
    assert again.loo("events").elpd == pytest.approx(fit.loo("events").elpd)


def test_checks_flag_a_missing_frailty_and_not_the_true_model(flares):
    assert not flares.posterior_predictive().summary["flagged"].any()
    hazards = {k: replace(h, formula="x") for k, h in flares.model.hazards.items()}
    hazards["flare"] = pj.Hazard("x", "constant", recurrent=True)
    wrong = pj.JointModel(flares.model.study, {}, hazards).fit(**QUIET)
    assert wrong.posterior_predictive().summary.loc[("flare", "sd of the count"), "flagged"]
    assert len(wrong.model.prior_predictive(5).summary) == 3


def test_residuals_are_counts_less_cumulative_hazards():
    _, subjects, events = WORLDS["stays"].tables(300, 0)
    hazards = {
        "flare": pj.Hazard("1", "constant", recurrent=True),
        "dead": pj.Hazard("1", "constant"),
    }
    model = pj.JointModel(
        pj.Study(None, subjects, events=events, resume="resume", **NAMES), {}, hazards
    )
    fit = fixed(model, {"flare_log_rate": 0.0, "dead_log_rate": -2.0})
    found = fit.residuals("martingale").set_index(["cause", "id"])["residual"]["flare"]
    stays = (events["resume"] - events["t"]).groupby(events["id"]).agg(["size", "sum"])
    expected = stays.sum(axis=1).reindex(subjects["id"], fill_value=0) - subjects["end"]
    assert found.tolist() == pytest.approx(expected.tolist())
    assert model._design.causes["flare"].stays.mean == pytest.approx(0.3, rel=0.15)


def test_cox_snell_residuals_of_the_gaps_are_unit_exponential(flares):
    table = flares.residuals("cox_snell", draws=30)
    grid, curve = table._extras["grids"][0], table._extras["curves"][:, 0].mean(axis=0)
    assert curve[grid < 2] == pytest.approx(grid[grid < 2], abs=0.2)
    assert len(table.plot().axes) == 2


def test_scores_are_those_of_each_hazards_next_event():
    world = WORLDS["flares and illness"]
    visits, subjects, events = world.tables(150, 2)
    kept = subjects[(subjects["end"] > 5) | (subjects["status"] == "dead")]  # none is censored
    visits, events = (t[t["id"].isin(kept["id"])] for t in (visits, events))
    world = type(world)(
        world.processes | {"flare": replace(world.processes["flare"], clock="study")}
    )
    fit = fixed(world.model(visits, kept, events), world.truth)
    scores = fit.score(landmark=2, horizon=5)
    alive = kept[kept["end"] > 2].set_index("id")
    visits, events = (t[t["id"].isin(alive.index)] for t in (visits, events))
    risks = fit.predict_risk(visits, alive.reset_index(), events=events, landmark=2, times=5)
    risks = risks.set_index(["cause", "id"])["mean"]
    onset = events[events["status"] == "ill"].set_index("id")["t"].reindex(alive.index)
    well, dies = ~(onset <= 2), (alive["status"] == "dead") & (alive["end"] <= 5)
    outcomes = {
        "ill": (onset <= 5)[well],
        "dead": (dies & onset.isna())[well],
        "dead_ill": dies & onset.notna(),
    }
    for name, outcome in outcomes.items():
        assert scores.loc[name, ["at_risk", "cases"]].tolist() == [len(outcome), outcome.sum()]
        brier = ((outcome - risks[name][outcome.index]) ** 2).mean()
        assert scores.loc[name, "brier"] == pytest.approx(brier, abs=1e-4)
    flares = events[(events["status"] == "flare") & events["t"].between(2, 5)]
    assert scores.loc["flare", "cases"] == flares["id"].nunique()


@pytest.mark.parametrize("half", ["markers", "hazards", "no effects"])
def test_either_half_alone_goes_through_every_call(half, tmp_path):
    study = model_of("gap", 150).study
    term = "x" if half == "no effects" else "x + frailty(flare)"
    hazards = {
        "flare": pj.Hazard(term, "weibull", recurrent=True),
        "dead": pj.Hazard("x", "constant"),
    }
    model = pj.JointModel(study, *((LINE, {}) if half == "markers" else ({}, hazards)))
    fit, maximum = model.fit(**QUIET), model.maximize()
    assert ((fit.params - maximum.params) / maximum.standard_errors).abs().max() < 0.6
    assert pj.compare_formulations(
        fit, model.fit("sampled", random_seed=2, progressbar=False)
    ).agree
    fit.thin(100).save(tmp_path / "fit.nc")
    fit = pj.load(tmp_path / "fit.nc")
    assert fit.loo().elpd == pytest.approx(maximum.log_likelihood - len(model.parameters), abs=10)
    assert len(fit.posterior_predictive(10).summary) == 3
    assert len(model.simulate(fit.params, 0)) == len(study)
    built = model.build()
    assert np.isfinite(built.compile_logp(mode="FAST_COMPILE")(built.initial_point()))
    new = {"visits": None, "subjects": pd.DataFrame({"id": [1], "x": 0}), "landmark": 0, "times": 2}
    works, lacks = fit.predict_count, fit.predict_marker
    if half == "markers":
        works, lacks = lacks, works
    assert works(**new)["mean"].item() > 0
    with pytest.raises(pj.SpecificationError, match=r"model has no"):
        lacks(**new)


def test_checks_and_scores_allow_for_illness_that_goes_unseen():
    rng, n = np.random.default_rng(2), 4000
    ill, dead, later = rng.exponential([5, 10, 2.5], (n, 3)).T
    death = np.where(ill < dead, ill + later, dead)
    end = np.minimum(death, rng.uniform(3, 7, n))
    status = np.where(end == death, "dead", "censored")
    subjects = pd.DataFrame({"id": range(n), "end": end, "status": status, "seen": np.floor(end)})
    events = pd.DataFrame({"id": range(n), "t": np.ceil(ill), "well": np.floor(ill)})
    events = events.assign(status="ill")[(ill < dead) & (np.ceil(ill) < end)]
    checks = subjects.merge(pd.DataFrame({"t": range(8)}), how="cross").query("t < end")
    hazards = dict.fromkeys(["ill", "dead"], pj.Hazard("1", "constant"))
    hazards["dead_ill"] = pj.Hazard("1", "constant", status="dead", after="ill")
    truth = dict(zip([f"{k}_log_rate" for k in hazards], np.log([0.2, 0.1, 0.4]), strict=True))
    names = {"events": events, "event_after": "well", "last_seen": "seen"} | NAMES
    unlisted, listed = (
        fixed(pj.JointModel(pj.Study(visits, subjects, **names), {}, hazards), truth)
        for visits in (None, checks[["id", "t"]])
    )
    with pytest.raises(pj.DataError, match="'seen' is after the landmark"):
        unlisted.score(landmark=2, horizon=4)
    assert len(unlisted.model.simulate(truth, 1).events) == pytest.approx(len(events), rel=0.06)
    scores = listed.score(landmark=2, horizon=4, draws=1)
    assert list(scores.index) == ["dead or dead_ill"]
    groups = scores.calibration
    np.testing.assert_allclose(groups["predicted"], groups["observed"], atol=0.04)
