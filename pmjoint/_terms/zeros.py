"""Families with a part for zeros, whose own predictor gives the logit of their probability."""

from typing import Any

import numpy as np
from scipy.special import expit

from .._simd.lanes import Lanes, exp, log, where
from .._simd.special import logistic
from .._typing import Bools, Floats, Tensor
from .families import FAMILIES, Density, Family, Gamma, NegativeBinomial, Normal, Poisson
from .parameters import Coordinate


class PositivePoisson(Poisson):
    @staticmethod
    def density(u: Lanes, y: Lanes, n: Lanes, a: Lanes, b: Lanes) -> Density:
        rate = exp(u)
        above = where(rate < 1e-4, rate * (1.0 - 0.5 * rate), 1.0 - exp(-rate))
        mean = rate / above
        return y * u - rate - log(above), y - mean, mean * (1.0 + rate - mean), 0.0 * u, 0.0 * u


class PositiveNegativeBinomial(NegativeBinomial):
    @staticmethod
    def density(u: Lanes, y: Lanes, n: Lanes, shape: Lanes, b: Lanes) -> Density:
        odds, total = u - log(shape), y + shape
        p, softplus = logistic(odds)
        fall = shape * where(p < 1e-6, p, softplus)  # minus the log of the chance of 0
        above = where(fall < 1e-4, fall * (1.0 - 0.5 * fall), 1.0 - exp(-fall))
        ratio, slope = (1.0 - above) / above, y - total * p
        curve = (total + ratio * shape) * p * (1.0 - p) - ratio * (
            1.0 + ratio
        ) * shape * p * shape * p
        by_shape = -softplus - slope / shape + ratio * (p - softplus)
        value = y * odds - total * softplus - log(above)
        return value, slope - ratio * shape * p, curve, by_shape, 0.0 * u


class LogNormal(Normal):
    """u and sigma describe the log of a value."""

    def linked(self, y: Floats, n: Floats, offset: Floats) -> Floats:
        return np.log(y)

    def moments(self, u: Floats, n: Floats, a: Floats, b: Floats) -> tuple[Floats, Floats]:
        mean = np.exp(u + a**2 / 2)
        return mean, np.expm1(a**2) * mean**2

    def draw(self, rng: np.random.Generator, u: Floats, n: Floats, a: Floats, b: Floats) -> Any:
        return np.exp(rng.normal(u, a))


class WithZeros(Family):
    """A `base` family, and zeros with the probability expit(b).

    Under a hurdle, those are the only zeros, and other values follow the base above 0. Under
    inflation, the base adds zeros of its own.
    """

    def __init__(
        self, base: Family, truncated: Family | None, is_inflated: bool, in_pymc: str
    ) -> None:
        self.base, self.positive = base, truncated or base
        self.is_inflated, self._in_pymc = is_inflated, in_pymc
        self._is_count = isinstance(base, Poisson)
        self.needs = base.needs if self._is_count else "numbers, 0 or more"  # type: ignore[misc]
        self.options = ("zero", "zero_random", *["offset"] * self._is_count)  # type: ignore[misc]

    def allows(self, y: Floats, n: Floats) -> Bools:
        return self.base.allows(y, n) if self._is_count else y >= 0

    def linked(self, y: Floats, n: Floats, offset: Floats) -> Floats:
        return self.base.linked(y, n, offset)

    def assumed(self, y: Floats, n: Floats, offset: Floats) -> tuple[float, float] | None:
        return self.base.assumed(y, n, offset)

    def parameters(self, noise: float) -> dict[str, Coordinate]:
        return self.base.parameters(noise)

    def _kept(self, u: Floats, a: Floats | None) -> Floats | float:
        """Return the share of the base's distribution that a hurdle keeps."""
        if self.positive is self.base:
            return 1.0
        return -np.expm1(-np.exp(u) if a is None else -a * np.log1p(np.exp(u) / a))

    def moments(self, u: Floats, n: Floats, a: Floats, b: Floats) -> tuple[Floats, Floats]:
        mean, variance = self.base.moments(u, n, a, b)
        share = expit(-b) / self._kept(u, a)
        return share * mean, share * (variance + mean**2) - (share * mean) ** 2

    def draw(self, rng: np.random.Generator, u: Floats, n: Floats, a: Floats, b: Floats) -> Any:
        if self.positive is self.base:
            values = self.base.draw(rng, u, n, a, b)
        else:
            from scipy import stats  # slow to import

            mean = np.minimum(np.exp(u), 1e6)
            law = stats.poisson(mean) if a is None else stats.nbinom(a, a / (a + mean))
            values = np.fmax(
                law.isf(rng.random(mean.shape) * self._kept(np.log(mean), a) + 1e-16), 1
            )
        return np.where(rng.random(np.shape(values)) < expit(b), 0, values)

    def distribution(self, pm: Any, u: Tensor, n: Floats, *own: Tensor) -> Tensor:
        *dispersion, odds = own
        arguments = {"mu": pm.math.exp(u)} | dict(zip(["alpha"], dispersion, strict=False))
        if isinstance(self.base, LogNormal):
            arguments = {"mu": u, "sigma": dispersion[0]}
        elif isinstance(self.base, Gamma):
            arguments = {"alpha": dispersion[0], "beta": dispersion[0] * pm.math.exp(-u)}
        return getattr(pm, self._in_pymc).dist(psi=pm.math.sigmoid(-odds), **arguments)


FAMILIES.update(
    zero_inflated_poisson=WithZeros(Poisson(), None, True, "ZeroInflatedPoisson"),
    zero_inflated_negative_binomial=WithZeros(
        NegativeBinomial(), None, True, "ZeroInflatedNegativeBinomial"
    ),
    hurdle_poisson=WithZeros(Poisson(), PositivePoisson(), False, "HurdlePoisson"),
    hurdle_negative_binomial=WithZeros(
        NegativeBinomial(), PositiveNegativeBinomial(), False, "HurdleNegativeBinomial"
    ),
    hurdle_lognormal=WithZeros(LogNormal(), None, False, "HurdleLogNormal"),
    hurdle_gamma=WithZeros(Gamma(), None, False, "HurdleGamma"),
)
