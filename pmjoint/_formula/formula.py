"""Turns (subject, time) pairs into design rows. Fitting, prediction and simulation share it."""

import ast
import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
from formulaic import ModelSpec, SimpleFormula
from formulaic.errors import FormulaicError
from formulaic.parser.types import Factor, Term

from .._data import columns as col
from .._data.cohort import NEVER, Cohort, Covariate
from .._errors import DataError, SpecificationError, few
from .._typing import Floats, Ints
from .expressions import HELD_TIME, Evaluator, is_visit_factor
from .functions import STATEFUL
from .language import COUNT, called, check, column_nodes, columns_in, with_counts
from .parsing import Parsed, misreadings, parse

MAX_COLUMNS = 500
_MOST_COUNTED = 200  # events, up to which a function of a count is tried

type Counts = Mapping[str, Floats]  # of each hazard's events so far, by row

# The rows that a formula without time last gave, since each rule over time asks for them again.
_LAST_ROWS: WeakKeyDictionary[Cohort, WeakKeyDictionary[Formula, tuple[Any, Any]]]
_LAST_ROWS = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Formula:
    """One side of a formula, and once `learn` has run, its encoding."""

    terms: SimpleFormula  # formulaic only looks up their factors' values, and crosses them
    trees: dict[str, ast.expr]  # each factor's checked syntax
    special: dict[str, ast.expr]  # factors with associations in them, whose columns evaluate to 1
    state: dict[str, Any]  # levels, knots and column names: plain values that JSON can hold
    misreadings: tuple[str, ...] = ()  # refused on learning, so that a saved fit still opens
    beside: tuple[str, ...] = ()  # the columns that `special` factors read

    @classmethod
    def read(cls, parsed: Parsed, special: Collection[str] = ()) -> Self:
        """Check a parsed formula. Calls of the `special` functions are set aside.

        Only a hazard has such functions, and only it can read counts of events.
        """
        terms, aliases = parsed.terms, parsed.aliases
        factors = {factor.expr: factor for term in terms for factor in term.factors}
        uses = Counter(aliases.label(code) for code in factors)
        trees, calls, renamed = {}, {}, {}
        beside: list[str] = []
        for code, factor in factors.items():
            text, label, tree = aliases.written(code), aliases.label(code), aliases.tree(factor)
            tree = with_counts(tree) if special else tree
            check(text, tree, special)
            if any(called(node) in special for node in ast.walk(tree)):
                calls[text] = calls[label] = tree
                label = text
                inside = [n for n in ast.walk(tree) if called(n) in special]
                markers = {id(name) for call in inside for name in ast.walk(call)}
                # The columns that a function of associations reads are covariates like any other.
                beside += [n.id for n in column_nodes(tree) if id(n) not in markers]
            else:
                label = text if uses[label] > 1 else label
                trees[label] = tree
            is_literal = factor.eval_method is Factor.EvalMethod.LITERAL
            renamed[code] = factor if is_literal else Factor(label, eval_method="lookup")
        rewritten = SimpleFormula([Term(renamed[f.expr] for f in term.factors) for term in terms])
        return cls(rewritten, trees, calls, {}, tuple(misreadings(parsed)), tuple(beside))

    @classmethod
    def expression(cls, text: str) -> Self:
        """Read a column's name, or an expression."""
        is_name = not set(text) & set("`()*/+-")
        return cls.read(parse(f"0 + `{text}`" if is_name else f"0 + I({text})"))

    @cached_property
    def columns(self) -> list[str]:
        """The table columns that it reads."""
        return [name for name in self._names if not name.startswith(COUNT)]

    @cached_property
    def counted(self) -> list[str]:
        """The hazards whose counts it reads."""
        return [name.removeprefix(COUNT) for name in self._names if name.startswith(COUNT)]

    def last_count_that_matters(self, hazard: str) -> float:
        """Return the count of a hazard's events past which no column changes, or infinity."""
        name, tried = COUNT + hazard, np.arange(_MOST_COUNTED + 1.0)
        evaluator = self.evaluator(pd.DataFrame({name: tried}))

        def last(node: ast.AST) -> float:
            if name not in columns_in(node):
                return 0
            learns = any(called(part) in STATEFUL for part in ast.walk(node))
            if learns or set(columns_in(node)) != {name}:
                return max(map(last, ast.iter_child_nodes(node)))
            with np.errstate(all="ignore"):
                values = np.asarray(evaluator.value(node), float)
            return tried[1:][values[1:] != values[:-1]].max(initial=0)

        found = max(map(last, [*self.trees.values(), *self.special.values()]), default=0)
        return found if found < _MOST_COUNTED else np.inf

    @property
    def _names(self) -> dict[str, None]:
        names = [name for tree in self.trees.values() for name in columns_in(tree)]
        return dict.fromkeys([*names, *self.beside])

    @property
    def labels(self) -> list[str]:
        """The names of the design columns."""
        return list(self.state["labels"])

    @cached_property
    def nodes(self) -> list[ast.AST]:
        """Every part of every factor."""
        return [node for tree in self.trees.values() for node in ast.walk(tree)]

    @property
    def covariate_trees(self) -> list[ast.expr]:
        """Its factors, and the comparisons of covariates inside functions of associations."""
        inside = [n for tree in self.special.values() for n in ast.walk(tree)]
        return [*self.trees.values(), *(n for n in inside if isinstance(n, ast.Compare))]

    @property
    def must_learn(self) -> bool:
        """Whether it has a function such as center(), which has yet to see the training data."""
        return "transforms" not in self.state and any(called(n) in STATEFUL for n in self.nodes)

    def learn(self, cohort: Cohort, subject: Ints, time: Floats, is_hazard: bool = False) -> Self:
        """Fix the levels, knots and centres from these rows."""
        learned = self.with_levels(cohort)
        learned = learned.restore(learned.state | {"at_visits": not is_hazard})
        return learned.encode(learned.frame(cohort, subject, time, is_hazard))

    def encode(self, frame: pd.DataFrame) -> Self:
        """Fix the knots and centres from the rows of `frame`, and name the design columns."""
        self._refuse_misreadings()
        transforms: dict[str, Any] = dict(self.state.get("transforms", {}))
        self._refuse_too_wide(self._least_columns(self._factor_values(frame, transforms)))
        learned = self.restore(self.state | {"transforms": transforms})
        # One row shows what the columns are.
        row = frame.iloc[:1]
        spec = learned._materialise(learned._factor_values(row), row).model_spec
        labels, special = [], []
        for part in spec.structure:
            factors = [factor.expr for factor in part.term.factors]
            # A column called Intercept must not pass for the intercept.
            labels += [f"`{c}`" if c == "Intercept" and c in factors else c for c in part.columns]
            special += [[name for name in factors if name in self.special] for _ in part.columns]
        self._refuse_too_wide(len(labels))
        if twice := [label for label, count in Counter(labels).items() if count > 1]:
            raise SpecificationError(f"'{self}' has two columns called {few(twice)}. Rename one.")
        return learned.restore(learned.state | {"labels": labels, "special": special})

    def _refuse_misreadings(self) -> None:
        if self.misreadings:
            raise SpecificationError(self.misreadings[0])
        time = self.state.get("time")
        if not self.state.get("at_visits") and any(is_visit_factor(n, time) for n in self.nodes):
            raise SpecificationError(
                f"A hazard runs in continuous time, so {time!r} cannot be a factor in it. For "
                f"periods, write C(({time} > 1) + ({time} > 2)), or use a piecewise baseline."
            )

    def _least_columns(self, values: dict[str, Any]) -> int:
        """Bound the number of columns from below, without building any."""
        widths = {name: _width(value) for name, value in values.items()}
        terms = [[widths.get(f.expr, (1, 1)) for f in term.factors] for term in self.terms]
        # Each term adds at least its contrasts, and the whole spans each term's cells.
        contrasts = sum(math.prod(reduced for _, reduced in term) for term in terms)
        return max([contrasts, *(math.prod(full for full, _ in term) for term in terms)])

    def _refuse_too_wide(self, columns: int) -> None:
        if columns > MAX_COLUMNS:
            raise SpecificationError(
                f"'{self}' has at least {columns:,} columns, and the limit is {MAX_COLUMNS}. "
                "Merge levels, or drop an interaction."
            )

    def restore(self, state: dict[str, Any]) -> Self:
        return replace(self, state=state)

    def with_levels(self, cohort: Cohort) -> Self:
        """Decide which columns are factors."""
        declared = [getattr(n, "args", [])[:1] for n in self.nodes if called(n) == "C"]
        names = {part.id for first in declared for part in first if isinstance(part, ast.Name)}
        levels = {
            name: col.read_levels(cohort.covariate_sources(name)[0][1], name in names)
            for name in self.columns
            if name != cohort.names.time
        }
        for name, found in levels.items():
            if found and len(found) > col.MAX_LEVELS:
                raise DataError(f"Factor {name!r} has over {col.MAX_LEVELS} levels, the limit.")
        changing = [x for x in levels if len(self._covariate(cohort, x, levels[x]).changes)]
        return replace(
            self, state={"levels": levels, "changing": changing, "time": cohort.names.time}
        )

    def compared_with(self, time: str) -> list[str]:
        """List the columns that it compares with the time, as in I(t > x), or takes from it."""
        compared = [name for names in self._compared if time in names for name in names]
        for node in self.differences(time):
            compared += columns_in(node)
        return [name for name in compared if name != time and name in self.columns]

    def differences(self, time: str) -> list[ast.BinOp]:
        """List its subtractions between the time and other columns, as in expit(t - switch)."""
        return [
            node
            for node in self._subtractions
            if (time in columns_in(node.left)) != (time in columns_in(node.right))
        ]

    @cached_property
    def _subtractions(self) -> list[ast.BinOp]:
        nodes = (node for tree in self.covariate_trees for node in ast.walk(tree))
        found = [n for n in nodes if isinstance(n, ast.BinOp) and isinstance(n.op, ast.Sub)]
        return [node for node in found if all(map(columns_in, (node.left, node.right)))]

    @cached_property
    def _compared(self) -> list[list[str]]:
        nodes = (node for tree in self.covariate_trees for node in ast.walk(tree))
        return [
            [name for name in columns_in(node) if name in self.columns]
            for node in nodes
            if isinstance(node, ast.Compare) or called(node) in ("minimum", "maximum", "abs")
        ]

    def _covariate(self, cohort: Cohort, name: str, levels: list[Any] | None) -> Covariate:
        advice = ""
        if name in self.compared_with(cohort.names.time):
            advice = (
                "If it is the time of something that never happened to them, write "
                f"table[{name!r}] = table[{name!r}].fillna(np.inf)."
            )
        return cohort.covariate(name, levels, advice)

    @cached_property
    def _compares_time(self) -> bool:
        comparisons = (node for node in self.nodes if isinstance(node, ast.Compare))
        return any(self.state.get("time") in columns_in(node) for node in comparisons)

    def frame(
        self,
        cohort: Cohort,
        subject: Ints,
        time: Floats,
        is_hazard: bool = False,
        counts: Counts | None = None,
    ) -> pd.DataFrame:
        """Look up the covariates at each subject's time. Without `counts`, those are 0."""
        values: dict[str, Any] = {cohort.names.time: np.minimum(time, cohort.held_from)}
        for name in self.counted:
            values[COUNT + name] = np.zeros(len(time)) if counts is None else counts[name]
        if self._compares_time:
            values[HELD_TIME] = time
        for name, levels in self.state["levels"].items():
            covariate = self._covariate(cohort, name, levels)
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
        values = self._columns(frame)
        self._refuse_infinite(frame, values, ids)
        bad = ~np.isfinite(values)
        if bad.any():
            labels = self._materialise(self._factor_values(frame), frame).model_spec.column_names
            label = labels[bad.any(axis=0).argmax()]
            advice = "A log needs values above 0. A value is never taken for a missed one."
            col.refuse(bad.any(axis=1), ids, f"{label!r} is not a finite number", advice)
        return values

    def _columns(self, frame: pd.DataFrame) -> Floats:
        factors = self._factor_values(frame)
        if (values := self._products(factors, len(frame))) is None:
            values = np.asarray(self._materialise(factors, frame), float, order="F")
        return values

    def _refuse_infinite(self, frame: pd.DataFrame, values: Floats, ids: Any) -> None:
        """Allow an infinite covariate only where the rows do not depend on how large it is."""
        for name, levels in self.state.get("levels", {}).items():
            if levels is not None or name not in frame:
                continue
            column = frame[name].to_numpy()
            if not (is_never := column == NEVER).any():
                continue
            doubled = self._columns(frame.assign(**{name: np.where(is_never, 2 * NEVER, column)}))
            matters = (doubled != values).any(axis=1)
            if self.beside.count(name) > sum(names.count(name) for names in self._compared):
                matters |= is_never  # a function of associations reads it as a number
            col.refuse(
                matters,
                ids,
                f"Column {name!r} is infinite, or is assumed not to be known yet,",
                "That stands for a time that never comes, so it can only be compared with the "
                f"time, as in I(t > {name}) or maximum(t - {name}, 0), and '{self}' does more.",
            )

    def rows(
        self,
        cohort: Cohort,
        subject: Ints,
        time: Floats,
        is_hazard: bool = False,
        counts: Counts | None = None,
    ) -> Floats:
        """Return the design rows at each subject's time. See `frame`."""
        if not self._is_static(cohort):
            frame = self.frame(cohort, subject, time, is_hazard, counts)
            return self.evaluate(frame, cohort.ids[subject])
        first = np.flatnonzero(np.diff(subject, prepend=-1))
        last = _LAST_ROWS.setdefault(cohort, WeakKeyDictionary())
        subjects, values = last.get(self, (None, None))
        if values is None or not np.array_equal(subjects, subject[first]):
            frame = self.frame(cohort, subject[first], time[first], is_hazard)
            values = self.evaluate(frame, cohort.ids[subject[first]])
            last[self] = subject[first], values
        return np.repeat(values.T, np.diff(first, append=len(subject)), axis=1).T

    def _is_static(self, cohort: Cohort) -> bool:
        reads_time = cohort.names.time in self.columns or bool(self.counted)
        return not reads_time and not any(len(time) for _, time in self.changes(cohort))

    def evaluator(self, frame: pd.DataFrame, learn_into: dict[str, Any] | None = None) -> Evaluator:
        """Return what evaluates parts of this formula on `frame`."""
        state = self.state
        is_learning = learn_into is not None or "transforms" not in state
        transforms = state.get("transforms", {}) if learn_into is None else learn_into
        return Evaluator(frame, transforms, state.get("time"), is_learning, "is_format_1" in state)

    def _factor_values(
        self, frame: pd.DataFrame, learn_into: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        evaluator = self.evaluator(frame, learn_into)
        values: dict[str, Any] = {name: np.ones(len(frame)) for name in self.special}
        for name, curve in self.state.get("curves", {}).items():
            if curve["keys"] != [None]:
                values[name] = dict.fromkeys(curve["keys"], values[name])
        for name, tree in self.trees.items():
            try:
                with np.errstate(all="ignore"):
                    value = evaluator.value(tree)
            except DataError:
                raise
            except (ValueError, TypeError, ArithmeticError, LookupError, AttributeError) as error:
                raise SpecificationError(f"Cannot evaluate {name!r}: {error}") from None
            values[name] = np.full(len(frame), value) if np.isscalar(value) else value
        return values

    def _products(self, values: dict[str, Any], rows: int) -> Floats | None:
        """Multiply out terms of plain numbers, for which formulaic takes a millisecond a call."""
        values, found = {"1": np.ones(rows)} | values, np.ones((len(self.terms), rows))
        for column, term in zip(found, self.terms, strict=True):
            for factor in term.factors:
                value: Any = values.get(factor.expr)
                if np.ndim(value) != 1 or getattr(value, "dtype", None) not in (float, int):
                    return None
                with np.errstate(all="ignore"):
                    column *= np.asarray(value)
        return found.T

    def _materialise(self, values: dict[str, Any], frame: pd.DataFrame) -> Any:
        spec = ModelSpec(self.terms, na_action="ignore", output="numpy")
        try:
            with np.errstate(all="ignore"):
                matrix = spec.get_model_matrix(pd.DataFrame(index=frame.index), context=values)
            if matrix.dtype.kind not in "biuf":
                raise TypeError("it is not a number.")
        except (FormulaicError, ValueError, TypeError) as error:
            raise SpecificationError(f"Cannot evaluate '{self}': {error}") from None
        return matrix

    def changes(self, cohort: Cohort) -> list[tuple[Ints, Floats]]:
        """List the subjects and times at which a covariate changes."""
        covariates = [self._covariate(cohort, *item) for item in self.state["levels"].items()]
        return [(c.timeline.subject[c.changes], c.timeline.time[c.changes]) for c in covariates]

    def __str__(self) -> str:
        return " + ".join(":".join(f.expr for f in term.factors) for term in self.terms)


def _width(value: Any) -> tuple[int, int]:
    """Count a factor's columns: in full, and beside an intercept."""
    if isinstance(getattr(value, "dtype", None), pd.CategoricalDtype):
        return len(value.dtype.categories), len(value.dtype.categories) - 1
    if isinstance(value, dict):
        metadata = getattr(value, "__formulaic_metadata__", None)
        return len(value), len(value) - bool(metadata and metadata.spans_intercept)
    width = math.prod(np.shape(value)[1:])
    return width, width
