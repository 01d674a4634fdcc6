"""Maximum likelihood."""

import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from .._errors import ConvergenceWarning, few
from .._integration import Integration, at_least
from .._likelihood import Records
from .._threads import CORES
from .accuracy import Setting
from .bearings import search, settle
from .priors import Priors
from .space import Space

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
    """

    params: pd.Series
    standard_errors: pd.Series
    covariance: pd.DataFrame
    log_likelihood: float
    converged: bool
    report: str
    integration: Integration

    def summary(self, ci_prob: float = 0.95) -> pd.DataFrame:
        """Return estimates, standard errors, Wald intervals, z and two-sided p-values."""
        estimate, se = self.params, self.standard_errors
        margin = ndtri((1 + ci_prob) / 2) * se
        # Zero is no hypothesis for a scale or a baseline.
        z = (estimate / se).where(estimate.index.str.contains(r"_coef\[|^re_corr\["))
        columns = {"lower": estimate - margin, "upper": estimate + margin, "z": z}
        return pd.DataFrame({"estimate": estimate, "se": se, **columns, "p": 2 * ndtr(-z.abs())})

    def __repr__(self) -> str:
        head = f"Maximum likelihood: log-likelihood {self.log_likelihood:.3f}. {self.report}"
        return f"{head}\n{self.summary().to_string(float_format='{:.4g}'.format, na_rep='')}"


def maximize(records: Records, integration: Integration | None) -> MaximumLikelihood:
    design = records.design
    design.refuse_unidentified()
    priors, setting = Priors.resolve(design, {}), Setting.first(records, integration)
    # The default priors keep the first search away from flat and steep regions.
    setting, mode = settle(setting, Space(design, priors), 1.0, 0, CORES)
    space, setting = Space(design, priors, penalties_only=True), setting.on(records)
    mode = search(setting, space, _TOLERANCE, CORES, mode)

    params, jacobian = space.at(mode.x).params, space.jacobian(mode.x)
    covariance = jacobian @ mode.covariance @ jacobian.T
    likelihood = setting.likelihood
    final = integration or at_least(setting.integration, likelihood.rank)
    total = float(likelihood.pointwise(params, likelihood.rule(final)).sum())
    rows = np.array(design.layout.rows, object)
    kept = ~np.isin(rows, [design.coordinates[i][1] for i in np.flatnonzero(space.unused)])
    errors = np.sqrt(np.where(np.diag(covariance) > 0, np.diag(covariance), np.nan))

    # One unit of x is a prior sd, or a factor of e. A far larger error means a flat likelihood.
    flat = [design.coordinates[i][1] for i in np.flatnonzero(np.diag(mode.covariance) > 100)]
    converged = mode.is_peak and mode.distance < 10 * _TOLERANCE and not flat
    report = f"{'Converged' if converged else 'Not converged'} after {mode.evaluations} evaluations"
    report += f" of the final rule, {mode.distance:.1g} standard errors from the maximum."
    if flat:
        report += (
            f" The likelihood is flat in {few(flat)}, as at a boundary. Simplify, or use fit()."
        )
    elif not mode.is_peak:
        report += " The curvature is not that of a maximum."
    if not converged:
        warnings.warn(report, ConvergenceWarning, stacklevel=3)
    return MaximumLikelihood(
        pd.Series(params[kept], rows[kept], name="estimate"),
        pd.Series(errors[kept], rows[kept], name="se"),
        pd.DataFrame(covariance[np.ix_(kept, kept)], rows[kept], rows[kept]),
        total,
        converged,
        report,
        setting.integration,
    )
