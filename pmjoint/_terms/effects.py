"""The distribution of the random effects. Its parameters end the vector."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from .._core.blocks import Nodes, in_every_lane
from .._core.transforms import correlate, rebase
from .._errors import SpecificationError
from .._integration import Integration
from .._spec import Prior
from .._typing import Floats, Tensor
from .parameters import WIDE, Coordinate, Layout, half_normal, log_normal
from .scales import EffectScales

_NO_GRADIENT = np.empty(0)


class Rule(NamedTuple):
    """Nodes, as a function of the parameters.

    If they depend on them, `pullback` takes the parameters and the derivatives by each node's
    log weight and coordinates, shape (nodes, 1 + q), and gives those by the parameters.
    """

    nodes: Callable[[Floats], Nodes]
    pullback: Callable[[Floats, Floats], Floats] | None = None


@dataclass(frozen=True, eq=False)
class NormalEffects:
    """b ~ N(0, D). Its coordinates are the sds of b*, and its partial correlations in a C-vine."""

    labels: list[str]
    scales: EffectScales

    @property
    def q(self) -> int:
        return len(self.labels)

    def add_to(self, layout: Layout) -> list[tuple[str, str]]:
        """Add the parameters, and return the variable and the row that name each coordinate."""
        layout.add("re_sd", "effect", self.labels)
        layout.add("re_corr", "effect_pair", [", ".join(p) for p in combinations(self.labels, 2)])
        variables = [v for name, v in layout.variables.items() if name in ("re_sd", "re_corr")]
        return [(variable.name, row) for variable in variables for row in variable.rows]

    def priors(self) -> list[Coordinate]:
        _, large, likely = self.scales
        return list(map(half_normal, large, likely)) + self._lkj(2.0)

    @cached_property
    def is_rebased(self) -> bool:
        """Whether the coordinates describe a b* that is not b."""
        return bool((self.scales.basis != np.eye(self.q)).any())

    def _lkj(self, eta: float) -> list[Coordinate]:
        shapes = [eta + (self.q - 2 - i) / 2 for i, _ in combinations(range(self.q), 2)]
        return [Coordinate("Beta", a, a, f"LKJ(eta={eta:g})", None, -1.0, 1.0) for a in shapes]

    def joint_prior(self, key: str, prior: Prior) -> list[Coordinate] | None:
        """Restate a user's prior as one on coordinates, if it needs that."""
        if key == "re_corr" and prior.distribution in ("LKJ", "LKJCorr"):
            eta = prior.arguments.get("eta")
            if set(prior.arguments) - {"n"} == {"eta"} and isinstance(eta, int | float) and eta > 0:
                return self._lkj(eta)
            raise SpecificationError("An LKJ prior takes one number above 0, `eta`.")
        with_first = [f"re_corr[{self.labels[0]}, {label}]" for label in self.labels]
        if key.startswith("re_corr") and self.q > 2 and key not in with_first:
            raise SpecificationError(
                "Correlations among three or more effects constrain each other. Give 're_corr' "
                "Prior('LKJCorr', eta=...), or give priors to those with the first effect."
            )
        return None

    def natural(self, values: Floats) -> Floats:
        """Turn the coordinates that end `values` into parameters."""
        params = correlate(values, self.q, _NO_GRADIENT)
        return rebase(params, self.scales.basis, _NO_GRADIENT) if self.is_rebased else params

    def pullback(self, values: Floats, bar: Floats) -> Floats:
        if self.is_rebased:
            bar = rebase(correlate(values, self.q, _NO_GRADIENT), self.scales.basis, bar)
        return correlate(values, self.q, bar)

    def coordinates_of(self, params: Floats) -> Floats:
        """Undo `natural` for parameters (draws, parameters), and return these coordinates alone."""
        q, (i, j) = self.q, np.triu_indices(self.q, 1)
        tail, inverse = params[:, -q * (q + 1) // 2 :], np.linalg.inv(self.scales.basis)
        correlation = np.tile(np.eye(q), (len(params), 1, 1))
        correlation[:, j, i] = tail[:, q:]
        # The triangular factor of a product, without forming the covariance.
        factor = inverse @ (tail[:, :q, None] * np.linalg.cholesky(correlation))
        root = np.linalg.qr(factor.mT, mode="r")
        root = root * np.sign(np.diagonal(root, axis1=1, axis2=2))[:, :, None]
        left = np.sqrt(np.cumsum(root[:, ::-1] ** 2, axis=1)[:, ::-1])
        return np.hstack([left[:, 0], root[:, i, j] / left[:, i, j]])

    def symbolic(self, pt: Any, coordinates: Tensor) -> Tensor:
        """Write `natural` for PyTensor, for these coordinates alone."""
        covariance = self.symbolic_covariance(pt, coordinates)
        sd = pt.sqrt(pt.diagonal(covariance))
        return pt.concatenate([sd, (covariance / sd / sd[:, None])[np.triu_indices(self.q, 1)]])

    def symbolic_covariance(self, pt: Any, coordinates: Tensor) -> Tensor:
        partial = (
            pt.zeros((self.q, self.q))[np.triu_indices(self.q, 1)].set(coordinates[self.q :]).T
        )
        used = pt.log1p(-(partial**2))
        root = (partial + np.eye(self.q)) * pt.exp(0.5 * (pt.cumsum(used, axis=1) - used))
        root = self.scales.basis @ (coordinates[: self.q, None] * root)
        return root @ root.T

    def root(self, params: Floats) -> Floats:
        """Return the Cholesky factor of D."""
        tail = params[len(params) - self.q * (self.q + 1) // 2 :]
        correlation = np.eye(self.q)
        correlation.T[np.triu_indices(self.q, 1)] = tail[self.q :]
        return tail[: self.q, None] * np.linalg.cholesky(correlation)

    def check(self, params: Floats) -> None:
        try:
            diagonal = np.diag(self.root(params))
        except np.linalg.LinAlgError:
            raise SpecificationError("The re_corr values are not a correlation matrix.") from None
        if diagonal.min() <= 0:
            raise SpecificationError("The re_sd values must be above 0.")

    def sample(self, rng: np.random.Generator, params: Floats, size: int) -> Floats:
        return rng.standard_normal((size, self.q)) @ self.root(params).T

    def log_density(self, params: Floats, effects: Floats) -> Floats:
        root = self.root(params)
        squares = (np.linalg.solve(root, effects.T) ** 2).sum(axis=0)
        return -0.5 * (squares + self.q * np.log(2 * np.pi)) - np.log(np.diag(root)).sum()

    def rule(self, integration: Integration, rank: int) -> Rule:
        nodes = integration._nodes(self.q, rank)
        if nodes.tolerance:
            return Rule(lambda params: nodes)
        z, size = nodes.points[..., 0], self.q * (self.q + 1) // 2

        def pullback(params: Floats, bar: Floats) -> Floats:
            by_root, gradient = bar[:, 1:].T @ z, np.zeros(len(params))
            for i in range(len(params) - size, len(params)):
                step = (
                    1e-6
                    * (np.arange(len(params)) == i)
                    * (params[i] if i < len(params) - size + self.q else 1)
                )
                change = self.root(params + step) - self.root(params - step)
                gradient[i] = (by_root * change).sum() / (2 * step[i])
            return gradient

        return Rule(
            lambda params: nodes._replace(points=in_every_lane(z @ self.root(params).T)), pullback
        )


@dataclass(frozen=True, eq=False)
class DiscreteEffects:
    """b is one of k points. Its coordinates are the gaps between them and stick-breaking shares.

    The gaps in the first effect of b* are positive, so labels cannot switch.
    """

    labels: list[str]
    scales: EffectScales
    k: int

    @property
    def q(self) -> int:
        return len(self.labels)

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

    def joint_prior(self, key: str, prior: Prior) -> list[Coordinate] | None:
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

    def symbolic(self, xp: Any, coordinates: Any) -> Any:
        """Turn coordinates into parameters, with NumPy or PyTensor."""
        split = (self.k - 1) * self.q
        gaps = coordinates[:split].reshape((self.k - 1, self.q)) @ self.scales.basis.T
        points = np.tri(self.k, self.k - 1, -1) @ gaps
        sticks = coordinates[split:]
        left = xp.exp(np.tri(self.k, self.k - 1, -1) @ xp.log(1 - sticks))
        weights = left * xp.concatenate([sticks, np.ones(1)])
        return xp.concatenate([(points - weights @ points).ravel(), weights])

    def natural(self, values: Floats) -> Floats:
        head = len(values) - (self.k - 1) * (self.q + 1)
        return np.concatenate([values[:head], self.symbolic(np, values[head:])])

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

    def nodes(self, params: Floats) -> Nodes:
        points, weights = self.support(params)
        return Nodes(in_every_lane(points), np.log(weights), 0.0)

    def rule(self, integration: Integration, rank: int) -> Rule:
        def pullback(params: Floats, bar: Floats) -> Floats:
            tail = np.concatenate([bar[:, 1:].ravel(), bar[:, 0] / params[-self.k :]])
            return np.pad(tail, (len(params) - len(tail), 0))

        return Rule(self.nodes, pullback)


type Effects = NormalEffects | DiscreteEffects
