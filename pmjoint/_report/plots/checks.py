"""Plots of the data, of residuals and of integrals."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.collections import LineCollection

from ..._data.study import StudyData
from ..._model.measurement import read_expression
from ..._typing import Floats
from .axes import add_legend, as_text, binned, draw_band, log_ticks, make_grid, titled_panels

_MOST_POINTS = 5000


def _scatter(frame: pd.DataFrame, by: str, x: str, y: str, ylabel: str, xlabel: str = "") -> Any:
    """Draw points, and their means in bins with two standard errors."""
    for ax, rows in titled_panels(frame, by):
        shown = rows.sample(min(len(rows), _MOST_POINTS), random_state=0)
        ax.plot(shown[x], shown[y], ".", color="grey", ms=3, alpha=0.35)
        middle, summary = binned(rows[x], rows[y], ["mean", "sem"])
        ax.errorbar(middle, summary["mean"], 2 * summary["sem"], fmt="o-", ms=4, color="C3")
        ax.axline(
            (rows[x].mean(), rows[x].mean() * (y == "value")),
            slope=float(y == "value"),
            color="k",
            lw=1,
        )
        ax.set(xlabel=as_text(xlabel or x), ylabel=ylabel)
    return ax.figure


def fitted(frame: pd.DataFrame) -> Any:
    return _scatter(frame, "marker", "fitted", "value", "observed")


def residuals(frame: pd.DataFrame, clock: str) -> Any:
    return _scatter(frame, "marker", "time", "residual", "standardised residual", clock)


def martingale(frame: pd.DataFrame, predictor: Floats) -> Any:
    x = "log hazard from covariates alone"
    return _scatter(frame.assign(**{x: predictor}), "cause", x, "residual", "martingale residual")


def cox_snell(frame: pd.DataFrame, grids: Floats, curves: Floats) -> Any:
    for k, (ax, _) in enumerate(titled_panels(frame, "cause")):
        ax.plot(grids[k], curves[:, k].T, color="C0", alpha=0.3, lw=1)
        ax.axline((0, 0), slope=1, color="k", lw=1)
        ax.set(xlabel="Cox-Snell residual", ylabel="its cumulative hazard, by draw")
    return ax.figure


def integration(frame: pd.DataFrame) -> Any:
    figure, (ax,) = make_grid(1)
    rows = frame.iloc[:-1] if len(frame) > 1 else frame
    for column, label in (("error", "total"), ("worst_error", "worst subject")):
        ax.plot(rows["nodes"], rows[column].abs().clip(lower=1e-12), "o-", label=label)
    for nodes, error, worst in rows[["nodes", "worst_error", "worst_subjects"]].to_numpy():
        name = as_text(f"id {worst[0]}" if worst else "")
        ax.annotate(
            name,
            (nodes, error),
            (0, -12),
            textcoords="offset points",
            ha="center",
            fontsize="x-small",
        )
    ax.set(
        xscale="log",
        yscale="log",
        xlabel="nodes for each subject",
        ylabel="error in the log-likelihood",
    )
    ax.margins(0.1)
    ax.legend(frameon=False)
    return figure


def integrand(frame: pd.DataFrame, subject: Any) -> Any:
    _, (ax,) = make_grid(1)
    for name, values in np.exp(frame - frame.max()).items():
        ax.plot(values, label=name, **({"color": "k", "lw": 2} if name == "product" else {}))
    ax.set(
        xlabel=as_text(frame.index.name),
        ylabel="relative to its peak",
        title=as_text(f"subject {subject}"),
    )
    return add_legend(ax)


def predictive(curves: pd.DataFrame, summary: pd.DataFrame, clock: str) -> Any:
    for (ax, rows), flagged in zip(
        titled_panels(curves, ["name", "statistic"]), summary["flagged"], strict=True
    ):
        draw_band(ax, rows, "simulated", "median")
        ax.plot(
            rows["time"], rows["observed"], ".-", color="C3" if flagged else "k", label="observed"
        )
        ax.set(xlabel=as_text(clock))
        # An early peak would be squeezed against the axis.
        if rows["time"].min() > 0 and rows["time"].median() < rows["time"].max() / 10:
            ax.set_xscale("log")
            log_ticks(ax.xaxis, ax.get_xlim())
        if flagged:
            ax.set_title(ax.get_title() + " (flagged)", color="C3", fontsize="medium")
    return add_legend(ax, 0.95)


def study(study: StudyData, marker: str, max_subjects: int) -> Any:
    subject, time, y, *_ = read_expression(marker, study.cohort)
    frame = pd.DataFrame(
        {"subject": subject, "time": time, "y": y, "status": study.status.to_numpy()[subject]}
    )
    for ax, rows in titled_panels(frame, "status", sharex=True, sharey=True):
        shown = rows[rows["subject"].isin(rows["subject"].unique()[:max_subjects])]
        lines = np.split(
            shown[["time", "y"]].to_numpy(), np.flatnonzero(np.diff(shown["subject"])) + 1
        )
        ax.add_collection(LineCollection(lines, colors="grey", alpha=0.35, linewidths=0.7))
        ax.plot(*binned(rows["time"], rows["y"], "median"), color="C3", lw=2, label="median")
        ax.set(xlabel=as_text(study.cohort.names.time), ylabel=as_text(marker))
    ax.legend(frameon=False)
    return ax.figure
