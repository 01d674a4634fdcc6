"""Rows as sums of terms: how the model is described to the kernel, NumPy and PyTensor alike."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from .._ragged import unit_rows
from .._typing import Floats, Ints
from . import slots
from .program import Operation, Program, Value, run
from .slots import EXTRA, FIRST, LOADING, OFFSET, WEIGHT


class Term(NamedTuple):
    """Adds factors[first] * factors[second + level] * column to a slot. See `factors`."""

    slot: int
    column: Floats  # (rows,)
    first: int
    second: int
    level: Ints | None = None  # (rows,), and the same throughout a unit; by default 0

    def take(self, index: Ints | slice) -> Self:
        level = None if self.level is None else self.level[index]
        return self._replace(column=self.column[index], level=level)


class Curve(NamedTuple):
    """A function of further predictors, its `inputs`, that is added to a row's own."""

    program: tuple[Operation, ...]
    inputs: tuple[tuple[Term, ...], ...]

    @classmethod
    def of(cls, program: Program, result: Value) -> Self:
        return cls(program.ending_in(result), tuple(map(tuple, program.inputs)))


def factors(params: Floats) -> Floats:
    """Extend parameters (..., n) to [params, 1, log params], shape (..., 2 n + 1)."""
    one = np.ones((*params.shape[:-1], 1))
    return np.concatenate([params, one, np.log(np.abs(params) + 1e-300)], axis=-1)


@dataclass(frozen=True, eq=False)
class Rows:
    """Rows of one kind, in order of the unit (one integral) that each belongs to."""

    kind: int
    unit: Ints
    terms: tuple[Term, ...]
    addresses: tuple[int, ...] = (0, 0, 0)  # of a family's compiled density, guide and normaliser

    curve: Curve | None = None  # only for an EXPOSURE or an EVENT

    def plus(self, *terms: Term, **changes: Any) -> Self:
        return replace(self, terms=(*self.terms, *terms), **changes)

    def take(self, index: Ints | slice, unit: Ints) -> Self:
        def taken(terms: tuple[Term, ...]) -> tuple[Term, ...]:
            return tuple(term.take(index) for term in terms)

        curve = self.curve and self.curve._replace(inputs=tuple(map(taken, self.curve.inputs)))
        return replace(self, unit=unit, terms=taken(self.terms), curve=curve)

    @cached_property
    def inputs(self) -> list[Rows]:
        """Those of its curve."""
        return [
            Rows(self.kind, self.unit, terms) for terms in (self.curve.inputs if self.curve else ())
        ]

    @cached_property
    def matrices(self) -> dict[int, tuple[Floats, Ints, Ints]]:
        """Each slot's columns (terms, rows) and their two factors, but for terms with levels."""
        by_slot: dict[int, list[Term]] = {}
        for term in self.terms:
            if term.level is None:
                by_slot.setdefault(term.slot, []).append(term)
        return {
            slot: (
                np.stack([term.column for term in terms]),
                np.array([term.first for term in terms]),
                np.array([term.second for term in terms]),
            )
            for slot, terms in by_slot.items()
        }

    def slot(self, slot: int, values: Floats) -> Floats:
        """Evaluate a slot, shape (..., rows), from the `factors` of the parameters."""
        total = np.zeros(len(self.unit))
        if slot in self.matrices:
            columns, first, second = self.matrices[slot]
            total = (values[..., first] * values[..., second]) @ columns
        for own, column, i, j, level in self.terms:
            if own == slot and level is not None:
                total = total + values[..., i, None] * values[..., j + level] * column
        return total

    def bend(self, values: Floats, effects: Floats) -> Floats:
        """Evaluate the curve alone. The arguments are those of `predictor`."""
        assert self.curve is not None
        return run(
            np, self.curve.program, [each.predictor(values, effects) for each in self.inputs]
        )

    def predictor(self, values: Floats, effects: Floats) -> Floats:
        """Evaluate u, shape (..., rows), given each unit's effects (..., units, q)."""
        total = self.slot(OFFSET, values)
        for slot in self.matrices:
            if slot >= LOADING:
                total = total + self.slot(slot, values) * effects[..., self.unit, slot - LOADING]
        return total if self.curve is None else total + self.bend(values, effects)


def compress(rows: Rows, one: int) -> Rows:
    """Replace each unit's NORMAL rows by fewer with the same cross-products.

    Gram-Schmidt leaves as many rows as a unit's columns have rank: three for a straight line,
    however many visits there are. `one` is the index of the factor 1.
    """
    linear = [term for term in rows.terms if term.slot == OFFSET or term.slot >= LOADING]
    linear.sort(key=lambda term: -term.slot)
    units, starts, counts = np.unique(rows.unit, return_index=True, return_counts=True)
    columns = np.stack([term.column for term in linear])
    sizes = np.add.reduceat(columns**2, starts, axis=1)
    kept, owners = [], []
    for i, size in enumerate(sizes):
        squares = np.add.reduceat(columns[i] ** 2, starts)
        # A unit's first row carries its count, so it stays even when it is all zeros.
        useful = squares > 1e-24 * size
        keep = useful | (i == 0)
        if not keep.any():
            continue
        direction = columns[i] * np.repeat(useful / np.sqrt(squares + ~useful), counts)
        row = np.zeros((len(linear), len(units)))
        row[i:] = np.add.reduceat(columns[i:] * direction, starts, axis=1)
        columns[i:] -= np.repeat(row[i:], counts, axis=1) * direction
        kept.append(np.vstack([row, counts * (i == 0)])[:, keep])
        owners.append(units[keep])
    order = np.argsort(np.concatenate(owners), kind="stable")
    *new, count = np.hstack(kept)[:, order]
    ones = np.ones(len(order))
    unit = np.concatenate(owners)[order]
    top = starts[np.searchsorted(units, unit)]
    terms = [term.take(top)._replace(column=x) for term, x in zip(linear, new, strict=True)]
    terms += [term._replace(column=ones) for term in rows.terms if term.slot in (FIRST, WEIGHT)]
    return Rows(rows.kind, unit, (*terms, Term(EXTRA, count, one, one)))


def add_up(rows: Rows, one: int) -> Rows:
    """Replace each unit's EVENT rows by their sum, since each adds its predictor as it is."""
    if rows.curve is not None:
        return rows
    *terms, weight = rows.terms
    units, top, index = np.unique(rows.unit, return_index=True, return_inverse=True)
    sums = [
        t.take(top)._replace(column=np.bincount(index, t.column * weight.column, len(units)))
        for t in terms
    ]
    return Rows(rows.kind, units, (*sums, Term(WEIGHT, np.ones(len(units)), one, one)))


def renumbered(groups: list[Rows], step: int, first: int) -> list[Rows]:
    """Make each unit u into step u + first. Groups that shared their units still do."""
    units = {id(rows.unit): step * rows.unit + first for rows in groups}
    return [replace(rows, unit=units[id(rows.unit)]) for rows in groups]


def for_units(rows: Rows, subject: Ints) -> Rows:
    """Give each unit a copy of its subject's rows."""
    unit, row = unit_rows(rows.unit, subject)
    return rows.take(row, unit)


def total(rows: Rows, params: Floats, effects: Floats) -> Floats:
    """Add up each unit's cumulative hazard, or its log hazards at events, given its effects."""
    values = factors(params)
    u = rows.predictor(values, effects)
    terms = rows.slot(slots.WEIGHT, values) * (np.exp(u) if rows.kind == slots.EXPOSURE else u)
    return np.bincount(rows.unit, terms, len(effects))
