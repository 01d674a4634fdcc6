"""A table's dtypes, row order and library change no result."""

import datetime
import decimal
import uuid

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr

import pmjoint as pj

from .files import savable
from .studies import fixed

NAMES = {"id": "id", "time": "t", "follow_up": "end", "status": "status", "censored": "no"}
MARKERS = {
    "y": pj.Marker("y ~ t + dose", "1", lower_limit=0.1),
    "z": pj.Marker("z ~ t + arm", "1"),
}
HAZARDS = {"e": pj.Hazard("arm + I(age > 0.3) + male + dose + value(y)", "constant")}


def tables(seed, n=12):
    """Draw short decimals, so that visits tie with ends and landmarks, and values with limits."""
    rng = np.random.default_rng(seed)
    subjects = pd.DataFrame(
        {
            "id": np.arange(n),
            "end": rng.choice([0.3, 0.6, 1.1], n),
            "status": np.resize(["e", "no", "no"], n),
            "arm": np.resize(["b", "c", "a", "a"], n),
            "age": np.resize([0.3, 0.1, 0.7, 0.3, 0.9], n),
            "male": rng.random(n) < 0.5,
        }
    )
    visits = subjects[["id", "end"]].merge(pd.DataFrame({"t": [0, 0.1, 0.3, 0.6]}), how="cross")
    visits = visits[visits["t"] <= visits["end"]].drop(columns="end").reset_index(drop=True)
    for name in ("y", "z", "dose"):
        visits[name] = rng.choice([0.1, 0.4, 0.7, 1.3], len(visits))
    visits["z"] = visits["z"].mask(rng.random(len(visits)) < 0.3)
    return visits, subjects


def model(visits, subjects, **options):
    return pj.JointModel(pj.Study(visits, subjects, **NAMES | options), MARKERS, HAZARDS)


CLEAN = model(*tables(0))
PARAMS = dict(zip(CLEAN.parameters, np.linspace(0.6, 0.2, len(CLEAN.parameters)), strict=True))
FIT = fixed(CLEAN, PARAMS)


def results(visits, subjects):
    risks = FIT.predict_risk(visits, subjects, landmark=0.1, times=1)
    return np.r_[model(visits, subjects).log_likelihood(PARAMS), risks["mean"]]


DTYPES = {
    "f": ["float32", "Float32", "Float64", "float[pyarrow]", "double[pyarrow]", object, "decimal"],
    "i": ["uint8", "Int32", "int64[pyarrow]", "float32", "category", object],
    "b": ["boolean", "bool[pyarrow]", object],
    "O": ["string[python]", pd.ArrowDtype(pa.string()), "category", object],
}


def retyped(table, rng):
    table = table.sample(frac=1, random_state=rng)
    for name, column in table.items():
        choices = DTYPES[column.dtype.kind]
        dtype = choices[rng.integers(len(choices))]
        if dtype == "decimal":
            table[name] = [None if np.isnan(v) else decimal.Decimal(str(v)) for v in column]
        else:
            table[name] = column.astype(dtype)
    return table


@pytest.mark.parametrize("seed", range(12))
def test_dtypes_row_order_and_library_change_nothing(seed):
    rng, clean = np.random.default_rng(seed), tables(seed)
    changed = [retyped(table, rng) for table in clean]
    library = [pd.DataFrame, pa.Table.from_pandas, pl.from_pandas][seed % 3]
    assert results(*map(library, changed)) == pytest.approx(results(*clean), abs=1e-11)


def test_float32_keeps_its_meaning_in_a_file(tmp_path):
    visits, subjects = tables(0)
    narrow = model(visits.astype({"y": "Float32", "t": "f4"}), subjects.astype({"age": "f4"}))
    savable(narrow, PARAMS).save(tmp_path / "fit.nc")
    found = pj.load(tmp_path / "fit.nc").model.log_likelihood(PARAMS)
    assert found.to_numpy() == pytest.approx(CLEAN.log_likelihood(PARAMS), abs=1e-11)


def test_only_ordered_polars_categories_choose_the_reference():
    visits, subjects = map(pl.from_pandas, tables(0))
    assert model(visits, subjects.cast({"arm": pl.Categorical})).parameters == CLEAN.parameters
    ordered = model(visits, subjects.cast({"arm": pl.Enum(["c", "b", "a"])}))
    assert "e_coef[arm[T.a]]" in ordered.parameters
    assert len(CLEAN.simulate(PARAMS, 0, subjects=subjects.with_columns(dose=1.0))) == 12
    with pytest.raises(pj.DataError, match="not LazyFrame"):
        model(visits.lazy(), subjects)
    with pytest.raises(pj.DataError, match="Cast it to text"):
        model(visits.cast({"id": pl.Int128}), subjects)


def test_a_table_for_each_marker_is_the_same_as_one_for_all(tmp_path):
    visits, subjects = tables(1)
    first, second = visits[["id", "t", "z"]].dropna(), visits.drop(columns="z")
    listed = [pl.from_pandas(first.astype({"t": "float32"})), second]
    expected = results(visits, subjects)
    assert results(listed, subjects) == pytest.approx(expected, abs=1e-11)
    built = model(listed, subjects)
    savable(built, PARAMS).save(tmp_path / "fit.nc")
    for copy in (
        pj.load(tmp_path / "fit.nc").model,
        built.with_study(built.study.select(range(9))),
    ):
        assert copy.log_likelihood(PARAMS)[:9].to_numpy() == pytest.approx(expected[:9])
    simulated = built.simulate(PARAMS | {"e_log_rate": -20}, 0, censoring=5.0)
    later = simulated.visits.query("t > 1.1")
    assert later[["y", "z", "dose"]].notna().all(axis=None)
    assert len(built.with_study(simulated).log_likelihood(PARAMS)) == 12

    with pytest.raises(pj.DataError, match="'y' is in more than one"):
        model([first.assign(y=1.0), second], subjects)
    with pytest.raises(pj.DataError, match="'dose' is missing for subjects 0"):
        model([first, second.assign(dose=second["dose"].mask(second.index == 1))], subjects)
    with pytest.raises(pj.DataError, match=r"'t' in the visits\[0\]"):
        model([first.drop(columns="t"), second], subjects)


def test_a_list_keeps_ordered_levels_and_booleans():
    visits, subjects = tables(0)
    grade = pd.cut(visits["y"], [0, 0.5, 1, 2], labels=["low", "mid", "high"])
    first = visits[["id", "t"]].assign(grade=grade, on=visits["dose"] > 0.5)
    markers = {"g": pj.Marker("grade ~ on", "1", "ordinal"), "z": pj.Marker("z ~ t", "1")}
    one, two = (
        pj.JointModel(pj.Study(given, subjects, **NAMES), markers, {"e": "value(g)"})
        for given in (first.assign(z=visits["z"]), [first, visits[["id", "t", "z"]]])
    )
    assert one.parameters == two.parameters


@pytest.mark.parametrize(
    "label",
    [
        lambda i: uuid.UUID(int=i * 7**40),
        lambda i: decimal.Decimal(i * 3) / 2,
        lambda i: bytes([65 + 32 * (i % 2), 0, 255 - i // 2, 0]),
        lambda i: i * 2**100,
        lambda i: 2**63 + i,
        lambda i: datetime.date(2000, 1, i + 1),
    ],
)
def test_ids_of_any_common_type_are_saved_and_restored(label, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    labels = [label(i) for i in range(12)]
    built = model(*(t.assign(id=[labels[i] for i in t["id"]]) for t in tables(0)))
    fit = savable(built, PARAMS).add_subjects()
    fit.save("~/fit.nc")
    loaded = pj.load("~/fit.nc")
    found = loaded.model.log_likelihood(PARAMS).to_dict()
    assert [found[v] for v in labels] == pytest.approx(CLEAN.log_likelihood(PARAMS).tolist())
    assert loaded.idata.identical(fit.idata)
    for ids in (loaded.model.study.ids, loaded.idata["log_likelihood"].indexes["subject"]):
        assert list(map(repr, ids.tolist())) == list(map(repr, sorted(labels)))
    with xr.open_datatree(tmp_path / "fit.nc") as tree:
        assert tree["posterior"].sizes["subject"] == 12


def dated(start, visit, end):
    visits = pd.DataFrame({"id": 1, "t": visit})
    subjects = pd.DataFrame({"id": [1], "start": start, "end": end, "status": "no"})
    return pj.Study(visits, subjects, origin="start", unit="hours", **NAMES)


def test_zoned_times_count_the_hours_that_passed():
    # Clocks in Paris went forward in the night between these two noons.
    text = ["2021-03-27T12:00+01:00", "2021-03-28 12:00:00+02:00"]
    zoned = pd.to_datetime(text, format="ISO8601", utc=True).tz_convert("Europe/Paris")
    objects = [datetime.datetime.fromisoformat(v) for v in text]
    for visit in (text, zoned, objects, pd.array(zoned, "timestamp[us, tz=UTC][pyarrow]")):
        assert dated("2021-03-27T11:00Z", visit, zoned[1]).visits["t"].tolist() == pytest.approx(
            [0, 23]
        )
    for start, visit in [("2021-03-27", zoned), (zoned[0], [text[0], "2021-03-28 12:00"])]:
        with pytest.raises(pj.DataError, match="Only one of 't' and 'start' has a time zone"):
            dated(start, visit, zoned[1])


def test_a_result_table_also_has_the_plots_of_pandas():
    risks = FIT.population_risk(tables(0)[1][:1].assign(dose=1), times=[0.5, 1])
    assert len(risks.plot().axes) == 2
    for ax in (risks.plot(x="time", y="mean"), risks.plot.line("time", "mean")):
        assert ax.lines[0].get_ydata().tolist() == risks["mean"].tolist()


def test_a_spreadsheets_serial_dates_are_refused():
    with pytest.raises(pj.DataError, match=r"'start' holds numbers, such as 44282"):
        dated(44282, [44282, 44283], 44290)


def test_a_study_of_dates_predicts_from_numbers_with_no_origin():
    visits, subjects = tables(0)
    start = pd.Timestamp("2000-01-01")
    ends = subjects.assign(start=start, end=start + pd.to_timedelta(subjects["end"], "D"))
    fit = fixed(model(visits, ends, origin="start", unit="days"), PARAMS)
    profile = subjects[:1].assign(dose=1)
    found, expected = (f.population_risk(profile, times=1)["mean"] for f in (fit, FIT))
    assert found.tolist() == pytest.approx(expected.tolist())
