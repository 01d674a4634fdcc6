"""Times latent classes on PAQUID, a varying sigma, and 100 centres, after a first fit.

    python benchmarks/structures.py PAQUID.csv

The file is the data set `paquid` of the R package lcmm, which is timed too if it is installed.
"""

import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from gauntlet import time_import
from models import LINE, QUIET, SIMULATED, TRUTH, simulate

import pmjoint as pj


def timed(function, **options):
    began = time.perf_counter()
    return function(**options), time.perf_counter() - began


def verdict(fit):
    return f"ESS {fit._posterior.diagnostics.ess.min():,.0f}, {len(fit.problems)} checks failed"


def classes(path, k):
    visits = pd.read_csv(path).query("age_init < agedem and age <= agedem").dropna(subset="IST")
    ages = {"t": "age", "entry": "age_init", "end": "agedem"}
    visits = visits.assign(**{name: (visits[age] - 65) / 10 for name, age in ages.items()})
    model = pj.JointModel(
        pj.Study(
            visits, id="ID", time="t", follow_up="end", entry="entry", status="dem", censored=0
        ),
        {"IST": pj.Marker("IST ~ t * latent_class + CEP", "t")},
        {"dementia": pj.Hazard("CEP + male", "weibull", status=1, strata="latent_class")},
        random_effects=pj.LatentClasses(k),
        population="origin",
    )
    (best, searching), (fit, fitting) = timed(model.maximize), timed(model.fit, **QUIET)
    script = Path(__file__).with_name("classes.R")
    peer = subprocess.run(["Rscript", script, path, str(k)], capture_output=True, text=True)
    theirs = ["absent", *peer.stdout.splitlines()][-1]
    print(
        f"{k} classes: maximum {model.log_likelihood(best.params).sum():.3f} in {searching:.2f} s;",
        f"posterior in {fitting:.1f} s, {verdict(fit)}; lcmm: {theirs}",
    )


def varying_sigma():
    markers = {"y": pj.Marker("y ~ t + x", "t", scale="x", scale_random="1")}
    study = simulate(1000)
    model = pj.JointModel(
        study, markers, dict.fromkeys("ab", pj.Hazard("x + shared(y)", "weibull"))
    )
    truth = dict.fromkeys(model.parameters, 0.0)
    truth |= {k: v for k, v in TRUTH.items() if k in truth} | {"a_log_rate": -3.3}
    truth |= {"y_scale_coef[Intercept]": -0.9, "y_scale_coef[x]": 0.3}
    truth |= {"re_sd[y_scale:Intercept]": 0.4, "a_coef[shared(y)[Intercept]]": 0.8}
    truth |= {"a_coef[shared(y)[scale:Intercept]]": 0.7}
    study = model.simulate(truth, 1, visits=np.arange(0, 10, 0.5))
    return pj.JointModel(study, markers, dict.fromkeys("ab", "x + shared(y)"))


def centres():
    study, rng = simulate(10_000), np.random.default_rng(1)
    subjects = study.subjects.assign(centre=rng.integers(100, size=len(study)))
    markers = {"y": pj.Marker(f"{LINE['y'].formula} + (1 | centre)", "t")}
    hazards = {"a": "x + w + value(y) + (1 | centre)", "b": "x + w + value(y)"}
    weibull = {name: pj.Hazard(formula, "weibull") for name, formula in hazards.items()}
    model = pj.JointModel(pj.Study(study.visits, subjects, **SIMULATED), markers, weibull)
    truth = {row: rng.normal(0, 0.35) for row in model.parameters if "_centre[" in row}
    study = model.simulate(TRUTH | truth | {"y_centre_sd": 0.35, "a_centre_sd": 0.35}, 1)
    return pj.JointModel(study, markers, hazards)


if __name__ == "__main__":
    warnings.simplefilter("ignore", pj.ConvergenceWarning)  # `verdict` counts them
    unit = time_import()
    pj.JointModel(simulate(300), LINE, dict.fromkeys("ab", "value(y)")).fit(**QUIET)
    for make in (varying_sigma, centres):
        fit, seconds = timed(make().fit, **QUIET)
        print(f"{make.__name__}: {seconds:.1f} s, {seconds / unit:.1f} imports, {verdict(fit)}")
    for count in (2, 3):
        classes(sys.argv[1], count)
