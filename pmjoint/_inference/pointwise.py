"""Integrals that are right for each subject on its own, where no errors cancel.

Most subjects need few nodes, and a few need many. So each gets the first rule that a finer one
confirms.
"""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from .._errors import ConvergenceWarning, few
from .._kernel.likelihood import Likelihood
from .._kernel.shard import Shard
from .._model.effects.base import Rule
from .._model.records import Records
from .._quadrature.nodes import Nodes
from .._quadrature.rules import (
    GaussHermite,
    Integration,
    finer_in_time,
    finer_over_effects,
    precise,
)
from .._threads import CORES
from .._typing import Floats, Ints

_TOLERANCE = 0.003  # in a subject's log-likelihood
_MONTE_CARLO = 10  # times the tolerance: these errors are independent, and fall slowly


def refine(
    count: int,
    first: Integration,
    evaluate: Callable[[Ints, Integration], Floats],
    tolerance: float,
    finer: Callable[[Integration], Integration | None],
    what: str | None,
    ids: Any,
) -> Iterator[tuple[Ints, Integration]]:
    """Yield groups of the `count` subjects, each with a rule that is good to `tolerance` for it.

    `evaluate` gives some subjects' results under a rule, shape (subjects, any). `finer` gives the
    next rule over the effects, or None past the last. A subject's rule depends on it alone. Those
    whom no rule serves get the finest, and a warning that names `what`, if given, and their `ids`.
    """
    if not isinstance(first, GaussHermite):
        tolerance *= _MONTE_CARLO
    everyone = np.arange(count)
    pending = [(everyone, first, evaluate(everyone, first))]
    unsettled: dict[int, float] = {}
    while pending:
        subjects, rule, values = pending.pop()
        is_open = np.ones(len(subjects), bool)
        for better in (finer(rule), finer_in_time(rule)):
            if better is None:
                continue
            chosen = np.flatnonzero(is_open)
            checked = evaluate(subjects[chosen], better) if len(chosen) else values[chosen]
            error = np.abs(checked - values[chosen]).max(axis=1, initial=0)
            is_off = ~(error <= tolerance)
            if not is_off.any():
                continue
            is_open[chosen[is_off]], off = False, subjects[chosen[is_off]]
            is_in_time, is_finite = better.time_nodes != rule.time_nodes, np.isfinite(error).all()
            is_last = (finer_in_time if is_in_time else finer)(better) is None
            if is_last or not is_finite:
                # The last rule is finer than the one that failed, so its own error is smaller.
                far = ~(error <= 10 * tolerance)
                unsettled |= dict(zip(subjects[chosen[far]], error[far], strict=True))
            # The last rule over the effects has yet to be checked over time.
            if is_finite and not (is_last and is_in_time):
                pending.append((off, better, checked[is_off]))
            else:
                yield off, better
        if is_open.any():
            yield subjects[is_open], rule
    if unsettled and what:
        warnings.warn(
            f"The integral for {what} has not settled for subjects {few(ids[list(unsettled)])}: "
            f"the finest rule still moves it by {np.max(list(unsettled.values())):.2g}, and its "
            "error may be larger.",
            ConvergenceWarning,
            stacklevel=2,
        )


class Pointwise:
    """A likelihood by subject, under rules that are checked at a few `draws` of the parameters.

    `likelihood` is that of all the `records`, under the first rule's time nodes.
    """

    def __init__(
        self,
        records: Records,
        likelihood: Likelihood,
        first: Integration,
        draws: Floats,
        tolerance: float = _TOLERANCE,
    ) -> None:
        self.size, q, rank = len(records.cohort), likelihood.effects.q, likelihood.rank

        def build(subjects: Ints, rule: Integration) -> tuple[Likelihood, Rule]:
            assert rule.time_nodes is not None
            own = likelihood
            if len(subjects) < self.size or rule.time_nodes != likelihood.time_nodes:
                own = Likelihood(records, rule.time_nodes, likelihood.has_markers, subjects)
            return own, likelihood.rule(rule)

        def evaluate(subjects: Ints, integration: Integration) -> Floats:
            own, rule = build(subjects, integration)
            return np.stack([own.pointwise(params, rule) for params in draws], axis=1)

        def finer(rule: Integration) -> Integration | None:
            is_integrated = likelihood.effects.is_continuous
            return finer_over_effects(rule, q, rank) if is_integrated else None

        first = replace(first, time_nodes=likelihood.time_nodes)
        groups = refine(
            self.size, first, evaluate, tolerance, finer, "the likelihood", records.cohort.ids
        )
        self.groups = [(subjects, *build(subjects, rule)) for subjects, rule in groups]

    def by_subject(
        self, method: Callable[[Shard, Floats, Nodes], Floats], params: Floats, cores: int = CORES
    ) -> Floats:
        """Apply a method of `Shard` that gives a result by subject."""
        parts = [own.by_subject(method, params, rule, cores) for _, own, rule in self.groups]
        result = np.empty((self.size, *parts[0].shape[1:]))
        for (subjects, *_), part in zip(self.groups, parts, strict=True):
            result[subjects] = part
        return result

    def log_likelihood(self, params: Floats, cores: int = CORES) -> Floats:
        return self.by_subject(Shard.pointwise, params, cores)


def precisely(records: Records, likelihood: Likelihood, params: Floats) -> Pointwise:
    """Check a fine rule at one set of parameters."""
    return Pointwise(records, likelihood, precise(likelihood.rank), params[None], _TOLERANCE / 10)
