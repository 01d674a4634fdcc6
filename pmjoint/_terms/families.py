"""The distributions of markers. A family is one class here, and an entry in `FAMILIES`.

`zeros` adds those that have a part for zeros.
"""

from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
from scipy.special import expit, logit

from .._simd.compilation import callback
from .._simd.lanes import DENSITY_SIGNATURE, Lanes, exp, log, sqrt, where
from .._simd.special import log_cdf, log_gamma, logistic
from .._typing import Bools, Floats, Ints, Tensor
from .parameters import Coordinate, half_normal, log_normal

type Density = tuple[Lanes, Lanes, Lanes, Lanes, Lanes]

_ENOUGH_COUNTS = 5  # from here on, a count's log is close to its linear predictor


class Family:
    """A marker's distribution given its linear predictor u.

    Each method takes the number of trials n and the family's two parameters a and b, whether or
    not it uses them.
    """

    needs: ClassVar[str] = "numbers"
    example: ClassVar[float] = 1.0  # a value that it allows
    options: ClassVar[tuple[str, ...]] = ()  # the keywords of `Marker` that it takes
    has_levels: ClassVar[bool] = False  # values are ordered levels, and there is no intercept

    @staticmethod
    def density(u: Lanes, y: Lanes, n: Lanes, a: Lanes, b: Lanes) -> Density:
        """Return the log density g, dg/du, -d2g/du2, dg/da and dg/db. This is compiled.

        Terms without u may go in a `normaliser` of the same form, which runs once for each value
        and not at every node. If g is far from concave in u, add a concave `guide` like it.
        Sampled effects are measured from its mode, which does not jump as the parameters move.
        """
        raise NotImplementedError

    @property
    def is_robust(self) -> bool:
        """Whether it lets a value be an outlier, so that b can have several modes."""
        return hasattr(self, "guide")

    def allows(self, y: Floats, n: Floats) -> Bools:
        return np.isfinite(y)

    def linked(self, y: Floats, n: Floats, offset: Floats) -> Floats:
        """Return the values on the scale of the linear predictor, to scale the priors."""
        return y

    def assumed(self, y: Floats, n: Floats, offset: Floats) -> tuple[float, float] | None:
        """Return a mean and sd for the linear predictor, if `linked` is too coarse to show them."""
        return None

    def parameters(self, noise: float) -> dict[str, Coordinate]:
        """Name a and b, and give their default priors. `noise` is the sd of `linked` given u."""
        return {}

    def variables(self, levels: list[Any]) -> dict[str, tuple[str | None, list[str]]]:
        """Name its variables, each with any dimension and the labels along it."""
        return dict.fromkeys(self.parameters(1.0), (None, []))

    def priors(
        self, noise: float, dispersion_index: Ints, centre: dict[int, float]
    ) -> list[Coordinate]:
        """Give the priors of its parameters. `centre` makes the mean of u, if `has_levels`."""
        return list(self.parameters(noise).values())

    def columns(self, y: Floats, dispersion_index: Ints) -> list[tuple[int, Floats, int]]:
        """Describe a (0) and b (1) in `density` as sums of columns, each times a parameter."""
        return [
            (which, np.ones(len(y)), position) for which, position in enumerate(dispersion_index)
        ]

    def arguments(self, params: Any, dispersion_index: Ints) -> tuple[Any, Any]:
        """Pick a and b from parameters (..., P), shaped to go with (..., rows)."""
        a, b = [params[..., position, None] for position in dispersion_index] + [None] * (
            2 - len(dispersion_index)
        )
        return a, b

    def moments(self, u: Floats, n: Floats, a: Floats, b: Floats) -> tuple[Floats, Floats]:
        mean = self.mean(u, n)
        return mean, self.variance(mean, n, a, b)

    def draw(self, rng: np.random.Generator, u: Floats, n: Floats, a: Floats, b: Floats) -> Any:
        return self.sample(rng, self.mean(u, n), n, a, b)

    def mean(self, u: Floats, n: Floats) -> Floats:
        return u

    def variance(self, mean: Floats, n: Floats, a: Floats, b: Floats) -> Floats:
        raise NotImplementedError

    def sample(
        self, rng: np.random.Generator, mean: Floats, n: Floats, a: Floats, b: Floats
    ) -> Any:
        raise NotImplementedError

    def distribution(self, pm: Any, u: Tensor, n: Floats, *own: Tensor) -> Tensor:
        """Return the `.dist` of a PyMC distribution, given the family's variables in order."""
        raise NotImplementedError


def addresses(family: Family) -> tuple[int, ...]:
    guide = getattr(family, "guide", family.density)
    functions = family.density, guide, getattr(family, "normaliser", None)
    return tuple(
        callback(function, DENSITY_SIGNATURE).address if function else 0 for function in functions
    )


class Normal(Family):
    """The kernel integrates these values exactly, so `density` serves only censored ones."""

    options = ("lower_limit", "upper_limit", "correlation", "scale", "scale_random")

    @staticmethod
    def density(u: Lanes, y: Lanes, side: Lanes, sigma: Lanes, b: Lanes) -> Density:
        # `side` is -1 for a value at or below the limit y, and 1 for one at or above it.
        z = side * (u - y) / sigma
        value, ratio = log_cdf(z)
        curve = ratio * (ratio + z) / (sigma * sigma)
        return value, side * ratio / sigma, curve, -ratio * z / sigma, 0.0 * u

    def parameters(self, noise: float) -> dict[str, Coordinate]:
        return {"sigma": half_normal(2 * noise)}

    def variance(self, mean: Floats, n: Floats, a: Floats, b: Floats) -> Floats:
        return a**2

    def sample(
        self, rng: np.random.Generator, mean: Floats, n: Floats, a: Floats, b: Floats
    ) -> Any:
        return rng.normal(mean, a)

    def distribution(self, pm: Any, u: Tensor, n: Floats, *own: Tensor) -> Tensor:
        (sigma,) = own
        return pm.Normal.dist(u, sigma)


class StudentT(Family):
    @staticmethod
    def density(u: Lanes, y: Lanes, n: Lanes, sigma: Lanes, nu: Lanes) -> Density:
        r, scale = y - u, nu * sigma * sigma
        tail, weight = log(1.0 + r * r / scale), (nu + 1.0) / (scale + r * r)
        curve, pull = weight * (scale - r * r) / (scale + r * r), weight * r * r
        return -0.5 * (nu + 1.0) * tail, weight * r, curve, pull / sigma, 0.5 * (pull / nu - tail)

    @staticmethod
    def guide(u: Lanes, y: Lanes, n: Lanes, sigma: Lanes, nu: Lanes) -> Density:
        # A hyperbola, with the same curvature at the peak and about the same on average.
        r, scale = y - u, nu * sigma * sigma
        root = sqrt(1.0 + r * r / (0.4 * scale))
        weight = (nu + 1.0) / (scale * root)
        return -0.4 * (nu + 1.0) * root, weight * r, weight / (root * root), 0.0 * u, 0.0 * u

    @staticmethod
    def normaliser(u: Lanes, y: Lanes, n: Lanes, sigma: Lanes, nu: Lanes) -> Density:
        top, bottom = log_gamma(0.5 * (nu + 1.0)), log_gamma(0.5 * nu)
        value = top[0] - bottom[0] - 0.5 * log(np.pi * nu * sigma * sigma)
        return value, u, u, -1.0 / sigma, 0.5 * (top[1] - bottom[1] - 1.0 / nu)

    def parameters(self, noise: float) -> dict[str, Coordinate]:
        return {"sigma": half_normal(2 * noise), "nu": log_normal(8.0, 1.0)}

    def variance(self, mean: Floats, n: Floats, a: Floats, b: Floats) -> Floats:
        return a**2  # the squared scale, which exists whatever nu is

    def sample(
        self, rng: np.random.Generator, mean: Floats, n: Floats, a: Floats, b: Floats
    ) -> Any:
        return mean + a * rng.standard_t(b, mean.shape)

    def distribution(self, pm: Any, u: Tensor, n: Floats, *own: Tensor) -> Tensor:
        sigma, nu = own
        return pm.StudentT.dist(nu=nu, mu=u, sigma=sigma)


class Bernoulli(Family):
    needs = "0 or 1"

    @staticmethod
    def density(u: Lanes, y: Lanes, n: Lanes, a: Lanes, b: Lanes) -> Density:
        p, softplus = logistic(u)
        return y * u - n * softplus, y - n * p, n * p * (1.0 - p), 0.0 * u, 0.0 * u

    def allows(self, y: Floats, n: Floats) -> Bools:
        return (y % 1 == 0) & (n % 1 == 0) & (y >= 0) & (y <= n) & (n > 0)

    def linked(self, y: Floats, n: Floats, offset: Floats) -> Floats:
        return logit((y + 0.5) / (n + 1))

    def assumed(self, y: Floats, n: Floats, offset: Floats) -> tuple[float, float] | None:
        if np.median(np.minimum(y, n - y)) >= _ENOUGH_COUNTS:
            return None
        return float(logit((y.sum() + 0.5) / (n.sum() + 1))), 2.0

    def mean(self, u: Floats, n: Floats) -> Floats:
        return n * expit(u)

    def variance(self, mean: Floats, n: Floats, a: Floats, b: Floats) -> Floats:
        return mean * (1 - mean / n)

    def sample(
        self, rng: np.random.Generator, mean: Floats, n: Floats, a: Floats, b: Floats
    ) -> Any:
        return rng.binomial(n.astype(int), mean / n)

    def distribution(self, pm: Any, u: Tensor, n: Floats, *own: Tensor) -> Tensor:
        return pm.Binomial.dist(n=n.astype(int), logit_p=u)


class Binomial(Bernoulli):
    needs = "whole numbers from 0 to the number of trials"
    options = ("trials",)

    @staticmethod
    def normaliser(u: Lanes, y: Lanes, n: Lanes, a: Lanes, b: Lanes) -> Density:
        ways = log_gamma(n + 1.0)[0] - log_gamma(y + 1.0)[0] - log_gamma(n - y + 1.0)[0]
        return ways, u, u, 0.0 * u, 0.0 * u


class BetaBinomial(Binomial):
    @staticmethod
    def density(u: Lanes, y: Lanes, n: Lanes, precision: Lanes, b: Lanes) -> Density:
        p, q = 1.0 / (1.0 + exp(-u)), 1.0 / (1.0 + exp(u))
        yes, no, change = (
            log_gamma(y + p * precision),
            log_gamma(n - y + q * precision),
            precision * p * q,
        )
        one, two = log_gamma(p * precision), log_gamma(q * precision)
        slope = change * (yes[1] - one[1] - no[1] + two[1])
        curve = change * change * (one[2] + two[2] - yes[2] - no[2]) - slope * (q - p)
        by_precision = p * (yes[1] - one[1]) + q * (no[1] - two[1])
        return yes[0] + no[0] - one[0] - two[0], slope, curve, by_precision, 0.0 * u

    @staticmethod
    def normaliser(u: Lanes, y: Lanes, n: Lanes, precision: Lanes, b: Lanes) -> Density:
        ways = log_gamma(n + 1.0)[0] - log_gamma(y + 1.0)[0] - log_gamma(n - y + 1.0)[0]
        top, bottom = log_gamma(precision), log_gamma(n + precision)
        return ways + top[0] - bottom[0], u, u, top[1] - bottom[1], 0.0 * u

    def parameters(self, noise: float) -> dict[str, Coordinate]:
        return {"precision": log_normal(10.0, 1.5)}

    def variance(self, mean: Floats, n: Floats, a: Floats, b: Floats) -> Floats:
        return mean * (1 - mean / n) * (a + n) / (a + 1)

    def sample(
        self, rng: np.random.Generator, mean: Floats, n: Floats, a: Floats, b: Floats
    ) -> Any:
        share = np.clip(mean / n, 1e-12, 1 - 1e-12)
        return rng.binomial(n.astype(int), rng.beta(share * a, (1 - share) * a))

    def distribution(self, pm: Any, u: Tensor, n: Floats, *own: Tensor) -> Tensor:
        (precision,) = own
        shares = pm.math.sigmoid(u), pm.math.sigmoid(-u)
        return pm.BetaBinomial.dist(
            n=n.astype(int), alpha=precision * shares[0], beta=precision * shares[1]
        )


class Poisson(Family):
    needs = "whole numbers, 0 or more"
    options = ("offset",)

    @staticmethod
    def density(u: Lanes, y: Lanes, n: Lanes, a: Lanes, b: Lanes) -> Density:
        mean = exp(u)
        return y * u - mean, y - mean, mean, 0.0 * u, 0.0 * u

    @staticmethod
    def normaliser(u: Lanes, y: Lanes, n: Lanes, a: Lanes, b: Lanes) -> Density:
        return -log_gamma(y + 1.0)[0], u, u, 0.0 * u, 0.0 * u

    def allows(self, y: Floats, n: Floats) -> Bools:
        return (y % 1 == 0) & (y >= 0)

    def linked(self, y: Floats, n: Floats, offset: Floats) -> Floats:
        return np.log(y + 0.5) - offset

    def assumed(self, y: Floats, n: Floats, offset: Floats) -> tuple[float, float] | None:
        if np.median(y) >= _ENOUGH_COUNTS:
            return None
        return float(np.log((y.sum() + 0.5) / np.exp(offset).sum())), 1.0

    def mean(self, u: Floats, n: Floats) -> Floats:
        return np.exp(u)

    def variance(self, mean: Floats, n: Floats, a: Floats, b: Floats) -> Floats:
        return mean

    def sample(
        self, rng: np.random.Generator, mean: Floats, n: Floats, a: Floats, b: Floats
    ) -> Any:
        return rng.poisson(np.minimum(mean, 1e15))  # NumPy's limit, which prior draws can pass

    def distribution(self, pm: Any, u: Tensor, n: Floats, *own: Tensor) -> Tensor:
        return pm.Poisson.dist(pm.math.exp(u))


class NegativeBinomial(Poisson):
    @staticmethod
    def density(u: Lanes, y: Lanes, n: Lanes, shape: Lanes, b: Lanes) -> Density:
        odds, total = u - log(shape), y + shape
        p, softplus = logistic(odds)
        value, slope = y * odds - total * softplus, y - total * p
        return value, slope, total * p * (1.0 - p), -softplus - slope / shape, 0.0 * u

    @staticmethod
    def normaliser(u: Lanes, y: Lanes, n: Lanes, shape: Lanes, b: Lanes) -> Density:
        top, bottom = log_gamma(y + shape), log_gamma(shape)
        return top[0] - bottom[0] - log_gamma(y + 1.0)[0], u, u, top[1] - bottom[1], 0.0 * u

    def parameters(self, noise: float) -> dict[str, Coordinate]:
        return {"shape": log_normal(5.0, 2.0)}

    def variance(self, mean: Floats, n: Floats, a: Floats, b: Floats) -> Floats:
        return mean + mean**2 / a

    def sample(
        self, rng: np.random.Generator, mean: Floats, n: Floats, a: Floats, b: Floats
    ) -> Any:
        return super().sample(rng, rng.gamma(a, mean / a), n, a, b)

    def distribution(self, pm: Any, u: Tensor, n: Floats, *own: Tensor) -> Tensor:
        (shape,) = own
        return pm.NegativeBinomial.dist(mu=pm.math.exp(u), alpha=shape)


class Gamma(Family):
    needs = "numbers above 0"

    @staticmethod
    def density(u: Lanes, y: Lanes, n: Lanes, shape: Lanes, b: Lanes) -> Density:
        ratio = y * exp(-u)
        return -shape * (u + ratio), shape * (ratio - 1.0), shape * ratio, -u - ratio, 0.0 * u

    @staticmethod
    def normaliser(u: Lanes, y: Lanes, n: Lanes, shape: Lanes, b: Lanes) -> Density:
        gamma, core = log_gamma(shape), log(shape * y)
        return shape * core - gamma[0] - log(y), u, u, core + 1.0 - gamma[1], 0.0 * u

    def allows(self, y: Floats, n: Floats) -> Bools:
        return y > 0

    def linked(self, y: Floats, n: Floats, offset: Floats) -> Floats:
        return np.log(y)

    def parameters(self, noise: float) -> dict[str, Coordinate]:
        return {"shape": log_normal(1 / noise**2, 2.0)}

    def mean(self, u: Floats, n: Floats) -> Floats:
        return np.exp(u)

    def variance(self, mean: Floats, n: Floats, a: Floats, b: Floats) -> Floats:
        return mean**2 / a

    def sample(
        self, rng: np.random.Generator, mean: Floats, n: Floats, a: Floats, b: Floats
    ) -> Any:
        return np.maximum(rng.gamma(a, mean / a), 1e-300)

    def distribution(self, pm: Any, u: Tensor, n: Floats, *own: Tensor) -> Tensor:
        (shape,) = own
        return pm.Gamma.dist(alpha=shape, beta=shape * pm.math.exp(-u))


class Beta(Family):
    needs = "numbers strictly between 0 and 1"
    example = 0.5

    @staticmethod
    def density(u: Lanes, y: Lanes, n: Lanes, precision: Lanes, b: Lanes) -> Density:
        p, q = 1.0 / (1.0 + exp(-u)), 1.0 / (1.0 + exp(u))
        one, two = log_gamma(p * precision), log_gamma(q * precision)
        log_y, log_rest, change = log(y), log(1.0 - y), precision * p * q
        value = (p * precision - 1.0) * log_y + (q * precision - 1.0) * log_rest
        slope = change * (log_y - log_rest - one[1] + two[1])
        curve = change * change * (one[2] + two[2]) - slope * (q - p)
        by_precision = p * (log_y - one[1]) + q * (log_rest - two[1])
        return value - one[0] - two[0], slope, curve, by_precision, 0.0 * u

    @staticmethod
    def normaliser(u: Lanes, y: Lanes, n: Lanes, precision: Lanes, b: Lanes) -> Density:
        value, slope, _ = log_gamma(precision)
        return value, u, u, slope, 0.0 * u

    def allows(self, y: Floats, n: Floats) -> Bools:
        return (y > 0) & (y < 1)

    def linked(self, y: Floats, n: Floats, offset: Floats) -> Floats:
        return logit(y)

    def parameters(self, noise: float) -> dict[str, Coordinate]:
        return {"precision": log_normal(4 + 4 / noise**2, 2.0)}

    def mean(self, u: Floats, n: Floats) -> Floats:
        return np.clip(expit(u), 1e-12, 1 - 1e-12)

    def variance(self, mean: Floats, n: Floats, a: Floats, b: Floats) -> Floats:
        return mean * (1 - mean) / (1 + a)

    def sample(
        self, rng: np.random.Generator, mean: Floats, n: Floats, a: Floats, b: Floats
    ) -> Any:
        return np.clip(rng.beta(mean * a, (1 - mean) * a), 1e-300, np.nextafter(1, 0))

    def distribution(self, pm: Any, u: Tensor, n: Floats, *own: Tensor) -> Tensor:
        (precision,) = own
        return pm.Beta.dist(mu=pm.math.sigmoid(u), nu=precision)


class Ordinal(Family):
    """Proportional odds. a and b are the cutpoints below and above the value.

    y numbers the level from 0, and n is the highest level. Outside `density`, a holds all the
    cutpoints, with shape (..., 1, cutpoints).
    """

    has_levels = True

    @staticmethod
    def density(u: Lanes, y: Lanes, n: Lanes, a: Lanes, b: Lanes) -> Density:
        has_below, has_above = y > 0.0, y < n
        under, soft_under = logistic(a - u)
        over, soft_over = logistic(u - b)
        under, over, inner = has_below * under, has_above * over, has_below * has_above
        gap = where(inner, 1.0 - exp(a - b), 1.0)
        value = log(gap) - has_below * soft_under - has_above * soft_over
        widen = inner * (1.0 - gap) / gap
        curve = under * (1.0 - under) + over * (1.0 - over)
        return value, under - over, curve, -under - widen, over + widen

    def assumed(self, y: Floats, n: Floats, offset: Floats) -> tuple[float, float] | None:
        return 0.0, 2.0

    def variables(self, levels: list[Any]) -> dict[str, tuple[str | None, list[str]]]:
        return {"cutpoints": ("cutpoint", [f"{a}|{b}" for a, b in pairwise(levels)])}

    def priors(
        self, noise: float, dispersion_index: Ints, centre: dict[int, float]
    ) -> list[Coordinate]:
        centred = {position: -mean for position, mean in centre.items()} | {
            dispersion_index[0]: 1.0
        }
        first = Coordinate("Normal", 0.0, 5.0, "first ~ Normal(0, 5), centred", centred)
        gap = log_normal(1.5, 1.0)._replace(note="gaps ~ LogNormal(0.4, 1)", is_gap=True)
        return [
            first,
            *(gap._replace(combination={p: 1.0, p - 1: -1.0}) for p in dispersion_index[1:]),
        ]

    def columns(self, y: Floats, dispersion_index: Ints) -> list[tuple[int, Floats, int]]:
        return [
            (which, 1.0 * (y == level), position)
            for j, position in enumerate(dispersion_index)
            for which, level in enumerate((j + 1, j))
        ]

    def arguments(self, params: Any, dispersion_index: Ints) -> tuple[Any, Any]:
        return params[..., None, dispersion_index], None

    @staticmethod
    def expectation(u: Floats, cutpoints: Floats, values: Floats) -> Floats:
        """Return the mean of whatever has these `values` at the levels."""
        total = np.full(u.shape, values[0], float)
        for j in np.flatnonzero(np.diff(values)):
            total += (values[j + 1] - values[j]) * expit(u - cutpoints[..., j])
        return total

    def draw(self, rng: np.random.Generator, u: Floats, n: Floats, a: Floats, b: Floats) -> Any:
        return (rng.logistic(u)[..., None] > a).sum(axis=-1)

    def distribution(self, pm: Any, u: Tensor, n: Floats, *own: Tensor) -> Tensor:
        (cutpoints,) = own
        return pm.OrderedLogistic.dist(u, cutpoints)


FAMILIES: dict[str, Family] = {
    "normal": Normal(),
    "student_t": StudentT(),
    "bernoulli": Bernoulli(),
    "binomial": Binomial(),
    "beta_binomial": BetaBinomial(),
    "poisson": Poisson(),
    "negative_binomial": NegativeBinomial(),
    "gamma": Gamma(),
    "beta": Beta(),
    "ordinal": Ordinal(),
}
