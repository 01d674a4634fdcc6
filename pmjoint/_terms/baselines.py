"""Baseline hazards. A baseline is one class here, and an entry in `BASELINES`."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy.interpolate import BSpline

from .._typing import Floats, Ints
from .parameters import WIDE, Coordinate, Layout, log_normal

type Columns = list[tuple[Floats, int]]  # each with the index of the factor that multiplies it

# Of the whole time. The nodes of the coarsest rules over time are 15 to 30% of it apart, and
# those of the rules that check them half that.
_NARROW_GAP = 1 / 30


@dataclass(frozen=True)
class Baseline:
    """log lambda_0(t) as a sum of columns, each times a parameter.

    `index` holds the positions of its parameters, in the order of `variables`.
    """

    knots: tuple[float, ...]  # interior
    start: float  # the earliest time at risk, unless a spline has another boundary
    horizon: float  # the longest follow-up, likewise
    typical: float  # the mean end of follow-up
    ties: int  # events that share their time with many others

    default_knots: ClassVar[int | None] = None
    has_jumps: ClassVar[bool] = False  # at its knots
    is_singular: ClassVar[bool] = False  # may be infinite at 0
    is_penalised: ClassVar[bool] = False  # keeps its smoothing under maximum likelihood

    @property
    def edges(self) -> Floats:
        """The knots, with the two ends."""
        return np.array([self.start, *self.knots, self.horizon])

    @property
    def has_narrow_gap(self) -> bool:
        """Whether a peak could pass unseen between the nodes of a rule that ignores the knots."""
        gaps = np.diff(self.edges)
        return bool(self.knots and gaps.min() < _NARROW_GAP * gaps.sum())

    def variables(self) -> dict[str, int | None]:
        """Name its variables, each with its length or None."""
        return {"log_rate": None}

    def columns(self, time: Floats, index: Ints, layout: Layout) -> Columns:
        return [(np.ones(len(time)), index[0])]

    def basis(self, time: Floats) -> Floats:
        """Give the curves that its first parameters multiply, if it is that flexible."""
        return np.empty((len(time), 0))

    def level(self, index: Ints) -> dict[int, float]:
        """Give the combination of its parameters that is a typical log hazard, less `shift`."""
        return {index[0]: 1.0}

    def constant(self, index: Ints) -> Ints:
        """List the parameters that, raised alike, add a constant to the log hazard."""
        return index[:1]

    def shift(self) -> float:
        return 0.0

    def shape_priors(self, index: Ints) -> list[Coordinate]:
        """Give the priors of the parameters after the first."""
        return []


class Weibull(Baseline):
    is_singular = True

    def variables(self) -> dict[str, int | None]:
        return {"log_rate": None, "shape": None}

    def columns(self, time: Floats, index: Ints, layout: Layout) -> Columns:
        ones, log_time = np.ones(len(time)), np.log(np.maximum(time, 1e-300))
        return [
            (ones, index[0]),
            (ones, layout.log(index[1])),
            (log_time, index[1]),
            (-log_time, layout.one),
        ]

    def level(self, index: Ints) -> dict[int, float]:
        return {index[0]: 1.0, index[1]: float(np.log(self.typical))}

    def shift(self) -> float:
        return float(np.log(self.typical))

    def shape_priors(self, index: Ints) -> list[Coordinate]:
        return [log_normal(1.0, 1.0)]


class Piecewise(Baseline):
    """One log hazard on each (knot, next knot], under a random walk."""

    default_knots = 5
    has_jumps = True

    def variables(self) -> dict[str, int | None]:
        return {"baseline": len(self.knots) + 1, "baseline_sd": None}

    def columns(self, time: Floats, index: Ints, layout: Layout) -> Columns:
        return list(zip(np.ascontiguousarray(self.basis(time).T), index[:-1], strict=True))

    def basis(self, time: Floats) -> Floats:
        return np.eye(len(self.knots) + 1)[np.searchsorted(self.knots, time)]

    def level(self, index: Ints) -> dict[int, float]:
        return dict.fromkeys(index[:-1], 1 / (len(index) - 1))

    def constant(self, index: Ints) -> Ints:
        return index[:-1]

    def shape_priors(self, index: Ints) -> list[Coordinate]:
        return [*_differences(index, [-1.0, 1.0], "steps"), log_normal(0.5, 1.0)]


class Spline(Piecewise):
    """Cubic B-splines whose second differences are shrunk. It is constant past its two ends."""

    has_jumps = False
    is_penalised = True

    def variables(self) -> dict[str, int | None]:
        return {"baseline": len(self.knots) + 4, "baseline_sd": None}

    def basis(self, time: Floats) -> Floats:
        inner, beyond = self.edges, np.arange(1, 4)
        # Repeating the end gaps, not the end knots, treats the ends like the middle.
        gaps = np.diff(inner)
        knots = np.r_[inner[0] - gaps[0] * beyond[::-1], inner, inner[-1] + gaps[-1] * beyond]
        return BSpline(knots, np.eye(len(knots) - 4), 3)(np.clip(time, self.start, self.horizon))

    def shape_priors(self, index: Ints) -> list[Coordinate]:
        note = f"last minus first ~ Normal(0, {2 * WIDE:g})"
        trend = Coordinate("Normal", 0.0, 2 * WIDE, note, {index[0]: -1.0, index[-2]: 1.0})
        bends = _differences(index, [1.0, -2.0, 1.0], "second differences")
        # A spike at a tied time raises the likelihood without limit, by about ties * log(scale).
        # That is rounding, not roughness, so the scale's prior is firm enough to withstand it.
        return [trend, *bends, log_normal(0.2, (1 + self.ties) ** -0.5)]


def _differences(index: Ints, weights: list[float], what: str) -> list[Coordinate]:
    note = f"{what} ~ Normal(0, baseline_sd)"
    return [
        Coordinate(
            "Normal",
            0.0,
            1.0,
            note,
            dict(zip(index[j:], weights, strict=False)),
            smoothed_by=index[-1],
        )
        for j in range(len(index) - len(weights))
    ]


BASELINES: dict[str, type[Baseline]] = {
    "spline": Spline,
    "weibull": Weibull,
    "piecewise": Piecewise,
    "constant": Baseline,
}
