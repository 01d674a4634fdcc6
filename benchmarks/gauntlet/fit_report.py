"""Reports the fits: do intervals cover the parameters, and do the checks catch every miss?"""

import pandas as pd
from scipy import stats

from .fits import LEVELS

MISS = 4  # posterior sds between the mean and the truth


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
                f"z {row.z:.1f}"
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


def report_fits(records):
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
