"""Simulation from a specification alone."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from .._data import columns as col
from .._data.times import read_time_list
from .._errors import check_count
from .._model.measurement import response_columns
from .._model.specification import read_specification
from .._simulate import schedule
from .._spec.effects import Discrete, LatentClasses
from .._spec.hazard import Hazard
from .._spec.marker import Marker
from .._terms.families import FAMILIES
from .._typing import Seed
from .model import JointModel
from .study import Study


def simulate_study(
    markers: Mapping[str, Marker | str],
    hazards: Mapping[Any, Hazard | str],
    params: Mapping[str, float],
    *,
    subjects: int | pd.DataFrame,
    visits: Any,
    censoring: Any,
    time: str = "time",
    entry: str | None = None,
    random_effects: str | Discrete | LatentClasses = "normal",
    population: str = "entrants",
    random_seed: Seed = None,
) -> Study:
    """Simulate a study from a specification alone, with no data to start from.

    The result has the columns "id", `time`, "follow_up" and "status", in which "censored" is
    the label for no event. An ordinal marker's levels are 0, 1, and so on.

    Parameters
    ----------
    subjects : int or DataFrame
        The number of subjects, or their covariates.
    visits : list of times
    censoring : float, (low, high) or array
        A time for all, a uniform range, or a time for each subject.
    entry : str, optional
        The column of `subjects` with their times of entry.
    random_effects, population
        As for `JointModel`.
    """
    rng, times = np.random.default_rng(random_seed), read_time_list(visits)
    if col.is_table(subjects):
        subjects = (
            subjects if isinstance(subjects, pd.DataFrame) else col.tidy(subjects, "subjects")
        )
    else:
        check_count("subjects", subjects, 1, schedule.MAX_SUBJECTS)
        subjects = pd.DataFrame(index=range(subjects))
    table = subjects if "id" in subjects else subjects.assign(id=range(1, len(subjects) + 1))
    # A stand-in study gives the formulas their levels, and splines their knots.
    longest = max(float(np.max(censoring)), times[-1])
    frame = pd.DataFrame({"id": np.resize(table["id"], max(len(table), 50) * len(times))})
    frame[time] = np.repeat(times, len(frame) // len(times))
    for name, spec in read_specification(markers, hazards, random_effects).markers.items():
        levels = 1 + sum(key.startswith(f"{name}_cutpoints[") for key in dict(params))
        value = np.arange(len(frame)) % levels if levels > 1 else FAMILIES[spec.family].example
        frame[response_columns(spec)] = np.reshape(value, (-1, 1)) * np.ones((len(frame), 1))
    names = {
        "id": "id",
        "time": time,
        "follow_up": "follow_up",
        "status": "status",
        "censored": "censored",
    }
    stand_in = Study(
        frame, table.assign(follow_up=longest, status="censored"), entry=entry, **names
    )
    model = JointModel(
        stand_in, markers, hazards, random_effects=random_effects, population=population
    )
    return model.simulate(params, rng, subjects=table, visits=times, censoring=censoring)
