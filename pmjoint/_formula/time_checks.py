"""Finds terms that are meant to follow time, but do not between visits or after the last."""

import ast

import numpy as np
import pandas as pd

from .._data.cohort import Cohort, Covariate
from .._errors import SpecificationError
from .formula import Formula

_FEWEST_ROWS, _FEWEST_SUBJECTS = 20, 10
_NEARLY_ALL = 0.95
_LEFT_OVER = 0.01  # of a covariate's variance, where the time decides it; that allows a few slips


def refuse_single_moments(formula: Formula, time: str) -> None:
    """Refuse a hazard's term that holds only at one time after 0."""
    for text, tree in formula.trees.items():
        for node in ast.walk(tree):
            if not isinstance(node, ast.Compare) or not isinstance(node.ops[0], ast.Eq | ast.NotEq):
                continue
            sides = [node.left, *node.comparators]
            is_time = any(isinstance(side, ast.Name) and side.id == time for side in sides)
            if is_time and not any(getattr(side, "value", None) == 0 for side in sides):
                raise SpecificationError(
                    f"{text!r} holds for a moment only, and a hazard sees every time. For a mean "
                    f"at each visit, write C({time}) in the marker. For a step, use > or <."
                )


def find_clocks(formula: Formula, cohort: Cohort) -> list[str]:
    """List the covariates that only count the time, such as the number of a visit."""
    found = []
    for name in formula.state["changing"]:
        covariate = cohort.covariate(name, formula.state["levels"][name])
        time, subject = covariate.timeline.time, covariate.timeline.subject
        values = covariate.values
        if isinstance(values, pd.Categorical):
            values = pd.Series(time).groupby(values.codes).transform("mean").to_numpy()
        later = (np.diff(subject) == 0) & (np.diff(time) > 0)
        steps, gaps = np.diff(values)[later], np.diff(time)[later]
        if len(steps) < 20 or (steps > 0).mean() < 0.95:
            continue
        # Either it gives the time itself, or like an age, it keeps pace with it.
        if np.corrcoef(values, time)[0, 1] > 0.95 or np.std(steps / gaps) < 0.05 * np.mean(
            steps / gaps
        ):
            found.append(name)
    return found


def follows_time(covariate: Covariate) -> bool:
    """Say if a covariate is bound to go on changing, so that holding it would be wrong."""
    if not len(covariate.changes):
        return False
    return _moves_one_way(covariate) or _is_function_of_time(covariate)


def _moves_one_way(covariate: Covariate) -> bool:
    """Say if it never turns back in a subject, like a total so far, or like dose * log(t)."""
    if isinstance(covariate.values, pd.Categorical):
        return False
    changes = covariate.changes
    directions = pd.Series(np.sign(covariate.values[changes] - covariate.values[changes - 1]))
    by_subject = directions.groupby(covariate.timeline.subject[changes])
    is_one_way = by_subject.nunique()[by_subject.size() > 1] == 1
    return len(is_one_way) >= _FEWEST_SUBJECTS and bool(is_one_way.mean() >= _NEARLY_ALL)


def _is_function_of_time(covariate: Covariate) -> bool:
    """Say if the time decides it among the subjects in whom it changes, as for arm * (t > 0).

    Two rows are too few to tell, since the second may only say when it changed.
    """
    timeline, values = covariate.timeline, covariate.values
    is_factor = isinstance(values, pd.Categorical)
    columns = {"subject": timeline.subject, "time": timeline.time}
    rows = pd.DataFrame(columns | {"value": values.codes if is_factor else values})
    rows = rows[rows["subject"].isin(timeline.subject[covariate.changes])]
    rows = rows.drop_duplicates(["subject", "time"])
    rows = rows[rows.groupby("subject")["time"].transform("size") > 2]
    if len(rows) < _FEWEST_ROWS:
        return False
    # Neighbours in time differ little if the time decides the value (Rice, 1984).
    steps = np.diff(rows.sort_values("time", kind="stable")["value"])
    if is_factor:
        # Each level begins once, and any other step is a disagreement.
        return bool((steps != 0).sum() - len(values.categories) < _LEFT_OVER * len(steps))
    # The largest step is left out, since the function may have one jump.
    return bool(np.sort(steps**2)[:-1].mean() / 2 < _LEFT_OVER * rows["value"].var())
