"""The functions that a formula may call."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from formulaic import FactorValues
from formulaic.transforms import (
    basis_spline,
    center,
    natural_cubic_spline,
    poly,
    scale,
    stateful_transform,
)
from scipy.special import expit, logit

from .._data.columns import MAX_LEVELS, plain, read_factor
from .._errors import SpecificationError, check_count, suggest

MAX_DF = 30


def _levels(x: pd.Series, reference: Any, state: dict[str, Any]) -> list[Any]:
    if "levels" not in state:
        is_factor = isinstance(x.dtype, pd.CategoricalDtype)
        levels = x.cat.categories.tolist() if is_factor else sorted(plain(x).unique().tolist())
        check_count("The number of levels", len(levels), 1, MAX_LEVELS)
        if reference is not None and reference not in levels:
            raise SpecificationError(f"No level is {reference!r}. {suggest(reference, levels)}")
        state["levels"] = sorted(levels, key=lambda level: level != reference)
    return list(state["levels"])


def _factor(x: Any, reference: Any = None, *, _state: dict[str, Any]) -> pd.Series:
    x = pd.Series(x)
    return pd.Series(read_factor(x, _levels(x, reference, _state)), index=x.index)


def visit_factor(x: Any, reference: Any = None, *, _state: dict[str, Any]) -> Any:
    """Code time as a factor whose indicators run straight from each visit to the next."""
    levels = _levels(pd.Series(x), reference, _state)
    visits = np.sort(levels)
    return FactorValues(
        {level: np.interp(x, visits, visits == level) for level in levels},
        kind="categorical",
        spans_intercept=True,
        drop_field=levels[0],
        format="{name}[{field}]",
        format_reduced="{name}[T.{field}]",
        encoded=True,
    )


def read_boundary(boundary: Any, lowest: float = -np.inf) -> tuple[float, float]:
    """Check a spline's `boundary=`."""
    try:
        low, high = map(float, boundary)
    except TypeError, ValueError:
        low = high = np.nan
    if isinstance(boundary, str) or not (lowest <= low < high and np.isfinite(high - low)):
        floor = f", from {lowest:g} on" if np.isfinite(lowest) else ""
        raise SpecificationError(
            f"`boundary=` takes two rising numbers{floor}, as in [20, 80], not {boundary!r}."
        )
    return low, high


def _bounds(boundary: Any, knots: Any) -> dict[str, float]:
    """Return `boundary=` as formulaic's arguments."""
    if boundary is None:
        return {}
    low, high = read_boundary(boundary)
    if knots is not None and not all(low <= knot <= high for knot in np.ravel(knots)):
        raise SpecificationError(f"The knots {knots} must lie inside boundary={boundary}.")
    return {"lower_bound": low, "upper_bound": high}


@stateful_transform
def _natural_spline(
    x: Any, df: int | None = None, knots: Any = None, *, boundary: Any = None, _state: Any = None
) -> Any:
    if df is not None and knots is not None:
        raise SpecificationError("Give a spline `df` or `knots`, but not both.")
    columns: Any = df if knots is None else len(np.unique(knots)) + 1
    check_count("df", columns, 1, MAX_DF)
    bounds = _bounds(boundary, knots)
    if columns == 1:
        # With no interior knot it is a line, which formulaic cannot build.
        ends = list(bounds.values()) or [float(np.min(x)), float(np.max(x))]
        low, high = _state.setdefault("knots", ends)
        return {1: (np.asarray(x) - low) / (high - low)}
    # Each of formulaic's columns is 1 at one knot and 0 at the others. Without the first, the
    # curve is 0 at the lowest knot, as R's is.
    first = np.eye(1, columns + 1)
    return natural_cubic_spline(x, df=df, knots=knots, constraints=first, **bounds, _state=_state)


@stateful_transform
def _b_spline(
    x: Any,
    df: int | None = None,
    knots: Any = None,
    degree: int = 3,
    *,
    boundary: Any = None,
    _state: Any = None,
) -> Any:
    check_count("degree", degree, 1, 5)
    check_count("df", df or len(knots or ()) + degree, degree, MAX_DF)
    bounds = _bounds(boundary, knots)
    return basis_spline(
        x, df=df, knots=knots, degree=degree, extrapolation="clip", **bounds, _state=_state
    )


@stateful_transform
def _polynomial(x: Any, degree: int = 1, _state: Any = None) -> Any:
    check_count("degree", degree, 1, 10)
    return poly(x, degree=degree, _state=_state)


# Functions of one number, each with its inverse if it has one.
ELEMENTWISE: dict[str, tuple[Any, Any]] = {
    "I": (lambda x: x, lambda y: y),
    "log": (np.log, np.exp),
    "log2": (np.log2, np.exp2),
    "log10": (np.log10, lambda y: 10**y),
    "log1p": (np.log1p, np.expm1),
    "exp": (np.exp, np.log),
    "sqrt": (np.sqrt, lambda y: np.where(y < 0, np.nan, y**2)),
    "expit": (expit, logit),
    "abs": (np.abs, None),
}
# Functions that learn from the training data, and keep what they learned in `_state`.
STATEFUL: dict[str, Callable[..., Any]] = {
    "center": center,
    "scale": scale,
    "poly": _polynomial,
    "ns": _natural_spline,
    "cr": _natural_spline,
    "bs": _b_spline,
    "C": _factor,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: function for name, (function, _) in ELEMENTWISE.items()},
    "minimum": lambda x, y: np.minimum(x, y),
    "maximum": lambda x, y: np.maximum(x, y),
    **STATEFUL,
}
