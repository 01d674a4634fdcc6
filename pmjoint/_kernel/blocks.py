"""Packs rows into blocks of `WIDTH` units, and calls the kernel on them."""

import logging
import threading
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from .._model.design import Design
from .._model.rows import Rows
from .._model.slots import CURVED, EXPOSURE, FORECAST, LOADING, WEIGHT
from .._quadrature.nodes import Nodes
from .._ragged import ragged
from .._simd.lanes import WIDTH, aligned
from .._simd.turns import IN_PYTHON
from .._typing import Floats, Ints
from .integral import integrate, memory_size
from .layout import (
    COLUMNS,
    DENSITY,
    GENERAL,
    GUIDE,
    KIND,
    LENGTH,
    MEAN,
    NODES,
    POOLED,
    PROGRAM,
    ROBUST,
    TABLE,
)
from .mixture import MODES

_NOTHING = np.empty((0, 0, WIDTH))
_thread = threading.local()


class DrawLanes(NamedTuple):
    """Blocks that each hold one unit at `WIDTH` draws of the parameters, as predictions need."""

    units: Ints  # (blocks,)
    lane_draws: Ints  # (blocks, WIDTH): each lane's draw
    draws: Floats  # see `integrate`


_NO_DRAWS = DrawLanes(np.empty(0, np.intp), np.empty((0, WIDTH), np.intp), np.empty((0, 0)))


class Blocks:
    """The integrals of `units` units, ready to evaluate.

    Arrays by unit go in and come out in the kernel's order, with shape (blocks, ..., WIDTH).
    `scatter` and `gather` convert them. With `by_draw`, each unit fills a block of its own, and
    `run` takes `DrawLanes`.
    """

    def __init__(
        self, groups: Sequence[Rows], units: int, design: Design, by_draw: bool = False
    ) -> None:
        # A curve's inputs follow it.
        every = [
            (CURVED if rows.curve else rows.kind, each)
            for rows in groups
            for each in (rows, *rows.inputs)
            if len(rows.unit)
        ]
        every.sort(key=lambda pair: pair[0])
        kinds, groups = [kind for kind, _ in every], [rows for _, rows in every]
        # Causes share their time nodes, and so a table and most of its columns.
        tables = list({id(rows.unit): rows.unit for rows in groups}.values())
        counts = np.array([np.bincount(unit, minlength=units) for unit in tables], np.intp)
        counts = counts.reshape(len(tables), units)
        # A model with no effects gets one that no row reads.
        self.effects, self.q = design.effects.q, max(design.effects.q, 1)
        self._covariance = design.effects.covariance_index(len(design.layout.rows))
        if by_draw:
            self._position, self._unit = WIDTH * np.arange(units), np.arange(units)[:, None]
        else:
            # Units with as many rows go together, so that little is padding.
            order = np.lexsort([np.arange(units), *counts[np.argsort(counts.var(axis=1))]])
            self._position = np.argsort(order)
            self._unit = np.pad(order, (0, -units % WIDTH), "edge").reshape(-1, WIDTH)
        self.count = len(self._unit)
        self.ones = self.scatter(np.ones(units))

        varying, static = self._index(groups, kinds, tables, counts)
        self._outer = design.scale_effects[: None if len(self._constants) else 0]
        depths = counts[:, self._unit].max(axis=2).T
        sizes = np.c_[depths * [len(columns) for columns in varying], [len(static)] * self.count]
        starts = (np.cumsum(sizes) - sizes.ravel()).reshape(sizes.shape)
        self._extents = np.stack([starts, np.c_[depths, [1] * self.count]], axis=2).astype(np.intp)
        self._data = aligned(int(sizes.sum()))
        for i, column in enumerate(static):
            self._data[self._extents[:, -1, 0] + i] = column[self._unit]
        for t, columns in enumerate(varying):
            self._write(columns, counts[t], starts[:, t], depths[:, t])
        self._most_rows = int(depths[:, self._groups[:, TABLE]].sum(axis=1).max())
        self.most_modes = MODES if self._groups[:, [ROBUST, LENGTH]].any() else 1
        self._derivatives = len(self._terms) + self.q**2
        self._no_offsets = np.zeros(self.count, np.intp)
        self._starts = _NOTHING
        self.offsets = np.arange(self.count)

    def _index(
        self, groups: Sequence[Rows], kinds: list[int], tables: list[Ints], counts: Ints
    ) -> tuple[list[list[tuple[bool, Floats]]], list[Floats]]:
        """Build the tables of groups and terms, and collect the distinct columns."""
        varying: list[list[tuple[bool, Floats]]] = [[] for _ in tables]
        static: list[Floats] = []
        places: dict[tuple[int, bool, bytes], tuple[bool, int]] = {}
        terms: list[tuple[int, ...]] = []
        described = []
        programs = [rows.curve.program if rows.curve else () for rows in groups]
        self._constants = np.array([op[3:] for each in programs for op in each], float).reshape(
            -1, 2
        )
        width, done = 3 * max(map(len, programs), default=0), 0
        for rows, kind, program in zip(groups, kinds, programs, strict=True):
            t = [id(unit) for unit in tables].index(id(rows.unit))
            # A unit with no rows borrows the table's first, so that its lane holds valid numbers.
            top = np.where(counts[t], np.cumsum(counts[t]) - counts[t], 0)
            split: tuple[list[tuple[int, ...]], ...] = ([], [])
            for slot, column, first, second, level in rows.terms:
                is_weight = slot == WEIGHT
                key = (t, is_weight, column.tobytes())
                if key not in places:
                    if is_weight or (column != column[top][rows.unit]).any():
                        places[key] = (True, len(varying[t]))
                        varying[t].append((is_weight, column))
                    else:
                        places[key] = (False, len(static))
                        static.append(column[top])
                varies, index = places[key]
                split[varies].append(
                    (slot, index, first, second, -1 if level is None else len(static))
                )
                if level is not None:
                    static.append(level[top].astype(float))
            used = [term.slot - LOADING for term in rows.terms if term.slot >= LOADING]
            ends = np.cumsum([len(terms), *map(len, split)])
            span = min(used, default=0), max(used, default=-1) + 1
            pooled = kind == EXPOSURE and all(term[0] < LOADING for term in split[1])
            robust = rows.addresses[0] != rows.addresses[1]  # only such a family has a guide
            curve = len(program), len(rows.inputs), rows.kind == EXPOSURE, 2 * done
            codes, done = [n for op in program for n in op[:3]], done + len(program)
            codes += [0] * (width - len(codes))
            described.append(
                (kind, t, 0, *span, *ends, *rows.addresses, pooled, robust, *curve, *codes)
            )
            terms += split[0] + split[1]
        self._terms = np.array(terms, np.intp).reshape(-1, 5)
        self._groups = np.array(described, np.intp).reshape(-1, PROGRAM + width)
        self._groups[:, COLUMNS] = [len(varying[t]) for t in self._groups[:, TABLE]]
        self._guided = self._groups.copy()
        self._groups[:, GUIDE] = self._groups[:, DENSITY]
        return varying, static

    def _write(
        self, columns: list[tuple[bool, Floats]], counts: Ints, starts: Ints, depths: Ints
    ) -> None:
        """Copy a table in. Padding repeats its first row, with weight 0."""
        block, step = ragged(depths)
        unit = self._unit[block]
        real = step[:, None] < counts[unit]
        source = np.where(real, (np.cumsum(counts) - counts)[unit] + step[:, None], 0)
        target = starts[block] + step * len(columns)
        for i, (is_weight, column) in enumerate(columns):
            self._data[target + i] = column[source] * real if is_weight else column[source]

    def work(self, nodes: int) -> float:
        """Estimate the time of a gradient, in that of one exposure at one node.

        The constants are rough fits to the times of the benchmark models.
        """
        kinds, rows = self._groups[:, KIND], self._extents[:, self._groups[:, TABLE], 1].sum(axis=0)
        at_nodes = np.where(self._groups[:, POOLED], self.count, rows) * (kinds < FORECAST)
        at_nodes = (at_nodes * np.where(kinds == EXPOSURE, 1, 3)).sum()
        # Differences take a curve at about ten points for each effect.
        fixed = (
            (rows * self._groups[:, LENGTH]).sum() * (10 * self.q + nodes)
            + self.count * (150 + 0.4 * self.q**3)
            + 6 * rows.sum()
        )
        return float(
            WIDTH
            * (fixed + at_nodes * (3 * self.q + 0.15 * self.q**2 + nodes) + 4 * self.count * nodes)
        )

    def keep_modes(self, params: Floats, nodes: Nodes) -> None:
        """Have searches under warm nodes start from the means of b under these."""
        self._starts = self.run(params, nodes, MEAN, extra=self.q)[2]

    def scatter(self, values: Floats) -> Floats:
        """Reorder (units, ...) for the kernel. Padding lanes get 0."""
        out = np.zeros((self.count * WIDTH, *values.shape[1:]))
        out[self._position] = values
        out = out.reshape(self.count, WIDTH, *values.shape[1:])
        return out if out.ndim == 2 else np.ascontiguousarray(out.swapaxes(1, 2))

    def gather(self, values: Floats) -> Floats:
        """Undo `scatter`."""
        if values.ndim == 2:
            return values.ravel()[self._position]
        return values.swapaxes(1, 2).reshape(self.count * WIDTH, -1)[self._position]

    def nodes(self, params: Floats, nodes: Nodes) -> tuple[Floats, Floats]:
        """Return an adaptive rule's nodes, shape (units, nodes, q), and their log weights."""
        count = len(nodes.log_weights)
        written = self.run(params, nodes, NODES, extra=count * self.most_modes * (self.q + 1))[2]
        written = self.gather(written).reshape(len(self._position), -1, self.q + 1)
        # Only as many copies of the rule as some unit has modes. Others repeat the first node.
        is_used = written[..., 0] > 1e-290
        used = count * (1 + np.flatnonzero(is_used.any(axis=0)).max(initial=0) // count)
        effects = np.where(is_used[..., None], written[..., 1:], written[:, :1, 1:])
        return effects[:, :used], np.log(np.maximum(written[:, :used, 0], 1e-300))

    def room_to_keep(self) -> Floats:
        """Allocate what takes each unit's own derivatives."""
        return aligned(self.count * self._derivatives).reshape(self.count, -1, WIDTH)

    def total(self, values: Floats) -> float:
        """Sum over units. Padding comes last."""
        return float(values.ravel()[: len(self._position)].sum())

    def run(
        self,
        params: Floats,
        nodes: Nodes,
        task: int = 0,
        weights: Floats | None = None,
        extra: int = 0,
        offsets: Ints | None = None,
        kept: Floats | None = None,
        lanes: DrawLanes = _NO_DRAWS,
    ) -> tuple[Floats, Floats, Floats]:
        """Return the log integrals, the gradient, and `extra` more results for each unit."""
        _announce_compilation()
        counts = len(self._groups), len(self._terms), len(self._constants), len(nodes.log_weights)
        size = memory_size(self._most_rows, self.q, *counts, self.most_modes)
        if len(getattr(_thread, "memory", ())) < size + self._derivatives:
            _thread.memory = aligned(size + self._derivatives)
        extents = self._extents if lanes is _NO_DRAWS else self._extents[lanes.units]
        values = np.empty((len(extents), WIDTH))
        more = np.zeros((len(extents), extra, WIDTH)) if extra else _NOTHING
        gradient = integrate(
            params,
            self._guided if nodes.guided else self._groups,
            self._terms,
            self._constants,
            self._data,
            extents,
            self._most_rows,
            self.q,
            self._covariance,
            self._outer,
            nodes.points,
            self._no_offsets if offsets is None else offsets,
            nodes.log_weights,
            nodes.corrections,
            nodes.tolerance,
            nodes.rotated,
            self._starts if nodes.is_warm else _NOTHING,
            lanes.draws,
            lanes.lane_draws,
            task,
            self.ones if weights is None else weights,
            _thread.memory,
            values,
            more,
            _thread.memory[None, size : size + self._derivatives] if kept is None else kept,
            GENERAL if self.most_modes > 1 else None,
            IN_PYTHON,
        )
        return values, gradient, more


@cache
def _announce_compilation() -> None:
    """Say so if numba finds no compiled kernel on disk."""
    from numba.core import event

    class Listener(event.Listener):
        def on_start(self, happening: event.Event) -> None:
            if happening.data["dispatcher"] is integrate:
                logging.getLogger("pmjoint").warning(
                    "Compiling pmjoint's kernel for this kind of model. It is kept for next time."
                )

        def on_end(self, happening: event.Event) -> None:
            pass

    event.register("numba:compile", Listener())
