"""Compare pmjoint's answers with the brute force at the true parameters, with no fit between them.

python -m benchmarks.gauntlet.exact 0 1 2

Only numerical error can separate the two, so this finds far smaller faults than a posterior's
intervals do. Each baseline is written in the parametric form that it truly has.
"""

import argparse
from dataclasses import replace

from tests.studies import fixed

from .answers import call_of
from .fits import build_model
from .simulator.histories import graph_truth, process_keywords
from .simulator.structures import StructuredPopulation
from .simulator.studies import draw
from .truth.questions import draw_questions

# What pmjoint may add to 4 of the truth's own errors. The manual promises 0.0004 in a probability.
TOLERANCE = 1e-3


def parametric(case):
    """The case with parametric baselines, and a true value for every parameter."""
    population = case.population
    if isinstance(population, StructuredPopulation):
        hazards = {"death": case.hazards["death"] | {"baseline": "constant"}}
        return replace(case, hazards=hazards, truth=population.other_truth() | case.truth)
    processes = []
    for process in population.graph.processes:
        baseline = process.hazard.baseline
        baseline = replace(baseline, fitted="weibull" if baseline.kind == "weibull" else "constant")
        processes.append(replace(process, hazard=replace(process.hazard, baseline=baseline)))
    truth = case.truth | graph_truth(
        population.design, replace(population.graph, processes=processes)
    )
    for marker in population.markers:  # a case with typos leaves these out
        truth |= {f"{marker.name}_{name}": value for name, value in marker.parameters.items()}
    hazards = {process.name: process_keywords(process) for process in processes}
    return replace(case, hazards=hazards, truth=truth)


def fit_at_truth(case):
    """A fit whose one draw is the true parameters."""
    case = parametric(case)
    model = build_model(case)
    # The rest are coefficients and correlations that are 0 in truth, or else only scale a prior.
    variables = {row: row.partition("[")[0] for row in model.parameters}
    rest = {
        row: 0.0 if name.endswith(("_coef", "_corr")) else 1.0 for row, name in variables.items()
    }
    return fixed(model, {row: case.truth.get(row, value) for row, value in rest.items()})


def scale(case, row):
    """The size against which a difference in this row is measured."""
    if row["quantity"] in ("rmst", "time in state"):
        return case.population.design.length
    if row["quantity"].startswith("marker"):
        values = case.visits[row["name"]]
        return values.clip(*values.quantile([0.02, 0.98])).std()  # without any typos
    return max(abs(row["truth"]), 1)


def excess(case, row):
    """The difference between the answer and the truth, as a share of what is allowed."""
    allowed = 4 * row["error"] + TOLERANCE * scale(case, row)
    return abs(row["mean"] - row["truth"]) / allowed


def compare(seed):
    """Return the record of each call, and the worst of its rows if it was answered."""
    case = draw(seed)
    fit, found = fit_at_truth(case), []
    for question in draw_questions(case, seed)[0]:
        if question.method != "predict_marker":  # whose truth is one random draw
            record = call_of(case, fit, question).record()
            rows = [row | {"excess": excess(case, row)} for row in record.get("rows", [])]
            wrong = [row for row in rows if not row["excess"] <= 1]
            worst = max(wrong or rows, key=lambda row: row["excess"], default=None)
            found.append(record | {"worst": worst, "agrees": bool(rows) and not wrong})
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("seeds", type=int, nargs="+")
    for seed in parser.parse_args().seeds:
        records = compare(seed)
        agree = [record["worst"]["excess"] for record in records if record["agrees"]]
        print(
            f"seed {seed}: {len(agree)} of {len(records)} calls agree, "
            f"within {max(agree, default=0):.2f} of what is allowed",
            flush=True,
        )
        for record in (record for record in records if not record["agrees"]):
            reason = record.get("exception") or (
                "{quantity} {name} at {time:.4g} is {mean:.5g}, not {truth:.5g} ± {error:.1g}"
            ).format(**record["worst"])
            print(f"  {record['method']}, {record['about']}: {reason}")


if __name__ == "__main__":
    main()
