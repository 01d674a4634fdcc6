"""Strata by several columns or by counts, offsets, and single shared effects."""

import numpy as np
import pandas as pd
import pytest

import pmjoint as pj

from .studies import BILI, PBC, QUIET, SIMULATED

VISITS, SUBJECTS = pj.datasets.pbc()
SUBJECTS = SUBJECTS.assign(dose=1 + SUBJECTS["id"] % 7, event=SUBJECTS["status"] != "alive")
CAPPED = "minimum(count(flare), 2)"


def model(formula="1", subjects=SUBJECTS, markers=None, **options):
    study = pj.Study(VISITS[VISITS["id"].isin(subjects["id"])], subjects, **PBC)
    hazard = pj.Hazard(formula, "constant", ["dead", "transplanted"], **options)
    return pj.JointModel(study, markers or {}, {"d": hazard})


@pytest.fixture(scope="module")
def flares():
    """Return a study whose rate rises with each flare, and its spells."""
    rng, spells = np.random.default_rng(0), []
    for subject in range(150):
        time, count = 0.0, 0
        while time < 5:
            gap = rng.exponential(1 / [0.3, 0.6, 1.2][min(count, 2)])
            spells.append((subject, time + gap, min(gap, 5 - time), min(count, 2), subject % 2))
            time, count = time + gap, count + 1
    spells = pd.DataFrame(spells, columns=["id", "t", "length", "count", "arm"])
    spells["event"] = spells["t"] < 5
    subjects = spells[["id", "arm"]].drop_duplicates().assign(follow_up=5.0, status="censored")
    events = spells.query("event")[["id", "t"]].assign(status="flare")
    return pj.Study(None, subjects, events=events, **SIMULATED), spells


def flare_model(study, **options):
    return pj.JointModel(
        study, {}, {"flare": pj.Hazard("1", "constant", recurrent=True, **options)}
    )


def log_rates(table, by, time):
    totals = table.groupby(by)[["event", time]].sum()
    return np.log(totals["event"] / totals[time])


def test_each_combination_that_occurs_has_its_own_rate():
    subjects = SUBJECTS.query("sex == 'f' or drug == 'placebo'")
    own, expected = model(subjects=subjects, strata=["sex", "drug"]), {}
    for (sex, drug), rate in log_rates(subjects, ["sex", "drug"], "years").items():
        expected[f"d_log_rate[{sex}, {drug}]"] = pytest.approx(rate, abs=0.005)
    assert len(expected) == 3
    assert dict(own.maximize().params) == expected
    with pytest.raises(pj.DataError, match="no stratum 'm, "):
        own.fit(**QUIET).population_risk(SUBJECTS[["sex", "drug"]].drop_duplicates(), times=[1])


@pytest.mark.parametrize(("strata", "by"), [(CAPPED, "count"), (["arm", CAPPED], ["arm", "count"])])
def test_strata_follow_the_count_so_far(flares, strata, by):
    params = flare_model(flares[0], strata=strata).maximize().params
    np.testing.assert_allclose(params, log_rates(flares[1], by, "length"), atol=0.005)
    assert params.index[-1] in ("flare_log_rate[2]", "flare_log_rate[1, 2]")


def test_an_offset_multiplies_the_time_at_risk(flares):
    exposure = SUBJECTS["years"] @ (1e6 * SUBJECTS["dose"])
    expected = np.log(SUBJECTS["event"].sum() / exposure)
    own = model(offset="log(1e6 * dose)")
    assert own.maximize().params["d_log_rate"] == pytest.approx(expected, abs=0.005)
    fit = own.fit(**QUIET)
    assert fit.params["d_log_rate"] == pytest.approx(expected, abs=0.02)
    assert not fit.notes
    risk = fit.population_risk(pd.DataFrame({"dose": [3]}), times=[2])["mean"].iloc[0]
    assert risk == pytest.approx(1 - np.exp(-2 * 3e6 * np.exp(expected)), abs=0.003)

    study, spells = flares
    expected = np.log(spells["event"].sum() / (spells["length"] @ (1 + spells["count"])))
    params = flare_model(study, offset=f"log(1 + {CAPPED})").maximize().params
    assert params["flare_log_rate"] == pytest.approx(expected, abs=0.005)


def test_one_shared_effect_is_all_of_them_with_the_rest_at_zero():
    one, both = (model(x, markers=BILI) for x in ("shared(bili, effect='year')", "shared(bili)"))
    params = dict(one.fit(**QUIET).params)
    expected = one.log_likelihood(params)
    params["d_coef[shared(bili)[year]]"] = params.pop("d_coef[shared(bili, effect='year')]")
    params["d_coef[shared(bili)[Intercept]]"] = 0.0
    np.testing.assert_allclose(both.log_likelihood(params), expected, atol=1e-3)


def test_they_are_saved_and_built(flares, tmp_path):
    own = flare_model(flares[0], strata=["arm", CAPPED], offset="arm / 2")
    fit = own.fit(**QUIET)
    rates = log_rates(flares[1], ["arm", "count"], "length") - np.repeat([0, 0.5], 3)
    np.testing.assert_allclose(fit.params, rates, atol=0.03)
    fit.save(tmp_path / "fit.nc")
    loaded = pj.load(tmp_path / "fit.nc").model
    assert loaded.hazards == own.hazards
    pd.testing.assert_series_equal(
        loaded.log_likelihood(fit.params), own.log_likelihood(fit.params)
    )
    assert "flare_log_rate" in own.build().named_vars


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda s: flare_model(s, strata="count(flare)"), r"Cap.*minimum\(count\(flare\), 2\)"),
        (lambda s: flare_model(s, strata="minimum(count(flare), 40)").fit(), "no events in strat"),
        (lambda s: flare_model(s, strata="minimum(count(flair), 2)"), "Did you mean 'flare'"),
        (lambda s: model(strata=["sex", "sex"]), "different ones"),
        (lambda s: model("age + offset(log(dose))"), r"offset='log\(days\)'"),
        (lambda s: model(offset="sex"), "one number"),
        (lambda s: model(offset="log(years)"), "is the outcome"),
        (lambda s: model("shared(bili, effect='yaer')", markers=BILI), "Did you mean 'year'"),
        (lambda s: model("shared(bili, effect=year)", markers=BILI), "in quotes"),
    ],
)
def test_a_slip_gets_a_message(flares, make, message):
    with pytest.raises(pj.SpecificationError, match=message):
        make(flares[0])


def test_a_column_may_be_called_a_count():
    subjects = SUBJECTS.rename(columns={"sex": "cell count(high)"})
    assert len(model(subjects=subjects, strata="cell count(high)").parameters) == 2


def test_simulated_gaps_follow_the_stratum_of_the_count(flares):
    own = flare_model(flares[0], strata=CAPPED, clock="gap")
    truth = dict(zip(own.parameters, np.log([0.3, 0.6, 1.2]), strict=True))
    study = own.simulate(truth, subjects=3000, random_seed=0)
    events = study.events.sort_values(["id", "t"])
    ends = pd.concat([events.assign(event=True), study.subjects[["id"]].assign(t=5.0, event=False)])
    by_subject = ends.sort_values(["id", "t"], ignore_index=True).groupby("id")
    spells = by_subject.obj.assign(
        count=by_subject.cumcount().clip(upper=2),
        length=by_subject.obj["t"] - by_subject["t"].shift(fill_value=0),
    )
    np.testing.assert_allclose(log_rates(spells, "count", "length"), [*truth.values()], atol=0.08)
