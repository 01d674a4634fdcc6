"""Subjects' chances of each latent class, or of each support point of discrete effects."""

import numpy as np
import pandas as pd

from .._data.cohort import LATENT_CLASS
from .._errors import SpecificationError
from .._typing import Floats
from . import quantities
from .evaluator import Evaluator, evaluate_together
from .known import Known
from .past import Draws


def class_probabilities(known: Known, draws: Floats) -> pd.DataFrame:
    """Return their means over the draws, with a row for each subject."""
    design = known.design
    if design.membership is not None:
        name, count = LATENT_CLASS, design.membership.k
    elif design.effects.q and not design.effects.is_continuous:
        name, count = "point", Draws(design, draws[:1]).support[1].shape[1]
    else:
        raise SpecificationError("Only a model with LatentClasses or Discrete effects has classes.")
    evaluator = Evaluator(known, quantities.classes(count), known.landmark[:, None], draws)
    means = evaluate_together([evaluator], lambda _, values: values[:, :, 0].mean(axis=-1))
    return pd.DataFrame(np.concatenate(means), known.records.cohort.ids).rename_axis(columns=name)
