"""The unconstrained space x in which a model is optimised and sampled, and the prior on it.

x maps into each coordinate's bounds, and the coordinates unmix into the parameters. x = 0 is a
sensible start, and one unit is about a default prior's sd.
"""

import copy
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from .._model.design import Design
from .._model.priors import Priors, unmixing
from .._terms.parameters import Coordinate
from .._typing import Floats, Ints
from . import transforms as tr

_KINDS = {
    "Normal": tr.NORMAL,
    "HalfNormal": tr.NORMAL,
    "LogNormal": tr.LOG_NORMAL,
    "Beta": tr.BETA,
    "Fixed": tr.FIXED,
    "HalfCauchy": tr.HALF_CAUCHY,
}


class Point(NamedTuple):
    log_prior: float
    params: Floats
    rows: Floats  # see `transforms.constrain`


class Space:
    def __init__(self, design: Design, priors: Priors) -> None:
        coordinates, defaults, head = priors.coordinates, priors.defaults, design.n_regression
        self.priors, self._effects, self.size = priors, priors.effects, len(coordinates)
        self._unmix, self._others = unmixing(coordinates[:head]), priors.compile_others()
        self._is_centred = len(priors.centring[0]) > 0
        start, spread = np.array([c.typical for c in defaults]), np.array([c.b for c in defaults])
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
                        c, start[i] if defaults[i].is_gap else own_start[i], own_spread[i]
                    ),
                )
                if i in replaced
                else _row(c, start[i], defaults[i].unit or defaults[i].b)
                for i, c in enumerate(coordinates)
            ]
        )
        is_normal = self._table[:, tr.PRIOR] == tr.NORMAL
        parents = np.where(is_normal, self._table[:, tr.PARENT], -1).astype(np.intp)
        self.smoothed: dict[int, Ints] = {
            int(p): np.flatnonzero(parents == p) for p in np.unique(parents[parents >= 0])
        }
        self.unused = np.zeros(self.size, bool)  # coordinates that nothing depends on
        has_floor = np.isfinite(self._table[:, tr.LOWER]) & np.isinf(self._table[:, tr.UPPER])
        self.scales = (
            has_floor
            & ~np.isin(np.arange(self.size), parents)
            & [c.distribution == "HalfNormal" for c in defaults]
        )  # sds

    def _copy(self) -> Self:
        space = copy.copy(self)
        space._table, space.smoothed = self._table.copy(), dict(self.smoothed)
        return space

    def widened(self, weights: Floats) -> Self:
        """Return the same x, under default priors with these `Priors.weights`."""
        space = self._copy()
        space.priors = self.priors.widened(weights)
        space._table[:, [tr.A, tr.B]] = [(c.a, c.b) for c in space.priors.coordinates]
        return space

    def straightened(self, knees: Floats) -> Self:
        """Make each scale with a knee above 0 linear in x past that knee."""
        space, chosen = self._copy(), knees > 0
        space._table[chosen, tr.SCALE], space._table[chosen, tr.SOFTPLUS] = knees[chosen], 1
        return space

    def penalties_only(self, design: Design) -> Self:
        """Return the same x, with nothing but the smoothing of splines and groups as a prior."""
        space = self._copy()
        space._table[:, tr.COUNTS], space.unused = 0, self.unused.copy()
        # A trace of the effects' prior stops the search short of a singular D, where it would only
        # refine rounding errors. It moves any other maximum by under 0.001 standard errors.
        space._table[design.n_regression :, tr.COUNTS] = 1e-3
        for scale, is_penalised in design.prior_scales.items():
            if is_penalised:
                shrunk = [i for i, c in enumerate(self.priors.defaults) if c.smoothed_by == scale]
                space._table[[scale, *shrunk], tr.COUNTS] = 1
            else:
                space.unused[scale] = True
                space.smoothed.pop(scale, None)
        space._table[space._table[:, tr.PRIOR] == tr.FIXED, tr.COUNTS] = 1
        return space

    def at(self, x: Floats) -> Point:
        log_prior, rows = tr.constrain(x, self._table, self._unmix)
        if self._others is not None:
            value, slopes = self._others(rows[0])
            log_prior += value
            rows[3] += slopes
        params = self._effects.natural(rows[1])
        if self._is_centred:
            head = params[: len(self._unmix)]
            head -= self.priors.centring_shift(head)
        return Point(log_prior, params, rows)

    def log_prior(self, coordinates: Floats) -> float:
        """Return the log density of the coordinates themselves, up to a constant."""
        point = self.at(self.locate(coordinates))
        slopes = np.abs(point.rows[2])
        return point.log_prior - float(np.log(slopes[slopes > 0]).sum())

    def prior_curvature(self, x: Floats) -> Floats:
        """Return the negative second derivative by each x whose prior depends on no other."""
        here, there = (self.gradient(self.at(each), 0 * x) for each in (x, x + 1e-4))
        return (here - there) / 1e-4

    def smoothing_sd(self, x: Floats | Point, parent: int) -> float:
        """Return the prior sd, in x, of the coordinates that a scale shrinks."""
        child, point = self.smoothed[parent][0], x if isinstance(x, Point) else self.at(x)
        sd = self.priors.coordinates[child].sd(point.rows[0, parent])
        return float(sd / self._table[child, tr.SCALE])

    def linear(self, index: Ints) -> tuple[Floats, Floats]:
        """Return the centres and scales of unbounded coordinates, which are centre + scale x."""
        return self._table[index, tr.CENTRE], self._table[index, tr.SCALE]

    def locate(self, coordinates: Floats) -> Floats:
        """Return the x that maps to these coordinates."""
        lower, upper, centre, scale = self._table[:, : tr.SCALE + 1].T
        with np.errstate(all="ignore"):
            above, below = np.log(coordinates - lower), np.log(upper - coordinates)
            knees = (coordinates - lower) / scale
            return np.select(
                [
                    self._table[:, tr.SOFTPLUS] > 0,
                    np.isfinite(lower) & np.isfinite(upper),
                    np.isfinite(lower),
                    np.isfinite(upper),
                ],
                [
                    knees + np.log(-np.expm1(-knees)),
                    above - below - centre,
                    above - np.log(scale),
                    below - np.log(scale),
                ],
                np.where(scale > 0, (coordinates - centre) / scale, 0),
            )

    def gradient(self, point: Point, by_params: Floats) -> Floats:
        """Return the gradient by x of the log prior plus a function with gradient `by_params`."""
        bar = self._effects.pullback(point.rows[1], by_params)
        if self._is_centred:
            (coefficient, mean, shifts), head = self.priors.centring, len(self._unmix)
            params, by_product = point.params[:head], shifts @ bar[:head]
            bar[:head] -= (by_product * (mean @ params)) @ coefficient
            bar[:head] -= (by_product * (coefficient @ params)) @ mean
        return tr.constrain_gradient(point.rows, self._unmix, bar)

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


def _replaced_start(c: Coordinate, default: float, spread: float) -> tuple[float, float]:
    """Start at the user's prior if it is the tighter, and in any case within its bounds."""
    own = c.typical
    tighter = c.distribution == "Normal" and c.b < spread
    margin = min(spread, c.upper - c.lower) / 50
    options = [own, default] if tighter else [default, own]
    inside = [value for value in options if c.lower < value < c.upper]
    fallback = float(np.clip(default, c.lower + margin, c.upper - margin))
    return (inside or [fallback])[0], c.b if tighter else spread


def _row(c: Coordinate, start: float, spread: float) -> list[float]:
    centre, scale = (c.a, 0.0) if c.distribution == "Fixed" else (start, spread)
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
        0.0,
        c.slab,
    ]
