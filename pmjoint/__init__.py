"""Bayesian joint models of repeated markers and competing-risk events."""

from . import datasets
from ._api.combination import Combination, pool, stack
from ._api.comparison import Comparison, compare_formulations
from ._api.fit import Fit
from ._api.loading import load
from ._api.maximum import MaximumLikelihood
from ._api.model import JointModel
from ._api.simulation import simulate_study
from ._api.study import Study
from ._api.validation import cross_validate
from ._check.measures import Scores
from ._check.predictive import PredictiveCheck
from ._errors import ConvergenceWarning, DataError, SpecificationError
from ._quadrature.rules import GaussHermite, MonteCarlo, QuasiMonteCarlo
from ._report.table import Table
from ._spec.assume import Assume
from ._spec.effects import Discrete, LatentClasses
from ._spec.hazard import Hazard
from ._spec.marker import Marker
from ._spec.prior import Prior

__version__ = "0.3.0"

__all__ = [
    "Assume",
    "Combination",
    "Comparison",
    "ConvergenceWarning",
    "DataError",
    "Discrete",
    "Fit",
    "GaussHermite",
    "Hazard",
    "JointModel",
    "LatentClasses",
    "Marker",
    "MaximumLikelihood",
    "MonteCarlo",
    "PredictiveCheck",
    "Prior",
    "QuasiMonteCarlo",
    "Scores",
    "SpecificationError",
    "Study",
    "Table",
    "compare_formulations",
    "cross_validate",
    "datasets",
    "load",
    "pool",
    "simulate_study",
    "stack",
]
