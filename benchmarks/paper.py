"""Do leave-one-out scores agree with cross-validation?

python benchmarks/paper.py
"""

import sys
import time
from pathlib import Path

import pandas as pd

import pmjoint as pj

sys.path.insert(0, str(Path(__file__).parents[1]))  # for the tests' models

from tests.studies import QUIET, pbc_model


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
    print(validation().to_string())
