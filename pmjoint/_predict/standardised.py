"""Population curves under settings of covariates, averaged over subjects and their effects."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._data import columns as col
from .._data.cohort import LATENT_CLASS
from .._inference.diagnostics import evenly_spaced
from .._model.design import Design
from .._model.records import Records
from .._simd.lanes import WIDTH
from .._spec.assume import Assume
from .._typing import Floats, Ints
from . import assumed, quantities, trajectories
from .averaging import average
from .evaluator import Evaluator
from .known import Known
from .past import without_repeats
from .quantities import Quantity
from .rules import Rule

_TRIED = 6  # subjects, whose rules decide that of the pilot
# The error allowed in an average is this many of its posterior sds, which is the Monte Carlo error
# of a mean of 2,500 draws, or else this share of the error allowed in each subject's integral.
_OF_THE_SD, _OF_THE_INTEGRAL = 0.02, 0.2

type Key = tuple[str, str]  # a quantity, and the name of its cause, state or marker
type Curves = dict[Key, Floats]  # each of shape (draws, times)


class Setting(NamedTuple):
    """The values of some columns, as the hazards and as the markers see them."""

    hazards: Mapping[str, Any]
    markers: Mapping[str, Any]


class Population(NamedTuple):
    """A row of covariates for each subject, who is taken to be event-free at the landmark."""

    frame: pd.DataFrame
    landmark: float
    is_study: bool  # the rows are the study's own, and were not given by the user


def at_entry(records: Records) -> pd.DataFrame:
    """Return a row for each subject of a study, with the covariates as they were at entry."""
    cohort, entry, everyone = records.cohort, records.outcomes.entry, np.arange(len(records.cohort))
    columns = {
        name: cohort.values_at(cohort.covariate(name, levels), everyone, entry, False)
        for name, levels in assumed.covariates_of(records.design).items()
    }
    columns |= {group.column: cohort.group(group.column) for group in records.design.groups}
    return pd.DataFrame({cohort.names.id: cohort.ids} | columns, everyone)


def event_quantities(design: Design) -> dict[Key, Quantity]:
    """List all that a contrast says about events."""
    graph, found = design.graph, dict[Key, Quantity]()
    if not design.causes:
        return {}
    curves = {("risk", "rmst"): quantities.risks(design)}
    if not graph.is_competing and not graph.is_recurrent.all():
        curves["state", "time in state"] = quantities.states(design)
    for (label, area), own in curves.items():
        found |= {(label, each.name): each for each in own}
        found |= {(area, each.name): each._replace(is_area=True) for each in own}
    if graph.is_recurrent.any():
        found |= {("count", each.name): each for each in quantities.counts(design)}
    return found


def marker_quantities(design: Design, deaths: Sequence[str]) -> dict[Key, Quantity]:
    """List markers' means among those who remain. A key without a name is the chance of that."""
    groups: dict[str, list[str] | None] = {}
    if design.causes and design.graph.is_competing and (len(design.causes) > 1 or not deaths):
        groups[
            "marker among event-free" if len(design.causes) > 1 else "marker among survivors"
        ] = None
    if deaths:
        groups["marker among survivors"] = list(deaths)
    found: dict[Key, Quantity] = {}
    for label, ends in groups.items() if design.markers else ():
        remaining, *means = quantities.among_the_living(design, ends)
        found |= {(label, ""): remaining} | {(label, each.name): each for each in means}
    return found


def standardise(
    design: Design,
    population: Population,
    settings: Sequence[Setting],
    assume: Assume,
    draws: Floats,
    times: Floats,
    with_markers: bool,
) -> list[Curves]:
    """Return the population's curves under each setting."""
    profiles, counts = _distinct(design, population, settings[0], assume)
    population = population._replace(frame=profiles)
    knowns = [_known(design, population, setting, assume) for setting in settings]
    draws, repeats = without_repeats(draws)
    source = _Profiles(knowns, draws, times, with_markers)
    means = average(source, counts, draws).reshape(len(settings), -1, len(times), len(draws))
    for evaluator in source.evaluators:
        evaluator.warn_if_unsettled()
    found = []
    for own in means[..., repeats]:
        curves = dict(zip(source.keys, own.swapaxes(1, 2), strict=True))
        for label, name in (key for key in source.keys if key[1] and (key[0], "") in curves):
            curves[label, name] = curves[label, name] / (curves[label, ""] + 1e-300)
        in_order = sorted(curves, key=lambda key: key[0].count("marker") + key[0].count("among"))
        found.append({key: curves[key] for key in in_order if key[1]})
    return found


def _distinct(
    design: Design, population: Population, setting: Setting, assume: Assume
) -> tuple[pd.DataFrame, Floats]:
    """Return the distinct rows of the columns that matter, in order, and how many have each."""
    frame, names = population.frame, design.names
    courses = [course for course in assume.courses.values() if not isinstance(course, str)]
    optional = [group.column for group in design.groups] + [LATENT_CLASS]
    optional += [name for course in courses for name in col.tidy(course, "course")]
    needed = [name for name in assumed.covariates_of(design) if name not in setting.hazards]
    if names.entry is not None and not population.is_study and names.entry in frame:
        optional.append(names.entry)
    elif design.clock.population == "entrants" and names.entry in needed:
        frame = frame.assign(**{names.entry: population.landmark})  # as the formulas read it
    kept = [col.require(frame, x, "subjects").name for x in needed if x not in optional]
    kept += [col.find(name, frame.columns) for name in optional if name not in setting.hazards]
    frame = frame[list(dict.fromkeys(filter(None, kept)))]
    kinds = np.zeros(len(frame), np.intp)
    if len(frame.columns):
        kinds = frame.groupby(list(frame), dropna=False, observed=True).ngroup().to_numpy()
    _, firsts, counts = np.unique(kinds, return_index=True, return_counts=True)
    return frame.iloc[firsts].reset_index(drop=True), counts.astype(float)


def _known(design: Design, population: Population, setting: Setting, assume: Assume) -> Known:
    def read(values: Mapping[str, Any]) -> Known:
        # A time that a setting gives is known in advance.
        own = replace(assume, known_ahead=dict.fromkeys(values, True) | dict(assume.known_ahead))
        frame = population.frame.assign(**values)
        return Known.of_profiles(design, frame, population.landmark, own, population.is_study)

    known = read(setting.hazards)
    if setting.markers == setting.hazards:
        return known
    cohort = replace(known.records.cohort, for_markers=read(setting.markers).records.cohort)
    return replace(known, records=replace(known.records, cohort=cohort))


class _Profiles:
    """Each profile's curves under every setting, as `averaging.Averaged` describes.

    A mean among survivors is multiplied by the chance of surviving, so that it can be averaged.
    """

    def __init__(
        self, knowns: list[Known], draws: Floats, times: Floats, with_markers: bool
    ) -> None:
        design = knowns[0].design
        self._knowns, self._draws, self._times = knowns, draws, times
        self._quantities, self._outcomes = event_quantities(design), []
        if with_markers and design.markers:
            self._quantities |= marker_quantities(design, knowns[0].assume.deaths or ())
            self._outcomes = trajectories.outcomes(design, False)
            trajectories.refuse_open_questions(knowns[0], times)
        self.keys = [*self._quantities, *(("marker", each.marker) for each in self._outcomes)]
        grid = np.broadcast_to(times, (len(knowns[0].landmark), len(times)))
        wanted = list(self._quantities.values())
        self.evaluators = [Evaluator(known, wanted, grid, draws) for known in knowns]

    def batches(self, subjects: Ints, draws: int) -> list[Ints]:
        return self.evaluators[0].batches(subjects, draws * len(self.evaluators))

    def checked(self, subjects: Ints) -> Floats:
        return self._joined(
            subjects, [each.evaluate(subjects) for each in self.evaluators], self._draws
        )

    def quick(self, subjects: Ints, draws: Ints) -> Floats:
        found = [each.under(self._usual_rule, subjects, draws) for each in self.evaluators]
        return self._joined(subjects, found, self._draws[draws])

    @cached_property
    def _usual_rule(self) -> Rule:
        subjects = evenly_spaced(len(self._knowns[0].landmark), _TRIED)
        return self.evaluators[0].usual_rule(subjects, evenly_spaced(len(self._draws), WIDTH))

    def _joined(self, subjects: Ints, found: list[Floats], params: Floats) -> Floats:
        parts = []
        for known, values in zip(self._knowns, found, strict=True):
            parts.append(self._scaled_by_survival(values, 1))
            parts.append(
                trajectories.population_means(
                    known.records, subjects, self._outcomes, self._times, params
                )
            )
        return np.concatenate(parts, axis=1).reshape(len(subjects), -1, len(params))

    def _scaled_by_survival(self, values: Floats, power: int) -> Floats:
        """Multiply each mean among survivors by a power of the chance of surviving."""
        values = values.copy()
        for j, quantity in enumerate(self._quantities.values()):
            if quantity.kind == "alive":
                alive = values[:, j] + 1e-300
            elif quantity.kind == "marker":
                values[:, j] *= alive**power
        return values

    def to_match(self, values: Floats, mean: Floats) -> Floats:
        """Each setting's curves must match, and so must their differences from the first's."""
        shape, size = (
            (len(self._knowns), -1, len(self._times), mean.shape[-1]),
            len(self._quantities),
        )
        values, mean = values.reshape(len(values), *shape).copy(), mean.reshape(shape)
        mean = self._scaled_by_survival(mean, -1)
        for j, quantity in enumerate(self._quantities.values()):
            if quantity.kind == "alive":
                alive = j
            elif quantity.kind == "marker":  # to first order, this is the change in the ratio
                values[:, :, j] -= mean[:, j] * values[:, :, alive]
                values[:, :, j] /= mean[:, alive] + 1e-300
        floor = 1e-4 * np.abs(mean) + 1e-300
        integrals = self.evaluators[0].tolerance(np.zeros(len(mean), np.intp), mean[:, :size])
        floor[:, :size] = _OF_THE_INTEGRAL * integrals
        # A small risk needs a small error, however large the risk is at other draws.
        limit = np.abs(mean)
        values[:, 1:] -= values[:, :1]
        mean[1:] -= mean[:1]
        sd = np.minimum(mean.std(axis=-1, keepdims=True), limit)
        return values / np.maximum(_OF_THE_SD * sd, floor)
