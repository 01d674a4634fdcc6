"""Reads a marker's values from the visits, with their trials, offsets and detection limits."""

import ast
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._data import columns as col
from .._data.cohort import Cohort
from .._errors import DataError, SpecificationError, few
from .._formula.expressions import undo_single_precision
from .._formula.formula import Formula
from .._formula.parsing import parse, parse_sides
from .._spec.marker import Marker
from .._terms.families import FAMILIES, Family
from .._typing import Floats, Ints
from .groups import split_groups

_OPTIONS = {"trials": 1.0, "offset": 0.0, "lower_limit": -np.inf, "upper_limit": np.inf}


class Values(NamedTuple):
    """A marker's observed values, in order of subject and time."""

    subject: Ints
    time: Floats
    y: Floats
    trials: Floats
    side: Floats  # -1 at or below a detection limit, 1 at or above one, and otherwise 0
    offset: Floats

    def take(self, index: Any) -> Values:
        return Values(*(column[index] for column in self))


def read_formulas(spec: Marker) -> dict[str, Formula]:
    try:
        left, right = parse_sides(split_groups(spec.formula)[0])
    except SpecificationError:
        if split_groups(spec.formula)[1] and "|" in split_groups(spec.formula)[0]:
            parse_sides(spec.formula)  # its advice is then about the formula as it was written
        raise
    response = None if left is None else Formula.read(left)
    if response is None or len(response.trees) != 1 or not response.columns:
        raise SpecificationError(
            f"A marker's formula needs one response, as in 'log(y) ~ t', not {spec.formula!r}. "
            "Put arithmetic inside I(...), and a name with spaces inside backticks."
        )
    formulas = {
        "response": response,
        "fixed": Formula.read(right),
        "random": Formula.read(parse(spec.random)),
    }
    for option in _OPTIONS:
        if isinstance(text := getattr(spec, option), str):
            formulas[option] = Formula.expression(text)
    return formulas


def response_columns(spec: Marker) -> list[str]:
    return read_formulas(spec)["response"].columns


@dataclass(frozen=True, eq=False)
class Measurement:
    """How a marker's values are read from visits."""

    spec: Marker
    formulas: dict[str, Formula]
    categories: list[Any] | None  # an ordinal marker's levels

    @property
    def family(self) -> Family:
        return FAMILIES[self.spec.family]

    @property
    def response(self) -> Formula:
        return self.formulas["response"]

    def frame(self, cohort: Cohort) -> pd.DataFrame:
        """Read the response's columns at the visits where it was observed, indexed by visit."""
        visits, frame = cohort.visits, {}
        ids, known = cohort.ids[visits.subject], cohort.known(visits)
        for name in self.response.columns:
            cohort.check_marker(name)
            column = col.require(visits.frame, name, "visits").where(known)
            factors = self.response.state["levels"]
            levels = self.categories or factors.get(col.find(name, factors))
            frame[name] = (
                col.read_factor(column, levels) if levels else col.read_numbers(column, ids)
            )
        return pd.DataFrame(frame).dropna()

    def option(self, name: str, cohort: Cohort, visit: Ints) -> Floats:
        """Evaluate trials, an offset or a limit. It may be empty at visits without a value."""
        if name not in self.formulas:
            given = getattr(self.spec, name)
            return np.full(len(visit), _OPTIONS[name] if given is None else float(given))
        formula, ids = self.formulas[name], cohort.ids[cohort.visits.subject[visit]]
        if formula.must_learn and cohort.landmark is not None and len(visit):
            raise SpecificationError(
                f"This fit was saved without what {name}={getattr(self.spec, name)!r} learned "
                "from its study, so it cannot read new visits. Fit the model again."
            )
        return formula.evaluate(_option_frame(formula, cohort, visit), ids)[:, 0]

    def limits(self, cohort: Cohort, visit: Ints) -> tuple[Floats, Floats]:
        return self.option("lower_limit", cohort, visit), self.option("upper_limit", cohort, visit)

    def response_limits(self, cohort: Cohort, visit: Ints) -> Floats:
        """Return the detection limits on the response's scale, shape (2, visits), lower first."""
        limits = np.array(self.limits(cohort, visit))
        ids = np.tile(cohort.ids[cohort.visits.subject[visit]], (2, 1))
        is_given = np.isfinite(limits)
        frame = pd.DataFrame({self.response.columns[0]: limits[is_given]})
        limits[is_given] = self.response.evaluate(frame, ids[is_given])[:, 0]
        if len(frame):
            # A falling response, such as -y, turns a missing limit round too.
            nudged = self.response.evaluate(
                frame[:1] + 1e-6 * (frame[:1].abs() + 1), ids[is_given][:1]
            )
            limits[~is_given] *= np.sign(nudged[0, 0] - limits[is_given][0])
        return np.sort(limits, axis=0)

    def density_argument(self, values: Values) -> Floats:
        """Return the n that the family's density takes: trials, a side, or the highest level."""
        if self.categories is not None:
            return np.full(len(values.y), len(self.categories) - 1.0)
        return values.side if self.spec.has_limits else values.trials

    def read(self, cohort: Cohort) -> Values:
        frame = self.frame(cohort)
        visit = frame.index.to_numpy()
        subject, time = cohort.visits.subject[visit], cohort.visits.time[visit]
        ids = cohort.ids[subject]
        trials, side = self.option("trials", cohort, visit), np.zeros(len(visit))
        if self.categories is not None:
            y = frame.iloc[:, 0].cat.codes.to_numpy(float)
            return Values(subject, time, y, trials, side, 0 * y)
        if self.spec.has_limits:
            frame, side = self._censor(frame, *self.limits(cohort, visit), ids)
        y = self.response.evaluate(frame, ids)[:, 0]
        bad = ~self.family.allows(y, trials)
        problem = f"A {self.spec.family} marker needs {self.family.needs}, but '{self.response}'"
        col.refuse(bad, ids, f"{problem} is {few(y[bad][:100])}")
        return Values(subject, time, y, trials, side, self.option("offset", cohort, visit))

    def _censor(
        self, frame: pd.DataFrame, lower: Floats, upper: Floats, ids: Any
    ) -> tuple[pd.DataFrame, Floats]:
        """Move values beyond a limit to it, and mark the side, on the response's scale."""
        if frame.shape[1] != 1:
            raise SpecificationError("Detection limits need a response of one column.")
        col.refuse(lower >= upper, ids, "The lower limit is not below the upper")
        raw = frame.iloc[:, 0].to_numpy()
        if "is_format_1" not in self.response.state:
            raw = undo_single_precision(undo_single_precision(raw, lower), upper)
        side = 1.0 * (raw >= upper) - (raw <= lower)
        frame = pd.DataFrame({frame.columns[0]: np.clip(raw, lower, upper)}, frame.index)
        inward = frame - side[:, None] * 1e-6 * (frame.abs() + 1e-6)
        change = self.response.evaluate(frame, ids) - self.response.evaluate(inward, ids)
        return frame, np.sign(change[:, 0])


def _option_frame(formula: Formula, cohort: Cohort, visit: Ints) -> pd.DataFrame:
    subject, time = cohort.visits.subject[visit], cohort.visits.time[visit]
    columns, ids = {}, cohort.ids[subject]
    for name in formula.columns:
        table, column = cohort.sources(name)[-1]
        rows = visit if table is cohort.visits else table.rows_at(subject, time, True)
        columns[name] = col.read_numbers(column.take(rows), ids)
        col.refuse(np.isnan(columns[name]), ids, f"Column {name!r} is missing")
    return pd.DataFrame(columns, range(len(ids)))


def learn_measurement(spec: Marker, cohort: Cohort) -> Measurement:
    """Learn the response, an ordinal marker's levels, and the options' formulas.

    The "fixed" and "random" formulas are read, but are left for the caller to learn.
    """
    formulas = {
        key: formula.restore({"levels": dict.fromkeys(formula.columns), "changing": []})
        for key, formula in read_formulas(spec).items()
    }
    response, categories = formulas["response"], None
    (tree,) = response.trees.values()
    if response.misreadings:
        raise SpecificationError(response.misreadings[0])
    if FAMILIES[spec.family].has_levels:
        categories = ordered_levels(tree, cohort)
    elif any(isinstance(getattr(node, "value", None), str) for node in response.nodes):
        columns = {c: col.require(cohort.visits.frame, c, "visits") for c in response.columns}
        response.state["levels"] |= {c: col.read_levels(v, False) for c, v in columns.items()}
    observed = Measurement(spec, formulas, categories).frame(cohort)
    if not len(observed):
        return Measurement(spec, formulas, categories)
    frames = {"response": observed} if categories is None else {}
    for option in _OPTIONS:
        if option in formulas:
            frames[option] = _option_frame(formulas[option], cohort, observed.index.to_numpy())
    for key, frame in frames.items():
        formulas[key] = formulas[key].encode(frame)
        if len(formulas[key].labels) != 1:
            raise SpecificationError(f"The {key} of {spec.formula!r} must be one number a visit.")
    return Measurement(spec, formulas, categories)


def read_expression(text: str, cohort: Cohort) -> Values:
    """Read a column of the visits, or an expression of them, wherever it is not missing."""
    response = Formula.expression(text).restore({"levels": {}})
    return Measurement(Marker(text), {"response": response}, None).read(cohort)


def ordered_levels(tree: ast.expr, cohort: Cohort) -> list[Any]:
    if not isinstance(tree, ast.Name):
        raise SpecificationError("An ordinal marker's response is a column, as it stands.")
    column = col.require(cohort.visits.frame, tree.id, "visits")
    levels = col.read_levels(column, True)
    if levels and not getattr(column.dtype, "ordered", False):
        raise DataError(
            f"Column {tree.id!r} holds {few(levels)}, in no stated order. Convert it to numbers, "
            "or with pd.Categorical(..., categories=[...], ordered=True)."
        )
    levels = levels or sorted(col.plain(column.dropna()).unique().tolist())
    if not 2 <= len(levels) <= 50:
        raise DataError(
            f"An ordinal marker needs 2 to 50 levels, and {tree.id!r} has {len(levels)}."
        )
    return levels
