"""Draws of a model's parameters, and the integrals for each subject under them."""

import json
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from .._errors import SpecificationError, check_count
from .._kernel.likelihood import Likelihood
from .._kernel.shard import Shard
from .._model.knots import Knots
from .._model.priors import Priors
from .._model.records import Records
from .._quadrature.rules import Integration, decode, encode, pointwise_rule
from .._typing import Floats
from .baseline_check import knots_for_fit
from .bound import BoundModel
from .diagnostics import Diagnostics, thinned
from .plan import Plan
from .pointwise import Pointwise
from .resampling import EffectSampler, count_stuck
from .sampling import Run

_LEAST_TIME_NODES = 10  # for one subject; the draws that check a rule may all have a smooth spline


@dataclass(frozen=True, eq=False)
class Posterior:
    model: BoundModel
    params: Floats  # (chains, draws, parameters)
    record: Mapping[Any, Any]  # how they were made; see docs/saving.md
    divergences: int = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model, self.params, self.record, self.divergences)

    def draws(self, count: int) -> Floats:
        """Take evenly spaced draws, shape (count, parameters)."""
        check_count("draws", count, 1, 10**6)
        return thinned(self.params, count)

    def subject_draws(self, count: int) -> Floats:
        """As `draws`, for a result that rests on the distribution of subjects' effects."""
        self.refuse_own_term()
        return self.draws(count)

    def refuse_own_term(self) -> None:
        if self.record.get("own_term"):
            raise SpecificationError(
                "This fit has a term of yours in the random effects, which this call would leave "
                "out. Its summaries hold, and so does `loo()` if it was built with `extra=` in the "
                "marginal formulation, and `random_effects()` in the sampled one."
            )

    @cached_property
    def diagnostics(self) -> Diagnostics:
        return Diagnostics.of(self.params, self.model.design.layout.rows, self.divergences)

    @property
    def integration(self) -> Integration:
        return decode(json.loads(self.record["integration"]))

    @property
    def needed_knots(self) -> Knots:
        """The knots of any baselines that were too stiff at the mode."""
        return json.loads(self.record.get("needed_knots", "{}"))

    @cached_property
    def priors(self) -> Priors:
        """The priors as they were sampled."""
        priors = self.model.priors
        if external := json.loads(self.record.get("given", "[]")):
            priors = Priors.resolve(self.model.design, self.model.given_priors, external)
        weights = json.loads(self.record.get("prior_weights", "null"))
        return priors.widened(np.array(weights)) if weights else priors

    @property
    def likelihood(self) -> Likelihood:
        self.refuse_own_term()
        return self.model.likelihood(max(self.integration.time_nodes or 0, _LEAST_TIME_NODES))

    def checked(self, records: Records, likelihood: Likelihood) -> Pointwise:
        return Pointwise(records, likelihood, pointwise_rule(likelihood.rank), self.draws(3))

    @cached_property
    def pointwise(self) -> Pointwise:
        return self.checked(self.model.records, self.likelihood)

    @cached_property
    def classes(self) -> list[Posterior]:
        """The same draws, with every subject taken to be in each latent class in turn."""
        if self.model.design.membership is None:
            return [self]
        return [
            replace(self, model=self.model.reading(each)) for each in self.model.records.classes
        ]

    def class_shares(self, params: Floats) -> Floats:
        """Return the probabilities of the `classes` given each subject's data."""
        if self.model.design.membership is None:
            return np.ones((len(self.model.study), 1))
        return self.pointwise.by_subject(Shard.class_shares, params, 1)

    @cached_property
    def effect_sampler(self) -> EffectSampler:
        return EffectSampler(self.model.records, self.likelihood, self.params.mean(axis=(0, 1)))


def record_run(run: Run[Any], began: float) -> dict[str, Any]:
    """Describe how the sampler ran, since the `time.perf_counter()` at which the call `began`."""
    return {
        "target_accept": run.settings.target_accept,
        "exact_normal": int(run.settings.exact_normal),
        "interrupted": int(run.chains.interrupted),
        "sampling_seconds": run.seconds,
        "seconds": time.perf_counter() - began,
    }


def record_plan(plan: Plan) -> dict[str, Any]:
    """Describe what was settled before sampling."""
    return {
        "formulation": "sampled" if plan.is_sampled else "marginal",
        "integration": json.dumps(encode(plan.laplace.reference.integration)),
        "integration_given": int(plan.quadrature.given is not None),
        "prior_weights": json.dumps(plan.space.priors.weights.tolist()),
        "rival_modes": json.dumps(plan.laplace.rivals),
        "needed_knots": json.dumps(knots_for_fit(plan.laplace, plan.space.priors)),
    }


def from_run(model: BoundModel, run: Run[Plan], began: float) -> tuple[Posterior, Floats | None]:
    """Return a run's posterior, and its effects (chains, draws, subjects, q) if it sampled them."""
    record = record_plan(run.plan) | {"integration_shift": run.shift}
    posterior = Posterior(model, run.params, record, run.chains.divergences)
    vars(posterior)["diagnostics"] = run.diagnostics
    effects = run.plan.effects(run.params, run.chains.z, run.seed)
    if effects is not None:
        record["stuck_subjects"] = stuck_subjects(posterior, effects)
    record |= record_run(run, began)
    return posterior, effects


def stuck_subjects(posterior: Posterior, effects: Floats) -> int:
    """Count the subjects whose sampled effects (chains, draws, subjects, q) miss a mode."""
    if not posterior.model.design.may_have_modes:
        return 0
    flat = effects.reshape(-1, *effects.shape[2:])
    return count_stuck(posterior.effect_sampler, posterior.draws(100), flat)
