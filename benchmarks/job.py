"""Runs one timed job in a fresh process, and prints its figures as JSON. `speed.py` calls it."""

import json
import resource
import statistics
import sys
import time
from pathlib import Path

began = time.perf_counter()

import models  # noqa: E402

import pmjoint as pj  # noqa: E402


def timed(function, *args, **options):
    start = time.perf_counter()
    return function(*args, **options), time.perf_counter() - start


def fit(name, folder):
    return {"passed": not models.load(name, folder).fit(**models.QUIET).problems}


def refit(name, folder, seeds):
    """Time some seeds in a process that has fitted before, from the files to a checked fit."""
    models.write("pbc_binary", folder)
    models.load("pbc_binary", folder).fit(**models.QUIET)
    seconds, sizes, passed = [], [], 0
    for seed in range(2, 2 + int(seeds)):
        options = models.QUIET | {"random_seed": seed}
        result, taken = timed(lambda options=options: models.load(name, folder).fit(**options))
        checks = result._posterior.diagnostics
        sizes.append(checks.ess[["_baseline" not in row for row in checks.rows]].min())
        seconds.append(taken * max(1000 / sizes[-1], 1))
        passed += not result.problems
        del result, checks  # lest two fits count in the peak of memory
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
        "the first Student-t marker or curve": wait(lambda: models.load("pbc_student", folder)),
    }


def predict(name, folder):
    result = models.load(name, folder).fit(**models.QUIET)
    visits, subjects = pj.datasets.pbc()
    subjects = subjects[subjects["years"] > 5].drop(columns=["years", "status"])[:100]
    visits, figures = visits[visits["id"].isin(subjects["id"])], {}
    question, each = {"landmark": 5, "times": [6, 8, 10]}, []
    for subject in subjects["id"][:21]:
        tables = [table[table["id"] == subject] for table in (visits, subjects)]
        each.append(timed(result.predict_risk, *tables, **question)[1])
    figures["predict_risk, one subject"] = statistics.median(each)
    for copies, draws in ((1, 2000), (100, 2000), (1000, 200)):
        tables = [t.loc[t.index.repeat(copies)] for t in (visits, subjects)]
        tables = [t.assign(id=t["id"] + 1000 * t.groupby(level=0).cumcount()) for t in tables]
        seconds = timed(result.predict_risk, *tables, **question, draws=draws)[1]
        figures[f"predict_risk, {100 * copies:,} subjects, {draws:,} draws"] = seconds
    return figures


def loo(name, folder):
    result = models.load(name, folder).fit(**models.QUIET)
    return {f"loo, {len(result.model.study):,} subjects": timed(result.loo)[1]}


if __name__ == "__main__":
    job, name, folder, *more = sys.argv[1:]
    if job == "write":
        sys.exit(models.write(name, Path(folder)))
    jobs = {each.__name__: each for each in (fit, refit, maximize, waits, predict, loo)}
    figures = jobs[job](name, Path(folder), *more)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e9 if sys.platform == "darwin" else 1e6
    )
    print(json.dumps(figures | {"gb": peak}))
