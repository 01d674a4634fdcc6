"""The specification of a joint model, and the calls that start from it."""

import time
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self

import pandas as pd

from ._data.cohort import Names
from ._data.study import Study
from ._design import Design
from ._errors import SpecificationError, choose
from ._inference.accuracy import Likelihoods
from ._inference.maximum import MaximumLikelihood, maximize
from ._inference.plan import Plan
from ._inference.pointwise import precisely
from ._inference.priors import Priors
from ._inference.sampling import Options, Run, sample
from ._integration import FINE_TIME_NODES, Integration, check_integration
from ._likelihood import Likelihood, Records
from ._progress import waiting
from ._results import conditional, convergence, description, predictive, simulation
from ._results.table import Table
from ._spec import Discrete, Hazard, Marker, Prior
from ._terms.clock import POPULATIONS
from ._threads import CORES
from ._typing import Seed

if TYPE_CHECKING:
    import pymc as pm

    from ._fit import Fit


class JointModel:
    """A joint model of markers and competing risks. It does not change once made.

    Parameters
    ----------
    study : Study
    markers : mapping of name to Marker
        A bare formula is short for `Marker(formula)`.
    hazards : mapping of name to Hazard
        One for each cause. A bare formula is short for `Hazard(formula)`.
    priors : mapping, optional
        A `Prior` for a variable, such as "dead_coef", or a row, such as "dead_coef[age]".
    random_effects : "normal" or Discrete
    population : "entrants" or "origin"
        Under delayed entry, whom the distribution of the random effects describes. For
        "entrants", hazards run from each subject's entry. For "origin", it holds at time 0, and
        those who enter are the survivors, so every covariate and trajectory must hold from 0.
    """

    @waiting("Reading the tables")
    def __init__(
        self,
        study: Study,
        markers: Mapping[str, Marker | str],
        hazards: Mapping[Any, Hazard | str],
        priors: Mapping[str, Prior] | None = None,
        random_effects: str | Discrete = "normal",
        *,
        population: str = "entrants",
    ) -> None:
        if not isinstance(study, Study):
            raise SpecificationError("A model takes a pmjoint.Study, which wraps your tables.")
        if random_effects not in ("normal", None) and not isinstance(random_effects, Discrete):
            raise SpecificationError("`random_effects` is 'normal' or Discrete(k).")
        discrete = random_effects if isinstance(random_effects, Discrete) else None
        choose(dict.fromkeys(POPULATIONS), population, "population")
        design = Design.learn(study, *read_specification(markers, hazards), discrete, population)
        self._assemble(study, design, priors or {}, discrete)

    def _assemble(
        self,
        study: Study | None,
        design: Design,
        priors: Mapping[str, Prior],
        discrete: Discrete | None,
    ) -> None:
        self._study, self._design, self._discrete = study, design, discrete
        self._given_priors, self._priors = dict(priors), Priors.resolve(design, priors)

    @classmethod
    def _restore(
        cls,
        study: Study | None,
        names: Names,
        state: dict[str, Any],
        markers: Mapping[str, Marker],
        hazards: Mapping[str, Hazard],
        priors: Mapping[str, Prior],
        discrete: Discrete | None,
    ) -> Self:
        """Rebuild a model from what it learned before."""
        model = cls.__new__(cls)
        model._assemble(
            study, Design.create(names, state, markers, hazards, discrete), priors, discrete
        )
        return model

    def __reduce__(self) -> tuple[Any, ...]:
        learned = self._study, self._design.names, self._design.state
        return self._restore, (
            *learned,
            dict(self.markers),
            dict(self.hazards),
            self._given_priors,
            self._discrete,
        )

    @property
    def study(self) -> Study:
        if self._study is None:
            raise SpecificationError(
                "This fit was saved without its subjects. It can summarise, predict and score a "
                "study that you give it, but this call needs the original data."
            )
        return self._study

    @property
    def markers(self) -> Mapping[str, Marker]:
        return MappingProxyType({name: m.spec for name, m in self._design.markers.items()})

    @property
    def hazards(self) -> Mapping[str, Hazard]:
        return MappingProxyType({name: c.spec for name, c in self._design.causes.items()})

    @property
    def priors(self) -> Mapping[str, Prior]:
        """The priors that replace defaults. Printing the model shows them all."""
        return MappingProxyType(self._given_priors)

    @property
    def random_effects(self) -> str | Discrete:
        return self._discrete or "normal"

    @property
    def population(self) -> str:
        return self._design.clock.population

    @property
    def parameters(self) -> list[str]:
        """The keys of `params`, and the rows of a summary."""
        return list(self._design.layout.rows)

    def with_study(self, study: Study) -> Self:
        """Return the same specification on other data, with knots and prior scales from those."""
        specification = self.markers, self.hazards, self.priors, self.random_effects
        return type(self)(study, *specification, population=self.population)

    @cached_property
    def _records(self) -> Records:
        return Records.of(self._design, self.study)

    @cached_property
    def _likelihoods(self) -> Likelihoods:
        return Likelihoods(self._records)

    def _likelihood(self, time_nodes: int | None) -> Likelihood:
        """Return the likelihood under a time rule. Only the latest one is kept."""
        self._likelihoods.keep(time_nodes or FINE_TIME_NODES)
        return self._likelihoods[time_nodes or FINE_TIME_NODES]

    def fit(
        self,
        formulation: str = "auto",
        *,
        draws: int | None = None,
        tune: int | None = None,
        chains: int | None = None,
        cores: int | None = None,
        target_accept: float | None = None,
        random_seed: Seed = None,
        progressbar: bool = True,
        integration: Integration | None = None,
    ) -> "Fit":
        """Sample the posterior with NUTS. A failed check gives a `ConvergenceWarning`.

        Parameters
        ----------
        formulation : "auto", "marginal" or "sampled"
            Whether the random effects are integrated out or sampled. "auto" takes the faster.
        draws : int, optional
            For each chain. The default is 1,000, and then more until R-hat is at most 1.01 and
            the bulk ESS at least 1,000.
        tune : int, optional
            Warm-up draws for each chain. Few are needed, since chains start near the mode.
        chains, cores : int, optional
            By default every core is used, with one chain each, from 2 to 4.
        target_accept : float, optional
            By default 0.75 with long steps, and then 0.8 or more if the posterior needs care.
        integration : GaussHermite or MonteCarlo, optional
            By default, the cheapest rule that moves no posterior mean by 0.05 sd.
        """
        from ._fit import Fit

        began = time.perf_counter()
        options = Options(draws, tune, chains, cores, target_accept, random_seed, progressbar)
        run = self._sample(formulation, integration, options)
        return Fit._from_run(self, run, options, began)._reported(run, progressbar)

    @waiting("Preparing the data")
    def _sample(
        self,
        formulation: str,
        integration: Integration | None,
        options: Options,
        priors: Priors | None = None,
    ) -> Run:
        """Sample. Given `priors` are taken as they are, and are not widened."""
        design = self._design
        design.refuse_unidentified()
        sampled = len(self.study) * design.effects.q * (formulation == "sampled")
        options.refuse_too_many(len(design.coordinates) + sampled)
        plan = Plan.make(
            self._records,
            priors or self._priors,
            formulation,
            integration,
            options.threads,
            widen=priors is None,
        )
        return sample(plan, options)

    @waiting("Building the PyMC model")
    def build(
        self, formulation: str = "auto", *, integration: Integration | None = None
    ) -> "pm.Model":
        """Return the model as a plain `pm.Model`, with the posterior that `fit` samples."""
        from ._pymc import build

        return build(self, Plan.make(self._records, self._priors, formulation, integration, CORES))

    @waiting("Preparing the data")
    def maximize(self, *, integration: Integration | None = None) -> MaximumLikelihood:
        """Maximise the marginal likelihood. Priors are ignored, but splines are penalised."""
        return maximize(self._records, integration)

    @waiting("Integrating the likelihood")
    def log_likelihood(
        self, params: Mapping[str, float], integration: Integration | None = None
    ) -> pd.Series:
        """Return each subject's marginal log-likelihood, with every constant.

        `params` is keyed like the rows of `Fit.summary`. By default each subject's rule is refined
        until a finer one agrees.
        """
        values = self._design.vector(params)
        check_integration(integration)
        likelihood = self._likelihood(integration.time_nodes if integration else None)
        if integration is None:
            result = precisely(self._records, likelihood, values).log_likelihood(values)
        else:
            result = likelihood.pointwise(values, likelihood.rule(integration))
        return pd.Series(result, self.study.ids, name="log_likelihood")

    def conditional_log_likelihood(self, params: Mapping[str, float], re: Any) -> pd.DataFrame:
        """Return the terms of each subject's likelihood at given random effects.

        `re` is a frame of subjects by effects, or one vector for all. The result holds the logs
        `markers`, `event` and `prior`; and, at the end of follow-up, `<cause>_hazard`,
        `<cause>_cumulative_hazard` and `survival`. With delayed entry and population="origin",
        `entry` is the log of the probability of entering, to subtract after integrating.
        """
        return conditional.terms(self, self._design.vector(params), re)

    @waiting("Integrating the likelihood")
    def likelihood_shortcuts(self, params: Mapping[str, float], re: Any = None) -> pd.DataFrame:
        """Return each subject's joint log-likelihood beside two shortcuts that are not it.

        The plug-in one fixes b at `re`, by default each subject's posterior mean. The separate
        one integrates the markers and the events each on its own, and multiplies.
        """
        return conditional.shortcuts(self, self._design.vector(params), re)

    @waiting("Integrating under each rule")
    def check_integration(
        self, params: Mapping[str, float], rules: list[Integration] | None = None
    ) -> Table:
        """Tabulate the log-likelihood under ever finer `rules`, and name the worst subjects.

        Errors are measured from the last rule. A Monte Carlo rule also gets its standard error.
        """
        return convergence.check(self, self._design.vector(params), rules)

    def integrand(
        self, params: Mapping[str, float], subject: Any, effect: str | None = None
    ) -> Table:
        """Tabulate one subject's terms along an `effect`, with the others at their means."""
        return conditional.integrand(self, self._design.vector(params), subject, effect)

    @waiting("Simulating")
    def simulate(
        self,
        params: Mapping[str, float],
        random_seed: Seed = None,
        *,
        subjects: int | pd.DataFrame | None = None,
        visits: Any = None,
        censoring: Any = None,
    ) -> Study:
        """Simulate a new study. Visits stop at the simulated event.

        Parameters
        ----------
        subjects : int or DataFrame, optional
            A number to draw from this study with replacement, or a table of covariates.
        visits : list of times, optional
            The schedule. By default subjects keep their visits, and go on at the usual gaps.
        censoring : float, (low, high) or array, optional
            A time for all, a uniform range, or a time for each subject. By default it is as in
            this study.
        """
        return simulation.simulate(
            self, self._design.vector(params), subjects, visits, censoring, random_seed
        )

    @waiting("Simulating studies")
    def prior_predictive(
        self, draws: int = 100, random_seed: Seed = 0
    ) -> predictive.PredictiveCheck:
        """Compare the study with ones simulated from the prior. See `Fit.posterior_predictive`."""
        return predictive.check(self, predictive.prior_draws(self, draws, random_seed), random_seed)

    def __repr__(self) -> str:
        return description.describe_model(self)


def read_specification(
    markers: Mapping[str, Marker | str], hazards: Mapping[Any, Hazard | str]
) -> tuple[dict[str, Marker], dict[str, Hazard]]:
    for what, given, kind in (("markers", markers, Marker), ("hazards", hazards, Hazard)):
        if not (
            isinstance(given, Mapping)
            and given
            and all(isinstance(v, kind | str) for v in given.values())
        ):
            raise SpecificationError(
                f"`{what}` maps one or more names to a {kind.__name__} or a formula."
            )
    causes = {}
    for name, hazard in hazards.items():
        spec = Hazard(hazard) if isinstance(hazard, str) else hazard
        causes[str(name)] = (
            spec if isinstance(name, str) or spec.status else replace(spec, status=name)
        )
    names = [*markers, *causes]
    for name in names:
        if (
            not isinstance(name, str)
            or not name
            or set(name) & set("/[]")
            or name in ("event-free", "re")
        ):
            raise SpecificationError(
                f"{name!r} cannot name a marker or a cause. Use text without '/' or brackets, "
                "other than 're' and 'event-free'. Hazard(status=) takes any label."
            )
        if names.count(name) > 1:
            raise SpecificationError(f"{name!r} names both a marker and a cause.")
    return {k: Marker(m) if isinstance(m, str) else m for k, m in markers.items()}, causes
