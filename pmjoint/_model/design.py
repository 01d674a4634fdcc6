"""A specification together with what it has learned from a study.

It turns any cohort's (subject, time) pairs into rows. It holds no subject's data, so a saved fit
can predict without any.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Self

import numpy as np

from .._data.cohort import Cohort
from .._data.names import Names
from .._data.outcomes import Outcomes
from .._data.study import StudyData
from .._errors import SpecificationError, few
from .._formula.breaks import find_breaks
from .._formula.formula import Formula
from .._formula.time_checks import find_clocks
from .._quadrature.time import Breaks, time_rule
from .._spec.hazard import Hazard
from .._spec.marker import Marker
from .._terms.associations import Link
from .._terms.parameters import Coordinate, Layout
from .._typing import Bools, Floats, Ints
from . import slots
from .clock import Clock
from .effects.base import Effects
from .effects.kinds import create_effects
from .hazard import HazardModel, learn_hazard
from .marker import MarkerModel, learn_marker
from .rows import Rows, Term
from .scales import EffectScales
from .specification import Specification
from .trajectory import Trajectory

MAX_EFFECTS, MAX_PARAMETERS = 30, 1_000
_RESOLVES_KNOTS = 15  # a time rule with this many nodes also breaks at splines' knots


def read_outcomes(study: StudyData, hazards: Mapping[str, Hazard]) -> Outcomes:
    names = study.cohort.names
    claims = {name: spec.status or (name,) for name, spec in hazards.items()}
    labels = [
        label for group in (names.censored, names.unknown, *claims.values()) for label in group
    ]
    if twice := [label for label in labels if labels.count(label) > 1]:
        raise SpecificationError(f"The status {few(twice)} is given more than one meaning.")
    return Outcomes(study.entry, study.after, study.end, study.causes(claims))


@dataclass(frozen=True, eq=False)
class Design:
    names: Names
    state: dict[str, Any]  # all that was learned, as plain values and arrays
    specification: Specification
    layout: Layout
    markers: dict[str, MarkerModel]
    causes: dict[str, HazardModel]
    effects: Effects
    coordinates: list[tuple[str, str]]  # the variable and the row that name each one

    @classmethod
    def learn(
        cls,
        study: StudyData,
        specification: Specification,
        population: str,
    ) -> Self:
        markers, hazards, _ = specification
        cohort, outcomes = study.cohort, read_outcomes(study, hazards)
        clock, end = Clock.learn(population, outcomes.entry, outcomes.end), outcomes.end
        state: dict[str, Any] = {
            "clock": clock._asdict(),
            "subjects": len(end),
            "censored": int((outcomes.cause < 0).sum()),
            "markers": {name: learn_marker(name, m, cohort, end) for name, m in markers.items()},
        }
        models = _markers(markers, state, Layout())
        state["causes"] = {
            name: learn_hazard(name, spec, cohort, outcomes, outcomes.cause == k, models, clock)
            for k, (name, spec) in enumerate(hazards.items())
        }
        design = cls.create(cohort.names, state, specification)
        design._refuse_outcomes_as_covariates()
        state["clocks"] = sorted(
            {name for f in design.predictors for name in find_clocks(f, cohort)}
        )
        return design

    def _refuse_outcomes_as_covariates(self) -> None:
        names = self.names
        used = {column for formula in self.predictors for column in formula.columns}
        if outcome := used & {names.follow_up, names.status, names.event_after}:
            raise SpecificationError(
                f"Column {few(outcome)} is the outcome, so it cannot be a covariate. For an effect "
                f"that varies with time, use {names.time!r}."
            )
        for name, marker in self.markers.items():
            if len(own := marker.response.columns) == 1 and own[0] in used:
                raise SpecificationError(
                    f"Column {own[0]!r} is the response of marker {name!r}. In a hazard, write "
                    f"value({name}). To carry it forward as a covariate, copy it to a new column."
                )

    @property
    def predictors(self) -> list[Formula]:
        """Every formula of covariates."""
        in_markers = [f for m in self.markers.values() for f in m.parts]
        return in_markers + [f for c in self.causes.values() for f in c.formulas.values()]

    @property
    def _parts(self) -> list[MarkerModel | HazardModel]:
        return [*self.markers.values(), *self.causes.values()]

    @classmethod
    def create(
        cls,
        names: Names,
        state: dict[str, Any],
        specification: Specification,
    ) -> Self:
        (markers, hazards, kind), layout = specification, Layout()
        models = _markers(markers, state, layout)
        causes = {
            name: HazardModel.create(
                name, spec, state["causes"][name], layout, models, Clock(**state["clock"])
            )
            for name, spec in hazards.items()
        }
        labels = [f"{m.name}:{x}" for m in models.values() for x in m.formulas["random"].labels]
        if not 1 <= len(labels) <= MAX_EFFECTS:
            raise SpecificationError(
                f"A joint model takes 1 to {MAX_EFFECTS} random effects, not {len(labels)}."
            )
        scales = EffectScales.join([marker.effect_scales for marker in models.values()])
        effects = create_effects(kind, labels, scales)
        coordinates = [(v.name, row) for v in layout.variables.values() for row in v.rows]
        coordinates += effects.add_to(layout)
        if len(layout.rows) > MAX_PARAMETERS:
            raise SpecificationError(
                f"The model has {len(layout.rows):,} parameters. The limit is {MAX_PARAMETERS:,}."
            )
        return cls(names, state, specification, layout, models, causes, effects, coordinates)

    def with_normal_effects(self) -> Self:
        return self.create(
            self.names, self.state, self.specification._replace(random_effects="normal")
        )

    @property
    def clock(self) -> Clock:
        return Clock(**self.state["clock"])

    @property
    def horizon(self) -> float:
        return self.clock.horizon

    @property
    def columns(self) -> set[str]:
        """The names of all the columns that the model reads."""
        used = {name for part in self._parts for f in part.formulas.values() for name in f.columns}
        return used | self.names.columns

    @property
    def n_regression(self) -> int:
        """The number of parameters before those of the effects' distribution."""
        return len(self.coordinates) - len(self.effects.priors())

    @cached_property
    def directions(self) -> int:
        """A bound on the directions of b that need nodes, whatever the subjects."""
        linked = {c.link.marker for k in self.causes.values() for c in k.coefficients if c.link}
        return sum(len(m.effects) for k, m in self.markers.items() if k in linked or not m.is_exact)

    def priors(self) -> list[Coordinate]:
        """Give the default priors of the parameters before those of the effects."""
        duration = self.clock.duration
        priors = [prior for marker in self.markers.values() for prior in marker.priors(duration)]
        return priors + [prior for cause in self.causes.values() for prior in cause.priors()]

    @property
    def baseline_coefficients(self) -> Ints:
        """The positions of splines' and steps' coefficients, and of their smoothing scales."""
        flexible = [
            c.baseline_index.ravel() for c in self.causes.values() if c.baseline.default_knots
        ]
        return np.concatenate([np.empty(0, np.intp), *flexible])

    @property
    def regression_coefficients(self) -> Ints:
        return np.concatenate([part.coef for part in self._parts])

    def refuse_unidentified(self) -> None:
        problems = [problem for part in self._parts for problem in part.state["problems"]]
        states = [f.state for part in self._parts for f in part.formulas.values()]
        lone = {
            k for s in states for k, levels in s["levels"].items() if levels and len(levels) < 2
        }
        problems += [f"Factor {name!r} has one level." for name in lone]
        if problems:
            raise SpecificationError(" ".join(["The model cannot be fitted.", *problems]))

    def vector(self, params: Mapping[str, Any]) -> Floats:
        """Check and order a user's parameters. The likelihood needs no smoothing scales."""
        priors, rows = self.priors(), self.layout.rows
        smoothing = [
            at[-1]
            for c in self.causes.values()
            if c.baseline.default_knots
            for at in c.baseline_index
        ]
        values = self.layout.vector(params, smoothing)
        for i, prior in enumerate(priors):
            value = sum(values[j] * w for j, w in (prior.combination or {i: 1.0}).items())
            if not prior.lower < value < prior.upper:
                bound = (
                    "above the one before"
                    if prior.is_gap
                    else f"in ({prior.lower:g}, {prior.upper:g})"
                )
                raise SpecificationError(f"{rows[i]} must be {bound}, not {values[i]:g}.")
        self.effects.check(values)
        return values

    def hazards(
        self, cohort: Cohort, subject: Ints, time: Floats, origin: Floats | None = None
    ) -> list[Rows]:
        """Return each cause's log hazard at these times. Each row's unit is its subject.

        `origin`, shape (rows, causes), is the time from which each baseline runs, by default 0.
        """

        @cache
        def follow(link: Link) -> Floats:
            path = Trajectory(self.markers[link.marker], cohort, self.horizon)
            return path.rows(link, subject, time)

        clocks = [time] * len(self.causes) if origin is None else time - origin.T
        return [
            Rows(slots.EXPOSURE, subject, tuple(cause.terms(cohort, subject, time, clock, follow)))
            for cause, clock in zip(self.causes.values(), clocks, strict=True)
        ]

    def weighted(self, rows: list[Rows], weight: Floats, unit: Ints, kind: int) -> list[Rows]:
        """Give the causes' rows their weights, units and kind."""
        term = Term(slots.WEIGHT, weight, self.layout.one, self.layout.one)
        return [Rows(kind, unit, (*each.terms, term)) for each in rows]

    def breaks(self, cohort: Cohort, nodes: int, *more: tuple[Ints, Floats]) -> Breaks:
        """Collect the times at which a hazard may jump, and `more` by subject."""
        soft = nodes >= _RESOLVES_KNOTS
        lagged: list[tuple[Formula, float]] = []
        common: list[float] = []
        for cause in self.causes.values():
            lagged += [(formula, 0.0) for formula in cause.formulas.values()]
            lagged += [
                (f, link.lag) for link in cause.links for f in self.markers[link.marker].parts
            ]
            if cause.baseline.has_jumps or (soft and cause.baseline.knots):
                common += [*cause.baseline.knots, self.horizon]
        return find_breaks(cohort, lagged, self.horizon, soft, common, list(more))

    def time_nodes(
        self,
        subject: Ints,
        start: Floats,
        end: Floats,
        breaks: Breaks,
        nodes: int,
        closed: Bools | None = None,
    ) -> tuple[Ints, Floats, Floats]:
        """Return each node's interval, time and weight, for the hazards over (start, end]."""
        singular = any(cause.baseline.is_singular for cause in self.causes.values())
        return time_rule(subject, start, end, breaks, nodes, self.horizon, singular, closed)

    def exposure(
        self, cohort: Cohort, subject: Ints, start: Floats, end: Floats, breaks: Breaks, nodes: int
    ) -> list[Rows]:
        """Return the rows of each cause's cumulative hazard. Each interval is a unit."""
        unit, time, weight = self.time_nodes(subject, start, end, breaks, nodes)
        return self.weighted(
            self.hazards(cohort, subject[unit], time), weight, unit, slots.EXPOSURE
        )


def _markers(
    specs: Mapping[str, Marker], state: dict[str, Any], layout: Layout
) -> dict[str, MarkerModel]:
    models, q = {}, 0
    for name, spec in specs.items():
        models[name] = MarkerModel.create(name, spec, state["markers"][name], layout, q)
        q = models[name].effects.stop
    return models
