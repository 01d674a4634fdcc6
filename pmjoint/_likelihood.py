"""A study's likelihood: its records become rows, and the rows become shards for the kernel."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import NamedTuple, Self

import numpy as np

from ._core import layout as slots
from ._core.blocks import Blocks, Nodes, aligned, ragged
from ._core.lanes import WIDTH
from ._core.rules import Breaks
from ._core.shard import Shard
from ._core.terms import Rows, factors
from ._data.cohort import Cohort
from ._data.study import Study
from ._design import Design, read_outcomes
from ._integration import FINE_TIME_NODES, Integration
from ._terms.cause import Outcomes
from ._terms.effects import DiscreteEffects, Rule
from ._terms.measurement import Values
from ._threads import CORES, split, spread
from ._typing import Floats, Ints

SHARD_SIZE = 8192  # subjects; it bounds the memory that building rows takes
_PILOT = 12_000  # subjects
_WORTH_A_THREAD = 1000  # subjects


class Histories(NamedTuple):
    """Units: the ways in which subjects' follow-up may have ended, each with its weight."""

    subject: Ints
    end: Floats
    cause: Ints
    log_weight: Floats


@dataclass(frozen=True, eq=False)
class Records:
    """A cohort's marker values and outcomes, read for one design."""

    design: Design
    cohort: Cohort
    outcomes: Outcomes
    values: Mapping[str, Values]
    only: tuple[range, ...] = ()  # if given, these subjects stand in for all
    _marker_rows: dict[range, list[Rows]] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(cls, design: Design, study: Study) -> Self:
        cohort = study._cohort
        outcomes = read_outcomes(study, {k: c.spec for k, c in design.causes.items()})
        return cls(design, cohort, outcomes, {k: m.read(cohort) for k, m in design.markers.items()})

    def without_events(self, entry: Floats | None = None) -> Self:
        """Return the records as they stood at `entry`, by default 0: the markers, and no event."""
        start = np.zeros(len(self.cohort)) if entry is None else entry
        return replace(self, outcomes=Outcomes(start, start, start, np.full(len(start), -1)))

    @cached_property
    def start(self) -> Floats:
        """The time from which each subject's hazards run."""
        return self.design.clock.exposed_from(self.outcomes.entry)

    @property
    def is_truncated(self) -> bool:
        """Whether the likelihood is divided by the probability of surviving to enter."""
        return bool((self.outcomes.entry > self.start).any())

    def runs(self) -> list[range]:
        """Split the subjects into shards, enough of them to use the cores."""
        n = len(self.cohort)
        return list(self.only) or split(
            n, max(-(-n // SHARD_SIZE), min(CORES, n // _WORTH_A_THREAD))
        )

    @property
    def is_large(self) -> bool:
        """Whether rows take enough time and memory to be built sparingly."""
        return len(self.cohort) > 2 * _PILOT and not self.only

    def pilot(self) -> Self:
        """Return a spread of a large study's subjects, on which to find one's bearings."""
        if not self.is_large:
            return self
        return replace(self, only=tuple(run[: _PILOT // 8] for run in split(len(self.cohort), 8)))

    def values_of(self, name: str, run: range) -> Values:
        values = self.values[name]
        return values.take(slice(*np.searchsorted(values.subject, [run.start, run.stop])))

    def marker_rows(self, run: range) -> list[Rows]:
        markers = [self.design.markers[name] for name in self.values]
        return [r for m in markers for r in m.likelihood(self.cohort, self.values_of(m.name, run))]

    def breaks(self, nodes: int) -> Breaks:
        # Breaking at entry gives the time before it the same nodes above and below the line.
        late = np.flatnonzero(self.outcomes.entry > self.start)
        return self.design.breaks(self.cohort, nodes, (late, self.outcomes.entry[late]))

    def histories(self, run: range, breaks: Breaks, nodes: int) -> Histories:
        subject = np.arange(run.start, run.stop)
        _, after, end, cause = self.outcomes
        vague = subject[after[subject] < end[subject]]
        exact = subject[after[subject] == end[subject]]
        interval, time, weight = self.design.time_nodes(
            vague, after[vague], end[vague], breaks, nodes
        )
        subject, time = np.r_[exact, vague[interval]], np.r_[end[exact], time]
        log_weight = np.r_[np.zeros(len(exact)), np.log(weight)]
        order, causes = np.argsort(subject, kind="stable"), len(self.design.causes)
        is_unknown = cause[subject[order]] == causes
        index, k = ragged(np.where(is_unknown, causes, 1))
        kept = order[index]
        causes_of = np.where(is_unknown[index], k, cause[subject[kept]])
        return Histories(subject[kept], time[kept], causes_of, log_weight[kept])

    def event_rows(self, units: Histories, breaks: Breaks, nodes: int) -> list[Rows]:
        """Return each cause's cumulative hazard up to each unit's end, and then its events."""
        design = self.design
        unit, time, weight = design.time_nodes(
            units.subject, self.start[units.subject], units.end, breaks, nodes, units.cause >= 0
        )
        ended = np.flatnonzero(units.cause >= 0)
        both = design.hazards(
            self.cohort, units.subject[np.r_[unit, ended]], np.r_[time, units.end[ended]]
        )
        groups = design.weighted(
            [r.take(slice(len(unit)), unit) for r in both], weight, unit, slots.EXPOSURE
        )
        for k, rows in enumerate(both):
            at_end = rows.take(slice(len(unit), None), ended)
            groups += design.weighted([at_end], 1.0 * (units.cause[ended] == k), ended, slots.EVENT)
        return groups

    def shard(self, run: range, breaks: Breaks, nodes: int, markers: bool) -> tuple[Shard, Floats]:
        """Pack a run of subjects. Also return the cross-products of the rows' loadings."""
        design, units = self.design, self.histories(run, breaks, nodes)
        groups = self.event_rows(units, breaks, nodes)
        if markers:
            known = self._marker_rows.get(run) or self.marker_rows(run)
            if not self.is_large:
                self._marker_rows[run] = known
            groups += [for_units(rows, units.subject) for rows in known]
        entry, late = None, np.flatnonzero((self.outcomes.entry > self.start)[run.start : run.stop])
        if len(late):
            times = self.outcomes.entry[late + run.start]
            before = design.exposure(self.cohort, late + run.start, 0 * times, times, breaks, nodes)
            entry = Blocks(before, len(late), design.effects.q)
        blocks = Blocks(groups, len(units.subject), design.effects.q)
        shard = Shard(len(run), blocks, units.subject - run.start, units.log_weight, entry, late)
        return shard, cross_products(design, groups)


def for_units(rows: Rows, subject: Ints) -> Rows:
    """Give each unit a copy of its subject's rows."""
    unit, row = unit_rows(rows.unit, subject)
    return rows.take(row, unit)


def unit_rows(owner: Ints, subject: Ints) -> tuple[Ints, Ints]:
    """Find the rows of each `subject` among the sorted `owner`: each one's unit, and its index."""
    low, high = (np.searchsorted(owner, subject, side) for side in ("left", "right"))
    unit, step = ragged(high - low)
    return unit, low[unit] + step


def cross_products(design: Design, groups: list[Rows]) -> Floats:
    """Sum a a' over the rows that need nodes, at parameters with no special relation."""
    values = factors(np.random.default_rng(0).uniform(1, 2, len(design.layout.rows)))
    q = design.effects.q
    total = np.zeros((q, q))
    for rows in groups:
        if rows.kind <= slots.FORECAST:
            loadings = np.zeros((q, len(rows.unit)))
            for slot, column, first, second in rows.terms:
                if slot >= slots.LOADING:
                    loadings[slot - slots.LOADING] += values[first] * values[second] * column
            # In each effect's own scale, and each group alike, so that units hide no direction.
            basis, large, _ = design.effects.scales
            loadings = (basis * large).T @ loadings
            products = np.einsum("ij,kj->ik", loadings, loadings)
            total += products / (np.trace(products) or 1.0)
    return total


def rank_of(products: Floats) -> int:
    """Count the directions of b in which the integrand is not normal."""
    sizes = np.sqrt(np.diag(products)) + 1e-300
    return int((np.linalg.eigvalsh(products / sizes / sizes[:, None]) > 1e-12).sum())


class Likelihood:
    """The likelihood under one time rule. Without `markers`, it is that of the events alone."""

    def __init__(self, records: Records, time_nodes: int, markers: bool = True) -> None:
        self.effects, self.time_nodes = records.design.effects, time_nodes
        self.runs, breaks = records.runs(), records.breaks(time_nodes)
        built = spread(lambda run: records.shard(run, breaks, time_nodes, markers), self.runs)
        self.shards = [shard for shard, _ in built]
        self._scale = len(records.cohort) / sum(map(len, self.runs))
        self.has_entry = records.is_truncated
        self.rank = rank_of(np.sum([products for _, products in built], axis=0))

    def rule(self, integration: Integration) -> Rule:
        return self.effects.rule(integration, self.rank)

    def by_subject(
        self,
        method: Callable[[Shard, Floats, Nodes], Floats],
        params: Floats,
        rule: Rule,
        cores: int,
    ) -> Floats:
        """Apply a method of `Shard` that gives a result by subject."""
        nodes = rule.nodes(params)
        return np.concatenate(
            spread(lambda shard: method(shard, params, nodes), self.shards, cores)
        )

    def pointwise(self, params: Floats, rule: Rule, cores: int = CORES) -> Floats:
        return self.by_subject(Shard.pointwise, params, rule, cores)

    def gradient(
        self, params: Floats, rule: Rule, cores: int = CORES, entry_only: bool = False
    ) -> tuple[float, Floats]:
        """Return the total log-likelihood, or just its correction for entry, and the gradient."""
        nodes, method = rule.nodes(params), Shard.entry_gradient if entry_only else Shard.gradient
        if len(self.shards) == 1:
            total, gradient, by_nodes = method(self.shards[0], params, nodes)
        else:
            parts = spread(lambda shard: method(shard, params, nodes), self.shards, cores)
            total, gradient, by_nodes = map(np.add.reduce, zip(*parts, strict=True))
        if rule.pullback is not None:
            gradient += rule.pullback(params, by_nodes.reshape(len(nodes.log_weights), -1))
        return total * self._scale, gradient * self._scale

    def _split(self, z: Floats) -> list[tuple[Shard, Floats]]:
        q = self.effects.q
        return [
            (s, z[q * run.start : q * run.stop])
            for s, run in zip(self.shards, self.runs, strict=True)
        ]

    def conditional(self, params: Floats, effects: Floats) -> Floats:
        return np.concatenate([s.conditional(params, b) for s, b in self._split(effects.ravel())])

    def sampled_gradient(
        self, params: Floats, z: Floats, rule: Rule, cores: int
    ) -> tuple[float, Floats, Floats]:
        """See `Shard.sampled_gradient`. The rule is for the probability of entering."""
        parts = spread(lambda p: p[0].sampled_gradient(params, p[1]), self._split(z), cores)
        if self.has_entry:
            parts.append((*self.gradient(params, rule, cores, entry_only=True), np.empty(0)))
        if len(parts) == 1:
            return parts[0]
        totals, gradients, by_z = zip(*parts, strict=True)
        return sum(totals), np.sum(gradients, axis=0), np.concatenate(by_z)

    def sampled_effects(self, params: Floats, z: Floats, rng: np.random.Generator) -> Floats:
        return np.concatenate([s.sampled_effects(params, part, rng) for s, part in self._split(z)])

    @cached_property
    def _candidates(self) -> Nodes:
        count = 16 * int(np.clip(self.rank, 1, 8))
        return Nodes(_normal_pool(self.effects.q), np.full(count, -np.log(count)), 1e-4)

    def draw_effects(self, params: Floats, rng: np.random.Generator) -> Floats:
        """Draw b given the data, shape (subjects, q), by importance resampling around the mode."""
        if isinstance(self.effects, DiscreteEffects):
            nodes = self.effects.nodes(params)
            return np.concatenate([shard.draw(params, nodes, None, rng) for shard in self.shards])
        nodes = self._candidates
        last = len(nodes.points) - len(nodes.log_weights)
        return np.concatenate(
            [
                s.draw(params, nodes, rng.integers(last, size=s.blocks.count), rng)
                for s in self.shards
            ]
        )


def totals(
    records: Records, integration: Integration, rank: int, draws: Floats, cores: int
) -> Floats:
    """Return the log-likelihood at each of `draws`, holding only a few shards at once."""
    nodes = integration.time_nodes or FINE_TIME_NODES
    breaks, rule = records.breaks(nodes), records.design.effects.rule(integration, rank)

    def total(run: range) -> list[float]:
        shard = records.shard(run, breaks, nodes, markers=True)[0]
        return [shard.pointwise(params, rule.nodes(params)).sum() for params in draws]

    return np.sum(spread(total, records.runs(), cores), axis=0)


@cache
def _normal_pool(q: int) -> Floats:
    """Hold normal numbers, of which each block takes a random stretch. Fresh ones cost more."""
    pool = aligned(2**15 // q * q).reshape(-1, q, WIDTH)
    np.random.default_rng(0).standard_normal(out=pool)
    pool -= pool.mean(axis=0)
    pool /= pool.std(axis=0)
    return pool
