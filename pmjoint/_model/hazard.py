"""One hazard's submodel: the rows of its log hazard, and its priors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from .._data.cohort import Cohort
from .._data.outcomes import Outcomes
from .._errors import SpecificationError, few
from .._formula.formula import Formula
from .._formula.parsing import parse
from .._formula.time_checks import refuse_single_moments
from .._spec.hazard import Hazard
from .._terms.associations import ASSOCIATIONS, Link
from .._terms.baselines import BASELINES, Baseline
from .._terms.parameters import WIDE, Centring, Coordinate, Layout
from .._typing import Bools, Floats, Ints
from . import slots
from .clock import Clock
from .coefficients import Coefficient, read_coefficients
from .hazard_scales import HazardScales
from .marker import MarkerModel
from .rows import Term


def _formulas(spec: Hazard) -> dict[str, Formula]:
    text = str(spec.formula).strip().removeprefix("~").strip() or "1"
    # The baseline is the intercept, so factors are always coded against one.
    formulas = {"terms": Formula.read(parse(f"{text} + 1"), ASSOCIATIONS)}
    if spec.strata is not None:
        formulas["strata"] = Formula.read(parse(f"0 + C(`{spec.strata}`)"))
    return formulas


def learn_hazard(
    name: str,
    spec: Hazard,
    cohort: Cohort,
    outcomes: Outcomes,
    is_own: Bools,
    markers: dict[str, MarkerModel],
    clock: Clock,
) -> dict[str, Any]:
    """Work out what the model takes from the data: encodings, knots and scales for the priors."""
    formulas = {key: formula.with_levels(cohort) for key, formula in _formulas(spec).items()}
    subject, entry, time = np.arange(len(cohort)), outcomes.entry, outcomes.end
    points = [(subject, time)] + [pair for f in formulas.values() for pair in f.changes(cohort)]
    if cohort.names.time in formulas["terms"].columns:
        points += [(subject, entry + (time - entry) * share) for share in (0.01, 1 / 3, 2 / 3)]
    subject, time = (np.concatenate(part) for part in zip(*points, strict=True))
    at_risk = (time > 0) & (time <= outcomes.end[subject])  # visits may lie outside follow-up
    subject, time = subject[at_risk], time[at_risk]
    formulas = {k: f.encode(f.frame(cohort, subject, time, True)) for k, f in formulas.items()}
    coefficients = read_coefficients(formulas["terms"], markers)

    strata, labels, problems = np.ones((len(time), 1)), ["Intercept"], []
    if "strata" in formulas:
        strata = formulas["strata"].rows(cohort, subject, time, True)
        labels = formulas["strata"].labels
    events = is_own @ strata[: len(cohort)]
    if not is_own.any():
        problems.append(f"no subject has the status {few(spec.status or [name])}")
    elif not events.all():
        problems.append(f"there are no events in stratum {few(np.array(labels)[events == 0])}")
    design = formulas["terms"].rows(cohort, subject, time, True)
    knots = _knots(spec, outcomes, is_own, clock)
    shape = {
        "knots": knots,
        "start": clock.start if clock.start < min(knots, default=np.inf) else 0.0,
        "ties": _heavy_ties(outcomes, is_own),
    }
    scales, redundant = HazardScales(
        formulas["terms"],
        coefficients,
        markers,
        _baseline(spec, shape, clock),
        cohort,
        entry,
        outcomes.end,
    ).learn(strata, labels, design, time)
    followed = [
        part
        for c in coefficients
        if c.link and c.effect is None
        for part in markers[c.link.marker].parts
    ]
    for formula in [*formulas.values(), *followed]:
        refuse_single_moments(formula, cohort.names.time)
    for link in {c.link for c in coefficients if c.link and c.link.kind == "slope"}:
        if not any(cohort.names.time in part.columns for part in markers[link.marker].parts):
            problems.append(f"slope({link.marker}) is constant, as that marker has no time in it")
    exposure = (outcomes.end - outcomes.entry).sum()
    return {
        "formulas": {key: formula.state for key, formula in formulas.items()},
        **shape,
        **scales,
        "log_rate": float(np.log(max(int(is_own.sum()), 0.5) / exposure)),
        "count": int(is_own.sum()),
        "problems": [f"In hazard {name!r}, {problem}." for problem in problems + redundant],
    }


def _baseline(spec: Hazard, state: dict[str, Any], clock: Clock) -> Baseline:
    times = state["start"], clock.horizon, clock.typical
    return BASELINES[spec.baseline](tuple(state["knots"]), *times, state["ties"])


def _heavy_ties(outcomes: Outcomes, is_own: Bools) -> int:
    """Count the repeats of each exact time that holds over a twentieth of a cause's events."""
    times = outcomes.end[is_own & (outcomes.after == outcomes.end)]
    counts = np.unique(times, return_counts=True)[1]
    return int((counts[counts > len(times) / 20] - 1).sum())


def _knots(spec: Hazard, outcomes: Outcomes, is_own: Bools, clock: Clock) -> list[float]:
    baseline, horizon = BASELINES[spec.baseline], clock.horizon
    if isinstance(spec.knots, tuple):
        # A spline is constant past the longest follow-up, so it has no use for later knots.
        edges = [0.0, *spec.knots, np.inf if baseline.has_jumps else horizon]
        if not (np.diff(edges) > 0).all():
            raise SpecificationError(
                f"Knots must increase, and lie between 0 and the longest follow-up, {horizon:g}."
            )
        return list(spec.knots)
    count = baseline.default_knots if spec.knots is None else spec.knots
    # Splines share knots across causes. Each piece of a step function needs events of its own.
    times = np.unique(outcomes.end[is_own if baseline.has_jumps else outcomes.cause >= 0])
    if not isinstance(count, int | np.integer) or (baseline.has_jumps and len(times) < 2):
        return []
    if len(times) < 2:
        times = np.array([clock.start, horizon])
    count = min(count, len(times) - 1) if baseline.has_jumps else count
    return list(np.quantile(times, np.arange(1, count + 1) / (count + 1)).tolist())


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

    @classmethod
    def create(
        cls,
        name: str,
        spec: Hazard,
        state: dict[str, Any],
        layout: Layout,
        markers: dict[str, MarkerModel],
        clock: Clock,
    ) -> Self:
        """Add the cause's parameters to `layout`."""
        formulas = {k: f.restore(state["formulas"][k]) for k, f in _formulas(spec).items()}
        coefficients = read_coefficients(formulas["terms"], markers)
        coef = layout.add(f"{name}_coef", f"{name}_term", [c.label for c in coefficients])
        baseline = _baseline(spec, state, clock)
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
        )

    @property
    def links(self) -> list[Link]:
        """The associations that follow a trajectory."""
        return [c.link for c in self.coefficients if c.link and c.effect is None]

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
        clock: Floats,
        follow: Callable[[Link], Floats],
    ) -> list[Term]:
        """Describe the log hazard, with its baseline at `clock`. `follow` gives rows [X, Z]."""
        design = self.formulas["terms"].rows(cohort, subject, time, True)
        strata = np.ones((len(time), 1))
        if "strata" in self.formulas:
            strata = self.formulas["strata"].rows(cohort, subject, time, True)
        terms = self.baseline_terms(clock, strata)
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
