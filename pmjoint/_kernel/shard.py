"""The likelihood of a run of subjects, from the integrals of their units.

Most subjects are one unit. An event of unknown cause or time is a weighted sum of units, one for
each possibility, and so are latent classes. Delayed entry divides by the probability of surviving
to enter. Classes' weights are odds, so that divisor has their sum in it too.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .._quadrature.nodes import Nodes
from .._typing import Floats, Ints
from .blocks import Blocks
from .layout import DRAW, GRADIENT, MEAN, POINTS_GRADIENT, REWEIGH, SHARES

_EXACT_MODE = 1e-12
_ONE_NODE = np.zeros(1)


@dataclass(frozen=True, eq=False)
class Shard:
    size: int
    blocks: Blocks
    subject: Ints  # of each unit, in order
    log_weight: Floats  # of each unit
    entry: Shard | None = None  # of the `entrants`
    entrants: Ints | None = None
    classes: int = 1  # each history has a unit for each

    @cached_property
    def _starts(self) -> Ints:
        return np.searchsorted(self.subject, np.arange(self.size))

    @cached_property
    def _is_mixed(self) -> bool:
        return len(self.subject) > self.size or bool(self.log_weight.any())

    def _combine(self, values: Floats) -> tuple[Floats, Floats]:
        """Return each subject's log sum of units, and each unit's share of it."""
        terms = self.blocks.gather(values)
        if not self._is_mixed:
            return terms, np.ones(self.size)
        terms += self.log_weight
        largest = np.maximum.reduceat(terms, self._starts)
        shares = np.exp(terms - largest[self.subject])
        total = np.add.reduceat(shares, self._starts)
        return largest + np.log(total), shares / total[self.subject]

    def _average(self, values: Floats, extra: Floats) -> Floats:
        shares = self._combine(values)[1]
        return np.add.reduceat(shares[:, None] * self.blocks.gather(extra), self._starts)

    def log_integrals(self, params: Floats, nodes: Nodes) -> Floats:
        """Return each subject's log-likelihood before any correction for entry."""
        return self._combine(self.blocks.run(params, nodes)[0])[0]

    def pointwise(self, params: Floats, nodes: Nodes) -> Floats:
        result = self.log_integrals(params, nodes)
        return result if self.entry is None else result - self.log_entry(params, nodes)

    def log_entry(self, params: Floats, nodes: Nodes) -> Floats:
        """Return the log of each subject's probability of surviving to enter."""
        result = np.zeros(self.size)
        if self.entry is not None:
            result[self.entrants] = self.entry.log_integrals(params, nodes.entry or nodes)
        return result

    def conditional(self, params: Floats, effects: Floats) -> Floats:
        """Return the log integrand, less the prior, at the flattened (subjects, q) `effects`."""
        nodes = Nodes(effects[self._cells], _ONE_NODE, 0.0)
        return self._combine(self.blocks.run(params, nodes, offsets=self.blocks.offsets)[0])[0]

    def _differentiate(
        self, params: Floats, nodes: Nodes, by_nodes: bool, offsets: Ints | None = None
    ) -> tuple[float, Floats, Floats]:
        task, extra = _gradient_task(nodes, by_nodes)
        if not self._is_mixed:
            values, gradient, more = self.blocks.run(params, nodes, task, None, extra, offsets)
            return self.blocks.total(values), gradient, more
        # A unit's weight in the gradient is its share, which is known only after all the others.
        kept = self.blocks.room_to_keep()
        values, _, more = self.blocks.run(params, nodes, task, None, extra, offsets, kept)
        totals, shares = self._combine(values)
        weights = self.blocks.scatter(shares)
        gradient = self.blocks.run(params, nodes, REWEIGH, weights, kept=kept)[1]
        return totals.sum(), gradient, more * weights[:, None] if extra else more

    def gradient(self, params: Floats, nodes: Nodes) -> tuple[float, Floats, Floats]:
        """Return the total, its gradient, and if the nodes are values of b, that by them."""
        total, gradient, more = self._differentiate(params, nodes, not nodes.tolerance)
        by_nodes = more.sum(axis=(0, 2)) if len(more) else _ONE_NODE
        if self.entry is None:
            return total, gradient, by_nodes
        entry = self.entry_gradient(params, nodes)
        return total + entry[0], gradient + entry[1], by_nodes + entry[2]

    def entry_gradient(self, params: Floats, nodes: Nodes) -> tuple[float, Floats, Floats]:
        """Return the part of `gradient` that corrects for delayed entry."""
        if self.entry is None:
            return 0.0, np.zeros(len(params)), _ONE_NODE
        total, gradient, by_nodes = self.entry.gradient(params, nodes.entry or nodes)
        return -total, -gradient, -by_nodes

    @cached_property
    def _cells(self) -> Ints:
        """Index z, flattened, in the kernel's order."""
        q = self.blocks.q
        return self.blocks.scatter(1.0 * q * self.subject[:, None] + np.arange(q)).astype(np.intp)

    def _moving_node(self, z: Floats) -> Nodes:
        return Nodes(z[self._cells], _ONE_NODE, _EXACT_MODE, guided=True, is_warm=True)

    def sampled_gradient(self, params: Floats, z: Floats) -> tuple[float, Floats, Floats]:
        """Return the log density of the data and z, and its gradients by `params` and by z.

        b = mode + B z in each unit: a rule with one node, which the sampler moves. The
        correction for delayed entry is left out.
        """
        nodes = self._moving_node(z)
        total, gradient, more = self._differentiate(params, nodes, True, self.blocks.offsets)
        by_z = np.bincount(self._cells.ravel(), more[:, 1:].ravel(), len(z))
        return total - 0.5 * (z * z).sum(), gradient, by_z

    def means(self, params: Floats, nodes: Nodes) -> Floats:
        """Return each subject's mean of b, shape (subjects, q)."""
        values, _, effects = self.blocks.run(params, nodes, MEAN, extra=self.blocks.q)
        return self._average(values, effects)[:, : self.blocks.effects]

    def shares(self, params: Floats, nodes: Nodes) -> Floats:
        """Return each node's share of each subject's integral, shape (subjects, nodes)."""
        values, _, shares = self.blocks.run(params, nodes, SHARES, extra=len(nodes.log_weights))
        return self._average(values, shares)

    def class_shares(self, params: Floats, nodes: Nodes) -> Floats:
        """Return each latent class's share of each subject's integral."""
        shares = self._combine(self.blocks.run(params, nodes)[0])[1].reshape(-1, self.classes)
        return np.add.reduceat(shares, self._starts // self.classes)

    def draw(
        self, params: Floats, nodes: Nodes, offsets: Ints | None, uniform: Callable[[Any], Floats]
    ) -> Floats:
        """Draw one node for each subject, by its share, and return b, shape (subjects, q).

        `uniform` gives uniform random numbers of a shape.
        """
        shares = uniform(self.blocks.ones.shape)
        values, _, effects = self.blocks.run(params, nodes, DRAW, shares, self.blocks.q, offsets)
        effects = self.blocks.gather(effects)[:, : self.blocks.effects]
        if not self._is_mixed:
            return effects
        chosen = np.searchsorted(
            np.cumsum(self._combine(values)[1]), np.arange(self.size) + uniform(self.size)
        )
        return effects[np.clip(chosen, self._starts, np.r_[self._starts[1:], len(effects)] - 1)]

    def sampled_effects(self, params: Floats, z: Floats, rng: np.random.Generator) -> Floats:
        nodes = self._moving_node(z)
        return self.draw(params, nodes, self.blocks.offsets, rng.random)


def _gradient_task(nodes: Nodes, by_nodes: bool) -> tuple[int, int]:
    extra = len(nodes.log_weights) * (1 + nodes.points.shape[1])
    return (GRADIENT | POINTS_GRADIENT, extra) if by_nodes else (GRADIENT, 0)
