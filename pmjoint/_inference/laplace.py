"""The normal approximation to the posterior, from which sampling and maximum likelihood start.

The mode, the integration and the width of the default priors each depend on the others, so they
are found together.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from .._core.shard import Shard
from .._integration import pointwise_rule
from .._progress import stage
from .._terms.effects import DiscreteEffects
from .._typing import Floats
from . import influence
from .accuracy import Correction, Probe, Setting
from .mode import LogDensity, Mode, Whitening, find_mode, rough_maximum
from .priors import Priors
from .space import Space
from .starts import support_starts

_REFINEMENTS, _WIDENINGS = 12, 8
_COMPARABLE = 3.0  # a mode this far below the best in log mass holds a twentieth as much
_UNCERTAIN_SCALE = 0.12  # the sd of a log scale, past which its posterior is far from log-normal


@dataclass(frozen=True, eq=False)
class Laplace:
    space: Space
    setting: Setting
    mode: Mode
    tolerance: float  # sds from the mode
    cores: int
    rivals: tuple[float, ...] = ()  # the log mass of each comparable mode, less this one's
    correction: Correction | None = None

    @classmethod
    def find(cls, setting: Setting, priors: Priors, tolerance: float, cores: int) -> Self:
        """Search afresh. A rule too coarse to have a mode is passed over for a finer one."""
        stage("Searching for the mode")
        space = Space(setting.likelihoods.records.design, priors)
        if isinstance(priors.effects, DiscreteEffects):
            return cls._among_many(setting, space, tolerance, cores)
        while True:
            mode = _search(setting, space, tolerance, cores)
            if mode.distance < 10 * tolerance or (finer := setting.climb(2, 1)) == setting:
                return cls(space, setting, mode, tolerance, cores)
            setting = finer

    @classmethod
    def _among_many(cls, setting: Setting, space: Space, tolerance: float, cores: int) -> Self:
        """Search from many starts, and keep the mode with the most mass."""
        records, effects = setting.likelihoods.records, space.priors.effects
        assert isinstance(effects, DiscreteEffects)
        design, subjects = records.design, len(records.cohort)
        normal = replace(records, design=design.with_normal_effects())
        guide = cls.find(Setting.first(normal, None), Priors.resolve(normal.design, {}), 1.0, cores)
        likelihood, params = guide.setting.likelihood, guide.params
        rule = likelihood.rule(pointwise_rule(likelihood.rank))
        means = likelihood.by_subject(Shard.means, params, rule, cores)
        head = space.priors.head_coordinates(params[: design.head])

        stage("Searching from many starts")
        density, peaks = log_density(setting, space, cores), []
        for points, weights in support_starts(effects, means):
            x = space.locate(np.r_[head, effects.coordinates(points, weights)])
            peaks.append(rough_maximum(density, space, subjects, np.where(np.isfinite(x), x, 0)))
        peaks.sort(key=lambda peak: -peak[0])
        modes: list[Mode] = []
        for height, x in peaks:
            if height > peaks[0][0] - 5 * _COMPARABLE and _is_new(space, x, modes):
                mode = _search(setting, space, tolerance, cores, x)
                if _is_new(space, mode.x, modes):
                    modes.append(mode)
        masses = np.array([density(m.x)[0] + np.linalg.slogdet(m.root)[1] for m in modes])
        gaps = np.sort(masses - masses.max())[-2::-1]
        rivals = tuple(gaps[gaps > -_COMPARABLE].tolist())
        return cls(space, setting, modes[masses.argmax()], tolerance, cores, rivals)

    @property
    def params(self) -> Floats:
        return self.space.at(self.mode.x).params

    @property
    def covariance(self) -> Floats:
        """That of the parameters."""
        jacobian = self.space.jacobian(self.mode.x)
        return jacobian @ self.mode.covariance @ jacobian.T

    def moved(self, **changes: Any) -> Self:
        """Follow the mode to another `setting`, `correction`, or `space` with the same x."""
        new = replace(self, **changes)
        subjects = len(new.setting.likelihoods.records.cohort)
        return replace(
            new, mode=find_mode(new.density, new.space, subjects, new.tolerance, new.mode)
        )

    @property
    def density(self) -> LogDensity:
        return log_density(self.setting, self.space, self.cores, self.correction)

    @property
    def reference(self) -> Setting:
        """The setting whose posterior this is, with no correction."""
        return self.setting if self.correction is None else self.correction.reference

    def refine_quadrature(
        self, pairs: int, is_dear: Callable[[Setting, Setting], bool] = lambda *_: False
    ) -> Self:
        """Refine the rules until they are right at `pairs` of draws around the mode.

        It stops early at a rule and reference that are too dear. See `Probe.choose_nodes`.
        """
        stage("Choosing the integration")
        z, current = np.random.default_rng(0).standard_normal((pairs, self.space.size)), self
        for _ in range(_REFINEMENTS):
            probe = Probe(current.space, current.mode, current._around(z), self.cores)
            setting = probe.choose_time(current.setting)
            correction = None
            if setting.chooses_nodes:
                setting, correction = probe.choose_nodes(setting, is_dear)
            if correction is None and setting == current.setting:
                break
            before, current = current, current.moved(setting=setting, correction=correction)
            step = np.linalg.solve(
                before.mode.root, (current.mode.x - before.mode.x)[before.mode.free]
            )
            if np.linalg.norm(step) < 1.5 or is_dear(setting, current.reference):
                break
        return current

    def _around(self, draws: Floats) -> Floats:
        """Turn standard normal draws into mirrored x, pulled in where the posterior is low."""
        whitening = Whitening(self.mode, self.space)
        density, points = whitening.wrap(self.density), []
        with np.errstate(all="ignore"):
            peak = density(0 * draws[0])[0]
            for z in (sign * draw for draw in draws for sign in (1, -1)):
                floor = peak - z @ z  # twice a normal's fall
                pulled = (z * share for share in (1, 0.7, 0.5, 0.3, 0.1))
                points.append(
                    whitening.x(next((p for p in pulled if density(p)[0] > floor), 0 * z))
                )
        return np.array(points)

    def widen_priors(self) -> Self:
        """Widen each default prior that moves what the data identify, until it no longer does."""
        moves, is_identified = influence.assess(self.space, self.mode)
        candidates = is_identified
        while (candidates & (moves > influence.MOVED)).any():
            current, found = self, moves
            for _ in range(_WIDENINGS):
                factor = np.minimum(influence.MOVED / (found + 1e-300), 1)
                weights = current.space.priors.weights * np.where(candidates, factor, 1)
                current = current.moved(space=current.space.widened(weights))
                found, is_identified = influence.assess(current.space, current.mode)
                if not (candidates & (found > 1.3 * influence.MOVED)).any():
                    break
            # Where the estimate only ran off with the prior, the data had little to say.
            ran_off = (weights < 1) & ~is_identified
            if not ran_off.any():
                return current
            candidates = candidates & ~ran_off
        return self

    def straighten_scales(self) -> Self:
        """Measure each uncertain sd on its own scale, and by its log only close to 0.

        Its log has a long tail towards 0, and turns a trade-off between variances into a corner.
        """
        sd, values = np.sqrt(np.diag(self.mode.covariance)), self.space.at(self.mode.x).rows
        chosen = self.space.scales & (sd > _UNCERTAIN_SCALE)
        if not chosen.any():
            return self
        # The knee is well inside one sd, so that the tail beyond it is short.
        space = self.space.straightened(np.where(chosen, np.minimum(sd, 1) * values[2] / 2.5, 0))
        x = np.where(chosen, space.locate(values[0]), self.mode.x)
        stretch = values[2] / space.at(x).rows[2]
        start = replace(self.mode, x=x, root=self.mode.root * stretch[self.mode.free, None])
        return self.moved(space=space, mode=start, correction=None)


def describe_rivals(rivals: tuple[float, ...]) -> str:
    count = f"{len(rivals)} other mode{'s' * (len(rivals) > 1)}"
    return (
        f"The search found {count} of comparable mass (up to {np.exp(max(rivals)):.0%} of this "
        "one's), so the data do not settle the support points. Try fewer."
    )


def log_density(
    setting: Setting, space: Space, cores: int, correction: Correction | None = None
) -> LogDensity:
    """Return the marginal log posterior of x, with its gradient."""
    plain = space.posterior(partial(setting.likelihood.gradient, rule=setting.rule, cores=cores))
    if correction is None:
        return plain
    slopes = correction.slopes

    def corrected(x: Floats) -> tuple[float, Floats]:
        value, gradient = plain(x)
        return value + slopes.dot(x), gradient + slopes

    return corrected


def _search(
    setting: Setting,
    space: Space,
    tolerance: float,
    cores: int,
    start: Floats | None = None,
) -> Mode:
    subjects = len(setting.likelihoods.records.cohort)
    return find_mode(log_density(setting, space, cores), space, subjects, tolerance, start)


def _is_new(space: Space, x: Floats, modes: list[Mode]) -> bool:
    """Say if x is far from each known mode, in whatever order the support points come."""
    effects = space.priors.effects
    assert isinstance(effects, DiscreteEffects)
    points = effects.support(space.at(x).params)[0]
    for mode in modes:
        jacobian = space.jacobian(mode.x)
        sd = effects.support(np.sqrt(np.diag(jacobian @ mode.covariance @ jacobian.T)))[0]
        known = effects.support(space.at(mode.x).params)[0]
        is_near = (np.abs(points[:, None] - known) < 3 * sd).all(axis=2)
        if is_near.any(axis=0).all() and is_near.any(axis=1).all():
            return False
    return True
