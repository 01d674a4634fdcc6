"""Tables for a paper: hazard ratios, baselines, and subjects' effects."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from .._data.times import read_time_list
from .._errors import SpecificationError, suggest
from .._inference.posterior import Posterior
from .._kernel.shard import Shard
from .._model import slots
from .._model.clock import Clock
from .._model.design import Design
from .._model.hazard import HazardModel
from .._model.rows import factors
from .._threads import split, spread
from .._typing import Floats, Ints
from .table import Estimates, Table


def hazard_ratios(design: Design, draws: Floats, per: Any) -> Estimates:
    design.require("hazards")
    causes = design.causes.values()
    keys = [(cause.name, c.label) for cause in causes for c in cause.coefficients]
    sds = np.concatenate([cause.term_sds for cause in causes])
    is_plain = np.array([c.is_plain for cause in causes for c in cause.coefficients], bool)
    # A step of 1 stands unless it is far from the term's spread. A rare 0/1 column has little.
    is_far = (sds > 50) | (sds < np.where(is_plain, 0.01, 0.3))
    steps = np.where(is_far & (sds > 0), 10 ** np.round(np.log10(sds + 1e-300)), 1.0)
    is_level = is_plain & np.array(["[T." in label for _, label in keys], bool)
    given = (
        per
        if isinstance(per, Mapping)
        else {
            k: per for k, level in zip(keys, is_level, strict=True) if per is not None and not level
        }
    )
    for term, step in given.items():
        if not (chosen := [i for i, key in enumerate(keys) if term in (key, key[1])]):
            advice = suggest(term, [label for _, label in keys])
            raise SpecificationError(f"No hazard has the term {term!r}. {advice}")
        is_sd = isinstance(step, str) and step == "sd"
        if not is_sd and not (pd.api.types.is_number(step) and 0 < abs(step) < np.inf):
            raise SpecificationError(f"A step is 'sd' or a number other than 0, not {step!r}.")
        steps[chosen] = sds[chosen] if is_sd else step
    draws = draws[:, np.concatenate([cause.coef for cause in causes])]
    index = pd.MultiIndex.from_tuples(keys, names=["cause", "term"])
    with np.errstate(over="ignore"):
        ratios = np.exp(draws * steps)
    return Estimates(
        pd.DataFrame({"per": steps}, index),
        ratios,
        "estimates.hazard_ratios",
        {},
        "median",
        ("per",),
    )


def _followed(cause: HazardModel, clock: Clock) -> tuple[float, float]:
    """Return the range of a hazard's own clock in which subjects were at risk."""
    gaps = cause.state.get("gaps")
    return cause.state["start"], gaps[0] if gaps else clock.horizon


def baseline_hazard(design: Design, draws: Floats, times: Any, typical: bool) -> Estimates:
    frames, parts = [], []
    design.require("hazards")
    for cause in design.causes.values():
        time = np.linspace(*_followed(cause, design.clock), 101)[1:]
        time = time if times is None else read_time_list(times)
        log_hazard = cause.baseline_rows(time).slot(slots.OFFSET, factors(draws))
        parts.append(log_hazard + cause.typical_terms(time, draws) if typical else log_hazard)
        strata = [each for each in cause.strata for _ in time]
        keys = {"cause": cause.name, "stratum": strata, "time": np.tile(time, len(cause.strata))}
        frames.append(pd.DataFrame(keys))
    frame = pd.concat(frames, ignore_index=True).dropna(axis=1, how="all")
    clocks = {
        name: design.names.time + " since the last event" * (cause.spec.clock == "gap")
        for name, cause in design.causes.items()
    }
    # Far from the data, the mean can lie outside the interval.
    return Estimates(
        frame, np.exp(np.hstack(parts)), "estimates.baselines", {"clocks": clocks}, "median"
    )


def average(function: Callable[[Floats, np.random.Generator], Floats], draws: Floats) -> Floats:
    """Average a function of the parameters over draws, holding only a few results at a time."""

    def total(batch: range) -> Floats:
        return sum(function(draws[i], np.random.default_rng(i)) for i in batch)  # type: ignore[return-value]

    return np.sum(spread(total, split(len(draws), 4)), axis=0) / len(draws)


def given_params(posterior: Posterior, method: Any) -> Callable[[Floats], Floats]:
    """Return a function of the parameters that applies a `Shard` method to every subject."""
    likelihood = posterior.pointwise
    return lambda params: likelihood.by_subject(method, params, 1)


def random_effects(posterior: Posterior, draws: Floats, values: Floats | None) -> Table:
    """`values` are the draws of b, shape (chains, draws, subjects, q), if there are any."""
    posterior.model.design.require("random effects")
    if values is not None:
        mean, sd = values.mean(axis=(0, 1)), values.std(axis=(0, 1))
    else:
        sampler, means = posterior.effect_sampler, given_params(posterior, Shard.means)
        mean = average(lambda params, _: means(params), draws)
        sd = np.sqrt(average(lambda p, rng: (sampler.draw(p, rng) - mean) ** 2, draws))
    labels, ids = posterior.model.design.effects.labels, posterior.model.study.ids
    columns = pd.MultiIndex.from_product([["mean", "sd"], labels], names=[None, "effect"])
    return Table.of(pd.DataFrame(np.hstack([mean, sd]), ids, columns), "estimates.effects")


def over_classes(
    posterior: Posterior,
    make: Callable[[Posterior], Callable[[Floats, Any], Floats]],
    subject: Ints,
) -> Callable[[Floats, Any], Floats]:
    """Average a function of the parameters over latent classes. Its last axis is by `subject`."""
    functions = [make(part) for part in posterior.classes]
    if len(functions) == 1:
        return functions[0]
    posterior.pointwise  # noqa: B018  # built once, before the threads need it

    def mixed(params: Floats, rng: Any) -> Floats:
        shares = posterior.class_shares(params)[subject].T
        return np.sum([w * f(params, rng) for w, f in zip(shares, functions, strict=True)], axis=0)

    return mixed


def linear_predictor(posterior: Posterior, times: Any, draws: Floats) -> pd.DataFrame:
    records, design = posterior.model.records, posterior.model.design
    subject, time = np.arange(len(records.cohort)), records.outcomes.end
    if times is not None:
        grid = read_time_list(times)
        subject, time = np.repeat(subject, len(grid)), np.tile(grid, len(subject))
    design.require("hazards")

    def in_class(part: Posterior) -> Callable[[Floats, Any], Floats]:
        means, predictors = given_params(part, Shard.means), []
        for cause, rows in zip(
            design.causes.values(), part.model.records.hazards_at(subject, time)[0], strict=True
        ):
            # All but the baseline's terms.
            own = (
                t
                for t in rows.terms
                if t.first in cause.coef or t.slot >= slots.LOADING or t.level is not None
            )
            predictors.append(replace(rows, terms=tuple(own)))

        def evaluate(params: Floats, _: Any) -> Floats:
            effects = means(params)
            return np.array([rows.predictor(factors(params), effects) for rows in predictors])

        return evaluate

    evaluate = over_classes(posterior, in_class, subject)
    index = pd.MultiIndex.from_arrays([records.cohort.ids[subject], pd.Index(time, name="time")])
    return pd.DataFrame(average(evaluate, draws).T, index, pd.Index(design.causes, name="cause"))
