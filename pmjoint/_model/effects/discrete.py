"""Random effects that take one of a few values."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._errors import SpecificationError
from ..._quadrature.nodes import Nodes, in_every_lane
from ..._quadrature.rules import Integration
from ..._spec.prior import Prior
from ..._terms.parameters import WIDE, Coordinate, Layout, log_normal
from ..._typing import Floats
from ..clusters import clusters
from .base import CoordinateGroup, Effects, Rule

_STARTS = 30


@dataclass(frozen=True, eq=False)
class DiscreteEffects(Effects):
    """b is one of k points. Its coordinates are the gaps between them and stick-breaking shares.

    The gaps in the first effect of b* are positive, so labels cannot switch.
    """

    k: int

    is_continuous = False
    has_many_modes = True

    def add_to(self, layout: Layout) -> list[tuple[str, str]]:
        points = [f"{c}, {label}" for c in range(self.k) for label in self.labels]
        layout.add("re_support", "point_effect", points)
        layout.add("re_weight", "point", [str(c) for c in range(self.k)])
        support, weight = layout.variables["re_support"], layout.variables["re_weight"]
        gaps = [(support.name, row) for row in support.rows[self.q :]]
        return gaps + [(weight.name, row) for row in weight.rows[:-1]]

    def priors(self) -> list[Coordinate]:
        first = log_normal(2 * self.scales.large[0] / self.k, 1.0)
        gaps = [first._replace(note=f"gaps in the first effect ~ LogNormal({first.a:.3g}, 1)")]
        for sd in WIDE * self.scales.large[1:]:
            gaps.append(Coordinate("Normal", 0.0, sd, f"other gaps ~ Normal(0, {sd:.3g})"))
        return gaps * (self.k - 1) + self._dirichlet(np.full(self.k, 2.0))

    def _dirichlet(self, a: Floats) -> list[Coordinate]:
        note = f"Dirichlet({', '.join(f'{x:g}' for x in a)})"
        return [
            Coordinate("Beta", a[c], a[c + 1 :].sum(), note, None, 0.0, 1.0)
            for c in range(self.k - 1)
        ]

    def joint_prior(self, key: str, prior: Prior | float | None) -> list[Coordinate] | None:
        if not isinstance(prior, Prior):
            if key.startswith(("re_support", "re_weight")) and (prior is not None or "[" in key):
                raise SpecificationError(
                    f"{key!r} is tied to the other points, so it cannot be set alone."
                )
            return None
        if not key.startswith("re_weight"):
            return None
        a = np.asarray(prior.arguments.get("a", 0), float)
        if (
            (key, prior.distribution) != ("re_weight", "Dirichlet")
            or a.shape not in ((), (self.k,))
            or a.min() <= 0
        ):
            raise SpecificationError("'re_weight' takes Prior('Dirichlet', a=...), with a above 0.")
        return self._dirichlet(np.broadcast_to(a, self.k))

    def coordinate_groups(self) -> list[CoordinateGroup]:
        gaps = [f"{c}, {label}" for c in range(1, self.k) for label in self.labels]
        sticks = [str(c) for c in range(self.k - 1)]
        return [
            CoordinateGroup("re_gap", "gap_effect", gaps),
            CoordinateGroup("re_stick", "stick", sticks),
        ]

    def symbolic(self, xp: Any, groups: list[Any]) -> dict[str, Any]:
        (gaps, sticks), before = groups, np.tri(self.k, self.k - 1, -1)
        points = before @ (gaps.reshape((self.k - 1, self.q)) @ self.scales.basis.T)
        weights = xp.exp(before @ xp.log(1 - sticks)) * xp.concatenate([sticks, np.ones(1)])
        return {"re_support": (points - weights @ points).ravel(), "re_weight": weights}

    def symbolic_support(self, xp: Any, tail: Any) -> tuple[Any, Any]:
        return tail[: -self.k].reshape((self.k, self.q)), tail[-self.k :]

    def natural(self, values: Floats) -> Floats:
        head = len(values) - (self.k - 1) * (self.q + 1)
        return np.concatenate(
            [
                values[:head],
                *self.symbolic(np, np.split(values[head:], [(self.k - 1) * self.q])).values(),
            ]
        )

    def pullback(self, values: Floats, bar: Floats) -> Floats:
        head = len(values) - (self.k - 1) * (self.q + 1)
        sticks = values[len(values) - self.k + 1 :]
        points, weights = self.support(self.natural(values))
        by_points, by_weights = self.support(bar)
        total = by_points.sum(axis=0)
        by_gaps = np.cumsum((by_points - np.outer(weights, total))[::-1], axis=0)[-2::-1]
        # Shifting every point alike would add a constant here, which the sticks ignore.
        by_log = weights * (by_weights - points @ total)
        by_sticks = by_log[:-1] / sticks - np.cumsum(by_log[::-1])[-2::-1] / (1 - sticks)
        return np.concatenate([bar[:head], (by_gaps @ self.scales.basis).ravel(), by_sticks])

    def coordinates(self, points: Floats, weights: Floats) -> Floats:
        """Undo `natural`, for points (..., k, q) in any order. Their mean is lost."""
        points = points @ np.linalg.inv(self.scales.basis).T
        order = np.argsort(points[..., 0])
        gaps = np.diff(np.take_along_axis(points, order[..., None], -2), axis=-2)
        weights = np.take_along_axis(weights, order, -1)
        sticks = weights / np.cumsum(weights[..., ::-1], axis=-1)[..., ::-1]
        return np.concatenate([gaps.reshape(*sticks.shape[:-1], -1), sticks[..., :-1]], axis=-1)

    def coordinates_of(self, params: Floats) -> Floats:
        return self.coordinates(*self.support(params))

    def support(self, params: Floats) -> tuple[Floats, Floats]:
        """Return the points, shape (..., k, q), and their weights."""
        points = params[..., -self.k * (self.q + 1) : -self.k]
        return points.reshape(*params.shape[:-1], self.k, self.q), params[..., -self.k :]

    def check(self, params: Floats) -> None:
        if params[-self.k :].min() <= 0 or abs(params[-self.k :].sum() - 1) > 1e-6:
            raise SpecificationError("The re_weight values must be above 0, and add up to 1.")

    def sample(self, rng: np.random.Generator, params: Floats, size: int) -> Floats:
        points, weights = self.support(params)
        return points[rng.choice(self.k, size, p=weights / weights.sum())]

    def log_density(self, params: Floats, effects: Floats) -> Floats:
        points, weights = self.support(params)
        with np.errstate(divide="ignore"):
            return np.log(np.isclose(effects[:, None], points).all(axis=2) @ weights)

    def along(self, params: Floats, loadings: Floats) -> tuple[Floats, Floats]:
        points, weights = self.support(params)
        return points @ loadings.T, weights

    def starts(self, means: Floats) -> Iterator[Floats]:
        for points, weights in clusters(means, self.scales.basis, self.k, _STARTS):
            yield self.coordinates(points, weights)

    def is_same_mode(self, params: Floats, known: Floats, sd: Floats) -> bool:
        # The points may come in any order.
        ours, theirs, spread = (self.support(each)[0] for each in (params, known, sd))
        is_near = (np.abs(ours[:, None] - theirs) < 3 * spread).all(axis=2)
        return bool(is_near.any(axis=0).all() and is_near.any(axis=1).all())

    def nodes(self, params: Floats) -> Nodes:
        points, weights = self.support(params)
        return Nodes(in_every_lane(points), np.log(weights), 0.0)

    def rule(self, integration: Integration, rank: int) -> Rule:
        def pullback(params: Floats, bar: Floats) -> Floats:
            tail = np.concatenate([bar[:, 1:].ravel(), bar[:, 0] / params[-self.k :]])
            return np.pad(tail, (len(params) - len(tail), 0))

        return Rule(self.nodes, pullback)
