"""The unconstrained space x in which a model is optimised and sampled, and the prior on it.

x maps into each coordinate's bounds, and the coordinates unmix into the parameters. x = 0 is a
sensible start, and one unit is about a default prior's sd.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._core import transforms as tr
from .._design import Design
from .._errors import SpecificationError
from .._terms.parameters import Coordinate
from .._typing import Floats, Ints
from .priors import Priors

_KINDS = {"Normal": tr.NORMAL, "HalfNormal": tr.NORMAL, "LogNormal": tr.LOG_NORMAL, "Beta": tr.BETA}


class Point(NamedTuple):
    log_prior: float
    params: Floats
    rows: Floats  # see `transforms.constrain`


def mixing(coordinates: list[Coordinate]) -> Floats:
    """Return the matrix that takes parameters to their coordinates."""
    matrix = np.zeros((len(coordinates),) * 2)
    for i, coordinate in enumerate(coordinates):
        for j, weight in (coordinate.combination or {i: 1.0}).items():
            matrix[i, j] = weight
    return matrix


def unmixing(coordinates: list[Coordinate]) -> Floats:
    matrix = mixing(coordinates)
    try:
        inverse = np.linalg.inv(matrix)
    except np.linalg.LinAlgError:
        raise SpecificationError(
            "The priors leave some baseline coefficients without one."
        ) from None
    # Rounding must not leak other coordinates into a parameter that is its own.
    own = [i for i, coordinate in enumerate(coordinates) if coordinate.combination is None]
    inverse[own] = matrix[own]
    return inverse


class Space:
    """With `penalties_only`, nothing but the smoothing of splines counts as a prior."""

    def __init__(self, design: Design, priors: Priors, penalties_only: bool = False) -> None:
        coordinates, defaults, head = priors.coordinates, priors.defaults, design.head
        self._effects, self.size = priors.effects, len(coordinates)
        self._unmix, self._others = unmixing(coordinates[:head]), priors.compile_others()
        start, spread = _starts(defaults), np.array([c.b for c in defaults])
        # What the defaults imply for each parameter guides where to start under a user's prior.
        unmix = unmixing(defaults[:head])
        own_start = np.r_[unmix @ start[:head], start[head:]]
        own_spread = np.r_[np.sqrt(unmix**2 @ spread[:head] ** 2), spread[head:]]
        replaced = {i for replacement in priors.replacements for i in replacement.positions}
        self._table = np.array(
            [
                _row(
                    c,
                    *_replaced_start(
                        c, start[i] if defaults[i].fixed else own_start[i], own_spread[i]
                    ),
                )
                if i in replaced
                else _row(c, start[i], defaults[i].unit or defaults[i].b)
                for i, c in enumerate(coordinates)
            ]
        )
        parents = self._table[:, tr.PARENT].astype(np.intp)
        self.smoothed: dict[int, Ints] = {
            int(p): np.flatnonzero(parents == p) for p in np.unique(parents[parents >= 0])
        }
        self.unused = np.zeros(self.size, bool)  # coordinates that nothing depends on
        if penalties_only:
            self._table[:, tr.COUNTS] = 0
            for cause in design.causes.values():
                for at in cause.at if cause.baseline.default_knots else ():
                    if cause.baseline.is_penalised:
                        self._table[[at[-1], *self.smoothed.get(at[-1], ())], tr.COUNTS] = 1
                    else:
                        self.unused[at[-1]] = True
                        self.smoothed.pop(at[-1], None)

    def at(self, x: Floats) -> Point:
        log_prior, rows = tr.constrain(x, self._table, self._unmix)
        if self._others is not None:
            value, slopes = self._others(rows[0])
            log_prior += value
            rows[3] += slopes
        return Point(log_prior, self._effects.natural(rows[1]), rows)

    def locate(self, coordinates: Floats) -> Floats:
        """Return the x that maps to these coordinates."""
        lower, upper, centre, scale = self._table[:, : tr.SCALE + 1].T
        with np.errstate(all="ignore"):
            above, below = np.log(coordinates - lower), np.log(upper - coordinates)
            return np.select(
                [np.isfinite(lower) & np.isfinite(upper), np.isfinite(lower), np.isfinite(upper)],
                [above - below - centre, above - np.log(scale), below - np.log(scale)],
                (coordinates - centre) / scale,
            )

    def gradient(self, point: Point, by_params: Floats) -> Floats:
        """Return the gradient by x of the log prior plus a function with gradient `by_params`."""
        return tr.constrain_gradient(
            point.rows, self._unmix, self._effects.pullback(point.rows[1], by_params)
        )

    def posterior(
        self, likelihood: Callable[[Floats], tuple[float, Floats]]
    ) -> Callable[[Floats], tuple[float, Floats]]:
        """Combine the prior with a log-likelihood and its gradient by the parameters."""

        def log_density(x: Floats) -> tuple[float, Floats]:
            point = self.at(x)
            value, by_params = likelihood(point.params)
            return point.log_prior + value, self.gradient(point, by_params)

        return log_density

    def jacobian(self, x: Floats) -> Floats:
        """Return the derivatives of the parameters by x, shape (parameters, x)."""
        point = self.at(x)
        point.rows[3:] = 0
        return np.array([self.gradient(point, unit) for unit in np.eye(len(point.params))])


def _starts(coordinates: list[Coordinate]) -> Floats:
    def start(c: Coordinate) -> float:
        if c.start is not None:
            return c.start
        if c.distribution == "Beta":
            return c.lower + (c.upper - c.lower) * c.a / (c.a + c.b)
        return {"HalfNormal": c.b / 5, "LogNormal": float(np.exp(min(c.a, 700)))}.get(
            c.distribution, c.a
        )

    return np.array([start(c) for c in coordinates])


def _replaced_start(c: Coordinate, default: float, spread: float) -> tuple[float, float]:
    """Start at the user's prior if it is the tighter, and in any case within its bounds."""
    own = _starts([c])[0]
    tighter = c.distribution == "Normal" and c.b < spread
    margin = min(spread, c.upper - c.lower) / 50
    options = [own, default] if tighter else [default, own]
    inside = [value for value in options if c.lower < value < c.upper]
    fallback = float(np.clip(default, c.lower + margin, c.upper - margin))
    return (inside or [fallback])[0], c.b if tighter else spread


def _row(c: Coordinate, start: float, spread: float) -> list[float]:
    centre, scale = start, spread
    if np.isfinite(c.lower) and np.isfinite(c.upper):
        centre = float(np.log((start - c.lower) / (c.upper - start)))
    elif np.isfinite(c.lower) or np.isfinite(c.upper):
        scale = min(start - c.lower, c.upper - start)
    return [
        c.lower,
        c.upper,
        centre,
        scale,
        _KINDS.get(c.distribution, tr.ELSEWHERE),
        c.a,
        c.b,
        c.smoothed_by,
        1.0,
    ]
