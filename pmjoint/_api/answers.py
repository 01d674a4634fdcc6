"""The calls that need only draws of some models, and so serve a fit, a pool and a stack alike."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from .._check import predictive, scores
from .._check.measures import Scores
from .._data.cohort import LATENT_CLASS
from .._data.study import as_labels
from .._data.times import read_time_list
from .._errors import DataError, SpecificationError
from .._inference.mixture import Part, all_draws, shares, take_draws
from .._inference.posterior import Posterior
from .._model.design import Design
from .._predict import assumed, contrasts, meaning, memberships, quantities, tables, trajectories
from .._predict.evaluator import Evaluator
from .._predict.known import Known, read_cohort, read_profiles
from .._predict.quantities import Quantity
from .._progress import waiting
from .._report import associations, summaries
from .._report.table import Estimates, Table
from .._spec.assume import Assume, read_assumptions
from .._typing import Floats, Seed
from .study import Study, study_data

DRAWS = 2000
# A score needs only mean risks, for which 400 draws are enough. In a small study one subject can
# move the posterior far, so leaving it out takes more: this many, divided by the subjects.
_FEWEST_TO_SCORE, _DRAWS_TIMES_SUBJECTS = 400, 200_000


class Answers(ABC):
    """Predictions, contrasts, scores and ratios.

    In every call, `draws` is the number of evenly spaced posterior draws at which the answer is
    computed, and `return_draws=True` returns the answer at each of them as an xarray.
    """

    @property
    @abstractmethod
    def _posteriors(self) -> tuple[list[Posterior], Floats]:
        """The posteriors that are mixed, and their weights."""

    def _refuse_unlike_classes(self) -> None:  # noqa: B027
        """Refuse a call about given classes, if their labels mean different things in the parts."""

    def _refuse_unlike_terms(self) -> None:  # noqa: B027
        """Refuse a call about hazards' coefficients, if they mean different things in the parts."""

    def _parts(self, draws: int) -> list[Part]:
        """Take draws for an answer that rests on the distribution of subjects' effects."""
        for posterior in self._posteriors[0]:
            posterior.refuse_own_term()
        return take_draws(*self._posteriors, draws)

    def _assumptions(self, given: Assume | None) -> Assume:
        assume = read_assumptions(given)
        assumed.refuse_unread([each.model.design for each in self._posteriors[0]], assume)
        return assume

    def hazard_ratios(
        self, *, per: Any = None, ci_prob: float = 0.95, return_draws: bool = False
    ) -> Table | xr.DataArray:
        """Return each cause's and term's hazard ratio `per` a step: `median`, `lower` and `upper`.

        `per` is a number, "sd", or a mapping from terms to either. By default a step is 1, or a
        power of ten for a term whose sd is far from 1.
        """
        self._refuse_unlike_terms()
        first, *others = take_draws(*self._posteriors, all_draws(self._posteriors[0]))
        found = [summaries.hazard_ratios(first.design, first.draws, per)]
        steps = found[0].keys["per"].to_dict()
        found += [summaries.hazard_ratios(part.design, part.draws, steps) for part in others]
        return Estimates.join(found).result(ci_prob, return_draws)

    def hazard_ratio_curve(
        self,
        association: str,
        values: Sequence[float] | None = None,
        *,
        reference: float | None = None,
        ci_prob: float = 0.95,
        return_draws: bool = False,
    ) -> Table | xr.DataArray:
        """Return each hazard's ratio against an `association`, such as "value(bili)".

        `values` default to the middle 95% of subjects' at the end of follow-up, and the `reference`
        to their median. The log ratio is averaged over the subjects, for any interactions.
        """
        parts, found = take_draws(*self._posteriors, DRAWS), []
        meaning.refuse_other_markers([part.design for part in parts])
        for part in parts:
            found.append(associations.hazard_ratio_curve(*part, association, values, reference))
            keys, reference = found[0].keys, found[0].extras["reference"]
            values = keys["value"][keys["cause"] == keys["cause"][0]].tolist()
        return Estimates.join(found).result(ci_prob, return_draws)

    def baseline_hazard(
        self,
        times: Sequence[float] | None = None,
        *,
        typical: bool = True,
        ci_prob: float = 0.95,
        return_draws: bool = False,
    ) -> Table | xr.DataArray:
        """Return each cause's hazard with every term near its mean, or if not `typical`, at 0."""
        self._refuse_unlike_classes()
        if not typical:
            self._refuse_unlike_terms()
        parts = take_draws(*self._posteriors, DRAWS)
        found = [summaries.baseline_hazard(p.design, p.draws, times, typical) for p in parts]
        return Estimates.join(found).result(ci_prob, return_draws)

    @waiting("Predicting risks")
    def predict_risk(
        self,
        visits: Any,
        subjects: Any = None,
        *,
        landmark: Any,
        times: Any = None,
        horizon: Any = None,
        events: Any = None,
        causes: str | Sequence[str] | None = None,
        assume: Assume | None = None,
        draws: int | None = None,
        ci_prob: float = 0.95,
        return_draws: bool = False,
    ) -> Table | xr.DataArray:
        """Predict the risk of each event after a landmark, for subjects who reach it.

        Parameters
        ----------
        visits, subjects : DataFrame
            As for `Study`, but with no need for outcomes. Nothing after the landmark is read.
        landmark : float, column name, Series by id, or list of floats
            The time until which values and events are known. A list gives a prediction from each,
            at the `times` that do not come before it, and adds the column `landmark`.
        times : float or list
            On the study's clock, and the same for everyone.
        horizon : float, column name, or Series by id
            In place of `times`, one time for each subject. With a list of landmarks, it may be a
            list of the same length.
        events : DataFrame, optional
            As for `Study`. Without it, subjects have had none but those in their own rows.
        causes : hazard name or list of them, optional
            The hazards whose risks are wanted. A recurrent one's risk is that of at least one more
            event. By default they are all that are not recurrent, with "event-free" as one more:
            no change of state. If every hazard is recurrent, they are those.
        assume : Assume, optional
            How covariates and trajectories go on. By default a covariate keeps its last value.
        draws : int, optional
            The number of evenly spaced posterior draws, by default 2,000. The time taken is in
            proportion to it, and 200 are enough for a mean.
        ci_prob : float
            The probability of the interval, which is across the draws of the parameters.
        return_draws : bool
            Return an xarray with the dims draw, subject, cause and time.

        Returns
        -------
        Table
            The id, `cause`, `time`, `mean`, `lower` and `upper`. A subject's rows are the same
            whoever else is in the tables.

        Raises
        ------
        DataError
            If a subject's follow-up ended in an event by the landmark, or a value is far outside
            the study's range.
        SpecificationError
            If the answer depends on something that `assume` must state.

        Examples
        --------
        >>> patient = visits[visits["id"] == 11], subjects[subjects["id"] == 11]
        >>> fit.predict_risk(*patient, landmark=4, times=[5, 7, 10])
        """
        tables_, when = (visits, subjects, events), (landmark, times, horizon)
        wanted = _risks_of(causes)
        return self._predict("risk", wanted, tables_, *when, assume, draws, ci_prob, return_draws)

    @waiting("Predicting states")
    def predict_state(
        self,
        visits: Any,
        subjects: Any = None,
        *,
        landmark: Any,
        times: Any = None,
        horizon: Any = None,
        events: Any = None,
        assume: Assume | None = None,
        draws: int | None = None,
        ci_prob: float = 0.95,
        return_draws: bool = False,
    ) -> Table | xr.DataArray:
        """Predict the probability of being in each state. The first is called "event-free".

        The arguments and columns are those of `predict_risk`, with `state` for `cause`.
        """
        tables_, when = (visits, subjects, events), (landmark, times, horizon)
        wanted = quantities.states
        return self._predict("state", wanted, tables_, *when, assume, draws, ci_prob, return_draws)

    @waiting("Predicting counts")
    def predict_count(
        self,
        visits: Any,
        subjects: Any = None,
        *,
        landmark: Any,
        times: Any = None,
        horizon: Any = None,
        events: Any = None,
        assume: Assume | None = None,
        draws: int | None = None,
        ci_prob: float = 0.95,
        return_draws: bool = False,
    ) -> Table | xr.DataArray:
        """Predict each recurrent hazard's expected number of events after the landmark.

        The dead have no more. The arguments and columns are those of `predict_risk`.
        """
        tables_, when = (visits, subjects, events), (landmark, times, horizon)
        wanted = quantities.counts
        return self._predict("count", wanted, tables_, *when, assume, draws, ci_prob, return_draws)

    def _predict(
        self,
        what: str,
        wanted: Callable[[Design], list[Quantity]],
        given: tuple[Any, Any, Any],
        landmark: Any,
        times: Any,
        horizon: Any,
        assume: Assume | None,
        draws: int | None,
        ci_prob: float,
        return_draws: bool,
    ) -> Table | xr.DataArray:
        parts, assume = self._parts(DRAWS if draws is None else draws), self._assumptions(assume)
        meaning.refuse_other_hazards([part.design for part in parts])
        cohorts = [read_cohort(part.design, *given) for part in parts]

        def predict(landmark: Any, times: Any, horizon: Any) -> Any:
            grid, evaluators = tables.Times.read(cohorts[0], times, horizon), []
            for part, cohort in zip(parts, cohorts, strict=True):
                known = Known.at_risk(part.design, cohort, landmark, assume)
                evaluators.append(Evaluator(known, wanted(part.design), grid.values, part.draws))
            if return_draws:
                return tables.as_draws(evaluators, grid, what)
            return tables.as_table(evaluators, cohorts[0].ids.to_frame(), grid, what, ci_prob)

        return tables.at_each_landmark(predict, landmark, times, horizon)

    @waiting("Predicting markers")
    def predict_marker(
        self,
        visits: Any,
        subjects: Any = None,
        *,
        times: Any,
        landmark: Any = None,
        events: Any = None,
        levels: bool = False,
        assume: Assume | None = None,
        draws: int = DRAWS,
        ci_prob: float = 0.95,
        return_draws: bool = False,
    ) -> Table | xr.DataArray:
        """Predict subjects' markers, given their values and events up to the landmark.

        Parameters
        ----------
        landmark : float, column name, or Series by id, optional
            By default, all that the tables show is used. If they show that follow-up ended by the
            landmark, how it ended is evidence, and the marker is what it would have gone on to be.
        levels : bool
            Give the probability of each `level` of each ordinal marker, in place of the means.

        Returns
        -------
        Table
            The id, `marker`, `time`, `mean`, `lower` and `upper` for the subject's mean, and
            `new_lower` and `new_upper` for a new value. They are on the scale of the formula's
            response, such as log(bili). The other arguments are those of `predict_risk`.
        """
        parts, assume = self._parts(draws), self._assumptions(assume)
        meaning.refuse_other_markers([part.design for part in parts])
        wanted, sources = trajectories.outcomes(parts[0].design, levels), []
        for part in parts:
            cohort = read_cohort(part.design, visits, subjects, events)
            sources.append((Known.so_far(part.design, cohort, landmark, assume), part.draws))
        return trajectories.predict(sources, wanted, read_time_list(times), ci_prob, return_draws)

    @waiting("Averaging over draws")
    def class_probabilities(
        self,
        visits: Any = None,
        subjects: Any = None,
        *,
        landmark: Any = None,
        events: Any = None,
        assume: Assume | None = None,
        draws: int = 200,
    ) -> pd.DataFrame:
        """Return each subject's probability of each latent class, or `Discrete` support point.

        Without tables, they are the study's subjects, given all their data. New subjects are read
        as by `predict_marker`.
        """
        self._refuse_unlike_classes()
        parts, assume, found = self._parts(draws), self._assumptions(assume), []
        for part in parts:
            if visits is None and subjects is None:
                known = Known.of_whole(part.posterior.model.records)
            else:
                cohort = read_cohort(part.design, visits, subjects, events)
                known = Known.so_far(part.design, cohort, landmark, assume)
            found.append(memberships.class_probabilities(known, part.draws))
        return meaning.weighted_mean(found, shares(parts), list(found[0]))

    @waiting("Predicting risks")
    def population_risk(
        self,
        covariates: Any = None,
        *,
        times: Any,
        landmark: Any = 0.0,
        causes: str | Sequence[str] | None = None,
        assume: Assume | None = None,
        draws: int | None = None,
        ci_prob: float = 0.95,
        return_draws: bool = False,
    ) -> Table | xr.DataArray:
        """Return the cumulative incidence, over all b, for each row of `covariates`.

        It is for those who are event-free at the landmark, which is a time or a column's name.
        Nothing else is known of them: neither their values, nor their recurrences or visits. Under
        delayed entry, neither the landmark nor the times may come before anyone was observed. The
        other arguments are those of `predict_risk`.
        """
        parts, assume = self._parts(DRAWS if draws is None else draws), self._assumptions(assume)
        meaning.refuse_other_hazards([part.design for part in parts])
        profiles = self._profiles(covariates)

        def predict(landmark: Any, times: Any, _: None) -> Any:
            evaluators = []
            for part in parts:
                known = Known.of_profiles(part.design, profiles, landmark, assume)
                grid = tables.Times.read(known.records.cohort, read_time_list(times))
                wanted = _risks_of(causes)(part.design)
                evaluators.append(Evaluator(known, wanted, grid.values, part.draws))
            if return_draws:
                return tables.as_draws(evaluators, grid, "risk")
            return tables.as_table(evaluators, profiles, grid, "risk", ci_prob)

        return tables.at_each_landmark(predict, landmark, times, None)

    @waiting("Predicting markers")
    def population_marker(
        self,
        covariates: Any = None,
        *,
        times: Any,
        levels: bool = False,
        assume: Assume | None = None,
        draws: int = DRAWS,
        ci_prob: float = 0.95,
        return_draws: bool = False,
    ) -> Table | xr.DataArray:
        """Return the markers' means over all b, had no one left, for each row of `covariates`.

        The other arguments are those of `predict_marker`.
        """
        parts, assume = self._parts(draws), self._assumptions(assume)
        meaning.refuse_other_markers([part.design for part in parts])
        wanted, profiles = (
            trajectories.outcomes(parts[0].design, levels),
            self._profiles(covariates),
        )
        found = []
        for part in parts:
            known = Known.of_profiles(part.design, profiles, 0.0, assume)
            grid = read_time_list(times)
            found.append(trajectories.population(known, profiles, wanted, grid, part.draws))
        return Estimates.join(found).result(ci_prob, return_draws)

    def _profiles(self, covariates: Any) -> pd.DataFrame:
        profiles = read_profiles(covariates)
        if LATENT_CLASS in profiles:
            self._refuse_unlike_classes()
        return profiles

    @waiting("Averaging over subjects")
    def contrast(
        self,
        settings: Mapping[str, Sequence[Any]],
        *,
        times: Any,
        subjects: Any = None,
        landmark: float = 0.0,
        kind: str = "difference",
        assume: Assume | None = None,
        draws: int = DRAWS,
        ci_prob: float = 0.95,
        return_draws: bool = False,
    ) -> Table | xr.DataArray:
        """Compare settings of covariates, averaged over subjects and their random effects.

        Parameters
        ----------
        settings : dict
            Two or more values for each column, such as {"drug": ["placebo", "active"]}. Each
            setting after the first is compared with the first.
        times : float or list
        subjects : DataFrame, optional
            A row of covariates for each. By default the study's, as they were at entry. Under
            delayed entry they enter at the landmark, unless you give their entry here.
        landmark : float
            The time at which each is taken to be event-free. Nothing else is known of them.
        kind : str
            "difference" is a setting less the first, "ratio" is one over the first, and "levels"
            gives them all. The column `setting` says which, unless there is just one comparison.
        assume : Assume, optional
            It must give the course of each covariate that changes over time in the study.

        Returns
        -------
        Table
            `quantity`, `name`, `time`, `mean`, `lower` and `upper`. The quantities are "risk",
            "rmst" and "marker", and for an event history "state", "time in state" and "count". A
            cause's "rmst" is the time lost to it. With one cause there is also "marker among
            survivors", and with several, "marker among event-free".

        Examples
        --------
        >>> fit.contrast({"drug": ["placebo", "penicillamine"]}, times=[5, 10], kind="ratio")
        """
        question = self._comparison(settings, subjects, landmark, times, kind, assume, draws)
        return contrasts.contrast(question).result(ci_prob, return_draws)

    @waiting("Averaging over subjects")
    def mediation(
        self,
        settings: Mapping[str, Sequence[Any]],
        *,
        times: Any,
        subjects: Any = None,
        landmark: float = 0.0,
        kind: str = "difference",
        assume: Assume | None = None,
        draws: int = DRAWS,
        ci_prob: float = 0.95,
        return_draws: bool = False,
    ) -> Table | xr.DataArray:
        """Split a `contrast` in the events into a `part` "through markers" and a "direct" one.

        The first changes the setting in the markers alone, and the second then in the hazards.
        """
        question = self._comparison(settings, subjects, landmark, times, kind, assume, draws)
        return contrasts.mediation(question).result(ci_prob, return_draws)

    def _comparison(
        self,
        given: Any,
        subjects: Any,
        landmark: float,
        times: Any,
        kind: str,
        assume: Assume | None,
        draws: int,
    ) -> contrasts.Comparison:
        parts, assume = self._parts(draws), self._assumptions(assume)
        settings = contrasts.read_settings(
            [each.model.design for each in self._posteriors[0]], given
        )
        if LATENT_CLASS in settings[0] or LATENT_CLASS in getattr(subjects, "columns", ()):
            self._refuse_unlike_classes()
        return contrasts.Comparison(parts, settings, subjects, landmark, times, kind, assume)

    def plot_prediction(
        self,
        visits: Any,
        subjects: Any = None,
        *,
        landmark: Any,
        horizon: float,
        events: Any = None,
        assume: Assume | None = None,
        ax: Any = None,
    ) -> Any:
        """Plot one subject's values and trajectory beside the risks, a row for each landmark."""
        from .._report.plots import axes
        from .._report.plots import predictions as plots

        designs = [each.model.design for each in self._posteriors[0]]
        design, assume = designs[0], self._assumptions(assume)
        design.require("hazards")
        cohort = read_cohort(design, visits, subjects, events)
        if len(cohort) != 1:
            raise DataError(f"This plot is for one subject, and the tables hold {len(cohort):,}.")
        # Later values are only drawn, so they may lie anywhere.
        whole = Known.so_far(design, cohort, None, replace(assume, outside_range=True)).records
        starts = read_time_list(landmark).tolist()
        seen = [values.time[0] for values in whole.values.values() if len(values.y)]
        first = min([*starts, *seen]) if design.clock.is_delayed else 0.0
        given: Any = {"visits": visits, "subjects": subjects, "events": events, "assume": assume}
        predict = self.predict_count if design.graph.is_recurrent.all() else self.predict_risk
        shows_markers = bool(design.markers) and meaning.have_same_markers(designs)
        predictions: Any = {}
        for start in starts:
            paths: Any = None
            if shows_markers:
                times = np.linspace(first, horizon, 40)
                paths = self.predict_marker(**given, landmark=start, times=times)
            risks = predict(**given, landmark=start, times=np.linspace(start, horizon, 30))
            predictions[start] = risks, paths
        with axes.drawing_on(ax):
            return plots.prediction(whole, predictions)

    @waiting("Predicting and scoring risks")
    def score(
        self,
        study: Study | None = None,
        *,
        landmark: Any,
        horizon: Any,
        leave_out: bool = True,
        censoring: str = "cox",
        assume: Assume | None = None,
        draws: int | None = None,
        ci_prob: float = 0.95,
    ) -> Scores:
        """Score the predicted risks of a study's subjects, by default those of the fit.

        Parameters
        ----------
        study : Study, optional
            Any of the fit's own subjects in it are recognised, by their ids and their data.
        landmark, horizon
            Times on the study's clock, or lists of them in pairs. Either may differ by subject, as
            a column's name or a Series by id.
        leave_out : bool
            Predict each of the fit's own subjects from the posterior without it, by Pareto-smoothed
            importance sampling.
        censoring : str
            The model behind the weights: "cox", of all that is known of a subject at each moment,
            or "kaplan-meier".
        assume : Assume, optional
            It must say if each column that a formula compares with the time was `known_ahead`.
        draws : int, optional
            By default 400, or for a fit to under 500 subjects, up to 2,000.

        Returns
        -------
        Scores
            A row for each cause and pair, with `auc`, `brier` and `brier_null`, the Brier score of
            a model without covariates. `validation` says how the subjects were held out, and
            `high_pareto_k` for how many of them that is in doubt.

        Examples
        --------
        >>> fit.score(landmark=[2, 5], horizon=[5, 8])
        """
        if draws is None:
            size = self._posteriors[0][0].model.design.state["subjects"]
            draws = min(max(round(_DRAWS_TIMES_SUBJECTS // size, -2), _FEWEST_TO_SCORE), DRAWS)
        data = None if study is None else study_data(study, "Scoring needs outcomes")
        options = leave_out, censoring, self._assumptions(assume), ci_prob
        return scores.score_fits(self._parts(draws), data, landmark, horizon, *options)

    @waiting("Simulating studies")
    def posterior_predictive(
        self, draws: int = 100, random_seed: Seed = 0
    ) -> predictive.PredictiveCheck:
        """Compare the study with ones that are simulated from `draws` posterior draws.

        They are recorded as the study was, and at least 100 are simulated.
        """
        sources = [(part.posterior.model, part.draws) for part in self._parts(draws)]
        return predictive.check(sources, random_seed)


def _risks_of(causes: Any) -> Callable[[Design], list[Quantity]]:
    if causes is None:
        return quantities.risks
    if not (names := list(dict.fromkeys(as_labels(causes)))):
        raise SpecificationError("`causes=` takes the names of one or more hazards.")
    return lambda design: quantities.first_events(design, names)
