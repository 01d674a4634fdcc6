"""Every picture. Each function returns a matplotlib figure."""

import math
from collections.abc import Iterator
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.collections import LineCollection
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from .._data.study import StudyData
from .._model.measurement import read_expression
from .._model.records import Records
from .._typing import Floats

_MOST_POINTS, _MOST_CURVES, _MOST_PANELS = 5000, 10, 6


def _text(label: Any) -> str:
    """Keep matplotlib from reading a user's label as mathematics, or hiding it."""
    text = str(label).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def _grid(count: int, columns: int = 3, height: float = 2.9, **options: Any) -> tuple[Any, Any]:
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


def _panels(frame: pd.DataFrame, by: Any, **options: Any) -> Iterator[tuple[Any, pd.DataFrame]]:
    """Yield a titled panel for each group of rows."""
    groups = frame.groupby(by, sort=False, observed=True)
    for ax, (key, rows) in zip(_grid(len(groups), **options)[1], groups, strict=True):
        ax.set_title(
            _text(": ".join(map(str, key)) if isinstance(key, tuple) else key), fontsize="medium"
        )
        yield ax, rows


def _band(
    ax: Any, rows: pd.DataFrame, label: Any = None, centre: str = "mean", **style: Any
) -> None:
    style = {"marker": "o" if len(rows) == 1 else None, "label": label and _text(label)} | style
    (line,) = ax.plot(rows["time"], rows[centre], **style)
    ax.fill_between(
        rows["time"], rows["lower"], rows["upper"], color=line.get_color(), alpha=0.2, lw=0
    )


def _curves(
    frame: pd.DataFrame, by: str, keys: list[Any], ylabel: str, centre: str = "mean", **options: Any
) -> Any:
    """Draw a panel for each `by`, with a band for each of the first few values of `keys`."""
    varying = [key for key in keys if frame[key].nunique() > 1]
    for ax, rows in _panels(frame, by, **options):
        groups = rows.groupby(varying, sort=False, observed=True) if varying else [((), rows)]
        for _, (values, curve) in zip(range(_MOST_CURVES), groups, strict=False):
            _band(
                ax,
                curve,
                ", ".join(f"{k} {v}" for k, v in zip(varying, values, strict=True)),
                centre,
            )
        ax.set(xlabel="time", ylabel=ylabel)
    if ax.get_legend_handles_labels()[0]:
        title = f"first {_MOST_CURVES} of {len(groups):,}" if len(groups) > _MOST_CURVES else None
        entries = ax.get_legend_handles_labels()
        ax.figure.legend(*entries, frameon=False, title=title, loc="outside right center")
    return ax.figure


def plot_risks(frame: pd.DataFrame, keys: list[Any]) -> Any:
    figure = _curves(frame, "cause", keys, "probability", sharey=True)
    figure.axes[0].set_ylim(0, 1)
    return figure


def plot_counts(frame: pd.DataFrame, keys: list[Any]) -> Any:
    figure = _curves(frame, "cause", keys, "mean cumulative count")
    for ax in figure.axes:
        ax.set_ylim(bottom=0)
    return figure


def plot_states(frame: pd.DataFrame, keys: list[Any]) -> Any:
    """Stack the probabilities, in a panel for each of the first few subjects."""
    subjects = frame[keys[0]].unique()
    for ax, rows in _panels(
        frame[frame[keys[0]].isin(subjects[:_MOST_PANELS])], keys[0], sharey=True
    ):
        table = rows.pivot(index="time", columns="state", values="mean")[rows["state"].unique()]
        labels = [_text(state) for state in table]
        if len(table) > 1:
            ax.stackplot(table.index, table.T, labels=labels, alpha=0.85)
            ax.margins(x=0)
        else:
            for label, height, top in zip(
                labels, table.iloc[0], table.iloc[0].cumsum(), strict=True
            ):
                ax.bar(f"{table.index[0]:g}", height, bottom=top - height, label=label, alpha=0.85)
        ax.set(xlabel="time", ylabel="probability", ylim=(0, 1))
        ax.set_title(f"{_text(keys[0])} {ax.get_title()}", fontsize="medium")
    title = f"first {_MOST_PANELS} of {len(subjects):,}" if len(subjects) > _MOST_PANELS else None
    entries = ax.get_legend_handles_labels()
    ax.figure.legend(*entries, frameon=False, title=title, loc="outside right center", reverse=True)
    return ax.figure


def plot_trajectories(frame: pd.DataFrame, keys: list[Any]) -> Any:
    return _curves(frame, "marker", keys, "mean")


def plot_baselines(frame: pd.DataFrame) -> Any:
    figure = _curves(
        frame, "cause", ["stratum"] * ("stratum" in frame), "baseline hazard", "median"
    )
    for ax in figure.axes:
        ax.set_yscale("log")
    return figure


def plot_hazard_ratios(frame: pd.DataFrame) -> Any:
    figure, (ax,) = _grid(1, height=1.1 + 0.3 * len(frame))
    rows, median = np.arange(len(frame)), frame["median"]
    ax.errorbar(median, rows, xerr=[median - frame["lower"], frame["upper"] - median], fmt="o")
    ax.axvline(1, color="grey", lw=1)
    ax.set_yticks(rows, [_text(f"{cause}: {term}") for cause, term in frame.index])
    ax.set(xscale="log", xlabel="hazard ratio", ylim=(len(frame) - 0.5, -0.5))
    ax.xaxis.set_major_locator(
        LogLocator(subs=(1, 2, 5) if np.ptp(np.log10(ax.get_xlim())) < 3 else (1,))
    )
    ax.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:g}"))
    ax.xaxis.set_minor_formatter(NullFormatter())
    return figure


def plot_association(frame: pd.DataFrame, label: str, reference: float) -> Any:
    for ax, rows in _panels(frame, "cause"):
        _band(ax, rows.rename(columns={"value": "time"}), centre="median")
        ax.axhline(1, color="grey", lw=1)
        ax.set(yscale="log", xlabel=_text(label), ylabel=f"hazard ratio against {reference:.3g}")
        ax.yaxis.set_major_formatter(FuncFormatter(lambda y, _: f"{y:g}"))
    return ax.figure


def plot_effects(frame: pd.DataFrame) -> Any:
    figure, axes = _grid(frame["mean"].shape[1])
    for ax, effect in zip(axes, frame["mean"], strict=True):
        mean = frame["mean", effect].sort_values().iloc[:: max(len(frame) // 500, 1)]
        rank, margin = np.linspace(0, 1, len(mean)), 2 * frame["sd", effect][mean.index]
        ax.vlines(rank, mean - margin, mean + margin, alpha=0.25, lw=0.7)
        ax.plot(rank, mean, ".", ms=2)
        ax.set(title=_text(effect), xlabel="subjects, in order", ylabel="mean ± 2 sd")
    return figure


def _binned(x: pd.Series, y: pd.Series, how: Any) -> tuple[Any, Any]:
    bins = np.searchsorted(np.unique(x.quantile(np.arange(1, 12) / 12)), x)
    return x.groupby(bins).mean(), y.groupby(bins).agg(how)


def _scatter(frame: pd.DataFrame, by: str, x: str, y: str, ylabel: str) -> Any:
    """Draw points, and their means in bins with two standard errors."""
    for ax, rows in _panels(frame, by):
        shown = rows.sample(min(len(rows), _MOST_POINTS), random_state=0)
        ax.plot(shown[x], shown[y], ".", color="grey", ms=3, alpha=0.35)
        middle, summary = _binned(rows[x], rows[y], ["mean", "sem"])
        ax.errorbar(middle, summary["mean"], 2 * summary["sem"], fmt="o-", ms=4, color="C3")
        ax.axline(
            (rows[x].mean(), rows[x].mean() * (y == "value")),
            slope=float(y == "value"),
            color="k",
            lw=1,
        )
        ax.set(xlabel=x, ylabel=ylabel)
    return ax.figure


def plot_fitted(frame: pd.DataFrame) -> Any:
    return _scatter(frame, "marker", "fitted", "value", "observed")


def plot_residuals(frame: pd.DataFrame) -> Any:
    return _scatter(frame, "marker", "time", "residual", "standardised residual")


def plot_martingale(frame: pd.DataFrame, predictor: Floats) -> Any:
    x = "log hazard from covariates alone"
    return _scatter(frame.assign(**{x: predictor}), "cause", x, "residual", "martingale residual")


def plot_cox_snell(frame: pd.DataFrame, grids: Floats, curves: Floats) -> Any:
    for k, (ax, _) in enumerate(_panels(frame, "cause")):
        ax.plot(grids[k], curves[:, k].T, color="C0", alpha=0.3, lw=1)
        ax.axline((0, 0), slope=1, color="k", lw=1)
        ax.set(xlabel="Cox-Snell residual", ylabel="its cumulative hazard, by draw")
    return ax.figure


def plot_integration(frame: pd.DataFrame) -> Any:
    figure, (ax,) = _grid(1)
    rows = frame.iloc[:-1] if len(frame) > 1 else frame
    for column, label in (("error", "total"), ("worst_error", "worst subject")):
        ax.plot(rows["nodes"], rows[column].abs().clip(lower=1e-12), "o-", label=label)
    for nodes, error, worst in rows[["nodes", "worst_error", "worst_subjects"]].to_numpy():
        name = _text(f"id {worst[0]}" if worst else "")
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


def plot_integrand(frame: pd.DataFrame, subject: Any) -> Any:
    figure, (ax,) = _grid(1)
    for name, values in np.exp(frame - frame.max()).items():
        ax.plot(values, label=name, **({"color": "k", "lw": 2} if name == "product" else {}))
    ax.set(
        xlabel=_text(frame.index.name),
        ylabel="relative to its peak",
        title=_text(f"subject {subject}"),
    )
    figure.legend(frameon=False, loc="outside right center")
    return figure


def plot_calibration(frame: pd.DataFrame, calibration: pd.DataFrame) -> Any:
    for ax, rows in _panels(calibration, "cause", height=3.4):
        for (landmark, horizon), part in rows.groupby(["landmark", "horizon"]):
            spread = [part["observed"] - part["lower"], part["upper"] - part["observed"]]
            ax.errorbar(
                part["predicted"],
                part["observed"],
                spread,
                fmt="o-",
                ms=4,
                lw=1,
                label=f"{landmark:g} to {horizon:g}",
            )
        top = 1.05 * rows[["predicted", "upper"]].max().max()
        ax.axline((0, 0), slope=1, color="k", lw=1)
        ax.set(
            xlabel="predicted risk",
            ylabel="observed risk",
            xlim=(-top / 50, top),
            ylim=(-top / 50, top),
        )
    ax.legend(frameon=False, fontsize="small")
    return ax.figure


def plot_predictive(curves: pd.DataFrame, summary: pd.DataFrame) -> Any:
    for (ax, rows), flagged in zip(
        _panels(curves, ["name", "statistic"]), summary["flagged"], strict=True
    ):
        _band(ax, rows, "simulated", "median")
        ax.plot(
            rows["time"], rows["observed"], ".-", color="C3" if flagged else "k", label="observed"
        )
        ax.set(xlabel="time")
        if flagged:
            ax.set_title(ax.get_title() + " (flagged)", color="C3", fontsize="medium")
    ax.legend(frameon=False)
    return ax.figure


def plot_posteriors(draws: dict[str, pd.DataFrame]) -> Any:
    import arviz as az

    rows = next(iter(draws.values())).columns
    figure, axes = _grid(len(rows), 4, height=1.6)
    for ax, row in zip(axes, rows, strict=True):
        for label, frame in draws.items():
            ax.plot(*az.kde(frame[row].to_numpy())[:2], label=label)
        ax.set_title(_text(row), fontsize="medium")
        ax.set_yticks([])
        ax.locator_params("x", nbins=4)
    figure.legend(
        *ax.get_legend_handles_labels(), frameon=False, loc="outside upper center", ncols=2
    )
    return figure


def plot_study(study: StudyData, marker: str, max_subjects: int) -> Any:
    subject, time, y, *_ = read_expression(marker, study.cohort)
    frame = pd.DataFrame(
        {"subject": subject, "time": time, "y": y, "status": study.status.to_numpy()[subject]}
    )
    for ax, rows in _panels(frame, "status", sharex=True, sharey=True):
        shown = rows[rows["subject"].isin(rows["subject"].unique()[:max_subjects])]
        lines = np.split(
            shown[["time", "y"]].to_numpy(), np.flatnonzero(np.diff(shown["subject"])) + 1
        )
        ax.add_collection(LineCollection(lines, colors="grey", alpha=0.35, linewidths=0.7))
        ax.plot(*_binned(rows["time"], rows["y"], "median"), color="C3", lw=2, label="median")
        ax.set(xlabel=_text(study.cohort.names.time), ylabel=_text(marker))
    ax.legend(frameon=False)
    return ax.figure


def plot_prediction(
    whole: Records, predictions: dict[float, tuple[pd.DataFrame, pd.DataFrame]]
) -> Any:
    """`whole` is one subject's records, and `predictions` its risks and paths by landmark.

    Where every hazard is recurrent, the risks are counts.
    """
    design, columns = whole.design, len(whole.design.markers) + 1
    figure, axes = _grid(columns * len(predictions), columns, 2.5, sharex=True, sharey="col")
    for row, (start, (risks, paths)) in zip(
        axes.reshape(-1, columns), predictions.items(), strict=True
    ):
        for ax, (name, path) in zip(row, paths.groupby("marker", sort=False), strict=False):
            _band(ax, path, color="dimgrey")
            values = whole.values[str(name)]
            seen = values.time <= start
            ax.plot(values.time[seen], values.y[seen], "o", color="k", ms=4)
            ax.plot(values.time[~seen], values.y[~seen], "o", color="darkgrey", mfc="none", ms=4)
            ax.set_ylabel(_text(design.markers[str(name)].response))
        for cause, curve in risks[risks["cause"].isin(design.causes)].groupby("cause", sort=False):
            _band(row[-1], curve, cause)
        if design.graph.is_recurrent.all():
            row[-1].set(ylabel="mean cumulative count")
        else:
            row[-1].set(ylim=(0, 1), ylabel="cumulative incidence")
        for ax in row:
            ax.axvline(start, color="k", ls=":", lw=1)
    for ax in axes[-columns:]:
        ax.set_xlabel(_text(design.names.time))
    axes[columns - 1].legend(frameon=False, loc="upper left")
    return figure
