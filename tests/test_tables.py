"""Tables as people have them give the clean result, or an error that names the cause."""

import io

import numpy as np
import pandas as pd
import pytest

import pmjoint as pj

from .studies import PBC

VISITS, SUBJECTS = pj.datasets.pbc()
PARAMS = {
    "m_coef[Intercept]": 0.5,
    "m_coef[year]": 0.2,
    "m_sigma": 0.35,
    "e_coef[age]": 0.04,
    "e_coef[drug[T.placebo]]": 0.1,
    "e_coef[value(m)]": 1.3,
    "e_log_rate": -6.5,
    "re_sd[m:Intercept]": 1.0,
    "re_sd[m:year]": 0.2,
    "re_corr[m:Intercept, m:year]": 0.4,
}


def model(
    visits=VISITS,
    subjects=SUBJECTS,
    events=("dead", "transplanted"),
    marker="log(bili) ~ year",
    hazard="age + drug + value(m)",
    **names,
):
    study = pj.Study(visits, subjects, **PBC | names)
    return pj.JointModel(
        study, {"m": pj.Marker(marker, "year")}, {"e": pj.Hazard(hazard, "constant", events)}
    )


def result(*tables, **options):
    built = model(*tables, **options)
    return built.log_likelihood(dict(zip(built.parameters, PARAMS.values(), strict=True)))


CLEAN = result()
LONG = VISITS.merge(SUBJECTS)


def assert_clean(values):
    assert values.to_numpy() == pytest.approx(CLEAN.to_numpy(), abs=1e-8)


def edit(table, column, row, value):
    changed = table.astype({column: object})
    changed.loc[row, column] = value
    return changed.infer_objects()


@pytest.mark.parametrize("seed", range(6))
def test_row_order_ids_and_index_change_nothing(seed):
    rng = np.random.default_rng(seed)
    labels = rng.choice(10**6, 312, replace=False)
    labels = pd.Series([f"p {v}" for v in labels] if seed % 2 else labels, SUBJECTS["id"])
    tables = [
        t.assign(id=t["id"].map(labels)).sample(frac=1, random_state=rng)
        for t in (VISITS, SUBJECTS)
    ]
    tables = [t.set_axis(rng.integers(9, size=len(t))) for t in tables]
    if seed > 3:
        tables[0] = tables[0].astype({"id": "category"})
    assert_clean(result(*tables).loc[labels])


def with_empty_rows(table):
    return table.reindex([0, -1, *range(1, len(table)), -2])


def with_unused_level(table):
    levels = ["other", "penicillamine", "placebo"]
    return table.astype({"drug": pd.CategoricalDtype(levels)}) if "drug" in table else table


@pytest.mark.parametrize(
    "change",
    [
        with_empty_rows,
        with_unused_level,
        lambda t: with_empty_rows(t).astype(object).fillna(" "),
        lambda t: t.convert_dtypes(),
        lambda t: t.convert_dtypes(dtype_backend="pyarrow"),
        lambda t: t.astype(object),
        lambda t: t.astype({"id": float}),
        lambda t: t.assign(notes=["n/a"] * len(t), **{"Unnamed: 9": np.nan}),
    ],
)
def test_dtypes_and_empty_cells_change_nothing(change):
    assert_clean(result(change(VISITS), change(SUBJECTS)))
    assert_clean(result(change(LONG), None))


def test_the_users_tables_are_neither_changed_nor_shared():
    visits, subjects = VISITS.copy(), SUBJECTS.copy()
    built = model(visits, subjects)
    assert visits.equals(VISITS)
    visits.loc[:, "bili"] = 1.0
    held = built.study.subjects
    held.loc[:, "age"] = 0.0
    assert_clean(built.log_likelihood(PARAMS))


def test_spaces_and_accents_in_names():
    visits = VISITS.rename(columns={"bili": "bili (µg/dl)"})
    subjects = SUBJECTS.rename(columns={"age": "âge", "drug": "trial arm"})
    assert_clean(
        result(
            visits,
            subjects,
            marker="log(`bili (µg/dl)`) ~ year",
            hazard="âge + `trial arm` + value(m)",
        )
    )
    assert_clean(result(VISITS.rename(columns={"bili": "µg"}), marker="log(µg) ~ year"))
    assert_clean(
        result(VISITS.rename(columns={"bili": "bili.total"}), marker="log(bili.total) ~ year")
    )
    assert_clean(result(VISITS.rename(columns={"bili": "value"}), marker="log(value) ~ year"))


@pytest.mark.parametrize(
    ("codes", "censored", "events"),
    [
        ([0, 1, 1], 0, 1),
        ([0, 1, 2], 0, [1, 2]),
        ([False, True, True], False, True),
        ([0.0, 1.0, 1.0], False, True),
    ],
)
def test_status_as_numbers_or_booleans(codes, censored, events):
    status = SUBJECTS["status"].map(
        dict(zip(["alive", "dead", "transplanted"], codes, strict=True))
    )
    assert_clean(result(VISITS, SUBJECTS.assign(status=status), events=events, censored=censored))


def test_a_covariate_may_be_in_both_tables_if_they_agree():
    assert_clean(result(LONG, SUBJECTS))


@pytest.mark.parametrize("as_text", [False, True])
def test_dates_are_converted(as_text):
    start = pd.Timestamp("1980-01-01") + pd.to_timedelta(LONG["id"], "D")
    dated = LONG.assign(
        start=start,
        **{c: start + pd.to_timedelta(LONG[c] * 365.25, "D") for c in ("year", "years")},
    )
    dated = dated.astype(dict.fromkeys(["start", "year", "years"], str)) if as_text else dated
    assert_clean(result(dated, None, origin="start", unit="years"))
    subjects = dated.drop_duplicates("id")[[*SUBJECTS, "start"]]
    assert_clean(result(dated[list(VISITS)], subjects, origin="start", unit="years"))
    with pytest.raises(pj.DataError, match="year"):
        model(dated, None)


def test_a_visit_at_the_end_of_follow_up_is_used():
    extra = pd.concat(
        [VISITS, pd.DataFrame({"id": [1], "year": [SUBJECTS["years"][0]], "bili": [1.0]})]
    )
    changed = result(extra) - CLEAN
    assert changed[1] < -5
    assert changed.drop(1).abs().max() < 1e-10


def test_a_merge_may_leave_a_subject_without_visits():
    visits = VISITS[VISITS["id"] != 7]
    assert result(SUBJECTS.merge(visits, how="left"), None).equals(result(visits))


BAD = {
    "text ids in one table": (
        VISITS.astype({"id": str}),
        SUBJECTS,
        "'id' holds text in the visits",
    ),
    "visit without subject": (edit(VISITS, "id", 0, 999), SUBJECTS, "no row in the subjects.*999"),
    "subject twice": (VISITS, pd.concat([SUBJECTS, SUBJECTS[4:5]]), "twice.*subjects 5"),
    "missing id": (edit(VISITS, "id", 3, np.nan), SUBJECTS, "'id' of the visits table is empty"),
    "padded id": (edit(LONG.astype({"id": str}), "id", 3, "2 "), None, "'2' and '2 '"),
    "late visit": (edit(VISITS, "year", 1, 9.0), SUBJECTS, r"after 'years' for subjects 1\. C"),
    "days and years": (VISITS.assign(year=VISITS["year"] * 365), SUBJECTS, "same units"),
    "negative time": (edit(VISITS, "year", 2, -0.1), SUBJECTS, "'year' is negative for subjects 2"),
    "no follow-up": (VISITS, edit(SUBJECTS, "years", 9, 0.0), "'years' is 0 for subjects 10"),
    "capital label": (VISITS, edit(SUBJECTS, "status", 0, "Dead"), "'Dead', which no cause claims"),
    "padded label": (
        VISITS,
        edit(SUBJECTS, "status", 0, "dead "),
        "'dead ', which no cause claims",
    ),
    "missing status": (
        VISITS,
        edit(SUBJECTS, "status", 2, None),
        "'status' is missing for subjects 3",
    ),
    "decimal comma": (edit(VISITS, "bili", 0, "1,5"), SUBJECTS, "'bili'.*'1,5'"),
    "below a limit": (edit(VISITS, "bili", 0, "<0.1"), SUBJECTS, "'bili'.*'<0.1'"),
    "n/a in a covariate": (VISITS, edit(SUBJECTS, "age", 0, "n/a"), "'age'.*'n/a'"),
    "units in a covariate": (
        VISITS,
        SUBJECTS.assign(age=SUBJECTS["age"].astype(str) + " y"),
        "'age' looks like numbers",
    ),
    "numbers as a category": (
        VISITS,
        SUBJECTS.astype({"age": "category"}),
        "'age' looks like numbers",
    ),
    "n/a in a factor": (VISITS, edit(SUBJECTS, "drug", 0, "?"), r"'drug' holds '\?'"),
    "level in capitals": (VISITS, edit(SUBJECTS, "drug", 0, "Placebo"), "'Placebo' and 'placebo'"),
    "padded level": (VISITS, edit(SUBJECTS, "drug", 0, "placebo "), "'placebo ' and 'placebo'"),
    "missing covariate": (
        VISITS,
        edit(SUBJECTS, "age", 5, np.nan),
        "'age' is missing for subjects 6",
    ),
    "blank level": (VISITS, edit(SUBJECTS, "drug", 5, ""), "'drug' is missing for subjects 6"),
    "covariate on first rows only": (
        edit(LONG, "age", 1, np.nan),
        None,
        "'age' is missing for subjects 1",
    ),
    "missing time": (edit(VISITS, "year", 2, np.nan), SUBJECTS, "'year' is missing for subjects 2"),
    "only time missing": (
        edit(LONG, "year", LONG["id"] == 10, np.nan),
        None,
        "'year' is missing for subjects 10",
    ),
    "infinite value": (edit(VISITS, "bili", 2, np.inf), SUBJECTS, "'bili' is infinite"),
    "log of 0": (edit(VISITS, "bili", 2, 0.0), SUBJECTS, r"log\(bili\).*subjects 2"),
    "follow-up changes": (edit(LONG, "years", 3, 15.0), None, "'years'.*changes for subjects 2"),
    "status changes": (edit(LONG, "status", 3, "dead"), None, "subjects 2.*has 'alive', 'dead'"),
    "tables disagree": (VISITS.assign(age=50.0), SUBJECTS, "'age' is in both tables"),
    "column twice": (
        pd.concat([VISITS, VISITS["bili"]], axis=1),
        SUBJECTS,
        "more than one column named 'bili'",
    ),
    "padded header": (VISITS.rename(columns={"bili": "bili "}), SUBJECTS, "Did you mean 'bili '"),
    "no subjects": (VISITS[:0], SUBJECTS[:0], "no subjects"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_table_is_refused_by_name(name):
    visits, subjects, message = BAD[name]
    with pytest.raises(pj.DataError, match=message):
        model(visits, subjects)


def test_follow_up_must_come_after_entry():
    with pytest.raises(pj.DataError, match="not after 'entry' for subjects 10"):
        model(VISITS, SUBJECTS.assign(entry=np.where(SUBJECTS["id"] == 10, 0.2, 0)), entry="entry")


def test_start_and_stop_rows_must_join_up():
    rows = pd.concat(
        [SUBJECTS.assign(start=0.0, years=0.05, status="alive"), SUBJECTS.assign(start=0.05)]
    )
    assert result(VISITS, rows, start="start").to_numpy() == pytest.approx(
        CLEAN.to_numpy(), abs=1e-8
    )
    with pytest.raises(pj.DataError, match="leave a gap"):
        model(VISITS, rows.replace({"start": {0.05: 0.06}}), start="start")
    with pytest.raises(pj.DataError, match="Follow-up goes on after 'dead'"):
        model(VISITS, rows.assign(status="dead"), start="start")


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda t: t.to_csv(index=False, lineterminator="\r\n"), None),
        (lambda t: "\ufeff" + t.to_csv(index=False, quoting=1), None),
        (lambda t: t.to_csv() + "," * t.shape[1] + "\n", None),
        (lambda t: t.to_csv(index=False, na_rep="#N/A"), None),
        (lambda t: t.to_csv(index=False, sep=";"), "sep="),
        (lambda t: t.to_csv(index=False, sep="\t"), "sep="),
        (lambda t: t.to_csv(index=False, decimal=","), "decimal="),
        (
            lambda t: "PBC trial" + "," * (t.shape[1] - 1) + "\n" + t.to_csv(index=False),
            "title above",
        ),
        (lambda t: t.to_csv(index=False).replace(",", ", "), "Did you mean ' year'"),
        (lambda t: t.to_csv(index=False) + "Total" + "," * (t.shape[1] - 1) + "\n", "'Total'"),
    ],
)
def test_files_as_spreadsheets_save_them(write, message):
    tables = [pd.read_csv(io.BytesIO(write(table).encode())) for table in (VISITS, SUBJECTS)]
    if message is None:
        assert_clean(result(*tables))
    else:
        with pytest.raises(pj.DataError, match=message):
            model(*tables)
