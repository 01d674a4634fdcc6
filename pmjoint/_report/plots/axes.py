"""Panels, bands and legends, which all the plots share."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from ..._errors import SpecificationError

_MOST_CURVES = 10
_given_axes: ContextVar[Any] = ContextVar("axes", default=None)


def as_text(label: Any) -> str:
    """Keep matplotlib from reading a user's label as mathematics, or hiding it."""
    text = str(label).replace("$", r"\$").replace("`", "")
    return f" {text}" if text.startswith("_") else text


@contextmanager
def drawing_on(axes: Any) -> Iterator[None]:
    """Have the next picture use the user's axes, if any."""
    token = _given_axes.set(axes)
    try:
        yield
    finally:
        _given_axes.reset(token)


def is_own_figure() -> bool:
    return _given_axes.get() is None


def make_grid(count: int, columns: int = 3, height: float = 2.9, **options: Any) -> tuple[Any, Any]:
    if (given := _given_axes.get()) is not None:
        if np.size(given) != count:
            raise SpecificationError(f"This plot has {count} panels, so `ax=` takes as many axes.")
        return np.ravel(given)[0].figure, np.ravel(given)
    columns = min(count, columns)
    rows = math.ceil(count / columns)
    size = (max(3.5 * columns, 5.0), height * rows)
    figure, axes = plt.subplots(
        rows, columns, figsize=size, squeeze=False, layout="constrained", **options
    )
    for ax in axes.flat:
        ax.spines[["top", "right"]].set_visible(False)
    for ax in axes.ravel()[count:]:
        ax.remove()
    return figure, axes.ravel()[:count]


def add_legend(ax: Any, ci_prob: float | None = None, more: Any = (), **options: Any) -> Any:
    """Explain a panel's lines, its bands and `more`, beside the figure, and return that."""
    handles = [*ax.get_legend_handles_labels()[0], *more]
    if ci_prob is not None:
        handles.append(Patch(color="grey", alpha=0.25, lw=0, label=f"{100 * ci_prob:g}% interval"))
    if is_own_figure():
        ax.figure.legend(handles=handles, frameon=False, loc="outside right center", **options)
        ax.figure.set_figwidth(ax.figure.get_figwidth() + 1.2)
    else:
        ax.legend(handles=handles, frameon=False, fontsize="small", **options)
    return ax.figure


def log_ticks(axis: Any, limits: tuple[float, float]) -> None:
    decades = np.ptp(np.log10(limits))
    subs = (1,) if decades > 2 else (1, 2, 5)
    axis.set_major_locator(LogLocator(subs=subs, numticks=6) if decades > 0.7 else MaxNLocator(5))
    axis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:g}"))
    axis.set_minor_formatter(NullFormatter())


def titled_panels(
    frame: pd.DataFrame, by: Any, **options: Any
) -> Iterator[tuple[Any, pd.DataFrame]]:
    """Yield a titled panel for each group of rows."""
    groups = frame.groupby(by, sort=False, observed=True)
    for ax, (key, rows) in zip(make_grid(len(groups), **options)[1], groups, strict=True):
        ax.set_title(
            as_text(": ".join(map(str, key)) if isinstance(key, tuple) else key), fontsize="medium"
        )
        yield ax, rows


def draw_band(
    ax: Any, rows: pd.DataFrame, label: Any = None, centre: str = "mean", **style: Any
) -> None:
    style = {"marker": "o" if len(rows) == 1 else None, "label": label and as_text(label)} | style
    (line,) = ax.plot(rows["time"], rows[centre], **style)
    ax.fill_between(
        rows["time"], rows["lower"], rows["upper"], color=line.get_color(), alpha=0.2, lw=0
    )


def draw_curves(
    frame: pd.DataFrame,
    by: Any,
    keys: list[Any],
    ci_prob: float,
    clock: str,
    centre: str = "mean",
    **style: Any,
) -> Any:
    """Draw a panel for each `by`, with a band for each of the first few values of `keys`."""
    varying, panels = [key for key in keys if frame[key].nunique() > 1], []
    for ax, rows in titled_panels(frame, by):
        groups = rows.groupby(varying, sort=False, observed=True) if varying else [((), rows)]
        for _, (values, curve) in zip(range(_MOST_CURVES), groups, strict=False):
            label = ", ".join(
                str(v) if k in ("setting", "part") else f"{k} {v}"
                for k, v in zip(varying, values, strict=True)
            )
            draw_band(ax, curve, label, centre)
        ax.set(xlabel=as_text(clock), **style)
        panels.append(ax)
    title = f"first {_MOST_CURVES} of {len(groups):,}" if len(groups) > _MOST_CURVES else None
    add_legend(ax, ci_prob, title=title)
    return panels


def binned(x: pd.Series, y: pd.Series, how: Any) -> tuple[Any, Any]:
    bins = np.searchsorted(np.unique(x.quantile(np.arange(1, 12) / 12)), x)
    return x.groupby(bins).mean(), y.groupby(bins).agg(how)
