"""What is settled before sampling: the formulation, the integration and the whitening."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from .._errors import SpecificationError, choose
from .._model.priors import Priors
from .._model.records import Records
from .._quadrature.rules import GRID_DIRECTIONS, GaussHermite, Integration
from .._threads import spread
from .._typing import Floats, Ints
from .accuracy import TOLERANCE, Corrected, Correction, Probe, Quadrature
from .diagnostics import thinned
from .laplace import Laplace, class_labels, log_density
from .mode import ROUGH, LogDensity
from .shifts import FAR_OUT, MOST_CHECKED, Remedy, Shift, measure
from .shortcut import NODES, SUBJECTS, TIMES, find_shortcut
from .space import Space
from .tails import has_long_tail
from .whitening import Whitening

MAX_SAMPLED = 25_000  # subjects times effects, past which "auto" stays marginal
# The nodes of a rule, and of its reference, past which sampling the effects is the faster.
WITH_SHORTCUT, WITHOUT_SHORTCUT = (2000, 6000), (50, 2000)
_MOST_DIRECTIONS = 8  # past which no rule that can be afforded checks the others
_SAMPLED_WORK = 12  # gradients under one node, for the same ESS as one under a marginal rule
_NORMAL_REACH, _NORMAL_SD = 6.0, 1.3  # of z, in a posterior that has no long tail
_SHORT_STEPS = 4000  # dimensions, past which steps are too short to stick in a long tail
_FALSE_PEAK = 8.0  # above the mode in log density, which only a shortcut's error can be
_CORRECTED_AT = 24  # draws


def _is_too_dear(quadrature: Quadrature, reference: Quadrature, most: tuple[int, int]) -> bool:
    """Say if a rule or its reference has over the `most` nodes, where sampled effects can serve."""
    q, rank = quadrature.likelihood.effects.q, quadrature.likelihood.rank
    if rank <= GRID_DIRECTIONS and quadrature.likelihoods.records.design.has_curved_markers:
        return False  # sampled, their effects have funnels and second modes
    if rank > _MOST_DIRECTIONS:
        return True
    sizes = [each.integration.size(q, rank) for each in (quadrature, reference)]
    # In one or two directions, many nodes mean a skewed integrand, which samples badly.
    return rank > 2 and (sizes[0] > most[0] or sizes[1] > most[1])


def _never(quadrature: Quadrature, reference: Quadrature) -> bool:
    return False


@dataclass(frozen=True, eq=False)
class Plan:
    laplace: Laplace
    is_sampled: bool
    prefer_sampled: Callable[[Quadrature, Quadrature], bool]  # to a rule and its reference
    may_sample: bool  # the choice of formulation is ours
    shortcut: Corrected | None = None

    @classmethod
    def make(
        cls,
        records: Records,
        priors: Priors,
        formulation: str,
        integration: Integration | None,
        cores: int,
        widen: bool = True,
        most_nodes: tuple[int, int] = WITHOUT_SHORTCUT,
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
        prefer_sampled = partial(_is_too_dear, most=most_nodes) if may_sample else _never
        is_sampled = formulation == "sampled" or prefer_sampled(quadrature, quadrature)
        if is_sampled:
            quadrature, prefer_sampled = quadrature.for_sampled_effects(), _never
        laplace = Laplace.find(quadrature, priors, ROUGH, cores).straighten_scales()
        laplace = laplace.refine_quadrature(4 if is_small else 1, prefer_sampled)
        if records.is_large:
            laplace = laplace.moved(quadrature=laplace.quadrature.on(records)).refine_quadrature(1)
        if widen:
            laplace = laplace.widen_priors()
        return cls(laplace, is_sampled, prefer_sampled, may_sample)._in_best_formulation()

    def with_shortcut(self, first: int = SUBJECTS) -> Self:
        if self.is_sampled:
            return self
        plan = replace(self, shortcut=find_shortcut(self.laplace, first))
        # A long tail rests on a few subjects, whom a subsample lacks.
        if plan._is_subsampled and plan.has_long_tail:
            return self.with_shortcut(NODES)
        used = plan._sampled_with[0]
        is_dear = used.work > _SAMPLED_WORK * self.quadrature.rough(GaussHermite(1)).work
        if self.may_sample and is_dear and _is_too_dear(used, used, WITHOUT_SHORTCUT):
            return self._sampled()
        return plan

    def after_failure_of(self, failed: Self) -> Self:
        """Return what to sample with, where the draws of a coarser plan could not be reweighted."""
        plain = replace(self, shortcut=None)
        if self.quadrature == failed.quadrature:
            return plain.with_shortcut(NODES) if failed._is_subsampled else plain
        # The points that a search looks at did not show the error, so it would come back.
        is_finer_in_time = self.quadrature.time_level > failed.quadrature.time_level
        return plain if is_finer_in_time else plain.with_shortcut(TIMES)

    @property
    def _is_subsampled(self) -> bool:
        return self._sampled_with[0].likelihoods is not self.quadrature.likelihoods

    def _in_best_formulation(self) -> Self:
        if self.is_sampled or self.prefer_sampled(self.quadrature, self.laplace.reference):
            return self._sampled()
        return self

    def _sampled(self) -> Self:
        # The correction is to the marginal likelihood, which the sampler no longer sees.
        quadrature = self.laplace.reference.for_sampled_effects()
        quadrature.likelihood.keep_modes(self.laplace.params)
        laplace = replace(self.laplace, quadrature=quadrature, correction=None)
        if quadrature.chooses_nodes and not self.is_sampled:
            z = np.random.default_rng(0).standard_normal((2, self.space.size))
            probe = Probe(self.space, laplace.mode, laplace.around(z), laplace.cores)
            reference = probe.choose_nodes(quadrature, _never)[1].reference
            laplace = replace(laplace, quadrature=reference)
        return replace(self, laplace=laplace, is_sampled=True, shortcut=None)

    def refined(self, shift: Shift, z: Floats) -> Self | None:
        """Answer a failed check with finer rules, corrected at the draws `z`, if there are any."""
        if not shift.has_failed:
            return None
        if shift.remedy:
            return self._remedied(shift.remedy)
        is_in_time = shift.time > max(shift.nodes, shift.shortcut / 2, TOLERANCE / 2)
        if self.shortcut and is_in_time and self.quadrature.refine(0, 1) != self.quadrature:
            return self._finer_in_time(max(shift.steps[1], 1))
        quadrature = self.quadrature.refine(*shift.steps)
        # Draws that are far out say nothing of the other rules.
        is_far = not shift.shortcut < FAR_OUT
        is_to_blame = max(shift.nodes, shift.time) < TOLERANCE < shift.shortcut
        if quadrature == self.quadrature or (self.shortcut and (is_far or is_to_blame)):
            return self.shortcut and replace(self, shortcut=None)
        laplace, correction = self.laplace, None
        if quadrature.chooses_nodes and not self.is_sampled:
            probe = Probe(
                self.space, laplace.mode, self.x(thinned(z, _CORRECTED_AT)), laplace.cores
            )
            quadrature, correction = probe.choose_nodes(quadrature, self.prefer_sampled)
        laplace = replace(laplace, quadrature=quadrature, correction=correction)
        return replace(self, laplace=laplace, shortcut=None)._in_best_formulation()

    def _remedied(self, remedy: Remedy) -> Self:
        def tilted(terms: Correction | None, slopes: Floats) -> Correction | None:
            return terms and terms._replace(slopes=terms.slopes + slopes)

        laplace = replace(self.laplace, correction=tilted(self.laplace.correction, remedy.full))
        shortcut = self.shortcut and (self.shortcut[0], tilted(self.shortcut[1], remedy.shortcut))
        return replace(self, laplace=laplace, shortcut=shortcut)

    def _finer_in_time(self, steps: int) -> Self:
        """Refine the rules over time alone. A shortcut and its correction still hold."""

        def finer(quadrature: Quadrature, terms: Correction | None) -> Corrected:
            quadrature = quadrature.refine(0, steps)
            quadrature.likelihood.keep_modes(self.laplace.params)
            return quadrature, terms and terms._replace(reference=terms.reference.refine(0, steps))

        quadrature, correction = finer(self.quadrature, self.laplace.correction)
        laplace = replace(self.laplace, quadrature=quadrature, correction=correction)
        return replace(self, laplace=laplace, shortcut=finer(*self._sampled_with))

    def log_densities(self, z: Floats, cores: int) -> Floats:
        """Return the values of `density` at draws (draws, size), sparing a marginal's gradient."""
        if self.is_sampled:
            density = self.density(1)
            return np.array(spread(lambda each: density(each)[0], z, cores))
        quadrature, correction = self._sampled_with
        likelihood, rule = quadrature.likelihood, quadrature.rule

        def value(z: Floats) -> float:
            log_jacobian, x = self.whitening.transform(z)
            point, more = self.space.at(x), correction(x)[0] if correction else 0.0
            return log_jacobian + point.log_prior + likelihood.total(point.params, rule) + more

        return np.array(spread(value, z, cores))

    @property
    def space(self) -> Space:
        return self.laplace.space

    @property
    def quadrature(self) -> Quadrature:
        return self.laplace.quadrature

    @property
    def _sampled_with(self) -> Corrected:
        return self.shortcut or (self.quadrature, self.laplace.correction)

    @cached_property
    def whitening(self) -> Whitening:
        return Whitening(self.laplace.mode, self.space.smoothed)

    def x(self, z: Floats) -> Floats:
        """Turn draws (draws, size) into the x of the parameters."""
        return np.array(list(map(self.whitening.x, np.ascontiguousarray(z[:, : self.space.size]))))

    def check_integration(self, z: Floats, cores: int) -> Shift:
        """Measure the error of the integration at some of the draws (chains, draws, size)."""
        x = self.x(np.random.default_rng(0).permutation(thinned(z, MOST_CHECKED)))
        params = np.array([self.space.at(each).params for each in x])
        full, own = (self.quadrature, self.laplace.correction), z[..., : self.space.size]
        is_normal = np.abs(own).max() < _NORMAL_REACH and own.std(axis=(0, 1)).max() < _NORMAL_SD
        return measure(full, self.shortcut, params, x, cores, bool(is_normal))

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

    @cached_property
    def has_long_tail(self) -> bool:
        if self.size > _SHORT_STEPS:
            return False
        return has_long_tail(self.density(1), self.size, self.space.size, self.laplace.cores)

    @property
    def ceiling(self) -> float:
        return self.density(1)(np.zeros(self.size))[0] + _FALSE_PEAK if self.shortcut else np.inf

    @property
    def work(self) -> float:
        return self._sampled_with[0].work

    @property
    def tune(self) -> int:
        return 250 if self.is_sampled else 100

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
