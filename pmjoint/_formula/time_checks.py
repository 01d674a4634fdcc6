"""Finds terms that are meant to follow time, but do not between visits or after the last."""

import ast

import numpy as np
import pandas as pd

from .._data.cohort import Cohort
from .._errors import SpecificationError
from .formula import Formula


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
