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
from .._model.classes import even_classes
from .._model.priors import Priors
from .._model.records import Records
from .._progress import stage
from .._quadrature.rules import GaussHermite, pointwise_rule
from .._threads import spread
from .._typing import Floats
from . import influence
from .accuracy import Correction, Probe, Quadrature
from .labels import Labels
from .mode import ROUGH, LogDensity, Mode, find_mode, rough_maximum
from .space import Space
from .starts import class_starts
from .whitening import Whitening

_REFINEMENTS, _WIDENINGS = 12, 8
_UNLIKELY = 3.0  # below a normal in log density. A draw would seldom be there.
_DEAR = 500_000  # the `work` of a gradient
_DEAR_CURVATURE = 100_000_000  # that times the parameters
_LEAST_KEPT = 0.5  # of the curvature in any direction, past which wider priors need it afresh
_COMPARABLE = 3.0  # a mode this far below the best in log mass holds a twentieth as much
_SAME_FIT = 1.0  # the norm of a change in subjects' log-likelihoods is about its length in sds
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
    modes: tuple[Mode, ...] = ()  # all that a search from many starts found

    @classmethod
    def find(cls, quadrature: Quadrature, priors: Priors, tolerance: float, cores: int) -> Self:
        """Search afresh. A rule too coarse to have a mode is passed over for a finer one."""
        stage("Searching for the mode")
        space = Space(quadrature.likelihoods.records.design, priors)
        if priors.effects.has_many_modes or quadrature.likelihoods.records.is_mixture:
            return cls._among_many(quadrature, space, tolerance, cores)
        start = None
        if (cheap := _for_searching(quadrature)) is not quadrature:
            rough = _search(cheap, space, 2 * tolerance, cores)
            start = rough if rough.is_peak and rough.distance < 10 * tolerance else None
        while True:
            mode, start = _search(quadrature, space, tolerance, cores, start), None
            if mode.distance < 10 * tolerance or (finer := quadrature.refine(2, 1)) == quadrature:
                return cls(space, quadrature, mode, tolerance, cores)
            quadrature = finer

    @classmethod
    def _among_many(
        cls, quadrature: Quadrature, space: Space, tolerance: float, cores: int
    ) -> Self:
        """Search from many starts, and keep the mode with the most mass."""
        records = quadrature.likelihoods.records
        labels, subjects = class_labels(records, space.priors), len(records.cohort)
        starts = cls._starts(records, space, cores)
        stage("Searching from many starts")
        cheap = _for_searching(quadrature)
        density = log_density(cheap, space, cores)
        peaks = spread(lambda x: rough_maximum(density, space, subjects, x), starts, cores)
        peaks.sort(key=lambda peak: -peak[0])
        modes: list[Mode] = []
        for height, x in peaks:
            if labels is not None:
                x = _locate(space, labels.in_order(space.at(x).params))
            if height > peaks[0][0] - 5 * _COMPARABLE and _is_new(space, x, modes, labels):
                mode = _search(cheap, space, tolerance, cores, x)
                if _is_new(space, mode.x, modes, labels):
                    modes.append(mode)
        if records.is_mixture and not (labels and labels.is_symmetric):
            modes = _without_mirror_images(quadrature, space, modes)
        masses = np.array([density(m.x)[0] + np.linalg.slogdet(m.root)[1] for m in modes])
        gaps = np.sort(masses - masses.max())[-2::-1]
        rivals = tuple(gaps[gaps > -_COMPARABLE].tolist())
        best = modes[masses.argmax()]
        found = cls(space, cheap, best, tolerance, cores, rivals, None, tuple(modes))
        return found if cheap is quadrature else found.moved(quadrature=quadrature)

    @classmethod
    def _starts(cls, records: Records, space: Space, cores: int) -> list[Floats]:
        """Return points x from clusters of subjects' effects, under a model with one mode."""
        design, outcomes = records.design, records.outcomes
        if design.membership is None:
            simple = replace(records, design=design.with_normal_effects())
        else:
            simple = records.in_classes(
                even_classes(outcomes.cause, outcomes.end, design.membership.k)
            )
        simple = replace(simple, only=())
        guide = cls.find(
            Quadrature.first(simple, None), Priors.resolve(simple.design, {}), 1.0, cores
        )
        likelihood, params = guide.quadrature.likelihood, guide.params
        means = likelihood.by_subject(
            Shard.means, params, likelihood.rule(pointwise_rule(likelihood.rank)), cores
        )
        if design.membership is not None:
            return [
                _locate(space, each)
                for each in class_starts(records, params, guide.covariance, means)
            ]
        head = space.priors.regression_coordinates(params[: design.n_regression])
        points = [space.locate(np.r_[head, tail]) for tail in space.priors.effects.starts(means)]
        return [np.where(np.isfinite(x), x, 0) for x in points]

    @property
    def params(self) -> Floats:
        return self.space.at(self.mode.x).params

    @property
    def covariance(self) -> Floats:
        """That of the parameters."""
        jacobian = self.space.jacobian(self.mode.x)
        return jacobian @ self.mode.covariance @ jacobian.T

    def moved(self, keeps_curvature: bool = False, **changes: Any) -> Self:
        """Follow the mode to another `quadrature`, `correction`, or `space` with the same x."""
        new = replace(self, **changes)
        # Standard errors need the curvature afresh, and only a dear one is worth sparing.
        is_dear = new.quadrature.work * new.space.size > _DEAR_CURVATURE
        is_known = keeps_curvature and is_dear and new.mode.is_peak and new.tolerance >= ROUGH
        mode = _search(
            new.quadrature, new.space, new.tolerance, new.cores, new.mode, new.correction, is_known
        )
        return replace(new, mode=mode)

    def _widened(self, weights: Floats) -> Self:
        """Follow the mode to wider priors, each of which adds to the curvature on its own axis."""
        space, mode = self.space.widened(weights), self.mode
        change = (space.prior_curvature(mode.x) - self.space.prior_curvature(mode.x))[mode.free]
        sizes, axes = np.linalg.eigh(np.eye(len(change)) + mode.root.T * change @ mode.root)
        if sizes[0] < _LEAST_KEPT:
            return self.moved(space=space)
        start = replace(mode, root=mode.root @ (axes / np.sqrt(sizes)))
        return self.moved(True, space=space, mode=start)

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
            before, has_same_nodes = current, quadrature.level == current.quadrature.level
            current = current.moved(has_same_nodes, quadrature=quadrature, correction=correction)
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
                floor = peak - z @ z / 2 - _UNLIKELY
                pulled = (z * share for share in (1, 0.8, 0.65, 0.5, 0.3, 0.1))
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
                current = current._widened(weights)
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
        "one's), so the data do not settle the classes or support points. Try fewer."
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


def _for_searching(quadrature: Quadrature) -> Quadrature:
    """Return a rule with one node, if that saves enough to pay for a second search."""
    if not quadrature.chooses_nodes:
        return quadrature
    cheap = quadrature.rough(GaussHermite(1))
    return cheap if quadrature.work > max(2.5 * cheap.work, _DEAR) else quadrature


def _search(
    quadrature: Quadrature,
    space: Space,
    tolerance: float,
    cores: int,
    start: Mode | Floats | None = None,
    correction: Correction | None = None,
    is_curvature_known: bool = False,
) -> Mode:
    subjects, density = (
        len(quadrature.likelihoods.records.cohort),
        log_density(quadrature, space, cores, correction),
    )
    # Nodes jump where a subject gains or loses a mode.
    may_jump = quadrature.likelihood.is_robust and not quadrature.one_mode
    return find_mode(
        density, space, subjects, tolerance, start, cores, may_jump, is_curvature_known
    )


def _locate(space: Space, params: Floats) -> Floats:
    x = space.locate(space.priors.coordinates_of(params[None])[0])
    return np.where(np.isfinite(x), x, 0)


def class_labels(records: Records, priors: Priors) -> Labels | None:
    """Return how to relabel latent classes, unless a user's priors tell them apart."""
    if not records.is_mixture:
        return None
    labels, pairs = Labels(records), zip(priors.coordinates, priors.defaults, strict=True)
    given = [
        i
        for i, (c, default) in enumerate(pairs)
        if c.combination != default.combination or c.note != default.note
    ]
    return (
        labels
        if labels.leaves_alone([i for i in given if i < records.design.n_regression])
        else None
    )


def _without_mirror_images(quadrature: Quadrature, space: Space, modes: list[Mode]) -> list[Mode]:
    """Keep one of the modes that give every subject the same likelihood, whatever the labels."""
    kept: list[tuple[Mode, Floats]] = []
    for mode in modes:
        own = quadrature.likelihood.pointwise(space.at(mode.x).params, quadrature.rule)
        if all(np.linalg.norm(own - other) > _SAME_FIT for _, other in kept):
            kept.append((mode, own))
    return [mode for mode, _ in kept]


def _is_new(space: Space, x: Floats, modes: list[Mode], labels: Labels | None) -> bool:
    """Say if x is far from each known mode."""
    for mode in modes:
        jacobian, params, known = (
            space.jacobian(mode.x),
            space.at(x).params,
            space.at(mode.x).params,
        )
        covariance = jacobian @ mode.covariance @ jacobian.T
        if labels is not None:
            params = labels.nearest(params, known, covariance)
        if space.priors.effects.is_same_mode(params, known, np.sqrt(np.diag(covariance))):
            return False
    return True
