"""Plots of hazards, effects and posteriors."""

import re
from typing import Any

import numpy as np
import pandas as pd

from .axes import as_text, draw_curves, is_own_figure, log_ticks, make_grid

_LEVEL = re.compile(r"\[T\.(.*?)\]")  # as formulaic labels a contrast


def baselines(frame: pd.DataFrame, ci_prob: float, clocks: dict[str, str]) -> Any:
    keys = ["stratum"] * ("stratum" in frame)
    panels = draw_curves(frame, "cause", keys, ci_prob, "", "median", ylabel="hazard", yscale="log")
    for ax, cause in zip(panels, frame["cause"].unique(), strict=True):
        ax.set_xlabel(as_text(clocks[cause]))
        log_ticks(ax.yaxis, ax.get_ylim())
    return ax.figure


def hazard_ratios(frame: pd.DataFrame, ci_prob: float) -> Any:
    figure, (ax,) = make_grid(1, height=1.1 + 0.3 * len(frame))
    rows, median = np.arange(len(frame)), frame["median"]
    ax.errorbar(median, rows, xerr=[median - frame["lower"], frame["upper"] - median], fmt="o")
    ax.axvline(1, color="grey", lw=1)
    labels = [
        as_text(f"{cause}: {_LEVEL.sub(r' = \1', term)}" + f", per {step:.3g}" * (step != 1))
        for (cause, term), step in zip(frame.index, frame["per"].tolist(), strict=True)
    ]
    ax.set_yticks(rows, labels)
    ax.set(xscale="log", ylim=(len(frame) - 0.5, -0.5))
    ax.set_xlabel(f"hazard ratio, with {100 * ci_prob:g}% interval")
    log_ticks(ax.xaxis, ax.get_xlim())
    if is_own_figure():
        figure.set_figwidth(3.8 + 0.08 * max(map(len, labels)))
    return figure


def association(frame: pd.DataFrame, label: str, reference: float, ci_prob: float) -> Any:
    style = {"ylabel": f"hazard ratio against {reference:.3g}"}
    frame = frame.rename(columns={"value": "time"})
    for ax in draw_curves(frame, "cause", [], ci_prob, label, "median", yscale="log", **style):
        ax.axhline(1, color="grey", lw=1)
        log_ticks(ax.yaxis, ax.get_ylim())
    return ax.figure


def effects(frame: pd.DataFrame) -> Any:
    figure, axes = make_grid(frame["mean"].shape[1])
    for ax, effect in zip(axes, frame["mean"], strict=True):
        mean = frame["mean", effect].sort_values().iloc[:: max(len(frame) // 500, 1)]
        rank, margin = np.linspace(0, 1, len(mean)), 2 * frame["sd", effect][mean.index]
        ax.vlines(rank, mean - margin, mean + margin, alpha=0.25, lw=0.7)
        ax.plot(rank, mean, ".", ms=2)
        ax.set(title=as_text(effect), xlabel="subjects, in order", ylabel="mean ± 2 sd")
    return figure


def posteriors(draws: dict[str, pd.DataFrame]) -> Any:
    import arviz as az

    rows = next(iter(draws.values())).columns
    figure, axes = make_grid(len(rows), 4, height=1.6)
    for ax, row in zip(axes, rows, strict=True):
        for label, frame in draws.items():
            ax.plot(*az.kde(frame[row].to_numpy())[:2], label=label)
        ax.set_title(as_text(row), fontsize="medium")
        ax.set_yticks([])
        ax.locator_params("x", nbins=4)
    figure.legend(
        *ax.get_legend_handles_labels(), frameon=False, loc="outside upper center", ncols=2
    )
    return figure
