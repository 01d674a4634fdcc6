"""Times the built PyMC model of pbc_competing to a bulk ESS of 1,000, compilation included.

Each way runs in a new process with an empty PyTensor cache, then again in that process, and then
in another process with the cache that it left. `--divergences` instead runs `pm.sample` at its
defaults on each benchmark model, in both formulations.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
from gauntlet import time_import
from models import load, write

import pmjoint as pj

WAYS = ("pm.sample", "fit(pymc_model=)")


def run(way, name="pbc_competing", formulation="marginal"):
    import pymc as pm

    with tempfile.TemporaryDirectory() as folder:
        write(name, Path(folder))
        began, model = time.perf_counter(), load(name, Path(folder))
    built = model.build(formulation)
    if way == "pm.sample":
        fit = pj.Fit(model, pm.sample(model=built, random_seed=1, progressbar=False))
    else:
        fit = model.fit(pymc_model=built, random_seed=1, progressbar=False)
    summary = fit.summary()
    return {
        "seconds": time.perf_counter() - began,
        "ESS": summary["ess_bulk"].filter(regex=r"_coef\[|^re_|_sigma").min(),
        "checks": " ".join(fit.problems) or "passed",
    }


def in_new_process(way, repeats, cache):
    command = [sys.executable, __file__, way, str(repeats)]
    environment = os.environ | {"PYTENSOR_FLAGS": f"base_compiledir={cache}"}
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE).stdout)


if sys.argv[1:2] == ["--divergences"]:
    for name in sys.argv[2:] or [
        "pbc_value",
        "pbc_competing",
        "pbc_three",
        "pbc_binary",
        "sim5000",
    ]:
        for formulation in ("marginal", "sampled"):
            print(name, formulation, run("pm.sample", name, formulation), flush=True)
elif sys.argv[1:]:
    print(json.dumps([run(sys.argv[1]) for _ in range(int(sys.argv[2]))]))
else:
    unit, rows = time_import(), {}
    for way in WAYS:
        with tempfile.TemporaryDirectory() as cache:
            runs = in_new_process(way, 2, cache) + in_new_process(way, 1, cache)
        for when, found in zip(("first", "repeated", "new process"), runs, strict=True):
            rows[way, when] = found | {"imports": found["seconds"] / unit}
    print(pd.DataFrame.from_dict(rows, orient="index").round(1).to_string())
