"""Two spellings of one level are refused, and two levels that look alike are not."""

import numpy as np
import pandas as pd
import pytest

import pmjoint as pj
from pmjoint._data import columns
from pmjoint._data.spelling import find_misspelling

from .files import savable
from .studies import SIMULATED

ONE_LABEL = [
    ["Treated", "treated", "Treated.", "Treated,", "Treated;", ".Treated", "Treated*", "Treated?"],
    ["Treated", '"Treated"', "'Treated", "Treated'", "\u201cTreated\u201d", "(Treated)"],
    ["Treated", "Treated\u200b", "\ufeffTreated", "Trea\u00adted", "Treated\x00", "Treated\u00a0"],
    ["non-smoker", "non smoker", "nonsmoker", "Non_Smoker", "non\u2011smoker", "non - smoker"],
    ["Treated", "*Treated", "**Treated**", "Treated??", "Treated...", "Treated/"],
    ["Crohn's", "Crohns", "Crohn\u2019s"],
    ["arm 1", "Arm1", "arm_1", "Arm-1", "arm 1.", "arm #1"],
    ["5 mg", "5mg", "5 mg."],
    ["18-25", "18 - 25", "18\u201325", "'18-25'"],
    ["A+", "a +", "A+.", '"A+"'],
    ["A-", "A\u2212", "A -"],
    ["<5", "< 5"],
    ["U.S.", "US", "U.S"],
    ["x-ray", "xray"],
    ["A", "A.", "'A'", "A\u200e"],
    ["+", "+ ", "+\u200b"],
    ["Z\u00fcrich", "Zu\u0308rich"],
]
DIFFERENT_LABELS = [
    ["A", "A+", "A-", "A*", "A'", "AB", "A/B", "A+B", "B-A", "C", "C#", "C++"],
    ["5", "<5", ">5", "<=5", "\u22655", "5+", "-5", ".5", "5%", "5'", "(5)"],
    ["1.5", "15", "1-5", "1/5", "1:5", "1 5", "1,5", "1_5", "015"],
    ["+", "++", "+++", "-", "--", "+/-", "-/+", "?", "."],
    ["I21.4", "I2.14", "I21", "I21.40", "250.1", "25.01", "2501"],
    ["01-012", "010-12", "S1-11", "S11-1", "A-1", "A1", "AB-CDE", "ABC-DE"],
    ["stage I-II", "stage III", "phase I/IIa", "phase IIIa"],
    ["ER+/PR-", "ER-/PR+", "ER-/PR-", "ER+/PR+", "ER-", "ER", "HER2+", "HER2-", "HER2"],
    ["day 1", "day -1", "week-2", "week 2", "D-1", "D1", "score -1", "score 1"],
    ["*", "**", "*1/*1", "*1/*17", "*11/*7", "A*02:01", "A*", "A**"],
    ["(0, 5]", "[0, 5)", "(5, 10]"],
    ["Ann Aberg", "Anna Berg", "\u00c5re", "Are", "\u0915\u093f", "\u0915\u093e"],
]


@pytest.mark.parametrize("spellings", ONE_LABEL, ids=lambda each: ascii(each[0]))
def test_each_spelling_of_a_label_is_recognised(spellings):
    usual, *others = spellings
    assert [other for other in others if not find_misspelling([usual, other])] == []


@pytest.mark.parametrize("labels", DIFFERENT_LABELS, ids=lambda each: ascii(each[0]))
def test_real_distinctions_are_kept(labels):
    assert find_misspelling(labels) == []


def subjects(last):
    arm = ["Treated", "Control"] * 10 + [last]
    return pd.DataFrame({"id": range(21), "follow_up": 1.0, "status": "dead", "arm": arm})


def model(table, formula, **options):
    study = pj.Study(None, table, **SIMULATED)
    return pj.JointModel(study, {}, {"dead": pj.Hazard(formula, "constant", **options)})


@pytest.mark.parametrize(
    ("formula", "options"),
    [("arm", {}), ("C(arm)", {}), ("(1 | arm)", {}), ("1", {"strata": "arm"})],
)
@pytest.mark.parametrize("dtype", ["str", "category"])
def test_a_stray_full_stop_makes_no_level(formula, options, dtype):
    with pytest.raises(pj.DataError, match=r"'arm' holds both 'Treated' and 'Treated\.'"):
        model(subjects("Treated.").astype({"arm": dtype}), formula, **options)


def test_a_cell_with_only_an_invisible_character_is_no_level():
    with pytest.raises(pj.DataError, match=r"'\\u200b', which looks like a missing value"):
        model(subjects("\u200b"), "arm")


def test_ids_may_differ_in_punctuation():
    ids = ["ward-a", "warda", "ward a."]
    assert len(pj.Study(None, subjects("Treated")[:3].assign(id=ids), **SIMULATED)) == 3


@pytest.mark.parametrize(
    ("formula", "row"), [("arm", "dead_coef[arm[T.Treated.]]"), ("(1 | arm)", "dead_arm[Treated.]")]
)
def test_a_fit_that_was_saved_with_both_spellings_still_predicts(
    formula, row, tmp_path, monkeypatch
):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(columns, "refuse_misspellings", lambda *_: None)
        old = model(subjects("Treated."), formula)
        params = dict.fromkeys(old.parameters, 0.5) | {"dead_log_rate": -2, row: 1}
        savable(old, params).save(tmp_path / "fit.nc")
    fit, new = pj.load(tmp_path / "fit.nc"), subjects("Treated.")[-1:][["id", "arm"]]
    risks = fit.predict_risk(None, new, landmark=0, times=1).set_index("cause")["mean"]
    assert risks["dead"] == pytest.approx(1 - np.exp(-np.exp(-1)), abs=1e-4)
    # A misspelt group must not pass for a new one.
    with pytest.raises(pj.DataError, match="'Control;'"):
        fit.predict_risk(None, new.assign(arm="Control;"), landmark=0, times=1)
