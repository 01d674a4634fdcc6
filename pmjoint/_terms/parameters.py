"""Names and positions of the parameters, and the form that default priors take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .._errors import SpecificationError, few, suggest
from .._typing import Floats, Ints

WIDE = 2.5  # default priors allow this many of the data's sds


class Variable(NamedTuple):
    """A variable of the posterior: a scalar, or a vector with labels along `dim`."""

    name: str
    positions: Ints
    dim: str | None
    labels: tuple[str, ...]

    @property
    def rows(self) -> list[str]:
        return [f"{self.name}[{label}]" for label in self.labels] if self.dim else [self.name]


@dataclass
class Layout:
    """The vector of parameters, in the user's units."""

    variables: dict[str, Variable] = field(default_factory=dict)
    rows: list[str] = field(default_factory=list)

    def add(self, name: str, dim: str | None = None, labels: Sequence[str] = ()) -> Ints:
        positions = len(self.rows) + np.arange(len(labels) if dim else 1)
        if name in self.variables:
            raise SpecificationError(f"Two parameters are called {name!r}. Rename one's owner.")
        if len(positions):
            self.variables[name] = variable = Variable(name, positions, dim, tuple(labels))
            self.rows += variable.rows
        return positions

    @property
    def one(self) -> int:
        """The index of the factor 1. See `terms.factors`."""
        return len(self.rows)

    def log(self, position: int) -> int:
        return self.one + 1 + position

    def vector(self, params: Mapping[str, Any], optional: Sequence[int] = ()) -> Floats:
        """Order a user's parameters. Those at the `optional` positions default to 1."""
        given = {self.rows[i]: 1.0 for i in optional} | dict(params)
        if unknown := [name for name in given if name not in self.rows]:
            raise SpecificationError(
                f"The model has no parameter {few(unknown)}. {suggest(unknown[0], self.rows)}"
            )
        if missing := [row for row in self.rows if row not in given]:
            raise SpecificationError(f"`params` lacks {few(missing, 20)}.")
        values = np.array([given[row] for row in self.rows], float)
        if not np.isfinite(values).all():
            raise SpecificationError(
                f"{few(np.array(self.rows)[~np.isfinite(values)])} is not finite."
            )
        return values


class Coordinate(NamedTuple):
    """A linear combination of the parameters, and its independent default prior."""

    # "Normal", "HalfNormal", "LogNormal", "HalfCauchy", "Beta" (to the bounds), "Fixed" or "PyMC"
    distribution: str
    a: float  # mu, or Beta's alpha
    b: float  # sigma, or Beta's beta
    note: str = ""  # describes the prior, where the combination is not the parameter itself
    combination: dict[int, float] | None = None
    lower: float = -np.inf
    upper: float = np.inf
    smoothed_by: int = -1  # the position of a parameter that takes the place of sigma
    is_gap: bool = False  # a user's prior applies to the combination, not to the parameter
    start: float | None = None  # where the mode search begins, if not at the prior's centre
    unit: float | None = None  # a typical distance from `start`, if not the prior's sd
    slab: float = 0.0  # if above 0, the sigma that `smoothed_by` gives levels off at this

    def sd(self, scale: Any) -> Any:
        """Return the sigma that a value of `smoothed_by` gives, with NumPy or PyTensor."""
        return scale / (1 + (scale / self.slab) ** 2) ** 0.5 if self.slab else scale

    @property
    def typical(self) -> float:
        """A value at which to start a search."""
        if self.start is not None:
            return self.start
        if self.distribution == "Beta":
            return self.lower + (self.upper - self.lower) * self.a / (self.a + self.b)
        if self.distribution == "LogNormal":
            return float(np.exp(min(self.a, 700)))
        return self.b / 5 if self.distribution == "HalfNormal" else self.a

    def standard_score(self, values: Floats) -> Floats:
        """Measure values in the prior's own sds, from its peak."""
        if self.distribution == "Beta":
            total, share = self.a + self.b, (values - self.lower) / (self.upper - self.lower)
            return (share - self.a / total) * total * np.sqrt((total + 1) / (self.a * self.b))
        return ((np.log(values) if self.distribution == "LogNormal" else values) - self.a) / self.b

    def log_kernel(self, values: Floats) -> Floats:
        """Return the part of the log density that `widened` multiplies."""
        if self.distribution == "Beta":
            ends = np.maximum([values - self.lower, self.upper - values], 1e-300)
            return (self.a - 1) * np.log(ends[0]) + (self.b - 1) * np.log(ends[1])
        return -0.5 * self.standard_score(values) ** 2

    def widened(self, weight: float) -> Coordinate:
        if self.distribution == "Beta":
            return self._replace(a=1 + weight * (self.a - 1), b=1 + weight * (self.b - 1))
        return self._replace(b=self.b / np.sqrt(weight))

    def draw(self, rng: np.random.Generator, size: int) -> Floats:
        """Draw values. Those that are smoothed are still to be multiplied by their scale."""
        from scipy.stats import truncnorm  # slow to import

        if self.distribution == "Fixed":
            return np.full(size, self.a)
        if self.distribution == "Beta":
            return self.lower + (self.upper - self.lower) * rng.beta(self.a, self.b, size)
        if self.distribution == "HalfCauchy":
            return self.b * np.abs(rng.standard_cauchy(size))
        if self.smoothed_by >= 0:
            return rng.normal(size=size)
        bounds, is_log = np.array([self.lower, self.upper]), self.distribution == "LogNormal"
        bounds = np.log(bounds + 1e-300) if is_log else bounds
        drawn = truncnorm.rvs(*(bounds - self.a) / self.b, self.a, self.b, size, random_state=rng)
        return np.exp(drawn) if is_log else drawn


class Centring(NamedTuple):
    """Makes a hazard's priors describe it at an association's mean, where that is not known.

    An ordinal marker has no intercept, so its mean moves with its coefficients, and far if a
    covariate is far from 0. Each parameter in `shifts` loses its share of coefficient times mean.
    """

    coefficient: int
    mean: dict[int, float]  # a combination of the marker's coefficients
    shifts: dict[int, float]


def half_normal(typical: float, start: float | None = None) -> Coordinate:
    return Coordinate("HalfNormal", 0.0, WIDE * typical, lower=0.0, start=start)


def log_normal(median: float, sigma: float) -> Coordinate:
    return Coordinate("LogNormal", float(np.log(median)), sigma, lower=0.0)


def decorrelate(columns: Floats, labels: Sequence[str]) -> tuple[Floats, list[str]]:
    """Return the triangular R with R'R = X'X / n, and a sentence for each redundant column.

    R times the coefficients gives those of standardised, uncorrelated columns, so a prior on it
    is the same whatever the columns' units, origins or reference levels.
    """
    size = columns.shape[1]
    padded = np.vstack([columns, np.zeros((size, size))]) / np.sqrt(max(len(columns), 1))
    root = np.linalg.qr(padded, mode="r")
    norms = np.linalg.norm(root, axis=0)
    redundant = np.abs(np.diag(root)) <= 1e-9 * norms
    if not redundant.any():
        return root * np.sign(np.diag(root))[:, None], []
    j = int(redundant.argmax())
    shares = np.abs(np.linalg.solve(root[:j, :j], root[:j, j])) * norms[:j]
    partners = [labels[i] for i in range(j) if shares[i] > 1e-6 * norms[j]]
    is_constant = set(partners) <= {"Intercept"}
    problem = "is constant" if is_constant else f"is collinear with {few(partners)}"
    return np.diag(np.where(norms > 0, norms, 1.0)), [f"{labels[j]!r} {problem}"]
