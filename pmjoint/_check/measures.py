"""The table of scores, and the further measures that a validation reports."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import expit, logit

from .._errors import SpecificationError
from .._report.table import Table
from .._typing import Floats
from .windows import Window, wilson

_KEYS = ["cause", "landmark", "horizon"]
_FEWEST_HORIZONS = 4


class Scores(Table):
    """Scores by cause. `plot()` draws the calibration.

    Every measure is weighted for censoring, and its interval holds the predictions fixed.
    """

    _metadata = ["_picture", "_extras", "_calibration", "_windows", "_z"]  # noqa: RUF012
    _calibration: pd.DataFrame
    _windows: list[Window]

    @classmethod
    def of_windows(
        cls, frame: pd.DataFrame, calibration: pd.DataFrame, windows: list[Window], z: float
    ) -> Self:
        scores = cls.of(frame, "scores.calibration", calibration=calibration)
        scores._calibration, scores._windows, scores._z = calibration, windows, z
        return scores

    def _each(self) -> Iterator[tuple[dict[str, Any], Floats, Floats, Floats]]:
        """Yield each row's keys, with its subjects' risks, outcomes and weights, which sum to 1."""
        for window in self._windows:
            weights = window.weights()
            for k in range(len(window.names)):
                yield (
                    window.keys(k),
                    window.aligned[:, k],
                    window.is_case[k],
                    weights / weights.sum(),
                )

    def _interval(self, name: str, estimate: float, error: float) -> dict[str, float]:
        margin = self._z * error
        return {
            name: estimate,
            f"{name}_lower": estimate - margin,
            f"{name}_upper": estimate + margin,
        }

    @property
    def calibration(self) -> pd.DataFrame:
        """The `predicted` and `observed` risk in groups of subjects with similar predictions."""
        return pd.DataFrame(self._calibration)

    def calibration_slope(self) -> pd.DataFrame:
        """Return the `slope` of a logistic regression on the logit of the risk, and `intercept`.

        The intercept is that with the slope held at 1. A calibrated model has 1 and 0.
        """
        rows = []
        for keys, risk, is_case, weights in self._each():
            x = logit(np.clip(risk, 1e-9, 1 - 1e-9))
            slope = _logistic(np.c_[np.ones(len(x)), x], 0 * x, is_case, weights)
            level = _logistic(np.ones((len(x), 1)), x, is_case, weights)
            rows.append(
                keys | self._interval("slope", *slope) | self._interval("intercept", *level)
            )
        return pd.DataFrame(rows).set_index("cause")

    def calibration_curve(self) -> Table:
        """Return the `observed` risk against the `predicted`, smoothed over similar ranks.

        `lower` and `upper` are its interval at each point.
        """
        frames, places = [], np.linspace(0.02, 0.98, 49)
        for keys, risk, is_case, weights in self._each():
            ranks = pd.Series(risk).rank(pct=True).to_numpy()
            width = 0.35 * len(risk) ** -0.2
            near = np.exp(-0.5 * ((ranks - places[:, None]) / width) ** 2) * weights
            near /= near.sum(axis=1, keepdims=True)
            observed = wilson(np.minimum(near @ is_case, 1), 1 / (near**2).sum(axis=1), self._z)
            frames.append(pd.DataFrame(keys | {"predicted": near @ risk} | observed))
        return Table.of(pd.concat(frames, ignore_index=True), "scores.calibration_curve")

    def roc(self, cutoffs: Sequence[float] | None = None) -> Table:
        """Return the `sensitivity`, `specificity`, `ppv` and `npv` of calling risks above a cutoff.

        By default the cutoffs are the risks themselves, or 500 of their quantiles.
        """
        frames = []
        for keys, risk, is_case, weights in self._each():
            at = np.r_[0, np.unique(np.quantile(risk, np.linspace(0, 1, 500), method="lower"))]
            at = at if cutoffs is None else _probabilities(cutoffs)
            true, false = (_above(risk, weights * side, at) for side in (is_case, 1 - is_case))
            cases, controls = weights @ is_case, weights @ (1 - is_case)
            with np.errstate(all="ignore"):
                rates = {"sensitivity": true / cases, "specificity": 1 - false / controls}
                negative = np.where(at < risk.min(), np.nan, 1 - true - false)
                rates |= {"ppv": true / (true + false), "npv": (controls - false) / negative}
            frames.append(pd.DataFrame(keys | {"cutoff": at} | rates))
        return Table.of(pd.concat(frames, ignore_index=True), "scores.roc")

    def net_benefit(self, thresholds: Sequence[float] | None = None) -> Table:
        """Return the `net_benefit` of treating risks above each threshold, and of `treat_all`."""
        frames = []
        for keys, risk, is_case, weights in self._each():
            at = np.linspace(0, min(np.quantile(risk, 0.98), 0.9), 51)[1:]
            at = at if thresholds is None else _probabilities(thresholds)
            true, false = (_above(risk, weights * side, at) for side in (is_case, 1 - is_case))
            odds, share = at / (1 - at), weights @ is_case
            gains = {"net_benefit": true - false * odds, "treat_all": share - (1 - share) * odds}
            frames.append(pd.DataFrame(keys | {"threshold": at} | gains))
        return Table.of(pd.concat(frames, ignore_index=True), "scores.net_benefit")

    def integrated_brier(self) -> pd.DataFrame:
        """Average the Brier score from each landmark to its last horizon, by trapezoids."""
        rows = []
        for (cause, landmark), own in self.groupby(["cause", "landmark"], sort=False):
            if len(own) < _FEWEST_HORIZONS or isinstance(landmark, str):
                raise SpecificationError(
                    f"Score one time as the landmark with {_FEWEST_HORIZONS} or more horizons, as "
                    "in `score(landmark=2, horizon=np.linspace(2.5, 8, 12))`."
                )
            times = np.r_[landmark, own["horizon"]]
            means = {
                name: np.trapezoid(np.r_[0, own[name]], times) / np.ptp(times)
                for name in ("brier", "brier_null")
            }
            rows.append(dict(zip(_KEYS, (cause, landmark, times[-1]), strict=True)) | means)
        return pd.DataFrame(rows).set_index("cause")

    def difference(self, other: Scores) -> pd.DataFrame:
        """Return this model's `auc` and `brier` less those of an `other`, on the same subjects.

        Both take this one's weights for censoring, and the bootstrap resamples them in pairs.
        """
        rows = []
        for ours, theirs in zip(*_matched([self, other]), strict=True):

            def change(counts: Floats, pair: tuple[Window, ...] = (ours, theirs)) -> Floats:
                weights = pair[0].weights(counts)
                return pair[0].estimates(weights)[:, :2] - pair[1].estimates(weights)[:, :2]

            estimate, error = ours.bootstrap(change)
            for k in range(len(ours.names)):
                auc, brier = map(
                    self._interval, ("auc", "brier"), estimate[k], error[k], strict=True
                )
                rows.append(ours.keys(k) | auc | brier)
        return pd.DataFrame(rows).set_index("cause")

    @staticmethod
    def stacking_weights(scores: Sequence[Scores]) -> Floats:
        """Return the weights under which the models' mean risk has the least total Brier score."""
        products = np.zeros((len(scores),) * 2)
        for windows in zip(*_matched(scores), strict=True):
            size, weights = len(windows[0].names), windows[0].weights()
            errors = np.array([(w.risk - w.is_case.T)[:, :size] for w in windows])
            products += np.einsum("asc,bsc,s->ab", errors, errors, weights / weights.sum())
        products /= products.max()
        found = minimize(
            lambda w: (w @ products @ w, 2 * products @ w),
            np.full(len(scores), 1 / len(scores)),
            jac=True,
            bounds=[(0, 1)] * len(scores),
            constraints={"type": "eq", "fun": lambda w: w.sum() - 1},
            tol=1e-14,
        )
        return np.maximum(found.x, 0) / np.maximum(found.x, 0).sum()


def _matched(scores: Sequence[Scores]) -> list[list[Window]]:
    every = [each._windows if isinstance(each, Scores) else [] for each in scores]
    for own in every:
        keys = [[w.predictions[:3] for w in each] for each in (own, every[0])]
        if (
            not own
            or keys[0] != keys[1]
            or not all(map(Window.has_subjects_of, own, every[0], strict=True))
        ):
            raise SpecificationError(
                "These must be whole tables of scores, of the same subjects, causes and times."
            )
    return every


def _probabilities(values: Sequence[float]) -> Floats:
    found = np.atleast_1d(np.asarray(values, float))
    if not ((found >= 0) & (found < 1)).all():
        raise SpecificationError("A cutoff or a threshold is a risk, from 0 to below 1.")
    return found


def _above(risk: Floats, weights: Floats, cutoffs: Floats) -> Floats:
    """Add up the weights of the risks above each cutoff."""
    order = np.argsort(risk)
    totals = np.r_[weights[order][::-1].cumsum()[::-1], 0]
    return totals[np.searchsorted(risk[order], cutoffs, "right")]


def _logistic(x: Floats, offset: Floats, y: Floats, weights: Floats) -> tuple[float, float]:
    """Return the last coefficient of a weighted logistic regression, and its sandwich error."""
    if not 0 < weights @ y < 1 - 1e-12 or np.linalg.matrix_rank(x) < x.shape[1]:
        return np.nan, np.nan

    def loss(coef: Floats) -> tuple[Any, Floats]:
        u = x @ coef + offset
        return weights @ (np.logaddexp(0, u) - y * u), (weights * (expit(u) - y)) @ x

    coef = minimize(loss, np.zeros(x.shape[1]), jac=True, tol=1e-9).x
    p = expit(x @ coef + offset)
    influence = np.linalg.pinv(x.T * (weights * p * (1 - p)) @ x) @ (x.T * weights * (y - p))
    return float(coef[-1]), float(np.linalg.norm(influence[-1]))
