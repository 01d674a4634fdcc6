"""What a study prints, and a study of markers alone."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pmjoint as pj

from .studies import BILI, PBC, QUIET

NAMES = {"id": "id", "time": "t", "follow_up": "stop", "status": "status", "censored": "none"}
ROWS = pd.DataFrame(
    [
        (1, 0, 1, "flare"),
        (1, 1, 2, "flare"),
        (1, 2, 3, "dead"),
        (2, 0, 1, "none"),
        (2, 1, 2, "flare"),
        (2, 2, 4, "none"),
        (3, 0, 5, "flare"),
    ],
    columns=["id", "start", "stop", "status"],
)
LAST = ROWS.drop_duplicates("id", keep="last").drop(columns="start")
EVENTS = ROWS.query("status != 'none'").rename(columns={"stop": "t"})[["id", "t", "status"]]


@pytest.mark.parametrize(
    "tables",
    [
        {"subjects": ROWS, "start": "start"},
        {"subjects": ROWS, "start": "start", "events": EVENTS},
        {"subjects": LAST, "events": EVENTS},
        {"subjects": LAST, "events": EVENTS.query("t < 3")},
    ],
    ids=["rows", "rows and events", "every event listed", "earlier events listed"],
)
def test_a_study_prints_each_event_once_however_it_was_written(tables):
    assert repr(pj.Study(None, **tables, **NAMES)) == (
        "Study of 3 subjects and 0 visits, with 5 events ('flare': 4, 'dead': 1) and 1 censored"
    )


def test_events_up_to_entry_are_counted_apart():
    study = pj.Study(None, LAST.assign(entry=1), events=EVENTS, entry="entry", **NAMES)
    assert "('flare': 3, 'dead': 1) and 1 censored, besides 1 event up to entry" in repr(study)


VISITS, SUBJECTS = (table[table["id"] <= 60] for table in pj.datasets.pbc())
COVARIATES = SUBJECTS[["id", "age"]]
MARKERS = {"bili": pj.Marker("log(bili) ~ year + age", "year")}


@pytest.fixture(scope="module", params=["two tables", "one table"])
def markers_only(request):
    tables = (VISITS, COVARIATES) if request.param == "two tables" else (VISITS.merge(COVARIATES),)
    return pj.JointModel(pj.Study(*tables, id="id", time="year"), MARKERS, {})


def test_a_study_without_outcomes_has_the_mixed_models_likelihood(markers_only):
    best, expected = markers_only.maximize(), 0
    *coef, sigma, first, slope, correlation = best.params
    covariance = np.outer([first, slope], [first, slope]) * [[1, correlation], [correlation, 1]]
    for _, rows in VISITS.merge(COVARIATES).groupby("id"):
        x = np.c_[np.ones(len(rows)), rows["year"], rows["age"]]
        total = x[:, :2] @ covariance @ x[:, :2].T + sigma**2 * np.eye(len(rows))
        expected += stats.multivariate_normal(x @ coef, total).logpdf(np.log(rows["bili"]))
    assert best.log_likelihood == pytest.approx(expected, abs=1e-4)


def test_a_study_without_outcomes_serves_every_call_about_markers(markers_only, tmp_path):
    study, fit = markers_only.study, markers_only.fit(**QUIET)
    assert repr(study) == f"Study of 60 subjects and {len(VISITS)} visits"
    assert len(study.select([1, 2])) == 2 and study.events.empty
    assert len(study.plot("log(bili)").axes) == 1
    assert "All checks passed" in repr(fit) and "Hazards\n  none" in repr(markers_only)
    assert len(fit.posterior_predictive(20).summary) == 3

    # Simulated subjects keep their visits, and gain no made-up outcome.
    made = markers_only.simulate(fit.params, 0)
    assert made.visits[["id", "year"]].equals(study.visits[["id", "year"]])
    assert "(no" not in str([*made.subjects, *made.visits]) and repr(made) == repr(study)
    assert len(markers_only.simulate(fit.params, 0, visits=range(4), censoring=3).visits) == 240

    question = {"visits": VISITS[VISITS["id"] == 2], "subjects": COVARIATES[1:2], "times": 10}
    for subjects in (True, False):
        fit.thin(50).save(tmp_path / "fit.nc", subjects=subjects)
        again = pj.load(tmp_path / "fit.nc")
        assert again.predict_marker(**question).equals(fit.thin(50).predict_marker(**question))


def test_a_study_without_outcomes_builds_in_pymc():
    model = pj.JointModel(pj.Study(VISITS, id="id", time="year"), BILI, {})
    for formulation in ("marginal", "sampled"):
        assert "bili_coef" in model.build(formulation).named_vars


def test_hazards_need_outcomes():
    study = pj.Study(VISITS, SUBJECTS, id="id", time="year")
    for hazard in ("value(bili)", pj.Hazard("1", visits="bili")):
        with pytest.raises(pj.SpecificationError, match="Give Study `follow_up=`, `status=` and"):
            pj.JointModel(study, BILI, {"dead": hazard})


@pytest.mark.parametrize(
    ("left_out", "message"),
    [
        (["status"], "with `follow_up=`, `censored=` needs `status=` too"),
        (["follow_up", "status"], "with `censored=` needs `follow_up=` and `status=` too"),
        (["censored"], "'alive', which no cause claims.*`censored=`"),
    ],
)
def test_part_of_an_outcome_is_refused(left_out, message):
    names = {key: name for key, name in PBC.items() if key not in left_out}
    with pytest.raises(ValueError, match=message):
        pj.JointModel(pj.Study(VISITS, SUBJECTS, **names), {}, {"dead": "1", "transplanted": "1"})
