"""Event histories: the accuracy of predictions, informative visits, and cost by number of events.

python benchmarks/histories.py [predictions] [visits] [events]
"""

import sys
import time
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import pmjoint as pj

sys.path.insert(0, str(Path(__file__).parents[1]))  # for the tests' independent simulator

from tests.histories import DEAD, FLARE, NAMES, VISIT, WORLDS, World
from tests.studies import LINE, QUIET, pbc_model
from tests.test_history_prediction import compare


def predictions(batches=4, paths=1_000_000):
    rows = {}
    for name, world in WORLDS.items():
        found = [list(compare(world, paths, seed)) for seed in range(batches)]
        errors, noises = (np.array([[each[i] for each in one] for one in found]) for i in (1, 2))
        kinds = np.array([each[0].split()[0] for each in found[0]])
        for kind in dict.fromkeys(kinds):
            rows[name, kind] = {
                "largest error": np.abs(errors.mean(axis=0)[kinds == kind]).max(),
                "largest standard error": noises[0, kinds == kind].max() / np.sqrt(batches),
            }
    return pd.DataFrame.from_dict(rows, orient="index").round(4)


def visits(studies=40, subjects=1000):
    """Patients come in more often when their marker is high."""
    world = World({"visit": replace(VISIT, log_rate=-2.2, value=0.8), "dead": DEAD})
    errors = []
    for seed in range(studies):
        tables = world.tables(subjects, seed)
        model = world.model(*tables)
        ignoring = pj.JointModel(model.study, LINE, {"dead": model.hazards["dead"]})
        both = {"ignoring them": ignoring, "modelling them": model}
        errors.append(
            pd.concat({k: m.maximize().params - pd.Series(world.truth) for k, m in both.items()})
        )
    errors = pd.DataFrame(errors)
    table = errors.mean().unstack(0).assign(truth=pd.Series(world.truth))
    return table.assign(**{"standard error": errors.sem()["modelling them"]}).dropna().round(3)


def events(subjects=500):
    rows = {}
    pbc_model("pbc_value").fit(**QUIET)  # loads the kernel
    for mean in (2, 12, 50, 200):
        flare = replace(FLARE, log_rate=np.log(mean / 9), shape=1.0, value=0.1)
        world = World({"flare": flare, "dead": replace(DEAD, frailty=0.5)})
        visits, table, listed = world.tables(subjects, 0)
        began = time.perf_counter()
        study = pj.Study(visits, table, events=listed, **NAMES)
        fit = pj.JointModel(study, LINE, world.hazards("spline")).fit(**QUIET)
        seconds = time.perf_counter() - began
        tracemalloc.start()
        pj.JointModel(study, LINE, world.hazards("spline")).maximize()
        megabytes = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        print(mean, f"{seconds:.1f} s, {megabytes:.0f} MB", file=sys.stderr, flush=True)
        rows[mean] = {
            "events a subject": len(listed) / subjects,
            "most": listed["id"].value_counts().max(),
            "seconds": seconds,
            "MB": megabytes,
            "checks": " ".join(fit.problems) or "passed",
        }
    return pd.DataFrame.from_dict(rows, orient="index").round(1)


if __name__ == "__main__":
    for chosen in sys.argv[1:] or ["predictions", "visits", "events"]:
        print(globals()[chosen]().to_string(), end="\n\n", flush=True)
