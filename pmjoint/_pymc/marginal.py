"""The integral over b in PyTensor: the conditional log-likelihood at each node, under a sum."""

from collections.abc import Callable
from functools import cache

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph import graph_replace

from .._errors import SpecificationError
from .._inference.bound import BoundModel
from .._model.design import Design
from .._model.effects.normal import correlation_matrix
from .._quadrature.rules import Integration
from .._ragged import ragged
from .._typing import Floats, Ints, Tensor
from .conditional import Conditional, log_sum_exp
from .ops import AdaptiveNodes
from .parameters import Parameters

type Extra = Callable[[Tensor], Tensor]

_NEWTON_STEPS = 3


class Marginal:
    def __init__(
        self, model: BoundModel, conditional: Conditional, integration: Integration
    ) -> None:
        self.model, self.conditional, self.integration = model, conditional, integration
        self.effects, size = model.design.effects, len(model.design.layout.rows)
        self.vector = conditional.params.take(range(size))

    def log_likelihood(self, extra: Extra | None) -> Tensor:
        """Return each subject's marginal log-likelihood, with the user's `extra` term inside."""
        conditional, histories = self.conditional, self.conditional.histories

        def own_term(b: Tensor) -> Tensor:
            assert extra is not None
            return _at_nodes(extra, conditional.units(histories), b)

        def integrand(b: Tensor) -> Tensor:
            terms = conditional.markers(histories, b) + conditional.events(histories, b)
            return terms + own_term(b) if extra else terms

        b, log_weights = self._nodes(
            len(conditional.units(histories)), False, own_term if extra else None
        )
        total = conditional.by_subject(histories, log_sum_exp(log_weights + integrand(b)))
        return (
            total[conditional.before_entry.subject].inc(-self.log_entry())
            if self.has_entry
            else total
        )

    @property
    def has_entry(self) -> bool:
        return len(self.conditional.before_entry.subject) > 0

    def log_entry(self) -> Tensor:
        """Return the log chance of surviving to enter, for those whom that selected."""
        histories = self.conditional.before_entry
        b, log_weights = self._nodes(len(self.conditional.units(histories)), True, None)
        terms = log_sum_exp(log_weights + self.conditional.events(histories, b))
        return self.conditional.by_subject(histories, terms)

    def _nodes(self, units: int, entry_only: bool, own_term: Extra | None) -> tuple[Tensor, Tensor]:
        """Return b, shape (units, nodes, q), and log weights that include its prior."""
        q, everyone = self.effects.q, np.zeros((units, 1, 1))
        if not self.effects.is_continuous:
            tail = range(self.model.design.n_regression, len(self.model.design.layout.rows))
            points, weights = self.effects.symbolic_support(pt, self.conditional.params.take(tail))
            return everyone + points, pt.log(weights)
        root = pt.linalg.cholesky(covariance(self.model.design, self.conditional.params))
        standard = self.integration.place(q, q) if not self.integration.adaptive else None
        if standard is not None:
            return everyone + standard.points[..., 0] @ root.T, standard.log_weights
        b, log_weights = AdaptiveNodes(self.model, self.integration, entry_only)(self.vector)
        b = pt.specify_shape(b, (units, None, q))
        if own_term is not None:
            rule = AdaptiveNodes(self.model, self.integration, entry_only).nodes
            b, log_weights = _follow(own_term, b, log_weights, np.exp(rule.log_weights))
        inverse = pt.linalg.solve_triangular(root, np.eye(q), lower=True)
        squares = ((b[..., None, :] * inverse).sum(axis=-1) ** 2).sum(axis=-1)
        return b, log_weights - (squares + q * np.log(2 * np.pi)) / 2 - pt.log(
            pt.diagonal(root)
        ).sum()


def covariance(design: Design, params: Parameters) -> Tensor:
    """Return D."""
    q, index = design.effects.q, design.effects.covariance_index(len(design.layout.rows))
    sd, free = params.take(index[:q]), index[q:] >= 0
    if not free.any():
        return np.eye(q) * sd**2
    correlations = params.take(index[q:][free])
    if not free.all():
        correlations = pt.zeros(len(free))[np.flatnonzero(free)].set(correlations)
    return sd[:, None] * sd * correlation_matrix(pt, q, correlations)


def traced(extra: Extra, subjects: int, q: int) -> Extra:
    """Call the user's function once for each rank of its input, and then copy that graph.

    A later call might read other values of the variables that the function closes over.
    """

    @cache
    def trace(ndim: int) -> tuple[Tensor, Tensor]:
        b = pt.tensor(shape=(*[None] * (ndim - 2), subjects, q))
        term = pt.as_tensor(extra(b))
        if term.ndim != ndim - 1 or term.type.shape[-1] not in (None, subjects):
            raise SpecificationError(
                "`extra` takes effects of shape (..., subjects, effects), and must return one term "
                "for each subject, of shape (..., subjects). Index the effects as re[..., 0]."
            )
        return b, term

    def call(effects: Tensor) -> Tensor:
        b, term = trace(effects.ndim)
        return graph_replace(term, {b: pt.specify_shape(effects, b.type.shape)}, strict=False)

    return call


def _at_nodes(extra: Extra, subject: Ints, b: Tensor) -> Tensor:
    """Evaluate the user's term at b (units, nodes, q), where `subject` owns each unit."""
    counts = np.bincount(subject)
    if len(subject) == len(counts):
        return extra(b.swapaxes(0, 1)).T
    # The function takes every subject at once, so those with fewer histories repeat their last.
    units = np.cumsum(counts) - counts + np.minimum(np.arange(counts.max())[:, None], counts - 1)
    terms = extra(b[units].swapaxes(1, 2))
    return terms.swapaxes(1, 2)[ragged(counts)[1], subject]


def _follow(term: Extra, b: Tensor, log_weights: Tensor, weights: Floats) -> tuple[Tensor, Tensor]:
    """Move and scale nodes that suit a normal N(m, V) to suit it times exp(`term`).

    The first nodes, under the rule's own `weights`, give m and V. Newton's method finds the mode
    of the product. In the coordinates z of that normal, its
    curvature is I + H, where H is the term's, or 0 along any axis in which the term is convex.
    """
    q = b.type.shape[-1]
    first = b[:, : len(weights)]
    mean = (first * weights[:, None]).sum(axis=1)
    centred = first - mean[:, None]
    spread = (centred[..., None] * centred[..., None, :] * weights[:, None, None]).sum(axis=1)
    variances, axes = pt.linalg.eigh(spread)
    root = axes * pt.sqrt(variances)[:, None, :]
    z = _apply(axes.mT[:, None], b - mean[:, None]) / pt.sqrt(variances)[:, None, :]
    mode = pt.zeros_like(mean)
    for _ in range(_NEWTON_STEPS):
        point = pt.identity(mode)
        slope = pt.grad(
            term((mean + _apply(root, point))[:, None]).sum(), point, disconnected_inputs="ignore"
        )
        rows = [pt.grad(slope[:, d].sum(), point, disconnected_inputs="ignore") for d in range(q)]
        sizes, axes = pt.linalg.eigh(-pt.stack(rows, axis=1))
        scaling = axes / pt.sqrt(1 + pt.maximum(sizes, 0))[:, None, :]
        mode = mode + _apply(scaling, _apply(scaling.mT, slope - mode))
    # The symmetric root leaves the nodes as they are where the term is flat.
    symmetric = (scaling[:, :, None, :] * axes[:, None, :, :]).sum(axis=-1)
    moved = mode[:, None] + _apply(symmetric[:, None], z)
    log_weights = log_weights - pt.log1p(pt.maximum(sizes, 0)).sum(axis=1, keepdims=True) / 2
    return disconnected_grad(mean[:, None] + _apply(root[:, None], moved)), disconnected_grad(
        log_weights
    )


def _apply(matrices: Tensor, vectors: Tensor) -> Tensor:
    return (matrices * vectors[..., None, :]).sum(axis=-1)
