"""Do contrasts' intervals cover, and do leave-one-out scores agree with cross-validation?

python benchmarks/paper.py [coverage] [validation]
"""

import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import pmjoint as pj

sys.path.insert(0, str(Path(__file__).parents[1]))  # for the tests' independent simulator

from tests.studies import LINE, QUIET, SIMULATED, WEIBULL, by_hand, pbc_model
from tests.test_contrasts import by_brute_force


def coverage(trials=200, subjects=300):
    """The contrast is of x, at time 8, for three values of the other covariate."""
    w, covered = [-1.0, 0.0, 1.0], []
    truth = by_brute_force(w, 1, 1, 0, 8) - by_brute_force(w, 0, 0, 0, 8)
    warnings.simplefilter("ignore", pj.ConvergenceWarning)  # short chains serve for coverage
    for seed in range(trials):
        study = pj.Study(*by_hand(subjects, seed)[:2], **SIMULATED)
        fit = pj.JointModel(study, LINE, WEIBULL).fit(draws=500, **QUIET)
        found = fit.contrast({"x": [0, 1]}, times=8, subjects=pd.DataFrame({"w": w}), ci_prob=0.9)
        found = found.set_index(["quantity", "name"]).loc[truth.index]
        covered.append((found["lower"] < truth) & (truth < found["upper"]))
    return pd.DataFrame({"truth": truth, "90% coverage": np.mean(covered, axis=0)}).round(3)


def validation():
    model, window, rows = pbc_model("pbc_competing"), {"landmark": 2, "horizon": 6}, {}
    fit = model.fit(**QUIET)
    fit.score(**window)  # imports
    calls = {
        "apparent": lambda: fit.score(**window, leave_out=False),
        "leave-one-out": lambda: fit.score(**window),
        "10-fold": lambda: pj.cross_validate(model, **window, folds=10),
    }
    for name, call in calls.items():
        began = time.perf_counter()
        rows[name] = call()[["auc", "brier"]].assign(seconds=time.perf_counter() - began)
    return pd.concat(rows).round(4)


if __name__ == "__main__":
    for chosen in sys.argv[1:] or ["coverage", "validation"]:
        print(globals()[chosen]().to_string(), end="\n\n", flush=True)
