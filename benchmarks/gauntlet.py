"""Fit random studies at the defaults. Do intervals cover, and do the checks catch every miss?

python benchmarks/gauntlet.py [--studies 300] [--seeds 3 17] [--workers 1] [--timeout 120]
                              [--kind event_histories] [--out gauntlet.jsonl]
python benchmarks/gauntlet.py --report gauntlet.jsonl

Seeds that are already in the --out file are not fitted again.
"""

import argparse
import json
import multiprocessing
import subprocess
import sys
import time
import traceback
import warnings
from multiprocessing.connection import wait
from pathlib import Path

import pandas as pd
from gauntlet_studies import draw, kind_of
from scipy import stats

import pmjoint as pj

MISS = 4  # posterior sds between the mean and the truth
LEVELS = (0.5, 0.9, 0.95)


def build_model(case):
    options = dict(case.model)
    if isinstance(options.get("random_effects"), dict):
        options["random_effects"] = pj.LatentClasses(**options["random_effects"])
    if "horseshoe" in options:
        options["priors"] = {options.pop("horseshoe"): pj.Prior("Horseshoe")}
    return pj.JointModel(
        pj.Study(case.visits, case.subjects, events=case.events, **case.study),
        {name: pj.Marker(**keywords) for name, keywords in case.markers.items()},
        {name: pj.Hazard(**keywords) for name, keywords in case.hazards.items()},
        **options,
    )


def kind_of_parameter(case, row):
    variable, _, label = row.partition("[")
    owner, _, role = variable.partition("_")
    if owner in case.markers:
        return "marker coefficient" if role == "coef" else f"marker {role}"
    if owner in case.hazards and role != "coef":
        return f"baseline {role}"
    if owner in case.hazards:
        is_association = any(f"({name}" in label for name in case.markers)
        return "association" if is_association else "hazard covariate"
    return variable


def fit_case(case, seed):
    start = time.perf_counter()
    fit = build_model(case).fit(random_seed=seed, progressbar=False)
    seconds = time.perf_counter() - start
    # Summaries, since `fit.idata` would also compute every subject's effects.
    summaries = [fit.summary(kind="stats", ci_prob=level, ci_kind="eti") for level in LEVELS]
    parameters = {
        row: {
            "kind": kind_of_parameter(case, row),
            "truth": truth,
            "mean": summaries[0]["mean"][row],
            "sd": summaries[0]["sd"][row],
            **{
                f"{level:.0%}": bool(lower <= truth <= upper)
                for level, summary in zip(LEVELS, summaries, strict=True)
                for lower, upper in [summary.filter(like="eti").loc[row]]
            },
        }
        for row, truth in case.truth.items()
    }
    return {
        "outcome": "failed checks" if fit.problems else "passed",
        "seconds": seconds,
        "formulation": fit.formulation,
        "integration": str(fit.integration),
        "problems": [str(problem) for problem in fit.problems],
        "parameters": parameters,
    }


def warm_up():
    """Compile and import what any model needs, so that no study is charged for it."""
    visits, subjects = pj.datasets.pbc()
    study = pj.Study(
        visits, subjects, id="id", time="year", follow_up="years", status="status", censored="alive"
    )
    hazards = {"dead": "value(bili)", "transplanted": "value(bili)"}
    model = pj.JointModel(study, {"bili": "log(bili) ~ year"}, hazards)
    for formulation in ("marginal", "sampled"):
        model.fit(formulation, draws=100, random_seed=0, progressbar=False).summary()
    robust = {"bili": pj.Marker("log(bili) ~ year", family="student_t")}
    pj.JointModel(study, robust, hazards).maximize()


def serve(connection):
    warnings.simplefilter("ignore", pj.ConvergenceWarning)  # fit.problems says the same
    warm_up()
    connection.send("ready")
    while True:
        case, seed = connection.recv()
        try:
            connection.send(fit_case(case, seed))
        except Exception as error:
            message = f"{type(error).__name__}: {error}"
            connection.send(
                {"outcome": "error", "exception": message, "traceback": traceback.format_exc()}
            )


class Worker:
    """A process that fits one study at a time. It is replaced if it dies or overruns."""

    def __init__(self):
        self.process = None

    def start(self):
        context = multiprocessing.get_context("spawn")
        self.connection, remote = context.Pipe()
        self.process = context.Process(target=serve, args=(remote,))
        self.process.start()
        remote.close()
        self.connection.recv()

    def stop(self):
        if self.process is not None:
            self.process.kill()
            self.process.join()
            self.process = None

    def submit(self, seed):
        if self.process is None:
            self.start()
        case = draw(seed)
        effects = sum(row.startswith("re_sd") for row in case.truth)
        is_ordinary = len(case.subjects) <= 1000 and effects <= 6
        self.record = {"seed": seed, "traits": case.traits, "is_ordinary": is_ordinary}
        self.connection.send((case, seed))
        self.started = time.monotonic()

    def collect(self, timeout):
        """The study's record, or None while it may still run."""
        if self.connection.poll():
            try:
                return self.record | self.connection.recv()
            except (EOFError, ConnectionError):
                self.process.join()
                message = f"The worker died with exit code {self.process.exitcode}"
                self.stop()
                return self.record | {"outcome": "error", "exception": message}
        if time.monotonic() - self.started > timeout:
            self.stop()
            return self.record | {"outcome": "timeout", "seconds": timeout}
        return None


def run(seeds, n_workers, timeout):
    """Yield each study's record as it ends."""
    waiting = list(seeds)
    idle, busy = [Worker() for _ in range(n_workers)], []
    try:
        while waiting or busy:
            while waiting and idle:
                busy.append(idle.pop())
                busy[-1].submit(waiting.pop(0))
            wait([worker.connection for worker in busy], timeout=0.5)
            for worker in busy.copy():
                if record := worker.collect(timeout):
                    busy.remove(worker)
                    idle.append(worker)
                    yield record
    finally:
        for worker in idle + busy:
            worker.stop()


def time_import():
    """The unit of time that carries over between machines. The first try fills the disk cache."""
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", "import pymc, arviz, nutpie"], check=True)
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def print_coverage(table):
    covered = table[[f"{level:.0%}" for level in LEVELS]].astype(float)
    groups = {"all": table, "all, checks passed": table[table["passed"]]}
    groups |= dict(list(table.groupby("kind")))
    rows = {
        name: {"parameters": len(group), **covered.loc[group.index].mean()}
        | {"mean z": group["z"].mean(), "sd of z": group["z"].std()}
        for name, group in groups.items()
    }
    print("\nCoverage of central intervals, with z = (mean - truth) / sd")
    print(pd.DataFrame.from_dict(rows, orient="index").round(3).to_string())


def print_misses(table, traits):
    passed = table[table["passed"]]
    if passed.empty:
        return
    misses = passed[~(passed["z"].abs() <= MISS)]
    count, studies = misses["seed"].nunique(), passed["seed"].nunique()
    # Taking a study's parameters as independent and their posteriors as normal.
    chance = (1 - (1 - 2 * stats.norm.sf(MISS)) ** passed.groupby("seed").size()).sum()
    print(f"\nPassed, yet missed by over {MISS} sd: {count} of {studies} ({count / studies:.2%})")
    print(
        f"Chance gives {chance:.2f} ({chance / studies:.2%}), "
        f"and at most {stats.poisson.ppf(0.95, chance):.0f} in 95% of runs"
    )
    for seed, rows in misses.groupby("seed"):
        print(f"  seed {seed}: {traits[seed]}")
        for row in rows.itertuples():
            print(
                f"    {row.row}: truth {row.truth:.4g}, mean {row.mean:.4g}, sd {row.sd:.2g}, "
                f"z {row.z:.1f}, rank {row.rank:.4f}"
            )


def print_times(records):
    timed = [record for record in records if "seconds" in record]
    if not timed:
        return
    times = pd.DataFrame(timed)[["seconds", "import_seconds"]]
    times["imports"] = times["seconds"] / times.pop("import_seconds")
    quantiles = times.quantile([0.1, 0.5, 0.75, 0.9, 0.95, 0.99, 1]).rename(index="{:.0%}".format)
    print("\nTime to build and fit, with a timeout counted at its limit")
    print(quantiles.T.round(2).to_string())
    ended = times["imports"].where([record["outcome"] != "timeout" for record in timed])
    ordinary = ended[[record["is_ordinary"] for record in timed]]
    print(
        f"Of {len(ordinary)} with up to 1,000 subjects and six effects, "
        f"{(ordinary < 3).sum()} took under 3 imports, "
        f"and {(~(ordinary < 15)).sum()} took over 15 or were stopped."
    )
    print("\nThe slowest")
    for record in sorted(timed, key=lambda record: -record["seconds"])[:10]:
        method = record.get("formulation", record["outcome"])
        print(f"  seed {record['seed']}, {record['seconds']:.1f} s, {method}: {record['traits']}")


def print_failures(records):
    failures = [record for record in records if record["outcome"] != "passed"]
    if failures:
        print("\nErrors, timeouts and failed checks")
    for record in failures:
        print(f"  seed {record['seed']}, {record['outcome']}: {record['traits']}")
        for reason in record.get("problems", []):
            print(f"    {reason}")
        if "exception" in record:
            print(f"    {record['exception']}")


def report(records):
    records = sorted(records, key=lambda record: record["seed"])
    outcomes = [record["outcome"] for record in records]
    names = "passed", "failed checks", "timeout", "error"
    print(f"{len(records)} studies:", ", ".join(f"{outcomes.count(name)} {name}" for name in names))
    table = pd.DataFrame(
        {"seed": record["seed"], "passed": record["outcome"] == "passed", "row": row, **estimate}
        for record in records
        for row, estimate in record.get("parameters", {}).items()
    )
    if not table.empty:
        table["z"] = (table["mean"] - table["truth"]) / table["sd"]
        print_coverage(table)
        print_misses(table, {record["seed"]: record["traits"] for record in records})
    print_times(records)
    print_failures(records)


def read_records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--studies", type=int, default=300, help="fit seeds 0 to this less 1")
    parser.add_argument("--seeds", type=int, nargs="+", help="fit these seeds instead")
    parser.add_argument("--kind", help="fit only those of this kind, such as event_histories")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=120, help="seconds for each study")
    parser.add_argument("--out", type=Path, help="append to this file, and resume from it")
    parser.add_argument("--report", type=Path, help="only print the report of this file")
    arguments = parser.parse_args()
    if arguments.report:
        report(read_records(arguments.report))
        return

    out = arguments.out
    records = read_records(out) if out and out.exists() else []
    done = {record["seed"] for record in records}
    seeds = sorted(set(arguments.seeds or range(arguments.studies)) - done)
    seeds = [seed for seed in seeds if arguments.kind in (None, kind_of(seed).__name__)]
    import_seconds = time_import() if seeds else None
    for record in run(seeds, arguments.workers, arguments.timeout):
        records.append(record | {"import_seconds": import_seconds})
        if out:
            with out.open("a") as file:
                print(json.dumps(records[-1]), file=file)
        seconds = f", {record['seconds']:.1f} s" if "seconds" in record else ""
        print(f"seed {record['seed']}: {record['outcome']}{seconds}", file=sys.stderr)
    report(records)


if __name__ == "__main__":
    main()
