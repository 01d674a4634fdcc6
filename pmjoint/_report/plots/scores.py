"""Plots of calibration, discrimination and net benefit."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from .axes import add_legend, as_text, titled_panels


def calibration(frame: pd.DataFrame, calibration: pd.DataFrame) -> Any:
    for ax, rows in titled_panels(calibration, "cause", height=3.4):
        for window, part in rows.groupby(["landmark", "horizon"], sort=False):
            spread = [part["observed"] - part["lower"], part["upper"] - part["observed"]]
            ax.errorbar(
                part["predicted"],
                part["observed"],
                spread,
                fmt="o-",
                ms=4,
                lw=1,
                label=_window(window),
            )
        top = 1.05 * rows[["predicted", "upper"]].max().max()
        right = min(top, 2 * rows["predicted"].max()) or top  # a rare event has long bars
        ax.axline((0, 0), slope=1, color="k", lw=1)
        ax.set(
            xlabel="predicted risk",
            ylabel="observed risk",
            xlim=(-right / 50, right),
            ylim=(-top / 50, top),
        )
    return add_legend(ax)


def _by_window(frame: pd.DataFrame, x: str, y: str) -> Iterator[tuple[Any, pd.DataFrame]]:
    """Draw a panel for each cause, with a line for each landmark and horizon."""
    for ax, rows in titled_panels(frame, "cause", height=3.4):
        for window, part in rows.groupby(["landmark", "horizon"], sort=False):
            ax.plot(part[x], part[y], label=_window(window))
        ax.set(xlabel=x.replace("_", " "), ylabel=y.replace("_", " "))
        yield ax, rows
    add_legend(ax)


def _window(times: Any) -> str:
    labels = (time if isinstance(time, str) else f"{time:g}" for time in times)
    return as_text(" to ".join(dict.fromkeys(labels)))


def calibration_curve(frame: pd.DataFrame) -> Any:
    for ax, rows in _by_window(frame, "predicted", "observed"):
        for i, (_, part) in enumerate(rows.groupby(["landmark", "horizon"], sort=False)):
            limits = part["predicted"], part["lower"], part["upper"]
            ax.fill_between(*limits, color=f"C{i}", alpha=0.2, lw=0)
        ax.axline((0, 0), slope=1, color="k", lw=1)
    return ax.figure


def roc(frame: pd.DataFrame) -> Any:
    frame["1 - specificity"] = 1 - frame["specificity"]
    for ax, _ in _by_window(frame, "1 - specificity", "sensitivity"):
        ax.plot([0, 1], [0, 1], color="k", lw=1)
    return ax.figure


def net_benefit(frame: pd.DataFrame) -> Any:
    for ax, rows in _by_window(frame, "threshold", "net_benefit"):
        for i, (_, part) in enumerate(rows.groupby(["landmark", "horizon"], sort=False)):
            label = None if i else "treat all"
            ax.plot(part["threshold"], part["treat_all"], "--", color=f"C{i}", lw=1, label=label)
        ax.axhline(0, color="k", lw=1, label="treat none")
        top = max(rows["net_benefit"].max(), 1e-3)
        ax.set_ylim(-0.2 * top, 1.1 * top)
    return ax.figure
