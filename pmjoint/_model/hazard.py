"""One hazard's submodel: the rows of its log hazard, and its priors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from .._data.cohort import Cohort
from .._formula.formula import Counts, Formula
from .._formula.parsing import parse
from .._spec.hazard import Hazard
from .._terms.associations import ASSOCIATIONS, Link
from .._terms.baselines import BASELINES, Baseline
from .._terms.parameters import WIDE, Centring, Coordinate, Layout
from .._typing import Floats, Ints
from . import slots
from .clock import Clock
from .coefficients import FRAILTY, Coefficient, read_coefficients
from .marker import MarkerModel
from .rows import Rows, Term


def hazard_formulas(spec: Hazard) -> dict[str, Formula]:
    text = str(spec.formula).strip().removeprefix("~").strip() or "1"
    # The baseline is the intercept, so factors are always coded against one.
    formulas = {"terms": Formula.read(parse(f"{text} + 1"), [*ASSOCIATIONS, FRAILTY])}
    if spec.strata is not None:
        formulas["strata"] = Formula.read(parse(f"0 + C(`{spec.strata}`)"))
    return formulas


def create_baseline(spec: Hazard, state: dict[str, Any], clock: Clock) -> Baseline:
    horizon, typical = state.get("gaps") or (clock.horizon, clock.typical)
    return BASELINES[spec.baseline](
        tuple(state["knots"]), state["start"], horizon, typical, state["ties"]
    )


@dataclass(frozen=True, eq=False)
class HazardModel:
    name: str
    spec: Hazard
    formulas: dict[str, Formula]
    state: dict[str, Any]
    layout: Layout
    markers: dict[str, MarkerModel]
    coefficients: list[Coefficient]
    coef: Ints  # their positions
    baseline: Baseline
    strata: list[Any]  # [None] if there are none
    baseline_index: Ints  # (strata, parameters): positions of the baselines' parameters
    frailty: int | None  # the place of its own in b

    @classmethod
    def create(
        cls,
        name: str,
        spec: Hazard,
        state: dict[str, Any],
        layout: Layout,
        markers: dict[str, MarkerModel],
        frailties: dict[str, int],
        clock: Clock,
    ) -> Self:
        """Add the cause's parameters to `layout`."""
        formulas = {k: f.restore(state["formulas"][k]) for k, f in hazard_formulas(spec).items()}
        coefficients = read_coefficients(name, formulas["terms"], markers, frailties)
        coef = layout.add(f"{name}_coef", f"{name}_term", [c.label for c in coefficients])
        baseline = create_baseline(spec, state, clock)
        strata: list[Any] = [None]
        if "strata" in formulas:
            (transform,) = formulas["strata"].state["transforms"].values()
            strata = transform["levels"]
        blocks = []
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
            markers,
            coefficients,
            coef,
            baseline,
            strata,
            np.hstack(blocks),
            frailties.get(name),
        )

    @property
    def links(self) -> list[Link]:
        """The associations that follow a trajectory."""
        return [c.link for c in self.coefficients if c.link and c.effect is None]

    @property
    def stay(self) -> float:
        """The mean length of the pause that follows its event."""
        return self.state.get("stay", 0.0)

    def strata_at(self, cohort: Cohort, subject: Ints, time: Floats) -> Floats:
        """Mark each row's stratum, shape (rows, strata)."""
        if "strata" not in self.formulas:
            return np.ones((len(time), 1))
        return self.formulas["strata"].rows(cohort, subject, time, True)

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

    def terms(
        self,
        cohort: Cohort,
        subject: Ints,
        time: Floats,
        clock: Floats | None,
        counts: Counts | None,
        follow: Callable[[Link], Floats],
    ) -> list[Term]:
        """Describe the log hazard, with its baseline at `clock`, or else without it.

        `follow` gives an association's rows [X, Z].
        """
        design, one = (
            self.formulas["terms"].rows(cohort, subject, time, True, counts),
            self.layout.one,
        )
        terms = (
            []
            if clock is None
            else self.baseline_terms(clock, self.strata_at(cohort, subject, time))
        )
        if self.frailty is not None:
            terms.append(Term(slots.LOADING + self.frailty, np.ones(len(time)), one, one))
        for position, (_, j, link, effect) in zip(self.coef, self.coefficients, strict=True):
            if link is None or effect is not None:
                slot = slots.OFFSET if effect is None else slots.LOADING + effect
                terms.append(Term(slot, design[:, j], position, self.layout.one))
                continue
            terms += self.markers[link.marker].predictor(
                follow(link) * design[:, j, None], position
            )
        return terms

    def centring(self) -> list[Centring]:
        found, strata = [], len(self.strata)
        plain = [
            position for position, c in zip(self.coef, self.coefficients, strict=True) if not c.link
        ]
        for each in self.state["centring"]:
            link = self.coefficients[each["term"]].link
            assert link is not None
            shifts = dict(zip(plain, each["shares"][strata:], strict=True))
            for at, share in zip(self.baseline_index, each["shares"], strict=False):
                shifts |= dict.fromkeys(self.baseline.constant(at), share)
            mean = dict(zip(self.markers[link.marker].coef, each["row"], strict=True))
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
                rate + self.baseline.shift(),
                2 * WIDE,
                note,
                means | self.baseline.level(at),
            )
            for position, prior in zip(at, [level, *self.baseline.shape_priors(at)], strict=True):
                priors[position] = self._of_typical_curve(prior, at)
        return [priors[position] for position in sorted(priors)]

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
