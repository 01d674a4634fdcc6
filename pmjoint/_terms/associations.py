"""How a marker enters a hazard. An association is a function here, listed in `ASSOCIATIONS`."""

import ast
from collections.abc import Callable, Collection
from typing import NamedTuple, Protocol

import numpy as np

from .._data import columns as col
from .._errors import SpecificationError, suggest
from .._typing import Floats, Ints


class Trajectory(Protocol):
    """A marker's design rows [X, Z], whose product with [beta, b] is its linear predictor."""

    @property
    def horizon(self) -> float: ...

    def at(self, subject: Ints, time: Floats, covariates_at: Floats) -> Floats: ...

    def integral(self, subject: Ints, time: Floats, decay: float = 0.0) -> Floats: ...


def _value(marker: Trajectory, subject: Ints, time: Floats) -> Floats:
    return marker.at(subject, time, time)


def _slope(marker: Trajectory, subject: Ints, time: Floats) -> Floats:
    # formulaic's own derivatives are wrong for splines. Covariates and comparisons are held, so a
    # step in one is not an infinite slope.
    after = time + np.where(
        time > 0, np.minimum(1e-3 * time, 1e-6 * marker.horizon), 1e-8 * marker.horizon
    )
    before = np.maximum(2 * time - after, 0)
    rise = marker.at(subject, after, time) - marker.at(subject, before, time)
    return rise / (after - before)[:, None]


def _change(marker: Trajectory, subject: Ints, time: Floats, window: float = np.inf) -> Floats:
    return _value(marker, subject, time) - _value(marker, subject, np.maximum(time - window, 0))


def _area(
    marker: Trajectory,
    subject: Ints,
    time: Floats,
    window: float = np.inf,
    half_life: float = np.inf,
) -> Floats:
    decay = np.log(2) / half_life
    if np.isinf(window):
        return marker.integral(subject, time, decay)
    both = marker.integral(
        np.r_[subject, subject], np.r_[time, np.maximum(time - window, 0)], decay
    )
    return both[: len(time)] - np.exp(-decay * window) * both[len(time) :]


def _mean(
    marker: Trajectory,
    subject: Ints,
    time: Floats,
    window: float = np.inf,
    half_life: float = np.inf,
) -> Floats:
    time = np.maximum(time, 1e-12 * marker.horizon)
    span, decay = np.minimum(time, window), np.log(2) / half_life
    weight = -np.expm1(-decay * span) / decay if decay else span
    return _area(marker, subject, time, window, half_life) / weight[:, None]


class Association(NamedTuple):
    """A linear function of a trajectory. Without `rows`, it is the random effects themselves."""

    rows: Callable[..., Floats] | None  # of a trajectory, subjects, times and any `options`
    options: tuple[str, ...] = ()  # keywords that take a time above 0


ASSOCIATIONS = {
    "value": Association(_value),
    "slope": Association(_slope),
    "change": Association(_change, ("window",)),
    "area": Association(_area, ("window", "half_life")),
    "mean": Association(_mean, ("window", "half_life")),
    "shared": Association(None),
}


class Link(NamedTuple):
    """One association as a formula writes it, such as value(bili, lag=1)."""

    kind: str
    marker: str
    lag: float
    options: tuple[tuple[str, float], ...] = ()

    @property
    def lags(self) -> list[float]:
        """The delays with which it follows a jump or a bend in the trajectory."""
        return [self.lag, *(self.lag + value for name, value in self.options if name == "window")]


def read_link(text: str, call: ast.Call, markers: Collection[str]) -> Link:
    match call:
        case ast.Call(func=ast.Name(id=kind), args=[ast.Name(id=marker)], keywords=keywords):
            pass
        case _:
            raise SpecificationError(
                f"Cannot use {text!r}: an association takes a marker's name, its key in `markers`. "
                + suggest(" ".join(map(ast.unparse, call.args)), markers)
            )
    marker = col.find(marker, markers) or marker
    if marker not in markers:
        raise SpecificationError(f"{text!r} names no marker. {suggest(marker, markers)}")
    allowed, given = ["lag", *ASSOCIATIONS[kind].options] * bool(ASSOCIATIONS[kind].rows), {}
    for keyword in keywords:
        value = getattr(keyword.value, "value", None)
        if not allowed and keyword.arg == "effect" and isinstance(value, str):
            continue  # it chooses among the coefficients, and is no part of the link
        if (
            keyword.arg not in allowed
            or not isinstance(value, int | float)
            or not (value or keyword.arg == "lag")
        ):
            if not allowed:
                raise SpecificationError(
                    f"Cannot use {text!r}: the only option of {kind}() is effect=, with the name "
                    "of one random effect in quotes."
                )
            options = ", ".join(f"{name}=" for name in allowed)
            raise SpecificationError(
                f"Cannot use {text!r}: the options of {kind}() are {options}. Each takes a time "
                "above 0, or for lag=, of 0 or more."
            )
        given[str(keyword.arg)] = float(value)
    return Link(kind, marker, given.pop("lag", 0.0), tuple(sorted(given.items())))
