"""Risks, states and counts after a landmark, against an independent simulation and closed forms."""

import numpy as np
import pandas as pd
import pytest
from scipy.linalg import expm

import pmjoint as pj
from pmjoint._model.stays import StayLengths

from .histories import NAMES, WORLDS
from .studies import QUIET, fixed

LANDMARK, TIMES, PATHS = 2.5, [3.0, 6.0], 200_000


def compare(world, paths, seed=0):
    """Yield each prediction's error and its standard error, for a subject with a history."""
    (visits, subjects, events), landmark = world.tables(40, 3), LANDMARK
    model = world.model(visits, subjects, events, **{"resume": "resume"} if world.stay else {})
    if world.stay:
        stays = StayLengths.exponential(world.stay)._asdict()
        model._design.causes["flare"].state["stays"], landmark = stays, 0.0
    fit, alive = fixed(model, world.truth), subjects[subjects["end"] > landmark]
    so_far = events.loc[events["t"] < landmark, "id"].value_counts()
    (s,) = alive.iloc[[so_far.reindex(alive["id"]).fillna(0).argmax()]].itertuples()
    own = [table[table["id"] == s.id] for table in (visits, subjects, events)]
    for what, expected in world.future(visits, events, s, landmark, TIMES, paths, seed).items():
        if expected:
            predict = getattr(fit, f"predict_{what}")
            found = predict(
                own[0], own[1][["id", "x"]], events=own[2], landmark=landmark, times=TIMES
            )
            found = found.set_index("state" if what == "state" else "cause")["mean"]
            assert set(found.index) == set(expected)
            for name, values in expected.items():
                error = found[name].to_numpy() - values.mean(axis=0)
                yield f"{what} {name}", error, values.std(axis=0) / np.sqrt(paths)


@pytest.mark.parametrize("name", WORLDS)
def test_predictions_match_an_independent_simulation(name):
    for what, error, noise in compare(WORLDS[name], PATHS):
        assert (np.abs(error) < 0.001 + 4 * noise).all(), (what, error, noise)


def without_markers(hazards, events):
    subjects = pd.DataFrame({"id": [0, 1], "end": 10.0, "status": ["dead", "censored"]})
    events = pd.DataFrame(events, columns=["id", "t", "status"])
    return pj.JointModel(pj.Study(None, subjects, events=events, **NAMES), {}, hazards)


def test_a_markov_cycle_gives_the_matrix_exponential():
    hazards = {
        "in": pj.Hazard("1", "constant", after=[None, "out"]),
        "out": pj.Hazard("1", "constant", after="in"),
        "dead": pj.Hazard("1", "constant", after=[None, "in", "out"]),
    }
    model = without_markers(hazards, [(0, 1, "in"), (0, 2, "out")])
    rates = {"in": 0.8, "out": 30.0, "dead": 0.1}
    fit = fixed(model, {f"{k}_log_rate": np.log(v) for k, v in rates.items()})
    new, events = pd.DataFrame({"id": [7, 8]}), pd.DataFrame({"id": [8], "t": 1, "status": "in"})
    question = {"events": events, "landmark": 2, "times": [2, 2.1, 7], "return_draws": True}
    q = np.array([[-0.9, 0.8, 0, 0.1], [0, -30.1, 30, 0.1], [0, 0.8, -0.9, 0.1], [0, 0, 0, 0]])
    expected = np.stack([expm(q * t)[:2] for t in (0, 0.1, 5)], axis=-1)
    assert fit.predict_state(None, new, **question)[0].to_numpy() == pytest.approx(
        expected, abs=1e-3
    )
    # A risk is of at least one event, however many there may be.
    risks = fit.predict_risk(None, new, **question)[0, 0, :, 2].to_series()
    assert risks["in"] == pytest.approx(0.8 / 0.9 * (1 - np.exp(-4.5)), abs=1e-3)
    assert risks["event-free"] == pytest.approx(np.exp(-4.5), abs=1e-3)


def test_the_dead_have_no_more_events_and_a_frailty_learns_from_the_count():
    hazards = {
        "flare": pj.Hazard("frailty(flare)", "constant", recurrent=True),
        "dead": pj.Hazard("1", "constant"),
    }
    model = without_markers(hazards, [(0, 1, "flare")])
    fit = fixed(model, {"flare_log_rate": 0, "dead_log_rate": -1, "re_sd[flare:frailty]": 0.7})
    events = pd.DataFrame({"id": 1, "t": [0.5, 1, 1.5, 2, 9], "status": "flare"})
    found = fit.predict_count(None, pd.DataFrame({"id": [1]}), events=events, landmark=2, times=6)
    u = np.linspace(-6, 6, 2001)
    weights = np.exp(4 * u - 2 * np.exp(u) - u**2 / 0.98)
    alive = (1 - np.exp(-4 / np.e)) * np.e
    assert found["mean"].item() == pytest.approx(
        np.average(np.exp(u), weights=weights) * alive, abs=1e-3
    )


def test_an_illness_may_have_come_unseen_by_the_landmark():
    hazards = {
        "ill": pj.Hazard("1", "constant"),
        "dead": pj.Hazard("1", "constant"),
        "dead_ill": pj.Hazard("1", "constant", "dead", after="ill"),
    }
    subjects = pd.DataFrame({"id": [0, 1], "end": 9.0, "seen": 8.0, "status": "dead"})
    events = pd.DataFrame({"id": [0], "after": 1.0, "t": 2.0, "status": "ill"})
    study = pj.Study(None, subjects, events=events, event_after="after", last_seen="seen", **NAMES)
    rates = {"ill_log_rate": np.log(0.3), "dead_log_rate": np.log(0.1), "dead_ill_log_rate": 0.0}
    fit = fixed(pj.JointModel(study, {}, hazards), rates)
    found = fit.predict_state(None, pd.DataFrame({"id": [5], "seen": 1.0}), landmark=3, times=4)
    q = np.array([[-0.4, 0.3, 0.1], [0, -1, 1], [0, 0, 0]])
    alive = expm(2 * q)[0] * [1, 1, 0]
    assert found["mean"].tolist() == pytest.approx(alive / alive.sum() @ expm(q), abs=1e-3)


@pytest.fixture(scope="module")
def fitted():
    world = WORLDS["falling gap"]
    tables = world.tables(120, 1)
    return world.model(*tables).fit(**QUIET), tables


def test_each_draw_gives_its_own_exact_result(fitted):
    fit, (visits, subjects, events) = fitted
    visits, subjects, events = (t[t["id"] < 3] for t in (visits, subjects[["id", "x"]], events))
    question = {"events": events, "landmark": 1, "times": [2, 7], "return_draws": True}
    found = fit.predict_count(visits, subjects, draws=4, **question)
    for params, each in zip(fit._draws(4), found, strict=True):
        alone = fixed(fit.model, dict(zip(fit.model.parameters, params, strict=True)))
        assert each.to_numpy() == pytest.approx(
            alone.predict_count(visits, subjects, **question)[0].to_numpy(), abs=0.004
        )


def test_later_events_are_not_read_and_a_subject_is_the_same_in_any_batch(fitted):
    fit, (visits, subjects, events) = fitted
    question = {"landmark": 2, "times": 5, "draws": 20}
    everyone = fit.predict_count(visits, subjects[["id", "x"]], events=events, **question)
    own = [t[t["id"] == 5] for t in (visits, subjects[["id", "x"]], events[events["t"] <= 2])]
    alone = fit.predict_count(*own[:2], events=own[2], **question)
    assert alone[["mean", "lower"]].to_numpy() == pytest.approx(
        everyone.loc[everyone["id"] == 5, ["mean", "lower"]].to_numpy(), rel=1e-5
    )


def test_states_of_competing_risks_are_their_risks(marginal):
    visits, subjects = (t[t["id"] == 11] for t in pj.datasets.pbc())
    question = {"landmark": 2, "times": [4, 8], "draws": 20}
    states = marginal.predict_state(visits, subjects, **question).set_index(["state", "time"])
    risks = marginal.predict_risk(visits, subjects, **question).set_index(["cause", "time"])
    assert states["mean"].to_dict() == risks["mean"].to_dict()
    with pytest.raises(pj.SpecificationError, match="predict_risk"):
        marginal.predict_count(visits, subjects, **question)


def test_the_plots_show_the_predictions(fitted):
    fit, (visits, subjects, events) = fitted
    own = [t[t["id"] == 5] for t in (visits, subjects[["id", "x"]], events)]
    question = {"events": own[2], "landmark": 1, "times": [1, 3, 5], "draws": 20}
    counts = fit.predict_count(*own[:2], **question)
    assert counts.plot().axes[0].lines[0].get_ydata() == pytest.approx(counts["mean"].to_numpy())
    states = fit.predict_state(*own[:2], **question)
    lowest = states.plot().axes[0].collections[0].get_paths()[0].vertices
    assert lowest[lowest[:, 0] == 5, 1].max() == pytest.approx(states["mean"][2])
    assert len(fit.plot_prediction(*own[:2], events=own[2], landmark=1, horizon=5).axes) == 2


@pytest.mark.parametrize("origin", [-1000, 1000])
def test_a_gap_clock_allows_a_marker_far_from_zero(origin):
    visits = pd.DataFrame({"id": [0, 1, 2], "t": 0, "y": origin + np.array([-1.0, 0, 1])})
    subjects = pd.DataFrame({"id": range(3), "end": 5, "status": "censored"})
    events = pd.DataFrame({"id": [0, 0, 1], "t": [1, 2, 3], "status": "flare"})
    hazards = {"flare": pj.Hazard("value(y)", "weibull", recurrent=True, clock="gap")}
    model = pj.JointModel(
        pj.Study(visits, subjects, events=events, **NAMES), {"y": "y ~ 1"}, hazards
    )
    truth = {"y_coef[Intercept]": origin, "y_sigma": 1, "re_sd[y:Intercept]": 0.5}
    truth |= {"flare_coef[value(y)]": 1, "flare_log_rate": -origin, "flare_shape": 1}
    found = fixed(model, truth).predict_count(None, subjects[["id"]][:1], landmark=0, times=3)
    assert found["mean"].item() == pytest.approx(3 * np.exp(0.125), rel=0.003)
