"""Runs one timed job in a fresh process, and prints its figures as JSON. `speed.py` calls it."""

import json
import resource
import sys
import time
from pathlib import Path

began = time.perf_counter()

import models  # noqa: E402

import pmjoint as pj  # noqa: E402
from pmjoint._inference import nuts  # noqa: E402


def timed(function, *args, **options):
    start = time.perf_counter()
    return function(*args, **options), time.perf_counter() - start


def fit(name, folder, formulation):
    nuts.library()  # as `fit` does; here, so that it counts as import time
    imported = time.perf_counter() - began
    result = models.load(name, folder).fit(formulation, **models.QUIET)
    checks, sampling = result._posterior.diagnostics, result._tree.attrs["sampling_seconds"]
    main = ["_baseline" not in row for row in checks.rows]
    return {
        "used": result.formulation,
        "import": imported,
        "other": time.perf_counter() - began - imported - sampling,
        "sampling": sampling,
        "ess": checks.ess[main].min(),
        "rhat": checks.rhat.max(),
        "divergences": checks.divergences,
    }


def refit(name, folder):
    """Time five seeds in a process that has fitted before, from the files to a checked fit."""
    models.load(name, folder).fit(**models.QUIET)
    seconds, sizes, passed = [], [], 0
    for seed in range(2, 7):
        options = models.QUIET | {"random_seed": seed}
        result, taken = timed(lambda options=options: models.load(name, folder).fit(**options))
        checks = result._posterior.diagnostics
        sizes.append(checks.ess[["_baseline" not in row for row in checks.rows]].min())
        seconds.append(taken * max(1000 / sizes[-1], 1))
        passed += not result.problems
    return {"each": sorted(seconds), "ess": min(sizes), "passed": passed}


def maximize(name, folder):
    return {"converged": bool(models.load(name, folder).maximize().converged)}


def waits(name, folder):
    """Time the wait until the sampler starts."""
    import nutpie

    class Started(Exception):
        pass

    def stop(*args, **options):
        raise Started

    def wait(make, since=None):
        since = since or time.perf_counter()
        try:
            make().fit(**models.QUIET)
        except Started:
            return time.perf_counter() - since

    nutpie.sample = stop
    first, model = wait(lambda: models.load(name, folder), began), models.load(name, folder)
    hazards = dict.fromkeys(model.hazards, "ns(age, 2) + sex + value(bili) + slope(bili)")
    return {
        "first fit after installing": first,
        "a changed formula": wait(lambda: pj.JointModel(model.study, model.markers, hazards)),
        "the same model on new data": wait(
            lambda: model.with_study(model.study.select(model.study.ids[20:]))
        ),
    }


def predict(name, folder):
    result = models.load(name, folder).fit(**models.QUIET)
    visits, subjects = pj.datasets.pbc()
    subjects = subjects[subjects["years"] > 5].drop(columns=["years", "status"])[:100]
    visits, figures = visits[visits["id"].isin(subjects["id"])], {}
    for copies in (1, 100, 1000):
        tables = [t.loc[t.index.repeat(copies)] for t in (visits, subjects)]
        tables = [t.assign(id=t["id"] + 1000 * t.groupby(level=0).cumcount()) for t in tables]
        figures[100 * copies] = timed(
            result.predict_risk, *tables, landmark=5, times=[6, 8, 10], draws=200
        )[1]
    return figures


if __name__ == "__main__":
    job, name, folder, *more = sys.argv[1:]
    if job == "write":
        sys.exit(models.write(name, Path(folder)))
    figures = {
        "fit": fit,
        "refit": refit,
        "maximize": maximize,
        "waits": waits,
        "predict": predict,
    }[job](name, Path(folder), *more)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e9 if sys.platform == "darwin" else 1e6
    )
    print(json.dumps(figures | {"gb": peak}))
