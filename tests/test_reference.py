"""Fits to the PBC trial against those of other packages, and recovery of a known truth."""

import json
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pytest

import pmjoint as pj

from .studies import LINE, QUIET, SIMULATED, TRUTH, WEIBULL, by_hand, pbc_model

REFERENCE = json.loads(Path(__file__).with_name("reference.json").read_text())


@pytest.mark.parametrize("name", REFERENCE["posterior"])
def test_posteriors_match_jmbayes2_and_each_other(name):
    fits = [pbc_model(name).fit(formulation, **QUIET) for formulation in ("marginal", "sampled")]
    reference = pd.DataFrame(REFERENCE["posterior"][name]).T
    for fit in fits:
        summary = fit.summary()
        assert list(summary.index) == fit.model.parameters
        assert (
            (summary["mean"][reference.index] - reference["mean"]) / reference["sd"]
        ).abs().max() < 0.5
        assert summary["r_hat"].max() <= 1.01
        assert summary["ess_bulk"][~summary.index.str.contains("baseline")].min() >= 1000
        assert not fit.idata["sample_stats"]["diverging"].any()
    assert ((fits[0].params - fits[1].params) / summary["sd"]).abs().max() < 0.2
    assert pj.compare_formulations(*fits).agree
    a, b = (fit.idata["posterior"]["re"] for fit in fits)
    sd = b.std(("chain", "draw"))
    assert abs((a.mean(("chain", "draw")) - b.mean(("chain", "draw"))) / sd).max() < 0.2
    assert abs(np.log(a.std(("chain", "draw")) / sd).mean("subject")).max() < 0.02


@pytest.mark.parametrize("name", REFERENCE["maximum_likelihood"])
def test_maximum_likelihood_matches_jm(name):
    reference, model = REFERENCE["maximum_likelihood"][name], pbc_model(name, "weibull")
    for integration in (None, pj.GaussHermite(15)):
        total = model.log_likelihood(reference["params"], integration).sum()
        assert total == pytest.approx(reference["exact_log_likelihood"], abs=1e-3)
    result = model.maximize()
    assert result.converged
    assert model.log_likelihood(result.params).sum() > total - 0.05**2 / 2  # 0.05 se away
    assert result.log_likelihood == pytest.approx(
        model.log_likelihood(result.params).sum(), abs=0.02
    )
    assert (
        (result.params - pd.Series(reference["params"])) / result.standard_errors
    ).abs().max() < 0.2
    for row, expected in reference["standard_errors"].items():
        assert result.standard_errors[row] == pytest.approx(expected, rel=0.02)


def test_a_large_study_recovers_its_truth():
    model = pj.JointModel(pj.Study(*by_hand(5000, 0)[:2], **SIMULATED), LINE, WEIBULL)
    fit = model.fit(**QUIET)
    summary = fit.summary()
    assert ((summary["mean"] - pd.Series(TRUTH)) / summary["sd"]).abs().max() < 3.5
    assert summary["sd"].to_numpy() == pytest.approx(
        model.maximize().standard_errors.to_numpy(), rel=0.1
    )
    assert "re" not in fit.idata["posterior"]
    few = fit.thin(20).add_subjects()
    assert few.idata["posterior"]["re"].shape[2:] == (5000, 2)
    assert few.idata["log_likelihood"]["joint"].sizes["subject"] == 5000


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")  # one PBC subject is borderline
def test_the_tree_holds_each_subjects_marginal_likelihood(competing, marginal, sampled):
    for fit in (marginal, sampled):
        assert fit.idata["posterior"]["re"].dims == ("chain", "draw", "subject", "effect")
        params = dict(zip(competing.parameters, fit._params[1, 7], strict=True))
        stored = fit.idata["log_likelihood"]["joint"][1, 7].to_series()
        assert (stored - competing.log_likelihood(params)).abs().max() < 0.01
    # Over seeds, these two differences have sds of 0.57 and 0.18.
    a, b = az.loo(marginal.idata), az.loo(sampled.idata)
    assert a.elpd == pytest.approx(b.elpd, abs=2.0)
    assert a.elpd + a.p == pytest.approx(b.elpd + b.p, abs=0.6)
    assert az.compare({"marginal": marginal.idata, "sampled": sampled.idata}).shape[0] == 2
