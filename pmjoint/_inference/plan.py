"""What is settled before sampling: the formulation, the integration and the whitening."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from .._errors import SpecificationError, choose
from .._model.priors import Priors
from .._model.records import Records
from .._quadrature.rules import GRID_DIRECTIONS, Integration
from .._threads import spread
from .._typing import Floats, Ints
from .accuracy import TOLERANCE, Correction, Probe, Quadrature, Shift, measure
from .diagnostics import thinned
from .laplace import Laplace, class_labels, log_density
from .mode import LogDensity
from .shortcut import find_shortcut
from .space import Space
from .whitening import Whitening, has_long_tail

MAX_SAMPLED = 25_000  # subjects times effects, past which "auto" stays marginal
_MANY_NODES, _MANY_IN_CHECK = 50, 2000  # past which sampling the effects is the faster
_CORRECTED_AT, _CHECKED_AT = 24, 100  # draws
_TOLERANCE = 0.5  # sds from the mode; warm-up does the rest


def _prefer_sampled(quadrature: Quadrature, reference: Quadrature) -> bool:
    """Say if sampling the effects would be faster than integrating them out."""
    q, rank = quadrature.likelihood.effects.q, quadrature.likelihood.rank
    if rank <= GRID_DIRECTIONS and quadrature.likelihoods.records.design.has_curved_markers:
        return False  # sampled, their effects have funnels and second modes
    sizes = [each.integration.size(q, rank) for each in (quadrature, reference)]
    # In one or two directions, many nodes mean a skewed integrand, which samples badly.
    return rank > GRID_DIRECTIONS or (
        rank > 2 and (sizes[0] > _MANY_NODES or sizes[1] > _MANY_IN_CHECK)
    )


@dataclass(frozen=True, eq=False)
class Plan:
    laplace: Laplace
    is_sampled: bool
    may_sample: bool  # the choice of formulation is ours
    shortcut: tuple[Quadrature, Correction] | None = None

    @classmethod
    def make(
        cls,
        records: Records,
        priors: Priors,
        formulation: str,
        integration: Integration | None,
        cores: int,
        widen: bool = True,
    ) -> Self:
        """Unless told not to `widen`, this widens default priors that overrule the data."""
        choose(dict.fromkeys(["auto", "marginal", "sampled"]), formulation, "formulation")
        effects = records.design.effects
        is_discrete = not effects.is_continuous
        if not effects.q:
            formulation = "marginal"  # there is nothing to sample, so the two are one
        if is_discrete and formulation == "sampled":
            raise SpecificationError(
                "Discrete random effects are summed exactly. Use formulation='marginal'."
            )
        quadrature = Quadrature.first(records, integration)
        is_small = len(records.cohort) * effects.q <= MAX_SAMPLED
        may_sample = formulation == "auto" and is_small and not is_discrete and not integration
        is_sampled = formulation == "sampled" or (
            may_sample and _prefer_sampled(quadrature, quadrature)
        )
        if is_sampled:
            quadrature = quadrature.for_sampled_effects()
        prefer_sampled = _prefer_sampled if may_sample and not is_sampled else lambda *_: False
        laplace = Laplace.find(quadrature, priors, _TOLERANCE, cores).straighten_scales()
        laplace = laplace.refine_quadrature(4 if is_small else 1, prefer_sampled)
        if records.is_large:
            laplace = laplace.moved(quadrature=laplace.quadrature.on(records)).refine_quadrature(1)
        if widen:
            laplace = laplace.widen_priors()
        return cls(laplace, is_sampled, may_sample)._in_best_formulation()

    def with_shortcut(self, may_subsample: bool = True) -> Self:
        if self.is_sampled:
            return self
        plan = replace(self, shortcut=find_shortcut(self.laplace, may_subsample))
        # A long tail rests on a few subjects, whom a subsample lacks.
        if plan._is_subsampled and plan.has_long_tail(self.laplace.cores):
            return self.with_shortcut(False)
        return plan

    @property
    def _is_subsampled(self) -> bool:
        return self._sampled_with[0].likelihoods is not self.quadrature.likelihoods

    def _in_best_formulation(self) -> Self:
        laplace = self.laplace
        if self.is_sampled or (
            self.may_sample and _prefer_sampled(laplace.quadrature, laplace.reference)
        ):
            # The correction is to the marginal likelihood, which the sampler no longer sees.
            quadrature = laplace.reference.for_sampled_effects()
            laplace = replace(laplace, quadrature=quadrature, correction=None)
            return replace(self, laplace=laplace, is_sampled=True)
        return self

    def refined(self, shift: Shift, z: Floats) -> Self | None:
        """Answer a failed check with finer rules, corrected at the draws `z`, if there are any."""
        if not any(shift.steps):
            return None
        if self.shortcut is not None:
            return (
                self.with_shortcut(False) if self._is_subsampled else replace(self, shortcut=None)
            )
        if (quadrature := self.quadrature.refine(*shift.steps)) == self.quadrature:
            return None
        laplace, correction = self.laplace, None
        if quadrature.chooses_nodes and not self.is_sampled:
            probe = Probe(
                self.space, laplace.mode, self.x(thinned(z, _CORRECTED_AT)), laplace.cores
            )
            quadrature, correction = probe.choose_nodes(
                quadrature, _prefer_sampled if self.may_sample else lambda *_: False
            )
        laplace = replace(laplace, quadrature=quadrature, correction=correction)
        return replace(self, laplace=laplace)._in_best_formulation()

    @property
    def space(self) -> Space:
        return self.laplace.space

    @property
    def quadrature(self) -> Quadrature:
        return self.laplace.quadrature

    @property
    def _sampled_with(self) -> tuple[Quadrature, Correction | None]:
        return self.shortcut or (self.quadrature, self.laplace.correction)

    @cached_property
    def whitening(self) -> Whitening:
        return Whitening(self.laplace.mode, self.space.smoothed)

    def x(self, z: Floats) -> Floats:
        """Turn draws (draws, size) into the x of the parameters."""
        return np.array(list(map(self.whitening.x, np.ascontiguousarray(z[:, : self.space.size]))))

    def check_integration(self, z: Floats, cores: int) -> Shift:
        """Measure the error of the integration at some of the draws (chains, draws, size)."""
        for count in (_CHECKED_AT, 5 * _CHECKED_AT):
            x = self.x(thinned(z, count))
            params = np.array([self.space.at(each).params for each in x])
            shift = measure(*self._sampled_with, params, x, cores)
            # One draw far out can fail a rule narrowly. More draws cost less than a new run.
            if not TOLERANCE < shift.both < 6 * TOLERANCE:
                break
        return shift

    @cached_property
    def size(self) -> int:
        """The number of dimensions that are sampled."""
        records = self.quadrature.likelihoods.records
        return self.space.size + self.is_sampled * len(records.cohort) * records.design.effects.q

    def density(self, cores: int) -> LogDensity:
        """Return the log density of z, with its gradient, computed on `cores` threads."""
        space, likelihood, rule = self.space, self.quadrature.likelihood, self.quadrature.rule
        if not self.is_sampled:
            quadrature, correction = self._sampled_with
            return self.whitening.wrap(log_density(quadrature, space, cores, correction))

        def joint(x: Floats) -> tuple[float, Floats]:
            point = space.at(x[: space.size])
            value, by_params, by_z = likelihood.sampled_gradient(
                point.params, x[space.size :], rule, cores
            )
            return point.log_prior + value, np.concatenate([space.gradient(point, by_params), by_z])

        return self.whitening.wrap(joint)

    @property
    def has_rivals(self) -> bool:
        return bool(self.laplace.rivals)

    def has_long_tail(self, cores: int) -> bool:
        return has_long_tail(self.density(cores), self.size, self.space.size)

    @property
    def tune(self) -> int:
        return 250 if self.is_sampled else 150

    @property
    def rows(self) -> list[str]:
        return self.quadrature.likelihoods.records.design.layout.rows

    @property
    def baselines(self) -> Ints:
        return self.quadrature.likelihoods.records.design.baseline_coefficients

    def effects(self, params: Floats, z: Floats, seed: int) -> Floats | None:
        """Return b, shape (chains, draws, subjects, q), if it was sampled."""
        if not self.is_sampled:
            return None
        likelihood, first = self.quadrature.likelihood, self.space.size

        def chain(work: tuple[Floats, Floats, np.random.Generator]) -> Floats:
            params, z, rng = work
            return np.array(
                [
                    likelihood.sampled_effects(p, d[first:], rng)
                    for p, d in zip(params, z, strict=True)
                ]
            )

        generators = np.random.default_rng(seed).spawn(len(params))
        return np.stack(spread(chain, zip(params, z, generators, strict=True), self.laplace.cores))

    def params(self, z: Floats) -> Floats:
        """Turn draws (chains, draws, size) into parameters (chains, draws, parameters)."""
        params = np.array([[self.space.at(x).params for x in self.x(chain)] for chain in z])
        if (labels := class_labels(self.quadrature.likelihoods.records, self.space.priors)) is None:
            return params
        return labels.nearest(params, self.laplace.params, self.laplace.covariance)
