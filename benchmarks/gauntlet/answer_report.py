"""Reports the answers: their coverage, misses, refusals and times, and the predictive check."""

from collections import Counter

import numpy as np
import pandas as pd

from .fit_report import MISS
from .fits import LEVELS

MOST_LISTED = 4  # misses of one call
ROUNDING = 1e-12  # an answer with a smaller sd than this is certain


def table_of_rows(records):
    """A row for each number that was judged, with z = (mean - truth) / sd.

    That sd includes the truth's own error. An answer that is certain, such as no effect through a
    path that the model lacks, can miss, but has no interval to judge.
    """
    table = pd.DataFrame(
        {"seed": record["seed"], "call": number, "method": call["method"], "about": call["about"]}
        | {"kind": f"{call['kind']}: {row['quantity']}"}
        | row
        for record in records
        for number, call in enumerate(record["calls"])
        for row in call.get("rows", [])
    )
    if table.empty:
        return table
    table["z"] = (table["mean"] - table["truth"]) / np.hypot(table["sd"], table["error"])
    table["is_miss"] = ~(table["z"].abs() <= MISS)  # so a missing value is one
    # Rounding is larger where two large markers cancel, and then the truth's error says how large.
    cancels = (table["truth"].abs() <= table["error"]) & (table["sd"] <= table["error"] / 100)
    table["is_certain"] = (table["sd"] <= ROUNDING) | cancels
    return table


def summarise(rows):
    uncertain = rows[~rows["is_certain"]]
    coverage = {
        f"{level:.0%}": ((uncertain["rank"] - 0.5).abs() <= level / 2).mean() for level in LEVELS
    }
    return {
        "studies": rows["seed"].nunique(),
        "answers": len(rows),
        "certain": rows["is_certain"].sum(),
        **coverage,
        "mean z": uncertain["z"].mean(),
        "sd of z": uncertain["z"].std(),
        "missed": rows["is_miss"].mean(),
        "error / sd": (uncertain["error"] / uncertain["sd"]).quantile(0.99),
    }


def print_coverage(table):
    summaries = {kind: summarise(rows) for kind, rows in table.groupby("kind")}
    print("\nCoverage of central intervals, with z = (mean - truth) / sd")
    print(pd.DataFrame.from_dict(summaries, orient="index").round(3).to_string())
    print(
        f"'missed' is the share with |z| over {MISS}, and 'error / sd' the 99th percentile of the\n"
        "truth's own error over the posterior sd. A study's answers share its parameters, so the\n"
        "number of studies sets the precision. 'levels' are those of a contrast for one profile.\n"
        "A score is compared with that of the same subjects uncensored, so it should cover more\n"
        "often than its level. A subject's marker has a skewed prediction under a log link."
    )


def print_misses(table, traits):
    misses = table[table["is_miss"]]
    print(
        f"\nMissed by over {MISS} sd: {len(misses)} of {len(table)} answers "
        f"({len(misses) / len(table):.2%}), in {misses['seed'].nunique()} studies. "
        "A rank is the share of draws below the truth."
    )
    for seed, of_study in misses.groupby("seed"):
        print(f"  seed {seed}: {traits[seed]}")
        for _, rows in of_study.groupby("call"):
            print(f"    {rows['method'].iloc[0]}, {rows['about'].iloc[0]}: {len(rows)} missed")
            worst = rows.sort_values("z", key=abs, ascending=False, na_position="first")
            for row in worst[:MOST_LISTED].itertuples():
                who = f" for {row.who}" if row.who else ""
                print(
                    f"      {row.quantity} {row.name}{who} at {row.time:.4g}: "
                    f"truth {row.truth:.4g} ± {row.error:.1g}, mean {row.mean:.4g}, "
                    f"sd {row.sd:.2g}, z {row.z:.1f}, rank {row.rank:.4f}"
                )


def print_calls(records):
    table = pd.DataFrame(
        {
            "call": f"{call['kind']}: {call['method']}",
            "outcome": call["outcome"],
            "imports": call.get("seconds", np.nan) / record["import_seconds"],
            "warned": any(each.startswith("Convergence") for each in call.get("warnings", [])),
        }
        for record in records
        for call in record["calls"]
    )
    if table.empty:
        return
    summaries = {
        name: {"calls": len(rows)}
        | {each: (rows["outcome"] == each).sum() for each in ("refused", "error", "timeout")}
        | {"ConvergenceWarning": rows["warned"].sum()}
        | {f"{q:.0%}": rows["imports"].quantile(q) for q in (0.5, 0.9, 1)}
        for name, rows in table.groupby("call")
    }
    print("\nCalls, and percentiles of their times in imports, with a timeout counted at its limit")
    print(pd.DataFrame.from_dict(summaries, orient="index").round(3).to_string())
    seconds = pd.Series([record.get("truth_seconds") for record in records], dtype=float)
    print(f"The truth took a median of {seconds.median():.1f} s, and at most {seconds.max():.1f}.")


def print_troubles(records):
    lines = []
    for record in records:
        if record["outcome"] in ("timeout", "error"):
            lines.append(f"seed {record['seed']}, fit, {record['outcome']}: nothing was asked")
        for call in record["calls"]:
            name = f"seed {record['seed']}, {call['method']} {call['about']}".strip()
            if call["outcome"] != "answered":
                reason = call.get("exception", "later calls were not made")
                lines.append(f"{name}, {call['outcome']}: {reason}")
            lines += [f"{name}, {warning}" for warning in call.get("warnings", [])]
    if lines:
        print("\nRefusals, errors, timeouts and warnings", *lines, sep="\n  ")
    calls = [call for record in records for call in record["calls"]]
    unjudged = Counter(name for call in calls for name in call.get("unjudged", []))
    if unjudged:
        lines = [f"{name}: {count}" for name, count in unjudged.items()]
        print("\nRows that have no truth to be judged by", *lines, sep="\n  ")


def print_flags(records):
    print("\nThe predictive check")
    for has_typos, name in [(False, "true models"), (True, "models whose data have typos")]:
        checks = {
            record["seed"]: call["flagged"]
            for record in records
            for call in record["calls"]
            if "flagged" in call and record["has_typos"] == has_typos
        }
        flagged = {seed: curves for seed, curves in checks.items() if curves}
        if checks:
            share = len(flagged) / len(checks)
            print(f"  flagged {len(flagged)} of {len(checks)} {name} ({share:.1%})")
        for seed, curves in flagged.items():
            print(f"    seed {seed}: {'; '.join(curves)}")


def verdict(record, missed):
    """The worst thing that happened to a study. One that was stopped has failed."""
    outcomes = {record["outcome"], *(call["outcome"] for call in record["calls"])}
    for outcome, words in [
        ("timeout", "were stopped"),
        ("error", "had an error"),
        ("refused", "had a refusal"),
    ]:
        if outcome in outcomes:
            return words
    return "had a miss" if record["seed"] in missed else "passed"


def report_answers(records):
    records = [record for record in records if record.get("asks_answers")]
    if not records:
        return
    table = table_of_rows(records)
    missed = set() if table.empty else set(table["seed"][table["is_miss"]])
    verdicts = Counter(verdict(record, missed) for record in records)
    passed = verdicts.pop("passed", 0)
    reasons = "".join(f"; {count} {words}" for words, count in verdicts.items())
    print(
        f"\nAnswers of {len(records)} studies: {passed} passed, {verdicts.total()} failed{reasons}"
    )
    if not table.empty:
        print_coverage(table)
        print_misses(table, {record["seed"]: record["traits"] for record in records})
    print_calls(records)
    print_flags(records)
    print_troubles(records)
