"""Saved fits."""

import json
import subprocess
import sys
from pathlib import Path

import arviz as az
import pandas as pd
import pytest
import xarray as xr

import pmjoint as pj

from .files import savable
from .studies import PBC, QUIET

SAVED = Path(__file__).with_name("saved")
FORMATS = ["1-splines", "1-entry", "1-discrete", "2-two-markers"]
FORMATS += ["2-classes", "2-curved", "2-recurrent", "3-stays", "3-pool"]
VISITS, SUBJECTS = pj.datasets.pbc()
QUESTION = {
    "visits": VISITS[VISITS["id"] == 2],
    "subjects": SUBJECTS[1:2],
    "landmark": 4,
    "times": [6, 9],
}


def test_a_new_process_gives_identical_results(marginal, tmp_path):
    marginal.save(path := tmp_path / "fit.nc")
    assert az.summary(az.from_netcdf(path), var_names="dead_coef").shape[0] == 3
    calls = "[fit.summary(), fit.score(landmark=2, horizon=5), fit.residuals('martingale')]"
    code = "import sys, pmjoint; fit = pmjoint.load(sys.argv[1]); "
    code += f"print(fit, fit.model, [t.to_csv() for t in {calls}])"
    printed = subprocess.run(
        [sys.executable, "-c", code, path], capture_output=True, text=True, check=True
    ).stdout
    assert (
        printed.strip()
        == f"{marginal} {marginal.model} {[t.to_csv() for t in eval(calls, {'fit': marginal})]}"
    )
    loaded = pj.load(path)
    assert loaded.idata.identical(marginal.idata)
    assert pj.compare_formulations(loaded, marginal).agree


@pytest.mark.filterwarnings("ignore::pmjoint.ConvergenceWarning")
def test_nothing_private_goes_in_unasked(tmp_path):
    ids = {i: f"patient-{i:04}" for i in SUBJECTS["id"]}
    table = VISITS.merge(SUBJECTS).assign(id=lambda t: t["id"].map(ids), name="Secret Name")
    model = pj.JointModel(
        pj.Study(table, **PBC),
        {"y": "log(bili) ~ poly(year, 2)"},
        {"dead": "age + value(y)", "transplanted": "C(sex)"},
    )
    fit = model.fit(draws=50, **QUIET)
    fit.idata["observed_data"] = xr.Dataset({"who": ("n", ["patient-0001"])})
    fit.save(tmp_path / "whole.nc")
    fit.save(tmp_path / "shared.nc", subjects=False)
    assert b"patient-" in (tmp_path / "whole.nc").read_bytes()
    assert b"Secret" not in (tmp_path / "whole.nc").read_bytes()
    assert b"patient-" not in (tmp_path / "shared.nc").read_bytes()
    assert pj.load(tmp_path / "whole.nc").extend(10, **QUIET)._params.shape[1] == 60

    shared = pj.load(tmp_path / "shared.nc")
    assert 312 not in {size for node in shared.idata.subtree for size in node.sizes.values()}
    pd.testing.assert_frame_equal(
        shared.predict_risk(**QUESTION), fit.predict_risk(**QUESTION), check_exact=True
    )
    pd.testing.assert_frame_equal(
        shared.score(model.study, landmark=1, horizon=4).drop(columns="validation"),
        fit.score(landmark=1, horizon=4, leave_out=False).drop(columns="validation"),
    )
    with pytest.raises(pj.SpecificationError, match="without its subjects"):
        shared.residuals()


def test_a_failed_save_leaves_the_old_file(marginal, tmp_path, monkeypatch):
    (path := tmp_path / "fit.nc").write_text("old")

    def fail(self, target, **options):
        Path(target).write_text("half")
        raise OSError("disk full")

    monkeypatch.setattr(xr.DataTree, "to_netcdf", fail)
    with pytest.raises(OSError, match="disk full"):
        marginal.save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_fit_from_the_first_release_opens():
    # Never regenerate the files in this folder: add one for each new format.
    fit = pj.load(SAVED / "format-1.nc")
    expected = json.loads((SAVED / "format-1.json").read_text())
    assert fit.params.to_dict() == pytest.approx(expected["means"], rel=1e-12)
    assert fit.predict_risk(**QUESTION)["mean"].tolist() == pytest.approx(
        expected["risks"], abs=0.002
    )
    assert fit.model.log_likelihood(fit.params).sum() == pytest.approx(
        expected["log_likelihood"], abs=0.05
    )
    assert fit.idata["posterior"]["re"].sizes["subject"] == len(fit.model.study)


@pytest.mark.parametrize("name", FORMATS)
def test_fits_in_each_format_keep_their_meaning(name):
    fit = pj.load(SAVED / f"format-{name}.nc")
    expected = json.loads((SAVED / f"format-{name}.json").read_text())
    assert fit.params.to_dict() == pytest.approx(expected["means"], rel=1e-12)
    if "counts" in expected:
        found = fit.predict_count(None, pd.DataFrame({"id": [0], "x": 1}), landmark=0, times=5)
        assert found["mean"].tolist() == pytest.approx(expected["counts"], rel=0.003)
        return
    tables = [table[table["id"].isin([2, 7, 11])] for table in (VISITS, SUBJECTS.assign(centre=3))]
    assert fit.predict_risk(*tables, landmark=3, times=7)["mean"].tolist() == pytest.approx(
        expected["risks"], abs=5e-4
    )


def tampered(tmp_path, change, name="format-1.nc"):
    with xr.open_datatree(SAVED / name, engine="h5netcdf") as opened:
        tree = opened.load()
    fields = json.loads(tree.attrs["pmjoint_model"])
    change(fields, tree)
    tree.attrs["pmjoint_model"] = json.dumps(fields)
    tree.to_netcdf(tmp_path / "theirs.nc", engine="h5netcdf")
    return tmp_path / "theirs.nc"


@pytest.mark.parametrize(
    "where", ["formula", "random", "offset", "hazard", "strata", "prior", "argument"]
)
def test_loading_runs_no_code(where, tmp_path):
    code = f"open('{tmp_path / 'ran'}', 'w')"

    def change(fields, tree):
        marker, hazard = fields["markers"]["bili"], fields["hazards"]["dead"]
        target, update = {
            "formula": (marker, {"formula": f"bili ~ I({code})"}),
            "random": (marker, {"random": f"{{{code}}}"}),
            "offset": (marker, {"family": "poisson", "offset": code}),
            "hazard": (hazard, {"formula": f"value(bili):I({code})"}),
            "strata": (hazard, {"strata": f"sex`) + I({code}) + C(`sex"}),
            "prior": (
                fields["priors"],
                {"dead_coef": {"distribution": "compile", "arguments": {}}},
            ),
            "argument": (
                fields["priors"],
                {"dead_coef": {"distribution": "Normal", "arguments": {"mu": code}}},
            ),
        }[where]
        target.update(update)

    with pytest.raises(pj.SpecificationError):
        pj.load(tampered(tmp_path, change))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("version", [1, 2])
def test_a_fit_that_was_saved_with_blank_random_effects_keeps_its_intercept(version, tmp_path):
    def change(fields, _):
        (marker,) = (m for m in fields["markers"].values() if m["random"] == "1")
        marker["random"] = ""

    name = {1: "format-1-splines.nc", 2: "format-2-two-markers.nc"}[version]
    fit, original = pj.load(tampered(tmp_path, change, name)), pj.load(SAVED / name)
    assert fit.model.markers == original.model.markers
    assert fit.params.equals(original.params)


def test_other_files_get_a_clear_error(tmp_path):
    whole, path = (SAVED / "format-1.nc").read_bytes(), tmp_path / "fit.nc"
    for content in (whole[: len(whole) // 2], b"", b"id,year\n1,0\n"):
        path.write_bytes(content)
        with pytest.raises(pj.DataError, match="cut off, or is not a netCDF file"):
            pj.load(path)
    xr.Dataset({"a": 1}).to_netcdf(path, engine="h5netcdf")
    with pytest.raises(pj.DataError, match="did not write it"):
        pj.load(path)
    with pytest.raises(pj.DataError, match="Upgrade pmjoint"):
        pj.load(tampered(tmp_path, lambda _, tree: tree.attrs.update(pmjoint_format=99)))
    with pytest.raises(pj.DataError, match="damaged"):
        pj.load(tampered(tmp_path, lambda fields, _: fields.pop("learned")))


def small_model(marker="log(bili) ~ year", hazard="age", strata=None):
    subjects = SUBJECTS[:12].assign(
        name=lambda t: "patient-" + t["id"].astype(str),
        number=lambda t: t["id"] + 1000,
        site=["rare"] + ["a"] * 5 + ["b"] * 6,
    )
    study = pj.Study(VISITS[VISITS["id"] <= 12], subjects, **PBC)
    hazards = {"e": pj.Hazard(hazard, "constant", ["dead", "transplanted"], strata=strata)}
    model = pj.JointModel(study, {"y": pj.Marker(marker, "1")}, hazards)
    return savable(model, dict.fromkeys(model.parameters, 0.01))


@pytest.mark.parametrize(
    "options",
    [
        {"hazard": "C(id)"},
        {"hazard": "I(id == 3)"},
        {"hazard": "I(name == 'patient-3')"},
        {"strata": "name"},
        {"strata": "number"},
        {"marker": "log(bili) ~ name"},
        {"marker": "log(bili) ~ C(number):year"},
    ],
    ids=str,
)
def test_a_model_that_names_its_subjects_cannot_be_saved_without_them(options, tmp_path):
    with pytest.raises(pj.SpecificationError, match="tells the subjects apart"):
        small_model(**options).save(tmp_path / "fit.nc", subjects=False)
    assert not list(tmp_path.iterdir())


def test_a_rare_level_or_a_continuous_covariate_is_no_id(tmp_path):
    small_model(hazard="site + age + C(age > 50)").save(tmp_path / "fit.nc", subjects=False)
    assert "e_coef[site[T.rare]]" in pj.load(tmp_path / "fit.nc").params
