"""The ways to integrate over the random effects and over time."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar

import numpy as np

from .._errors import SpecificationError, check_count
from .._simd.lanes import WIDTH
from .nodes import Nodes, gauss_hermite, in_every_lane, sobol

MAX_NODES = 100_000  # for each subject
GRID_DIRECTIONS = 4  # beyond this, a grid has too many nodes to be the default
FINE_TIME_NODES = 32
_MOST_IN_A_LINE = 200  # nodes along one direction, or along time
_MOST_SPANNING = 3000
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
        choose, and a rule given to another call takes 32.
    """

    nodes: int | tuple[int, ...]
    adaptive: bool = True
    time_nodes: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.nodes, list):
            object.__setattr__(self, "nodes", tuple(self.nodes))
        for count in self.nodes or (0,) if isinstance(self.nodes, tuple) else (self.nodes,):
            check_count("nodes", count, 1, _MOST_IN_A_LINE)
        _check_time_nodes(self.time_nodes)

    def counts(self, q: int, rank: int) -> tuple[int, ...]:
        directions = max(rank, 1) if self.adaptive else q
        if not isinstance(self.nodes, tuple):
            return (self.nodes,) * directions
        return (self.nodes if self.adaptive else self.nodes + (1,) * q)[:directions]

    def spanning(self, q: int, rank: int) -> Integration:
        """Return the rule with nodes in every direction: three, where the integrand is normal."""
        given = self.nodes if isinstance(self.nodes, tuple) else self.counts(q, rank)
        counts = (given + (3,) * q)[:q]
        if math.prod(counts) > _MOST_SPANNING and len(given) < q:
            return QuasiMonteCarlo(1024, time_nodes=self.time_nodes)
        return replace(self, nodes=counts)

    def size(self, q: int, rank: int) -> int:
        return math.prod(map(int, self.counts(q, rank)))

    def place(self, q: int, rank: int) -> Nodes:
        counts, size = self.counts(q, rank), self.size(q, rank)
        if size > MAX_NODES:
            raise SpecificationError(
                f"{self.nodes} nodes in {len(counts)} directions make {size:,} for each subject, "
                f"and the limit is {MAX_NODES:,}. Use QuasiMonteCarlo(4096), or the default."
            )
        points, log_weights = gauss_hermite(counts)
        rotated = self.adaptive and size > 1 and (len(counts) < q or len(set(counts)) > 1)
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

    adaptive: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_count("draws", self.draws, 2, MAX_NODES)
        check_count("random_seed", self.random_seed, 0, 2**63 - 1)
        _check_time_nodes(self.time_nodes)

    def spanning(self, q: int, rank: int) -> Integration:
        return self

    def size(self, q: int, rank: int) -> int:
        return self.draws

    def place(self, q: int, rank: int) -> Nodes:
        shape = (self.draws, q, WIDTH)
        return _equally_weighted(np.random.default_rng(self.random_seed).standard_normal(shape))


@dataclass(frozen=True)
class QuasiMonteCarlo(MonteCarlo):
    """As `MonteCarlo`, but with more accurate, scrambled Sobol' points: a power of 2, from 64."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.draws < 64 or self.draws & (self.draws - 1):
            raise SpecificationError(f"draws must be a power of 2, from 64, not {self.draws}.")

    def place(self, q: int, rank: int) -> Nodes:
        return _equally_weighted(sobol(self.draws, q, self.random_seed))


type Integration = GaussHermite | MonteCarlo


def check_integration(given: object) -> None:
    if given is not None and not isinstance(given, GaussHermite | MonteCarlo):
        raise SpecificationError("`integration` takes a rule, such as GaussHermite(9).")


def _equally_weighted(points: np.ndarray) -> Nodes:
    return Nodes(points, np.full(len(points), -np.log(len(points))), _MODE_TOLERANCE)


def _check_time_nodes(time_nodes: int | None) -> None:
    if time_nodes is not None:
        check_count("time_nodes", time_nodes, 1, _MOST_IN_A_LINE)


TIME_SEQUENCE = (5, 7, 10, 15, 22, FINE_TIME_NODES, 48, 72)
# Two steps up, every direction has more nodes, so that a check sees the error in each.
_GRIDS = (
    (3, 3, 2, 2),
    (4, 3, 3, 2),
    (5, 4, 3, 3),
    (7, 5, 4, 3),
    (11, 7, 5, 4),
    (15, 11, 7, 5),
    (25, 15, 9, 6),
    (41, 25, 12, 8),
)
_FOR_EACH_SUBJECT = 3  # the lowest step that is right where no errors cancel


def rule_sequence(rank: int) -> list[Integration]:
    """List ever finer rules for an integrand that is not normal in `rank` directions."""
    if rank > GRID_DIRECTIONS:
        return [QuasiMonteCarlo(64 * 2**step) for step in range(len(_GRIDS))]
    return [GaussHermite(grid[: max(rank, 1)]) for grid in _GRIDS]


def lead(level: int) -> int:
    """Count the steps up the sequence after which every direction has more nodes."""
    return 1 if level >= _FOR_EACH_SUBJECT else 2


def pointwise_rule(rank: int) -> Integration:
    """Return the first rule to try for each subject on its own, where no errors cancel."""
    return rule_sequence(rank)[_FOR_EACH_SUBJECT]


def precise(rank: int) -> Integration:
    """Return the first rule to try for a single evaluation, where cost hardly matters."""
    if rank > GRID_DIRECTIONS:
        return QuasiMonteCarlo(4096)
    return GaussHermite((25, 25, 15, 9, 7)[rank])


def finer_over_effects(rule: Integration, q: int, rank: int) -> Integration | None:
    """Return a rule of the same kind with a far smaller error, or None if it is past the limits."""
    if not isinstance(rule, GaussHermite):
        return replace(rule, draws=4 * rule.draws) if 4 * rule.draws <= MAX_NODES else None
    counts = tuple(math.ceil(1.7 * count) for count in rule.counts(q, rank))
    if max(counts) > _MOST_IN_A_LINE or math.prod(counts) > MAX_NODES:
        return None
    return replace(rule, nodes=counts if isinstance(rule.nodes, tuple) else counts[0])


def coarser_over_effects(rule: Integration) -> Integration:
    """Return a rule to check by, for one that has no finer. It overstates the error."""
    if not isinstance(rule, GaussHermite):
        return replace(rule, draws=rule.draws // 4)
    return replace(rule, nodes=max(np.max(rule.nodes) // 2, 1))


def for_any_integrand(rule: Integration, q: int) -> Integration:
    """Return a rule, no coarser in its first direction, that takes no direction for normal."""
    if q > 3:
        return QuasiMonteCarlo(512, time_nodes=rule.time_nodes)
    least = int(np.max(rule.nodes)) if isinstance(rule, GaussHermite) else 0
    return GaussHermite((max(least, 7), 7, 5)[:q], time_nodes=rule.time_nodes)


def finer_in_time(rule: Integration) -> Integration | None:
    """Return the rule with twice the time nodes, or None if that is past the limit."""
    count = 2 * (rule.time_nodes or FINE_TIME_NODES)
    return replace(rule, time_nodes=count) if count <= _MOST_IN_A_LINE else None


def check_over_effects(rule: Integration, q: int, rank: int) -> Integration:
    """Return a rule whose difference from `rule` shows the error of `rule`, or overstates it.

    It is two steps up the sequence, or beyond its top. Past the limits, a coarser one serves.
    """
    steps, size = rule_sequence(rank), rule.size(q, rank)
    plain = replace(rule, time_nodes=None)
    if plain in steps:
        finer = steps[steps.index(plain) + 2 :]
    else:
        finer = [r for r in steps[_FOR_EACH_SUBJECT + 1 :] if r.size(q, rank) > 2 * size]
    check = finer[0] if finer else finer_over_effects(plain, q, rank)
    check = check or (steps[-2] if plain == steps[-1] else steps[-1])
    return replace(check, time_nodes=rule.time_nodes)


def check_in_time(time_nodes: int) -> int:
    """As `check_over_effects`, for the number of time nodes."""
    finer = [count for count in TIME_SEQUENCE if count >= 1.9 * time_nodes]
    if finer or 2 * time_nodes <= _MOST_IN_A_LINE:
        return finer[0] if finer else 2 * time_nodes
    return time_nodes // 2


def encode(integration: Integration) -> dict[str, Any]:
    return {"rule": type(integration).__name__, **asdict(integration)}


def decode(fields: dict[str, Any]) -> Integration:
    kinds: dict[str, Any] = {
        kind.__name__: kind for kind in (GaussHermite, MonteCarlo, QuasiMonteCarlo)
    }
    return kinds[fields["rule"]](
        **{name: value for name, value in fields.items() if name != "rule"}
    )
