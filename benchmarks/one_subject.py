"""Times every call that answers for one subject, in imports, over models of many kinds.

    python benchmarks/one_subject.py [readmission.csv] [--model=pbc_value]

The file is `readmission` from R's frailtypack, which is not ours to ship. Each figure is the
slowest of five subjects, in a process that has made the call before.
"""

import sys
import tempfile
import time
from pathlib import Path

import matplotlib.pyplot as plt
import models
import numpy as np
import pandas as pd
from gauntlet import time_import

import pmjoint as pj

sys.path.insert(0, str(Path(__file__).parents[1]))  # for the tests' independent simulator

from tests.histories import WORLDS

NAMED = ("pbc_competing", "pbc_three", "pbc_binary", "pbc_student", "pbc_square", "pbc_spline")
NAMED += ("pbc_five", "recurrent1000", "illness1000")


def named(name):
    with tempfile.TemporaryDirectory() as folder:
        models.write(name, Path(folder))
        return models.load(name, Path(folder))


def simulated(name):
    world = WORLDS[name]
    return world.model(*world.tables(400, 0), **{"resume": "resume"} if name == "stays" else {})


def readmission(path):
    rows = pd.read_csv(path)
    status = np.select([rows["event"] == 1, rows["death"] == 1], ["hosp", "dead"], "none")
    names = {"id": "id", "time": "t", "start": "t.start", "follow_up": "t.stop", "status": "status"}
    formula = "chemo + sex + dukes + frailty(hosp)"
    again = pj.Hazard(f"{formula} + C(minimum(count(hosp), 3))", recurrent=True, clock="gap")
    study = pj.Study(None, rows.assign(status=status), **names, censored="none")
    return pj.JointModel(study, {}, {"hosp": again, "dead": formula})


def slowest_calls(model):
    fit, study, seconds = model.fit(**models.QUIET), model.study, {}
    end, graph = model._bound.records.outcomes.end, model._design.graph
    landmark, times = 0.3 * end.max(), end.max() * np.array([0.4, 0.6, 0.8])
    calls = {"predict_risk": {"times": times}, "plot_prediction": {"horizon": times[-1]}}
    for name, is_defined in (
        ("predict_state", not graph.is_recurrent.all()),
        ("predict_count", graph.is_recurrent.any()),
        ("predict_marker", bool(model.markers)),
    ):
        calls |= {name: {"times": times}} if is_defined else {}
    for position, subject in enumerate(study.ids[end > landmark][:6]):
        own = study.select([subject])
        tables = {"visits": own.visits, "subjects": own.subjects, "events": own.events}
        for name, when in calls.items():
            began = time.perf_counter()
            getattr(fit, name)(**tables, landmark=landmark, **when)
            if position:
                seconds[name] = max(seconds.get(name, 0), time.perf_counter() - began)
            plt.close("all")
    return pd.Series(seconds)


if __name__ == "__main__":
    plt.switch_backend("agg")
    every = {name: (named, name) for name in NAMED} | {name: (simulated, name) for name in WORLDS}
    every |= {Path(x).stem: (readmission, x) for x in sys.argv[1:] if not x.startswith("--")}
    chosen = [x.partition("=")[2] for x in sys.argv[1:] if x.startswith("--model=")]
    unit, rows = time_import(), {}
    for name in chosen or every:
        make, argument = every[name]
        rows[name] = slowest_calls(make(argument)) / unit
        print(name, rows[name].round(3).to_dict(), file=sys.stderr, flush=True)
    print(f"An import takes {unit:.2f} s.\n{pd.DataFrame(rows).T.round(3).to_string(na_rep='')}")
