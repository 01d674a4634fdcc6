"""A study's likelihood: its records become rows, and the rows become shards for the kernel."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from ._core import layout as slots
from ._core.blocks import Blocks, Nodes, ragged
from ._core.rules import Breaks
from ._core.shard import Shard
from ._core.terms import Rows, factors
from ._data.cohort import Cohort
from ._data.study import Study
from ._design import Design, read_outcomes
from ._integration import Integration
from ._terms.cause import Outcomes
from ._terms.effects import Rule
from ._terms.measurement import Values
from ._threads import CORES, spread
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
    only: tuple[Ints, ...] = ()  # if given, these runs of subjects stand in for all
    _marker_rows: dict[bytes, list[Rows]] = field(default_factory=dict, init=False, repr=False)
    _breaks: dict[int, Breaks] = field(default_factory=dict, init=False, repr=False)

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

    def runs(self, subjects: Ints | None = None) -> list[Ints]:
        """Split sorted subjects, by default all, into shards: enough of them to use the cores."""
        if subjects is None and self.only:
            return list(self.only)
        subjects = np.arange(len(self.cohort)) if subjects is None else subjects
        n = len(subjects)
        return np.array_split(subjects, max(-(-n // SHARD_SIZE), min(CORES, n // _WORTH_A_THREAD)))

    @property
    def is_large(self) -> bool:
        """Whether rows take enough time and memory to be built sparingly."""
        return len(self.cohort) > 2 * _PILOT and not self.only

    def pilot(self) -> Self:
        """Return a spread of a large study's subjects, on which to find one's bearings."""
        if not self.is_large:
            return self
        runs = np.array_split(np.arange(len(self.cohort)), 8)
        return replace(self, only=tuple(run[: _PILOT // 8] for run in runs))

    def values_of(self, name: str, run: Ints) -> Values:
        values = self.values[name]
        return values.take(unit_rows(values.subject, run)[1])

    def marker_rows(self, run: Ints) -> list[Rows]:
        markers = [self.design.markers[name] for name in self.values]
        return [r for m in markers for r in m.likelihood(self.cohort, self.values_of(m.name, run))]

    def breaks(self, nodes: int) -> Breaks:
        if nodes not in self._breaks:
            # Breaking at entry gives the time before it the same nodes above and below the line.
            late = np.flatnonzero(self.outcomes.entry > self.start)
            entries = late, self.outcomes.entry[late]
            self._breaks[nodes] = self.design.breaks(self.cohort, nodes, entries)
        return self._breaks[nodes]

    def histories(self, subject: Ints, breaks: Breaks, nodes: int) -> Histories:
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

    def shard(self, run: Ints, breaks: Breaks, nodes: int, markers: bool) -> tuple[Shard, Floats]:
        """Pack a run of subjects. Also return the cross-products of the rows' loadings."""
        design, units = self.design, self.histories(run, breaks, nodes)
        groups = self.event_rows(units, breaks, nodes)
        if markers:
            known = self._marker_rows.get(run.tobytes()) or self.marker_rows(run)
            if not self.is_large and len(self._marker_rows) < 16:
                self._marker_rows[run.tobytes()] = known
            groups += [for_units(rows, units.subject) for rows in known]
        entry, late = None, np.flatnonzero((self.outcomes.entry > self.start)[run])
        if len(late):
            times = self.outcomes.entry[run[late]]
            before = design.exposure(self.cohort, run[late], 0 * times, times, breaks, nodes)
            entry = Blocks(before, len(late), design.effects.q)
        blocks = Blocks(groups, len(units.subject), design.effects.q)
        owner = np.searchsorted(run, units.subject)
        shard = Shard(len(run), blocks, owner, units.log_weight, entry, late)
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
    """The likelihood under one time rule. Without `markers`, it is that of the events alone.

    It is for the sorted `subjects`, by default all.
    """

    def __init__(
        self,
        records: Records,
        time_nodes: int,
        markers: bool = True,
        subjects: Ints | None = None,
        cores: int = CORES,
    ) -> None:
        self.effects, self.time_nodes = records.design.effects, time_nodes
        self.runs, breaks = records.runs(subjects), records.breaks(time_nodes)
        built = spread(
            lambda run: records.shard(run, breaks, time_nodes, markers), self.runs, cores
        )
        self.shards = [shard for shard, _ in built]
        self._scale = len(records.cohort) / sum(map(len, self.runs)) if records.only else 1.0
        self.has_markers = markers
        self.is_robust = any(m.family.is_robust for m in records.design.markers.values())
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
        if len(self.shards) == 1:
            return [(self.shards[0], z)]
        ends = np.cumsum([self.effects.q * shard.size for shard in self.shards[:-1]])
        return list(zip(self.shards, np.split(z, ends), strict=True))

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
