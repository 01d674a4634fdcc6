"""Fit random studies at the defaults. Do the parameters and the answers cover the truth?

python -m benchmarks.gauntlet [--studies 300] [--seeds 3 17] [--kind event_histories]
                              [--answers] [--fits folder] [--out gauntlet.jsonl]
python -m benchmarks.gauntlet --report gauntlet.jsonl

Seeds that are already in the --out file are not run again. To judge the answers of the same fits
again, give the same --fits and a new --out.
"""

import argparse
import json
import sys
from pathlib import Path

from .answer_report import report_answers
from .fit_report import report_fits
from .simulator.studies import kind_of
from .timing import time_import
from .workers import Options, run


def report(records):
    records = sorted(records, key=lambda record: record["seed"])
    report_fits(records)
    report_answers(records)


def read_records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def read_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--studies", type=int, default=300, help="fit seeds 0 to this less 1")
    parser.add_argument("--seeds", type=int, nargs="+", help="fit these seeds instead")
    parser.add_argument("--kind", help="fit only those of this kind, such as event_histories")
    parser.add_argument("--answers", action="store_true", help="judge each fit's answers too")
    parser.add_argument("--fits", type=Path, help="save fits in this folder, and load any there")
    parser.add_argument("--draws", type=int, help="in each chain, to keep slow fits short")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=120, help="seconds for a fit or a call")
    parser.add_argument("--out", type=Path, help="append to this file, and resume from it")
    parser.add_argument("--report", type=Path, help="only print the report of this file")
    return parser.parse_args()


def main():
    arguments = read_arguments()
    if arguments.report:
        report(read_records(arguments.report))
        return

    out = arguments.out
    records = read_records(out) if out and out.exists() else []
    if arguments.answers and not all(record.get("asks_answers") for record in records):
        sys.exit(f"{out} has studies whose answers were not judged. Give another --out.")
    if arguments.fits:
        arguments.fits.mkdir(parents=True, exist_ok=True)
    done = {record["seed"] for record in records}
    seeds = sorted(set(arguments.seeds or range(arguments.studies)) - done)
    seeds = [seed for seed in seeds if arguments.kind in (None, kind_of(seed).__name__)]
    import_seconds = time_import() if seeds else None
    options = Options(arguments.timeout, arguments.answers, arguments.fits, arguments.draws)
    for record in run(seeds, arguments.workers, options):
        records.append(record | {"import_seconds": import_seconds})
        if out:
            with out.open("a") as file:
                print(json.dumps(records[-1]), file=file)
        seconds = f", {record['seconds']:.1f} s" if "seconds" in record else ""
        print(f"seed {record['seed']}: {record['outcome']}{seconds}", file=sys.stderr)
    report(records)


if __name__ == "__main__":
    main()
