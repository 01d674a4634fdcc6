"""What every kind of random effect provides. No other module asks which kind it has."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ..._quadrature.nodes import Nodes
from ..._quadrature.rules import Integration
from ..._spec.prior import Prior
from ..._terms.parameters import Coordinate, Layout
from ..._typing import Floats, Ints
from ..scales import EffectScales


class Rule(NamedTuple):
    """Nodes, as a function of the parameters.

    If they depend on them, `pullback` takes the parameters and the derivatives by each node's
    log weight and coordinates, shape (nodes, 1 + q), and gives those by the parameters.
    """

    nodes: Callable[[Floats], Nodes]
    pullback: Callable[[Floats, Floats], Floats] | None = None


class CoordinateGroup(NamedTuple):
    """A run of coordinates, as a variable of a PyMC model."""

    name: str  # that of a parameter, if they are the same
    dim: str
    labels: list[str]


@dataclass(frozen=True, eq=False)
class Effects(ABC):
    """The distribution of b, a subject's q random effects.

    Its parameters end the parameter vector. They are functions of its coordinates, which have
    independent priors and end the vector of coordinates.

    The parameters describe b. `scales` describes b*, where b = basis b*, so a kind whose
    coordinates describe b itself takes its priors from `scales.in_users_units()`.
    """

    labels: list[str]
    scales: EffectScales
    owners: list[str | None] = field(kw_only=True)  # each effect's marker, or None for a frailty

    # If so, b is normal with mean 0, and is integrated by quadrature or sampled. Otherwise the
    # nodes of `rule` are its only values, and are summed exactly.
    is_continuous: ClassVar[bool] = True
    has_many_modes: ClassVar[bool] = False  # if so, it has `starts`
    takes_frailties: ClassVar[bool] = False  # it keeps each independent of all other effects

    @property
    def q(self) -> int:
        return len(self.labels)

    @abstractmethod
    def add_to(self, layout: Layout) -> list[tuple[str, str]]:
        """Add the parameters, and return the variable and the row that name each coordinate."""

    @abstractmethod
    def priors(self) -> list[Coordinate]:
        """Give each coordinate's default prior."""

    def joint_prior(self, key: str, prior: Prior | float | None) -> list[Coordinate] | None:
        """Restate a user's prior as one on coordinates, if it needs that, or refuse it.

        `prior` is a number that fixes the parameter, or None for a user's own PyMC variable.
        """
        return None

    @abstractmethod
    def natural(self, values: Floats) -> Floats:
        """Turn the coordinates that end `values` into parameters, in a copy."""

    @abstractmethod
    def pullback(self, values: Floats, bar: Floats) -> Floats:
        """Turn `bar`, derivatives by `natural(values)`, into those by `values`."""

    @abstractmethod
    def coordinates_of(self, params: Floats) -> Floats:
        """Undo `natural` for parameters (draws, parameters), and return these coordinates alone."""

    @abstractmethod
    def coordinate_groups(self) -> list[CoordinateGroup]:
        """Name the coordinates, in order."""

    @abstractmethod
    def symbolic(self, xp: Any, groups: list[Any]) -> dict[str, Any]:
        """Write `natural` for NumPy or PyTensor: from each group's vector to each variable's."""

    @abstractmethod
    def check(self, params: Floats) -> None:
        """Refuse parameters that are not possible."""

    @abstractmethod
    def sample(self, rng: np.random.Generator, params: Floats, size: int) -> Floats:
        """Draw b, shape (size, q)."""

    @abstractmethod
    def log_density(self, params: Floats, effects: Floats) -> Floats:
        """Evaluate each row of `effects`, shape (any, q)."""

    @abstractmethod
    def rule(self, integration: Integration, rank: int) -> Rule:
        """Give the nodes for an integrand that is not normal in `rank` directions."""

    @abstractmethod
    def along(self, params: Floats, loadings: Floats) -> tuple[Floats, Floats]:
        """Give the distribution of `loadings` (rows, q) times b: values (nodes, rows), weights."""

    def along_both(self, params: Floats, one: Floats, two: Floats) -> tuple[Floats, Floats, Floats]:
        """As `along`, for the joint distribution under two sets of loadings."""
        values, weights = self.along(params, one)
        return values, self.along(params, two)[0], weights

    def covariance_index(self, size: int) -> Ints:
        """Find D's sds, then its correlations by row, among `size` parameters. -1 stands for 0."""
        return np.full(self.q * (self.q + 1) // 2, -1)

    def symbolic_support(self, xp: Any, tail: Any) -> tuple[Any, Any]:
        """If b is not continuous, give its values (nodes, q) and weights from its parameters."""
        raise NotImplementedError

    def starts(self, means: Floats) -> Iterator[Floats]:
        """Yield coordinates to search from, given subjects' `means` under normal effects."""
        raise NotImplementedError

    def is_same_mode(self, params: Floats, known: Floats, sd: Floats) -> bool:
        """Say if `params` are near a `known` mode, whose posterior has these sds."""
        return bool((np.abs(params - known) < 3 * sd)[sd > 0].all())
