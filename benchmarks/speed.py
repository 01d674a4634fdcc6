"""Prints the speed tables, beside JMbayes2 and FastJM where R has them.

    python benchmarks/speed.py [fits] [shapes] [large] [calls] [waits] [--no-peers] [--openmp]
                               [--model=pbc_value] [--heart-valve=FILE]

Every figure comes from a fresh process. With the peers, the whole takes about half an hour.
JMbayes2 gets one thread a chain, its best case. `--openmp` leaves it its default.
FILE is joineRML's `heart.valve` as CSV, which adds a row to the shapes.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent
COMPARED = ("pbc_value", "pbc_competing", "pbc_three", "pbc_binary", "pbc_square", "sim5000")
COMPARED += ("recurrent1000", "illness1000")
SHAPES = ("sparse", "pbc_student", "binary_visits", "eight_markers", "pbc_five")
SHAPES += ("pbc_spline", "many_visits", "many_covariates")


def run(*command, **environment):
    """Return the JSON that a command prints last, and the seconds from its start to its exit."""
    environment = os.environ | environment
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    began = time.perf_counter()
    done = subprocess.run(
        list(map(str, command)), env=environment, stdout=subprocess.PIPE, text=True, check=True
    )
    return {"seconds": time.perf_counter() - began} | json.loads(
        ["{}", *done.stdout.splitlines()][-1]
    )


def ours(job, name, *more, **environment):
    run(sys.executable, HERE / "job.py", "write", name, FOLDER)
    return run(sys.executable, HERE / "job.py", job, name, FOLDER, *more, **environment)


@cache
def peer(package, name):
    if "--no-peers" in sys.argv or not shutil.which("Rscript"):
        return None
    if subprocess.run(["Rscript", "-e", f"library({package})"], capture_output=True).returncode:
        return None
    # With more threads than cores, the chains of JMbayes2 hold each other up.
    threads = (
        {} if "--openmp" in sys.argv else {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    )
    return run("Rscript", HERE / "peers.R", name, FOLDER, **threads)


def text(cell):
    if not isinstance(cell, float):
        return str(cell)
    return f"{cell:.3g}" if cell < 100 else f"{cell:,.0f}"


def row(*cells, header=False):
    print("|", " | ".join(map(text, cells)), "|", flush=True)
    if header:
        print("|" + " --- |" * len(cells))


@cache
def one_import():
    command = sys.executable, "-c", "import pymc, arviz, nutpie"
    return statistics.median(run(*command)["seconds"] for _ in range(5))


def option(name):
    return [each.partition("=")[2] for each in sys.argv if each.startswith(f"--{name}=")]


def chosen(names):
    return option("model") or names


def over_seeds(figures, unit=1.0):
    """Return the median time and its range, the lowest ESS, and how many passed their checks."""
    times = [each / unit for each in figures["each"]]
    spread, passed = f"{text(min(times))} to {text(max(times))}", figures["passed"]
    return statistics.median(times), spread, figures["ess"], f"{passed} of {len(times)}"


def fits():
    header = ["model", "seconds", "range", "lowest ESS", "passed", "from starting Python"]
    row(*header, "JMbayes2: seconds, ESS", "to ESS 1,000", "times faster", header=True)
    for name in chosen(COMPARED):
        again, fresh = over_seeds(ours("refit", name, 5)), ours("fit", name)
        other, beside = peer("JMbayes2", name), [""] * 3
        if other:
            aimed = other["seconds"] + other["sampling"] * (1000 / other["ess"] - 1)
            beside = [f"{other['seconds']:.0f}, {other['ess']:.0f}", aimed, aimed / again[0]]
        row(name, *again, fresh["seconds"], *beside)


def in_imports(names, seeds):
    unit = f"imports of {one_import():.2f} s"
    row("model", unit, "range", "lowest ESS", "passed", "GB", header=True)
    for name in chosen(names):
        figures = ours("refit", name, seeds(name))
        row(name, *over_seeds(figures, one_import()), figures["gb"])


def shapes():
    for path in (real := option("heart-valve")):
        shutil.copy(path, FOLDER / "heart_valve_visits.csv")
    in_imports(("heart_valve", *SHAPES) if real else SHAPES, lambda _: 3)


def large():
    in_imports(["sim10000", "sim100000", "sim1000000"], lambda name: 1 if "1000000" in name else 3)
    if other := peer("FastJM", "shared100000"):
        seconds = ours("maximize", "shared100000")["seconds"]
        print(f"\nmaximize, shared100000: {seconds:.1f} s. FastJM: {other['seconds']:.0f} s.")


def calls():
    row("call", "seconds", f"imports of {one_import():.2f} s", header=True)
    figures = ours("predict", "pbc_competing") | ours("loo", "sim30000")
    if other := peer("JMbayes2", "pbc_competing"):
        figures["JMbayes2's predict, 100 subjects"] = other["predicting"] * 1.0
    for what in (key for key in figures if key not in ("seconds", "gb")):
        row(what, figures[what], figures[what] / one_import())


def waits():
    row("wait until sampling starts", "seconds", f"imports of {one_import():.2f} s", header=True)
    figures = ours("waits", "pbc_competing", NUMBA_CACHE_DIR=str(FOLDER / "empty"))
    for what in list(figures)[1:-1]:
        row(what, figures[what], figures[what] / one_import())


if __name__ == "__main__":
    tables = {table.__name__: table for table in (fits, shapes, large, calls, waits)}
    with tempfile.TemporaryDirectory() as folder:
        FOLDER = Path(folder)
        for name in ("pbc_binary", "pbc_student"):
            ours("maximize", name)  # fills the disk cache
        for table in [name for name in sys.argv[1:] if not name.startswith("-")] or tables:
            tables[table]()
            print()
