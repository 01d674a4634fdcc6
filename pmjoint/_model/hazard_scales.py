"""Standardises a hazard's terms for their priors.

A term's mean over subjects is a curve in time. Where the baseline can follow that curve, the data
see only the term's departure from it. So the term is standardised by that departure, and the
baseline's priors describe the typical subject's log hazard, curve included. Then no prior depends
on the origin of a marker or a covariate.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from .._data.cohort import Cohort
from .._errors import DataError
from .._formula.formula import Counts, Formula
from .._terms.associations import Link
from .._terms.baselines import Baseline
from .._terms.parameters import decorrelate
from .._typing import Floats, Ints
from .coefficients import FRAILTY, Coefficient, Source
from .predictor import Predictor
from .scales import FRAILTY_SCALES, clip_outliers
from .trajectory import Trajectory

# An association is standardised by this many sds. A wider prior lets an effect that the data
# hardly see become a frailty of absurd size.
ASSOCIATION_SDS = 2.0
SAMPLES = 24  # of plausible effects
_SUBJECTS = 100  # on whom the mean curves are measured
_FOLLOWED = 0.02  # the share of a curve's variation that a spline may miss


class Plausible(NamedTuple):
    """Values, shape (SAMPLES, rows), of a hazard's associations and of its curves' columns."""

    associations: dict[Source, Floats]
    columns: dict[tuple[str, Any], Floats]


def plausible_values(
    sources: list[Source],
    predictors: dict[str, Predictor],
    horizon: float,
    cohort: Cohort,
    subject: Ints,
    time: Floats,
) -> dict[Source, Floats]:
    """Return each association's trend at these times, plus the same rough effects for everyone."""
    rng, found = np.random.default_rng(0), {}
    scores = ndtri((np.arange(SAMPLES) + 0.5) / SAMPLES)
    effects = {
        name: np.array([rng.permutation(scores) for _ in range(len(p.effects) + 1)])
        for name, p in predictors.items()
    }
    for source in sources:
        if source.effect is not None:
            found[source] = np.outer(
                rng.permutation(scores) * FRAILTY_SCALES.likely, np.ones(len(time))
            )
            continue
        p = predictors[source.link.marker]
        x, z, _ = p.split(Trajectory(p, cohort, horizon).rows(source.link, subject, time))
        basis, _, sds = p.effect_scales
        trend = x @ p.scales.coef[len(p.scales.coef) - x.shape[1] :]
        found[source] = trend + (z @ basis * sds @ effects[p.name][1:]).T
        if not z.any():  # only covariates and time tell subjects apart, by what is not yet known
            found[source] += 0.1 * p.scales.residual * effects[p.name][0, :, None]
    return found


class Size(NamedTuple):
    """An association's value among a study's subjects, roughly."""

    trend: Floats  # (subjects, times): its fixed part
    sd: float  # between subjects, around that
    row: Floats  # the mean of its columns of X


@dataclass(frozen=True, eq=False)
class HazardScales:
    formula: Formula
    coefficients: list[Coefficient]
    markers: dict[str, Predictor]
    baseline: Baseline
    cohort: Cohort
    entry: Floats
    end: Floats
    counts: Callable[[Ints, Floats], Counts]  # before subjects' times

    def learn(
        self,
        strata: Floats,
        labels: list[str],
        design: Floats,
        time: Floats,
        plausible: Plausible | None,
    ) -> tuple[dict[str, Any], list[str]]:
        """Return the scales and any redundant terms, from the strata and columns at each `time`."""
        subjects = np.arange(0, len(self.end), len(self.end) // _SUBJECTS + 1)
        edges = self.baseline.edges
        steps = np.linspace(1e-3, 1, 5 if self.baseline.knots else 24)
        grid = np.unique(np.minimum(edges[:-1, None] + np.diff(edges)[:, None] * steps, edges[-1]))
        times = np.tile(grid, (len(subjects), 1))
        try:
            sample, sizes = self._sample(subjects, times)
        except DataError:
            # Some terms, such as the log of the time since entry, exist only during follow-up.
            low, high = self.entry[subjects, None], self.end[subjects, None]
            sample, sizes = self._sample(subjects, np.clip(times, low + 1e-3 * (high - low), high))

        blocks = self._stand_ins(design, time, grid, sizes)
        curves = self._followed(sample, grid, sizes)
        if plausible is not None:
            blocks, curves = self._with_curves(blocks, design, plausible), 0 * curves
        blocks[0] -= self.baseline.basis(time) @ curves
        labels = labels + [c.label for c in self.coefficients]
        root, redundant = decorrelate(self._with_strata(strata, blocks), labels)
        for j in range(blocks.shape[2]):
            blocks[0, :, j] = clip_outliers(blocks[0, :, j])
        robust, lost = decorrelate(self._with_strata(strata, blocks), labels)
        centring = self._centring(strata, design, sizes)
        return {"root": root if lost else robust, "curves": curves, "centring": centring}, redundant

    def _sample(self, subjects: Ints, times: Floats) -> tuple[Floats, dict[Link, Size]]:
        """Return the formula's columns, shape (subjects, times, columns), and the associations."""
        subject, time = np.repeat(subjects, times.shape[1]), times.ravel()
        columns = self.formula.rows(
            self.cohort, subject, time, True, self.counts(subject, time)
        ).reshape(*times.shape, -1)
        at_risk = (time >= self.entry[subject]) & (time <= self.end[subject])
        at_risk |= not at_risk.any()
        sizes = {}
        for link in {c.link for c in self.coefficients if c.link and c.effect is None}:
            marker = self.markers[link.marker]
            rows = Trajectory(marker, self.cohort, self.baseline.horizon).rows(link, subject, time)
            x, z, _ = marker.split(rows)
            kept = slice(len(marker.scales.coef) - x.shape[1], None)  # ordinal: no intercept
            basis, _, sds = marker.effect_scales
            between = np.sqrt(((z[at_risk] @ basis * sds) ** 2).sum(axis=1).mean())
            # Without a random effect in it, only covariates and time tell subjects apart.
            spreads = x[at_risk].std(axis=0) / np.diag(marker.state["root"])[kept]
            sd = between or marker.scales.residual * np.linalg.norm(spreads)
            trend = (x @ marker.scales.coef[kept]).reshape(times.shape)
            sizes[link] = Size(trend, float(sd), x[at_risk].mean(axis=0))
        return columns, sizes

    def _stand_ins(
        self, design: Floats, time: Floats, grid: Floats, sizes: dict[Link, Size]
    ) -> Floats:
        """Return blocks of rows with about the cross-products that the terms will have.

        An association's value is not yet known, so it stands in as its mean curve plus an
        independent variable. The first block holds the means, and each further one an sd.
        """
        keys = [(c.link, c.effect) for c in self.coefficients if c.link]
        # One shared effect mixes all of its marker's independent ones.
        for c in self.coefficients:
            if c.link and c.effect is not None and c.link.kind != FRAILTY:
                keys += [(c.link, d) for d in self.markers[c.link.marker].effects]
        keys = list(dict.fromkeys(keys))
        blocks = np.zeros((1 + len(keys), len(design), len(self.coefficients)))
        for j, (_, column, link, effect, _) in enumerate(self.coefficients):
            values = design[:, column]
            if link is None:
                blocks[0, :, j] = values
            elif effect is None:
                blocks[0, :, j] = values * np.interp(time, grid, sizes[link].trend.mean(axis=0))
                blocks[1 + keys.index((link, None)), :, j] = (
                    values * ASSOCIATION_SDS * sizes[link].sd
                )
            elif link.kind == FRAILTY:
                blocks[1 + keys.index((link, effect)), :, j] = (
                    values * ASSOCIATION_SDS * FRAILTY_SCALES.likely
                )
            else:
                marker = self.markers[link.marker]
                basis, _, sds = marker.effect_scales
                own = [1 + keys.index((link, d)) for d in marker.effects]
                blocks[own, :, j] = np.outer(
                    basis[effect - marker.effects.start] * ASSOCIATION_SDS * sds, values
                )
        return blocks

    def _with_curves(self, blocks: Floats, design: Floats, plausible: Plausible) -> Floats:
        """Restate the stand-ins from plausible values, which show how the terms go together."""
        values = np.tile(blocks[0], (SAMPLES, 1, 1))
        for j, c in enumerate(self.coefficients):
            factors = [plausible.columns[each] for each in c.curve]
            if c.link and Source(c.link, c.effect) in plausible.associations:
                factors, blocks[1:, :, j] = [plausible.associations[Source(c.link, c.effect)]], 0
            if factors:
                product = np.prod(factors, axis=0)
                values[..., j] = design[:, c.column] * (
                    ASSOCIATION_SDS * product - (ASSOCIATION_SDS - 1) * product.mean()
                )
        blocks[0] = values.mean(axis=0)
        return np.concatenate([blocks, (values - blocks[0]) / np.sqrt(SAMPLES)])

    def _followed(self, sample: Floats, grid: Floats, sizes: dict[Link, Size]) -> Floats:
        """Return each term's mean curve in the baseline's basis, shape (basis, terms), or 0."""
        basis = self.baseline.basis(grid)
        curves = np.zeros((basis.shape[1], len(self.coefficients)))
        if not basis.size:
            return curves
        # What is a function of time alone, or of that and earlier terms, has no departure.
        plain = [c.column for c in self.coefficients if c.link is None]
        departures = (sample - sample.mean(axis=0))[..., plain].reshape(sample[..., 0].size, -1)
        own_part = np.abs(np.diag(np.linalg.qr(departures, mode="r")))
        departs = dict(zip(plain, own_part, strict=False))
        for j, (_, column, link, effect, _) in enumerate(self.coefficients):
            values = sample[..., column]
            if link is None and not departs.get(column, 0) > 1e-7 * np.linalg.norm(values):
                continue
            if link is not None and (effect is not None or not sizes[link].sd):
                continue
            curve = (values * (sizes[link].trend if link else 1)).mean(axis=0)
            if curve.std() > 1e-9 * np.abs(curve).max():
                fitted = np.linalg.lstsq(basis, curve - curve.mean())[0]
                # Asked to follow a step, a spline would only ripple.
                missed = np.std(basis @ fitted - curve) / curve.std()
                if missed < _FOLLOWED or self.baseline.has_jumps:
                    curves[:, j] = fitted
        return curves

    @staticmethod
    def _with_strata(strata: Floats, blocks: Floats) -> Floats:
        padded = np.concatenate([np.zeros((len(blocks), *strata.shape)), blocks], axis=2)
        padded[0, :, : strata.shape[1]] = strata
        return padded.reshape(-1, padded.shape[2]) * np.sqrt(len(blocks))

    def _centring(
        self, strata: Floats, design: Floats, sizes: dict[Link, Size]
    ) -> list[dict[str, Any]]:
        """Describe the mean of each association with an ordinal marker. See `Centring`."""
        own = np.hstack([strata, design[:, [c.column for c in self.coefficients if c.is_plain]]])
        return [
            {
                "term": j,
                "row": sizes[link].row,
                "shares": np.linalg.lstsq(own, design[:, column])[0],
            }
            for j, (_, column, link, effect, _) in enumerate(self.coefficients)
            if link and effect is None and self.markers[link.marker].centre
        ]
