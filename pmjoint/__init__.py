"""Bayesian joint models of repeated markers and competing-risk events."""

from ._imports import quickly as _quickly

with _quickly():
    from . import datasets
    from ._data.study import Study
    from ._errors import ConvergenceWarning, DataError, SpecificationError
    from ._fit import Fit
    from ._inference.maximum import MaximumLikelihood
    from ._integration import GaussHermite, MonteCarlo, QuasiMonteCarlo
    from ._model import JointModel
    from ._results.comparison import Comparison, compare_formulations
    from ._results.predictive import PredictiveCheck
    from ._results.scores import Scores
    from ._results.simulation import simulate_study
    from ._results.storage import load
    from ._results.table import Table
    from ._results.validation import cross_validate
    from ._spec import Discrete, Hazard, Marker, Prior

__version__ = "0.2.0"

__all__ = [
    "Comparison",
    "ConvergenceWarning",
    "DataError",
    "Discrete",
    "Fit",
    "GaussHermite",
    "Hazard",
    "JointModel",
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
    "simulate_study",
]
