"""The log-likelihood given b, in PyTensor: the readable statement of the model.

The sampled model takes it as it stands, with b of shape (units, q). The quadrature takes it at
every node, with b of shape (units, nodes, q). It shares no arithmetic with the kernel.
"""

from itertools import product
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph import graph_replace

from .._model import slots
from .._model.histories import Histories
from .._model.marker import MarkerModel
from .._model.program import run
from .._model.records import Records
from .._model.rows import Rows
from .._ragged import ragged, unit_rows
from .._typing import Floats, Ints, Tensor
from .distributions import serial_log_density, serial_normal
from .parameters import Parameters, dimension


class Conditional:
    def __init__(self, records: Records, params: Parameters, time_nodes: int) -> None:
        self.records, self.params, self.time_nodes = records, params, time_nodes
        self.histories = records.histories(np.arange(len(records.cohort)), time_nodes)
        self.before_entry = records.before_entry(np.arange(len(records.cohort)))

    def units(self, histories: Histories) -> Ints:
        """Return the subject of each unit: each history, in each latent class."""
        return np.repeat(histories.subject, len(self.records.classes))

    def predictor(self, rows: Rows, b: Tensor) -> Tensor:
        """Return each row's u, given the effects of its unit."""
        size, total = len(self.records.design.layout.rows), _by_row(np.zeros(len(rows.unit)), b)
        for slot, (columns, first, second) in rows.matrices.items():
            if slot == slots.OFFSET or slot >= slots.LOADING:
                coefficients = self.params.factors(first, size) * self.params.factors(second, size)
                value = _by_row(coefficients @ columns, b)
                if slot >= slots.LOADING:
                    value = value * b[..., slot - slots.LOADING][rows.unit]
                total += value
        for _, column, i, j, level in rows.terms:
            if level is not None:
                factor = self.params.factors(np.array([i]), size)[0]
                total += _by_row(
                    factor * self.params.take(range(j, j + level.max() + 1))[level] * column, b
                )
        if rows.curve is not None:
            total += run(pt, rows.curve.program, [self.predictor(each, b) for each in rows.inputs])
        return total

    def events(self, histories: Histories, b: Tensor) -> Tensor:
        """Return each unit's log hazards at its events, less its cumulative hazards.

        A latent class adds its log odds.
        """
        log_weight = np.repeat(histories.log_weight, len(self.records.classes))
        total = pt.zeros_like(b[..., 0]) + _by_row(log_weight, b)
        for rows in self.records.unit_rows(histories, self.time_nodes, None):
            weight = rows.terms[-1].column
            rows = rows.take(kept := np.flatnonzero(weight), rows.unit[kept])
            if len(kept):
                u = self.predictor(rows, b)
                terms = -pt.exp(u) if rows.kind == slots.EXPOSURE else u
                total = total[rows.unit].inc(_by_row(weight[kept], b) * terms)
        return total

    def markers(self, histories: Histories, b: Tensor) -> Tensor:
        """Return the log density of all values, for each unit."""
        total, classes = pt.zeros_like(b[..., 0]), self.records.classes
        for (c, records), marker in product(
            enumerate(classes), self.records.design.markers.values()
        ):
            history, row = unit_rows(records.values[marker.name].subject, histories.subject)
            if not len(row):
                continue
            y, unit = records.values[marker.name].y[row], history * len(classes) + c
            arguments = self._arguments(records, marker, row, unit, b)
            if marker.spec.correlation:
                u, sigma, length = arguments
                gaps = _by_row(self._gaps(marker)[row], b)
                terms = serial_log_density(_by_row(y, b) - u, sigma, length, gaps)
            else:
                # PyMC derives a density only from a graph without other random variables.
                dummies = [each.type() for each in arguments]
                distribution = self._distribution(marker, row, dummies, b)
                terms = pm.logp(distribution, _by_row(y, b).astype(distribution.dtype))
                terms = graph_replace(
                    terms, dict(zip(dummies, arguments, strict=True)), strict=False
                )
            total = total[unit].inc(terms)
        return total

    def observe(self, marker: MarkerModel, b: Tensor) -> Tensor:
        """Add a marker's values to the current model, given each subject's effects."""
        values = self.records.values[marker.name]
        row = np.arange(len(values.y))
        arguments = self._arguments(self.records, marker, row, values.subject, b)
        dims = dimension(f"{marker.name}_value", row)
        if marker.spec.correlation:
            u, sigma, length = arguments
            return serial_normal(
                marker.name, u, sigma, length, self._gaps(marker), observed=values.y, dims=dims
            )
        distribution = self._distribution(marker, row, arguments, b)
        observed = values.y.astype(distribution.dtype)
        return pm.modelcontext(None).register_rv(
            distribution, marker.name, observed=observed, dims=(dims,)
        )

    def by_subject(self, histories: Histories, terms: Tensor) -> Tensor:
        """Add up the likelihoods of each subject's units, from their logs."""
        counts = np.unique(self.units(histories), return_counts=True)[1]
        subject, step = ragged(counts)
        if not step.any():
            return terms
        return log_sum_exp(pt.full((len(counts), step.max() + 1), -1e300)[subject, step].set(terms))

    def _arguments(
        self, records: Records, marker: MarkerModel, row: Ints, unit: Ints, b: Tensor
    ) -> list[Tensor]:
        """Return u, the family's variables, and what a second predictor gives."""
        values = records.values[marker.name].take(row)
        rows = marker.trajectories(records.cohort, values.subject, values.time, unit)
        u, *second = (pt.as_tensor(self.predictor(each, b)) for each in rows)
        second = [pt.exp(each) for each in second] if marker.has_scale else second
        return [u + _by_row(values.offset, b), *self._dispersion(marker), *second]

    def _dispersion(self, marker: MarkerModel) -> list[Tensor]:
        """Return the family's variables, as its `distribution` takes them."""
        variables = self.records.design.layout.variables.values()
        own = [v for v in variables if v.positions[0] in marker.dispersion_index]
        return [self.params.variable(v.positions) for v in own]

    def _gaps(self, marker: MarkerModel) -> Floats:
        values = self.records.values[marker.name]
        return marker.gaps(self.records.cohort, values.subject, values.time)

    def _distribution(
        self, marker: MarkerModel, row: Ints, arguments: list[Tensor], b: Tensor
    ) -> Tensor:
        """`arguments` are u, and then the family's variables."""
        u, *dispersion = arguments
        cohort, values = self.records.cohort, self.records.values[marker.name].take(row)
        distribution = marker.family.distribution(pm, u, _by_row(values.trials, b), *dispersion)
        if not marker.spec.has_limits:
            return distribution
        limits = marker.response_limits(cohort, marker.frame(cohort).index.to_numpy()[row])
        # PyMC knows a censored value by its being exactly at the limit.
        limits = np.where(values.side == [[-1], [1]], values.y, limits)
        ends = (_by_row(end, b) if np.isfinite(end).all() else None for end in limits)
        return pm.Censored.dist(distribution, *ends)


def log_sum_exp(terms: Tensor) -> Tensor:
    """Reduce the last axis, in a form whose second derivatives stay finite."""
    largest = disconnected_grad(terms.max(axis=-1, keepdims=True))
    return largest[..., 0] + pt.log(pt.exp(terms - largest).sum(axis=-1))


def _by_row(column: Any, b: Tensor) -> Any:
    """Shape a value for each row to go with any nodes that b has."""
    return column[:, None] if b.ndim == 3 else column
