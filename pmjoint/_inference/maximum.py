"""Maximum likelihood."""

import json
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from .._errors import ConvergenceWarning, few
from .._model.priors import Priors
from .._progress import stage
from .._quadrature.rules import Integration, encode, pointwise_rule
from .._threads import CORES
from .accuracy import TOLERANCE, Quadrature
from .baseline_check import describe_refit, knots_for_fit
from .bound import BoundModel
from .laplace import Laplace, describe_rivals
from .mode import Mode
from .pointwise import Pointwise
from .posterior import Posterior
from .shifts import at_maximum
from .space import Space

_TOLERANCE = 0.005  # standard errors from the maximum


@dataclass(frozen=True, eq=False)
class Maximum:
    """What `MaximumLikelihood` shows, and the normal approximation that it predicts from."""

    model: BoundModel  # with more knots than the one that was given, if a baseline needed them
    params: pd.Series
    standard_errors: pd.Series
    covariance: pd.DataFrame
    log_likelihood: float
    converged: bool
    report: str
    integration: Integration
    tested: list[str]  # zero is no hypothesis for a scale or a baseline
    space: Space
    mode: Mode

    def approximation(self, draws: int) -> Posterior:
        """Draw from the normal on the unbounded scale, in mirrored pairs."""
        z = np.random.default_rng(0).standard_normal((draws // 2, self.mode.root.shape[1]))
        points = np.tile(self.mode.x, (draws, 1))
        points[:, self.mode.free] += np.r_[z, -z] @ self.mode.root.T
        params = np.array([self.space.at(x).params for x in points])
        record = {"integration": json.dumps(encode(self.integration))}
        return Posterior(self.model, params[None], record)


def maximize(model: BoundModel, integration: Integration | None) -> Maximum:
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
    return Maximum(
        model,
        pd.Series(params[kept], rows[kept], name="estimate"),
        pd.Series(errors[kept], rows[kept], name="se"),
        pd.DataFrame(covariance[np.ix_(kept, kept)], rows[kept], rows[kept]),
        float(total),
        converged,
        report,
        quadrature.integration,
        rows[tested].tolist(),
        space,
        mode,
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
