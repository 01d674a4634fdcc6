"""Times studies that are ordinary, but hard: ties, age clocks, far origins and sparse visits.

    python benchmarks/hard.py [FOLDER]

FOLDER holds the real studies, which are not ours to ship: scleroderma_visits.csv and
scleroderma_subjects.csv (R's JMcmprsk), paquid.csv (lcmm), and nafld_visits.csv.gz and
nafld_subjects.csv.gz (survival). Without it, only the others are timed.
"""

import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from gauntlet import time_import
from models import LINE, SIMULATED, WEIBULL, simulate

import pmjoint as pj


def scleroderma(folder):
    tables = [pd.read_csv(folder / f"scleroderma_{each}.csv") for each in ("visits", "subjects")]
    names = {"id": "id", "time": "time", "follow_up": "surv", "status": "failure_type"}
    return pj.JointModel(
        pj.Study(*tables, **names, censored=0, late_visits="drop"),
        {"y": pj.Marker("FVC ~ (time + FVC0 + FIB0) * CYC", "0 + time")},
        {f"cause{k}": pj.Hazard("(FVC0 + FIB0) * CYC + shared(y)", status=k) for k in (1, 2)},
    )


def paquid(folder):
    table = pd.read_csv(folder / "paquid.csv").query("age_init < agedem")
    names = {"id": "ID", "time": "age", "follow_up": "agedem", "status": "dem", "entry": "age_init"}
    return pj.JointModel(
        pj.Study(table, **names, censored=0, late_visits="drop"),
        {"y": pj.Marker("IST ~ age + I(age ** 2) + CEP", "age + I(age ** 2)")},
        {"dementia": pj.Hazard("CEP + male + value(y)", status=1)},
    )


def nafld(folder):
    visits, subjects = (pd.read_csv(folder / f"nafld_{t}.csv.gz") for t in ("visits", "subjects"))
    visits["t"] = visits["id"].map(subjects.set_index("id")["age"]) + visits["days"] / 365.25
    subjects["end"] = subjects["age"] + subjects["futime"] / 365.25
    names = {"id": "id", "time": "t", "follow_up": "end", "status": "status", "entry": "age"}
    outside = {"early_visits": "keep", "late_visits": "keep"}
    return pj.JointModel(
        pj.Study(visits, subjects, **names, censored=0, **outside),
        {"y": pj.Marker("log(hdl) ~ t + male", "t")},
        {"dead": pj.Hazard("male + dm + value(y)", status=1)},
    )


def far_origin(_):
    names = {"id": "id", "time": "year", "follow_up": "years", "status": "status"}
    return pj.JointModel(
        pj.Study(*pj.datasets.pbc(), **names, censored="alive"),
        {"y": pj.Marker("log(bili) ~ year", "I(year + 2000)")},
        {"event": pj.Hazard("age + drug + value(y)", status=["dead", "transplanted"])},
    )


def one_early_visit(_):
    study = simulate(400, visits=np.linspace(0, 2, 500))
    visits = study.visits.sample(400, random_state=0)
    return pj.JointModel(pj.Study(visits, study.subjects, **SIMULATED), LINE, WEIBULL)


def seconds(call, *arguments, **options):
    began = time.perf_counter()
    return call(*arguments, **options), time.perf_counter() - began


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else None
    studies = [far_origin, one_early_visit, *([scleroderma, paquid, nafld] if folder else [])]
    unit, rows = time_import(), {}
    far_origin(None).fit(progressbar=False)
    for study in studies:
        times, passed = [], 0
        for seed in range(5):
            model, reading = seconds(study, folder)
            fit, fitting = seconds(model.fit, random_seed=seed, progressbar=False)
            times.append((reading + fitting) / unit)
            passed += not fit.problems
        rows[study.__name__] = {
            "fit: median": np.median(times),
            "slowest": max(times),
            "passed": passed,
            "maximize": seconds(model.maximize)[1] / unit,
            "posterior_predictive": seconds(fit.posterior_predictive)[1] / unit,
            "associations": fit.params.filter(like="(y)").round(2).tolist(),
        }
    print(f"In imports of {unit:.1f} s, over five seeds")
    print(pd.DataFrame.from_dict(rows, orient="index").round(1).to_string())
