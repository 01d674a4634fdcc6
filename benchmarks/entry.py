"""Shows the bias from ignoring delayed entry, in 100 studies of 1,000 subjects."""

import pandas as pd
from models import LINE, SIMULATED, TRUTH, WEIBULL, simulate

import pmjoint as pj

errors = []
for seed in range(100):
    # Entry is uniform over the first 80% of planned follow-up, and earlier visits never happened.
    study = simulate(1000, seed, entry=0.8)
    visits, subjects = study.visits, study.subjects
    visits = visits[visits["t"] >= visits["id"].map(subjects.set_index("id")["entry"])]
    studies = {
        "corrected": pj.Study(visits, subjects, entry="entry", **SIMULATED),
        "ignored": pj.Study(visits, subjects, **SIMULATED),
    }
    estimates = {
        name: pj.JointModel(each, LINE, WEIBULL, population="origin").maximize().params
        for name, each in studies.items()
    }
    errors.append(pd.DataFrame(estimates).sub(pd.Series(TRUTH), axis=0))
print(pd.concat(errors).groupby(level=0, sort=False).agg(["mean", "sem"]).round(3).to_string())
