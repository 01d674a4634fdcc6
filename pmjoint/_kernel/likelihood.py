"""A study's likelihood: its rows, packed in shards for the kernel."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .._model import slots
from .._model.design import Design
from .._model.effects.base import Rule
from .._model.histories import Histories
from .._model.records import Records
from .._model.rows import Rows, factors
from .._quadrature.nodes import Nodes, in_every_lane
from .._quadrature.rules import GaussHermite, Integration, rule_sequence
from .._threads import CORES, spread
from .._typing import Floats, Ints
from .blocks import Blocks
from .shard import Shard


def pack(records: Records, run: Ints, time_nodes: int, markers: bool) -> tuple[Shard, Floats]:
    """Pack a run of subjects. Also return its `cross_products`: of all rows, and before entry."""
    design, before, k = records.design, records.before_entry(run), len(records.classes)

    def shard(subjects: Ints, histories: Histories, groups: list[Rows], *entry: Any) -> Shard:
        owner = np.repeat(np.searchsorted(subjects, histories.subject), k)
        blocks, log_weight = Blocks(groups, len(owner), design), np.repeat(histories.log_weight, k)
        return Shard(len(subjects), blocks, owner, log_weight, *entry, classes=k)  # type: ignore[misc]

    histories, entry, earlier = records.histories(run, time_nodes), None, []
    if len(before.subject):
        earlier = records.unit_rows(before, time_nodes, None)
        entry = shard(before.subject, before, earlier)
    groups = records.unit_rows(histories, time_nodes, run if markers else None)
    entrants = np.searchsorted(run, before.subject)
    products = np.array([cross_products(design, each) for each in (groups, earlier)])
    return shard(run, histories, groups, entry, entrants), products


def loadings_that_need_nodes(design: Design, group: Rows) -> Iterator[Floats]:
    """Yield the loadings (q, rows) of each predictor that makes the integrand other than normal.

    They are at parameters with no special relation, and in each effect's own scale, so that
    units hide no direction.
    """
    values = factors(np.random.default_rng(0).uniform(1, 2, len(design.layout.rows)))
    basis, large, _ = design.effects.scales
    for rows in [group, *group.inputs] if group.kind <= slots.FORECAST or group.curve else []:
        loadings = np.zeros((design.effects.q, len(rows.unit)))
        for slot, column, first, second, _ in rows.terms:
            if slot >= slots.LOADING:
                loadings[slot - slots.LOADING] += values[first] * values[second] * column
        yield (basis * large).T @ loadings


def cross_products(design: Design, groups: list[Rows]) -> Floats:
    """Sum a a' over the rows that need nodes, with each group counting alike."""
    total = np.zeros((design.effects.q,) * 2)
    for group in groups:
        for loadings in loadings_that_need_nodes(design, group):
            products = np.einsum("ij,kj->ik", loadings, loadings)
            total += products / (np.trace(products) or 1.0)
    return total


def rank_of(products: Floats) -> Any:
    """Count the directions of b in which the integrand is not normal, from products (..., q, q)."""
    sizes = np.sqrt(np.diagonal(products, axis1=-2, axis2=-1)) + 1e-300
    scaled = products / sizes[..., None] / sizes[..., None, :]
    return (np.linalg.eigvalsh(scaled) > 1e-12).sum(axis=-1)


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
        self.runs = records.runs(subjects)
        records.find_breaks(time_nodes)
        built = spread(lambda run: pack(records, run, time_nodes, markers), self.runs, cores)
        self.shards = [shard for shard, _ in built]
        self.subjects = sum(map(len, self.runs))
        self._weights = np.ones(len(self.runs))
        if records.only and subjects is None:
            self._weights = np.array([weight for _, weight in records.only])
        self.has_markers = markers
        self.is_robust = records.design.may_have_modes
        self.has_entry = records.is_truncated
        self.rank, self.entry_rank = rank_of(np.sum([each for _, each in built], axis=0)).tolist()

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

    def total(self, params: Floats, rule: Rule) -> float:
        """Return the log-likelihood, on one thread."""
        nodes = rule.nodes(params)
        return float(self._weights @ [each.pointwise(params, nodes).sum() for each in self.shards])

    def work(self, nodes: int) -> float:
        """Estimate the time of a gradient, in that of one row at one node."""
        return sum(blocks.work(nodes) for blocks in self._blocks)

    @property
    def _blocks(self) -> list[Blocks]:
        return [each.blocks for shard in self.shards for each in (shard, shard.entry) if each]

    def warm_rule(self, integration: Integration) -> Rule:
        """As `rule`, but where there is one mode, it is sought from that of `keep_modes`."""
        if self.is_robust or not self.effects.is_continuous or not integration.adaptive:
            return self.rule(integration)
        nodes = integration.place(self.effects.q, self.rank)._replace(is_warm=True)
        return Rule(lambda params: nodes)

    def entry_rule(self, integration: Integration) -> Rule:
        """Return the rule that spends an adaptive `integration` on the chance of entering alone."""
        entry = integration.place(self.effects.q, self.entry_rank)
        rest = rule_sequence(self.rank)[0].place(self.effects.q, self.rank)
        nodes = rest._replace(entry=entry)
        return Rule(lambda params: nodes)

    def one_mode_rule(self, integration: Integration, tolerance: float, is_warm: bool) -> Rule:
        """Return the rule around just one mode of each subject, found to at best `tolerance`."""
        nodes = integration.place(self.effects.q, self.rank)
        if len(nodes.log_weights) == 1:
            nodes = nodes._replace(points=in_every_lane(np.zeros((1, 1))), tolerance=0.0)
        nodes = nodes._replace(
            tolerance=max(nodes.tolerance, tolerance), guided=True, is_warm=is_warm
        )
        return Rule(lambda params: nodes)

    def keep_modes(self, params: Floats) -> None:
        """Have later searches under warm nodes start from the modes at `params`."""
        nodes = self.one_mode_rule(GaussHermite(1), 1e-6, False).nodes(params)
        spread(lambda blocks: blocks.keep_modes(params, nodes), self._blocks)

    def gradient(
        self, params: Floats, rule: Rule, cores: int = CORES, entry_only: bool = False
    ) -> tuple[float, Floats]:
        """Return the total log-likelihood, or just its correction for entry, and the gradient."""
        nodes, method = rule.nodes(params), Shard.entry_gradient if entry_only else Shard.gradient
        if len(self.shards) == 1:
            total, gradient, by_nodes = method(self.shards[0], params, nodes)
        else:
            parts = spread(lambda shard: method(shard, params, nodes), self.shards, cores)
            total, gradient, by_nodes = (self._weights.dot(x) for x in zip(*parts, strict=True))
        if rule.pullback is not None:
            gradient += rule.pullback(params, by_nodes.reshape(len(nodes.log_weights), -1))
        return total, gradient

    def _split(self, z: Floats) -> list[tuple[Shard, Floats]]:
        if len(self.shards) == 1:
            return [(self.shards[0], z)]
        ends = np.cumsum([self.effects.q * shard.size for shard in self.shards[:-1]])
        return list(zip(self.shards, np.split(z, ends), strict=True))

    def conditional(self, params: Floats, effects: Floats) -> Floats:
        if not self.effects.q:
            return self.pointwise(params, self.rule(GaussHermite(1)))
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


class Likelihoods:
    """A study's likelihoods by their number of time nodes, built when first needed."""

    def __init__(self, records: Records) -> None:
        self.records = records
        self._built: dict[int, Likelihood] = {}

    def __getitem__(self, time_nodes: int) -> Likelihood:
        built = self._built.get(time_nodes) or Likelihood(self.records, time_nodes)
        return self._built.setdefault(time_nodes, built)

    def __contains__(self, time_nodes: int) -> bool:
        return time_nodes in self._built

    def keep(self, *time_nodes: int) -> None:
        """Free all others."""
        self._built = {n: built for n, built in self._built.items() if n in time_nodes}
