"""A fit that is saved without its subjects holds nothing about a small group of them."""

import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import pmjoint as pj
from pmjoint._storage import files

from .files import savable
from .studies import QUIET, SIMULATED


def study_of(sizes):
    """Simulate groups of these sizes. The labels of those under 5 begin with 'Secret'."""
    rng, count = np.random.default_rng(0), sum(sizes)
    labels = [f"{'Secret' if n < 5 else 'Open'}{j:02}\u00e9" for j, n in enumerate(sizes)]
    group = np.repeat(range(len(sizes)), sizes)
    effect = rng.normal(size=len(sizes))[group]
    end = np.minimum(rng.exponential(4 * np.exp(-effect / 2)), 5)
    subjects = pd.DataFrame({"id": range(count), "follow_up": end, "number": 1000 + group})
    subjects["status"] = np.where(end < 5, "blind", "censored")
    subjects["patient"] = np.array(labels)[group]
    level = np.repeat(effect + rng.normal(size=count), 3)
    visits = pd.DataFrame({"id": np.repeat(range(count), 3), "t": 0.0, "y": rng.normal(level)})
    return pj.Study(visits, subjects, **SIMULATED)


def model_of(study, hazard="(1 | patient)", marker="y ~ (1 | patient)", **options):
    return pj.JointModel(study, {"y": marker}, {"blind": pj.Hazard(hazard, "constant")}, **options)


def shared(fit, tmp_path):
    fit.save(tmp_path / "whole.nc")
    assert b"Secret" in (tmp_path / "whole.nc").read_bytes()
    fit.save(tmp_path / "shared.nc", subjects=False)
    assert b"Secret" not in (tmp_path / "shared.nc").read_bytes()
    return pj.load(tmp_path / "shared.nc")


def risk(fit, patient):
    new = pd.DataFrame({"id": [1], "patient": patient})
    return fit.predict_risk(None, new, landmark=0, times=2).set_index("cause")["mean"]["blind"]


@pytest.mark.filterwarnings("ignore::pmjoint.ConvergenceWarning")
def test_two_eyes_a_patient_leave_no_patient_in_the_file(tmp_path, caplog):
    study = study_of([2] * 20 + [6])
    fit = model_of(study).fit(draws=100, **QUIET)
    loaded = shared(fit, tmp_path)
    assert "all 21 groups of 'patient', as most have fewer than 5 subjects" in caplog.text
    assert b"Open" not in (tmp_path / "shared.nc").read_bytes()
    assert loaded.params.equals(fit.params[~fit.params.index.str.contains("patient[", regex=False)])
    assert not {21, 46} & {size for node in loaded.idata.subtree for size in node.sizes.values()}
    assert len(loaded.summary()) == len(loaded.params) == 6 and "patient" in repr(loaded.model)

    draws = loaded.idata["posterior"].to_dataset()
    rate, sd = (
        draws[name].values.reshape(-1, 1) for name in ("blind_log_rate", "blind_patient_sd")
    )
    effects = stats.norm.ppf((np.arange(2000) + 0.5) / 2000)
    expected = np.mean(1 - np.exp(-2 * np.exp(rate + sd * effects)))
    assert risk(loaded, "Secret00\u00e9") == pytest.approx(expected, abs=0.002)
    assert len(loaded.score(study, landmark=0, horizon=2)) == 1

    loaded.save(tmp_path / "again.nc", subjects=False)
    assert pj.load(tmp_path / "again.nc").params.equals(loaded.params)


def test_large_groups_stay_and_small_ones_leave_every_record(tmp_path, caplog):
    small, large = "blind_patient[Secret03\u00e9]", "blind_patient[Open01\u00e9]"
    priors = {
        "blind_patient[Secret04\u00e9]": 0.3,
        (small, large): pj.Prior("Normal", sigma=2),
        "y_patient": pj.Prior("Normal", mu=[1, 2, 3, 4, 5]),
    }
    marker = pj.Marker("y ~ (1 | patient)", scale="(1 | patient)")
    model = model_of(study_of([5, 8, 6, 4, 1]), marker=marker, priors=priors)
    params = dict.fromkeys(model.parameters, 0.3) | {"blind_log_rate": -2, large: 1}
    fit = savable(model, params)
    fit._tree.attrs |= {
        "given": json.dumps([small]),
        "prior_weights": json.dumps([1.0] * len(params)),
        "other_variables": json.dumps(["Secret03_z"]),
        "note": f"{small} mixed slowly: {json.dumps([small])}",
    }
    fit._tree["sample_stats"]["gradient"] = xr.DataArray([0.0], {"parameter": [small]})
    loaded = shared(fit, tmp_path)
    assert caplog.text.count("2 of the 5 groups of 'patient'") == 1
    assert loaded.params.equals(fit.params[~fit.params.index.str.contains("Secret")])
    assert loaded.model.priors == {
        (large,): priors[small, large],
        "y_patient": pj.Prior("Normal", mu=[1, 2, 3]),
    }
    assert risk(loaded, "Open01\u00e9") == pytest.approx(1 - np.exp(-2 / np.e), abs=1e-4)
    expected = stats.norm(-2, 0.3).expect(lambda u: 1 - np.exp(-2 * np.exp(min(u, 50))))
    assert risk(loaded, "Secret03\u00e9") == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("hazard", ["patient", "C(number)"])
@pytest.mark.parametrize("sizes", [[2] * 10, [40, 4, 4]], ids=["pairs", "mostly small"])
def test_a_fixed_factor_of_small_levels_is_refused(hazard, sizes, tmp_path):
    model = model_of(study_of(sizes), hazard, "y ~ 1")
    fit = savable(model, dict.fromkeys(model.parameters, 0.1))
    with pytest.raises(pj.SpecificationError, match="tells the subjects apart"):
        fit.save(tmp_path / "fit.nc", subjects=False)
    assert not list(tmp_path.iterdir())


def test_several_fits_can_be_parts_of_one_file(tmp_path):
    models = [model_of(study_of(sizes)) for sizes in ([5, 6], [7, 5, 2])]
    fits = [savable(model, dict.fromkeys(model.parameters, 0.1)) for model in models]
    parts = {f"fit_{i}": files.to_tree(f.model._bound, f._tree, True) for i, f in enumerate(fits)}
    files.write_file(xr.DataTree(children=parts), tmp_path / "both.nc")
    tree, version = files.read_file(tmp_path / "both.nc")
    for fit, part in zip(fits, tree.children.values(), strict=True):
        model, idata = files.from_tree(part, version)
        assert idata.identical(fit._tree) and len(model.study) == len(fit.model.study)
        assert "pmjoint_model" in part.attrs
