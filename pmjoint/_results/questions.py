"""Reads what a prediction is asked about: new subjects, their landmarks, and times."""

import difflib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from .._core.blocks import Nodes, in_every_lane
from .._core.rules import gauss_hermite, sobol
from .._data import columns as col
from .._data.cohort import Cohort
from .._data.study import among
from .._design import Design
from .._errors import DataError, SpecificationError
from .._integration import GRID_DIRECTIONS
from .._likelihood import Records
from .._terms.cause import Outcomes
from .._terms.effects import DiscreteEffects, Rule
from .._terms.marker import MarkerModel
from .._terms.measurement import Values
from .._threads import CORES, split
from .._typing import Floats

MAX_TIMES = 1_000
MAX_ROWS = 100_000_000  # of a result
TIME_NODES = 15
_CELLS = 2_000_000  # results held at once by each thread


def ask(design: Design, visits: Any, subjects: Any, landmark: Any) -> Records:
    """Read new subjects as they stood at their landmarks: by default, their last visits."""
    names = design.names
    if isinstance(visits, pd.DataFrame) and visits.empty and subjects is not None:
        visits = None
    if visits is None:
        if subjects is None:
            raise DataError("Give the visits, the subjects or both.")
        visits = pd.DataFrame({names.id: [], names.time: []})
    cohort = Cohort.read(visits, subjects, names)
    if landmark is None:
        landmark = np.zeros(len(cohort))
        np.maximum.at(landmark, cohort.visits.subject, cohort.visits.time)
    else:
        landmark = by_subject(cohort, landmark, "landmark")
        _refuse_earlier_events(cohort, landmark)
    return at_landmark(design, cohort, landmark)


def at_landmark(design: Design, cohort: Cohort, landmark: Floats) -> Records:
    cohort = replace(cohort, landmark=landmark)
    present = {k: m for k, m in design.markers.items() if _is_measured(m, cohort, design)}
    nothing = Values(np.empty(0, np.intp), *np.empty((4, 0)))
    values = {k: m.read(cohort) if k in present else nothing for k, m in design.markers.items()}
    return Records(
        design, cohort, Outcomes(0 * landmark, landmark, landmark, np.full(len(cohort), -1)), values
    )


def _is_measured(marker: MarkerModel, cohort: Cohort, design: Design) -> bool:
    """Say if the visits hold a marker. One may be left out, but not misspelt."""
    columns = cohort.visits.frame.columns
    absent = [name for name in marker.response.columns if col.find(name, columns) is None]
    spare = [str(c) for c in columns if c not in design.columns]
    expected = [name for other in design.markers.values() for name in other.response.columns]
    has_none = not any(col.find(name, columns) for name in expected)
    for name in absent:
        alike = difflib.get_close_matches(
            name.casefold(), [c.strip().casefold() for c in spare], cutoff=0.75
        )
        if alike or (has_none and spare):
            raise col.no_such_column(name, spare, "the visits table")
    return not absent


def _refuse_earlier_events(cohort: Cohort, landmark: Floats) -> None:
    names = cohort.names
    if not cohort.has(names.status):
        return
    status = cohort.per_subject(names.status, is_time=False, last=True, optional=True)
    ended = status.notna().to_numpy() & ~among(status, names.censored)
    if cohort.has(names.follow_up):
        ended &= ~(
            cohort.per_subject(names.follow_up, last=True, optional=True).to_numpy() > landmark
        )
    problem = f"Risks need survival to the landmark, but {names.status!r} shows an event by then"
    col.refuse(ended, cohort.ids, problem)


def by_subject(cohort: Cohort, given: Any, what: str) -> Floats:
    """Read a time for each subject from a number, a column's name, or a Series by id."""
    if isinstance(given, str):
        return cohort.per_subject(given).to_numpy()
    if isinstance(given, Mapping | pd.Series):
        series = pd.Series(given)
        if series.index.name != cohort.names.id and isinstance(series.index, pd.RangeIndex):
            raise SpecificationError(f"Index the {what} by id, or pass the name of its column.")
        values = series.reindex(cohort.ids).to_numpy(float, na_value=np.nan)
        col.refuse(
            np.isnan(values), cohort.ids, f"The {what}, which is looked up by id, is missing"
        )
    elif np.size(given) == 1:
        values = np.full(len(cohort), np.ravel(given)[0], float)
    else:
        raise SpecificationError(f"The {what} is one number, a column's name, or a Series by id.")
    return _checked(values, what)


def read_times(times: Any) -> Floats:
    try:
        values = np.unique(np.asarray(times, float))
    except (TypeError, ValueError):
        raise SpecificationError("`times` is a number or a list of them.") from None
    if not 1 <= len(values) <= MAX_TIMES:
        raise SpecificationError(f"Give 1 to {MAX_TIMES:,} times, not {len(values):,}.")
    return _checked(values, "times")


def _checked(values: Floats, what: str) -> Floats:
    if not (np.isfinite(values) & (values >= 0)).all():
        raise SpecificationError(f"The {what} must be finite, and 0 or more.")
    return values


def profiles(design: Design, covariates: pd.DataFrame | None) -> tuple[Records, pd.DataFrame]:
    """Treat each row of `covariates` as a subject at time 0 with no values."""
    frame = (
        pd.DataFrame(index=range(1)) if covariates is None else col.tidy(covariates, "covariates")
    )
    unused = [design.names.status, design.names.start]
    subjects = frame.drop(columns=unused, errors="ignore").assign(
        **{design.names.id: range(len(frame))}
    )
    return ask(design, None, subjects, 0.0), frame


def runs(subjects: int, draws: int, each: int) -> list[range]:
    """Split subjects so that `draws` of `each` results for a run stay small."""
    if subjects * each > MAX_ROWS:
        raise SpecificationError(
            f"That is over {MAX_ROWS:,} rows, the limit. Ask for fewer times or subjects."
        )
    size = int(np.clip(_CELLS // (draws * each), 16, 2048))
    return split(subjects, max(-(-subjects // size), min(CORES, subjects // 32)))


def rule(design: Design) -> Rule:
    """Return the rule for predictions. It follows from the model alone, never from the batch."""
    effects = design.effects
    if isinstance(effects, DiscreteEffects):
        return Rule(effects.nodes)
    linked = {
        c.link.marker for cause in design.causes.values() for c in cause.coefficients if c.link
    }
    directions = sum(
        len(m.effects) for name, m in design.markers.items() if name in linked or not m.is_exact
    )
    if directions > GRID_DIRECTIONS:
        points, log_weights = sobol(1024, effects.q, 0)[..., 0], np.full(1024, -np.log(1024))
    else:
        # A risk is a steep function of the first direction, so that one gets most of the nodes.
        points, log_weights = gauss_hermite((31, 7, 5, 3)[: max(directions, 1)])
        points, log_weights = (x[log_weights > -14] for x in (points, log_weights))
    nodes = Nodes(in_every_lane(points), log_weights, 1e-6, rotated=True)
    return Rule(lambda params: nodes)
