"""Several fits as one: pooled over imputations, or stacked by their predictions."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr
from scipy.optimize import linear_sum_assignment
from scipy.special import logsumexp

from .._check.measures import Scores
from .._errors import SpecificationError
from .._inference.mixture import all_draws, take_draws
from .._inference.posterior import Posterior
from .._model.design import Design
from .._predict import assumed, meaning
from .._progress import logger, waiting
from .._report import tree
from .._report.plots.draws import plot_draws
from .._report.table import Table, summarise
from .._spec.assume import Assume, read_assumptions
from .._storage import files
from .._typing import Floats, Seed
from .answers import Answers
from .fit import Fit

_DRAWS_TO_MATCH_CLASSES = 16


class Combination(Answers):
    """A mixture of fits' posteriors. `pool` and `stack` return one.

    It has the methods of a `Fit`, with the same arguments. `draws` counts those of all the fits
    together. Latent classes are numbered alike in every fit, by the subjects that they hold.

    Attributes
    ----------
    fits : dict
    weights : Series
    """

    def __init__(self, fits: Mapping[Any, Fit], weights: Floats) -> None:
        self.fits, self._classes_agree = _with_aligned_classes(dict(fits))
        self.weights = _by_name(fits, weights)

    @classmethod
    def _aligned(cls, fits: dict[Any, Fit], weights: Floats, classes_agree: bool) -> Self:
        """Mix fits whose classes have already been aligned, as far as they can be."""
        mixed = cls.__new__(cls)
        mixed.fits, mixed._classes_agree = fits, classes_agree
        mixed.weights = _by_name(fits, weights)
        return mixed

    @property
    def _posteriors(self) -> tuple[list[Posterior], Floats]:
        return [fit._posterior for fit in self.fits.values()], self.weights.to_numpy()

    @property
    def _designs(self) -> list[Design]:
        return [fit.model._design for fit in self.fits.values()]

    def _refuse_unlike_classes(self) -> None:
        if not self._classes_agree:
            raise SpecificationError(
                "The fits' latent classes cannot be numbered alike, as when they differ in number "
                "or are of other subjects. So results by class cannot be mixed, though risks and "
                "contrasts can. Ask each of `.fits` on its own."
            )

    def _refuse_unlike_terms(self) -> None:
        self._refuse_unlike_classes()
        meaning.refuse_other_terms(self._designs)

    @property
    def problems(self) -> list[str]:
        """The checks that failed, in any of the fits."""
        return [f"In fit {k!r}: {each}" for k, fit in self.fits.items() for each in fit.problems]

    @property
    def notes(self) -> list[str]:
        """The notes of all the fits, each once."""
        return list(dict.fromkeys(note for fit in self.fits.values() for note in fit.notes))

    @cached_property
    def _variables(self) -> list[str]:
        """The variables that mean the same in every fit."""
        self._refuse_unlike_terms()
        names = meaning.common_variables(self._designs)
        if len(names) < len(self._designs[0].layout.variables):
            logger.warning("Baselines that differ between the fits in their knots are left out.")
        return names

    @cached_property
    def idata(self) -> xr.DataTree:
        """ArviZ's tree of the population parameters, with the fits' draws in turn as one chain."""
        parts = take_draws(*self._posteriors, all_draws(self._posteriors[0]))
        each = [tree.parameters(p.design, p.draws[None])[self._variables] for p in parts]
        joined = xr.concat(each, "draw")
        draws = joined.assign_coords(draw=np.arange(joined.sizes["draw"]))
        return xr.DataTree.from_dict({"posterior": draws})

    @property
    def _rows(self) -> list[str]:
        return [row for x in self._variables for row in self._designs[0].layout.variables[x].rows]

    @property
    def params(self) -> pd.Series:
        """The posterior means."""
        means = self.weights.to_numpy() @ [fit.params[self._rows] for fit in self.fits.values()]
        return pd.Series(means, self._rows, name="mean")

    def summary(self, *, ci_prob: float = 0.95) -> pd.DataFrame:
        """Return each parameter's `mean`, `sd`, `lower` and `upper`, and `between`.

        That is the share of its variance that lies between the fits.
        """
        rows, weights, means, variances = self._rows, self.weights.to_numpy(), [], []
        for fit in self.fits.values():
            means.append(fit.params[rows])
            variances.append(pd.Series(fit._params.var(axis=(0, 1)), fit.model.parameters)[rows])
        between = weights @ (means - weights @ means) ** 2
        variance = between + weights @ variances
        posterior = self.idata["posterior"]
        draws = np.hstack([np.atleast_3d(posterior[name])[0] for name in self._variables])
        limits = {k: v for k, v in summarise(draws, ci_prob).items() if k != "mean"}
        columns = {"mean": weights @ means, "sd": np.sqrt(variance)} | limits
        return pd.DataFrame(columns | {"between": between / (variance + 1e-300)}, rows)

    def plot(self, kind: str = "forest", **options: Any) -> Any:
        """Draw ArviZ's "forest" or "dist" plot of the mixture, or its "trace" through the fits."""
        return plot_draws(self._designs[0], self.idata, kind, ["forest", "dist", "trace"], options)

    def _mean_of[T: pd.DataFrame](self, call: Callable[[Fit], T], columns: Sequence[str] = ()) -> T:
        frames = [call(fit) for fit in self.fits.values()]
        results = [name for name in frames[0] if name in columns or not columns]
        return meaning.weighted_mean(frames, self.weights.to_numpy(), results)

    def prior_influence(self) -> pd.DataFrame:
        """Return the mean of each fit's `prior_influence`."""
        rows = self._rows
        return self._mean_of(lambda fit: fit.prior_influence().filter(rows, axis=0))

    def fitted(self, *, draws: int = 200) -> Table:
        """Return the mean of each fit's `fitted` values."""
        meaning.refuse_other_markers(self._designs)
        columns = ["linear_predictor", "fitted", "residual"]
        return self._mean_of(lambda fit: fit.fitted(draws=draws), columns)

    def residuals(self, kind: str = "marker", *, draws: int = 200) -> Table:
        """Return the mean of each fit's `residuals`."""
        if kind == "marker":
            meaning.refuse_other_markers(self._designs)
        columns = ["fitted", "event", "expected", "residual"]
        return self._mean_of(lambda fit: fit.residuals(kind, draws=draws), columns)

    def linear_predictor(
        self, times: Sequence[float] | None = None, *, draws: int = 200
    ) -> pd.DataFrame:
        """Return the mean of each fit's `linear_predictor`."""
        self._refuse_unlike_terms()
        return self._mean_of(lambda fit: fit.linear_predictor(times, draws=draws))

    def random_effects(self, *, draws: int = 200) -> Table:
        """Return the `mean` and `sd` of each subject's effects, with what lies between the fits."""
        meaning.refuse_other_markers(self._designs)
        self._refuse_unlike_classes()

        def moments(fit: Fit) -> Table:
            table = fit.random_effects(draws=draws)
            table["sd"] = table["sd"] ** 2 + table["mean"] ** 2
            return table

        table = self._mean_of(moments)
        table["sd"] = np.sqrt(np.maximum(table["sd"] - table["mean"] ** 2, 0))
        return table

    def loo(self, target: str = "joint", **options: Any) -> Any:
        """Return the PSIS-LOO of the mixture, whose weights are taken as given.

        Each subject's Pareto k is the highest among the fits.
        """
        if target == "joint":
            meaning.refuse_other_markers(self._designs)
        each = [fit.loo(target, **options | {"pointwise": True}) for fit in self.fits.values()]
        if not all(found.elpd_i.coords.equals(each[0].elpd_i.coords) for found in each):
            raise SpecificationError("The fits are of different subjects.")
        weights = self.weights.to_numpy()
        elpd = logsumexp([found.elpd_i for found in each], axis=0, b=weights[:, None])
        return replace(
            each[0],
            elpd=elpd.sum(),
            se=np.sqrt(len(elpd) * elpd.var()),
            p=weights @ [found.p for found in each],
            elpd_i=each[0].elpd_i.copy(data=elpd),
            pareto_k=each[0].pareto_k.copy(data=np.fmax.reduce([x.pareto_k for x in each])),
            warning=any(found.warning for found in each),
            log_weights=None,
        )

    def _each(self, change: Callable[[Fit], Fit]) -> Self:
        return type(self)({k: change(fit) for k, fit in self.fits.items()}, self.weights.to_numpy())

    def thin(self, draws: int) -> Self:
        """Return the mixture of the thinned fits."""
        return self._each(lambda fit: fit.thin(draws))

    def add_subjects(self, random_seed: Seed = 0) -> Self:
        """Add `re` and the `log_likelihood` group to each fit's `idata`, and return the mixture."""
        for fit in self.fits.values():
            fit.add_subjects(random_seed)
        return self

    def extend(self, draws: int = 1000, *, random_seed: Seed = None, **options: Any) -> Self:
        """Return the mixture of the fits with `draws` more in each chain."""
        rng = np.random.default_rng(random_seed)
        return self._each(lambda fit: fit.extend(draws, random_seed=rng, **options))

    @waiting("Saving the fits")
    def save(self, path: str | os.PathLike[str], *, subjects: bool = True) -> None:
        """Write one netCDF file with every fit and its weight, which `load` opens.

        With `subjects=False` it holds no table, id, effect or likelihood of any subject.
        """
        trees = {name: fit._as_saved(subjects) for name, fit in self.fits.items()}
        mixture = files.Mixture(trees, self.weights.to_numpy(), self._classes_agree)
        files.write_file(mixture.to_tree(), path)

    def __repr__(self) -> str:
        verdict = self.problems or ["All checks passed."]
        return "\n".join(
            [f"{len(self.fits)} fits, with weights", self.weights.to_string(), *verdict]
        )


def _with_aligned_classes(fits: dict[Any, Fit]) -> tuple[dict[Any, Fit], bool]:
    """Number every fit's latent classes like the first's, and say if that could be done."""
    counts = {getattr(fit.model._design.membership, "k", 0) for fit in fits.values()}
    if counts == {0}:
        return fits, True
    is_known = [
        f.model._bound.has_study and not f._tree.attrs.get("own_term") for f in fits.values()
    ]
    if len(counts) > 1 or not all(is_known):
        return fits, False
    aligned, reference = {}, None
    for name, fit in fits.items():
        chances = fit.class_probabilities(draws=_DRAWS_TO_MATCH_CLASSES)
        reference = chances if reference is None else reference
        shared = reference.index.intersection(chances.index)
        overlap = reference.loc[shared].to_numpy().T @ chances.loc[shared].to_numpy()
        order = tuple(linear_sum_assignment(overlap, maximize=True)[1].tolist())
        relabelled = fit if order == tuple(range(len(order))) else fit._relabelled(order)
        if relabelled is None or not len(shared):
            return fits, False
        aligned[name] = relabelled
    return aligned, True


def _by_name(fits: Mapping[Any, Fit], weights: Floats) -> pd.Series:
    return pd.Series(weights, pd.Index(list(fits), tupleize_cols=False), name="weight")


def _named(fits: Any) -> dict[Any, Fit]:
    named = dict(fits if isinstance(fits, Mapping) else enumerate(np.atleast_1d(fits)))
    if len(named) < 2 or not all(isinstance(fit, Fit) for fit in named.values()):
        raise SpecificationError("Give two or more fits, in a list or by name.")
    return named


def pool(fits: Sequence[Fit]) -> Combination:
    """Pool the fits of one model to multiply imputed tables, by mixing their draws equally."""
    named = _named(fits)
    return Combination(named, np.full(len(named), 1 / len(named)))


def stack(
    fits: Sequence[Fit] | Mapping[Any, Fit],
    *,
    landmark: Any = None,
    horizon: Any = None,
    scores: Sequence[Scores] | None = None,
    assume: Assume | None = None,
) -> Combination:
    """Weight fits to one study so that their mean risk has the least cross-validated Brier score.

    Give a `landmark` and `horizon` for leave-one-out scores, with any `assume` that `Fit.score`
    needs. Or else give each fit's own `scores`, such as those of `cross_validate`.
    """
    named = _named(fits)
    if scores is None:
        designs, assume = [fit.model._design for fit in named.values()], read_assumptions(assume)
        assumed.refuse_unread(designs, assume)
        scores = [
            fit.score(landmark=landmark, horizon=horizon, assume=assumed.as_read_by(design, assume))
            for fit, design in zip(named.values(), designs, strict=True)
        ]
    if len(scores) != len(named):
        raise SpecificationError("Give one table of scores for each fit, in the same order.")
    return Combination(named, Scores.stacking_weights(scores))
