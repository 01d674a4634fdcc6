"""Several fits as one: pooled over imputations, or stacked by their predictions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from .._check.measures import Scores
from .._errors import SpecificationError
from .._inference.diagnostics import thinned
from .._report.table import Table, summarise
from .._storage import encoding
from .._typing import Floats
from .fit import Fit

_MIXED, _FEWEST = 2000, 50  # draws


class Combination:
    """A mixture of fits' posteriors. `pool` and `stack` return one.

    Its methods take the arguments of `Fit`'s.

    Attributes
    ----------
    fits : dict
    weights : Series
    """

    def __init__(self, fits: Mapping[Any, Fit], weights: Floats) -> None:
        self.fits, self.weights = dict(fits), pd.Series(weights, list(fits), name="weight")

    @property
    def problems(self) -> list[str]:
        """The checks that failed, in any of the fits."""
        return [f"In fit {k!r}: {each}" for k, fit in self.fits.items() for each in fit.problems]

    def _mixed(self, method: str, *arguments: Any, **options: Any) -> Any:
        return_draws, ci_prob = options.pop("return_draws", False), options.get("ci_prob", 0.95)
        calls = [getattr(fit, method) for fit in self.fits.values()]
        counts = np.diff(np.round(np.r_[0, self.weights.cumsum()] * _MIXED)).astype(int)
        # Unless told how many, a fit would return few draws for a large batch of subjects.
        is_batch = method.startswith("predict") or method == "population_risk"
        shares = [{"draws": max(int(n), _FEWEST)} if is_batch else {} for n in counts]
        parts = [
            call(*arguments, **share | options, return_draws=True)
            for call, share in zip(calls, shares, strict=True)
        ]
        if not all(part.coords.equals(parts[0].coords) for part in parts):
            raise SpecificationError("The fits must have the same causes, markers and terms.")
        mixed = parts[0].isel(draw=np.zeros(_MIXED, int)).copy()
        mixed[...] = np.concatenate(
            [
                p.to_numpy()[np.arange(n) * len(p) // max(n, 1)]
                for p, n in zip(parts, counts, strict=True)
            ]
        )
        if return_draws:
            return mixed
        # Only its keys and its plot are kept.
        table = calls[0](
            *arguments, **options | ({} if method == "hazard_ratios" else {"draws": 1})
        )
        found = summarise(mixed.to_numpy(), ci_prob)
        found["mean"] = self.weights.to_numpy() @ [p.mean("draw").to_numpy().ravel() for p in parts]
        found["median"] = np.median(mixed, axis=0).ravel()
        for name in table.columns.intersection(list(found)):
            table[name] = found[name]
        return table

    def predict_risk(self, *arguments: Any, **options: Any) -> Any:
        return self._mixed("predict_risk", *arguments, **options)

    def predict_state(self, *arguments: Any, **options: Any) -> Any:
        return self._mixed("predict_state", *arguments, **options)

    def predict_count(self, *arguments: Any, **options: Any) -> Any:
        return self._mixed("predict_count", *arguments, **options)

    def population_risk(self, *arguments: Any, **options: Any) -> Any:
        return self._mixed("population_risk", *arguments, **options)

    def population_marker(self, *arguments: Any, **options: Any) -> Any:
        return self._mixed("population_marker", *arguments, **options)

    def contrast(self, *arguments: Any, **options: Any) -> Any:
        return self._mixed("contrast", *arguments, **options)

    def mediation(self, *arguments: Any, **options: Any) -> Any:
        return self._mixed("mediation", *arguments, **options)

    def hazard_ratios(self, *, per: Any = None, **options: Any) -> Table:
        """Every fit takes the steps of the first."""
        self._refuse_other_parameters()
        steps = next(iter(self.fits.values())).hazard_ratios(per=per)["per"]
        return self._mixed("hazard_ratios", per=steps.to_dict(), **options)

    def summary(self, *, ci_prob: float = 0.95) -> pd.DataFrame:
        """Return each parameter's `mean`, `sd`, `lower` and `upper`, and `between`.

        That is the share of its variance that lies between the fits.
        """
        self._refuse_other_parameters()
        fits, weights = list(self.fits.values()), self.weights.to_numpy()
        means = np.array([fit.params for fit in fits])
        between = weights @ (means - weights @ means) ** 2
        variance = between + weights @ [fit._params.var(axis=(0, 1)) for fit in fits]
        counts = np.round(weights / weights.max() * min(f._params[..., 0].size for f in fits))
        draws = np.vstack(
            [thinned(f._params, max(int(n), 1)) for f, n in zip(fits, counts, strict=True)]
        )
        limits = {k: v for k, v in summarise(draws, ci_prob).items() if k != "mean"}
        columns = {"mean": weights @ means, "sd": np.sqrt(variance)} | limits
        return pd.DataFrame(
            columns | {"between": between / (variance + 1e-300)}, fits[0].params.index
        )

    def _refuse_other_parameters(self) -> None:
        def meaning(fit: Fit) -> str:
            design = fit.model._design
            knots = [list(cause.baseline.knots) for cause in design.causes.values()]
            transforms = [formula.state["transforms"] for formula in design.predictors]
            return encoding.dumps([design.layout.rows, knots, transforms])

        if len(set(map(meaning, self.fits.values()))) > 1:
            raise SpecificationError(
                "The fits' parameters differ, or are for other knots, centres or scales, so they "
                "cannot be mixed. Predictions and contrasts can. Give splines their `knots=`, and "
                "write I(age - 50) for center(age)."
            )

    def __repr__(self) -> str:
        verdict = self.problems or ["All checks passed."]
        return "\n".join(
            [f"{len(self.fits)} fits, with weights", self.weights.to_string(), *verdict]
        )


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
) -> Combination:
    """Weight fits to one study so that their mean risk has the least cross-validated Brier score.

    Give a `landmark` and `horizon` for leave-one-out scores, or else each fit's own `scores`, such
    as those of `cross_validate`.
    """
    named = _named(fits)
    if scores is None:
        scores = [fit.score(landmark=landmark, horizon=horizon) for fit in named.values()]
    if len(scores) != len(named):
        raise SpecificationError("Give one table of scores for each fit, in the same order.")
    return Combination(named, Scores.stacking_weights(scores))
