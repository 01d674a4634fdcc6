"""The likelihood of event histories, against brute force, finite differences and PyMC."""

import numpy as np
import pandas as pd
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import integrate, special

import pmjoint as pj

from . import oracle
from .histories import NAMES, WORLDS
from .studies import LINE, MARKER_TRUTH
from .test_pymc import FAST, evaluate, of_parameters


def few_subjects(world):
    visits, subjects, events = world.tables(40, 3)
    # Those with the most events, and the first, so that every hazard has one.
    busy = events["id"].value_counts().index[:3].tolist()
    chosen = [*busy, *subjects.drop_duplicates("status")["id"], 0]
    return tuple(table[table["id"].isin(chosen)] for table in (visits, subjects, events))


def columns(world):
    return {"resume": "resume"} if world.stay else {}


@pytest.mark.parametrize("name", WORLDS)
def test_the_likelihood_is_the_brute_force_integral(name):
    world = WORLDS[name]
    tables = few_subjects(world)
    model = world.model(*tables, **columns(world))
    assert set(model.parameters) == set(world.truth)
    assert model.log_likelihood(world.truth).tolist() == pytest.approx(
        world.log_likelihoods(*tables), abs=1e-3
    )
    likelihood, params = model._bound.likelihood(10), model._design.vector(world.truth)
    rule = likelihood.rule(pj.GaussHermite(3))
    steps = 1e-6 * np.eye(len(params))
    totals = [
        [likelihood.pointwise(params + s, rule).sum() for s in (step, -step)] for step in steps
    ]
    differences = -np.diff(totals)[:, 0] / 2e-6
    assert likelihood.gradient(params, rule)[1] == pytest.approx(differences, rel=1e-4, abs=1e-4)


@pytest.mark.parametrize("name", ["gap", "flares and illness"])
def test_the_pymc_models_are_the_likelihood_written_by_hand(name):
    world = WORLDS[name]
    visits, subjects, events = world.tables(30, 3)
    model, rule = world.model(visits, subjects, events), pj.GaussHermite(9, time_nodes=32)
    b = np.random.default_rng(0).multivariate_normal(0 * world.covariance[0], world.covariance, 30)
    expected = [
        world.log_events(b[None, s.id], s.x, world.history(visits, events, s)[0], s.end).item()
        for s in subjects.itertuples()
    ]
    built = model.build("sampled", integration=rule)
    assert evaluate(model, built, built["events"], world.truth, re=b) == pytest.approx(
        expected, abs=1e-3
    )
    terms = model.conditional_log_likelihood(world.truth, b)
    assert terms["event"].tolist() == pytest.approx(expected, abs=1e-3)

    rule = pj.GaussHermite(9, time_nodes=8)
    built = model.build("marginal", integration=rule, quadrature="pytensor")
    vector, terms = of_parameters(model, built, built["marginal"])
    params, likelihood = model._design.vector(world.truth), model._bound.likelihood(8)
    values, gradient = pytensor.function([vector], [terms, pt.grad(terms.sum(), vector)], **FAST)(
        params
    )
    assert values == pytest.approx(model.log_likelihood(world.truth, rule).to_numpy(), abs=1e-5)
    assert gradient == pytest.approx(
        likelihood.gradient(params, likelihood.rule(rule))[1], abs=5e-3
    )


def test_subjects_may_enter_late_in_a_later_state_and_with_a_count():
    world = WORLDS["flares and illness"]
    visits, subjects, events = few_subjects(world)
    subjects = subjects.assign(entry=0.6 * subjects["end"])
    earlier = pd.DataFrame({"id": 0, "t": [-2.0, -1.0], "status": ["ill", "flare"]})
    events = pd.concat([events[(events["id"] != 0) | (events["status"] != "ill")], earlier])
    found = world.model(visits, subjects, events, entry="entry").log_likelihood(world.truth)
    assert found.tolist() == pytest.approx(
        world.log_likelihoods(visits, subjects, events), abs=1e-3
    )


def test_events_at_one_time_are_recurrences_then_transitions_then_the_last():
    world = WORLDS["flares and illness"]
    world = type(world)(world.processes | {"dead_ill": WORLDS["illness"].processes["dead_ill"]})
    visits = pd.DataFrame({"id": [0, 1, 1], "t": [0, 0, 1], "y": [1.0, 0.5, 0.9]})
    subjects = pd.DataFrame({"id": [0, 1], "x": [0, 1], "end": [3.0, 2.0], "status": "dead"})
    events = pd.DataFrame(
        {"id": [0, 0, 0, 1], "t": [1, 3, 3, 2], "status": ["flare", "flare", "ill", "flare"]}
    )
    expected = world.log_likelihoods(visits, subjects, events)
    for table in (events, events[::-1]):
        found = world.model(visits, subjects, table).log_likelihood(world.truth)
        assert found.tolist() == pytest.approx(expected, abs=1e-3)


def test_tied_transitions_take_the_order_that_can_happen():
    subjects = pd.DataFrame({"id": [0, 1], "end": 5.0, "status": "censored"})
    rows = [(0, 1, "in"), (0, 3, "in"), (0, 3, "out"), (1, 2, "out"), (1, 2, "in")]
    events = pd.DataFrame(rows, columns=["id", "t", "status"])
    hazards = {
        "in": pj.Hazard("1", "constant", after=[None, "out"]),
        "out": pj.Hazard("1", "constant", after="in"),
    }
    model = pj.JointModel(pj.Study(None, subjects, events=events, **NAMES), {}, hazards)
    found = model.log_likelihood({"in_log_rate": np.log(0.5), "out_log_rate": np.log(2)})
    assert found.tolist() == pytest.approx([np.log(0.5 * 2 * 0.5) - 0.5 - 8, np.log(0.5 * 2) - 2.5])


@pytest.mark.parametrize("name", ["illness", "illness gap"])
def test_an_illness_found_at_visits_is_integrated_over_and_may_go_unseen(name):
    world = WORLDS[name]
    visits = pd.DataFrame(
        {"id": np.repeat(range(5), 2), "t": [0, 2.0] * 5, "y": np.linspace(0, 3, 10)}
    )
    subjects = pd.DataFrame(
        {
            "id": range(5),
            "x": [0, 1, 0, 1, 1],
            "end": [5.0, 3.5, 4.0, 4.5, 2.0],
            "status": ["dead", "censored", "dead", "censored", "censored"],
        }
    )
    events = pd.DataFrame({"id": [0, 1], "t": 2.0, "status": "ill", "well": [0, 1.2]})

    def log_events(s, b):
        last = [(s.end, "dead")] * (s.status == "dead")
        start, stop = (events["well"][s.id], 2.0) if s.id < 2 else (2.0, s.end)
        x, w = special.roots_sh_legendre(24)
        # Nodes crowd to both ends, where a Weibull hazard is not smooth.
        times = start + (stop - start) * special.betainc(4, 4, x)
        weights = (stop - start) * w * 140 * (x * (1 - x)) ** 3
        terms = [world.log_events(b, s.x, [(t, "ill"), *last], s.end) for t in times]
        total = weights @ np.exp(terms) if stop > start else 0
        return np.log(total + (s.id >= 2) * np.exp(world.log_events(b, s.x, last, s.end)) + 1e-300)

    expected = [
        special.logsumexp(world.grid(visits, s, lambda b, s=s: log_events(s, b))[1])
        for s in subjects.itertuples()
    ]
    model = world.model(visits, subjects, events, event_after="well")
    assert model.log_likelihood(world.truth).tolist() == pytest.approx(expected, abs=1e-3)
    # Had each state been known to the end, there would be nothing unseen.
    known = world.model(
        visits, subjects.assign(seen=subjects["end"]), events, event_after="well", last_seen="seen"
    )
    assert known.log_likelihood(world.truth)[2:].tolist() == pytest.approx(
        world.log_likelihoods(visits, subjects[2:], events), abs=1e-3
    )


def test_two_transitions_in_one_interval_give_the_markov_chains_probabilities():
    from scipy.linalg import expm

    rates = {"mild": 0.4, "severe": 0.7, "dead": 0.1, "dead_severe": 0.5}
    hazards = {
        "mild": pj.Hazard("1", "constant"),
        "severe": pj.Hazard("1", "constant", after="mild"),
        "dead": pj.Hazard("1", "constant", after=[None, "mild"]),
        "dead_severe": pj.Hazard("1", "constant", "dead", after="severe"),
    }
    subjects = pd.DataFrame({"id": range(3), "end": [3.0, 4, 4], "seen": [3.0, 1, 1]})
    subjects["status"] = ["censored", "dead", "censored"]
    events = pd.DataFrame({"id": 0, "after": 1.0, "t": 3.0, "status": ["severe", "mild"]})
    study = pj.Study(None, subjects, events=events, event_after="after", last_seen="seen", **NAMES)
    model = pj.JointModel(study, {}, hazards)
    found = model.log_likelihood({f"{k}_log_rate": np.log(v) for k, v in rates.items()})
    living = np.array([[-0.5, 0.4, 0], [0, -0.8, 0.7], [0, 0, -0.5]])
    expected = [
        expm(2 * living)[0, 2],
        expm(3 * living)[0] @ [0.1, 0.1, 0.5],
        expm(3 * living)[0].sum(),
    ]
    assert found.tolist() == pytest.approx(np.log(expected) - 0.5, abs=1e-6)


def test_without_markers_it_is_a_frailty_model():
    _, subjects, events = WORLDS["gap"].tables(12, 0)
    hazards = {
        "flare": pj.Hazard("x + frailty(flare)", "constant", recurrent=True),
        "dead": pj.Hazard("frailty(flare)", "constant"),
    }
    model = pj.JointModel(pj.Study(None, subjects, events=events, **NAMES), {}, hazards)
    params = {"flare_coef[x]": 0.3, "flare_log_rate": -0.5, "re_sd[flare:frailty]": 0.8}
    params |= {"dead_coef[frailty(flare)]": -0.6, "dead_log_rate": -2.0}

    def integrand(u, s):
        flare, dead = np.exp(-0.5 + 0.3 * s.x + u), np.exp(-2 - 0.6 * u)
        events_part = flare ** (events["id"] == s.id).sum() * dead ** (s.status == "dead")
        return events_part * np.exp(-(flare + dead) * s.end - u**2 / 1.28) / np.sqrt(1.28 * np.pi)

    expected = [integrate.quad(integrand, -8, 8, (s,), epsabs=0)[0] for s in subjects.itertuples()]
    assert model.log_likelihood(params).tolist() == pytest.approx(np.log(expected), abs=1e-4)


def test_without_hazards_it_is_the_linear_mixed_model():
    from scipy import stats

    visits, subjects, _ = WORLDS["gap"].tables(8, 0)
    model, expected = pj.JointModel(pj.Study(visits, subjects, **NAMES), LINE, {}), []
    for s in subjects.itertuples():
        t, y = visits.loc[visits["id"] == s.id, ["t", "y"]].to_numpy().T
        z = np.c_[np.ones(len(t)), t]
        covariance = z @ oracle.covariance(MARKER_TRUTH) @ z.T + 0.16 * np.eye(len(t))
        expected.append(stats.multivariate_normal.logpdf(y, 1 + 0.2 * t - 0.3 * s.x, covariance))
    assert model.log_likelihood(MARKER_TRUTH).tolist() == pytest.approx(expected)


def test_without_any_effect_the_maximum_is_events_over_time_at_risk():
    _, subjects, events = WORLDS["illness"].tables(300, 0)
    hazards = {
        k: pj.Hazard("1", "constant", h.status, after=h.after)
        for k, h in WORLDS["illness"].hazards().items()
    }
    model = pj.JointModel(pj.Study(None, subjects, events=events, **NAMES), {}, hazards)
    onset = events.set_index("id")["t"].reindex(subjects["id"]).to_numpy()
    well, is_dead = np.fmin(onset, subjects["end"]), subjects["status"] == "dead"
    counts = np.array(
        [len(events), (is_dead & np.isnan(onset)).sum(), (is_dead & (onset > 0)).sum()]
    )
    found = model.maximize()
    at_risk = [well.sum(), well.sum(), (subjects["end"] - well).sum()]
    assert found.params.tolist() == pytest.approx(np.log(counts / at_risk), abs=1e-3)
    assert found.standard_errors.tolist() == pytest.approx(counts**-0.5, rel=0.01)


def test_rows_grow_with_the_events_and_no_faster():
    hazards, sizes = {"flare": pj.Hazard("frailty(flare)", recurrent=True, clock="gap")}, []
    for count in (50, 200):
        times = np.random.default_rng(0).uniform(0, 10, 20 * count)
        events = pd.DataFrame({"id": np.repeat(range(20), count), "t": times, "status": "flare"})
        subjects = pd.DataFrame({"id": range(20), "end": 10.0, "status": "censored"})
        model = pj.JointModel(pj.Study(None, subjects, events=events, **NAMES), {}, hazards)
        sizes.append(model._bound.likelihood(10).shards[0].blocks._data.size)
    assert 3 < sizes[1] / sizes[0] < 5
