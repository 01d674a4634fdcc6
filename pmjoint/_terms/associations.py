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

    def integral(self, subject: Ints, time: Floats) -> Floats: ...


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


def _area(marker: Trajectory, subject: Ints, time: Floats) -> Floats:
    return marker.integral(subject, time)


def _mean(marker: Trajectory, subject: Ints, time: Floats) -> Floats:
    time = np.maximum(time, 1e-12 * marker.horizon)
    return marker.integral(subject, time) / time[:, None]


class Association(NamedTuple):
    """A linear function of a trajectory. Without `rows`, it is the random effects themselves."""

    rows: Callable[[Trajectory, Ints, Floats], Floats] | None


ASSOCIATIONS = {
    "value": Association(_value),
    "slope": Association(_slope),
    "area": Association(_area),
    "mean": Association(_mean),
    "shared": Association(None),
}


class Link(NamedTuple):
    """One association as a formula writes it, such as value(bili, lag=1)."""

    kind: str
    marker: str
    lag: float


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
    match keywords:
        case []:
            return Link(kind, marker, 0.0)
        case [ast.keyword(arg="lag", value=ast.Constant(value=int() | float() as lag))]:
            if ASSOCIATIONS[kind].rows:
                return Link(kind, marker, float(lag))
    raise SpecificationError(
        f"Cannot use {text!r}: the only option is lag=, of 0 or more, and not for shared()."
    )
