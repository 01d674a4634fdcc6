"""Maximum likelihood."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from .._errors import ConvergenceWarning, few
from .._model.priors import Priors
from .._progress import stage
from .._quadrature.rules import Integration, pointwise_rule
from .._threads import CORES
from .accuracy import TOLERANCE, Quadrature
from .baseline_check import describe_refit, knots_for_fit
from .bound import BoundModel
from .laplace import Laplace, describe_rivals
from .pointwise import Pointwise
from .shifts import at_maximum

_TOLERANCE = 0.005  # standard errors from the maximum


@dataclass(frozen=True, eq=False, repr=False)
class MaximumLikelihood:
    """The result of `JointModel.maximize`.

    Attributes
    ----------
    params, standard_errors : Series
        Keyed like the rows of `Fit.summary`. A smoothing scale has no standard error.
    covariance : DataFrame
    log_likelihood : float
        The total, with every constant and without any penalty.
    converged : bool
    report : str
        How close to the maximum the search ended, and what went wrong if anything did.
    integration : GaussHermite or QuasiMonteCarlo
    model : JointModel
        The model that `params` belong to. It has more knots than the one that was maximised if a
        baseline needed them, and `report` then says so.
    """

    params: pd.Series
    standard_errors: pd.Series
    covariance: pd.DataFrame
    log_likelihood: float
    converged: bool
    report: str
    integration: Integration
    model: Any
    _tested: list[str]  # zero is no hypothesis for a scale or a baseline

    def summary(self, ci_prob: float = 0.95) -> pd.DataFrame:
        """Return estimates, standard errors, Wald intervals, z and two-sided p-values."""
        estimate, se = self.params, self.standard_errors
        margin = ndtri((1 + ci_prob) / 2) * se
        z = (estimate / se).where(estimate.index.isin(self._tested))
        columns = {"lower": estimate - margin, "upper": estimate + margin, "z": z}
        return pd.DataFrame({"estimate": estimate, "se": se, **columns, "p": 2 * ndtr(-z.abs())})

    def __repr__(self) -> str:
        head = f"Maximum likelihood: log-likelihood {self.log_likelihood:.3f}. {self.report}"
        return f"{head}\n{self.summary().to_string(float_format='{:.4g}'.format, na_rep='')}"


def maximize(
    model: BoundModel, integration: Integration | None, as_public: Callable[[BoundModel], Any]
) -> MaximumLikelihood:
    """`as_public` gives the result's `model`, from this one or from one with more knots."""
    laplace = _first_search(model, integration)
    while knots := knots_for_fit(laplace, model.priors):
        model = model.with_knots_of_fit(knots)
        laplace = _first_search(model, integration)
    records, design = model.records, model.design
    stage("Maximising the likelihood")
    changes: dict[str, Any] = {
        "space": laplace.space.penalties_only(design),
        "tolerance": _TOLERANCE,
    }
    # Without the priors, another of a mixture's modes may be the highest.
    starts = laplace.modes if records.is_mixture and len(laplace.modes) > 1 else [laplace.mode]
    peaks = [laplace.moved(mode=mode, **changes) for mode in starts]
    laplace = max(peaks, key=lambda each: each.density(each.mode.x)[0]) if peaks[1:] else peaks[0]
    shift = 0.0
    if laplace.mode.is_peak and not _flat(laplace):
        laplace, shift = _check_integration(laplace)
    space, quadrature, mode = laplace.space, laplace.quadrature, laplace.mode
    params, covariance, likelihood = laplace.params, laplace.covariance, quadrature.likelihood
    if integration is None:
        first = pointwise_rule(likelihood.rank)
        total = Pointwise(records, likelihood, first, params[None]).log_likelihood(params).sum()
    else:
        total = likelihood.pointwise(params, quadrature.rule).sum()
    rows = np.array(design.layout.rows, object)
    kept = ~np.isin(rows, [design.coordinates[i][1] for i in np.flatnonzero(space.unused)])
    correlations = design.layout.variables.get("re_corr")
    tested = [*design.regression_coefficients, *(correlations.positions if correlations else ())]
    errors = np.sqrt(np.where(np.diag(covariance) > 0, np.diag(covariance), np.nan))

    flat = [design.coordinates[i][1] for i in _flat(laplace)]
    converged = mode.is_peak and mode.distance < 10 * _TOLERANCE and not flat and shift <= TOLERANCE
    report = f"{'Converged' if converged else 'Not converged'} after {mode.evaluations} evaluations"
    report += f" of the final rule, {mode.distance:.1g} standard errors from the maximum."
    if flat:
        report += (
            f" The likelihood is flat in {few(flat)}, as at a boundary. Simplify, or use fit()."
        )
    elif not mode.is_peak:
        report += " The curvature is not that of a maximum."
    if not shift <= TOLERANCE:
        report += f" A finer integration would move an estimate by {shift:.2f} standard errors."
    if laplace.rivals:
        report += f" {describe_rivals(laplace.rivals)}"
    doubts = [text for marker in design.markers.values() for text in marker.outliers]
    if design.refitted:
        report += f" {describe_refit(design)}"
    report = " ".join([report, *doubts])
    if not converged or laplace.rivals or doubts:
        warnings.warn(report, ConvergenceWarning, stacklevel=4)
    return MaximumLikelihood(
        pd.Series(params[kept], rows[kept], name="estimate"),
        pd.Series(errors[kept], rows[kept], name="se"),
        pd.DataFrame(covariance[np.ix_(kept, kept)], rows[kept], rows[kept]),
        float(total),
        converged,
        report,
        quadrature.integration,
        as_public(model),
        rows[tested].tolist(),
    )


def _first_search(model: BoundModel, integration: Integration | None) -> Laplace:
    """Search under the default priors, which keep away from flat and steep regions."""
    model.design.refuse_unidentified()
    fixed = {key: value for key, value in model.given_priors.items() if isinstance(value, float)}
    priors, quadrature = (
        Priors.resolve(model.design, fixed),
        Quadrature.first(model.records, integration),
    )
    laplace = Laplace.find(quadrature, priors, 1.0, CORES).refine_quadrature(1)
    # A large study was searched on a sample of its subjects.
    return replace(laplace, quadrature=laplace.reference.on(model.records), correction=None)


def _flat(laplace: Laplace) -> list[int]:
    # One unit of x is a prior sd, or a factor of e. A far larger error means a flat likelihood.
    return np.flatnonzero(np.diag(laplace.mode.covariance) > 100).tolist()


def _check_integration(laplace: Laplace) -> tuple[Laplace, float]:
    """Refine the rules at the maximum itself, and return how far finer ones would move it."""
    while True:
        quadrature = laplace.quadrature
        shift = at_maximum(quadrature, laplace.params, laplace.covariance, CORES)
        if (finer := quadrature.refine(*shift.steps)) == quadrature:
            return laplace, shift.both
        laplace = laplace.moved(quadrature=finer)
