"""What is assumed after a landmark: covariates' courses, the far future, stays and survivors."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special

import pmjoint as pj

from .histories import NAMES
from .studies import LINE, QUIET, SIMULATED, TRUTH, WEIBULL, by_hand, fixed
from .test_known import PRIOR, U, X, marker_values, means, small_study

ARMS = {"x": [0, 1]}


@pytest.fixture(scope="module")
def stopping():
    """`off` is a visit covariate, which raises the marker by 2 and doubles the hazard."""
    visits = marker_values().assign(off=[0, 1, 0, 0, 0, 1, 0, 0])
    hazards = {"dead": pj.Hazard("off", "constant")}
    model = pj.JointModel(small_study(visits=visits), {"y": "y ~ x + off"}, hazards)
    truth = {"y_coef[Intercept]": 0, "y_coef[x]": -1.5, "y_coef[off]": 2, "y_sigma": 1}
    truth |= {"re_sd[y:Intercept]": 1, "dead_log_rate": np.log(0.1), "dead_coef[off]": np.log(2)}
    return fixed(model, truth)


def test_a_contrast_asks_for_the_course_of_a_covariate_that_changes(stopping):
    for call in (stopping.contrast, stopping.mediation):
        with pytest.raises(pj.SpecificationError, match=r"'off' changes.*'hold'.*'off': table"):
            call(ARMS, times=4)

    def contrast(course):
        table = stopping.contrast(ARMS, times=[3, 4], assume=pj.Assume(courses={"off": course}))
        return means(table, "quantity", "name", "time")

    assert contrast("hold")["marker", "y"].tolist() == pytest.approx([-1.5, -1.5])
    by_arm = contrast(pd.DataFrame({"x": [0, 1, 1], "t": [0, 0, 3], "off": [0, 0, 1]}))
    assert by_arm["marker", "y"].tolist() == pytest.approx([0.5, 0.5])
    assert by_arm["risk", "dead", 4] == pytest.approx(np.exp(-0.4) - np.exp(-0.5))
    by_id = pd.DataFrame({"id": range(4), "t": [1, 2, 3, 9], "off": 1})
    levels = stopping.contrast(
        ARMS, times=4, kind="levels", assume=pj.Assume(courses={"off": by_id})
    )
    assert levels["mean"][0] == pytest.approx(1 - np.exp([-0.7, -0.6, -0.5, -0.4]).mean())
    with pytest.raises(pj.DataError, match="has no rows for 'x' 1"):
        contrast(pd.DataFrame({"x": [0], "t": 0, "off": 0}))
    with pytest.raises(pj.SpecificationError, match="Did you mean 'off'"):
        stopping.contrast(ARMS, times=4, assume=pj.Assume(courses={"Off": "hold"}))


def test_a_course_follows_a_subjects_own_values(stopping):
    visits = pd.DataFrame({"id": 7, "t": [0, 1, 5], "off": [0, 1, 1]})
    question = {"subjects": X[:1].assign(id=7), "landmark": 2, "times": 6, "causes": "dead"}
    assert stopping.predict_risk(visits, **question)["mean"].item() == pytest.approx(
        -np.expm1(-0.8)
    )
    resumes = pj.Assume(courses={"off": pd.DataFrame({"t": [3], "off": [0]})})
    found = stopping.predict_risk(visits, **question, assume=resumes)["mean"].item()
    assert found == pytest.approx(-np.expm1(-0.5))


def numbered_rows(size=150):
    rng, rows = np.random.default_rng(0), []
    for i in range(size):
        edges = np.r_[0, rng.exponential(1 / np.r_[0.3, np.full(40, 1.2)]).cumsum()]
        for number, start in enumerate(edges[edges < 4]):
            stop = min(edges[number + 1], 4)
            rows.append((i, start, stop, "hosp" if stop < 4 else "censored", min(number + 1, 2)))
    return pd.DataFrame(rows, columns=["id", "start", "end", "status", "enum"])


def test_a_covariate_that_numbers_the_events_cannot_be_held_unasked():
    study = pj.Study(None, numbered_rows(), start="start", **NAMES)
    hazards = {"hosp": pj.Hazard("1", "constant", recurrent=True, strata="enum")}
    rates = {"hosp_log_rate[1]": np.log(0.3), "hosp_log_rate[2]": np.log(1.2)}
    fit, new = fixed(pj.JointModel(study, {}, hazards), rates), pd.DataFrame({"id": [1], "enum": 1})
    with pytest.raises(pj.SpecificationError, match=r"'enum' changes with.*count\(hosp\)"):
        fit.predict_count(None, new, landmark=0, times=4)
    # Only the next event matters to a risk, and the number stays until then.
    assert fit.predict_risk(None, new, landmark=0, times=4)["mean"][0] == pytest.approx(
        -np.expm1(-1.2)
    )
    hazards = {"hosp": pj.Hazard("1", "constant", recurrent=True, strata="minimum(count(hosp), 1)")}
    model = pj.JointModel(study, {}, hazards)
    fit = fixed(model, dict(zip(model.parameters, rates.values(), strict=True)))
    first = -np.expm1(-1.2)
    expected = first + 1.2 * (4 - first / 0.3)
    found = fit.predict_count(None, new, landmark=0, times=4)["mean"].item()
    assert found == pytest.approx(expected, rel=1e-3)


def test_with_recurrences_alone_a_risk_is_that_of_a_recurrence():
    study = pj.Study(
        None, numbered_rows(20).assign(x=lambda t: t["id"] % 2), start="start", **NAMES
    )
    hazards = {"hosp": pj.Hazard("x + frailty(hosp)", "constant", recurrent=True)}
    truth = {"hosp_log_rate": -1, "hosp_coef[x]": 0, "re_sd[hosp:frailty]": 1}
    fit = fixed(pj.JointModel(study, {}, hazards), truth)
    none = PRIOR @ np.exp(-2 * np.exp(U - 1))
    risks = means(fit.predict_risk(None, X[:1].assign(id=1), landmark=0, times=2), "cause")
    assert risks[["hosp", "event-free"]].tolist() == pytest.approx([1 - none, none], abs=5e-4)
    levels = means(fit.contrast(ARMS, times=2, kind="levels"), "quantity", "name")
    assert levels["risk", "event-free"].tolist() == pytest.approx([none] * 2, abs=5e-4)
    assert levels["count", "hosp"].tolist() == pytest.approx([2 * np.exp(-0.5)] * 2, rel=1e-3)
    with pytest.raises(pj.SpecificationError, match="no states"):
        fit.predict_state(None, X[:1].assign(id=1), landmark=0, times=2)


@pytest.fixture(scope="module")
def falling():
    hazards = {"dead": pj.Hazard("value(y)", "constant")}
    model = pj.JointModel(small_study(visits=marker_values()), {"y": "y ~ t + x"}, hazards)
    truth = {"y_coef[Intercept]": 0, "y_coef[t]": -0.2, "y_coef[x]": 1, "y_sigma": 1}
    truth |= {"re_sd[y:Intercept]": 1, "dead_log_rate": -2, "dead_coef[value(y)]": 1}
    return fixed(model, truth)


def test_far_past_follow_up_a_call_asks_if_trajectories_go_on(falling):
    patient = None, X[:1].assign(id=1)
    for ask in (
        lambda: falling.contrast(ARMS, times=18.5),
        lambda: falling.population_risk(X, times=[1, 50]),
        lambda: falling.population_marker(X, times=50),
        lambda: falling.predict_risk(*patient, landmark=0, times=50),
        lambda: falling.predict_marker(*patient, times=50),
    ):
        with pytest.raises(pj.SpecificationError, match=r"'continue'.*'hold'"):
            ask()
    until_nine = (1 - np.exp(-1.8)) / 0.2
    for choice, marker, area in [
        ("continue", -10, (1 - np.exp(-10)) / 0.2),
        ("hold", -1.8, until_nine + 41 * np.exp(-1.8)),
    ]:
        table = falling.contrast(
            ARMS, times=50, kind="levels", assume=pj.Assume(trajectories=choice)
        )
        found = means(table[table["setting"] == "0"], "quantity", "name")
        alive = PRIOR * np.exp(-area * np.exp(U - 2))
        assert found["marker", "y"] == pytest.approx(marker)
        assert found["risk", "event-free"] == pytest.approx(alive.sum(), abs=5e-4)
        survivors = marker + np.average(U, weights=alive)
        assert found["marker among survivors", "y"] == pytest.approx(survivors, abs=3e-3)


def test_a_risk_and_its_complement_add_up_at_every_draw(marginal):
    far = pj.Assume(trajectories="continue")
    table = {"subjects": marginal.model.study.subjects[:40], "assume": far, "draws": 100}
    arms = {"drug": ["placebo", "penicillamine"]}
    draws = marginal.contrast(arms, times=[5, 50], kind="levels", return_draws=True, **table)
    for quantity, total in [("risk", [1, 1]), ("rmst", [5, 50])]:
        own = draws[:, (draws["quantity"] == quantity) & (draws["setting"] == "placebo")]
        assert np.allclose(own.groupby("time").sum(), total, rtol=1e-9)


def test_the_mean_among_the_living_keeps_those_who_dropped_out():
    subjects = small_study().subjects.assign(status=["dead", "left"] * 2)
    hazards = dict.fromkeys(["dead", "left"], pj.Hazard("value(y)", "constant"))
    model = pj.JointModel(pj.Study(marker_values(), subjects, **NAMES), {"y": "y ~ x"}, hazards)
    truth = {"y_coef[Intercept]": 0, "y_coef[x]": 1, "y_sigma": 1, "re_sd[y:Intercept]": 1}
    truth |= {"dead_log_rate": -3, "dead_coef[value(y)]": 0.5}
    fit = fixed(model, truth | {"left_log_rate": -2, "left_coef[value(y)]": 1})
    assert "marker among survivors" not in set(fit.contrast(ARMS, times=5)["quantity"])
    table = fit.contrast(ARMS, times=5, kind="levels", assume=pj.Assume(deaths="dead"))
    found = means(table[table["setting"] == "0"], "quantity")
    alive = PRIOR * np.exp(-5 * np.exp(0.5 * U - 3))
    staying = alive * np.exp(-5 * np.exp(U - 2))
    assert found["marker among survivors"] == pytest.approx(np.average(U, weights=alive), abs=2e-3)
    assert found["marker among event-free"] == pytest.approx(
        np.average(U, weights=staying), abs=2e-3
    )


def test_the_restricted_mean_of_a_steep_weibull_is_its_closed_form_at_every_draw():
    rng = np.random.default_rng(0)
    x, w = rng.integers(2, size=400), rng.normal(size=400)
    time = 4.04 * (rng.exponential(size=400) * np.exp(0.4 * x - 0.3 * w)) ** (1 / 6)
    subjects = pd.DataFrame({"id": range(400), "x": x, "w": w, "end": time, "status": "dead"})
    hazards = {"dead": pj.Hazard("x + w", "weibull")}
    fit = pj.JointModel(pj.Study(None, subjects, **NAMES), {}, hazards).fit(**QUIET)
    draws = fit.contrast(ARMS, times=12, return_draws=True)
    found = draws[:, (draws["quantity"] == "rmst") & (draws["name"] == "event-free")][:, 0]
    by_x, by_w, log_rate, shape = fit._draws(2000).T[..., None]
    rmst = [np.exp(-(log_rate + by_x * arm + by_w * w) / shape) for arm in (0, 1)]
    expected = (special.gamma(1 + 1 / shape) * (rmst[1] - rmst[0])).mean(axis=1)
    assert found.to_numpy() == pytest.approx(expected, abs=0.05 * expected.std())


def test_each_further_arm_is_compared_with_the_first():
    study = small_study(arm=["a", "b", "c", "c"])
    model = pj.JointModel(study, {}, {"dead": pj.Hazard("arm", "constant")})
    fit = fixed(model, dict(zip(model.parameters, np.log([2, 3, 0.1]), strict=True)))
    found = means(fit.contrast({"arm": list("abc")}, times=1), "quantity", "name", "setting")
    expected = np.exp(-0.1) - np.exp([-0.2, -0.3])
    assert found["risk", "dead"][["b", "c"]].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("length", [0.01, 0.8])
def test_stays_last_as_long_as_the_studys_do(length):
    events = pd.DataFrame({"id": range(4), "t": 1.0, "status": "flare", "resume": 1 + length})
    study = pj.Study(
        None,
        small_study().subjects.assign(status="censored"),
        events=events,
        resume="resume",
        **NAMES,
    )
    hazards = {"flare": pj.Hazard("1", "constant", recurrent=True)}
    model = pj.JointModel(study, {}, hazards)
    fit = fixed(model, {"flare_log_rate": np.log(2)})

    def expected(time):
        """The nth event needs n exponential waits, and n - 1 stays."""
        n = np.arange(1, 80)
        return special.gammainc(n, 2 * np.maximum(time - (n - 1) * length, 0)).sum()

    # The second subject is a quarter of the way through a stay.
    open_stay = pd.DataFrame({"id": [1], "t": 2 - length / 4, "status": "flare", "resume": np.nan})
    found = fit.predict_count(
        None, pd.DataFrame({"id": [0, 1]}), events=open_stay, landmark=2, times=[3, 5]
    )
    left = 0.75 * length
    wanted = [expected(1), expected(3), expected(1 - left), expected(3 - left)]
    assert found["mean"].tolist() == pytest.approx(wanted, abs=0.005)
    simulated = model.simulate(fit.params, 0, subjects=50).events.query("resume < 9")
    assert (simulated["resume"] - simulated["t"]).to_numpy() == pytest.approx(length)


def test_a_value_far_outside_the_studys_range_is_refused_by_name():
    visits, subjects, *_ = by_hand(100, 0)
    fit = fixed(pj.JointModel(pj.Study(visits, subjects, **SIMULATED), LINE, WEIBULL), TRUTH)
    seen = pd.DataFrame({"id": 1, "t": [0, 3], "y": [1.0, 2.0]})
    subject, question = pd.DataFrame({"id": [1], "x": 0, "w": 0.0}), {"landmark": 2, "times": 4}
    highest = subjects["w"].max() + 2 * np.ptp(subjects["w"])
    fit.predict_risk(seen, subject.assign(w=highest - 0.01), **question)
    fit.predict_risk(seen.assign(y=[1, 900]), subject, **question)  # which is never read
    for ask, name in [
        (lambda **o: fit.predict_risk(seen, subject.assign(w=highest + 0.2), **question, **o), "w"),
        (lambda **o: fit.predict_marker(seen.assign(y=[-40, 2]), subject, times=4, **o), "y"),
        (lambda **o: fit.population_risk(subject.assign(x=9), times=4, **o), "x"),
        (lambda **o: fit.contrast({"x": [0, 9]}, times=4, subjects=subject, **o), "x"),
    ]:
        with pytest.raises(pj.DataError, match=f"'{name}' holds.*outside_range=True"):
            ask()
        assert ask(assume=pj.Assume(outside_range=True))["mean"].notna().all()


def test_an_ordinal_marker_is_predicted_on_the_scale_of_its_scores():
    visits = marker_values().assign(y=[20, 26, 28, 30] * 2)
    markers = {"y": pj.Marker("y ~ x", family="ordinal")}
    model = pj.JointModel(
        small_study(visits=visits), markers, {"dead": pj.Hazard("value(y)", "constant")}
    )
    cutpoints, scores = np.array([-1.0, 0.5, 2.0]), np.array([20, 26, 28, 30])
    values = [0, *cutpoints, 0.5, -2, 1]
    fit = fixed(model, dict(zip(model.parameters, values, strict=True)), draws=2000)
    chances = np.diff(special.expit(np.r_[-np.inf, cutpoints, np.inf] - U[:, None]), axis=1)
    population = fit.population_marker(X[:1], times=1, draws=1)["mean"].item()
    assert population == pytest.approx(PRIOR @ chances @ scores)
    levels = fit.population_marker(X[:1], times=1, levels=True, draws=1).set_index("level")["mean"]
    assert levels[scores].tolist() == pytest.approx(PRIOR @ chances)
    table = fit.contrast(ARMS, times=5, kind="levels").query("quantity == 'marker among survivors'")
    alive = PRIOR * np.exp(-5 * np.exp(0.5 * U - 2))
    assert table["mean"].iloc[0] == pytest.approx(np.average(chances @ scores, weights=alive), 1e-3)

    patient = pd.DataFrame({"id": [9], "t": 0.0, "y": 28}), X[:1].assign(id=9)
    weights = PRIOR * chances[:, 2] / (PRIOR @ chances[:, 2])
    found = fit.predict_marker(*patient, times=1).iloc[0]
    assert found["mean"] == pytest.approx(weights @ chances @ scores, abs=0.05)
    assert found[["new_lower", "new_upper"]].tolist() == [20, 30]
    each = fit.predict_marker(*patient, times=1, levels=True)["mean"]
    assert each.tolist() == pytest.approx(weights @ chances, abs=0.01)
    assert set(fit.fitted(draws=1)["value"]) == set(scores)
    assert fit.plot_prediction(*patient, landmark=0, horizon=3).axes[0].lines[1].get_ydata() == [28]


def test_a_value_at_a_detection_limit_has_its_expected_residual():
    markers = {"y": pj.Marker("y ~ 1", lower_limit=-2)}
    model = pj.JointModel(small_study(visits=marker_values()), markers, {})
    fit = fixed(model, {"y_coef[Intercept]": -1, "y_sigma": 2, "re_sd[y:Intercept]": 1e-6})
    below = [integrate.quad(lambda z, k=k: z**k * np.exp(-(z**2) / 2), -9, -0.5)[0] for k in (1, 0)]
    found = fit.residuals()
    assert found["at_limit"].tolist() == [True] * 2 + [False] * 6
    assert found["residual"][:3].tolist() == pytest.approx([np.divide(*below)] * 2 + [0], abs=1e-5)


@pytest.mark.parametrize(
    ("key", "labels", "message"),
    [
        ("arm", ["low", "Low", "high"], "'Low'"),
        ("arm", ["low", None, "high"], "empty cell in column 'arm'"),
        ("site", ["north", "north.", "south"], "'north.'"),
        ("id", ["a", "A", "b"], "'A'"),
        ("remarks", ["x", "y", "z"], "'remarks', which the subjects do not"),
    ],
)
def test_no_row_of_a_course_is_passed_over_for_a_slip(key, labels, message):
    people = pd.DataFrame({"id": ["a", "b"], "arm": ["low", "high"], "site": ["north", "south"]})
    visits = pd.DataFrame({"id": list("aabb"), "t": [0, 1] * 2, "dose": [0, 1, 1, 2]})
    study = pj.Study(visits, people.assign(end=3, status="dead"), **NAMES)
    model = pj.JointModel(study, {}, {"dead": pj.Hazard("arm + dose", "constant")})
    fit = fixed(model, dict.fromkeys(model.parameters, 0.1))
    course = pd.DataFrame({key: labels, "t": [0, 1, 0], "dose": [0, 2, 1]})
    with pytest.raises(pj.DataError, match=message):
        fit.predict_risk(
            visits, people, landmark=0, times=2, assume=pj.Assume(courses={"dose": course})
        )


def test_a_contrast_takes_one_row_for_each_subject(stopping):
    rows = pd.DataFrame({"id": [1, 1, 2], "off": [0, 1, 0]})
    with pytest.raises(pj.DataError, match=r"one row for each subject.*subjects 1"):
        stopping.contrast(ARMS, times=4, subjects=rows)
    resampled = stopping.contrast(ARMS, times=4, subjects=rows.iloc[[1, 1, 2]], kind="levels")
    assert resampled["mean"][0] == pytest.approx(1 - np.exp([-0.8, -0.8, -0.4]).mean())


WORKED_OUT = {
    "square": lambda v: v["t"] ** 2,
    "by arm": lambda v: np.sqrt(v["t"]) * (v["id"] % 2),
    "by weight": lambda v: v["t"] * np.sin(v["id"]),
    "by dose": lambda v: np.log1p(v["t"]) * (1 + v["id"] % 7),
    "whole years of age": lambda v: np.floor(50 + v["id"] / 3 + v["t"]),
    "late": lambda v: np.maximum(v["t"] - 3, 0),
    "period": lambda v: np.where(v["t"] > 2, "late", "early"),
    "after baseline": lambda v: 1 * (v["t"] > 0),
}
MEASURED = {
    "noisy": lambda v: 0.2 * v["t"] + np.sin(v.index),
    "treated": lambda v: 1 * (v["t"] > v["id"] % 5),
    "on and off": lambda v: np.where(np.sin(v.index) > 0, "on", "off"),
}


@pytest.mark.parametrize("spread", [0, 0.3])
@pytest.mark.parametrize("name", WORKED_OUT | MEASURED)
def test_a_column_that_was_worked_out_from_the_time_is_not_held_unasked(name, spread):
    rng = np.random.default_rng(0)
    visits = pd.DataFrame({"id": np.repeat(range(40), 6), "t": np.tile(np.arange(6.0), 40)})
    visits["t"] += rng.uniform(-spread, spread, 240) * (visits["t"] > 0)
    visits = visits.assign(z=(WORKED_OUT | MEASURED)[name])
    subjects = pd.DataFrame({"id": range(40), "end": 7, "status": "dead"})
    model = pj.JointModel(
        pj.Study(visits, subjects, **NAMES), {}, {"dead": pj.Hazard("z", "constant")}
    )
    fit = fixed(model, dict(zip(model.parameters, [0, -2], strict=True)))
    own, expected = visits[visits["id"] == 1], pytest.approx(-np.expm1(-np.exp(-2)))
    if name in WORKED_OUT:
        with pytest.raises(pj.SpecificationError, match="'z' moves with time"):
            fit.predict_risk(own, landmark=0, times=1)
    else:
        assert fit.predict_risk(own, landmark=0, times=1)["mean"][0] == expected
    if name in ("period", "after baseline"):  # it never changes again, so it can be held
        assert fit.predict_risk(own, landmark=4, times=5)["mean"][0] == expected


def test_a_count_of_events_that_is_noted_at_visits_is_not_held_unasked():
    events = numbered_rows(40).query("status == 'hosp'").rename(columns={"end": "t"})
    visits = pd.DataFrame({"id": np.repeat(range(40), 4), "t": np.tile(np.arange(4.0), 40)})
    visits["so_far"] = [
        len(events[(events["id"] == i) & (events["t"] <= t)]) for i, t in visits.values
    ]
    subjects = pd.DataFrame({"id": range(40), "end": 4, "status": "censored"})
    study = pj.Study(visits, subjects, events=events[["id", "t", "status"]], **NAMES)
    model = pj.JointModel(study, {}, {"hosp": pj.Hazard("so_far", "constant", recurrent=True)})
    fit = fixed(model, dict.fromkeys(model.parameters, 0.1))
    with pytest.raises(pj.SpecificationError, match=r"'so_far' changes with.*count\(hosp\)"):
        fit.predict_count(visits[:1], landmark=0, times=4)


@pytest.mark.parametrize("resume", [5.0, np.nan])
def test_a_stay_that_lasts_until_the_end_of_follow_up_goes_on(resume):
    events = pd.DataFrame({"id": range(4), "t": 1.0, "status": "hosp", "resume": 2.0})
    subjects = pd.DataFrame({"id": range(4), "end": 5.0, "status": "censored"})
    study = pj.Study(None, subjects, events=events, resume="resume", **NAMES)
    model = pj.JointModel(study, {}, {"hosp": pj.Hazard("1", "constant", recurrent=True)})
    admitted = events[:1].assign(t=4.9, resume=resume)
    found = fixed(model, {"hosp_log_rate": 0}).predict_risk(
        None, subjects[:1], events=admitted, landmark=5, times=[5.5, 6.9], causes="hosp"
    )
    assert found["mean"].tolist() == pytest.approx([0, 1 - np.exp(-1)], abs=0.002)
