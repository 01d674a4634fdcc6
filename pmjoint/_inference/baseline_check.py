"""Asks whether baselines need more knots: when a model is made, and again once it is fitted.

The events alone show the hazard of those at risk, whoever they are. The baseline is that divided by
their mean relative hazard, which only a fit shows. It can be rough where the events are smooth, as
when all subjects' markers rise sharply together.
"""

from functools import partial

import numpy as np

from .._errors import few
from .._formula.formula import Counts
from .._kernel.likelihood import Likelihood
from .._kernel.shard import Shard
from .._model.design import Design
from .._model.knot_search import Demands, better_knots
from .._model.knots import Knots
from .._model.priors import Priors
from .._model.records import Records
from .._model.rows import factors
from .._quadrature.rules import rule_sequence
from .._threads import CORES
from .._typing import Floats, Ints
from .laplace import Laplace

# In simulations, these kept the first knots for every constant, Gompertz and rising Weibull hazard.
# Fits began to diverge at smoothing scales over 3.
_FROM_EVENTS = Demands(log_evidence=2.0, risk=0.005, added_knots=0, strained_scale=3.0)
# A second fit is slow and changes the parameters, so a close call must not be reopened. With a
# knot more, the first model cannot take the second one's parameters for its own.
_FROM_FIT = Demands(log_evidence=5.0, risk=0.01, added_knots=1, strained_scale=np.inf)


def hazards_with_free_knots(design: Design, priors: Priors) -> dict[str, int]:
    """Number the hazards whose knots are ours to choose.

    A user's prior for a baseline's coefficients was written for its knots as they are.
    """
    given = [i for i, c in enumerate(priors.coordinates) if c.distribution == "Fixed"]
    given += [i for each in priors.replacements for i in each.positions]
    given += [i for positions in priors.external.values() for i in positions]
    return {
        name: k
        for k, (name, cause) in enumerate(design.causes.items())
        if cause.baseline.default_knots
        and cause.spec.knots is None
        and not np.isin(cause.baseline_index[:, :-1], given).any()
    }


def knots_for_events(records: Records, hazards: dict[str, int]) -> Knots:
    """Return new knots for those of these hazards whose events show a need."""
    found = {}
    for name, k in hazards.items():
        offset = partial(_offset, records, k) if records.design.causes[name].spec.offset else None
        found[name] = better_knots(records, k, offset, _FROM_EVENTS)
    return {name: knots for name, knots in found.items() if knots}


def knots_for_fit(laplace: Laplace, priors: Priors) -> Knots:
    """As `knots_for_events`, with each subject's time at risk weighted by its fitted hazard."""
    records, params = laplace.quadrature.likelihoods.records, laplace.params
    hazards = {
        name: k
        for name, k in hazards_with_free_knots(records.design, priors).items()
        if not records.design.causes[name].is_baseline_alone
    }
    if not hazards:
        return {}
    records, effects = _draw_subjects(records, laplace.quadrature.likelihood, params)

    found = {
        name: better_knots(records, k, partial(_fitted, records, k, params, effects), _FROM_FIT)
        for name, k in hazards.items()
    }
    return {name: knots for name, knots in found.items() if knots}


def describe_refit(design: Design) -> str:
    return (
        f"A first fit showed that the baseline of {few(design.refitted)} needs more knots, so they "
        "were added. These parameters are those of the result's own `model`."
    )


def _offset(
    records: Records, k: int, subject: Ints, time: Floats, counts: Counts
) -> tuple[Floats, Floats]:
    """A `LogRatio` before anything is fitted."""
    (cause,) = records.design.select([k])
    return cause.offset_at(records.cohort, subject, time, counts), np.empty((len(time), 0))


def _fitted(
    records: Records,
    k: int,
    params: Floats,
    effects: Floats,
    subject: Ints,
    time: Floats,
    counts: Counts,
) -> tuple[Floats, Floats]:
    """A `LogRatio` at these parameters and effects."""
    (cause,) = records.design.select([k])
    (rows,) = records.design.hazards(records.cohort, subject, time, [k], False, counts)
    associations = cause.coef[[not each.is_plain for each in cause.coefficients]]
    # The log hazard is linear in each coefficient, so a step of 1 gives its derivative.
    moved = np.vstack([params, params + np.eye(len(params))[associations]])
    logs = rows.predictor(factors(moved), effects) + np.zeros((len(moved), 1))
    if np.any(curves := cause.state["curves"]):
        # The priors smooth the sum of the baseline and these curves, and so must the search.
        logs -= moved[:, cause.coef] @ (cause.baseline.basis(time) @ curves).T
    return logs[0], (logs[1:] - logs[0]).T


def _draw_subjects(
    records: Records, likelihood: Likelihood, params: Floats
) -> tuple[Records, Floats]:
    """Draw each subject's latent class, if any, and then its b among the nodes of a rule.

    With the data, a draw is a sample of the whole model. The means of b are not: they follow each
    subject's own events too closely.
    """
    rng, rule = np.random.default_rng(0), likelihood.rule(rule_sequence(likelihood.rank)[0])
    if records.is_mixture:
        shares = likelihood.by_subject(Shard.class_shares, params, rule, CORES)
        is_past = shares.cumsum(axis=1)[:, :-1] < rng.random((len(shares), 1))
        records = records.in_classes(is_past.sum(axis=1))
        likelihood = Likelihood(records, likelihood.time_nodes)
    if not likelihood.effects.q:
        return records, np.empty((len(records.cohort), 0))
    nodes = rule.nodes(params)
    draws = [shard.draw(params, nodes, None, rng.random) for shard in likelihood.shards]
    return records, np.concatenate(draws)
