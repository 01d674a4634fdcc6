"""Prints the speed tables, beside JMbayes2 and FastJM where R has them.

    python benchmarks/speed.py [fits] [risks] [large] [waits] [shapes] [--no-peers] [--openmp]
                               [--model=pbc_value]

Every figure comes from a fresh process. With the peers, the whole takes about half an hour.
JMbayes2 gets one thread a chain, its best case. `--openmp` leaves it its default.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent
COMPARED = ("pbc_value", "pbc_competing", "pbc_three", "pbc_binary", "pbc_square", "sim5000")
COMPARED += ("recurrent1000", "illness1000")


def run(*command, **environment):
    """Return the JSON that a command prints last, and the seconds from its start to its exit."""
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"} | environment
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    began = time.perf_counter()
    done = subprocess.run(
        list(map(str, command)), env=environment, stdout=subprocess.PIPE, text=True, check=True
    )
    return {"seconds": time.perf_counter() - began} | json.loads(
        ["{}", *done.stdout.splitlines()][-1]
    )


def ours(job, name, *more, repeats=1, **environment):
    """Return the run of median time."""
    run(sys.executable, HERE / "job.py", "write", name, FOLDER)
    runs = [
        run(sys.executable, HERE / "job.py", job, name, FOLDER, *more, **environment)
        for _ in range(repeats)
    ]
    return sorted(runs, key=lambda each: each["seconds"])[repeats // 2]


@cache
def peer(package, name):
    if "--no-peers" in sys.argv or not shutil.which("Rscript"):
        return None
    if subprocess.run(["Rscript", "-e", f"library({package})"], capture_output=True).returncode:
        return None
    # With more threads than cores, the chains of JMbayes2 hold each other up.
    threads = {} if "--openmp" in sys.argv else {"OMP_NUM_THREADS": "1"}
    return run("Rscript", HERE / "peers.R", name, FOLDER, **threads)


def text(cell):
    if not isinstance(cell, float):
        return str(cell)
    return f"{cell:.3g}" if cell < 100 else f"{cell:,.0f}"


def row(*cells, header=False):
    print("|", " | ".join(map(text, cells)), "|", flush=True)
    if header:
        print("|" + " --- |" * len(cells))


STAGES = ("seconds", "import", "other", "sampling", "ESS", "R-hat", "divergences", "GB")


def stages(fit):
    return [
        *(fit[k] for k in ("seconds", "import", "other", "sampling", "ess")),
        f"{fit['rhat']:.3f}",
        fit["divergences"],
        fit["gb"],
    ]


def fits():
    header = ["model", "seconds", "range", "lowest ESS", "passed", "from starting Python"]
    row(*header, "JMbayes2: seconds, ESS", "to ESS 1,000", "times faster", header=True)
    chosen = [each.removeprefix("--model=") for each in sys.argv if each.startswith("--model=")]
    for name in chosen or COMPARED:
        again, fresh = ours("refit", name), ours("fit", name, "auto")
        other, (least, _, median, _, most), beside = peer("JMbayes2", name), again["each"], [""] * 3
        if other:
            aimed = other["seconds"] + other["sampling"] * (1000 / other["ess"] - 1)
            beside = [f"{other['seconds']:.0f}, {other['ess']:.0f}", aimed, aimed / median]
        spread = f"{least:.2f} to {most:.2f}"
        row(
            name, median, spread, again["ess"], f"{again['passed']} of 5", fresh["seconds"], *beside
        )


def risks():
    times, other = ours("predict", "pbc_competing"), peer("JMbayes2", "pbc_competing")
    row(
        "predict_risk: 100 subjects",
        "10,000",
        "100,000",
        "GB",
        "JMbayes2, 100",
        "times faster",
        header=True,
    )
    beside = [other["predicting"] * 1.0, other["predicting"] / times["100"]] if other else ["", ""]
    row(times["100"], times["10000"], times["100000"], times["gb"], *beside)


def large():
    row("work", "seconds", "GB", "result", "FastJM seconds", "times faster", header=True)
    for job, name in [
        ("maximize", "shared100000"),
        ("fit", "shared100000"),
        ("maximize", "shared1000000"),
    ]:
        result = ours(job, name, *["auto"] * (job == "fit"))
        outcome = (
            f"ESS {result['ess']:,.0f}, R-hat {result['rhat']:.3f}"
            if job == "fit"
            else ["not converged", "converged"][result["converged"]]
        )
        other = peer("FastJM", name) if name == "shared100000" else None
        beside = (
            [other["seconds"] * 1.0, other["seconds"] / result["seconds"]] if other else ["", ""]
        )
        row(f"{job}, {int(name[6:]):,} subjects", result["seconds"], result["gb"], outcome, *beside)


def waits():
    unit = sorted(
        run(sys.executable, "-c", "import pymc, arviz, nutpie")["seconds"] for _ in range(5)
    )[2]
    row("wait until sampling starts", "seconds", f"in imports of PyMC ({unit:.2f} s)", header=True)
    figures = ours("waits", "pbc_competing", NUMBA_CACHE_DIR=str(FOLDER / "empty"))
    for what in list(figures)[1:-1]:
        row(what, figures[what], figures[what] / unit)


def shapes():
    row("model", "formulation", *STAGES, header=True)
    for name in ("pbc_spline", "pbc_three_competing", "many_visits", "many_covariates", "pbc_five"):
        fit = ours("fit", name, "auto")
        row(name, fit["used"], *stages(fit))


if __name__ == "__main__":
    tables = {table.__name__: table for table in (fits, risks, large, waits, shapes)}
    with tempfile.TemporaryDirectory() as folder:
        FOLDER = Path(folder)
        ours("maximize", "pbc_binary")  # fills the disk cache
        for chosen in [name for name in sys.argv[1:] if not name.startswith("-")] or tables:
            tables[chosen]()
            print()
