"""One marker's submodel: its values, design rows and priors."""

import ast
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.linalg import solve_banded

from .._core import layout as slots
from .._core.terms import Rows, Term, compress
from .._data import columns as col
from .._data.cohort import Cohort
from .._errors import DataError, SpecificationError, few
from .._spec import Marker
from .._typing import Floats, Ints
from .families import FAMILIES, Family, Normal, Ordinal, addresses
from .formula import Formula
from .language import parse
from .parameters import WIDE, Coordinate, Layout, decorrelate, log_normal

_OPTIONS = {"trials": 1.0, "offset": 0.0, "lower_limit": -np.inf, "upper_limit": np.inf}


class Values(NamedTuple):
    """A marker's observed values, in order of subject and time."""

    subject: Ints
    time: Floats
    y: Floats
    n: Floats  # trials, the side of a detection limit, or the highest ordinal level
    offset: Floats

    def take(self, index: Any) -> "Values":
        return Values(*(column[index] for column in self))


def _formulas(spec: Marker) -> dict[str, Formula]:
    sides = parse(spec.formula)
    response = Formula.read(sides.lhs) if hasattr(sides, "lhs") else None
    if response is None or len(response.trees) != 1 or not response.columns:
        raise SpecificationError(
            f"A marker's formula needs one response, as in 'log(y) ~ t', not {spec.formula!r}. "
            "Put arithmetic inside I(...), and a name with spaces inside backticks."
        )
    formulas = {
        "response": response,
        "fixed": Formula.read(sides.rhs),
        "random": Formula.read(parse(spec.random)),
    }
    for option in _OPTIONS:
        if isinstance(text := getattr(spec, option), str):
            formulas[option] = Formula.expression(text)
    return formulas


def response_columns(spec: Marker) -> list[str]:
    return _formulas(spec)["response"].columns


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
            column = col.require(visits.frame, name, "visits").where(known)
            levels = self.categories or self.response.state["levels"].get(name)
            frame[name] = (
                col.read_factor(column, levels) if levels else col.read_numbers(column, ids)
            )
        observed = pd.DataFrame(frame).dropna()
        untimed = col.require(visits.frame, cohort.names.time, "visits").isna().to_numpy()
        problem = f"Column {cohort.names.time!r} is missing"
        col.refuse(untimed[observed.index], ids[observed.index], problem)
        return observed

    def option(self, name: str, cohort: Cohort, visit: Ints) -> Floats:
        """Evaluate trials, an offset or a limit. It may be empty at visits without a value."""
        if name not in self.formulas:
            given = getattr(self.spec, name)
            return np.full(len(visit), _OPTIONS[name] if given is None else float(given))
        subject, time = cohort.visits.subject[visit], cohort.visits.time[visit]
        columns, ids = {}, cohort.ids[subject]
        for needed in self.formulas[name].columns:
            table, column = cohort.sources(needed)[-1]
            rows = visit if table is cohort.visits else table.rows_at(subject, time, True)
            columns[needed] = col.read_numbers(column.take(rows), ids)
            col.refuse(np.isnan(columns[needed]), ids, f"Column {needed!r} is missing")
        return self.formulas[name].evaluate(pd.DataFrame(columns, range(len(ids))), ids)[:, 0]

    def limits(self, cohort: Cohort, visit: Ints) -> tuple[Floats, Floats]:
        return self.option("lower_limit", cohort, visit), self.option("upper_limit", cohort, visit)

    def read(self, cohort: Cohort) -> Values:
        frame = self.frame(cohort)
        visit = frame.index.to_numpy()
        subject, time = cohort.visits.subject[visit], cohort.visits.time[visit]
        ids = cohort.ids[subject]
        n = self.option("trials", cohort, visit)
        if self.categories is not None:
            y = frame.iloc[:, 0].cat.codes.to_numpy(float)
            return Values(subject, time, y, n * (len(self.categories) - 1), 0 * y)
        if isinstance(self.family, Normal):
            frame, n = self._censor(frame, *self.limits(cohort, visit), ids)
        y = self.response.evaluate(frame, ids)[:, 0]
        bad = ~self.family.allows(y, n)
        problem = f"A {self.spec.family} marker needs {self.family.needs}, but '{self.response}'"
        col.refuse(bad, ids, f"{problem} is {few(y[bad][:100])}")
        return Values(subject, time, y, n, self.option("offset", cohort, visit))

    def _censor(
        self, frame: pd.DataFrame, lower: Floats, upper: Floats, ids: Any
    ) -> tuple[pd.DataFrame, Floats]:
        """Move values beyond a limit to it, and mark the side, on the response's scale."""
        if not self.spec.has_limits:
            return frame, np.zeros(len(frame))
        if frame.shape[1] != 1:
            raise SpecificationError("Detection limits need a response of one column.")
        col.refuse(lower >= upper, ids, "The lower limit is not below the upper")
        raw = frame.iloc[:, 0].to_numpy()
        side = 1.0 * (raw >= upper) - (raw <= lower)
        frame = frame.clip(lower[:, None], upper[:, None])
        inward = frame - side[:, None] * 1e-6 * (frame.abs() + 1e-6)
        change = self.response.evaluate(frame, ids) - self.response.evaluate(inward, ids)
        return frame, np.sign(change[:, 0])


def read_expression(text: str, cohort: Cohort) -> Values:
    """Read a column of the visits, or an expression of them, wherever it is not missing."""
    response = Formula.expression(text).restore({"levels": {}})
    return Measurement(Marker(text), {"response": response}, None).read(cohort)


def learn_marker(name: str, spec: Marker, cohort: Cohort, end: Floats) -> dict[str, Any]:
    """Work out what the model takes from the data: encodings, and scales for the priors."""
    formulas = {
        key: f.restore({"levels": dict.fromkeys(f.columns), "changing": []})
        for key, f in _formulas(spec).items()
    }
    response, categories = formulas["response"], None
    (tree,) = response.trees.values()
    if spec.family == "ordinal":
        categories = _ordinal_levels(tree, cohort)
    elif any(isinstance(getattr(node, "value", None), str) for node in ast.walk(tree)):
        columns = {c: col.require(cohort.visits.frame, c, "visits") for c in response.columns}
        response.state["levels"] |= {c: col.read_levels(v, False) for c, v in columns.items()}
    measurement = Measurement(spec, formulas, categories)
    frame = measurement.frame(cohort)
    if categories is None and len(frame):
        formulas["response"] = response.encode(frame)
        if len(formulas["response"].labels) != 1:
            raise SpecificationError(
                f"The response of {spec.formula!r} must be one number a visit."
            )
    values = measurement.read(cohort)
    subject, time = (values.subject, values.time) if len(frame) else (np.arange(len(end)), end)
    for key in ("fixed", "random"):
        formulas[key] = formulas[key].learn(cohort, subject, time)
    x, z = (formulas[key].rows(cohort, subject, time) for key in ("fixed", "random"))
    if categories is not None and formulas["fixed"].labels[:1] != ["Intercept"]:
        raise SpecificationError("An ordinal marker's cutpoints replace its intercept: drop '0 +'.")
    location, spread = 0.0, 0.0
    if len(frame):
        location, spread = measurement.family.typical(values.y, values.n, values.offset)
    root, problems = decorrelate(x, formulas["fixed"].labels)
    problems += [f"random effect {p}" for p in decorrelate(z, formulas["random"].labels)[1]]
    if not len(frame) or np.ptp(values.y) == 0 == np.ptp(values.n):
        problems = ["its values are all the same" if len(frame) else "it has no values"]
    sizes = np.sqrt((z**2).mean(axis=0))
    return {
        "formulas": {key: formula.state for key, formula in formulas.items()},
        "categories": categories,
        "location": location,
        "spread": spread if spread > 1e-14 * abs(location) else 1.0,
        "root": root,
        "level": np.linalg.solve(root.T, x.mean(axis=0)),
        "sizes": np.where(sizes > 0, sizes, 1.0),
        "count": len(frame),
        "problems": [f"In marker {name!r}, {problem}." for problem in problems],
    }


def _ordinal_levels(tree: ast.expr, cohort: Cohort) -> list[Any]:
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


@dataclass(frozen=True, eq=False)
class MarkerModel(Measurement):
    name: str
    state: dict[str, Any]
    layout: Layout
    coef: Ints  # positions of the fixed effects
    own: Ints  # positions of the family's parameters
    effects: range  # its part of b

    @classmethod
    def create(cls, name: str, spec: Marker, state: dict[str, Any], layout: Layout, q: int) -> Self:
        """Add the marker's parameters to `layout`. Its effects follow `q` others."""
        formulas = {k: f.restore(state["formulas"][k]) for k, f in _formulas(spec).items()}
        categories = state["categories"]
        labels = formulas["fixed"].labels[categories is not None :]
        coef, start = layout.add(f"{name}_coef", f"{name}_term", labels), len(layout.rows)
        if categories is not None:
            gaps = [f"{a}|{b}" for a, b in pairwise(categories)]
            layout.add(f"{name}_cutpoints", f"{name}_cutpoint", gaps)
        for suffix in [*FAMILIES[spec.family].parameters(1.0), *["range"] * bool(spec.correlation)]:
            layout.add(f"{name}_{suffix}")
        own = np.arange(start, len(layout.rows))
        effects = range(q, q + len(formulas["random"].labels))
        return cls(spec, formulas, categories, name, state, layout, coef, own, effects)

    @property
    def parts(self) -> list[Formula]:
        return [self.formulas["fixed"], self.formulas["random"]]

    @property
    def effect_scales(self) -> Floats:
        """The size of each effect that would move the marker by one sd."""
        return self.state["spread"] / np.asarray(self.state["sizes"])

    def design(
        self, cohort: Cohort, subject: Ints, time: Floats, held: Floats | None = None
    ) -> Floats:
        """Return the rows [X, Z]. A hazard gives `held`, the times at which to read covariates."""
        blocks, ids = [], cohort.ids[subject]
        for formula in self.parts:
            frame = formula.frame(cohort, subject, time if held is None else held, held is not None)
            frame[cohort.names.time] = time
            blocks.append(formula.evaluate(frame, ids).T)
        return np.vstack(blocks)[self.categories is not None :].T

    def predictor(self, design: Floats, factor: int) -> list[Term]:
        """Describe a factor times the rows [X, Z] times [beta, b]."""
        targets = [(slots.OFFSET, position) for position in self.coef]
        targets += [(slots.LOADING + d, self.layout.one) for d in self.effects]
        return [
            Term(slot, column, factor, second)
            for (slot, second), column in zip(targets, design.T, strict=True)
            if column.any()
        ]

    def trajectory(self, cohort: Cohort, subject: Ints, time: Floats) -> Rows:
        """Return the linear predictor at these times, without any offset."""
        terms = self.predictor(self.design(cohort, subject, time), self.layout.one)
        return Rows(slots.FAMILY, subject, tuple(terms))

    def likelihood(self, cohort: Cohort, values: Values) -> list[Rows]:
        """Return the kernel's rows for these values. Each row's unit is its subject."""
        if not len(values.y):
            return []
        one, ones = self.layout.one, np.ones(len(values.y))

        def data(slot: int, column: Floats) -> Term:
            return Term(slot, column, one, one)

        rows = self.trajectory(cohort, values.subject, values.time)
        rows = rows.plus(data(slots.WEIGHT, ones), *self._parameter_terms(values))
        groups, other = [], np.arange(len(ones))
        if isinstance(self.family, Normal):
            exact, other = np.flatnonzero(values.n == 0), np.flatnonzero(values.n)
            residuals = rows.plus(data(slots.OFFSET, -values.y), kind=slots.NORMAL)
            if self.spec.correlation:
                gaps = data(slots.VALUE, self.gaps(cohort, values.subject, values.time))
                groups.append(residuals.plus(gaps, data(slots.EXTRA, ones), kind=slots.SERIAL))
            elif len(exact):
                groups.append(compress(residuals.take(exact, values.subject[exact]), one))
        if len(other):
            given = {slots.OFFSET: values.offset, slots.VALUE: values.y, slots.EXTRA: values.n}
            rows = rows.plus(
                *(data(*item) for item in given.items()), addresses=addresses(self.family)
            )
            groups.append(rows.take(other, values.subject[other]))
        return groups

    def _parameter_terms(self, values: Values) -> list[Term]:
        one, pair = self.layout.one, (slots.FIRST, slots.SECOND)
        if not isinstance(self.family, Ordinal):
            return [
                Term(s, np.ones(len(values.y)), p, one)
                for s, p in zip(pair, self.own, strict=False)
            ]
        return [
            Term(slot, 1.0 * (values.y == j + below), position, one)
            for j, position in enumerate(self.own)
            for slot, below in zip(pair, (1, 0), strict=True)
        ]

    def gaps(self, cohort: Cohort, subject: Ints, time: Floats) -> Floats:
        """Return the time since the subject's last value, which is endless for the first."""
        gaps = np.where(np.diff(subject, prepend=-1), 1e100, np.diff(time, prepend=0))
        problem = (
            f"Serial correlation allows one value of {self.name!r} at a time, but there are two"
        )
        col.refuse((gaps == 0) & bool(self.spec.correlation), cohort.ids[subject], problem)
        return gaps

    def arguments(self, params: Any) -> tuple[Any, Any]:
        """Pick the family's a and b from parameters (..., P), shaped to go with (..., rows)."""
        if isinstance(self.family, Ordinal):
            return params[..., None, self.own], None
        a, b = [params[..., position, None] for position in self.own] + [None] * (2 - len(self.own))
        return a, b

    def draw(
        self, rng: np.random.Generator, params: Floats, u: Floats, n: Floats, gaps: Floats
    ) -> Floats:
        """Draw values around the predictors u. `gaps` are as the method of that name gives them."""
        a, b = self.arguments(params)
        if not self.spec.correlation:
            return np.asarray(self.family.draw(rng, u, n, a, b), float)
        rho = np.exp(-gaps / b)
        innovations = rng.normal(size=len(u)) * a * np.sqrt(1 - rho**2)
        bands = np.array([np.ones(len(u)), -np.roll(rho, -1)])
        return u + solve_banded((1, 0), bands, innovations)

    def priors(self, typical_time: float) -> list[Coordinate]:
        means = self.state["location"] * np.asarray(self.state["level"])
        root, spread = np.reshape(self.state["root"], (len(means),) * 2), self.state["spread"]
        note = f"Normal, sd {WIDE * spread:.3g}, on standardised and decorrelated columns"
        skip = len(means) - len(self.coef)
        priors = [
            Coordinate("Normal", mean, WIDE * spread, note, dict(zip(self.coef, row, strict=True)))
            for mean, row in zip(means[skip:], root[skip:, skip:], strict=True)
        ]
        if isinstance(self.family, Ordinal):
            first = dict(zip(self.coef, -root[0, 1:], strict=True)) | {self.own[0]: 1.0}
            priors.append(Coordinate("Normal", 0.0, 5.0, "first ~ Normal(0, 5), centred", first))
            gap = log_normal(1.5, 1.0)._replace(note="gaps ~ LogNormal(0.4, 1)", fixed=True)
            priors += [gap._replace(combination={p: 1.0, p - 1: -1.0}) for p in self.own[1:]]
        priors += self.family.parameters(spread).values()
        return priors + [log_normal(typical_time / 10, 1.5)] * bool(self.spec.correlation)
