"""What a call says while it works, and what it does with users' names and with errors."""

import itertools
import logging

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import pmjoint as pj
from pmjoint import _progress
from pmjoint._inference import nuts, plan

from .studies import PBC, QUIET, fixed, pbc_model

VISITS, SUBJECTS = pj.datasets.pbc()


@pytest.mark.parametrize("call", ["fit", "maximize", "build"])
def test_a_long_wait_says_what_it_is_doing(call, competing, marginal, caplog, monkeypatch):
    options = QUIET if call == "fit" else {}
    with caplog.at_level(logging.WARNING, "pmjoint"):
        monkeypatch.setattr(_progress, "PATIENCE", 600)
        getattr(competing, call)(**options)
        assert not caplog.text
        monkeypatch.setattr(_progress, "PATIENCE", 0)
        getattr(competing, call)(**options)
    assert "Choosing the integration" in caplog.text


def test_a_divergence_costs_only_the_draws_after_it(competing, caplog, monkeypatch):
    run, runs = nuts.run, []

    def diverging_once(*arguments):
        runs.append(chains := run(*arguments))
        if len(runs) == 1:
            chains.statistics["diverging"][1, 900] = True
        return chains

    monkeypatch.setattr(nuts, "run", diverging_once)
    with caplog.at_level(logging.WARNING, "pmjoint"):
        fit = competing.fit(chains=2, draws=1000, random_seed=1)
    assert "Redrawing 100 draws with shorter steps, after 1 divergence" in caplog.text
    assert [chains.z.shape[1] for chains in runs] == [1000, 50]
    energy = fit.idata["sample_stats"]["energy"].to_numpy().ravel()
    expected = [each.statistics["energy"].ravel() for each in runs]
    assert energy.tolist() == [*expected[0][:1900], *expected[1]]


@pytest.mark.parametrize("after", [100, 4000])
def test_an_error_in_the_log_density_comes_with_the_draws_so_far(after, competing, monkeypatch):
    density, calls = plan.Plan.density, itertools.count()

    def failing(self, cores):
        inner = density(self, cores)
        return lambda z: inner(z) if next(calls) < after else 1 / 0

    monkeypatch.setattr(plan.Plan, "density", failing)
    with pytest.raises(ZeroDivisionError) as caught:
        competing.fit(draws=5000, **QUIET)
    assert hasattr(caught.value, "fit") == (after > 100)
    if after > 100:
        assert caught.value.fit.params["dead_coef[value(bili)]"] == pytest.approx(1.37, abs=0.05)


def test_extending_keeps_what_the_user_added(marginal):
    fit = marginal.thin(500)
    fit.idata["constant_data"] = xr.Dataset({"site": ("n", [1, 2])})
    fit.idata["posterior"]["ratio"] = np.exp(fit.idata["posterior"]["dead_coef"])
    longer = fit.extend(500, **QUIET).idata
    assert longer["constant_data"]["site"].values.tolist() == [1, 2]
    assert (
        longer["posterior"]["ratio"][:, :500].data.tolist()
        == fit.idata["posterior"]["ratio"].data.tolist()
    )
    assert longer["posterior"]["ratio"][:, 500:].isnull().all()


def test_a_summary_comes_in_arvizs_other_formats(marginal):
    summary = marginal.summary(fmt="xarray")
    assert summary["bili_sigma"].sel(summary="mean") == pytest.approx(marginal.params["bili_sigma"])


@pytest.mark.parametrize("name", ["bili_baseline", "events", "marginal", "x_coef"])
def test_no_meaning_is_read_from_a_markers_name(name):
    def model(name):
        hazard = pj.Hazard(f"value({name})", "constant", ["dead", "transplanted"])
        study = pj.Study(VISITS[VISITS["id"] <= 60], SUBJECTS[:60], **PBC)
        return pj.JointModel(study, {name: "log(bili) ~ year"}, {"e": hazard})

    assert model(name).fit(**QUIET).params.tolist() == model("y").fit(**QUIET).params.tolist()
    tested = [model(each).maximize().summary()["p"].notna().tolist() for each in (name, "y")]
    assert tested[0] == tested[1]
    for formulation in ("marginal", "sampled"):
        assert f"{name}_sigma" in model(name).build(formulation).named_vars


@pytest.mark.parametrize("name", ["time", "mean", "cause", "marker", "value"])
def test_a_column_named_like_a_results_is_kept_beside_it(name, marginal):
    def results(fit, id, age):
        profiles = pd.DataFrame({age: [40, 60], "drug": "placebo"})
        tables = fit.model.study.select([2, 7])
        return [
            fit.population_risk(profiles, times=[2, 5]),
            fit.population_marker(profiles, times=[2, 5]),
            fit.predict_risk(tables.visits, tables.subjects, landmark=2, times=5),
            fit.predict_marker(tables.visits, tables.subjects, times=5),
            fit.fitted(),
            fit.residuals("martingale"),
        ]

    expected = results(fixed(pbc_model("pbc_competing"), marginal.params), "id", "age")
    for id, age in [(name, "age"), ("id", name)]:
        renamed = [table.rename(columns={"id": id, "age": age}) for table in (VISITS, SUBJECTS)]
        hazards = dict.fromkeys(["dead", "transplanted"], f"{age} + drug + value(bili)")
        study = pj.Study(*renamed, **PBC | {"id": id})
        model = pj.JointModel(study, marginal.model.markers, hazards)
        fit = fixed(model, dict(zip(model.parameters, marginal.params, strict=True)))
        for found, wanted in zip(results(fit, id, age), expected, strict=True):
            assert found.columns.is_unique
            assert found.to_numpy().tolist() == wanted.to_numpy().tolist()
        results(fit, id, age)[0].plot()
