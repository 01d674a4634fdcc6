"""A specification together with what it has learned from a study.

It turns any cohort's (subject, time) pairs into rows. It holds no subject's data, so a saved fit
can predict without any.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal, Self

import numpy as np

from .._data import columns as col
from .._data.cohort import Cohort
from .._data.events import among
from .._data.names import Names
from .._data.outcomes import Outcomes
from .._data.study import StudyData
from .._errors import SpecificationError, few
from .._formula.breaks import find_breaks
from .._formula.formula import Counts, Formula
from .._formula.time_checks import find_clocks
from .._quadrature.time import Breaks, time_rule
from .._spec.hazard import Hazard
from .._spec.marker import Marker
from .._terms.associations import Link
from .._terms.parameters import Coordinate, Layout
from .._typing import Bools, Floats, Ints
from . import slots
from .clock import Clock
from .coefficients import has_frailty
from .courses import Courses
from .effects.base import Effects
from .effects.kinds import create_effects
from .graph import STUDY_CLOCK, Graph, RiskSet
from .hazard import HazardModel, hazard_formulas
from .hazard_learning import HazardLearner
from .marker import MarkerModel, learn_marker
from .measurement import Values
from .outcomes import find_hidden, read_outcomes, with_last_seen
from .rows import Rows, Term
from .scales import FRAILTY_SCALES, EffectScales
from .specification import Specification
from .trajectory import Trajectory

MAX_EFFECTS, MAX_PARAMETERS = 30, 1_000
_RESOLVES_KNOTS = 15  # a time rule with this many nodes also breaks at splines' knots


@dataclass(frozen=True, eq=False)
class Design:
    names: Names
    state: dict[str, Any]  # all that was learned, as plain values and arrays
    specification: Specification
    layout: Layout
    markers: dict[str, MarkerModel]
    causes: dict[str, HazardModel]
    graph: Graph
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
        cohort, entry, end = study.cohort, study.entry, study.end
        clock, (graph, frailties) = (
            Clock.learn(population, entry, end),
            _structure(cohort.names, hazards),
        )
        state: dict[str, Any] = {
            "clock": clock._asdict(),
            "subjects": len(end),
            "censored": int(among(study.status, cohort.names.censored).sum()),
            "markers": {name: learn_marker(name, m, cohort, end) for name, m in markers.items()},
        }
        models = _markers(markers, state, Layout())
        visits = {
            graph.kind_of(k): models[h.visits].read(cohort)[:2]
            for k, h in hazards.items()
            if h.visits
        }
        outcomes = read_outcomes(cohort, graph, entry, end, visits)
        learner = HazardLearner(
            cohort,
            outcomes,
            Courses(graph, outcomes),
            graph,
            models,
            _places(frailties, models),
            clock,
        )
        state["hidden"] = find_hidden(cohort, graph, outcomes)
        state["unknown"] = int((outcomes.cause == len(graph.statuses)).sum())
        state["causes"] = {name: learner.learn(name, spec) for name, spec in hazards.items()}
        design = cls.create(cohort.names, state, specification)
        design.refuse_unknown_origins(cohort, outcomes)
        design._refuse_outcomes_as_covariates()
        state["clocks"] = sorted(
            {name for f in design.predictors for name in find_clocks(f, cohort)}
        )
        return design

    def _refuse_outcomes_as_covariates(self) -> None:
        names = self.names
        used = {column for formula in self.predictors for column in formula.columns}
        if outcome := used & {names.follow_up, names.status, names.event_after, names.last_seen}:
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
        graph, frailties = _structure(names, hazards)
        places, clock = _places(frailties, models), Clock(**state["clock"])
        causes = {
            name: HazardModel.create(
                name, spec, state["causes"][name], layout, models, places, clock
            )
            for name, spec in hazards.items()
        }
        labels = [f"{m.name}:{x}" for m in models.values() for x in m.formulas["random"].labels]
        owners: list[str | None] = [m.name for m in models.values() for _ in m.effects]
        labels += [f"{name}:frailty" for name in frailties]
        if not bool(models) <= len(labels) <= MAX_EFFECTS:
            raise SpecificationError(
                f"A joint model takes 1 to {MAX_EFFECTS} random effects, not {len(labels)}."
            )
        scales = [marker.effect_scales for marker in models.values()] + [FRAILTY_SCALES] * len(
            frailties
        )
        effects = create_effects(
            kind, labels, EffectScales.join(scales), owners + [None] * len(frailties)
        )
        coordinates = [(v.name, row) for v in layout.variables.values() for row in v.rows]
        coordinates += effects.add_to(layout)
        if len(layout.rows) > MAX_PARAMETERS:
            raise SpecificationError(
                f"The model has {len(layout.rows):,} parameters. The limit is {MAX_PARAMETERS:,}."
            )
        return cls(names, state, specification, layout, models, causes, graph, effects, coordinates)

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
        needed = [m for k, m in self.markers.items() if k in linked or not m.is_exact]
        return sum(len(m.effects) for m in needed) + self.effects.owners.count(None)

    @property
    def hidden(self) -> list[int]:
        """The kinds of transition that are found only at visits."""
        return self.state.get("hidden", [])

    @property
    def stays(self) -> Floats:
        """The mean stay after each kind of event, with the unknown one last."""
        stays = np.zeros(len(self.graph.statuses) + 1)
        stays[self.graph.kind] = [cause.stay for cause in self.causes.values()]
        return stays

    def outcomes(
        self, cohort: Cohort, entry: Floats, end: Floats, values: Mapping[str, Values]
    ) -> Outcomes:
        """Read what happened to a cohort until `end`. `values` are its markers'."""
        graph, specs = self.graph, self.specification.hazards
        visits = {graph.kind_of(k): values[h.visits][:2] for k, h in specs.items() if h.visits}
        stays = None if cohort.landmark is None else self.stays
        outcomes = read_outcomes(cohort, graph, entry, end, visits, stays)
        self.refuse_unknown_origins(cohort, outcomes)
        if self.hidden:
            return with_last_seen(cohort, graph, outcomes, [v[:2] for v in values.values()])
        return outcomes

    def refuse_unknown_origins(self, cohort: Cohort, outcomes: Outcomes) -> None:
        if self.clock.population == "origin":
            moves = outcomes.events.where(self.graph.changes_state[outcomes.events.kind])
            col.refuse(
                (moves.time > 0) & (moves.time <= outcomes.entry[moves.subject]),
                cohort.ids[moves.subject],
                "Under population='origin' nothing may change state before entry, but it does",
                "Use population='entrants', under which subjects may enter in any state.",
            )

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

    def require(self, what: Literal["markers", "hazards", "random effects"]) -> None:
        """Refuse a call that is about a part which the model lacks."""
        parts = {"markers": self.markers, "hazards": self.causes, "random effects": self.effects.q}
        if not parts[what]:
            raise SpecificationError(f"This call is about {what}, and the model has none.")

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
        self,
        cohort: Cohort,
        subject: Ints,
        time: Floats,
        which: Sequence[int] | None = None,
        clock: Floats | Literal[False] | None = None,
        counts: Counts | None = None,
    ) -> list[Rows]:
        """Return the log hazards `which`, by default all. Each row's unit is its subject.

        Baselines are taken at `clock`, by default the time, or are left out if that is False.
        """

        @cache
        def follow(link: Link) -> Floats:
            path = Trajectory(self.markers[link.marker], cohort, self.horizon)
            return path.rows(link, subject, time)

        at = time if clock is None else None if clock is False else clock
        return [
            Rows(
                slots.EXPOSURE,
                subject,
                tuple(cause.terms(cohort, subject, time, at, counts, follow)),
            )
            for cause in self.select(which)
        ]

    def select(self, which: Sequence[int] | None) -> list[HazardModel]:
        causes = list(self.causes.values())
        return causes if which is None else [causes[k] for k in which]

    def weighted(self, rows: list[Rows], weight: Floats, unit: Ints, kind: int) -> list[Rows]:
        """Give the causes' rows their weights, units and kind."""
        term = Term(slots.WEIGHT, weight, self.layout.one, self.layout.one)
        return [Rows(kind, unit, (*each.terms, term)) for each in rows]

    def breaks(
        self, cohort: Cohort, nodes: int, risk_set: RiskSet | None, *more: tuple[Ints, Floats]
    ) -> Breaks:
        """Collect the times at which these hazards may jump, and `more` by subject.

        Without a `risk_set` they are for every hazard, on the study's clock.
        """
        soft = nodes >= _RESOLVES_KNOTS
        lagged: list[tuple[Formula, float]] = []
        knots: list[float] = []
        for each in [risk_set] if risk_set else self.graph.risk_sets:
            # Recurrences have no nodes of their own, so the rule must see every piece of a spline.
            at_knots = soft or (each.is_recurrent and each.clock == STUDY_CLOCK)
            for cause in self.select(each.hazards):
                lagged += [(formula, 0.0) for formula in cause.formulas.values()]
                lagged += [
                    (f, link.lag) for link in cause.links for f in self.markers[link.marker].parts
                ]
                baseline = cause.baseline
                if (risk_set or each.clock == STUDY_CLOCK) and (
                    baseline.has_jumps or (at_knots and baseline.knots)
                ):
                    knots += [*baseline.knots, baseline.horizon]
        found = find_breaks(cohort, lagged, self.horizon, soft, list(more))
        return found._replace(knots=np.unique(knots))

    def time_nodes(
        self,
        subject: Ints,
        start: Floats,
        end: Floats,
        breaks: Breaks,
        nodes: int,
        risk_set: RiskSet | None = None,
        closed: Bools | None = None,
        origin: Floats | None = None,
    ) -> tuple[Ints, Floats, Floats]:
        """Apply `time_rule` for these hazards, by default all."""
        singular = any(c.baseline.is_singular for c in self.select(risk_set and risk_set.hazards))
        return time_rule(subject, start, end, breaks, nodes, self.horizon, singular, closed, origin)


def _structure(names: Names, hazards: Mapping[str, Hazard]) -> tuple[Graph, list[str]]:
    """Return the graph of states, and the hazards that have frailties."""
    terms = {name: hazard_formulas(spec)["terms"] for name, spec in hazards.items()}
    graph = Graph.create(names, hazards, {name: each.counted for name, each in terms.items()})
    return graph, [name for name, formula in terms.items() if has_frailty(name, formula)]


def _places(frailties: list[str], markers: dict[str, MarkerModel]) -> dict[str, int]:
    """Put the frailties in b, after the markers' effects."""
    start = sum(len(marker.effects) for marker in markers.values())
    return {name: start + j for j, name in enumerate(frailties)}


def _markers(
    specs: Mapping[str, Marker], state: dict[str, Any], layout: Layout
) -> dict[str, MarkerModel]:
    models, q = {}, 0
    for name, spec in specs.items():
        models[name] = MarkerModel.create(name, spec, state["markers"][name], layout, q)
        q = models[name].effects.stop
    return models
