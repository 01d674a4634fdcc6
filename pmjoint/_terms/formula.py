"""Turns (subject, time) pairs into design rows. Fitting, prediction and simulation share it."""

import ast
import copy
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from formulaic import ModelSpec, SimpleFormula
from formulaic.errors import FormulaicError
from formulaic.parser.types import Factor, Term

from .._data import columns as col
from .._data.cohort import Cohort
from .._errors import DataError, SpecificationError
from .._typing import Floats, Ints
from .language import FUNCTIONS, columns_in, parse, syntax

MAX_COLUMNS = 500


@dataclass(frozen=True, eq=False)
class Formula:
    """One side of a formula, and once `learn` has run, its encoding."""

    terms: SimpleFormula
    trees: dict[str, ast.expr]  # each factor's checked syntax
    special: dict[str, ast.Call]  # factors that stand for something else, and evaluate to 1
    state: dict[str, Any]  # levels, knots and column names: plain values that JSON can hold

    @classmethod
    def read(cls, terms: Any, special: Collection[str] = ()) -> Self:
        """Check parsed `terms`. Calls of the `special` functions are set aside."""
        if not isinstance(terms, SimpleFormula):
            raise SpecificationError(
                f"Expected terms such as 'year + drug', with no '~' or '|', but got: {terms}"
            )
        trees, calls, rewritten = {}, {}, []
        for term in terms:
            factors = []
            for factor in term.factors:
                tree = syntax(factor, special)
                found = [n for n in ast.walk(tree) if _called(n) in special]
                if found and found != [tree]:
                    raise SpecificationError(
                        f"Cannot use {factor.expr!r}: an association enters a hazard as it is, "
                        "or times covariates, as in value(marker):drug."
                    )
                if found and isinstance(tree, ast.Call):
                    calls[factor.expr] = tree
                    factor = Factor(factor.expr, eval_method="lookup")
                else:
                    trees[factor.expr] = tree
                factors.append(factor)
            rewritten.append(Term(factors))
        return cls(SimpleFormula(rewritten), trees, calls, {})

    @classmethod
    def expression(cls, text: str) -> Self:
        """Read a column's name, or an expression."""
        is_name = not set(text) & set("`()*/+-")
        return cls.read(parse(f"0 + `{text}`" if is_name else f"0 + I({text})"))

    @cached_property
    def columns(self) -> list[str]:
        """The table columns that it reads."""
        return list(
            dict.fromkeys(name for tree in self.trees.values() for name in columns_in(tree))
        )

    @property
    def labels(self) -> list[str]:
        """The names of the design columns."""
        return list(self.state["labels"])

    def learn(self, cohort: Cohort, subject: Ints, time: Floats, is_hazard: bool = False) -> Self:
        """Fix the levels, knots and centres from these rows."""
        learned = self.with_levels(cohort)
        return learned.encode(learned.frame(cohort, subject, time, is_hazard))

    def encode(self, frame: pd.DataFrame) -> Self:
        matrix = self._materialise(frame, {})
        spec = matrix.model_spec
        if matrix.shape[1] > MAX_COLUMNS:
            raise SpecificationError(f"'{self}' has over {MAX_COLUMNS} columns, the limit.")
        factors = [
            [factor.expr for factor in part.term.factors if factor.expr in self.special]
            for part in spec.structure
            for _ in part.columns
        ]
        more = {"transforms": spec.transform_state, "labels": list(spec.column_names)}
        return replace(self, state=self.state | more | {"special": factors})

    def restore(self, state: dict[str, Any]) -> Self:
        return replace(self, state=state)

    def with_levels(self, cohort: Cohort) -> Self:
        """Decide which columns are factors."""
        nodes = [node for tree in self.trees.values() for node in ast.walk(tree)]
        declared = [getattr(n, "args", [])[:1] for n in nodes if _called(n) == "C"]
        names = {part.id for first in declared for part in first if isinstance(part, ast.Name)}
        levels = {
            name: col.read_levels(cohort.covariate_sources(name)[0][1], name in names)
            for name in self.columns
            if name != cohort.names.time
        }
        for name, found in levels.items():
            if found and len(found) > col.MAX_LEVELS:
                raise DataError(f"Factor {name!r} has over {col.MAX_LEVELS} levels, the limit.")
        changing = [name for name in levels if len(cohort.covariate(name, levels[name]).changes)]
        return replace(self, state={"levels": levels, "changing": changing})

    def frame(
        self, cohort: Cohort, subject: Ints, time: Floats, is_hazard: bool = False
    ) -> pd.DataFrame:
        """Look up the covariates at each subject's time."""
        values: dict[str, Any] = {cohort.names.time: time}
        for name, levels in self.state["levels"].items():
            covariate = cohort.covariate(name, levels)
            if cohort.landmark is not None and name in self.state["changing"]:
                timeline = covariate.timeline
                late = timeline.time[timeline.bounds[subject]] > cohort.landmark[subject]
                problem = f"Column {name!r} changes over time, and has no value by the landmark"
                col.refuse(late, cohort.ids[subject], problem)
            values[name] = cohort.values_at(covariate, subject, time, is_hazard)
        return pd.DataFrame(values, index=pd.RangeIndex(len(time)), copy=False)

    def evaluate(self, frame: pd.DataFrame, ids: Any) -> Floats:
        """Return the design rows, shape (rows, columns). `ids` holds each row's id."""
        if not len(frame):
            return np.empty((0, len(self.terms if "labels" not in self.state else self.labels)))
        transforms = copy.deepcopy(self.state.get("transforms", {}))
        matrix = self._materialise(frame, transforms)
        values = np.asarray(matrix, float, order="F")
        bad = ~np.isfinite(values)
        if bad.any():
            label = matrix.model_spec.column_names[bad.any(axis=0).argmax()]
            advice = "A log needs values above 0. A value is never taken for a missed one."
            col.refuse(bad.any(axis=1), ids, f"{label!r} is not a finite number", advice)
        return values

    def rows(self, cohort: Cohort, subject: Ints, time: Floats, is_hazard: bool = False) -> Floats:
        frame = self.frame(cohort, subject, time, is_hazard)
        return self.evaluate(frame, cohort.ids[subject])

    def _materialise(self, frame: pd.DataFrame, transforms: dict[str, Any]) -> Any:
        spec = ModelSpec(self.terms, na_action="ignore", output="numpy", transform_state=transforms)
        data = frame.assign(**dict.fromkeys(self.special, 1.0))
        try:
            with np.errstate(all="ignore"):
                return spec.get_model_matrix(data, context=FUNCTIONS)
        except (FormulaicError, ValueError, TypeError) as error:
            if isinstance(error.__cause__, DataError):
                raise error.__cause__ from None
            raise SpecificationError(f"Cannot evaluate '{self}': {error}") from None

    def changes(self, cohort: Cohort) -> list[tuple[Ints, Floats]]:
        """List the subjects and times at which a covariate changes."""
        covariates = [cohort.covariate(*item) for item in self.state["levels"].items()]
        return [(c.timeline.subject[c.changes], c.timeline.time[c.changes]) for c in covariates]

    def jumps(self, time: str) -> list[float]:
        """List the numbers that the time is compared with, where the columns jump or bend."""
        found = []
        for node in (node for tree in self.trees.values() for node in ast.walk(tree)):
            sharp = isinstance(node, ast.Compare) or _called(node) in ("minimum", "maximum", "abs")
            if sharp and time in columns_in(node):
                values = [getattr(part, "value", None) for part in ast.walk(node)]
                found += [float(value) for value in values if isinstance(value, int | float)]
        return found

    def knots(self, time: str) -> list[float]:
        """List the knots of its splines of time."""
        transforms = self.state["transforms"].items()
        return [
            knot for call, state in transforms if time in call for knot in state.get("knots", ())
        ]

    def __str__(self) -> str:
        return " + ".join(map(str, self.terms))


def _called(node: ast.AST) -> str | None:
    return node.func.id if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else None
