"""No random effects, as in a multi-state model with no marker and no frailty."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._quadrature.nodes import Nodes, in_every_lane
from ..._quadrature.rules import Integration
from ..._terms.parameters import Coordinate, Layout
from ..._typing import Floats
from .base import CoordinateGroup, Effects, Rule


@dataclass(frozen=True, eq=False)
class NoEffects(Effects):
    """b has no elements, so the integral over it is the integrand at one node."""

    is_continuous = False

    def add_to(self, layout: Layout) -> list[tuple[str, str]]:
        return []

    def priors(self) -> list[Coordinate]:
        return []

    def natural(self, values: Floats) -> Floats:
        return values.copy()

    def pullback(self, values: Floats, bar: Floats) -> Floats:
        return bar

    def coordinates_of(self, params: Floats) -> Floats:
        return params[:, :0]

    def coordinate_groups(self) -> list[CoordinateGroup]:
        return []

    def symbolic(self, xp: Any, groups: list[Any]) -> dict[str, Any]:
        return {}

    def symbolic_support(self, xp: Any, tail: Any) -> tuple[Any, Any]:
        return xp.zeros((1, 1)), xp.ones(1)

    def check(self, params: Floats) -> None:
        pass

    def sample(self, rng: np.random.Generator, params: Floats, size: int) -> Floats:
        return np.empty((size, 0))

    def log_density(self, params: Floats, effects: Floats) -> Floats:
        return np.zeros(len(effects))

    def along(self, params: Floats, loadings: Floats) -> tuple[Floats, Floats]:
        return np.zeros((1, len(loadings))), np.ones(1)

    def rule(self, integration: Integration, rank: int) -> Rule:
        nodes = Nodes(in_every_lane(np.zeros((1, 1))), np.zeros(1), 0.0)
        return Rule(lambda params: nodes)
