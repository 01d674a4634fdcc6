"""Every picture. Each function returns a matplotlib figure."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from .._data.study import StudyData
from .._errors import SpecificationError
from .._model.graph import FIRST_STATE
from .._model.measurement import read_expression
from .._model.records import Records
from .._typing import Floats

_MOST_POINTS, _MOST_CURVES, _MOST_PANELS = 5000, 10, 6
_given_axes: ContextVar[Any] = ContextVar("axes", default=None)


def _text(label: Any) -> str:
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


def _grid(count: int, columns: int = 3, height: float = 2.9, **options: Any) -> tuple[Any, Any]:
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


def _legend(ax: Any, ci_prob: float | None = None, more: Any = (), **options: Any) -> Any:
    """Explain a panel's lines, its bands and `more`, beside the figure, and return that."""
    handles = [*ax.get_legend_handles_labels()[0], *more]
    if ci_prob is not None:
        handles.append(Patch(color="grey", alpha=0.25, lw=0, label=f"{100 * ci_prob:g}% interval"))
    if _given_axes.get() is None:
        ax.figure.legend(handles=handles, frameon=False, loc="outside right center", **options)
        ax.figure.set_figwidth(ax.figure.get_figwidth() + 1.2)
    else:
        ax.legend(handles=handles, frameon=False, fontsize="small", **options)
    return ax.figure


def _log_ticks(axis: Any, limits: tuple[float, float]) -> None:
    decades = np.ptp(np.log10(limits))
    subs = (1,) if decades > 2 else (1, 2, 5)
    axis.set_major_locator(LogLocator(subs=subs, numticks=6) if decades > 0.7 else MaxNLocator(5))
    axis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:g}"))
    axis.set_minor_formatter(NullFormatter())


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
    frame: pd.DataFrame,
    by: Any,
    keys: list[Any],
    ci_prob: float,
    centre: str = "mean",
    **style: Any,
) -> Any:
    """Draw a panel for each `by`, with a band for each of the first few values of `keys`."""
    varying, panels = [key for key in keys if frame[key].nunique() > 1], []
    for ax, rows in _panels(frame, by):
        groups = rows.groupby(varying, sort=False, observed=True) if varying else [((), rows)]
        for _, (values, curve) in zip(range(_MOST_CURVES), groups, strict=False):
            label = ", ".join(f"{k} {v}" for k, v in zip(varying, values, strict=True))
            _band(ax, curve, label, centre)
        ax.set(**{"xlabel": "time"} | style)
        panels.append(ax)
    title = f"first {_MOST_CURVES} of {len(groups):,}" if len(groups) > _MOST_CURVES else None
    _legend(ax, ci_prob, title=title)
    return panels


def plot_risks(frame: pd.DataFrame, keys: list[Any], ci_prob: float) -> Any:
    for ax in _curves(frame, "cause", keys, ci_prob, ylabel="probability"):
        low, high = ax.get_ylim()
        ax.set_ylim((max(low, 0), 1) if ax.get_title() == FIRST_STATE else (0, min(high, 1)))
    return ax.figure


def plot_counts(frame: pd.DataFrame, keys: list[Any], ci_prob: float) -> Any:
    for ax in _curves(frame, "cause", keys, ci_prob, ylabel="mean cumulative count"):
        ax.set_ylim(bottom=0)
    return ax.figure


def plot_contrast(frame: pd.DataFrame, kind: str, ci_prob: float) -> Any:
    keys = [key for key in ("setting", "part") if key in frame]
    label, centre = "mean" if kind == "levels" else kind, "median" if kind == "ratio" else "mean"
    for ax in _curves(frame, ["quantity", "name"], keys, ci_prob, centre, ylabel=label):
        if kind != "levels":
            ax.axhline(float(kind == "ratio"), color="grey", lw=1)
    return ax.figure


def plot_states(frame: pd.DataFrame, keys: list[Any], ci_prob: float) -> Any:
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
    return _legend(ax, title=title, reverse=True)


def plot_trajectories(frame: pd.DataFrame, keys: list[Any], ci_prob: float) -> Any:
    return _curves(frame, "marker", keys, ci_prob, ylabel="mean")[0].figure


def plot_baselines(frame: pd.DataFrame, ci_prob: float) -> Any:
    keys = ["stratum"] * ("stratum" in frame)
    for ax in _curves(frame, "cause", keys, ci_prob, "median", ylabel="hazard", yscale="log"):
        _log_ticks(ax.yaxis, ax.get_ylim())
    return ax.figure


def plot_hazard_ratios(frame: pd.DataFrame, ci_prob: float) -> Any:
    figure, (ax,) = _grid(1, height=1.1 + 0.3 * len(frame))
    rows, median = np.arange(len(frame)), frame["median"]
    ax.errorbar(median, rows, xerr=[median - frame["lower"], frame["upper"] - median], fmt="o")
    ax.axvline(1, color="grey", lw=1)
    labels = [
        _text(f"{cause}: {term}" + f", per {step:.3g}" * (step != 1))
        for (cause, term), step in zip(frame.index, frame["per"].tolist(), strict=True)
    ]
    ax.set_yticks(rows, labels)
    ax.set(xscale="log", ylim=(len(frame) - 0.5, -0.5))
    ax.set_xlabel(f"hazard ratio, with {100 * ci_prob:g}% interval")
    _log_ticks(ax.xaxis, ax.get_xlim())
    if _given_axes.get() is None:
        figure.set_figwidth(3.8 + 0.08 * max(map(len, labels)))
    return figure


def plot_association(frame: pd.DataFrame, label: str, reference: float, ci_prob: float) -> Any:
    style = {"xlabel": _text(label), "ylabel": f"hazard ratio against {reference:.3g}"}
    frame = frame.rename(columns={"value": "time"})
    for ax in _curves(frame, "cause", [], ci_prob, "median", yscale="log", **style):
        ax.axhline(1, color="grey", lw=1)
        _log_ticks(ax.yaxis, ax.get_ylim())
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
    _, (ax,) = _grid(1)
    for name, values in np.exp(frame - frame.max()).items():
        ax.plot(values, label=name, **({"color": "k", "lw": 2} if name == "product" else {}))
    ax.set(
        xlabel=_text(frame.index.name),
        ylabel="relative to its peak",
        title=_text(f"subject {subject}"),
    )
    return _legend(ax)


def plot_calibration(frame: pd.DataFrame, calibration: pd.DataFrame) -> Any:
    for ax, rows in _panels(calibration, "cause", height=3.4):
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
        ax.axline((0, 0), slope=1, color="k", lw=1)
        ax.set(
            xlabel="predicted risk",
            ylabel="observed risk",
            xlim=(-top / 50, top),
            ylim=(-top / 50, top),
        )
    ax.legend(frameon=False, fontsize="small")
    return ax.figure


def _by_window(frame: pd.DataFrame, x: str, y: str) -> Iterator[tuple[Any, pd.DataFrame]]:
    """Draw a panel for each cause, with a line for each landmark and horizon."""
    for ax, rows in _panels(frame, "cause", height=3.4):
        for window, part in rows.groupby(["landmark", "horizon"], sort=False):
            ax.plot(part[x], part[y], label=_window(window))
        ax.set(xlabel=x.replace("_", " "), ylabel=y.replace("_", " "))
        yield ax, rows
    _legend(ax)


def _window(times: Any) -> str:
    labels = (time if isinstance(time, str) else f"{time:g}" for time in times)
    return _text(" to ".join(dict.fromkeys(labels)))


def plot_calibration_curve(frame: pd.DataFrame) -> Any:
    for ax, _ in _by_window(frame, "predicted", "observed"):
        ax.axline((0, 0), slope=1, color="k", lw=1)
    return ax.figure


def plot_roc(frame: pd.DataFrame) -> Any:
    frame["1 - specificity"] = 1 - frame["specificity"]
    for ax, _ in _by_window(frame, "1 - specificity", "sensitivity"):
        ax.plot([0, 1], [0, 1], color="k", lw=1)
    return ax.figure


def plot_net_benefit(frame: pd.DataFrame) -> Any:
    for ax, rows in _by_window(frame, "threshold", "net_benefit"):
        for i, (_, part) in enumerate(rows.groupby(["landmark", "horizon"], sort=False)):
            label = None if i else "treat all"
            ax.plot(part["threshold"], part["treat_all"], "--", color=f"C{i}", lw=1, label=label)
        ax.axhline(0, color="k", lw=1, label="treat none")
        top = max(rows["net_benefit"].max(), 1e-3)
        ax.set_ylim(-0.2 * top, 1.1 * top)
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
    return _legend(ax, 0.95)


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
    _, axes = _grid(columns * len(predictions), columns, 2.5, sharex=True, sharey="col")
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
            top = max(
                r["upper"][r["cause"].isin(design.causes)].max() for r, _ in predictions.values()
            )
            row[-1].set(ylim=(0, min(1.05 * top, 1) or 1), ylabel="cumulative incidence")
        for ax in row:
            ax.axvline(start, color="k", ls=":", lw=1)
    for ax in axes[-columns:]:
        ax.set_xlabel(_text(design.names.time))
    points = [
        Line2D([], [], ls="", marker="o", ms=4, color="k", label="value used"),
        Line2D([], [], ls="", marker="o", ms=4, color="darkgrey", mfc="none", label="later value"),
    ]
    landmark = Line2D([], [], color="k", ls=":", lw=1, label="landmark")
    return _legend(axes[-1], 0.95, [*points * bool(design.markers), landmark])
