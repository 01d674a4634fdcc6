"""Rows as sums of terms: how the model is described to the kernel, NumPy and PyTensor alike."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from .._ragged import unit_rows
from .._typing import Floats, Ints
from . import slots
from .slots import EXTRA, FIRST, LOADING, OFFSET, WEIGHT


class Term(NamedTuple):
    """Adds factors[first] * factors[second] * column to a slot. See `factors`."""

    slot: int
    column: Floats  # (rows,)
    first: int
    second: int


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

    def plus(self, *terms: Term, **changes: Any) -> Self:
        return replace(self, terms=(*self.terms, *terms), **changes)

    def take(self, index: Ints | slice, unit: Ints) -> Self:
        terms = tuple(term._replace(column=term.column[index]) for term in self.terms)
        return replace(self, unit=unit, terms=terms)

    @cached_property
    def matrices(self) -> dict[int, tuple[Floats, Ints, Ints]]:
        """Each slot's columns (terms, rows), and the two factors of their coefficients."""
        by_slot: dict[int, list[Term]] = {}
        for term in self.terms:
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
        if slot not in self.matrices:
            return np.zeros(len(self.unit))
        columns, first, second = self.matrices[slot]
        return (values[..., first] * values[..., second]) @ columns

    def predictor(self, values: Floats, effects: Floats) -> Floats:
        """Evaluate u, shape (..., rows), given each unit's effects (..., units, q)."""
        total = self.slot(OFFSET, values)
        for slot in self.matrices:
            if slot >= LOADING:
                total = total + self.slot(slot, values) * effects[..., self.unit, slot - LOADING]
        return total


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
    terms = [term._replace(column=column) for term, column in zip(linear, new, strict=True)]
    terms += [term._replace(column=ones) for term in rows.terms if term.slot in (FIRST, WEIGHT)]
    return Rows(rows.kind, np.concatenate(owners)[order], (*terms, Term(EXTRA, count, one, one)))


def add_up(rows: Rows, one: int) -> Rows:
    """Replace each unit's EVENT rows by their sum, since each adds its predictor as it is."""
    *terms, weight = rows.terms
    units, index = np.unique(rows.unit, return_inverse=True)
    sums = [
        t._replace(column=np.bincount(index, t.column * weight.column, len(units))) for t in terms
    ]
    return Rows(rows.kind, units, (*sums, Term(WEIGHT, np.ones(len(units)), one, one)))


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
