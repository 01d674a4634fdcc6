"""Finds the mode, and the curvature there."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax

from .._errors import SpecificationError
from .._threads import spread
from .._typing import Floats, Ints
from .space import Space

type LogDensity = Callable[[Floats], tuple[float, Floats]]

ROUGH = 0.5  # sds from the mode, which is near enough to start sampling
_ROUNDS = 12
_STEP, _WIDE_STEP = 0.01, 0.2  # of finite differences, in sds
_FAILED = 1e100
_GRID_STEP = 0.2  # in the log of a smoothing scale


class Smoothing(NamedTuple):
    """The data's evidence on one baseline's shrunk coefficients, in axes that separate it."""

    axes: Floats
    precision: Floats
    score: Floats  # precision times estimate
    mean: float  # of the smoothing scale's x
    sd: float
    origin: float  # log of the scale, less its x


@dataclass(frozen=True, eq=False)
class Mode:
    """The mode in x, with each smoothing scale held at the centre of its own posterior.

    A joint mode would shrink those scales to 0.
    """

    x: Floats
    free: Ints
    root: Floats  # (free, free); root root' is the inverse curvature
    smoothing: dict[int, Smoothing]
    distance: float  # to the true mode, in sds, by Newton's step
    is_peak: bool
    evaluations: int

    @property
    def covariance(self) -> Floats:
        full = np.zeros((len(self.x),) * 2)
        full[np.ix_(self.free, self.free)] = self.root @ self.root.T
        return full

    def marginal(self, index: Ints) -> Mode:
        """Return the approximation for these coordinates alone."""
        root = np.linalg.cholesky(self.covariance[np.ix_(index, index)])
        return replace(self, free=index, root=root)


class _Objective:
    """The negative log density at x + root @ step, which moves only the `free` coordinates."""

    def __init__(self, density: LogDensity, space: Space, x: Floats, subjects: int) -> None:
        self.density, self.x, self.calls = density, x.copy(), 0
        self.free = np.setdiff1d(np.flatnonzero(~space.unused), list(space.smoothed))
        self.root = np.eye(len(self.free)) / np.sqrt(subjects)

    def __call__(self, step: Floats) -> tuple[float, Floats]:
        self.calls += 1
        moved = self.x.copy()
        moved[self.free] += self.root @ step
        with np.errstate(all="ignore"):
            value, gradient = self.density(moved)
        if not np.isfinite(value + gradient.sum()):
            return _FAILED, np.zeros(len(self.free))
        return -value, -self.root.T @ gradient[self.free]

    def descend(self, tolerance: float, steps: int) -> tuple[float, float]:
        """Move x by L-BFGS, and return the new log density and the length of the move."""
        options = {"maxiter": steps, "gtol": tolerance, "ftol": 0, "maxcor": 40}
        origin = np.zeros(len(self.free))
        found = minimize(self, origin, jac=True, method="L-BFGS-B", options=options)
        self.x[self.free] += self.root @ found.x
        return -found.fun, float(np.linalg.norm(found.x))


def rough_maximum(
    density: LogDensity, space: Space, subjects: int, x: Floats
) -> tuple[float, Floats]:
    """Climb from x, without measuring any curvature. Return the height, and the place."""
    objective = _Objective(density, space, x, subjects)
    return objective.descend(0.05, 150)[0], objective.x


def find_mode(
    density: LogDensity,
    space: Space,
    subjects: int,
    tolerance: float,
    start: Mode | Floats | None,
    cores: int = 1,
    may_jump: bool = False,
    is_curvature_known: bool = False,
) -> Mode:
    """Alternate L-BFGS with finite-difference curvature, which rescales the next round.

    A gradient that `may_jump` a little gets wider differences, where a rough curvature will do.
    If the curvature at the `start` is known, it is measured again only after a long move.
    """
    first = start.x if isinstance(start, Mode) else np.zeros(space.size) if start is None else start
    objective = _Objective(density, space, first, subjects)
    x, free, root = objective.x, objective.free, objective.root
    if isinstance(start, Mode):
        root = np.linalg.cholesky(start.covariance[np.ix_(free, free)] + 1e-12 * root**2)
    origin = np.zeros(len(free))
    if objective(origin)[0] == _FAILED:
        raise SpecificationError("The log density is not finite at the start. Check the priors.")
    # In more dimensions, a given distance is less in each.
    least_slope, most_drift = (
        tolerance / max(10, 2 * len(free) ** 0.5),
        max(2, len(free) ** 0.5 / 2),
    )
    drift = 0.0 if is_curvature_known else np.inf  # sds from where it was last measured
    is_peak = is_curvature_known
    distance, target = np.inf, x
    for attempt in range(_ROUNDS):
        objective.root, is_rough = root, attempt == 0 and not isinstance(start, Mode)
        if attempt > 2 and is_peak and distance < 0.5:
            # So close, a rule's roughness can stall a line search. Newton's step needs no values.
            x[free], drift = target[free], drift + distance
        else:
            drift += objective.descend(0.3 if is_rough else least_slope, 40)[1]
        slope = objective(origin)[1]
        if drift > 0.2 + tolerance * most_drift or np.linalg.norm(slope) > tolerance:
            width = _WIDE_STEP if may_jump and tolerance >= ROUGH and not is_rough else _STEP
            steps, calls = width * np.eye(len(free)), objective.calls
            curvature = (np.array([g for _, g in spread(objective, steps, cores)]) - slope) / width
            objective.calls = calls + len(steps)  # threads may have missed each other's counts
            sizes, axes = np.linalg.eigh((curvature + curvature.T) / 2)
            scaling = axes / np.sqrt(np.maximum(np.abs(sizes), 1e-6))
            root, slope, drift, is_peak = root @ scaling, scaling.T @ slope, 0.0, bool(sizes[0] > 0)
        distance, target = float(np.linalg.norm(slope)), x.copy()
        target[free] -= root @ slope * min(1.0, 3 / max(distance, 1e-300))
        rows = {p: np.searchsorted(free, children) for p, children in space.smoothed.items()}
        with np.errstate(all="ignore"):
            smoothing = {p: _smoothing(space, target, p, root[rows[p]]) for p in rows}
        unsettled = [p for p in rows if abs(smoothing[p].mean - x[p]) > max(tolerance, 0.03)]
        if attempt == _ROUNDS - 1 or (distance < tolerance and not unsettled):
            break
        for parent in unsettled:
            # A new scale changes the curvature in a known way.
            before = space.smoothing_sd(x, parent)
            x[parent], shrunk = smoothing[parent].mean, root[rows[parent]]
            change = space.smoothing_sd(x, parent) ** -2 - before**-2
            sizes, axes = np.linalg.eigh(np.eye(len(free)) + change * shrunk.T @ shrunk)
            root = root @ (axes / np.sqrt(np.maximum(sizes, min(1, 1 + change * before**2))))
    return Mode(x, free, root, smoothing, distance, is_peak, objective.calls)


def _smoothing(space: Space, x: Floats, parent: int, root: Floats) -> Smoothing:
    """Find a smoothing scale's posterior on a grid, with its coefficients integrated out."""
    children, scale = space.smoothed[parent], space.smoothing_sd(x, parent)
    variances, axes = np.linalg.eigh(root @ root.T)
    precision = np.maximum(1 / variances - scale**-2, 0)
    score = (axes.T @ x[children]) * np.where(precision > 0, 1 / variances, 0)
    flat, mean, step = x.copy(), x[parent], _GRID_STEP
    flat[children] = 0
    for _ in range(2):
        grid, log_density = mean + step * np.arange(-25, 26), []
        for flat[parent] in grid:
            point = space.at(flat)
            total = precision + space.smoothing_sd(point, parent) ** -2
            log_density.append(point.log_prior + 0.5 * (score**2 / total - np.log(total)).sum())
        weights = softmax(np.nan_to_num(log_density, nan=-1e300))
        mean = np.average(grid, weights=weights)
        sd = max(np.sqrt(np.average((grid - mean) ** 2, weights=weights)), 0.02)
        if sd > step:
            break
        step /= 8  # many groups pin their sd down
    return Smoothing(
        axes, precision, score, float(mean), float(sd), float(np.log(scale) - x[parent])
    )
