"""LOO for a large study, which smooths only some subjects' weights, against ArviZ's for all."""

import arviz as az
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import pmjoint as pj
from pmjoint._check import loo

from .studies import QUIET, SIMULATED

pytestmark = pytest.mark.filterwarnings("ignore::pmjoint.ConvergenceWarning")


def exponential_fit(count):
    """Return a fit, and ArviZ's tree with its log-likelihood in closed form."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=count)
    x[:3] = 6, -7, 8  # these subjects move the posterior
    end = np.minimum(rng.exponential(np.exp(-0.3 * x)), 2)
    subjects = pd.DataFrame({"id": 10 + np.arange(count), "x": x, "follow_up": end})
    subjects["status"] = np.where(end < 2, "dead", "censored")
    study = pj.Study(None, subjects, **SIMULATED)
    fit = pj.JointModel(study, {}, {"dead": pj.Hazard("x", "constant")}).fit(draws=200, **QUIET)
    draws = fit.idata["posterior"].to_dataset()
    x, end = (xr.DataArray(column, {"subject": subjects["id"].values}) for column in (x, end))
    rate = draws["dead_log_rate"] + draws["dead_coef"].squeeze(drop=True) * x
    exact = (rate * (end < 2) - np.exp(rate) * end).to_dataset(name="joint")
    return fit, xr.DataTree.from_dict({"posterior": draws, "log_likelihood": exact})


def test_a_jacobian_counts_for_each_of_many_subjects():
    fit, exact = exponential_fit(5200)
    jacobian = xr.DataArray(np.full(5200, -1.0), {"subject": fit.model.study.ids.to_numpy()})
    plain = fit.loo()
    assert fit.loo(log_jacobian=jacobian).elpd == pytest.approx(plain.elpd - 5200, abs=1e-6)
    assert plain.pareto_k.count() < 50 and "5200 observations" in repr(plain)
    some = {"subject": slice(100)}
    expected = az.loo(exact.isel(some, missing_dims="ignore"), pointwise=True).elpd_i
    assert plain.elpd_i.isel(some).values == pytest.approx(expected.values, abs=1e-3)


@pytest.fixture(scope="module")
def small():
    return exponential_fit(150)


@pytest.fixture(params=[5000, 100], ids=["as a small study", "as a large one"])
def _either_size(request, monkeypatch):
    monkeypatch.setattr(loo, "_MANY_SUBJECTS", request.param)


@pytest.mark.usefixtures("_either_size")
@pytest.mark.filterwarnings("ignore:Using mixture", "ignore:Estimated shape parameter")
@pytest.mark.parametrize(
    "option", ["var_name", "pointwise", "reff", "log_jacobian", "log_weights", "mixture"]
)
def test_each_option_works_as_in_arviz(small, option):
    fit, exact = small
    values = exact["log_likelihood"]["joint"]
    by_subject = values.mean(["chain", "draw"])
    options = {
        "var_name": {"var_name": "joint"},
        "pointwise": {"pointwise": False},
        "reff": {"reff": 0.3},
        "log_jacobian": {"log_jacobian": by_subject[::-1]},
        "log_weights": {"log_weights": 0 * values - np.log(400), "pareto_k": 0 * by_subject},
        "mixture": {"mixture": True},
    }[option]
    found, expected = fit.loo(**options), az.loo(exact, **{"pointwise": True} | options)
    for name in ("elpd", "se", "p", "n_data_points", "n_samples", "warning"):
        assert found[name] == pytest.approx(expected[name], abs=0.02), name
    assert found.log_weights.sizes == expected.log_weights.sizes
    assert abs(found.log_weights.values - expected.log_weights.values).mean() < 0.002
    if option == "pointwise":
        assert found.elpd_i is found.pareto_k is None
        return
    xr.testing.assert_allclose(found.elpd_i, expected.elpd_i, atol=1e-3)
    smoothed = found.pareto_k.dropna("subject")
    assert len(smoothed) > 2
    xr.testing.assert_allclose(smoothed, expected.pareto_k.sel(smoothed.coords), atol=1e-3)


@pytest.mark.usefixtures("_either_size")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"moment_match": True}, "`moment_match=`"),
        ({"log_lik_fn": print}, "`log_lik_fn=`"),
        ({"model": "built"}, "`model=`"),
        ({"r_eff": 1}, "Did you mean 'reff'"),
        ({"log_jacobian": np.zeros(150)}, "one value a subject"),
        ({"log_jacobian": xr.DataArray([0.0], dims="subject")}, "each subject once"),
        ({"log_jacobian": xr.DataArray([0.0], {"subject": [10]})}, "for subjects 11, 12"),
    ],
)
def test_other_options_are_refused_by_name(small, options, message):
    with pytest.raises(pj.SpecificationError, match=message):
        small[0].loo(**options)
