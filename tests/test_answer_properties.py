"""At the default number of draws, an answer depends on one subject's past, and on nothing else."""

import numpy as np
import pandas as pd
import pytest

import pmjoint as pj

from . import cases
from .histories import NAMES, WORLDS
from .structures import STRUCTURES
from .studies import QUIET, fixed

LANDMARK = 2.0
QUICK = [
    "two markers",
    "changing covariate",
    "inflated negative binomial",
    "classes",
    "gap",
    "illness",
]
EVERY = ["two markers", "student_t", "changing covariate", "serial", *STRUCTURES, *WORLDS]
MODELS = [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in EVERY]


def with_spread(model, truth, seed=0):
    """Make a fit whose 2,000 draws scatter the regression coefficients around the `truth`."""
    fit, rng = fixed(model, truth, draws=2000), np.random.default_rng(seed)
    idata = fit._tree.copy(deep=True)
    for name, values in idata["posterior"].items():
        if name.endswith(("_coef", "_log_rate")):
            idata["posterior"][name] = values * rng.normal(1, 0.1, values.shape)
    return pj.Fit(model, idata)


def a_case(name):
    if name in WORLDS:
        world = WORLDS[name]
        tables = world.tables(30, 1)
        model = world.model(*tables, **{"resume": "resume"} if world.stay else {})
        return with_spread(model, world.truth), *tables
    case = (cases.CASES | STRUCTURES)[name]
    model = case.model()
    model = model.with_study(model.simulate(case.truth, 0, subjects=30))
    return with_spread(model, case.truth), model.study.visits, model.study.subjects, None


def answers(fit, visits, subjects, events, only):
    question = {"events": events, "landmark": LANDMARK, "times": [3, 5]}
    calls = [fit.predict_risk, fit.predict_marker]
    if any(hazard.recurrent for hazard in fit.model.hazards.values()):
        calls.append(fit.predict_count)
    tables = [call(visits, subjects, **question) for call in calls]
    limits = [table.loc[table["id"] == only, ["mean", "lower", "upper"]] for table in tables]
    return np.concatenate(limits)


def of(ids, *tables):
    return [None if table is None else table[table["id"].isin(ids)] for table in tables]


@pytest.mark.parametrize("name", MODELS)
def test_an_answer_is_unchanged_by_the_batch_and_by_all_after_the_landmark(name):
    fit, *tables = a_case(name)
    rng = np.random.default_rng(0)
    ids = rng.choice(tables[1].loc[tables[1]["end"] > LANDMARK, "id"], 4, replace=False)
    in_batch = answers(fit, *of(ids, *tables), ids[0])
    visits, subjects, events = of(ids[:1], *tables)
    assert answers(fit, visits, subjects, events, ids[0]) == pytest.approx(in_batch, rel=1e-6)

    so_far = [None if t is None else t[t["t"] <= LANDMARK] for t in (visits, events)]
    if events is not None and "resume" in events:
        so_far[1] = so_far[1].assign(resume=lambda t: t["resume"].where(t["resume"] <= LANDMARK))
    for changed in (
        subjects.drop(columns=["end", "status"]),
        subjects.assign(end=2.1, status="censored"),
    ):
        found = answers(fit, so_far[0], changed, so_far[1], ids[0])
        assert found == pytest.approx(in_batch, rel=1e-6)


def test_a_rare_events_risk_and_its_draws_are_the_same_in_a_batch_of_hundreds():
    rng = np.random.default_rng(0)
    people = pd.DataFrame(rng.normal(size=(600, 3)), columns=list("uvw")).assign(id=range(600))
    subjects = people.assign(end=rng.uniform(1, 9, 600), status=["dead"] * 7 + ["censored"] * 593)
    hazards = {"dead": pj.Hazard("u + v + w", "constant")}
    fit = pj.JointModel(pj.Study(None, subjects, **NAMES), {}, hazards).fit(**QUIET)
    draws = fit._draws(2000)
    expected = -np.expm1(
        -5 * np.exp(draws[:, :3] @ people[list("uvw")].T.to_numpy() + draws[:, 3:])
    )
    for size in (1, 84, 600):
        question = {"landmark": 0, "times": 5, "causes": "dead"}
        table = fit.predict_risk(None, people[:size], **question)
        assert table["mean"].to_numpy() == pytest.approx(expected.mean(axis=0)[:size])
        found = fit.predict_risk(None, people[:size], return_draws=True, **question)
        assert np.allclose(found[:, :, 0, 0], expected[:, :size], rtol=1e-8)


def as_rows(subjects, events, stays):
    """Write a history as (start, stop] rows, with a gap for each stay."""
    stops = pd.concat([events.rename(columns={"t": "end"}), subjects.drop(columns="x")])
    stops = stops.sort_values(["id", "end"], kind="stable")
    starts = stops.groupby("id")["resume" if stays else "end"].shift(fill_value=0.0)
    rows = (
        stops.assign(start=starts)
        .merge(subjects[["id", "x"]])
        .drop(columns="resume", errors="ignore")
    )
    return rows[rows["start"] < rows["end"]]


@pytest.mark.parametrize(
    "name", ["falling gap", pytest.param("stays", marks=pytest.mark.slow), "flares and illness"]
)
def test_an_answer_is_unchanged_by_the_form_of_the_tables(name):
    world = WORLDS[name]
    visits, subjects, events = world.tables(30, 2)
    options = {"start": "start"} | ({"resume": "resume"} if world.stay else {})
    study = pj.Study(visits, subjects.assign(start=0.0), events=events, **NAMES, **options)
    model = world.model(visits, subjects, events, **{"resume": "resume"} if world.stay else {})
    fit = with_spread(model.with_study(study), world.truth)
    early = events[(events["t"] < LANDMARK) & events["id"].isin(subjects.query("end > 3")["id"])]
    only = early.loc[early["t"].idxmax(), "id"]  # who, if there are stays, is in one
    visits, subjects, events = of([only], visits, subjects, events)
    expected = answers(fit, visits, subjects, events, only)
    rows = as_rows(subjects, events, world.stay)
    for form in [
        (visits, rows, None),
        (visits, rows[rows["start"] <= LANDMARK], None),
        (visits, rows, events),
        (visits.merge(subjects), None, events[::-1]),
        ([visits[::-1]], subjects, events),
    ]:
        assert answers(fit, *form, only) == pytest.approx(expected, abs=1e-9)
