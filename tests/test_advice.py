"""Ordinary requests that are refused come with code that works."""

import re
from itertools import groupby
from textwrap import dedent

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pmjoint as pj

from .studies import PBC

VISITS, SUBJECTS = (table[table["id"] <= 30] for table in pj.datasets.pbc())
ENDS = ["dead", "transplanted"]
ROWS = {"id": "id", "time": "t", "follow_up": "Tstop", "status": "status", "censored": 0}


def refusal(call, *arguments, **options):
    with pytest.raises((pj.DataError, pj.SpecificationError)) as caught:
        call(*arguments, **options)
    return str(caught.value)


def code_in(message):
    """Return each run of indented lines."""
    runs = groupby(message.splitlines(), key=lambda line: line.startswith("    "))
    return [dedent("\n".join(lines)) for is_code, lines in runs if is_code]


def run(code, subjects):
    names = vars(pj) | {"visits": None, "subjects": subjects.copy()}
    exec(code, names)
    return names


@pytest.mark.parametrize("value", ["", "  ", "~", None, 0])
def test_blank_random_effects_are_refused(value):
    assert "Write random='0' for no random effects" in refusal(pj.Marker, "y ~ t", random=value)


@pytest.mark.parametrize("option", ["scale", "scale_random", "zero", "zero_random"])
def test_other_blank_formulas_are_refused(option):
    family = "hurdle_gamma" if "zero" in option else "normal"
    assert f"{option}='1'" in refusal(pj.Marker, "y ~ t", family=family, **{option: " "})


@pytest.mark.parametrize(
    ("options", "scale"),
    [
        ({"family": "gamma"}, np.log),
        ({"family": "hurdle_lognormal"}, np.log),
        ({"family": "student_t"}, np.asarray),
        ({"scale": "year"}, np.asarray),
        ({"scale_random": "1"}, np.asarray),
    ],
    ids=str,
)
def test_detection_limits_come_with_a_marker_that_takes_them(options, scale):
    message = refusal(pj.Marker, "bili ~ 1", lower_limit=np.float32(0.7), **options)
    (code,) = code_in(message)
    model = pj.JointModel(pj.Study(VISITS, SUBJECTS, **PBC), {"y": eval(code, vars(pj))}, {})
    params = {"y_coef[Intercept]": 1, "y_sigma": 2, "re_sd[y:Intercept]": 1e-6}
    law, y = stats.norm(1, 2), VISITS["bili"]
    expected = np.where(y <= 0.7, law.logcdf(scale(0.7)), law.logpdf(scale(y))).sum()
    assert model.log_likelihood(params).sum() == pytest.approx(expected)


GAPS = pd.DataFrame(
    [(1, 3, 5, 1), (1, 0, 2, 0), (2, 0, 1, 0), (2, 1, 4, 1), (3, 0, 1, 0), (3, 2, 3, 0)],
    columns=["id", "Tstart", "Tstop", "status"],
)


@pytest.mark.parametrize("has_states", [False, True])
def test_gaps_come_with_code_to_close_them_or_stop_at_them(has_states):
    table, hazards = GAPS, {"dead": pj.Hazard("1", "constant", 1)}
    if has_states:
        table = GAPS.assign(status=[1, 0, 2, 1, 0, 0])
        hazards = {
            "dead": pj.Hazard("1", "constant", 1, after=[None, 2]),
            "ill": pj.Hazard("1", "constant", 2),
        }

    def model(rows):
        return pj.JointModel(pj.Study(None, rows, start="Tstart", **ROWS), {}, hazards)

    message = refusal(model, table)
    assert "gap for subjects 1, 3." in message
    for code, deaths, years in zip(code_in(message), (2, 1), (12, 7), strict=True):
        params = model(run(code, subjects=table)["rows"]).maximize().params
        assert params["dead_log_rate"] == pytest.approx(np.log(deaths / years), abs=1e-3)


def mstate_table(moves, first_states, names):
    """Simulate the table of mstate's msprep: a row for each transition at risk in each stay."""
    rng, rows = np.random.default_rng(0), []
    for subject in range(40):
        state, start = first_states[subject % len(first_states)], 0.0
        while start < 4 and (targets := [b for a, b in moves if a == state]):
            stop, target = min(start + rng.exponential(), 4.0), rng.choice(targets)
            for each in targets:
                trans, status = moves.index((state, each)) + 1, int(each == target and stop < 4)
                rows.append((subject, names[state], names[each], trans, start, stop, status))
            state, start = target, stop
    return pd.DataFrame(rows, columns=["id", "from", "to", "trans", "Tstart", "Tstop", "status"])


ILLNESS, NUMBERS = [(1, 2), (1, 3), (2, 3)], range(4)


@pytest.mark.parametrize(
    ("moves", "first_states", "names", "options"),
    [
        (ILLNESS, [1], NUMBERS, {}),
        (ILLNESS, [1], NUMBERS, {"start": "Tstart"}),
        (ILLNESS, [1], NUMBERS, {"start": "Tstart", "status": "to"}),
        (ILLNESS, [2, 2, 1], ["", "well", "ill", "dead"], {}),
        ([*ILLNESS, (2, 1)], [1, 1, 2], NUMBERS, {}),
    ],
    ids=["plain", "start", "status is to", "named, and entering ill", "recovery"],
)
def test_mstates_long_table_comes_with_its_study_and_hazards(moves, first_states, names, options):
    table = mstate_table(moves, first_states, names).sample(frac=1, random_state=0)
    (code,) = code_in(refusal(pj.Study, None, table, **ROWS | options))
    made = run(code.replace("Hazard('1'", "Hazard('1', 'constant'"), subjects=table)
    params = pj.JointModel(made["study"], {}, made["hazards"]).maximize().params
    assert len(params) == len(moves)
    for (a, b), rows in table.groupby(["from", "to"]):
        rate = rows["status"].sum() / (rows["Tstop"] - rows["Tstart"]).sum()
        assert params[f"{a} to {b}_log_rate"] == pytest.approx(np.log(rate), abs=1e-3)


@pytest.mark.parametrize("rows", [GAPS, GAPS.drop_duplicates("id")], ids=["several", "one each"])
def test_a_start_that_names_no_column_is_corrected(rows):
    message = refusal(pj.Study, None, rows, start="tstart", **ROWS)
    assert "no column 'tstart' in the subjects table. Did you mean 'Tstart'?" in message


# Wards are numbered within their centres, so (1, 11) and (11, 1) must stay apart.
SITES = SUBJECTS.assign(
    **{"centre": [1, 11] * 15, "ward": [1, 11, 2] * 10, "the wing": ["e"] * 15 + ["w"] * 15}
)


@pytest.mark.parametrize(
    ("term", "sizes"),
    [
        ("(1 | centre/ward)", [2, 6]),
        ("(1|centre:ward)", [6]),
        ("(1 | centre / `the wing` / ward)", [2, 4, 12]),
        ("(1 | centre/ward) + (1 | sex)", [2, 6, 2]),
        ("(year | centre/ward)", [2, 6]),
    ],
)
@pytest.mark.parametrize("in_hazard", [False, True])
def test_nested_groups_come_with_their_columns_and_formula(term, sizes, in_hazard):
    def model(subjects, formula):
        study = pj.Study(VISITS, subjects, **PBC)
        if in_hazard:
            return pj.JointModel(study, {}, {"y": pj.Hazard(formula, "constant", ENDS)})
        return pj.JointModel(study, {"y": formula}, {})

    message = refusal(model, SITES, f"age + {term}" if in_hazard else f"bili ~ age + {term}")
    (code,), (formula,) = code_in(message), re.findall(r"Then write '(.*?)'\.", message)
    rows = model(run(code, subjects=SITES)["subjects"], formula).parameters
    assert "y_coef[age]" in rows
    groups = [row.partition("[")[0] for row in rows if re.match(r"y_(centre|sex).*\[", row)]
    assert sorted(pd.Series(groups).value_counts()) == sorted(sizes)


def test_a_columns_name_is_not_taken_for_nested_groups():
    study = pj.Study(VISITS, SUBJECTS.rename(columns={"age": "age (y | m/d)"}), **PBC)
    assert pj.JointModel(study, {"y": "bili ~ `age (y | m/d)` + (1 | sex)"}, {}).parameters


def test_nested_groups_in_random_are_sent_to_the_formula():
    study, marker = pj.Study(VISITS, SITES, **PBC), pj.Marker("bili ~ year", "~ 1 | centre/id")
    message = refusal(pj.JointModel, study, {"y": marker}, {})
    assert "to the marker's formula, and not to `random=`" in message
    assert "if 'id' is the subject's id, write (1 | centre) in place" in message
