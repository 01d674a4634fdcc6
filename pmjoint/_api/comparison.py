"""Compares two fits of one model."""

from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from .._errors import SpecificationError
from .._inference.accuracy import TOLERANCE
from .._storage.files import describe, used_tables
from .fit import Fit
from .model import JointModel


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The result of `compare_formulations`.

    Attributes
    ----------
    parameters : DataFrame
        Both means and sds, and the second mean less the first, in posterior sds (`difference_sd`)
        and in Monte Carlo standard errors (`difference_mcse`).
    fits : DataFrame
        Each fit's time, lowest bulk ESS, ESS a second, largest R-hat and divergences.
    agree : bool
    verdict : str
    """

    parameters: pd.DataFrame
    fits: pd.DataFrame
    agree: bool
    verdict: str
    _draws: dict[str, Any]
    _main_rows: list[str]

    def plot(self, rows: list[str] | None = None, ax: Any = None) -> Any:
        """Overlay the posteriors of `rows`, by default all but the baselines' coefficients."""
        from .._report.plots import axes, estimates

        chosen = self._main_rows[:48] if rows is None else rows
        with axes.drawing_on(ax):
            return estimates.posteriors(
                {label: draws[chosen] for label, draws in self._draws.items()}
            )

    def __repr__(self) -> str:
        tables = [t.to_string(float_format="{:.4g}".format) for t in (self.fits, self.parameters)]
        return "\n\n".join([self.verdict, *tables])

    def _repr_html_(self) -> str:
        tables = [t.to_html(float_format="{:.4g}".format) for t in (self.fits, self.parameters)]
        return f"<p>{escape(self.verdict)}</p>" + "".join(tables)


def _refuse_different(a: JointModel, b: JointModel) -> None:
    specs = [
        (dict(m.markers), dict(m.hazards), dict(m.priors), m.random_effects, m.parameters)
        for m in (a, b)
    ]
    is_delayed = a._design.names.entry or a._design.names.start
    if specs[0] != specs[1] or (is_delayed and a.population != b.population):
        raise SpecificationError(
            "These fits are of different models. Compare those by `fit.loo()`."
        )
    if not (a._bound.has_study and b._bound.has_study):
        same = describe(a._bound) == describe(b._bound)
    else:
        ours, theirs = used_tables(a._bound), used_tables(b._bound)
        same = len(ours) == len(theirs) and all(map(pd.DataFrame.equals, ours, theirs, strict=True))
    if not same:
        raise SpecificationError("These fits are of different data, so they cannot be compared.")


def compare_formulations(a: Fit, b: Fit) -> Comparison:
    """Compare two fits of the same model and data, usually one marginal and one sampled."""
    from arviz_stats.base import array_stats

    _refuse_different(a.model, b.model)
    labels = (a.formulation, b.formulation) if a.formulation != b.formulation else ("a", "b")
    fits, rows = dict(zip(labels, (a, b), strict=True)), a.model.parameters
    draws = {
        k: pd.DataFrame(fit._params.reshape(-1, len(rows)), columns=rows) for k, fit in fits.items()
    }
    means, sds = (
        pd.DataFrame({k: getattr(d, f)() for k, d in draws.items()}) for f in ("mean", "std")
    )
    errors = [array_stats.mcse(fit._params, chain_axis=0, draw_axis=1) for fit in (a, b)]
    difference = means[labels[1]] - means[labels[0]]
    in_sds, in_errors = difference / np.sqrt((sds**2).mean(axis=1)), difference / np.hypot(*errors)
    parameters = pd.concat([means.add_prefix("mean_"), sds.add_prefix("sd_")], axis=1)
    parameters = parameters.assign(difference_sd=in_sds, difference_mcse=in_errors)
    table = pd.DataFrame([_performance(fit) for fit in (a, b)], list(labels))

    # A difference counts if it is beyond both chance and the integration's error.
    differs = (in_errors.abs() > ndtri(1 - 0.001 / len(rows))) & (in_sds.abs() > 2 * TOLERANCE)
    worst = (in_sds[differs] if differs.any() else in_sds).abs().idxmax()
    largest = (
        f"{abs(in_sds[worst]):.2f} sd ({abs(in_errors[worst]):.1f} Monte Carlo errors), in {worst}"
    )
    if failed := [label for label, fit in fits.items() if fit.problems]:
        verdict = f"No verdict, since the checks failed for {' and '.join(failed)}; "
        verdict += f"the largest difference is {largest}."
    elif differs.any():
        verdict = f"The fits disagree by more than chance explains: by {largest}."
    else:
        verdict = f"The fits agree: the largest difference is {largest}."
    main = np.delete(np.array(rows, object), a.model._design.baseline_coefficients).tolist()
    return Comparison(parameters, table, not failed and not differs.any(), verdict, draws, main)


def _performance(fit: Fit) -> dict[str, float]:
    diagnostics, seconds = (
        fit._posterior.diagnostics,
        fit._tree.attrs.get("sampling_seconds", np.nan),
    )
    ess = diagnostics.ess.min()
    return {
        "seconds": seconds,
        "ess_bulk": ess,
        "ess_per_second": ess / seconds,
        "r_hat": diagnostics.rhat.max(),
        "divergences": diagnostics.divergences,
    }
