"""Normal random effects: what every kind shares, and the kind with any correlations."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import combinations, groupby
from typing import Any

import numpy as np

from ..._errors import SpecificationError
from ..._quadrature.nodes import gauss_hermite, in_every_lane
from ..._quadrature.rules import Integration
from ..._spec.prior import Prior
from ..._terms.parameters import Coordinate, Layout, half_normal
from ..._typing import Floats, Ints
from .base import CoordinateGroup, Effects, Rule
from .correlation import correlate, rebase

_NO_GRADIENT = np.empty(0)
_MEAN_NODES = 150  # a probability's mean is then good to 1e-4, up to an sd of 8 in its logit
_BOTH_NODES, _NODES_BY_SD = 40, 12
_STANDARD = cache(gauss_hermite)


@dataclass(frozen=True, eq=False)
class AbstractNormalEffects(Effects):
    """b ~ N(0, D), however D is parameterised. A subclass gives the parameters and coordinates."""

    @abstractmethod
    def covariance_index(self, size: int) -> Ints:
        """Find D's sds, then its correlations by row, among `size` parameters. -1 stands for 0."""

    def root(self, params: Floats) -> Floats:
        """Return the Cholesky factor of D."""
        spread = np.r_[params, 0.0][self.covariance_index(len(params))]
        return spread[: self.q, None] * np.linalg.cholesky(
            correlation_matrix(np, self.q, spread[self.q :])
        )

    def along(self, params: Floats, loadings: Floats) -> tuple[Floats, Floats]:
        z, log_weights = _STANDARD((_MEAN_NODES,))
        return z * np.linalg.norm(loadings @ self.root(params), axis=1), np.exp(log_weights)

    def along_both(self, params: Floats, one: Floats, two: Floats) -> tuple[Floats, Floats, Floats]:
        root = self.root(params)
        one, two = one @ root, two @ root
        sd = np.linalg.norm(one, axis=1)
        shared = (one * two).sum(axis=1) / (sd + 1e-300)
        own = np.sqrt(np.maximum((two**2).sum(axis=1) - shared**2, 0))
        # The second predictor is a logit, which is smooth unless the sd of its own part is large.
        second = min(1 + int(np.ceil(_NODES_BY_SD * own.max())), _BOTH_NODES)
        z, log_weights = _STANDARD((_BOTH_NODES, second))
        return z[:, :1] * sd, z[:, :1] * shared + z[:, 1:] * own, np.exp(log_weights)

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
        nodes = integration.place(self.q, rank)
        if nodes.tolerance:
            return Rule(lambda params: nodes)
        z = nodes.points[..., 0]

        def pullback(params: Floats, bar: Floats) -> Floats:
            by_root, gradient = bar[:, 1:].T @ z, np.zeros(len(params))
            for j, i in enumerate(self.covariance_index(len(params))):
                if i < 0:
                    continue
                step = np.zeros(len(params))
                step[i] = 1e-6 * (params[i] if j < self.q else 1)
                change = self.root(params + step) - self.root(params - step)
                gradient[i] = (by_root * change).sum() / (2 * step[i])
            return gradient

        return Rule(
            lambda params: nodes._replace(points=in_every_lane(z @ self.root(params).T)), pullback
        )


@dataclass(frozen=True, eq=False)
class NormalEffects(AbstractNormalEffects):
    """b ~ N(0, D). Its coordinates are the sds of b*, and its partial correlations in a C-vine.

    D has `blocks`. Partial correlations of 0 between them make those correlations 0 too.
    """

    takes_frailties = True

    @cached_property
    def blocks(self) -> list[list[int]]:
        """The runs of effects that are correlated."""
        of_markers = [i for i, owner in enumerate(self.owners) if owner is not None]
        return [of_markers, *([i] for i in range(len(of_markers), self.q))]

    @cached_property
    def _free(self) -> Ints:
        """The positions of the correlations that are parameters, among all q (q - 1) / 2."""
        inside = {pair for block in self.blocks for pair in combinations(block, 2)}
        return np.flatnonzero([pair in inside for pair in combinations(range(self.q), 2)])

    @cached_property
    def _zeros(self) -> int:
        return self.q * (self.q - 1) // 2 - len(self._free)

    def _with_zeros(self, values: Floats) -> Floats:
        if not self._zeros:
            return values
        head, full = len(values) - len(self._free), np.zeros(len(values) + self._zeros)
        full[:head], full[head + self._free] = values[:head], values[head:]
        return full

    def _without_zeros(self, full: Floats) -> Floats:
        if not self._zeros:
            return full
        head = len(full) - self._zeros - len(self._free)
        return np.concatenate([full[:head], full[head + self._free]])

    @property
    def _has_vine(self) -> bool:
        """Whether some partial correlations are not correlations."""
        return max(map(len, self.blocks)) > 2

    @property
    def pairs(self) -> list[str]:
        every = [", ".join(pair) for pair in combinations(self.labels, 2)]
        return [every[i] for i in self._free]

    def add_to(self, layout: Layout) -> list[tuple[str, str]]:
        layout.add("re_sd", "effect", self.labels)
        layout.add("re_corr", "effect_pair", self.pairs)
        variables = [v for name, v in layout.variables.items() if name in ("re_sd", "re_corr")]
        return [(variable.name, row) for variable in variables for row in variable.rows]

    def priors(self) -> list[Coordinate]:
        _, large, likely = self.scales
        return list(map(half_normal, large, likely, strict=True)) + self._lkj(2.0)

    @cached_property
    def is_rebased(self) -> bool:
        """Whether the coordinates describe a b* that is not b."""
        return bool((self.scales.basis != np.eye(self.q)).any())

    def _lkj(self, eta: float) -> list[Coordinate]:
        shapes = [eta + (b[-1] - 1 - i) / 2 for b in self.blocks for i, _ in combinations(b, 2)]
        return [Coordinate("Beta", a, a, f"LKJ(eta={eta:g})", None, -1.0, 1.0) for a in shapes]

    def joint_prior(self, key: str, prior: Prior | float | None) -> list[Coordinate] | None:
        if key == "re_corr" and (prior is None or prior == 0):
            return None  # no partial correlation means no correlation
        if (
            key == "re_corr"
            and isinstance(prior, Prior)
            and prior.distribution in ("LKJ", "LKJCorr")
        ):
            eta = prior.arguments.get("eta")
            if set(prior.arguments) - {"n"} == {"eta"} and isinstance(eta, int | float) and eta > 0:
                return self._lkj(eta)
            raise SpecificationError("An LKJ prior takes one number above 0, `eta`.")
        with_first = [
            f"re_corr[{self.labels[b[0]]}, {self.labels[j]}]" for b in self.blocks for j in b
        ]
        if key.startswith("re_corr") and self._has_vine and key not in with_first:
            raise SpecificationError(
                "Correlations among three or more effects constrain each other. Give 're_corr' "
                "Prior('LKJCorr', eta=...), or give priors to those with the first effect."
            )
        return None

    def natural(self, values: Floats) -> Floats:
        params = correlate(self._with_zeros(values), self.q, _NO_GRADIENT)
        if self.is_rebased:
            params = rebase(params, self.scales.basis, _NO_GRADIENT)
        return self._without_zeros(params)

    def pullback(self, values: Floats, bar: Floats) -> Floats:
        values, bar = self._with_zeros(values), self._with_zeros(bar)
        if self.is_rebased:
            bar = rebase(correlate(values, self.q, _NO_GRADIENT), self.scales.basis, bar)
        return self._without_zeros(correlate(values, self.q, bar))

    def coordinates_of(self, params: Floats) -> Floats:
        q, (i, j) = self.q, np.triu_indices(self.q, 1)
        i, j = i[self._free], j[self._free]
        tail, inverse = params[:, -q - len(i) :], np.linalg.inv(self.scales.basis)
        correlation = np.tile(np.eye(q), (len(params), 1, 1))
        correlation[:, j, i] = tail[:, q:]
        # The triangular factor of a product, without forming the covariance.
        factor = inverse @ (tail[:, :q, None] * np.linalg.cholesky(correlation))
        root = np.linalg.qr(factor.mT, mode="r")
        root = root * np.sign(np.diagonal(root, axis1=1, axis2=2))[:, :, None]
        left = np.sqrt(np.cumsum(root[:, ::-1] ** 2, axis=1)[:, ::-1])
        return np.hstack([left[:, 0], root[:, i, j] / left[:, i, j]])

    def coordinate_groups(self) -> list[CoordinateGroup]:
        sd = "re_centred_sd" if self.is_rebased else "re_sd"
        correlation = "re_partial_corr" if self.is_rebased or self._has_vine else "re_corr"
        groups = [CoordinateGroup(sd, "effect", self.labels)]
        return groups + (
            [CoordinateGroup(correlation, "effect_pair", self.pairs)] if self.pairs else []
        )

    def symbolic(self, xp: Any, groups: list[Any]) -> dict[str, Any]:
        if not (self._has_vine or self.is_rebased):
            return dict(zip(("re_sd", "re_corr"), groups, strict=False))
        (sd, partial), upper = groups, np.triu_indices(self.q, 1)
        index = np.full(len(upper[0]) + 1, len(self._free))
        index[self._free] = np.arange(len(self._free))
        partial = _triangle(self.q, xp.concatenate([partial, np.zeros(1)])[index]).T
        used = xp.log1p(-(partial**2))
        root = (partial + np.eye(self.q)) * xp.exp(0.5 * (xp.cumsum(used, axis=1) - used))
        if self.is_rebased:
            root = self.scales.basis @ (sd[:, None] * root)
            sd = xp.sqrt((root**2).sum(axis=1))
            root = root / sd[:, None]
        return {"re_sd": sd, "re_corr": (root @ root.T)[upper[0][self._free], upper[1][self._free]]}

    def covariance_index(self, size: int) -> Ints:
        start = size - len(self._free)
        correlations = np.full(len(self._free) + self._zeros, -1)
        correlations[self._free] = np.arange(start, size)
        return np.r_[np.arange(start - self.q, start), correlations]


class EffectsByMarker(NormalEffects):
    """Only the effects of one marker are correlated."""

    @cached_property
    def blocks(self) -> list[list[int]]:
        runs = groupby(range(self.q), lambda i: self.owners[i] or i)
        return [list(run) for _, run in runs]


@dataclass(frozen=True, eq=False)
class IndependentEffects(NormalEffects):
    """No effects are correlated. That depends on the origin of time, so b is not centred."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "scales", self.scales.in_users_units())

    @cached_property
    def blocks(self) -> list[list[int]]:
        return [[i] for i in range(self.q)]


def correlation_matrix(xp: Any, q: int, correlations: Any) -> Any:
    """Lay out correlations that are listed by row, with NumPy or PyTensor."""
    upper = _triangle(q, xp.concatenate([correlations, np.zeros(1)]))
    return upper + upper.T + np.eye(q)


def _triangle(q: int, values: Any) -> Any:
    """Put values above the diagonal, by row, and the last one everywhere else."""
    index = np.full((q, q), q * (q - 1) // 2)
    index[np.triu_indices(q, 1)] = np.arange(q * (q - 1) // 2)
    return values[index.ravel()].reshape((q, q))
