"""The normal approximation to the posterior, from which sampling and maximum likelihood start.

The mode, the integration and the width of the default priors each depend on the others, so they
are found together.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from .._kernel.shard import Shard
from .._model.priors import Priors
from .._progress import stage
from .._quadrature.rules import pointwise_rule
from .._typing import Floats
from . import influence
from .accuracy import Correction, Probe, Quadrature
from .mode import LogDensity, Mode, find_mode, rough_maximum
from .space import Space
from .whitening import Whitening

_REFINEMENTS, _WIDENINGS = 12, 8
_COMPARABLE = 3.0  # a mode this far below the best in log mass holds a twentieth as much
_UNCERTAIN_SCALE = 0.12  # the sd of a log scale, past which its posterior is far from log-normal


@dataclass(frozen=True, eq=False)
class Laplace:
    space: Space
    quadrature: Quadrature
    mode: Mode
    tolerance: float  # sds from the mode
    cores: int
    rivals: tuple[float, ...] = ()  # the log mass of each comparable mode, less this one's
    correction: Correction | None = None

    @classmethod
    def find(cls, quadrature: Quadrature, priors: Priors, tolerance: float, cores: int) -> Self:
        """Search afresh. A rule too coarse to have a mode is passed over for a finer one."""
        stage("Searching for the mode")
        space = Space(quadrature.likelihoods.records.design, priors)
        if priors.effects.has_many_modes:
            return cls._among_many(quadrature, space, tolerance, cores)
        while True:
            mode = _search(quadrature, space, tolerance, cores)
            if mode.distance < 10 * tolerance or (finer := quadrature.refine(2, 1)) == quadrature:
                return cls(space, quadrature, mode, tolerance, cores)
            quadrature = finer

    @classmethod
    def _among_many(
        cls, quadrature: Quadrature, space: Space, tolerance: float, cores: int
    ) -> Self:
        """Search from many starts, and keep the mode with the most mass."""
        records, effects = quadrature.likelihoods.records, space.priors.effects
        design, subjects = records.design, len(records.cohort)
        normal = replace(records, design=design.with_normal_effects())
        guide = cls.find(
            Quadrature.first(normal, None), Priors.resolve(normal.design, {}), 1.0, cores
        )
        likelihood, params = guide.quadrature.likelihood, guide.params
        rule = likelihood.rule(pointwise_rule(likelihood.rank))
        means = likelihood.by_subject(Shard.means, params, rule, cores)
        head = space.priors.regression_coordinates(params[: design.n_regression])

        stage("Searching from many starts")
        density, peaks = log_density(quadrature, space, cores), []
        for tail in effects.starts(means):
            x = space.locate(np.r_[head, tail])
            peaks.append(rough_maximum(density, space, subjects, np.where(np.isfinite(x), x, 0)))
        peaks.sort(key=lambda peak: -peak[0])
        modes: list[Mode] = []
        for height, x in peaks:
            if height > peaks[0][0] - 5 * _COMPARABLE and _is_new(space, x, modes):
                mode = _search(quadrature, space, tolerance, cores, x)
                if _is_new(space, mode.x, modes):
                    modes.append(mode)
        masses = np.array([density(m.x)[0] + np.linalg.slogdet(m.root)[1] for m in modes])
        gaps = np.sort(masses - masses.max())[-2::-1]
        rivals = tuple(gaps[gaps > -_COMPARABLE].tolist())
        return cls(space, quadrature, modes[masses.argmax()], tolerance, cores, rivals)

    @property
    def params(self) -> Floats:
        return self.space.at(self.mode.x).params

    @property
    def covariance(self) -> Floats:
        """That of the parameters."""
        jacobian = self.space.jacobian(self.mode.x)
        return jacobian @ self.mode.covariance @ jacobian.T

    def moved(self, **changes: Any) -> Self:
        """Follow the mode to another `quadrature`, `correction`, or `space` with the same x."""
        new = replace(self, **changes)
        subjects = len(new.quadrature.likelihoods.records.cohort)
        return replace(
            new,
            mode=find_mode(new.density, new.space, subjects, new.tolerance, new.mode, new.cores),
        )

    @property
    def density(self) -> LogDensity:
        return log_density(self.quadrature, self.space, self.cores, self.correction)

    @property
    def reference(self) -> Quadrature:
        """The quadrature whose posterior this is, with no correction."""
        return self.quadrature if self.correction is None else self.correction.reference

    def refine_quadrature(
        self,
        pairs: int,
        prefer_sampled: Callable[[Quadrature, Quadrature], bool] = lambda *_: False,
    ) -> Self:
        """Refine the rules until they are right at `pairs` of draws around the mode.

        It stops early at a rule and reference that are too dear. See `Probe.choose_nodes`.
        """
        stage("Choosing the integration")
        z, current = np.random.default_rng(0).standard_normal((pairs, self.space.size)), self
        for _ in range(_REFINEMENTS):
            probe = Probe(current.space, current.mode, current.around(z), self.cores)
            quadrature = probe.choose_time(current.quadrature)
            correction = None
            if quadrature.chooses_nodes:
                quadrature, correction = probe.choose_nodes(quadrature, prefer_sampled)
            if correction is None and quadrature == current.quadrature:
                break
            before, current = current, current.moved(quadrature=quadrature, correction=correction)
            step = np.linalg.solve(
                before.mode.root, (current.mode.x - before.mode.x)[before.mode.free]
            )
            if np.linalg.norm(step) < 1.5 or prefer_sampled(quadrature, current.reference):
                break
        return current

    def around(self, draws: Floats) -> Floats:
        """Turn standard normal draws into mirrored x, pulled in where the posterior is low."""
        whitening = Whitening(self.mode, self.space.smoothed)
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
        chosen = self.space.scales & (sd > _UNCERTAIN_SCALE) & (values[2] != 0)  # or it is fixed
        if not chosen.any():
            return self
        # The knee is well inside one sd, so that the tail beyond it is short.
        space = self.space.straightened(np.where(chosen, np.minimum(sd, 1) * values[2] / 2.5, 0))
        x = np.where(chosen, space.locate(values[0]), self.mode.x)
        stretch = np.divide(values[2], space.at(x).rows[2], out=np.ones(len(x)), where=chosen)
        start = replace(self.mode, x=x, root=self.mode.root * stretch[self.mode.free, None])
        return self.moved(space=space, mode=start, correction=None)


def describe_rivals(rivals: tuple[float, ...]) -> str:
    count = f"{len(rivals)} other mode{'s' * (len(rivals) > 1)}"
    return (
        f"The search found {count} of comparable mass (up to {np.exp(max(rivals)):.0%} of this "
        "one's), so the data do not settle the support points. Try fewer."
    )


def log_density(
    quadrature: Quadrature, space: Space, cores: int, correction: Correction | None = None
) -> LogDensity:
    """Return the marginal log posterior of x, with its gradient."""
    plain = space.posterior(
        partial(quadrature.likelihood.gradient, rule=quadrature.rule, cores=cores)
    )
    if correction is None:
        return plain

    def corrected(x: Floats) -> tuple[float, Floats]:
        (value, gradient), (more, slopes) = plain(x), correction(x)
        return value + more, gradient + slopes

    return corrected


def _search(
    quadrature: Quadrature,
    space: Space,
    tolerance: float,
    cores: int,
    start: Floats | None = None,
) -> Mode:
    subjects = len(quadrature.likelihoods.records.cohort)
    return find_mode(
        log_density(quadrature, space, cores), space, subjects, tolerance, start, cores
    )


def _is_new(space: Space, x: Floats, modes: list[Mode]) -> bool:
    """Say if x is far from each known mode."""
    for mode in modes:
        jacobian = space.jacobian(mode.x)
        sd = np.sqrt(np.diag(jacobian @ mode.covariance @ jacobian.T))
        if space.priors.effects.is_same_mode(space.at(x).params, space.at(mode.x).params, sd):
            return False
    return True
