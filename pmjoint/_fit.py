"""A fitted model. Its methods hand over to the modules in `_results`."""

import json
import os
import time
import warnings
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from ._data.study import Study
from ._errors import ConvergenceWarning, check_count, few
from ._inference import influence
from ._inference.accuracy import TOLERANCE
from ._inference.diagnostics import Diagnostics, thinned
from ._inference.effects import EffectSampler, count_stuck
from ._inference.laplace import describe_rivals
from ._inference.pointwise import Pointwise
from ._inference.priors import Priors
from ._inference.sampling import Options, Run
from ._integration import Integration, decode, encode, pointwise_rule
from ._likelihood import Likelihood, Records
from ._model import JointModel
from ._progress import logger, waiting
from ._results import (
    description,
    loo,
    posterior,
    predictive,
    questions,
    reports,
    residuals,
    risks,
    scores,
    storage,
    trajectories,
)
from ._results.table import Table
from ._threads import CORES
from ._typing import Floats, Seed

_LEAST_TIME_NODES = 10  # for one subject; the draws that check a rule may all have a smooth spline


class Fit:
    """The result of `JointModel.fit` or `load`.

    Attributes
    ----------
    model : JointModel
    """

    def __init__(self, model: JointModel, idata: xr.DataTree) -> None:
        self.model, self._tree = model, idata
        self._owed: tuple[int, Seed] | None = None  # the cores and seed for `_add_subjects`

    @classmethod
    def _from_run(cls, model: JointModel, run: Run, options: Options, began: float) -> Self:
        fit = cls(model, posterior.to_tree(model, run))
        fit.__dict__["_diagnostics"] = run.diagnostics
        fit._tree.attrs = {
            "formulation": "sampled" if run.plan.is_sampled else "marginal",
            "integration": json.dumps(encode(run.plan.laplace.reference.integration)),
            "integration_given": int(run.plan.setting.given is not None),
            "integration_shift": run.shift,
            "target_accept": run.pace.target_accept,
            "brisk": int(run.pace.is_brisk),
            "interrupted": int(run.chains.interrupted),
            "prior_weights": json.dumps(run.plan.space.priors.weights.tolist()),
            "rival_modes": json.dumps(run.plan.laplace.rivals),
            "sampling_seconds": run.seconds,
            "seconds": time.perf_counter() - began,
        }
        if run.effects is not None and run.plan.setting.likelihood.is_robust:
            effects = run.effects.reshape(-1, *run.effects.shape[2:])
            stuck = count_stuck(fit._effect_sampler, fit._draws(100), effects)
            fit._tree.attrs["stuck_subjects"] = stuck
        return fit if run.chains.interrupted else fit._owing(options.threads, run.seed)

    def _owing(self, cores: int, seed: Seed) -> Self:
        """Leave subjects' results to the first use of `idata`, unless there would be too many."""
        if posterior.is_small(self.model, self._params):
            self._owed = cores, seed
        return self

    @property
    def idata(self) -> xr.DataTree:
        """ArviZ's tree, in the user's units.

        The `log_likelihood` group and, for a marginal fit, `re` are computed when it is first
        used. Past 2,000 subjects or 2 GB, only `add_subjects` computes them.
        """
        if self._owed is not None:
            self._add_subjects(*self._owed)
        return self._tree

    def _reported(self, run: Run, say_notes: bool) -> Self:
        """Raise the error that ended a run, or else warn of any failed checks."""
        if (error := run.chains.error) is not None:
            error.fit = self  # type: ignore[attr-defined]
            error.add_note("The draws so far are in this exception's `fit` attribute.")
            raise error
        for note in self.notes if say_notes else ():
            logger.warning("%s", note)
        if self.problems:
            package = str(Path(__file__).parent)
            warnings.warn(
                " ".join(self.problems), ConvergenceWarning, skip_file_prefixes=(package,)
            )
        return self

    @cached_property
    def _params(self) -> Floats:
        return posterior.from_tree(self.model._design, self._tree)

    @cached_property
    def _diagnostics(self) -> Diagnostics:
        divergences = int(self._tree["sample_stats"]["diverging"].sum())
        return Diagnostics.of(self._params, self.model.parameters, divergences)

    @property
    def _likelihood(self) -> Likelihood:
        return self.model._likelihood(max(self.integration.time_nodes or 0, _LEAST_TIME_NODES))

    def _checked(self, records: Records, likelihood: Likelihood) -> Pointwise:
        return Pointwise(records, likelihood, pointwise_rule(likelihood.rank), self._draws(3))

    @cached_property
    def _pointwise(self) -> Pointwise:
        return self._checked(self.model._records, self._likelihood)

    @cached_property
    def _effect_sampler(self) -> EffectSampler:
        return EffectSampler(self.model._records, self._likelihood, self._params.mean(axis=(0, 1)))

    @cached_property
    def _priors(self) -> Priors:
        """The priors as they were sampled."""
        weights = json.loads(self._tree.attrs.get("prior_weights", "null"))
        return self.model._priors.widened(np.array(weights)) if weights else self.model._priors

    def __getstate__(self) -> dict[str, Any]:
        # Packed rows hold addresses in this process.
        return {k: v for k, v in vars(self).items() if k not in ("_pointwise", "_effect_sampler")}

    def _draws(self, draws: int) -> Floats:
        check_count("draws", draws, 1, 10**6)
        return thinned(self._params, draws)

    @property
    def formulation(self) -> str:
        return str(self._tree.attrs["formulation"])

    @property
    def integration(self) -> Integration:
        """The rule whose posterior was sampled."""
        return decode(json.loads(self._tree.attrs["integration"]))

    @property
    def params(self) -> pd.Series:
        """The posterior means, as `log_likelihood` and `simulate` take them."""
        return pd.Series(self._params.mean(axis=(0, 1)), self.model.parameters, name="mean")

    @property
    def problems(self) -> list[str]:
        """The checks that failed, each with what to do. It is empty if all passed."""
        found, shift = self._diagnostics.problems, self._tree.attrs["integration_shift"]
        if not shift <= TOLERANCE and not self._tree.attrs["interrupted"]:
            found.append(
                f"A finer integration would move a posterior mean or sd by {shift:.2f} sd. Give "
                "a finer `integration=`, or use formulation='sampled'."
            )
        if rivals := json.loads(self._tree.attrs.get("rival_modes", "[]")):
            found.append(describe_rivals(rivals))
        if stuck := self._tree.attrs.get("stuck_subjects"):
            found.append(
                f"The values of {stuck} subject(s) disagree, and their sampled effects stuck in "
                "one of several modes. Use formulation='marginal', which covers them all."
            )
        found += [text for m in self.model._design.markers.values() for text in m.outliers]
        if self._tree.attrs["interrupted"]:
            found.insert(0, "The fit was interrupted. It holds the draws so far.")
        return found

    @property
    def notes(self) -> list[str]:
        """Where default priors were widened, where the result leans on them, and heavy ties."""
        coordinates, found = self.model._design.coordinates, []
        if widened := [coordinates[i][1] for i in np.flatnonzero(self._priors.weights < 0.25)]:
            found.append(
                f"The data overruled the default prior of {few(widened)}, so it was widened."
            )
        for name, cause in self.model._design.causes.items():
            if cause.state["ties"] > max(cause.state["count"] / 4, 10):
                found.append(
                    f"Many times of {name!r} are tied, and are taken as exact. If events are found "
                    "only at visits, give `event_after=`, or risks by those times will be too low."
                )
        if self._params[..., 0].size >= 200 and (
            rows := influence.speaking(self.prior_influence())
        ):
            found.append(
                f"The data say little about {few(rows)}, so there the default prior is speaking. "
                "See `fit.prior_influence()`."
            )
        return found

    def prior_influence(self) -> pd.DataFrame:
        """Return how much each parameter's posterior owes to the default priors.

        `moved` is how far they moved its mean, in posterior sds, and `share` is their part in its
        variance. Priors that you gave, and the smoothing of baselines, do not count.
        """
        draws = self._params.reshape(-1, self._params.shape[-1])
        return influence.measure(self.model._design, self._priors, draws)

    def summary(self, **options: Any) -> Any:
        """Return ArviZ's summary of the population parameters, unrounded.

        `options` go to `arviz.summary`, such as `ci_prob=0.95`.
        """
        import arviz as az

        defaults = {"var_names": list(self.model._design.layout.variables), "round_to": "none"}
        tree = self.idata if options.keys() & {"var_names", "group"} else self._tree
        summary = az.summary(tree, **defaults | options)
        return pd.DataFrame(summary) if isinstance(summary, pd.DataFrame) else summary

    def add_subjects(self, random_seed: Seed = 0) -> Self:
        """Add `re` and the `log_likelihood` group to `idata` if need be, and return the fit."""
        self._add_subjects(*self._owed or (CORES, random_seed))
        return self

    @waiting("Drawing and scoring each subject's effects")
    def _add_subjects(self, cores: int, seed: Seed) -> None:
        model, params = self.model, self._params
        posterior.refuse_too_many(model, params)
        if "re" not in self._tree["posterior"]:
            self._tree["posterior"]["re"] = posterior.by_subject(
                model, posterior.effects(self._effect_sampler, params, cores, seed)
            )
        if "log_likelihood" not in self._tree.children:
            values = posterior.pointwise(self._pointwise, params, cores)
            self._tree["log_likelihood"] = posterior.by_subject(model, values).to_dataset(
                name="joint"
            )
        self._owed = None

    def thin(self, draws: int) -> Self:
        """Return the fit with about `draws` evenly spaced draws in each chain."""
        check_count("draws", draws, 1, 10**6)
        every = max(self._params.shape[1] // draws, 1)
        return type(self)(
            self.model, self.idata.isel(draw=slice(None, None, every), missing_dims="ignore")
        )

    def extend(
        self,
        draws: int = 1000,
        *,
        cores: int | None = None,
        random_seed: Seed = None,
        progressbar: bool = True,
    ) -> Self:
        """Return the fit with `draws` more in each chain. Each chain warms up afresh first."""
        chains, done, _ = self._params.shape
        # The seed that made the first draws must not make the same ones again.
        seed = np.random.default_rng(
            [int(np.random.default_rng(random_seed).integers(2**63)), done]
        )
        attributes = self._tree.attrs
        accept = None if attributes.get("brisk") else attributes["target_accept"]
        options = Options(draws, None, chains, cores, accept, seed, progressbar)
        began = time.perf_counter()
        given = self.integration if attributes.get("integration_given", 1) else None
        run = self.model._sample(self.formulation, given, options, self._priors)
        more = self._from_run(self.model, run, options, began)
        if len(more._params) < chains:
            return self._reported(run, False)
        has_subjects = "log_likelihood" in self.idata.children
        if has_subjects:
            more.add_subjects(seed)
        joined = type(self)(self.model, posterior.join(self._tree, more._tree))
        return (joined if has_subjects else joined._owing(options.threads, 0))._reported(run, False)

    @waiting("Saving the fit")
    def save(self, path: str | os.PathLike[str], *, subjects: bool = True) -> None:
        """Write one netCDF file, which `load` and ArviZ open.

        With `subjects=False` it holds no table, id, effect or likelihood of any subject.
        """
        storage.save(self, path, subjects)

    @waiting("Leaving out each subject")
    def loo(self, target: str = "joint", **options: Any) -> Any:
        """Return ArviZ's PSIS-LOO, leaving out one subject at a time.

        `target="joint"` scores markers and events together. "events" scores the events given the
        markers, which is the sharper way to compare associations. `options` go to `arviz.loo`.
        """
        return loo.loo(self, target, options)

    @waiting("Simulating studies")
    def posterior_predictive(
        self, draws: int = 100, random_seed: Seed = 0
    ) -> predictive.PredictiveCheck:
        """Compare the study with `draws` simulated ones, in which visits stop at the event."""
        return predictive.check(self.model, self._draws(draws), random_seed)

    def hazard_ratios(self, *, ci_prob: float = 0.95) -> Table:
        """Return exp(coefficient) by cause and term: its `median`, `lower` and `upper`."""
        return reports.hazard_ratios(self, ci_prob)

    def baseline_hazard(
        self, times: Sequence[float] | None = None, *, ci_prob: float = 0.95
    ) -> Table:
        """Return each cause's hazard with every covariate and association at 0."""
        return reports.baseline_hazard(self, times, ci_prob)

    @waiting("Averaging over draws")
    def random_effects(self, *, draws: int = 200) -> Table:
        """Return the posterior `mean` and `sd` of each subject's effects."""
        return reports.random_effects(self, self._draws(draws))

    @waiting("Averaging over draws")
    def class_probabilities(self, *, draws: int = 200) -> pd.DataFrame:
        """Return each subject's probability of each support point, for `Discrete` effects."""
        return reports.class_probabilities(self, self._draws(draws))

    @waiting("Averaging over draws")
    def fitted(self, *, draws: int = 200) -> Table:
        """Return each value's `linear_predictor`, `fitted` mean and `residual`, given b."""
        return residuals.fitted(self, self._draws(draws))

    @waiting("Averaging over draws")
    def residuals(self, kind: str = "marker", *, draws: int = 200) -> Table:
        """Return "marker" (standardised), "martingale" or "cox_snell" residuals."""
        return residuals.residuals(self, kind, self._draws(draws))

    @waiting("Averaging over draws")
    def linear_predictor(
        self, times: Sequence[float] | None = None, *, draws: int = 200
    ) -> pd.DataFrame:
        """Return each subject's log hazard ratio, at `times` or the end of follow-up."""
        return reports.linear_predictor(self, times, self._draws(draws))

    @waiting("Predicting risks")
    def predict_risk(
        self,
        visits: Any,
        subjects: Any = None,
        *,
        landmark: Any,
        times: Any = None,
        horizon: Any = None,
        draws: int = 200,
        ci_prob: float = 0.95,
        return_draws: bool = False,
    ) -> Any:
        """Predict each cause's cumulative incidence for subjects who are event-free at a landmark.

        Parameters
        ----------
        visits, subjects : DataFrame
            As for `Study`, but with no need for outcomes. Visits after the landmark are ignored.
        landmark : float, column name, or Series by id
        times : float or list
            On the study's clock, and the same for everyone.
        horizon : float, column name, or Series by id
            In place of `times`, one time for each subject.
        draws : int
            The number of evenly spaced posterior draws. Random effects are integrated by
            quadrature, so the answer is always the same.
        return_draws : bool
            Return an xarray with dims draw, subject, cause and time.

        Returns
        -------
        Table
            id, `cause`, `time`, `mean`, `lower` and `upper`, with "event-free" as one more
            cause. The interval is for the risk given these data, across the parameters.
        """
        question = questions.ask(self.model._design, visits, subjects, landmark)
        return risks.predict(question, self._draws(draws), times, horizon, ci_prob, return_draws)

    @waiting("Predicting markers")
    def predict_marker(
        self,
        visits: Any,
        subjects: Any = None,
        *,
        times: Any,
        landmark: Any = None,
        draws: int = 500,
        ci_prob: float = 0.95,
    ) -> Table:
        """Predict subjects' markers, given their values and survival up to the landmark.

        The landmark defaults to each subject's last value. The result has id, `marker`, `time`,
        `mean`, `lower` and `upper` for the mean, and `new_lower` and `new_upper` for a new value.
        They are on the scale of the formula's response, such as log(bili).
        """
        question = questions.ask(self.model._design, visits, subjects, landmark)
        return trajectories.predict(question, self._draws(draws), times, ci_prob)

    @waiting("Predicting risks")
    def population_risk(
        self,
        covariates: Any = None,
        *,
        times: Any,
        landmark: Any = 0.0,
        draws: int = 200,
        ci_prob: float = 0.95,
    ) -> Table:
        """Return the cumulative incidence, over all b, for each row of `covariates`.

        It is for those who are event-free at the landmark, which is a time or a column's name.
        Under delayed entry, neither it nor the times may come before anyone was observed.
        """
        return risks.population(
            self.model._design, covariates, self._draws(draws), landmark, times, ci_prob
        )

    @waiting("Predicting markers")
    def population_marker(
        self,
        covariates: Any = None,
        *,
        times: Any,
        draws: int = 500,
        ci_prob: float = 0.95,
    ) -> Table:
        """Return the markers' means over all b, had no one left, for each row of `covariates`."""
        return trajectories.population(
            self.model._design, covariates, self._draws(draws), times, ci_prob
        )

    def plot_prediction(
        self,
        visits: Any,
        subjects: Any = None,
        *,
        landmark: Any,
        horizon: float,
    ) -> Any:
        """Plot one subject's values and trajectory beside the risks, a row for each landmark."""
        from ._results.plots import plot_prediction

        return plot_prediction(self, visits, subjects, landmark, horizon)

    @waiting("Predicting and scoring risks")
    def score(
        self,
        study: Study | None = None,
        *,
        landmark: Any,
        horizon: Any,
        draws: int = 200,
        ci_prob: float = 0.95,
    ) -> scores.Scores:
        """Score the predicted risks of a study's subjects, by default those of the fit.

        `landmark` and `horizon` are times on the study's clock, or lists of them in pairs. The
        result has a row for each cause and pair, with `auc`, `brier` and `brier_null`, the Brier
        score of a model without covariates.
        """
        study = self.model.study if study is None else study
        predictions = scores.predict(self.model, self._draws(draws), study, landmark, horizon)
        return scores.score(predictions, self.model._design, ci_prob)

    def __repr__(self) -> str:
        return description.describe_fit(self)
