"""What subjects' values and events say of their random effects, at each draw of the parameters."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .._kernel.blocks import Blocks, DrawLanes
from .._kernel.likelihood import loadings_that_need_nodes, rank_of
from .._model import slots
from .._model.courses import Courses
from .._model.design import Design
from .._model.records import Records
from .._model.rows import Rows, Term, factors
from .._quadrature.nodes import Nodes
from .._quadrature.rules import GaussHermite
from .._ragged import unit_rows
from .._simd.lanes import WIDTH
from .._typing import Floats, Ints


class Draws:
    """Draws of a design's parameters, shape (draws, parameters), as compiled code reads them."""

    def __init__(self, design: Design, params: Floats) -> None:
        self.design, self.params = design, np.ascontiguousarray(params)

    def __len__(self) -> int:
        return len(self.params)

    @cached_property
    def table(self) -> Floats:
        """Each draw's `factors`, and then the inverse of the covariance of b."""
        effects, size = self.design.effects, self.params.shape[1]
        precision = np.zeros((len(self), max(effects.q, 1) ** 2))
        if effects.is_continuous:
            q, (i, j) = effects.q, np.triu_indices(effects.q, 1)
            spread = np.c_[self.params, np.zeros(len(self))][:, effects.covariance_index(size)]
            correlation = np.tile(np.eye(q), (len(self), 1, 1))
            correlation[:, i, j] = correlation[:, j, i] = spread[:, q:]
            inverse = np.linalg.inv(correlation) / spread[:, :q, None] / spread[:, None, :q]
            precision = inverse.reshape(len(self), -1)
        return np.c_[factors(self.params), precision]

    @cached_property
    def support(self) -> tuple[Floats, Floats]:
        """Where b takes a few values: those (draws, points, q), and their log weights."""
        rule = self.design.effects.rule(GaussHermite(1), 1)
        each = [rule.nodes(params) for params in self.params[: None if rule.pullback else 1]]
        points, log_weights = [n.points[..., 0] for n in each], [n.log_weights for n in each]
        copies = len(self) // len(each)
        return np.repeat(points, copies, axis=0), np.repeat(log_weights, copies, axis=0)


def without_repeats(params: Floats) -> tuple[Floats, Ints]:
    """Drop each draw that repeats the one before. Also return where each draw now is."""
    is_new = np.r_[True, (params[1:] != params[:-1]).any(axis=1)]
    return params[is_new], np.cumsum(is_new) - 1


class Lanes(NamedTuple):
    """Blocks of one history at `WIDTH` draws, for some subjects who each have their own draws."""

    histories: Ints  # (blocks,)
    lane_draws: Ints  # (blocks, WIDTH): each lane's draw
    owner: Ints  # by history: its subject's position among those chosen
    draws: int  # for each subject

    def by_history(self, values: Floats) -> Floats:
        """Turn results (blocks, ..., WIDTH) into (histories, ..., draws)."""
        split = values.reshape(len(self.owner), -1, *values.shape[1:])
        joined = np.moveaxis(split, 1, -2).reshape(len(split), *values.shape[1:-1], -1)
        return joined[..., : self.draws]


class Past:
    """Some subjects' records, under one rule over time.

    A subject has several possible histories if the time or the cause of an event is not known.
    Each history in each latent class is one integral over b.
    """

    def __init__(self, records: Records, subjects: Ints, time_nodes: int) -> None:
        self.design, self.classes = records.design, records.classes
        histories = records.histories(subjects, time_nodes)
        self.subject, self._log_weight = histories.subject, histories.log_weight
        self.start, everyone = histories.outcomes.end, np.arange(len(histories.subject))
        self.now = Courses(self.design.graph, histories.outcomes).at(everyone, self.start, False)
        self._rows = [
            own.unit_rows(histories, time_nodes, subjects)
            + records.membership_rows(histories.subject, c)
            for c, own in enumerate(records.classes)
        ]

    def pack(self, latent_class: int, read_later: Sequence[Rows] = ()) -> Blocks:
        """Pack one class's rows. Nodes also follow the directions of b that are `read_later`."""
        rows = [*self._rows[latent_class], *read_later]
        return Blocks(rows, len(self.subject), self.design, by_draw=True)

    def ranks(self, subjects: Ints, read_later: Sequence[Sequence[Rows]]) -> Ints:
        """Count the directions of b that need nodes, for each of these sorted subjects."""
        design, q = self.design, self.design.effects.q
        if not design.effects.is_continuous or design.directions <= 2:
            rank = int(np.clip(design.directions, 1, q)) if design.effects.is_continuous else 0
            return np.full(len(subjects), rank)
        products = np.zeros((len(subjects), q, q))
        for rows, later in zip(self._rows, read_later, strict=True):
            for each in (*rows, *later):
                owner = np.searchsorted(subjects, self.subject[each.unit])
                for loadings in loadings_that_need_nodes(design, each):
                    own = np.zeros(products.shape)
                    np.add.at(own, owner, loadings.T[:, :, None] * loadings.T[:, None])
                    products += own / (np.trace(own, axis1=1, axis2=2)[:, None, None] + 1e-300)
        return np.maximum(rank_of(products), 1)

    def lanes(self, subjects: Ints, index: Ints) -> Lanes:
        """Lay out these subjects' histories, each at its subject's draws (subjects, any)."""
        owner, histories = unit_rows(self.subject, subjects)
        padded = np.pad(index, ((0, 0), (0, -index.shape[1] % WIDTH)), "edge")
        blocks = padded.shape[1] // WIDTH
        by_block = np.ascontiguousarray(padded[owner].reshape(-1, WIDTH))
        return Lanes(np.repeat(histories, blocks), by_block, owner, index.shape[1])

    def shares(self, lanes: Lanes, log_integrals: list[Floats]) -> Floats:
        """Return the chance of each class and history, shape (classes, histories, draws).

        `log_integrals` are by class, each of shape (blocks, WIDTH).
        """
        own = lanes.histories[:: len(lanes.histories) // len(lanes.owner)]
        terms = np.array([lanes.by_history(each) for each in log_integrals])
        terms += self._log_weight[own, None]
        firsts = np.flatnonzero(np.diff(lanes.owner, prepend=-1))
        shares = np.exp(terms - np.maximum.reduceat(terms.max(axis=0), firsts)[lanes.owner])
        return shares / np.add.reduceat(shares.sum(axis=0), firsts)[lanes.owner]


def mode_tolerance(design: Design) -> float:
    """A mode need not be exact, unless the search for other modes starts from it."""
    return 1e-10 if design.may_have_modes else 1e-2


def integrate(
    blocks: Blocks,
    draws: Draws,
    lanes: DrawLanes,
    nodes: Nodes | None,
    task: int,
    extra: int,
    offsets: Ints | None = None,
    uniform: Floats | None = None,
) -> tuple[Floats, Floats]:
    """Return the blocks' log integrals, and `extra` results of the kernel's `task`.

    Without `nodes`, b takes the few values of each lane's own draw.
    """
    count = len(lanes.units)
    offsets = np.zeros(count, np.intp) if offsets is None else offsets
    if nodes is None:
        points, log_weights = (np.moveaxis(each[lanes.lane_draws], 1, -1) for each in draws.support)
        size = log_weights.shape[1]
        points = np.ascontiguousarray(points).reshape(count * size, -1, WIDTH)
        corrections = np.ascontiguousarray(log_weights).reshape(-1, WIDTH)
        nodes = Nodes(points, np.zeros(size), 0.0, corrections=corrections)
        offsets = size * np.arange(count)
    weights = np.ones((count, WIDTH)) if uniform is None else uniform
    found = blocks.run(draws.params[0].copy(), nodes, task, weights, extra, offsets, lanes=lanes)
    return found[0], found[2]


def directions_read(rows: Sequence[Rows], weight: Floats, one: int) -> list[Rows]:
    """Return rows that turn the nodes to the directions of b that these predictors read.

    `weight` is the importance of each of their rows, and `one` the index of the factor 1.
    """
    found = []
    for each in (part for own in rows for part in (own, *own.inputs)):
        if terms := [term for term in each.terms if term.slot >= slots.LOADING]:
            terms.append(Term(slots.WEIGHT, weight, one, one))
            found.append(replace(each, kind=slots.FORECAST, terms=tuple(terms), curve=None))
    return found
