"""Latent classes: the model of their membership."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import softmax

from .._data.cohort import LATENT_CLASS, Cohort
from .._errors import SpecificationError
from .._formula.formula import Formula
from .._formula.parsing import parse
from .._spec.effects import LatentClasses
from .._terms.parameters import Coordinate, Layout, decorrelate
from .._typing import Floats, Ints
from . import slots
from .groups import split_groups
from .rows import Rows, Term

_SD = 1.5  # of a class's log odds against the mean of all, so that none is empty or certain


def _formula(spec: LatentClasses) -> Formula:
    if split_groups(spec.membership)[1]:
        raise SpecificationError("`membership=` takes no (1 | group). Give the group as a factor.")
    return Formula.read(parse(str(spec.membership).strip().removeprefix("~")))


def even_classes(outcome: Any, end: Floats, k: int) -> Ints:
    """Deal subjects into classes that are alike, from which formulas can learn their columns."""
    return np.argsort(np.lexsort([end, pd.factorize(outcome)[0]])) % k


def learn_membership(spec: LatentClasses, cohort: Cohort, entry: Floats) -> dict[str, Any]:
    everyone, formula = np.arange(len(cohort)), _formula(spec)
    if {LATENT_CLASS, cohort.names.time} & set(formula.columns):
        raise SpecificationError("`membership=` takes covariates, and not the time or the class.")
    formula = formula.learn(cohort, everyone, entry)
    root, problems = decorrelate(formula.rows(cohort, everyone, entry), formula.labels)
    problems = [f"In `membership=`, {problem}." for problem in problems]
    return {"formula": formula.state, "root": root, "problems": problems}


@dataclass(frozen=True, eq=False)
class Membership:
    """A multinomial logit against class 0, with covariates as they are at entry."""

    k: int
    formulas: dict[str, Formula]
    state: dict[str, Any]
    layout: Layout
    coef: Ints  # positions, by class from 1 and then by term

    @classmethod
    def create(cls, spec: LatentClasses, state: dict[str, Any], layout: Layout) -> Self:
        formula = _formula(spec).restore(state["formula"])
        labels = [f"{c}, {label}" for c in range(1, spec.k) for label in formula.labels]
        coef = layout.add("class_coef", "class_term", labels)
        return cls(spec.k, {"terms": formula}, state, layout, coef)

    @property
    def by_class(self) -> Ints:
        return self.coef.reshape(self.k - 1, -1)

    def rows(self, cohort: Cohort, subject: Ints, entry: Floats, c: int) -> list[Rows]:
        """Return the log odds of class c, in a row for each `subject`."""
        if not c or not len(self.coef):
            return []
        one, design = self.layout.one, self.formulas["terms"].rows(cohort, subject, entry[subject])
        terms = [
            Term(slots.OFFSET, x, i, one)
            for x, i in zip(design.T, self.by_class[c - 1], strict=True)
        ]
        terms.append(Term(slots.WEIGHT, np.ones(len(subject)), one, one))
        return [Rows(slots.EVENT, np.arange(len(subject)), tuple(terms))]

    def probabilities(
        self, cohort: Cohort, entry: Floats, params: Floats, subjects: Ints | None = None
    ) -> Floats:
        """Return those before any outcome is seen, shape (..., subjects, classes)."""
        subjects = np.arange(len(cohort)) if subjects is None else subjects
        design = self.formulas["terms"].rows(cohort, subjects, entry[subjects])
        odds = design @ params[..., self.by_class].mT
        return softmax(np.concatenate([np.zeros((*odds.shape[:-1], 1)), odds], axis=-1), axis=-1)

    def priors(self) -> list[Coordinate]:
        """They treat every class alike, though class 0 is the reference."""
        size = self.by_class.shape[1]
        among = np.linalg.cholesky(np.eye(self.k - 1) - 1 / self.k).T
        note = f"Normal, sd {_SD:g}, on standardised and decorrelated columns and classes"
        return [
            Coordinate("Normal", 0.0, _SD, note, dict(zip(self.coef, row, strict=True)))
            for row in np.kron(among, np.reshape(self.state["root"], (size, size)))
        ]
