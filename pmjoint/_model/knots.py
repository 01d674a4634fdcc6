"""The knots that a baseline starts from."""

from collections.abc import Iterable, Mapping

import numpy as np

from .._errors import SpecificationError
from .._spec.hazard import Hazard
from .._terms.baselines import BASELINES
from .._typing import Floats
from .clock import Clock

type Knots = Mapping[str, list[float]]  # by hazard, each with its baseline's two ends


def first_knots(spec: Hazard, times: Floats, clock: Clock) -> list[float]:
    """Return those that were given, or else quantiles of the distinct `times` of events."""
    baseline = BASELINES[spec.baseline]
    if isinstance(spec.knots, tuple):
        _check_given(spec, spec.knots, clock.horizon)
        return list(spec.knots)
    count = baseline.default_knots if spec.knots is None else spec.knots
    times = np.unique(times)
    if spec.boundary:
        times = times[(times > spec.boundary[0]) & (times < spec.boundary[1])]
    if not isinstance(count, int | np.integer) or (baseline.has_jumps and len(times) < 2):
        return []
    if len(times) < 2:
        times = np.array(spec.boundary or [clock.start, clock.horizon])
    count = min(count, len(times) - 1) if baseline.has_jumps else count
    return list(np.quantile(times, np.arange(1, count + 1) / (count + 1)).tolist())


def as_arguments(spec: Hazard, knots: Iterable[float]) -> str:
    """Write knots, with their two ends, as `Hazard` takes them and with every digit."""
    low, *inner, high = map(float, knots)
    if BASELINES[spec.baseline].has_jumps:
        return f"knots={inner}"
    return f"knots={inner}, boundary={[low, high]}"


def _check_given(spec: Hazard, knots: tuple[float, ...], horizon: float) -> None:
    if BASELINES[spec.baseline].has_jumps:
        low, high, advice = 0.0, np.inf, "after 0."
    elif spec.boundary:
        low, high = spec.boundary
        advice = f"inside boundary={list(spec.boundary)}."
    else:
        low, high = 0.0, horizon
        advice = (
            f"between 0 and the longest follow-up, {horizon:g}. For later ones, give "
            "boundary=[low, high]."
        )
    if not (np.diff([low, *knots, high]) > 0).all():
        raise SpecificationError(f"Knots must increase, and lie {advice}")
