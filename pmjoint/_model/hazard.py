"""One hazard's submodel: the rows of its log hazard, and its priors."""

import ast
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import numpy as np
import pandas as pd

from .._data.cohort import Cohort
from .._formula.formula import Counts, Formula
from .._formula.language import reads_counts
from .._formula.parsing import parse
from .._spec.hazard import Hazard
from .._terms.associations import Link
from .._terms.baselines import BASELINES, Baseline
from .._terms.parameters import WIDE, Centring, Coordinate, Layout
from .._typing import Floats, Ints
from . import slots
from .clock import Clock
from .coefficients import (
    Coefficient,
    Source,
    Sources,
    curved_factors,
    read_coefficients,
    special_functions,
)
from .curves import Compiler
from .groups import Group, split_groups
from .hazard_scales import ASSOCIATION_SDS
from .predictor import Predictor
from .program import Program, Value
from .rows import Curve, Rows, Term
from .stays import StayLengths
from .strata import Strata, strata_formulas

_BETWEEN_GROUPS = 0.4  # a large sd of log hazards, so that its prior is half-normal with sd 1


def hazard_formulas(spec: Hazard) -> dict[str, Formula]:
    text = split_groups(str(spec.formula))[0].strip().removeprefix("~").strip() or "1"
    # The baseline is the intercept, so factors are always coded against one.
    formulas = {"terms": Formula.read(parse(f"{text} + 1"), special_functions())}
    if spec.offset is not None and reads_counts(spec.offset):
        formulas["offset"] = Formula.read(parse(f"0 + I({spec.offset})"), special=["count"])
    elif spec.offset is not None:
        formulas["offset"] = Formula.expression(spec.offset)
    return formulas | strata_formulas(spec)


def counted_hazards(formulas: dict[str, Formula]) -> list[str]:
    """List the hazards whose counts a hazard's terms, strata or offset read."""
    return list(dict.fromkeys(name for formula in formulas.values() for name in formula.counted))


def create_baseline(spec: Hazard, state: dict[str, Any], clock: Clock) -> Baseline:
    horizon, typical = state.get("gaps") or (clock.horizon, clock.typical)
    start, horizon = spec.boundary or (state["start"], horizon)
    knots, ties = state["knots"], state["ties"]
    if state.get("searched_knots"):
        # The search keeps them too far apart for a spike at any other tied time.
        (start, *knots, horizon), ties = state["searched_knots"], state["exposed_ties"]
    return BASELINES[spec.baseline](tuple(knots), start, horizon, typical, ties)


@dataclass(frozen=True, eq=False)
class HazardModel:
    name: str
    spec: Hazard
    formulas: dict[str, Formula]
    state: dict[str, Any]
    layout: Layout
    predictors: dict[str, Predictor]
    coefficients: list[Coefficient]
    coef: Ints  # their positions
    baseline: Baseline
    stratification: Strata
    baseline_index: Ints  # (strata, parameters): positions of the baselines' parameters
    frailty: int | None  # the place of its own in b
    groups: list[Group]
    curves: dict[str, tuple[ast.expr, dict[str, Source]]]  # see `Sources.in_curve`

    @classmethod
    def create(
        cls,
        name: str,
        spec: Hazard,
        state: dict[str, Any],
        layout: Layout,
        sources: Sources,
        clock: Clock,
        places: Iterator[int | None],
    ) -> Self:
        """Add the cause's parameters to `layout`."""
        formulas = {k: f.restore(state["formulas"][k]) for k, f in hazard_formulas(spec).items()}
        coefficients = read_coefficients(name, formulas["terms"], sources)
        coef = layout.add(f"{name}_coef", f"{name}_term", [c.label for c in coefficients])
        baseline = create_baseline(spec, state, clock)
        stratification = Strata.create(spec, formulas, state.get("strata"))
        strata, blocks = stratification.labels, []
        for suffix, size in baseline.variables().items():
            keys = [(s, j) for s in strata for j in (range(size) if size else [None])]
            labels = [", ".join(str(part) for part in key if part is not None) for key in keys]
            dim = f"{name}_basis" if size else f"{name}_stratum" if spec.strata else None
            blocks.append(layout.add(f"{name}_{suffix}", dim, labels).reshape(len(strata), -1))
        return cls(
            name,
            spec,
            formulas,
            state,
            layout,
            sources.predictors,
            coefficients,
            coef,
            baseline,
            stratification,
            np.hstack(blocks),
            sources.frailties.get(name),
            Group.create_all(name, state, layout, places),
            {
                x: sources.in_curve(x, formulas["terms"].special[x])
                for x in curved_factors(formulas["terms"])
            },
        )

    @property
    def sources(self) -> list[Source]:
        """Every association."""
        linear = [Source(c.link, c.effect) for c in self.coefficients if c.link]
        return list(
            dict.fromkeys([*linear, *(s for _, own in self.curves.values() for s in own.values())])
        )

    @property
    def links(self) -> list[Link]:
        """The associations that follow a trajectory."""
        return [source.link for source in self.sources if source.effect is None]

    @property
    def searched_knots(self) -> list[float] | None:
        """The knots and ends that took the place of the first ones, if those were too few."""
        return self.state.get("searched_knots")

    @property
    def needs_breaks(self) -> bool:
        """Whether even the coarsest rule over time must break at its baseline's knots."""
        return bool(self.searched_knots or self.spec.boundary or self.baseline.has_narrow_gap)

    @property
    def is_baseline_alone(self) -> bool:
        """Whether nothing that is fitted tells its subjects apart."""
        return not (self.coefficients or self.groups) and self.frailty is None

    @property
    def stays(self) -> StayLengths:
        """The lengths of the pauses that follow its events."""
        return StayLengths(**self.state["stays"])

    @property
    def strata(self) -> list[Any]:
        """The strata's labels, or [None] if there are none."""
        return self.stratification.labels

    def strata_at(
        self, cohort: Cohort, subject: Ints, time: Floats, counts: Counts | None = None
    ) -> Floats:
        """Mark each row's stratum, shape (rows, strata). Without `counts`, those are 0."""
        return self.stratification.at(cohort, subject, time, counts)

    def offset_at(
        self, cohort: Cohort, subject: Ints, time: Floats, counts: Counts | None = None
    ) -> Floats:
        if "offset" not in self.formulas:
            return np.zeros(len(time))
        return self.formulas["offset"].rows(cohort, subject, time, True, counts)[:, 0]

    def baseline_rows(self, time: Floats) -> Rows:
        """Return log lambda_0 at these times, for one stratum after another."""
        strata = np.repeat(np.eye(len(self.strata)), len(time), axis=0)
        terms = self.baseline_terms(np.tile(time, len(self.strata)), strata)
        return Rows(slots.EXPOSURE, np.zeros(len(strata), np.intp), tuple(terms))

    def baseline_terms(self, time: Floats, strata: Floats) -> list[Term]:
        """Describe log lambda_0. `strata` (rows, strata) says which one each row is in."""
        return [
            Term(slots.OFFSET, column * inside, factor, self.layout.one)
            for at, inside in zip(self.baseline_index, strata.T, strict=True)
            for column, factor in self.baseline.columns(time, at, self.layout)
        ]

    def rows(
        self,
        cohort: Cohort,
        subject: Ints,
        time: Floats,
        clock: Floats | None,
        counts: Counts | None,
        follow: Callable[[Link], Floats],
    ) -> Rows:
        """Return the log hazard, with its baseline at `clock`, or else without it.

        `follow` gives an association's rows [X, Z].
        """
        formula, one, ones = self.formulas["terms"], self.layout.one, np.ones(len(time))
        design, terms = formula.rows(cohort, subject, time, True, counts), []
        if clock is not None:
            terms += self.baseline_terms(clock, self.strata_at(cohort, subject, time, counts))
        if "offset" in self.formulas:
            offset = self.offset_at(cohort, subject, time, counts)
            terms.append(Term(slots.OFFSET, offset, one, one))
        if self.frailty is not None:
            terms.append(Term(slots.LOADING + self.frailty, ones, one, one))
        terms += [term for group in self.groups for term in group.terms(cohort, subject, ones, one)]

        def times(source: Source, column: Floats, factor: int) -> list[Term]:
            if source.effect is not None:
                return [Term(slots.LOADING + source.effect, column, factor, one)]
            rows = follow(source.link) * column[:, None]
            return self.predictors[source.link.marker].terms(cohort, subject, rows, factor)

        for position, c in zip(self.coef, self.coefficients, strict=True):
            if c.link is not None:
                terms += times(Source(c.link, c.effect), design[:, c.column], position)
            elif c.is_plain:
                terms.append(Term(slots.OFFSET, design[:, c.column], position, one))
        curve = None
        if self.curves:
            frame = formula.frame(cohort, subject, time, True, counts)
            curve = self.curve(frame, design, lambda source: times(source, ones, one))
        return Rows(slots.EXPOSURE, subject, tuple(terms), curve=curve)

    def curve(
        self, frame: pd.DataFrame, design: Floats, read: Callable[[Source], list[Term]]
    ) -> Curve | None:
        """Return the sum of the curved terms. `read` describes an association."""
        if not self.curves:
            return None
        program, one, formula = Program(), self.layout.one, self.formulas["terms"]
        association = cache(lambda source: program.input(read(source)))

        def data(column: Floats, factor: int = one) -> Value:
            return program.input([Term(slots.OFFSET, column, factor, one)])

        @cache
        def factor(text: str, key: Any) -> Value:
            (tree, sources), state = self.curves[text], formula.state["curves"][text]
            compiler = Compiler(
                formula.evaluator(frame), state, lambda x: association(sources[x]), data
            )
            return compiler.column(tree, key)

        products = [
            math.prod(
                (factor(*each) for each in c.curve), start=data(design[:, c.column], position)
            )
            for position, c in zip(self.coef, self.coefficients, strict=True)
            if c.curve
        ]
        return Curve.of(program, sum(products[1:], products[0]))

    @property
    def term_sds(self) -> Floats:
        """The sd between subjects of what each coefficient multiplies, as its prior takes it."""
        count = len(self.strata)
        sizes = np.linalg.norm(np.asarray(self.state["root"])[count:, count:], axis=0)
        return sizes / [1.0 if c.is_plain else ASSOCIATION_SDS for c in self.coefficients]

    def typical_terms(self, time: Floats, params: Floats) -> Floats:
        """Return the mean of the other terms for each draw, in the order of `baseline_rows`."""
        root, count = np.asarray(self.state["root"]), len(self.strata)
        means = np.repeat(root[:count, count:] / np.diag(root)[:count, None], len(time), axis=0)
        if np.any(self.state["curves"]):
            means += np.tile(self.baseline.basis(time) @ self.state["curves"], (count, 1))
        return params[:, self.coef] @ means.T + self.typical_offset

    @property
    def typical_offset(self) -> float:
        return float(self.state.get("offset", 0.0))

    def centring(self) -> list[Centring]:
        found, strata = [], len(self.strata)
        plain = [
            position for position, c in zip(self.coef, self.coefficients, strict=True) if c.is_plain
        ]
        for each in self.state["centring"]:
            link = self.coefficients[each["term"]].link
            assert link is not None
            shifts = dict(zip(plain, each["shares"][strata:], strict=True))
            for at, share in zip(self.baseline_index, each["shares"], strict=False):
                shifts |= dict.fromkeys(self.baseline.constant(at), share)
            mean = dict(zip(self.predictors[link.marker].coef, each["row"], strict=True))
            found.append(Centring(self.coef[each["term"]], mean, shifts))
        return found

    def priors(self) -> list[Coordinate]:
        root, count = np.asarray(self.state["root"]), len(self.strata)
        note = f"Normal, sd {WIDE:g}, on standardised and decorrelated columns"
        priors = {
            position: Coordinate("Normal", 0.0, WIDE, note, dict(zip(self.coef, row, strict=True)))
            for position, row in zip(self.coef, root[count:, count:], strict=True)
        }
        rate = self.state["log_rate"]
        note = f"a typical subject's log hazard ~ Normal({rate:.3g}, {2 * WIDE:g})"
        for s, at in enumerate(self.baseline_index):
            means = dict(zip(self.coef, root[s, count:] / root[s, s], strict=True))
            level = Coordinate(
                "Normal",
                rate - self.typical_offset + self.baseline.shift(),
                2 * WIDE,
                note,
                means | self.baseline.level(at),
            )
            for position, prior in zip(at, [level, *self.baseline.shape_priors(at)], strict=True):
                priors[position] = self._of_typical_curve(prior, at)
        of_groups = [prior for group in self.groups for prior in group.priors(_BETWEEN_GROUPS)]
        return [priors[position] for position in sorted(priors)] + of_groups

    def _of_typical_curve(self, prior: Coordinate, at: Ints) -> Coordinate:
        """Restate a prior of the baseline as one of the baseline plus the terms' mean curves."""
        curves = np.asarray(self.state["curves"])
        if prior.combination is None or not curves.any():
            return prior
        combination = dict(prior.combination)
        weights = [combination.get(position, 0.0) for position in at[: len(curves)]]
        for position, weight in zip(self.coef, weights @ curves, strict=True):
            if weight:
                combination[position] = combination.get(position, 0.0) + weight
        return prior._replace(combination=combination)
