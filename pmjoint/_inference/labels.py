"""Keeps latent classes' labels still. Relabelling them is a linear map of the parameters."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import combinations, permutations

import numpy as np

from .._data.cohort import LATENT_CLASS
from .._kernel.likelihood import Likelihood
from .._model.design import Design
from .._model.hazard import HazardModel
from .._model.priors import Priors
from .._model.records import Records
from .._quadrature.rules import rule_sequence
from .._typing import Floats, Ints
from .space import Space

_SUBJECTS, _TRIED = 2000, 200  # on whom the maps are found, and tried
_ALL_ORDERS = 4  # classes, beyond which draws are compared only with swaps of two
_SAME_LOG_LIKELIHOOD = 0.05  # of a subject, under the coarsest rule

type Order = tuple[int, ...]  # new class c is old class order[c]


class Labels:
    """`is_symmetric` says if the maps leave the likelihood as it is."""

    def __init__(self, records: Records) -> None:
        self._design = design = records.design
        assert design.membership is not None
        self._membership, self._k = design.membership, design.membership.k
        outcomes = records.outcomes
        subject = np.repeat(np.arange(0, len(outcomes.end), len(outcomes.end) // _SUBJECTS + 1), 2)
        share = np.resize([1.0, 0.4, 0.9, 0.1], len(subject))
        time = outcomes.entry[subject] + share * (outcomes.end - outcomes.entry)[subject]
        cohorts = [each.cohort for each in records.classes]
        counts = dict.fromkeys(design.causes, np.arange(len(time), dtype=float) % 5)
        self._columns = {
            id(formula): np.array([formula.rows(c, subject, time, True, counts) for c in cohorts])
            for formula in design.predictors
        }
        self._prior = lambda params: self._membership.probabilities(
            records.cohort, outcomes.entry, params
        )
        self.matrix: Callable[[Order], Floats] = cache(self._matrix)
        # The maps know only design columns, so the likelihood says if they are the whole story.
        space = Space(design, Priors.resolve(design, {}))
        params = space.at(np.random.default_rng(0).normal(0, 0.2, space.size)).params
        likelihood = Likelihood(records, 7, subjects=np.unique(subject)[:_TRIED])
        rule = likelihood.rule(rule_sequence(likelihood.rank)[0])
        self._pointwise = lambda params: likelihood.pointwise(params, rule)
        self.is_symmetric = all(
            self._fit_alike(self.matrix(o) @ params, params) for o in self._swaps()
        )

    def _fit_alike(self, new: Floats, old: Floats) -> bool:
        return np.allclose(self._pointwise(new), self._pointwise(old), 1e-6, 1e-5)

    def relabelled(self, draws: Floats, order: Order) -> Floats | None:
        """Relabel draws (..., parameters), also where the class is in `random=`.

        Return None if the model has no parameters under which the new labels fit as the old did.
        """
        design, effects = self._design, self._design.effects
        moved, change = draws @ self.matrix(order).T, np.eye(effects.q)  # b becomes change @ b
        for predictor in design.sources.predictors.values():
            z = self._columns[id(predictor.formulas["random"])]
            change[np.ix_(predictor.effects, predictor.effects)] = self._solve(z, z, order)
        if not np.allclose(change, np.eye(effects.q)):
            _change_effects(design, moved, change)
        first = (0,) * (draws.ndim - 1)
        # Other coordinates for b place the nodes differently, so the two agree less closely.
        gaps = self._pointwise(moved[first]) - self._pointwise(draws[first].copy())
        return moved if np.abs(gaps).max() < _SAME_LOG_LIKELIHOOD else None

    def _swaps(self) -> Iterator[Order]:
        for a, b in combinations(range(self._k), 2):
            yield tuple({a: b, b: a}.get(c, c) for c in range(self._k))

    def _solve(self, columns: Floats, old: Floats, order: Order) -> Floats:
        """Return T, for which `columns` T is what the `old` ones are after the relabelling."""
        new, target = np.concatenate(columns), np.concatenate(old[list(order)])
        sizes = np.linalg.norm(new, axis=0) + 1e-300
        return np.linalg.lstsq(new / sizes, target)[0] / sizes[:, None]

    def _matrix(self, order: Order) -> Floats:
        matrix = np.eye(len(self._design.layout.rows))
        for predictor in self._design.sources.predictors.values():
            x = self._columns[id(predictor.formulas["fixed"])]
            x = x[..., x.shape[2] - len(predictor.coef) :]
            matrix[np.ix_(predictor.coef, predictor.coef)] = self._solve(x, x, order)
        for cause in self._design.causes.values():
            self._relabel_hazard(cause, order, matrix)
        among = (np.eye(self._k)[list(order[1:])] - np.eye(self._k)[order[0]])[:, 1:]
        coef = self._membership.coef
        matrix[np.ix_(coef, coef)] = np.kron(among, np.eye(len(coef) // (self._k - 1)))
        return matrix

    def _relabel_hazard(self, cause: HazardModel, order: Order, matrix: Floats) -> None:
        index, x = cause.baseline_index, self._columns[id(cause.formulas["terms"])]
        strata = np.ones((*x.shape[:2], 1))
        cells = cause.stratification.cells
        for factor, codes in zip(cause.stratification.factors.values(), cells.T, strict=True):
            strata = strata * self._columns[id(factor)][..., codes]
        if LATENT_CLASS in cause.spec.stratified_by:
            j, old = cause.spec.stratified_by.index(LATENT_CLASS), cells.copy()
            old[:, j] = np.array(order)[cells[:, j]]
            before = (old[:, None] == cells).all(axis=2).argmax(axis=1)
            matrix[index.ravel()] = matrix[index[before].ravel()]
        alike: dict[tuple[object, ...], list[int]] = {}
        for j, c in enumerate(cause.coefficients):
            alike.setdefault((c.link, c.effect, c.curve), []).append(j)
        for members in alike.values():
            own, at = x[..., [cause.coefficients[j].column for j in members]], cause.coef[members]
            is_plain = cause.coefficients[members[0]].is_plain
            # A new reference class moves the baseline's level.
            found = self._solve(
                np.concatenate([own, strata], axis=2) if is_plain else own, own, order
            )
            matrix[np.ix_(at, at)] = found[: len(at)]
            for baseline, shift in zip(index, found[len(at) :], strict=False):
                matrix[np.ix_(cause.baseline.constant(baseline), at)] += shift

    def leaves_alone(self, positions: list[int]) -> bool:
        """Say if no relabelling changes the parameters at these positions."""
        same = np.eye(len(self._design.layout.rows))[positions]
        return all(np.allclose(self.matrix(o)[positions], same, atol=1e-7) for o in self._swaps())

    def in_order(self, params: Floats) -> Floats:
        """Number the classes by the mean of the first marker that differs, or else by size."""
        if not self.is_symmetric:
            return params
        keys: Ints | Floats = -self._prior(params).mean(axis=0)
        for predictor in reversed(self._design.sources.predictors.values()):
            if LATENT_CLASS in predictor.formulas["fixed"].columns:
                x = self._columns[id(predictor.formulas["fixed"])]
                keys = (
                    x[..., x.shape[2] - len(predictor.coef) :].mean(axis=1) @ params[predictor.coef]
                )
        return self.matrix(tuple(np.argsort(keys).tolist())) @ params

    def nearest(self, draws: Floats, centre: Floats, covariance: Floats) -> Floats:
        """Relabel each of the `draws` (..., parameters) to lie nearest to a mode."""
        if not self.is_symmetric:
            return draws
        orders: Sequence[Order] = list(permutations(range(self._k)))
        if self._k > _ALL_ORDERS:
            orders = [tuple(range(self._k)), *self._swaps()]
        sd = np.sqrt(np.diag(covariance))
        scale = np.divide(1, sd, out=np.zeros(len(sd)), where=sd > 0)
        precision = np.linalg.pinv(covariance * scale * scale[:, None], 1e-10, hermitian=True)
        best, least = draws, np.full(draws.shape[:-1], np.inf)
        for order in orders:
            moved = draws if order == orders[0] else draws @ self.matrix(order).T
            offset = (moved - centre) * scale
            distance = ((offset @ precision) * offset).sum(axis=-1)
            best, least = (
                np.where((distance < least)[..., None], moved, best),
                np.minimum(distance, least),
            )
        return best


def _change_effects(design: Design, params: Floats, change: Floats) -> None:
    """Restate, in place, the covariance of b and any coefficients of b for `change` @ b."""
    q, index = design.effects.q, design.effects.covariance_index(params.shape[-1])
    (i, j), spread = np.triu_indices(q, 1), np.where(index >= 0, params[..., index], 0)
    covariance = np.zeros((*params.shape[:-1], q, q)) + np.eye(q)
    covariance[..., i, j] = covariance[..., j, i] = spread[..., q:]
    covariance = change @ (covariance * spread[..., :q, None] * spread[..., None, :q]) @ change.T
    sd = np.sqrt(np.diagonal(covariance, axis1=-2, axis2=-1))
    spread = np.concatenate([sd, covariance[..., i, j] / (sd[..., i] * sd[..., j])], axis=-1)
    params[..., index[index >= 0]] = spread[..., index >= 0]
    inverse = np.linalg.pinv(change)
    for cause in design.causes.values():
        pairs = list(zip(cause.coef, cause.coefficients, strict=True))
        for column in {c.column for c in cause.coefficients if c.effect is not None}:
            own = {position: c.effect for position, c in pairs if c.column == column}
            places = np.array(list(own.values()), np.intp)
            params[..., list(own)] = params[..., list(own)] @ inverse[np.ix_(places, places)]
