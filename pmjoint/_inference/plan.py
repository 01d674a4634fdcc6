"""What is settled before sampling: the formulation, the integration and the whitening."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from .._errors import SpecificationError, choose
from .._integration import GRID_DIRECTIONS, Integration
from .._likelihood import Records
from .._terms.effects import DiscreteEffects
from .._typing import Floats
from .accuracy import TOLERANCE, Probe, Setting, Shift, measure
from .diagnostics import thinned
from .laplace import Laplace, log_density
from .mode import LogDensity, Whitening
from .priors import Priors
from .space import Space

MAX_SAMPLED = 25_000  # subjects times effects, past which "auto" stays marginal
_MANY_NODES, _MANY_IN_CHECK = 50, 2000  # past which sampling the effects is the faster
_CORRECTED_AT, _CHECKED_AT = 24, 100  # draws
_LEAST_FALL = 4.8  # where a normal falls by 8
_TOLERANCE = 0.5  # sds from the mode; warm-up does the rest


def _is_dear(setting: Setting, reference: Setting) -> bool:
    """Say if sampling the effects would be faster than integrating them out."""
    q, rank = setting.likelihood.effects.q, setting.likelihood.rank
    sizes = [each.integration._size(q, rank) for each in (setting, reference)]
    # In one or two directions, many nodes mean a skewed integrand, which samples badly.
    return rank > GRID_DIRECTIONS or (
        rank > 2 and (sizes[0] > _MANY_NODES or sizes[1] > _MANY_IN_CHECK)
    )


@dataclass(frozen=True, eq=False)
class Plan:
    laplace: Laplace
    is_sampled: bool
    may_sample: bool  # the choice of formulation is ours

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
        is_discrete = isinstance(effects, DiscreteEffects)
        if is_discrete and formulation == "sampled":
            raise SpecificationError(
                "Discrete random effects are summed exactly. Use formulation='marginal'."
            )
        setting = Setting.first(records, integration)
        is_small = len(records.cohort) * effects.q <= MAX_SAMPLED
        may_sample = formulation == "auto" and is_small and not is_discrete and not integration
        is_sampled = formulation == "sampled" or (may_sample and _is_dear(setting, setting))
        if is_sampled:
            setting = setting.for_sampled_effects()
        is_dear = _is_dear if may_sample and not is_sampled else lambda *_: False
        laplace = Laplace.find(setting, priors, _TOLERANCE, cores).straighten_scales()
        laplace = laplace.refine_quadrature(4 if is_small else 1, is_dear)
        if records.is_large:
            laplace = laplace.moved(setting=laplace.setting.on(records)).refine_quadrature(1)
        if widen:
            laplace = laplace.widen_priors()
        return cls(laplace, is_sampled, may_sample)._in_best_formulation()

    def _in_best_formulation(self) -> Self:
        laplace = self.laplace
        if self.is_sampled or (self.may_sample and _is_dear(laplace.setting, laplace.reference)):
            # The correction is to the marginal likelihood, which the sampler no longer sees.
            setting = laplace.reference.for_sampled_effects()
            laplace = replace(laplace, setting=setting, correction=None)
            return replace(self, laplace=laplace, is_sampled=True)
        return self

    def refined(self, setting: Setting, z: Floats) -> Self:
        """Move to a finer setting, corrected at the draws `z`, or to the sampled formulation."""
        laplace, correction = self.laplace, None
        if setting.chooses_nodes and not self.is_sampled:
            probe = Probe(
                self.space, laplace.mode, self.x(thinned(z, _CORRECTED_AT)), laplace.cores
            )
            setting, correction = probe.choose_nodes(
                setting, _is_dear if self.may_sample else lambda *_: False
            )
        laplace = replace(laplace, setting=setting, correction=correction)
        return replace(self, laplace=laplace)._in_best_formulation()

    @property
    def space(self) -> Space:
        return self.laplace.space

    @property
    def setting(self) -> Setting:
        return self.laplace.setting

    @cached_property
    def whitening(self) -> Whitening:
        return Whitening(self.laplace.mode, self.space)

    def x(self, z: Floats) -> Floats:
        """Turn draws (draws, size) into the x of the parameters."""
        return np.array(list(map(self.whitening.x, np.ascontiguousarray(z[:, : self.space.size]))))

    def check_integration(self, z: Floats, cores: int) -> Shift:
        """Measure the error of the integration at some of the draws (chains, draws, size)."""
        for count in (_CHECKED_AT, 5 * _CHECKED_AT):
            x = self.x(thinned(z, count))
            params = np.array([self.space.at(each).params for each in x])
            shift = measure(self.setting, self.laplace.correction, params, x, cores)
            # One draw far out can fail a rule narrowly. More draws cost less than a new run.
            if not TOLERANCE < shift.both < 6 * TOLERANCE:
                break
        return shift

    @cached_property
    def size(self) -> int:
        """The number of dimensions that are sampled."""
        records = self.setting.likelihoods.records
        return self.space.size + self.is_sampled * len(records.cohort) * records.design.effects.q

    def density(self, cores: int) -> LogDensity:
        """Return the log density of z, with its gradient, computed on `cores` threads."""
        space, likelihood, rule = self.space, self.setting.likelihood, self.setting.rule
        if not self.is_sampled:
            marginal = log_density(self.setting, space, cores, self.laplace.correction)
            return self.whitening.wrap(marginal)

        def joint(x: Floats) -> tuple[float, Floats]:
            point = space.at(x[: space.size])
            value, by_params, by_z = likelihood.sampled_gradient(
                point.params, x[space.size :], rule, cores
            )
            return point.log_prior + value, np.concatenate([space.gradient(point, by_params), by_z])

        return self.whitening.wrap(joint)

    def has_long_tail(self, cores: int) -> bool:
        """Say if the log density falls far less than a normal's, 4 sds out along some axis."""
        density = self.density(cores)
        probes = (z * np.eye(1, self.size, i)[0] for i in range(self.space.size) for z in (4, -4))
        with np.errstate(all="ignore"):
            peak = density(np.zeros(self.size))[0]
            return any(peak - density(z)[0] < _LEAST_FALL for z in probes)

    def params(self, z: Floats) -> Floats:
        """Turn draws (chains, draws, size) into parameters (chains, draws, parameters)."""
        return np.array([[self.space.at(x).params for x in self.x(chain)] for chain in z])
