"""Plots of predicted risks, states, markers and contrasts."""

from typing import Any

import pandas as pd
from matplotlib.lines import Line2D

from ..._model.graph import FIRST_STATE
from ..._model.records import Records
from .axes import (
    add_legend,
    as_text,
    draw_band,
    draw_curves,
    is_own_figure,
    log_ticks,
    make_grid,
    titled_panels,
)

_MOST_PANELS = 6


def risks(frame: pd.DataFrame, keys: list[Any], ci_prob: float, clock: str) -> Any:
    for ax in draw_curves(frame, "cause", keys, ci_prob, clock, ylabel="probability"):
        low, high = ax.get_ylim()
        ax.set_ylim((max(low, 0), 1) if ax.get_title() == FIRST_STATE else (0, min(high, 1)))
    return ax.figure


def counts(frame: pd.DataFrame, keys: list[Any], ci_prob: float, clock: str) -> Any:
    for ax in draw_curves(frame, "cause", keys, ci_prob, clock, ylabel="mean cumulative count"):
        ax.set_ylim(bottom=0)
    return ax.figure


def contrast(
    frame: pd.DataFrame,
    kind: str,
    ci_prob: float,
    clock: str,
    title: str,
    responses: dict[str, str],
) -> Any:
    keys, centre = (
        [k for k in ("setting", "part") if k in frame],
        "median" if kind == "ratio" else "mean",
    )
    frame["panel"] = [
        _panel_title(quantity, name, responses)
        for quantity, name in zip(frame["quantity"], frame["name"], strict=True)
    ]
    frame = frame[frame.groupby("panel")[centre].transform("count") > 0]
    for ax in draw_curves(frame, "panel", keys, ci_prob, clock, centre):
        if kind == "ratio":
            ax.set_yscale("log")
            log_ticks(ax.yaxis, ax.get_ylim())
        if kind != "levels":
            ax.axhline(float(kind == "ratio"), color="grey", lw=1)
            ax.set_ylabel(kind)
    if is_own_figure():
        ax.figure.suptitle(as_text(title))
    return ax.figure


def _panel_title(quantity: str, name: str, responses: dict[str, str]) -> str:
    if "marker" in quantity:
        return quantity.replace("marker", f"mean {responses[name]}")
    if quantity == "rmst":
        return "mean event-free time" if name == FIRST_STATE else f"time lost: {name}"
    return f"{quantity}: {name}"


def states(frame: pd.DataFrame, keys: list[Any], ci_prob: float, clock: str) -> Any:
    """Stack the probabilities, in a panel for each of the first few subjects."""
    if len(keys) > 1:
        labels = frame[keys[0]].astype(str) + f", {keys[1]} " + frame[keys[1]].astype(str)
        frame = frame.assign(**{keys[0]: labels})
    subjects = frame[keys[0]].unique()
    for ax, rows in titled_panels(
        frame[frame[keys[0]].isin(subjects[:_MOST_PANELS])], keys[0], sharey=True
    ):
        table = rows.pivot(index="time", columns="state", values="mean")[rows["state"].unique()]
        labels = [as_text(state) for state in table]
        if len(table) > 1:
            ax.stackplot(table.index, table.T, labels=labels, alpha=0.85)
            ax.margins(x=0)
        else:
            for label, height, top in zip(
                labels, table.iloc[0], table.iloc[0].cumsum(), strict=True
            ):
                ax.bar(f"{table.index[0]:g}", height, bottom=top - height, label=label, alpha=0.85)
        ax.set(xlabel=as_text(clock), ylabel="probability", ylim=(0, 1))
        ax.set_title(f"{as_text(keys[0])} {ax.get_title()}", fontsize="medium")
    title = f"first {_MOST_PANELS} of {len(subjects):,}" if len(subjects) > _MOST_PANELS else None
    return add_legend(ax, title=title, reverse=True)


def trajectories(frame: pd.DataFrame, keys: list[Any], ci_prob: float, clock: str) -> Any:
    return draw_curves(frame, "marker", keys, ci_prob, clock, ylabel="mean")[0].figure


def prediction(whole: Records, predictions: dict[float, tuple[pd.DataFrame, Any]]) -> Any:
    """`whole` is one subject's records, and `predictions` its risks and paths by landmark.

    Where every hazard is recurrent, the risks are counts. Without markers, the paths are None.
    """
    design, shows_markers = whole.design, next(iter(predictions.values()))[1] is not None
    columns = len(design.markers) * shows_markers + 1
    _, axes = make_grid(columns * len(predictions), columns, 2.5, sharex=True, sharey="col")
    for row, (start, (risks, paths)) in zip(
        axes.reshape(-1, columns), predictions.items(), strict=True
    ):
        for ax, (name, path) in zip(
            row, paths.groupby("marker", sort=False) if shows_markers else (), strict=False
        ):
            draw_band(ax, path, color="dimgrey")
            values = whole.values[str(name)]
            values = values._replace(y=design.markers[str(name)].on_scale(values.y))
            seen = values.time <= start
            ax.plot(values.time[seen], values.y[seen], "o", color="k", ms=4)
            ax.plot(values.time[~seen], values.y[~seen], "o", color="darkgrey", mfc="none", ms=4)
            ax.set_ylabel(as_text(design.markers[str(name)].response))
        for cause, curve in risks[risks["cause"].isin(design.causes)].groupby("cause", sort=False):
            draw_band(row[-1], curve, cause)
        if design.graph.is_recurrent.all():
            row[-1].set(ylabel="mean cumulative count")
        else:
            top = max(
                r["upper"][r["cause"].isin(design.causes)].max() for r, _ in predictions.values()
            )
            row[-1].set(ylim=(0, min(1.05 * top, 1) or 1), ylabel="cumulative incidence")
        for ax in row:
            ax.axvline(start, color="k", ls=":", lw=1)
    for ax in axes[-columns:]:
        ax.set_xlabel(as_text(design.names.time))
    points = [
        Line2D([], [], ls="", marker="o", ms=4, color="k", label="value used"),
        Line2D([], [], ls="", marker="o", ms=4, color="darkgrey", mfc="none", label="later value"),
    ]
    landmark = Line2D([], [], color="k", ls=":", lw=1, label="landmark")
    return add_legend(axes[-1], 0.95, [*points * shows_markers, landmark])
