"""What is settled before sampling: the formulation, the integration and the whitening."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from .._errors import SpecificationError, choose
from .._integration import GRID_DIRECTIONS, Integration
from .._likelihood import Records
from .._terms.effects import DiscreteEffects
from .._typing import Floats
from .accuracy import Setting
from .laplace import Laplace
from .mode import LogDensity, Whitening
from .priors import Priors
from .space import Space

MAX_SAMPLED = 25_000  # subjects times effects, past which "auto" stays marginal
_MANY_NODES = 100  # past which sampling the effects is the faster
_LEAST_FALL = 4.8  # where a normal falls by 8
_TOLERANCE = 0.5  # sds from the mode; warm-up does the rest


def _is_dear(setting: Setting) -> bool:
    """Say if sampling the effects would be faster than integrating them out."""
    q, rank = setting.likelihood.effects.q, setting.likelihood.rank
    # In one or two directions, many nodes mean a skewed integrand, which samples badly.
    return rank > GRID_DIRECTIONS or (rank > 2 and setting.integration._size(q, rank) > _MANY_NODES)


@dataclass(frozen=True, eq=False)
class Plan:
    space: Space
    setting: Setting
    whitening: Whitening
    is_sampled: bool
    may_sample: bool  # the choice of formulation is ours
    rivals: tuple[float, ...]  # see `Laplace`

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
        is_sampled = formulation == "sampled" or (may_sample and _is_dear(setting))
        if is_sampled:
            setting = setting.for_sampled_effects()
        laplace = Laplace.find(setting, priors, _TOLERANCE, cores).straighten_scales()
        laplace = laplace.refine_quadrature(4 if is_small else 1)
        if records.is_large:
            laplace = laplace.moved(setting=laplace.setting.on(records))
        if widen:
            laplace = laplace.widen_priors()
        space, setting = laplace.space, laplace.setting
        whitening = Whitening(laplace.mode, space)
        return cls(space, setting, whitening, is_sampled, may_sample, laplace.rivals).refined(
            setting
        )

    def refined(self, setting: Setting) -> Self:
        """Move to this setting, or if it has too many nodes, to the sampled formulation."""
        if self.may_sample and _is_dear(setting):
            return replace(self, setting=setting.for_sampled_effects(), is_sampled=True)
        return replace(self, setting=setting)

    @cached_property
    def size(self) -> int:
        """The number of dimensions that are sampled."""
        records = self.setting.likelihoods.records
        return self.space.size + self.is_sampled * len(records.cohort) * records.design.effects.q

    def density(self, cores: int) -> LogDensity:
        """Return the log density of z, with its gradient, computed on `cores` threads."""
        space, likelihood, rule = self.space, self.setting.likelihood, self.setting.rule
        if not self.is_sampled:
            return self.whitening.wrap(
                space.posterior(partial(likelihood.gradient, rule=rule, cores=cores))
            )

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
        heads = np.ascontiguousarray(z[..., : self.space.size])
        return np.array(
            [[self.space.at(self.whitening.x(d)).params for d in chain] for chain in heads]
        )
