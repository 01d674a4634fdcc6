"""Event histories as people hold them, and those that cannot have happened."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import pmjoint as pj

from .histories import NAMES, WORLDS
from .studies import LINE, fixed

WORLD = WORLDS["flares and illness"]
VISITS, SUBJECTS, EVENTS = WORLD.tables(25, 0)
DEAD = SUBJECTS[SUBJECTS["status"] == "dead"].iloc[0]


def likelihood(subjects=SUBJECTS, events=EVENTS, visits=VISITS, world=WORLD, **columns):
    return world.model(visits, subjects, events, **columns).log_likelihood(world.truth).tolist()


def as_rows(subjects, events):
    """Write a study as R's Surv(start, stop, state) takes it."""
    last = subjects[["id", "end", "status"]].assign(resume=subjects["end"])
    rows = pd.concat([events.rename(columns={"t": "end"}), last]).sort_values(["id", "end"])
    restart = rows["resume"].fillna(rows["end"])
    rows["start"] = restart.groupby(rows["id"]).shift(fill_value=0.0).to_numpy()
    return rows.drop(columns="resume").merge(subjects[["id", "x"]])


def test_every_way_to_hold_a_history_gives_the_same_likelihood():
    clean, rows = likelihood(), as_rows(SUBJECTS, EVENTS)
    last = SUBJECTS[["id", "end", "status"]].rename(columns={"end": "t"})
    ways = [
        likelihood(rows.sample(frac=1, random_state=0), None, start="start"),
        likelihood(rows, EVENTS, start="start"),
        likelihood(events=pd.concat([last, EVENTS[::-1]])),
        likelihood(events=pl.from_pandas(EVENTS.astype({"status": "category", "id": float}))),
        likelihood(None, visits=VISITS.merge(SUBJECTS)),
    ]
    for found in ways:
        assert found == pytest.approx(clean, abs=1e-9)


def test_events_may_be_dates():
    start = pd.Timestamp("2020-01-01")

    def dated(table, column):
        return table.assign(**{column: start + pd.to_timedelta(table[column] * 365.25, "D")})

    tables = dated(SUBJECTS, "end").assign(start=start), dated(EVENTS, "t"), dated(VISITS, "t")
    assert likelihood(*tables, origin="start", unit="years") == pytest.approx(
        likelihood(), abs=1e-6
    )


def test_a_gap_between_rows_is_a_stay():
    world = WORLDS["stays"]
    visits, subjects, events = world.tables(25, 0)
    open_stays = events.merge(subjects, on="id").query("resume == end")["id"]
    visits, subjects, events = (t[~t["id"].isin(open_stays)] for t in (visits, subjects, events))
    assert likelihood(
        as_rows(subjects, events), None, visits, world, start="start"
    ) == pytest.approx(likelihood(subjects, events, visits, world, resume="resume"))


def test_follow_up_may_end_with_an_event_that_others_outlive():
    subjects = SUBJECTS.assign(status=SUBJECTS["status"].replace("censored", "flare"))
    last = subjects.query("status == 'flare'")[["id", "end", "status"]].rename(columns={"end": "t"})
    assert likelihood(subjects) == pytest.approx(likelihood(events=pd.concat([EVENTS, last])))


def test_states_may_be_numbers_and_are_named_by_their_hazards():
    codes = {"censored": 0, "flare": 1, "ill": 2, "dead": 3}
    subjects, events = (t.assign(status=t["status"].map(codes)) for t in (SUBJECTS, EVENTS))
    study = pj.Study(VISITS, subjects, events=events, **NAMES | {"censored": 0})
    for after in ("ill", 2):
        hazards = {
            name: pj.Hazard(
                h.formula,
                h.baseline,
                codes[WORLD.status(name)],
                recurrent=h.recurrent,
                clock=h.clock,
                after=h.after and after,
            )
            for name, h in WORLD.hazards().items()
        }
        model = pj.JointModel(study, LINE, hazards)
        assert model.log_likelihood(WORLD.truth).tolist() == pytest.approx(likelihood())
    states = fixed(model, WORLD.truth).predict_state(
        None, subjects[:1][["id", "x"]], landmark=0, times=0
    )
    assert states["state"].tolist() == ["event-free", "ill", "dead"]


def more(time, status, who=DEAD["id"], **columns):
    return pd.concat([EVENTS, pd.DataFrame({"id": [who], "t": time, "status": status, **columns})])


ILL = EVENTS[EVENTS["status"] == "ill"].iloc[0]


@pytest.mark.parametrize(
    ("events", "columns", "message"),
    [
        (more(DEAD["end"] + 1, "flare"), {}, rf"event after 'end' for subjects {DEAD['id']}\."),
        (more(DEAD["end"] / 2, "dead"), {}, rf"goes on after 'dead' for subjects {DEAD['id']}\."),
        (
            more(ILL["t"] + 1e-3, "ill", ILL["id"]),
            {},
            rf"No hazard claims 'ill' in the state 'ill'.* subjects {ILL['id']}\.",
        ),
        (more(0.01, "Flare"), {}, "'Flare', which no cause claims"),
        (more(np.nan, "flare"), {}, "'t' of the events table is missing"),
        (more(0.01, None), {}, "'status' of the events table is missing"),
        (
            more(0.01, "flare", 99),
            {},
            "has events but no row in the subjects table for subjects 99",
        ),
        (pd.concat([EVENTS, EVENTS[:1]]), {}, "the same event twice"),
        (EVENTS.rename(columns={"t": "end"}), {}, "no column 't' in the events table"),
        (EVENTS.astype({"id": str}), {}, "text in the events table"),
        (more(0.02, "flare", a=0.01), {"event_after": "a"}, "interval for a recurrent event"),
        (more(0.02, "flare", a=0.03), {"event_after": "a"}, "'a' of the events table is after"),
        (more(0.02, "flare", r=0.03), {"resume": "r"}, "'r' is missing, though other such"),
        (EVENTS.assign(r=EVENTS["t"] + 5), {"resume": "r"}, "falls in a stay"),
        (
            EVENTS.assign(a=(0 * EVENTS["t"]).where(EVENTS.index == ILL.name)),
            {"event_after": "a"},
            "Give `last_seen=`",
        ),
    ],
)
def test_an_impossible_history_is_refused_with_its_subjects(events, columns, message):
    with pytest.raises(pj.DataError, match=message):
        likelihood(events=events, **columns)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dead_ill": None}, "Follow-up goes on after 'ill'"),
        ({"flare": "x"}, "recurrent=True"),
        ({"dead_ill": pj.Hazard("x", status="dead")}, "must differ in `after=`"),
        ({"dead_ill": pj.Hazard("x", status="dead", after="il")}, "Did you mean 'ill'"),
        ({"dead_ill": pj.Hazard("x", status="dead", after="flare")}, "begins no state"),
        ({"dead": "frailty(flare)"}, "has that term too"),
        ({"dead": "count(flares)"}, "Did you mean 'flare'"),
        ({"visit": pj.Hazard("x", visits="z")}, "Unknown marker 'z'"),
    ],
)
def test_a_graph_that_does_not_fit_is_refused(change, message):
    hazards = {"flare": pj.Hazard("x", recurrent=True), "ill": "x", "dead": "x"}
    hazards |= {"dead_ill": pj.Hazard("x", status="dead", after="ill")} | change
    with pytest.raises(ValueError, match=message):
        study = pj.Study(VISITS, SUBJECTS, events=EVENTS, **NAMES)
        pj.JointModel(study, LINE, {k: h for k, h in hazards.items() if h})


def test_a_prediction_refuses_the_dead_and_reads_a_last_status_as_an_event():
    fit = fixed(WORLD.model(VISITS, SUBJECTS, EVENTS), WORLD.truth)
    new, question = pd.DataFrame({"id": [1], "x": 0, "end": 1.0}), {"landmark": 2, "times": 2}
    with pytest.raises(pj.DataError, match="shows an event by then"):
        fit.predict_state(None, new.assign(status="dead"), **question)
    with pytest.raises(pj.DataError, match="goes on after 'dead'"):
        fit.predict_state(
            None, new, events=pd.DataFrame({"id": [1], "t": 1, "status": "dead"}), **question
        )
    assert fit.predict_state(None, new.assign(status="ill"), **question)["mean"].tolist() == [
        0,
        1,
        0,
    ]


def _flare_rows():
    stop = [100 / 365.25, 1.5, 2.0]
    rows = {"id": 1, "from": [0, *stop[:2]], "end": stop, "status": ["flare", "flare", "censored"]}
    return pd.DataFrame(rows), {"flare": pj.Hazard("1", "constant", recurrent=True)}


@pytest.mark.parametrize("rounding", [0, 1e-15, -1e-15])
def test_an_event_in_the_rows_and_in_the_table_counts_once(rounding):
    rows, hazards = _flare_rows()
    events = pd.DataFrame({"id": 1, "t": rows["end"][:2] * (1 + rounding), "status": "flare"})
    model = pj.JointModel(pj.Study(None, rows, events=events, start="from", **NAMES), {}, hazards)
    assert model.log_likelihood({"flare_log_rate": -1}).iloc[0] == pytest.approx(-2 - 2 / np.e)


@pytest.mark.parametrize("absent", ["status", "end"])
def test_rows_whose_events_cannot_be_read_give_no_prediction(absent):
    rows, hazards = _flare_rows()
    model = pj.JointModel(pj.Study(None, rows, start="from", **NAMES), {}, hazards)
    with pytest.raises(pj.DataError, match=f"no column '{absent}'"):
        fixed(model, {"flare_log_rate": -1}).predict_count(
            None, rows.drop(columns=absent), landmark=2, times=3
        )


def test_a_misspelt_last_seen_is_refused():
    rows = pd.DataFrame({"id": [1], "end": 2.0, "status": "censored", "seen": 1.0, "a": None})
    with pytest.raises(pj.DataError, match="lastseen"):
        pj.Study(None, rows, event_after="a", last_seen="lastseen", **NAMES)
