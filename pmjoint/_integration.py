"""The ways to integrate over the random effects and over time."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from ._core import rules
from ._core.blocks import Nodes, in_every_lane
from ._errors import SpecificationError, check_count

MAX_NODES = 100_000  # for each subject
GRID_DIRECTIONS = 4  # beyond this, a grid has too many nodes to be the default
FINE_TIME_NODES = 32
_MODE_TOLERANCE = 1e-10


@dataclass(frozen=True)
class GaussHermite:
    """Gauss-Hermite quadrature over the random effects.

    Parameters
    ----------
    nodes : int or tuple of int
        Nodes in each direction that needs them. Directions seen only by normal markers are
        integrated exactly. A tuple gives a count for each direction, least normal first, and
        any further direction gets one node.
    adaptive : bool
        Place each subject's nodes around the mode of the integrand. Otherwise they follow the
        prior, and many more are needed.
    time_nodes : int, optional
        Nodes for a cumulative hazard over the longest follow-up. By default, `fit` and `maximize`
        choose, and other calls take 32.
    """

    nodes: int | tuple[int, ...]
    adaptive: bool = True
    time_nodes: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.nodes, list):
            object.__setattr__(self, "nodes", tuple(self.nodes))
        for count in self.nodes or (0,) if isinstance(self.nodes, tuple) else (self.nodes,):
            check_count("nodes", count, 1, 200)
        _check_time_nodes(self.time_nodes)

    def _counts(self, q: int, rank: int) -> tuple[int, ...]:
        directions = max(rank, 1) if self.adaptive else q
        if not isinstance(self.nodes, tuple):
            return (self.nodes,) * directions
        return (self.nodes if self.adaptive else self.nodes + (1,) * q)[:directions]

    def _size(self, q: int, rank: int) -> int:
        return math.prod(map(int, self._counts(q, rank)))

    def _nodes(self, q: int, rank: int) -> Nodes:
        counts, size = self._counts(q, rank), self._size(q, rank)
        if size > MAX_NODES:
            raise SpecificationError(
                f"{self.nodes} nodes in {len(counts)} directions make {size:,} for each subject, "
                f"and the limit is {MAX_NODES:,}. Use QuasiMonteCarlo(4096), or the default."
            )
        points, log_weights = rules.gauss_hermite(counts)
        rotated = self.adaptive and (len(counts) < q or len(set(counts)) > 1)
        # With three nodes or more, the curvature from just short of the mode serves as well.
        is_working_rule = isinstance(self.nodes, tuple) and min(counts) > 2 and len(counts) >= rank
        tolerance = 3e-3 if is_working_rule else _MODE_TOLERANCE
        return Nodes(in_every_lane(points), log_weights, tolerance * self.adaptive, rotated)


@dataclass(frozen=True)
class MonteCarlo:
    """Importance sampling around each subject's mode, from `draws` points fixed by the seed.

    `time_nodes` is as for `GaussHermite`.
    """

    draws: int
    random_seed: int = 0
    time_nodes: int | None = None

    def __post_init__(self) -> None:
        check_count("draws", self.draws, 2, MAX_NODES)
        check_count("random_seed", self.random_seed, 0, 2**63 - 1)
        _check_time_nodes(self.time_nodes)

    def _size(self, q: int, rank: int) -> int:
        return self.draws

    def _nodes(self, q: int, rank: int) -> Nodes:
        shape = (self.draws, q, rules.WIDTH)
        return _equally_weighted(np.random.default_rng(self.random_seed).standard_normal(shape))


@dataclass(frozen=True)
class QuasiMonteCarlo(MonteCarlo):
    """As `MonteCarlo`, but with more accurate, scrambled Sobol' points: a power of 2, from 64."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.draws < 64 or self.draws & (self.draws - 1):
            raise SpecificationError(f"draws must be a power of 2, from 64, not {self.draws}.")

    def _nodes(self, q: int, rank: int) -> Nodes:
        return _equally_weighted(rules.sobol(self.draws, q, self.random_seed))


type Integration = GaussHermite | MonteCarlo


def check_integration(given: object) -> None:
    if given is not None and not isinstance(given, GaussHermite | MonteCarlo):
        raise SpecificationError("`integration` takes a rule, such as GaussHermite(9).")


def _equally_weighted(points: np.ndarray) -> Nodes:
    return Nodes(points, np.full(len(points), -np.log(len(points))), _MODE_TOLERANCE)


def _check_time_nodes(time_nodes: int | None) -> None:
    if time_nodes is not None:
        check_count("time_nodes", time_nodes, 1, 200)


TIME_LADDER = (5, 7, 10, 15, 22, FINE_TIME_NODES, 48, 72)
_GRIDS = (
    (3, 3, 2, 2),
    (4, 3, 2, 2),
    (5, 3, 3, 2),
    (7, 5, 3, 3),
    (11, 7, 5, 3),
    (15, 11, 7, 5),
    (25, 15, 9, 7),
    (41, 25, 11, 7),
)
_FOR_EACH_SUBJECT = 3  # the lowest rung that is right where no errors cancel


def ladder(rank: int) -> list[Integration]:
    """List ever finer rules for an integrand that is not normal in `rank` directions."""
    if rank > GRID_DIRECTIONS:
        return [QuasiMonteCarlo(64 * 2**step) for step in range(len(_GRIDS))]
    return [GaussHermite(grid[: max(rank, 1)]) for grid in _GRIDS]


def precise(rank: int) -> Integration:
    """Return the default rule for a single evaluation, where cost hardly matters."""
    if rank > GRID_DIRECTIONS:
        return QuasiMonteCarlo(4096)
    return GaussHermite((31, 31, 19, 15, 9)[rank])


def at_least(used: Integration, rank: int) -> Integration:
    """Return a rule that is right for each subject, and no coarser than the one that was `used`."""
    rungs = ladder(rank)
    plain = replace(used, time_nodes=None)
    level = rungs.index(plain) if plain in rungs else _FOR_EACH_SUBJECT + 1
    return rungs[max(level, _FOR_EACH_SUBJECT)]


def beyond(given: Integration, q: int, rank: int) -> Integration:
    """Return a fine rule by which to check a user's: a larger one, short of the top rung."""
    rungs = ladder(rank)[_FOR_EACH_SUBJECT + 1 : -1]
    return next((rule for rule in rungs if rule._size(q, rank) > given._size(q, rank)), rungs[-1])


def encode(integration: Integration) -> dict[str, Any]:
    return {"rule": type(integration).__name__, **asdict(integration)}


def decode(fields: dict[str, Any]) -> Integration:
    kinds: dict[str, Any] = {
        kind.__name__: kind for kind in (GaussHermite, MonteCarlo, QuasiMonteCarlo)
    }
    return kinds[fields["rule"]](
        **{name: value for name, value in fields.items() if name != "rule"}
    )
