"""Puts the questions to a fit, and sets each answer beside its truth."""

import time
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from scipy import special

import pmjoint as pj

from .truth.questions import Row, tables_until
from .truth.scores import uncensored_scores

SCORE_DRAWS = 64  # on both sides, so they score the same predictions; more would only take longer
Z_95 = special.ndtri(0.975)


@dataclass(frozen=True)
class Call:
    """One call of a fit's method, and how to judge its result."""

    kind: str
    method: str
    about: str
    run: Callable
    judge: Callable  # from the result to a mapping, whose "rows" compare numbers with their truths

    @property
    def labels(self):
        return {"kind": self.kind, "method": self.method, "about": self.about}

    def record(self):
        """Make the call. The `outcome` is "answered", "refused" or "error"."""
        record = self.labels | {"outcome": "answered"}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                start = time.perf_counter()
                result = self.run()
                record["seconds"] = time.perf_counter() - start
                record |= self.judge(result)
            except Exception as error:
                is_refusal = isinstance(error, pj.DataError | pj.SpecificationError)
                record |= describe(error) | {"outcome": "refused" if is_refusal else "error"}
        messages = (f"{each.category.__name__}: {each.message}" for each in caught)
        return record | {"warnings": list(dict.fromkeys(messages))}


def describe(error):
    return {"exception": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}


def assumptions(case, *tables):
    """The keyword that allows values far outside the study's range, if the tables have any.

    A long-tailed marker can give such a value to a new subject.
    """
    for table in tables:
        for name in case.markers.keys() & set(() if table is None else table.columns):
            low, high = case.visits[name].min(), case.visits[name].max()
            if not table[name].dropna().between(2 * low - high, 2 * high - low).all():
                return {"assume": pj.Assume(outside_range=True)}
    return {}


def draws_by_row(question, result):
    """Split an array from `return_draws=True` into each `Row`'s draws."""
    if "row" in result.dims:
        size = result.sizes["row"]
        settings = result["setting"].to_numpy() if "setting" in result.coords else [""] * size
        labels = (result[name].to_numpy().tolist() for name in ("quantity", "name", "time"))
        keys = zip(*labels, map(str, settings), strict=True)
        found = dict(zip(map(Row._make, keys), result.transpose("row", "draw").values, strict=True))
        # With several causes, either name may stand for those who have had none of them.
        for row in sorted(question.truths.keys() - found.keys()):
            other = row._replace(quantity="marker among survivors")
            if row.quantity == "marker among event-free" and other in found:
                found[row] = found.pop(other)
        return found
    quantity = question.method.rpartition("_")[2]
    (name,) = set(result.dims) - {"draw", "subject", "time"}
    table = result.stack(row=["subject", name, "time"]).transpose("row", "draw")
    is_batch = question.method == "predict_marker"
    return {
        Row(quantity, name, when, str(subject) if is_batch else ""): draws
        for (subject, name, when), draws in zip(table.indexes["row"], table.values, strict=True)
    }


def compare_draws(row, truth, draws):
    """`rank` is the share of the draws that lie below the truth, given the truth's own error."""
    below = (
        special.ndtr((truth.value - draws) / truth.error) if truth.error else draws < truth.value
    )
    return row._asdict() | {
        "truth": truth.value,
        "error": truth.error,
        "mean": float(draws.mean()),
        "sd": float(draws.std()),
        "rank": float(below.mean()),
    }


def judge_draws(question, result):
    found, truths = draws_by_row(question, result), question.truths | question.optional
    if missing := question.truths.keys() - found.keys():
        raise LookupError(f"The answer has no row {min(missing)}.")
    return {
        "rows": [compare_draws(row, truths[row], found[row]) for row in found if row in truths],
        "unjudged": sorted({f"{row.quantity} {row.name}" for row in found.keys() - truths.keys()}),
    }


def estimates_of_scores(scores, cause):
    """Each measure's estimate and standard error, as the table's 95% intervals imply them."""
    row, found = scores.loc[cause], {}
    for measure in ("auc", "brier"):
        # One limit may have been clipped to 0 or 1.
        margin = max(row[f"{measure}_upper"] - row[measure], row[measure] - row[f"{measure}_lower"])
        found[measure] = row[measure], margin / Z_95
    groups = scores.calibration[scores.calibration["cause"] == cause]
    shares = groups["subjects"] / groups["subjects"].sum()
    errors = (groups["upper"] - groups["lower"]) / (2 * Z_95)
    found["observed risk"] = shares @ groups["observed"], np.linalg.norm(shares * errors)
    return found


def score(case, fit, validation):
    cohort = validation.cohort
    study = pj.Study(cohort.visits, cohort.subjects, events=cohort.events, **cohort.study)
    window = {"landmark": validation.landmark, "horizon": validation.horizon}
    return fit.score(study, **window, draws=SCORE_DRAWS, **assumptions(case, cohort.visits))


def judge_scores(case, fit, validation, scores):
    """Score the same subjects again, from their true outcomes and the means of `predict_risk`."""
    graph, outcomes = case.population.graph, validation.outcomes
    tables = tables_until(validation.cohort, outcomes.index, validation.landmark)
    tables |= assumptions(case, tables["visits"])
    risks = fit.predict_risk(**tables, times=validation.horizon, draws=SCORE_DRAWS)
    risks = pd.DataFrame(risks).pivot(index="id", columns="cause", values="mean")
    scored = [[process.name] for process in graph.processes]
    if graph.kind == "unseen illness":  # it has no known cases, and the state at death is unknown
        scored = [["death", "later"]]
    rows, unjudged = [], []
    for hazards in scored:
        cause = " or ".join(hazards)
        truths = uncensored_scores(graph, outcomes, hazards, risks)
        if not truths:
            unjudged.append("a score with few cases or controls")
            continue
        estimates = estimates_of_scores(scores, cause)
        for measure, truth in truths.items():
            mean, sd = map(float, estimates[measure])
            numbers = {"truth": float(truth), "error": 0.0, "mean": mean, "sd": sd}
            numbers["rank"] = float(special.ndtr((truth - mean) / sd))
            rows.append(Row(measure, cause, validation.horizon)._asdict() | numbers)
    return {"rows": rows, "unjudged": unjudged}


def judge_check(check):
    summary = check.summary
    return {"flagged": [": ".join(map(str, key)) for key in summary.index[summary["flagged"]]]}


def call_of(case, fit, question):
    keywords = question.keywords | assumptions(case, question.keywords.get("visits"))
    run = partial(getattr(fit, question.method), **keywords, return_draws=True)
    return Call(question.kind, question.method, question.about, run, partial(judge_draws, question))


def calls(case, fit, questions, validation):
    """Every `Call` that the gauntlet makes of a fit."""
    window = f"from {validation.landmark:.4g} to {validation.horizon:.4g}"
    scoring = (partial(function, case, fit, validation) for function in (score, judge_scores))
    return [
        *(call_of(case, fit, question) for question in questions),
        Call("score", "score", window, *scoring),
        Call("check", "posterior_predictive", "", fit.posterior_predictive, judge_check),
    ]
