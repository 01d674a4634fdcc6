"""A maximum likelihood estimate, as users see it."""

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from .._errors import SpecificationError
from .._inference.maximum import Maximum
from .._inference.posterior import Posterior
from .._typing import Floats
from .answers import DRAWS, Answers

if TYPE_CHECKING:
    from .model import JointModel


class MaximumLikelihood(Answers):
    """The result of `JointModel.maximize`.

    It predicts, contrasts and scores as a `Fit` does, from draws of the normal approximation to the
    estimate's distribution (Mandel, 2013). That is on the log scale for an sd, and likewise for
    other bounded parameters. A `mean` is then over those draws, and not at the estimate itself.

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

    def __init__(self, model: "JointModel", found: Maximum) -> None:  # noqa: UP037
        self.model, self._found = model, found
        self.params, self.standard_errors = found.params, found.standard_errors
        self.covariance, self.log_likelihood = found.covariance, found.log_likelihood
        self.converged, self.report = found.converged, found.report
        self.integration = found.integration

    @cached_property
    def _posteriors(self) -> tuple[list[Posterior], Floats]:
        if not self.converged:
            raise SpecificationError(
                f"The estimate has no normal approximation. {self.report} Use `model.fit()`."
            )
        return [self._found.approximation(DRAWS)], np.ones(1)

    def summary(self, ci_prob: float = 0.95) -> pd.DataFrame:
        """Return estimates, standard errors, Wald intervals, z and two-sided p-values."""
        estimate, se = self.params, self.standard_errors
        margin = ndtri((1 + ci_prob) / 2) * se
        z = (estimate / se).where(estimate.index.isin(self._found.tested))
        columns = {"lower": estimate - margin, "upper": estimate + margin, "z": z}
        return pd.DataFrame({"estimate": estimate, "se": se, **columns, "p": 2 * ndtr(-z.abs())})

    def __repr__(self) -> str:
        head = f"Maximum likelihood: log-likelihood {self.log_likelihood:.3f}. {self.report}"
        return f"{head}\n{self.summary().to_string(float_format='{:.4g}'.format, na_rep='')}"
