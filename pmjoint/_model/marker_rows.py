"""The kernel's rows for a marker's values. Each row's unit is its subject."""

import numpy as np

from .._data.cohort import Cohort
from .._terms.families import FAMILIES, Family, Normal, addresses
from .._terms.zeros import LogNormal, WithZeros
from .._typing import Floats
from . import slots
from .marker import MarkerModel
from .measurement import Values
from .program import Program
from .rows import Curve, Rows, Term, add_up, compress


def value_rows(marker: MarkerModel, cohort: Cohort, values: Values) -> list[Rows]:
    if not len(values.y):
        return []
    rows, *second = marker.trajectories(cohort, values.subject, values.time, values.subject)
    if marker.has_scale:
        return _with_scale(marker, values, rows, *second)
    if isinstance(marker.family, WithZeros):
        return _with_zeros(marker, marker.family, values, rows, *second)
    if marker.spec.correlation:
        gaps = _data(marker, slots.VALUE, marker.gaps(cohort, values.subject, values.time))
        ones = _data(marker, slots.EXTRA, np.ones(len(values.y)))
        return [_residuals(marker, values, rows).plus(gaps, ones, kind=slots.SERIAL)]
    if not isinstance(marker.family, Normal):
        return [_in_family(marker, marker.family, values, rows)]
    groups = []
    if (exact := values.side == 0).any():
        groups.append(compress(_residuals(marker, *_some(values, rows, exact)), marker.layout.one))
    if not exact.all():
        groups.append(_in_family(marker, marker.family, *_some(values, rows, ~exact)))
    return groups


def _data(marker: MarkerModel, slot: int, column: Floats) -> Term:
    return Term(slot, column, marker.layout.one, marker.layout.one)


def _some(values: Values, rows: Rows, chosen: np.ndarray) -> tuple[Values, Rows]:
    index = np.flatnonzero(chosen)
    return values.take(index), rows.take(index, values.subject[index])


def _with_arguments(marker: MarkerModel, family: Family, values: Values, rows: Rows) -> Rows:
    own = marker.dispersion_index[: None if family.variables(marker.categories or []) else 0]
    arguments = [
        Term((slots.FIRST, slots.SECOND)[which], column, position, marker.layout.one)
        for which, column, position in family.columns(values.y, own)
    ]
    return rows.plus(_data(marker, slots.WEIGHT, np.ones(len(values.y))), *arguments)


def _residuals(marker: MarkerModel, values: Values, rows: Rows) -> Rows:
    rows = _with_arguments(marker, FAMILIES["normal"], values, rows)
    return rows.plus(_data(marker, slots.OFFSET, -values.y), kind=slots.NORMAL)


def _in_family(marker: MarkerModel, family: Family, values: Values, rows: Rows) -> Rows:
    given = {
        slots.OFFSET: values.offset,
        slots.VALUE: values.y,
        slots.EXTRA: marker.density_argument(values),
    }
    terms = (_data(marker, *item) for item in given.items())
    return _with_arguments(marker, family, values, rows).plus(*terms, addresses=addresses(family))


def _log_densities(
    marker: MarkerModel, values: Values, constant: Floats, curve: Curve | None
) -> Rows:
    """Return rows that add a constant and a curve as they are."""
    terms = (
        _data(marker, slots.OFFSET, constant),
        _data(marker, slots.WEIGHT, np.ones(len(constant))),
    )
    return Rows(slots.EVENT, values.subject, terms, curve=curve)


def _with_scale(marker: MarkerModel, values: Values, rows: Rows, scale: Rows) -> list[Rows]:
    """Each value adds -log sigma, which is linear, and a square. Runs with one sigma compress."""
    changes = np.diff([values.subject, *(term.column for term in scale.terms)], prepend=-1)
    is_first, one, size = changes.any(axis=0), marker.layout.one, len(values.y)
    firsts = np.flatnonzero(is_first)
    by_run = rows.plus(_data(marker, slots.OFFSET, -values.y), unit=is_first.cumsum() - 1)
    few, program = compress(by_run, one), Program()
    index = firsts[few.unit]
    residual = program.input(tuple(term for term in few.terms if term.slot != slots.EXTRA))
    precision = (-program.input(scale.take(index, few.unit).terms)).exp()
    curve = Curve.of(program, -0.5 * (residual * precision) ** 2)
    linear = scale.plus(
        _data(marker, slots.OFFSET, np.full(size, 0.5 * np.log(2 * np.pi))),
        _data(marker, slots.WEIGHT, -np.ones(size)),
        kind=slots.EVENT,
    )
    squares = _log_densities(marker, values.take(index), np.zeros(len(index)), curve)
    return [add_up(linear, one), squares]


def _with_zeros(
    marker: MarkerModel, family: WithZeros, values: Values, rows: Rows, zero: Rows
) -> list[Rows]:
    """A value above 0 has a row for each predictor. So has a hurdle's 0, for that of the zeros."""
    is_zero, groups = values.y == 0, []
    whether = values._replace(y=1.0 * is_zero, offset=0 * values.offset)
    if (known := ~(is_zero & family.is_inflated)).any():
        groups.append(_in_family(marker, FAMILIES["bernoulli"], *_some(whether, zero, known)))
    if not is_zero.all() and isinstance(family.base, LogNormal):
        positive, own = _some(values, rows, ~is_zero)
        logs = positive._replace(y=np.log(positive.y))
        groups.append(compress(_residuals(marker, logs, own), marker.layout.one))
        groups.append(add_up(_log_densities(marker, logs, -logs.y, None), marker.layout.one))
    elif not is_zero.all():
        groups.append(_in_family(marker, family.positive, *_some(values, rows, ~is_zero)))
    if known.all():
        return groups
    (zeros, own), program = _some(values, rows, is_zero), Program()
    u = program.input((*own.terms, _data(marker, slots.OFFSET, zeros.offset)))
    odds, ones = program.input(_some(values, zero, is_zero)[1].terms), np.ones(len(zeros.y))
    if len(marker.dispersion_index):
        shape = program.input(
            (Term(slots.OFFSET, ones, marker.dispersion_index[0], marker.layout.one),)
        )
        log_chance = -shape * (u - shape.log()).softplus()
    else:
        log_chance = -u.exp()
    # The log of p + (1 - p) chance, where p = expit(odds).
    curve = Curve.of(program, (log_chance - odds).softplus() - (-odds).softplus())
    return [*groups, _log_densities(marker, zeros, 0 * ones, curve)]
