"""A fitted model. Its methods hand over to the layers below."""

import contextlib
import os
import time
import warnings
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from .._check import groups, residuals
from .._check.loo import MOST_LOO_VALUES, leave_one_out
from .._check.problems import failed_checks, notes, prior_influence
from .._errors import ConvergenceWarning, SpecificationError, check_count
from .._inference.labels import Labels
from .._inference.posterior import Posterior, from_run
from .._inference.sampling import Options, Run
from .._model.priors import Priors
from .._progress import logger, waiting
from .._quadrature.rules import Integration
from .._report import description, summaries, tree
from .._report.plots.draws import plot_draws
from .._report.table import Table
from .._storage import files
from .._threads import CORES
from .._typing import Floats, Seed
from .adoption import (
    adopt,
    as_sampled,
    constants_of,
    find_build,
    is_of_another,
    refuse_other_posterior,
    sample_pymc_model,
    sampled_model,
)
from .answers import Answers
from .model import JointModel

if TYPE_CHECKING:
    import pymc as pm

    from .._pymc.build import Built


class Fit(Answers):
    """A model with draws from its posterior. `JointModel.fit` and `load` return one.

    Parameters
    ----------
    model : JointModel
    idata : DataTree
        Draws of a built model, from `pm.sample` or any other sampler. It is not changed.
    name : str, optional
        The one given to `build`, if this model is in the draws more than once.

    Attributes
    ----------
    model : JointModel
    """

    def __init__(self, model: JointModel, idata: xr.DataTree, name: str | None = None) -> None:
        if not isinstance(model, JointModel) or "posterior" not in getattr(idata, "children", ()):
            raise SpecificationError("`Fit` takes a JointModel, and a tree with a posterior group.")
        if is_of_another(model._builds, idata, name):
            idata = as_sampled(idata)
        self.model, self._tree = model, groups.without_groups(idata)
        self._pending_draws: tuple[int, Seed] | None = None  # cores and seed for `_add_subjects`
        self._source: tuple[Built, pm.Model] | None = None  # the PyMC model that was sampled
        if "integration" not in idata.attrs:
            built = find_build(model._builds, constants_of(idata), name)
            self._adopt(built, built and sampled_model(built, idata), name)

    def _adopt(self, built: Built | None, root: pm.Model | None, name: str | None) -> None:
        self._source = None if built is None or root is None else (built, root)
        self._tree = adopt(self.model._bound, self._tree, built, root, name)
        self._with_pending_draws(CORES, 0)

    def _with_tree(self, idata: xr.DataTree) -> Self:
        fit = type(self)(self.model, idata, idata.attrs.get("prefix", "").removesuffix("::"))
        fit._source = self._source
        return fit

    def _relabelled(self, order: tuple[int, ...]) -> Self | None:
        """Return the fit whose class c is this one's class order[c], if the model allows it."""
        design = self.model._design
        if (params := Labels(self.model._bound.records).relabelled(self._params, order)) is None:
            return None
        idata = groups.without_groups(self._tree).copy()
        posterior = idata["posterior"].to_dataset().drop_vars("re", errors="ignore")
        draws = tree.parameters(design, params).drop_vars(tree.DRAW)
        idata["posterior"] = posterior.assign(draws.data_vars)
        return self._with_tree(idata)._with_pending_draws(CORES, 0)

    def __reduce__(self) -> tuple[Any, ...]:
        return (
            type(self),
            (self.model, groups.without_groups(self._tree)),
            {"_pending_draws": self._pending_draws},
        )

    @classmethod
    def _sample(
        cls,
        model: JointModel,
        formulation: str,
        integration: Integration | None,
        options: Options,
        priors: Priors | None = None,
    ) -> tuple[Self, Run[Any]]:
        began = time.perf_counter()
        run = model._bound.sample(formulation, integration, options, priors)
        posterior, effects = from_run(model._bound, run, began)
        idata = tree.to_tree(model._bound, run, effects)
        idata.attrs = dict(posterior.record)
        fit = cls(model, idata)
        vars(fit)["_posterior"] = posterior
        return fit if run.chains.interrupted else fit._with_pending_draws(
            options.threads, run.seed
        ), run

    @classmethod
    def _sample_pymc(
        cls,
        model: JointModel,
        root: pm.Model,
        name: str | None,
        options: Options,
        built: Built | None = None,
    ) -> tuple[Self, Run[Any]]:
        if built is None and hasattr(root, "named_vars"):
            built = find_build(model._builds, constants_of(root), name)
        if built is None:
            raise SpecificationError("`pymc_model` must be a PyMC model from this model's `build`.")
        fit = cls.__new__(cls)
        fit.model, fit._pending_draws = model, None
        fit._tree, run = sample_pymc_model(model._bound, built, root, options)
        fit._adopt(built, root, name)
        return fit, run

    def _with_pending_draws(self, cores: int, seed: Seed) -> Self:
        """Leave subjects' results to the first use of `idata`, unless there would be too many."""
        bound = self.model._bound
        if (
            bound.has_study
            and tree.is_small(bound, self._params)
            and not self._tree.attrs.get("own_term")
        ):
            self._pending_draws = cores, seed
        return self

    @property
    def idata(self) -> xr.DataTree:
        """ArviZ's tree, in the user's units.

        Groups other than the posterior and its statistics are computed when it is first used, and
        so is a marginal fit's `re`. Past 2,000 subjects or 2 GB, only `add_subjects` computes
        `re`, `log_likelihood` and `posterior_predictive`.
        """
        self._compute_pending()
        groups.add_groups(self._posterior, self._tree)
        return self._tree

    def _compute_pending(self) -> None:
        if self._pending_draws is not None:
            self._add_subjects(*self._pending_draws)

    @property
    def _with_subjects(self) -> xr.DataTree:
        """The tree without the groups that can be made again."""
        self._compute_pending()
        return groups.without_groups(self._tree)

    def _reported(self, run: Run[Any], say_notes: bool) -> Self:
        """Raise the error that ended a run, or else warn of any failed checks."""
        if (error := run.chains.error) is not None:
            error.fit = self  # type: ignore[attr-defined]
            error.add_note("The draws so far are in this exception's `fit` attribute.")
            raise error
        for note in self.notes if say_notes else ():
            logger.warning("%s", note)
        if found := self.problems:
            package = str(Path(__file__).parents[1])
            warnings.warn(
                " ".join(found),
                ConvergenceWarning,
                skip_file_prefixes=(package, contextlib.__file__.removesuffix(".py")),
            )
        return self

    @cached_property
    def _posterior(self) -> Posterior:
        statistics: Any = self._tree.children.get("sample_stats", {})
        divergences = int(statistics["diverging"].sum()) if "diverging" in statistics else 0
        params = tree.from_tree(self.model._design, self._tree)
        return Posterior(self.model._bound, params, self._tree.attrs, divergences)

    @property
    def _params(self) -> Floats:
        return self._posterior.params

    @property
    def _posteriors(self) -> tuple[list[Posterior], Floats]:
        return [self._posterior], np.ones(1)

    def _draws(self, draws: int) -> Floats:
        return self._posterior.subject_draws(draws)

    @property
    def formulation(self) -> str:
        return str(self._tree.attrs["formulation"])

    @property
    def integration(self) -> Integration:
        """The rule whose posterior was sampled."""
        return self._posterior.integration

    @property
    def params(self) -> pd.Series:
        """The posterior means, as `log_likelihood` and `simulate` take them."""
        return pd.Series(self._params.mean(axis=(0, 1)), self.model.parameters, name="mean")

    @property
    def problems(self) -> list[str]:
        """The checks that failed, each with what to do. It is empty if all passed."""
        return failed_checks(self._posterior, self._tree["posterior"].to_dataset())

    @property
    def notes(self) -> list[str]:
        """Where default priors were widened, where the result leans on them, and heavy ties."""
        return notes(self._posterior)

    def prior_influence(self) -> pd.DataFrame:
        """Return how much each parameter's posterior owes to the default priors.

        `moved` is how far they moved its mean, in posterior sds, and `share` is their part in its
        variance. Priors that you gave, and the smoothing of baselines, do not count.
        """
        return prior_influence(self._posterior)

    def summary(self, **options: Any) -> Any:
        """Return ArviZ's summary of the population parameters, unrounded.

        `options` go to `arviz.summary`, such as `ci_prob=0.95`.
        """
        import arviz as az

        defaults = {"var_names": list(self.model._design.layout.variables), "round_to": "none"}
        draws = self.idata if options.keys() & {"var_names", "group"} else self._tree
        with np.errstate(invalid="ignore", divide="ignore"):  # a fixed parameter has no R-hat
            summary = az.summary(draws, **defaults | options)
        return pd.DataFrame(summary) if isinstance(summary, pd.DataFrame) else summary

    def add_subjects(self, random_seed: Seed = 0) -> Self:
        """Add `re` and the `log_likelihood` group to `idata` if need be, and return the fit."""
        self._add_subjects(*self._pending_draws or (CORES, random_seed))
        return self

    @waiting("Drawing and scoring each subject's effects")
    def _add_subjects(self, cores: int, seed: Seed) -> None:
        model, params = self.model._bound, self._params
        tree.refuse_too_many(model, params)
        if "re" not in self._tree["posterior"] and model.design.effects.q:
            self._tree["posterior"]["re"] = tree.by_subject(
                model, tree.effects(self._posterior.effect_sampler, params, cores, seed)
            )
        if "log_likelihood" not in self._tree.children:
            values = tree.pointwise(self._posterior.pointwise, params, cores)
            self._tree["log_likelihood"] = tree.by_subject(model, values).to_dataset(name="joint")
        self._pending_draws = None

    def thin(self, draws: int) -> Self:
        """Return the fit with about `draws` evenly spaced draws in each chain."""
        check_count("draws", draws, 1, 10**6)
        every = max(self._params.shape[1] // draws, 1)
        return self._with_tree(
            self._with_subjects.isel(draw=slice(None, None, every), missing_dims="ignore")
        )

    @waiting("Preparing the data")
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
        record = self._tree.attrs
        accept = None if record.get("exact_normal") else record.get("target_accept")
        options = Options(draws, None, chains, cores, accept, seed, progressbar)
        if self._source is not None:
            built, root = self._source
            more, run = self._sample_pymc(self.model, root, None, options, built)
            refuse_other_posterior(self._params, more._params, self.model.parameters)
        elif record.get("pymc_model"):
            raise SpecificationError(
                "These draws are of a PyMC model that is not here. Give it to `fit(pymc_model=)`."
            )
        else:
            given = self.integration if record.get("integration_given", 1) else None
            more, run = self._sample(
                self.model, self.formulation, given, options, self._posterior.priors
            )
        if len(more._params) < chains:
            return self._reported(run, False)
        has_subjects = "log_likelihood" in self._with_subjects.children
        if has_subjects and not record.get("own_term"):
            more.add_subjects(seed)
        joined = self._with_tree(tree.join(self._with_subjects, more._tree))
        return (
            joined if has_subjects else joined._with_pending_draws(options.threads, 0)
        )._reported(run, False)

    @waiting("Saving the fit")
    def save(self, path: str | os.PathLike[str], *, subjects: bool = True) -> None:
        """Write one netCDF file, which `load` and ArviZ open.

        With `subjects=False` it holds no table, id, effect or likelihood of any subject.
        """
        files.write_file(self._as_saved(subjects), path)

    def _as_saved(self, subjects: bool) -> xr.DataTree:
        draws = self._with_subjects if subjects else groups.without_groups(self._tree)
        return files.to_tree(self.model._bound, draws, subjects)

    @waiting("Leaving out each subject")
    def loo(self, target: str = "joint", **options: Any) -> Any:
        """Return ArviZ's PSIS-LOO, leaving out one subject at a time.

        `target="joint"` scores markers and events together. "events" scores the events given the
        markers, which is the sharper way to compare associations. `options` go to `arviz.loo`.
        """
        most = max(MOST_LOO_VALUES // len(self.model.study) // len(self._params), 100)
        fit = self.thin(most) if self._params.shape[1] > most else self
        return leave_one_out(fit._posterior, fit._with_subjects, target, options)

    def plot(self, kind: str = "trace", **options: Any) -> Any:
        """Draw ArviZ's "trace", "rank", "dist", "forest" or "prior_posterior" plot.

        It is of the population parameters, without baselines' coefficients and centres' effects.
        `options` go to ArviZ, and the result is its `PlotCollection`.
        """
        draws = self.idata if kind == "prior_posterior" or "var_names" in options else self._tree
        kinds = ["trace", "rank", "dist", "forest", "prior_posterior"]
        return plot_draws(self.model._design, draws, kind, kinds, options)

    @waiting("Averaging over draws")
    def random_effects(self, *, draws: int = 200) -> Table:
        """Return the posterior `mean` and `sd` of each subject's effects."""
        stored = self._with_subjects["posterior"].get("re")
        values = None if stored is None else stored.to_numpy()
        return summaries.random_effects(self._posterior, self._posterior.draws(draws), values)

    @waiting("Averaging over draws")
    def fitted(self, *, draws: int = 200) -> Table:
        """Return each value's `linear_predictor`, `fitted` mean and `residual`, given b."""
        return residuals.fitted(self._posterior, self._draws(draws))

    @waiting("Averaging over draws")
    def residuals(self, kind: str = "marker", *, draws: int = 200) -> Table:
        """Return "marker" (standardised), "martingale" or "cox_snell" residuals."""
        return residuals.residuals(self._posterior, kind, self._draws(draws))

    @waiting("Averaging over draws")
    def linear_predictor(
        self, times: Sequence[float] | None = None, *, draws: int = 200
    ) -> pd.DataFrame:
        """Return each subject's log hazard ratio, at `times` or the end of follow-up."""
        return summaries.linear_predictor(self._posterior, times, self._draws(draws))

    def __repr__(self) -> str:
        return description.describe_fit(
            self._posterior, (self.problems or ["All checks passed."]) + self.notes
        )
