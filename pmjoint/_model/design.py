"""A specification together with what it has learned from a study.

It turns any cohort's (subject, time) pairs into rows. It holds no subject's data, so a saved fit
can predict without any.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import count, repeat
from typing import Any, Literal, Self

import numpy as np

from .._data import columns as col
from .._data.cohort import LATENT_CLASS, Cohort
from .._data.events import among
from .._data.names import Names
from .._data.outcomes import Outcomes
from .._data.study import StudyData
from .._errors import DataError, SpecificationError, few
from .._formula.breaks import find_breaks
from .._formula.formula import Counts, Formula
from .._formula.time_checks import find_clocks
from .._quadrature.rules import FINE_TIME_NODES
from .._quadrature.time import Breaks, shared_knots, time_rule
from .._spec.effects import LatentClasses
from .._spec.hazard import Hazard
from .._spec.marker import Marker
from .._terms.associations import Link
from .._terms.parameters import Coordinate, Layout
from .._typing import Bools, Floats, Ints
from . import slots
from .classes import Membership, even_classes, learn_membership
from .clock import Clock
from .coefficients import Sources, has_frailty
from .courses import Courses
from .covariates import ColumnSummary
from .effects.base import Effects
from .effects.extended import ExtendedEffects
from .effects.kinds import create_effects
from .graph import STUDY_CLOCK, Graph, RiskSet
from .groups import Group
from .hazard import HazardModel, counted_hazards, hazard_formulas
from .hazard_learning import HazardLearner
from .horseshoe import Horseshoe, describe_horseshoes
from .marker import MarkerModel, learn_marker
from .measurement import Values
from .outcomes import find_hidden, read_outcomes, with_last_seen
from .predictor import Predictor
from .rows import Rows, Term
from .scales import FRAILTY_SCALES, EffectScales
from .specification import Specification
from .stays import StayLengths
from .trajectory import Trajectory

MAX_EFFECTS, MAX_PARAMETERS = 30, 1_000
_RESOLVES_KNOTS = 15  # a time rule with this many nodes also breaks at splines' knots


@dataclass(frozen=True, eq=False)
class Design:
    names: Names
    state: dict[str, Any]  # all that was learned, as plain values and arrays
    specification: Specification
    layout: Layout
    sources: Sources
    causes: dict[str, HazardModel]
    graph: Graph
    membership: Membership | None
    horseshoes: list[Horseshoe]
    effects: Effects
    coordinates: list[tuple[str, str]]  # the variable and the row that name each one
    n_regression: int  # the parameters before those of the effects' distribution

    @classmethod
    def learn(
        cls,
        study: StudyData,
        specification: Specification,
        population: str,
        priors: Mapping[Any, Any],
        knots: Mapping[str, list[float]],
    ) -> Self:
        """`knots` are for any baselines that need more than they start from."""
        markers, hazards, kind = specification
        cohort, entry, end = study.cohort, study.entry, study.end
        clock = Clock.learn(population, entry, end)
        graph, frailties = _structure(cohort.names, hazards)
        if isinstance(kind, LatentClasses):
            _refuse_given_classes(cohort)
            cohort = cohort.in_classes(even_classes(study.status, end, kind.k), kind.k)
        state: dict[str, Any] = {
            "clock": clock._asdict(),
            "subjects": len(end),
            "censored": int(among(study.status, cohort.names.censored).sum()),
            "markers": {name: learn_marker(name, m, cohort, end) for name, m in markers.items()},
        }
        state["horseshoes"] = describe_horseshoes(priors)
        if isinstance(kind, LatentClasses):
            state["membership"] = learn_membership(kind, cohort, entry)
        sources = _sources(markers, frailties, state, Layout(), repeat(None))
        visits = {
            graph.kind_of(k): sources.markers[h.visits].read(cohort)[:2]
            for k, h in hazards.items()
            if h.visits
        }
        outcomes = read_outcomes(cohort, graph, entry, end, visits)
        learner = HazardLearner(cohort, outcomes, Courses(graph, outcomes), graph, sources, clock)
        state["hidden"] = find_hidden(cohort, graph, outcomes)
        state["unknown"] = int((outcomes.cause == len(graph.statuses)).sum())
        state["causes"] = {
            name: learner.learn(name, spec, knots.get(name)) for name, spec in hazards.items()
        }
        design = cls.create(cohort.names, state, specification)
        design.refuse_unknown_origins(cohort, outcomes)
        design._refuse_outcomes_as_covariates()
        state["clocks"] = sorted(
            {name for f in design.predictors for name in find_clocks(f, cohort)}
        )
        state["columns"] = design.summarise_columns(cohort, outcomes)
        return design

    def _refuse_outcomes_as_covariates(self) -> None:
        names = self.names
        used = {column for formula in self.predictors for column in formula.columns}
        if self.membership is not None and LATENT_CLASS not in used:
            raise SpecificationError(
                f"No formula has the factor {LATENT_CLASS}, so the classes would not differ. "
                f"Write, say, 'y ~ t * {LATENT_CLASS}', or give a hazard strata={LATENT_CLASS!r}."
            )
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
        in_markers = [f for p in self.sources.predictors.values() for f in p.parts]
        others = [part for part in self._parts if not isinstance(part, Predictor)]
        return in_markers + [f for each in others for f in each.formulas.values()]

    @property
    def _parts(self) -> list[Predictor | HazardModel | Membership]:
        return [*_regressions(self.sources, self.causes), *filter(None, [self.membership])]

    @classmethod
    def create(
        cls,
        names: Names,
        state: dict[str, Any],
        specification: Specification,
        new_groups: bool = False,
    ) -> Self:
        """With `new_groups`, b also has an effect for each group that the fit has not seen."""
        (markers, hazards, kind), layout = specification, Layout()
        graph, frailties = _structure(names, hazards)
        learned = [s for m in state["markers"].values() for s in (m, m.get("second")) if s]
        q = sum(len(s["sizes"]) for s in learned) + len(frailties)
        places = count(q) if new_groups else repeat(None)
        sources, clock = (
            _sources(markers, frailties, state, layout, places),
            Clock(**state["clock"]),
        )
        causes = {
            name: HazardModel.create(
                name, spec, state["causes"][name], layout, sources, clock, places
            )
            for name, spec in hazards.items()
        }
        membership, horseshoes = None, []
        if isinstance(kind, LatentClasses):
            membership = Membership.create(kind, state["membership"], layout)
        free = np.concatenate([p.coef for p in _regressions(sources, causes)])
        for i, each in enumerate(state.get("horseshoes", [])):
            horseshoes.append(Horseshoe.create(f"horseshoe{i or ''}", each, layout, free))
            free = np.setdiff1d(free, horseshoes[-1].shrunk)
        effects = _effects(kind, sources, may_be_none=not markers or membership is not None)
        coordinates = [(v.name, row) for v in layout.variables.values() for row in v.rows]
        head = len(coordinates)
        coordinates += effects.add_to(layout)
        if len(layout.rows) > MAX_PARAMETERS:
            raise SpecificationError(
                f"The model has {len(layout.rows):,} parameters. The limit is {MAX_PARAMETERS:,}."
            )
        if new_groups:
            sds = [g.sd for p in _regressions(sources, causes) for g in p.groups]
            effects = ExtendedEffects.of(effects, [layout.rows[i] for i in sds], sorted(sds))
        parts = sources, causes, graph, membership, horseshoes, effects
        return cls(names, state, specification, layout, *parts, coordinates, head)

    def with_normal_effects(self) -> Self:
        return self.create(
            self.names, self.state, self.specification._replace(random_effects="normal")
        )

    def for_cohort(self, cohort: Cohort) -> Self:
        """Return the design with which to predict for these subjects, whose groups may be new."""
        if all((group.codes(cohort) >= 0).all() for group in self.groups):
            return self
        return self.create(self.names, self.state, self.specification, new_groups=True)

    def labelled(self, cohort: Cohort) -> Cohort:
        """Give every subject the first latent class, if any, so that formulas can read it."""
        if self.membership is None:
            return cohort
        _refuse_given_classes(cohort)
        return cohort.in_classes(np.zeros(len(cohort), np.intp), self.membership.k)

    @property
    def markers(self) -> dict[str, MarkerModel]:
        return self.sources.markers

    @property
    def groups(self) -> list[Group]:
        return [g for p in _regressions(self.sources, self.causes) for g in p.groups]

    @property
    def has_curved_hazards(self) -> bool:
        return any(cause.curves for cause in self.causes.values())

    @property
    def has_curved_markers(self) -> bool:
        return any(marker.is_curved for marker in self.markers.values())

    @property
    def scale_effects(self) -> Ints:
        """The places in b of the effects on a marker's log sigma."""
        scales = [m.second for m in self.markers.values() if m.has_scale and m.second]
        return np.array([d for each in scales for d in each.effects], np.intp)

    @property
    def has_robust_markers(self) -> bool:
        return any(marker.family.is_robust for marker in self.markers.values())

    @property
    def may_have_modes(self) -> bool:
        """Whether a subject's integrand may be far from log-concave."""
        return self.has_robust_markers or self.has_curved_hazards or self.has_curved_markers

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
        return used | self.names.columns | {group.column for group in self.groups}

    @cached_property
    def directions(self) -> int:
        """A bound on the directions of b that need nodes, whatever the subjects."""
        linked = {s.link.marker for cause in self.causes.values() for s in cause.sources}
        needed = [
            p
            for m in self.markers.values()
            for p in m.predictors
            if p.name in linked or not m.is_exact
        ]
        return sum(len(p.effects) for p in needed) + self.effects.owners.count(None)

    @property
    def hidden(self) -> list[int]:
        """The kinds of transition that are found only at visits."""
        return self.state.get("hidden", [])

    @property
    def refitted(self) -> list[str]:
        """The hazards that were given more knots after a first fit."""
        return self.state.get("refitted", [])

    @cached_property
    def stay_lengths(self) -> dict[int, StayLengths]:
        """Their distribution, for each kind of event that begins a stay."""
        causes = zip(self.graph.kind.tolist(), self.causes.values(), strict=True)
        return {kind: cause.stays for kind, cause in causes if cause.stays.mean > 0}

    @property
    def begins_stay(self) -> Bools:
        """Mark the kinds of event that begin a stay, with the unknown one last."""
        return np.isin(np.arange(len(self.graph.statuses) + 1), list(self.stay_lengths))

    @property
    def column_summary(self) -> ColumnSummary:
        return ColumnSummary(**self.state["columns"])

    def summarise_columns(self, cohort: Cohort, outcomes: Outcomes) -> dict[str, Any]:
        """Learn the `column_summary` from the study that this design was learned from."""
        measured = [
            name
            for marker in self.markers.values()
            for name in marker.response.columns
            if not (marker.categories or marker.response.state["levels"].get(name))
        ]
        summary = ColumnSummary.learn(cohort, outcomes, self.graph, self.predictors, measured)
        return summary._asdict()

    def outcomes(
        self, cohort: Cohort, entry: Floats, end: Floats, values: Mapping[str, Values]
    ) -> Outcomes:
        """Read what happened to a cohort until `end`. `values` are its markers'."""
        graph, specs = self.graph, self.specification.hazards
        visits = {graph.kind_of(k): values[h.visits][:2] for k, h in specs.items() if h.visits}
        stays = None if cohort.landmark is None else self.begins_stay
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
        priors += [prior for cause in self.causes.values() for prior in cause.priors()]
        priors += self.membership.priors() if self.membership else []
        for each in self.horseshoes:
            events = [
                c.state["count"] for c in self.causes.values() if np.isin(c.coef, each.shrunk).any()
            ]
            priors = each.apply(priors, max(min([*events, self.state["subjects"]]), 1))
        return priors

    @property
    def prior_scales(self) -> dict[int, bool]:
        """The parameters that only priors read, and whether each penalises a maximum likelihood."""
        flexible = [c for c in self.causes.values() if c.baseline.default_knots]
        scales = {int(at[-1]): c.baseline.is_penalised for c in flexible for at in c.baseline_index}
        scales |= {int(i): False for each in self.horseshoes for i in (*each.scales, each.overall)}
        return scales | {group.sd: True for group in self.groups}

    @property
    def baseline_coefficients(self) -> Ints:
        """Where the seldom reported are: splines, steps, groups and horseshoes' scales."""
        flexible = [
            c.baseline_index.ravel() for c in self.causes.values() if c.baseline.default_knots
        ]
        flexible += [g.positions for g in self.groups] + [
            np.r_[h.scales, h.overall] for h in self.horseshoes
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
        own: list[Any] = [*self.markers.values(), *self.causes.values(), self.membership]
        problems = [problem for part in filter(None, own) for problem in part.state["problems"]]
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
        self._refuse_other_knots(params)
        values = self.layout.vector(params, list(self.prior_scales))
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

    def _refuse_other_knots(self, params: Mapping[str, Any]) -> None:
        for name in self.causes:
            if (variable := self.layout.variables.get(f"{name}_baseline")) is None:
                continue
            given = sum(str(row).startswith(f"{variable.name}[") for row in dict(params))
            if given > len(variable.rows):
                raise SpecificationError(
                    f"`params` has {given} coefficients for the baseline of {name!r}, and this "
                    f"model has {len(variable.rows)}. A fit may add knots, so give its parameters "
                    "to its own model, as in fit.model.simulate(fit.params)."
                )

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
            path = Trajectory(self.sources.predictors[link.marker], cohort, self.horizon)
            return path.rows(link, subject, time)

        at = time if clock is None else None if clock is False else clock
        return [c.rows(cohort, subject, time, at, counts, follow) for c in self.select(which)]

    def select(self, which: Sequence[int] | None) -> list[HazardModel]:
        causes = list(self.causes.values())
        return causes if which is None else [causes[k] for k in which]

    def weighted(self, rows: list[Rows], weight: Floats, unit: Ints, kind: int) -> list[Rows]:
        """Give the causes' rows their weights, units and kind."""
        term = Term(slots.WEIGHT, weight, self.layout.one, self.layout.one)
        return [each.plus(term, kind=kind, unit=unit) for each in rows]

    def breaks(
        self, cohort: Cohort, nodes: int, risk_set: RiskSet | None, *more: tuple[Ints, Floats]
    ) -> Breaks:
        """Collect the times at which these hazards may jump, and `more` by subject.

        Without a `risk_set` they are for every hazard, on the study's clock.
        """
        soft = nodes >= _RESOLVES_KNOTS
        lagged: list[tuple[Formula, float]] = []
        knots: list[float] = []
        splines: list[Floats] = []
        for each in [risk_set] if risk_set else self.graph.risk_sets:
            # Recurrences have no nodes of their own, so the rule must see every piece of a spline.
            at_knots = soft or (each.is_recurrent and each.clock == STUDY_CLOCK)
            for cause in self.select(each.hazards):
                lagged += [(formula, 0.0) for formula in cause.formulas.values()]
                for link in cause.links:
                    lagged += [
                        (f, lag) for f in cause.predictors[link.marker].parts for lag in link.lags
                    ]
                baseline = cause.baseline
                if not (risk_set or each.clock == STUDY_CLOCK):
                    continue
                if baseline.has_jumps:
                    knots += [*baseline.knots, baseline.horizon]
                elif cause.needs_breaks or (at_knots and baseline.knots):
                    splines.append(baseline.edges)
        if len(splines) > 1 and nodes < FINE_TIME_NODES:
            # A spline is smooth at its knots, but has a corner at each end.
            splines = [shared_knots(splines), *(spline[[0, -1]] for spline in splines)]
        knots += [knot for spline in splines for knot in spline if knot > 0]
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


def _refuse_given_classes(cohort: Cohort) -> None:
    if cohort.has(LATENT_CLASS):
        raise DataError(
            f"The tables have a column {LATENT_CLASS!r}, but a subject's class is never known. "
            "Rename or drop it. Only a population's profiles can be given a class."
        )


def _regressions(
    sources: Sources, causes: Mapping[str, HazardModel]
) -> list[Predictor | HazardModel]:
    return [*sources.predictors.values(), *causes.values()]


def _structure(names: Names, hazards: Mapping[str, Hazard]) -> tuple[Graph, list[str]]:
    """Return the graph of states, and the hazards that have frailties."""
    formulas = {name: hazard_formulas(spec) for name, spec in hazards.items()}
    graph = Graph.create(names, hazards, {k: counted_hazards(own) for k, own in formulas.items()})
    return graph, [name for name, own in formulas.items() if has_frailty(name, own["terms"])]


def _sources(
    specs: Mapping[str, Marker],
    frailties: list[str],
    state: dict[str, Any],
    layout: Layout,
    places: Iterator[int | None],
) -> Sources:
    """Add the markers to `layout`. In b, the frailties follow their effects."""
    models, q = {}, 0
    for name, spec in specs.items():
        models[name] = MarkerModel.create(name, spec, state["markers"][name], layout, q, places)
        q = models[name].predictors[-1].effects.stop
    return Sources(models, {name: q + j for j, name in enumerate(frailties)})


def _effects(kind: Any, sources: Sources, may_be_none: bool) -> Effects:
    predictors = sources.predictors.values()
    labels = [f"{p.name}:{x}" for p in predictors for x in p.formulas["random"].labels]
    labels += [f"{name}:frailty" for name in sources.frailties]
    if len(labels) > MAX_EFFECTS or not (labels or may_be_none):
        raise SpecificationError(
            f"A joint model takes 1 to {MAX_EFFECTS} random effects, not {len(labels)}."
        )
    owners = [m.name for m in sources.markers.values() for p in m.predictors for _ in p.effects]
    scales = [p.effect_scales for p in predictors] + [FRAILTY_SCALES] * len(sources.frailties)
    return create_effects(
        kind, labels, EffectScales.join(scales), [*owners, *[None] * len(sources.frailties)]
    )
