"""Times every public call, in seconds, on simulated studies of 300 and 30,000 subjects.

python benchmarks/calls.py [sizes]
"""

import sys
import tempfile
import time
import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
from models import LINE, QUIET, SIMULATED, simulate

import pmjoint as pj


def calls(n: int, folder: Path) -> dict[str, float]:
    seconds = {}

    def timed(function, *args, label="", **options):
        began = time.perf_counter()
        result = function(*args, **options)
        name = f"{function.__name__} {label}".strip()
        seconds[name] = time.perf_counter() - began
        if isinstance(result, pj.Table | pj.PredictiveCheck | pj.Comparison):
            began = time.perf_counter()
            result.plot().canvas.draw()
            seconds["slowest plot"] = max(
                seconds.get("slowest plot", 0), time.perf_counter() - began
            )
        plt.close("all")
        return result

    source = timed(simulate, n, label="a new study")
    visits, subjects = source.visits, source.subjects.drop(columns=["follow_up", "status"])
    study = timed(pj.Study, visits, source.subjects, **SIMULATED)
    model = timed(pj.JointModel, study, LINE, dict.fromkeys("ab", "x + w + value(y)"))
    timed(model.maximize)
    fit = timed(model.fit, **QUIET)
    timed(getattr, fit, "idata", label="idata")
    timed(model.build)
    for method in (
        model.log_likelihood,
        model.likelihood_shortcuts,
        model.check_integration,
        model.simulate,
    ):
        timed(method, fit.params)
    timed(model.conditional_log_likelihood, fit.params, [0, 0])
    timed(model.integrand, fit.params, 1)
    timed(study.plot, "y", label="a study")
    timed(pj.compare_formulations, fit, fit)
    for method in (
        fit.summary,
        fit.loo,
        model.prior_predictive,
        fit.posterior_predictive,
        fit.hazard_ratios,
        fit.baseline_hazard,
        fit.random_effects,
        fit.fitted,
        fit.linear_predictor,
    ):
        timed(method)
    timed(fit.loo, "events", label="events")
    for kind in ("marker", "martingale", "cox_snell"):
        timed(fit.residuals, kind, label=kind)
    for method in (fit.predict_risk, fit.predict_marker):
        timed(method, visits, subjects, landmark=2, times=[4, 6, 8], draws=200)
    for method in (fit.population_risk, fit.population_marker):
        timed(method, subjects[:2], times=range(10))
    timed(fit.plot_prediction, visits[visits["id"] == 1], subjects[:1], landmark=[1, 2], horizon=8)
    scores = timed(fit.score, landmark=2, horizon=6)
    for method in ("roc", "calibration_slope", "calibration_curve", "net_benefit"):
        timed(getattr(scores, method))
    timed(scores.difference, scores)
    timed(pj.stack, [fit, fit], scores=[scores, scores])
    timed(pj.pool([fit, fit]).summary, label="pooled")
    for method in (fit.contrast, fit.mediation):
        timed(method, {"x": [0, 1]}, times=[4, 8])
    timed(fit.save, folder / "fit.nc")
    timed(pj.load, folder / "fit.nc")
    timed(fit.extend, 100, **QUIET, label="by 100")
    timed(fit.thin(100).add_subjects, label="for 200 draws")
    timed(pj.cross_validate, model, landmark=2, horizon=6, folds=2, label="2 folds")
    return seconds


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Estimated shape parameter")
    plt.switch_backend("agg")
    with tempfile.TemporaryDirectory() as folder:
        sizes = list(map(int, sys.argv[1:])) or [300, 30_000]
        calls(100, Path(folder))  # imports
        print(pd.DataFrame({n: calls(n, Path(folder)) for n in sizes}).round(2).to_string())
