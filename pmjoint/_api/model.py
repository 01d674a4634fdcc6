"""The specification of a joint model, and the calls that start from it."""

from collections.abc import Callable, Mapping
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self

import pandas as pd

from .._check import conditional, predictive
from .._check.integration import integration_table
from .._errors import SpecificationError, choose, few
from .._inference.bound import BoundModel
from .._inference.maximum import maximize
from .._inference.pointwise import precisely
from .._inference.sampling import Options, Run
from .._model.clock import POPULATIONS
from .._model.design import Design
from .._model.specification import read_specification
from .._progress import stage, waiting
from .._quadrature.rules import Integration, check_integration
from .._report import description
from .._report.table import Table
from .._simulate.priors import prior_draws
from .._simulate.simulation import simulate
from .._spec.effects import Discrete, LatentClasses
from .._spec.hazard import Hazard
from .._spec.marker import Marker
from .._spec.prior import Prior
from .._typing import Seed
from .maximum import MaximumLikelihood
from .study import Study, study_data

# Public signatures quote these names, or `inspect.signature` could not show them in a notebook.
if TYPE_CHECKING:
    import pymc as pm

    from .._pymc.build import Built
    from .fit import Fit

_KEPT_BUILDS = 16


class JointModel:
    """A joint model of markers and events. It does not change once made.

    Parameters
    ----------
    study : Study
    markers : mapping of name to Marker
        A bare formula is short for `Marker(formula)`.
    hazards : mapping of name to Hazard
        One for each cause, recurrent event or transition. A bare formula is short for
        `Hazard(formula)`. Either this or `markers` may be empty.
    priors : mapping, optional
        A `Prior` for a variable, such as "dead_coef", or a row, such as "dead_coef[age]". A
        number fixes the parameter. A tuple of rows shares a prior, such as `Prior("Horseshoe")`.
    random_effects : "normal", "independent", "by_marker", LatentClasses or Discrete
        Normal effects are all correlated, or none are, or only those of one marker.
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
        priors: Mapping[Any, Prior | float] | None = None,
        random_effects: str | Discrete | LatentClasses = "normal",
        *,
        population: str = "entrants",
    ) -> None:
        data = study_data(study, "A model needs a study")
        choose(dict.fromkeys(POPULATIONS), population, "population")
        specification = read_specification(markers, hazards, random_effects)
        self._bound = BoundModel.learn(data, specification, population, priors or {})
        self._builds: list[Built] = []  # the latest last, to know their draws again

    @classmethod
    def _of(cls, bound: BoundModel) -> Self:
        model = cls.__new__(cls)
        model._bound, model._builds = bound, []
        return model

    def __reduce__(self) -> tuple[Any, ...]:
        return self._of, (self._bound,)

    @property
    def _design(self) -> Design:
        return self._bound.design

    @cached_property
    def study(self) -> Study:
        return Study._of(self._bound.study)

    @property
    def markers(self) -> Mapping[str, Marker]:
        return MappingProxyType(self._design.specification.markers)

    @property
    def hazards(self) -> Mapping[str, Hazard]:
        return MappingProxyType(self._design.specification.hazards)

    @property
    def priors(self) -> Mapping[str, Prior | float]:
        """The priors that replace defaults. Printing the model shows them all."""
        return MappingProxyType(self._bound.given_priors)

    @property
    def random_effects(self) -> str | Discrete | LatentClasses:
        return self._design.specification.random_effects

    @property
    def population(self) -> str:
        return self._design.clock.population

    @property
    def parameters(self) -> list[str]:
        """The keys of `params`, and the rows of a summary."""
        return list(self._design.layout.rows)

    def with_study(self, study: Study) -> Self:
        """Return the same specification on other data, with knots and prior scales from those."""
        return self._of(self._bound.with_study(study_data(study, "A model needs a study")))

    @waiting("Preparing the data")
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
        pymc_model: "pm.Model | None" = None,  # noqa: UP037
        name: str | None = None,
    ) -> "Fit":  # noqa: UP037
        """Sample the posterior with NUTS. A failed check gives a `ConvergenceWarning`.

        If the fit shows that a default baseline needs more knots, it is done again with them. The
        result's `model` is then that richer model, and its `notes` say so.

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
        pymc_model : pm.Model, optional
            A model from `build` that you have added to. It is sampled as it stands, from its mode
            and with the same checks, and the result has your variables too.
        name : str, optional
            The one given to `build`, if this model is in `pymc_model` more than once.
        """
        from .fit import Fit

        options = Options(draws, tune, chains, cores, target_accept, random_seed, progressbar)
        if pymc_model is None:
            fit, run = self._sample(formulation, integration, options)
        elif formulation != "auto" or integration is not None:
            raise SpecificationError(
                "`pymc_model` has its formulation and rule: give those to `build`."
            )
        else:
            fit, run = Fit._sample_pymc(self, pymc_model, name, options)
        return fit._reported(run, progressbar)

    def _sample(
        self, formulation: str, integration: Integration | None, options: Options
    ) -> tuple[Fit, Run[Any]]:
        """Sample, and start again with more knots for as long as a baseline needs them."""
        from .fit import Fit

        fit, run = Fit._sample(self, formulation, integration, options)
        if run.chains.interrupted or not (knots := fit._posterior.needed_knots):
            return fit, run
        stage(f"Fitting again, with more knots for {few(knots)}", at_once=options.progressbar)
        richer = self._of(self._bound.with_knots_of_fit(knots))
        return richer._sample(formulation, integration, options)

    @waiting("Building the PyMC model")
    def build(
        self,
        formulation: str = "auto",
        *,
        integration: Integration | None = None,
        quadrature: str | None = None,
        given: Mapping[str, Any] | None = None,
        extra: Callable[[Any], Any] | None = None,
        name: str = "",
    ) -> "pm.Model":  # noqa: UP037
        """Return the model as a `pm.Model`, with the posterior that `fit` samples.

        Inside `with pm.Model():` it adds to that model, and returns it.

        Parameters
        ----------
        formulation, integration
            As for `fit`.
        quadrature : "kernel" or "pytensor", optional
            How a marginal model integrates. "kernel", the default, is one fast Op. "pytensor" is
            ordinary operations, with a term for each subject and second derivatives.
        given : mapping, optional
            Your own PyMC variables or expressions, for rows or variables of the summary. They
            replace those priors.
        extra : callable, optional
            Takes effects of shape (..., subjects, effects), and returns your own log-likelihood
            term, of shape (..., subjects). Subjects are in the order of `study.ids`. The term is
            sampled with the rest, or integrated with it by the "pytensor" quadrature.
        name : str, optional
            A prefix for its variables and dimensions, as in "trial::dead_coef".
        """
        from .._pymc.build import build

        built = build(self._bound, formulation, integration, quadrature, given or {}, extra, name)
        self._builds = [*self._builds[1 - _KEPT_BUILDS :], built]
        return built.root

    @waiting("Preparing the data")
    def maximize(self, *, integration: Integration | None = None) -> MaximumLikelihood:
        """Maximise the marginal likelihood.

        Priors are ignored, but splines are penalised, and a fixed parameter stays fixed.
        """
        found = maximize(self._bound, integration)
        model = self if found.model is self._bound else self._of(found.model)
        return MaximumLikelihood(model, found)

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
        likelihood = self._bound.likelihood(integration.time_nodes if integration else None)
        if integration is None:
            result = precisely(self._bound.records, likelihood, values).log_likelihood(values)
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
        return conditional.terms(self._bound, self._design.vector(params), re)

    @waiting("Integrating the likelihood")
    def likelihood_shortcuts(self, params: Mapping[str, float], re: Any = None) -> pd.DataFrame:
        """Return each subject's joint log-likelihood beside two shortcuts that are not it.

        The plug-in one fixes b at `re`, by default each subject's posterior mean. The separate
        one integrates the markers and the events each on its own, and multiplies.
        """
        return conditional.shortcuts(self._bound, self._design.vector(params), re)

    @waiting("Integrating under each rule")
    def check_integration(
        self, params: Mapping[str, float], rules: list[Integration] | None = None
    ) -> Table:
        """Tabulate the log-likelihood under ever finer `rules`, and name the worst subjects.

        Errors are measured from the last rule. A Monte Carlo rule also gets its standard error.
        """
        return integration_table(self._bound, self._design.vector(params), rules)

    def integrand(
        self, params: Mapping[str, float], subject: Any, effect: str | None = None
    ) -> Table:
        """Tabulate one subject's terms along an `effect`, with the others at their means."""
        return conditional.integrand(self._bound, self._design.vector(params), subject, effect)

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
            The schedule. By default subjects keep their visits. After a real event, they go on with
            those of a similar subject who was followed for longer.
        censoring : float, (low, high) or array, optional
            A time for all, a uniform range, or a time for each subject. By default it is as in
            this study.
        """
        values = self._design.vector(params)
        return Study._of(simulate(self._bound, values, subjects, visits, censoring, random_seed))

    @waiting("Simulating studies")
    def prior_predictive(
        self, draws: int = 100, random_seed: Seed = 0
    ) -> predictive.PredictiveCheck:
        """Compare the study with ones simulated from the prior. See `Fit.posterior_predictive`."""
        params = prior_draws(self._bound, draws, random_seed)
        return predictive.check([(self._bound, params)], random_seed)

    def __repr__(self) -> str:
        return description.describe_model(self._bound)
