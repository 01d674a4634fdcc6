"""What a hazard takes from the study: encodings, knots, and scales for its priors."""

import ast
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import logsumexp

from .._data import columns as col
from .._data.cohort import Cohort
from .._data.episodes import Episodes
from .._data.outcomes import Outcomes
from .._errors import SpecificationError, few
from .._formula.formula import Counts, Formula
from .._formula.language import called
from .._formula.time_checks import refuse_single_moments
from .._ragged import sort_keys
from .._spec.hazard import Hazard
from .._terms.baselines import BASELINES, Baseline
from .._typing import Floats, Ints
from .clock import Clock
from .coefficients import Sources, curved_factors, read_coefficients, special_functions
from .courses import Courses
from .curves import columns_of, learn_curve
from .graph import STUDY_CLOCK, Graph
from .groups import learn_groups
from .hazard import counted_hazards, create_baseline, hazard_formulas
from .hazard_scales import SAMPLES, HazardScales, Plausible, plausible_values
from .knots import first_knots
from .stays import StayLengths
from .strata import Strata
from .ties import exposed_ties, heavy_ties


@dataclass(frozen=True, eq=False)
class HazardLearner:
    """Learns from the events as they were recorded."""

    cohort: Cohort
    outcomes: Outcomes
    courses: Courses
    graph: Graph
    sources: Sources
    clock: Clock

    def learn(self, name: str, spec: Hazard, knots: list[float] | None) -> dict[str, Any]:
        """Any `knots`, with their two ends, take the place of the `first_knots`."""
        cohort, markers, k = self.cohort, self.sources.predictors, self.graph.hazards.index(name)
        episodes, problems = self._episodes(k), []
        is_own = episodes.event == k
        formulas = {key: f.with_levels(cohort) for key, f in hazard_formulas(spec).items()}

        def counts(subject: Ints, time: Floats) -> Counts:
            if not (counted := counted_hazards(formulas)):
                return {}
            so_far = self.courses.at(subject, time, True).counts
            return {each: so_far[:, self.graph.kind_of(each)] for each in counted}

        subject, time = self._points(formulas, episodes)
        point = cohort, subject, time, True, counts(subject, time)
        formulas["terms"], curves = self._learn_curves(formulas["terms"], point)
        recurrent = dict(
            zip(self.graph.hazards, self.graph.is_recurrent[self.graph.kind], strict=True)
        )
        stratification = Strata.learn(spec, cohort, subject, time, point[-1], recurrent)
        formulas = {
            key: stratification.factors.get(key) or formula.encode(formula.frame(*point))
            for key, formula in formulas.items()
        }
        coefficients = read_coefficients(name, formulas["terms"], self.sources)

        strata = stratification.at(cohort, subject, time, point[-1])
        labels = [f"stratum {x}" if spec.strata else "Intercept" for x in stratification.labels]
        events = is_own @ strata[: len(is_own)]
        if not is_own.any():
            problems.append(self._describe_absence(name, spec))
        elif not events.all():
            empty = [stratification.labels[s] for s in np.flatnonzero(events == 0)]
            problems.append(
                f"there are no events in stratum {few(empty)} of strata={spec.strata!r}, so merge "
                "it with another"
            )
        shape = self._shape(k, spec, episodes) | {"searched_knots": knots}
        # On a gap clock, the baseline can follow no curve in the study's time.
        follower = Baseline((), self.clock.start, self.clock.horizon, self.clock.typical, 0)
        scales, redundant = HazardScales(
            formulas["terms"],
            coefficients,
            markers,
            follower if "gaps" in shape else create_baseline(spec, shape, self.clock),
            cohort,
            self.outcomes.entry,
            self.outcomes.end,
            counts,
        ).learn(strata, labels, formulas["terms"].rows(*point), time, curves)
        links = {c.link for c in coefficients if c.link and c.effect is None}
        links |= {s.link for s in curves.associations if s.effect is None} if curves else set()
        followed = [part for link in links for part in markers[link.marker].parts]
        for formula in [*formulas.values(), *followed]:
            refuse_single_moments(formula, cohort.names.time)
        for link in (link for link in links if link.kind == "slope"):
            if not any(cohort.names.time in part.columns for part in markers[link.marker].parts):
                problems.append(
                    f"slope({link.marker}) is constant, as that marker has no time in it"
                )
        exposure = (episodes.stop - episodes.start).sum()
        return {
            "formulas": {key: formula.state for key, formula in formulas.items()},
            **shape,
            **scales,
            "log_rate": float(np.log(max(int(is_own.sum()), 0.5) / exposure)),
            "count": int(is_own.sum()),
            "strata": stratification.cells.tolist(),
            "offset": _typical_offset(spec, formulas, point, episodes),
            "groups": learn_groups(str(spec.formula), cohort),
            "stays": self._stays(k)._asdict(),
            "problems": [f"In hazard {name!r}, {problem}." for problem in problems + redundant],
        }

    def _learn_curves(
        self, formula: Formula, point: tuple[Any, ...]
    ) -> tuple[Formula, Plausible | None]:
        """Fix the knots of functions of associations, from values that those might take."""
        factors = {x: self.sources.in_curve(x, formula.special[x]) for x in curved_factors(formula)}
        if not factors:
            return formula, None
        every = [source for _, own in factors.values() for source in own.values()]
        for text, call in formula.special.items():
            is_bare = called(call) in special_functions() and called(call) != "shared"
            if is_bare and isinstance(call, ast.Call):
                every.append(self.sources.read(text, call))
        values = plausible_values(
            list(dict.fromkeys(every)), self.sources.predictors, self.clock.horizon, *point[:3]
        )
        frame, transforms, curves, columns = formula.frame(*point), {}, {}, {}  # type: ignore[var-annotated]
        frame = frame.iloc[np.tile(np.arange(len(frame)), SAMPLES)].reset_index(drop=True)
        for text, (tree, own) in factors.items():
            evaluator = formula.evaluator(
                frame.assign(**{x: values[s].ravel() for x, s in own.items()}), transforms
            )
            curves[text] = learn_curve(text, tree, evaluator)
            columns |= {
                (text, k): x.reshape(SAMPLES, -1)
                for k, x in columns_of(evaluator.value(tree)).items()
            }
        state = formula.state | {"curves": curves, "transforms": transforms}
        return formula.restore(state), Plausible(values, columns)

    def _episodes(self, k: int) -> Episodes:
        entry, end = self.outcomes.entry, self.outcomes.end
        episodes = self.courses.episodes(self.graph.risk_set(k), entry)
        if (episodes.stop > episodes.start).any():
            return episodes
        # Nobody was at risk, so it cannot be fitted, but it can still be simulated.
        size = len(end)
        return Episodes(
            np.arange(size), entry, end, 0 * end, np.empty((size, 0)), np.full(size, -1)
        )

    def _describe_absence(self, name: str, spec: Hazard) -> str:
        if spec.visits:
            return f"no subject has a value of {spec.visits!r} after entry"
        where = f" after {few(spec.after)}" if spec.after else ""
        return f"no subject has the status {few(spec.status or [name])}{where}"

    def _points(self, formulas: dict[str, Formula], episodes: Episodes) -> tuple[Ints, Floats]:
        """Choose subjects and times at risk that show the terms. The episodes' ends come first."""
        who, start, stop = episodes.history, episodes.start, episodes.stop
        points = [(who, stop)]
        for subject, time in (pair for f in formulas.values() for pair in f.changes(self.cohort)):
            # Visits may lie outside follow-up. Those just before entry give the values at it.
            i = np.searchsorted(sort_keys(who, stop), sort_keys(subject, time))
            is_followed = (np.r_[who, -1][i] == subject) & (time > 0)
            points.append((subject[is_followed], time[is_followed]))
        if self.cohort.names.time in formulas["terms"].columns:
            points += [(who, start + (stop - start) * share) for share in (0.01, 1 / 3, 2 / 3)]
        subject, time = map(np.concatenate, zip(*points, strict=True))
        return subject, time

    def _shape(self, k: int, spec: Hazard, episodes: Episodes) -> dict[str, Any]:
        """Describe the baseline, on its own clock."""
        events, clock, time = self.outcomes.events, self.clock, episodes.stop - episodes.origin
        is_own, shape = episodes.event == k, {}
        inexact = sort_keys(events.subject, events.time)[events.after < events.time]
        is_exact = ~np.isin(sort_keys(episodes.history, episodes.stop), inexact)
        if self.graph.risk_set(k).clock != STUDY_CLOCK:
            began = np.isin(sort_keys(episodes.history, episodes.origin), inexact)
            col.refuse(
                is_own & (time == 0) & is_exact & ~began & BASELINES[spec.baseline].is_singular,
                self.cohort.ids[episodes.history],
                f"An event of {self.graph.hazards[k]!r} comes just as its gap clock starts",
                "A Weibull hazard is 0 or infinite there. Set the times apart, or use a spline.",
            )
            shape["gaps"] = [float(time.max()), float(time.mean())]
            clock = clock._replace(first_entry=0.0, horizon=shape["gaps"][0])
        # Splines share knots across causes. Each piece of a step function needs events of its own.
        has_event = episodes.event >= 0
        if self.graph.is_competing:
            has_event |= self.outcomes.cause[episodes.history] >= 0
        times = time[is_own if BASELINES[spec.baseline].has_jumps else has_event]
        knots, exact = first_knots(spec, times, clock), time[is_own & is_exact]
        start = clock.start if clock.start < min(knots, default=np.inf) else 0.0
        return shape | {
            "knots": knots,
            "start": start,
            "ties": heavy_ties(exact),
            "exposed_ties": exposed_ties(exact, *spec.boundary or (start, clock.horizon)),
        }

    def _stays(self, k: int) -> StayLengths:
        """Learn how long the stays after this hazard's events last. One may outlast follow-up."""
        kind, events, end = self.graph.kind[k], self.outcomes.events, self.outcomes.end
        stays = self.outcomes.pauses.where(self.outcomes.pauses.kind == kind)
        lengths = np.minimum(stays.stop, end[stays.subject]) - stays.start
        # An event at the end of follow-up shows nothing of the stay that it may have begun.
        is_followed = (events.kind == kind) & (events.time < end[events.subject])
        without = max(int(is_followed.sum() - (lengths > 0).sum()), 0)
        has_ended = (stays.stop < end[stays.subject])[lengths > 0]
        return StayLengths.learn(
            np.r_[lengths[lengths > 0], np.zeros(without)], np.r_[has_ended, np.ones(without, bool)]
        )


def _typical_offset(
    spec: Hazard, formulas: dict[str, Formula], point: tuple[Any, ...], episodes: Episodes
) -> float:
    """Return the log of the mean of exp(offset) over the time at risk.

    The first of the `point`s are the episodes' ends.
    """
    if "offset" not in formulas:
        return 0.0
    offset = formulas["offset"].rows(*point)
    if formulas["offset"].labels != [str(formulas["offset"])]:
        raise SpecificationError(
            f"offset={spec.offset!r} must give one number for each subject and time. For a factor "
            "or a spline, put it in the formula."
        )
    lengths = episodes.stop - episodes.start
    return float(logsumexp(offset[: len(lengths), 0], b=lengths / lengths.sum()))
