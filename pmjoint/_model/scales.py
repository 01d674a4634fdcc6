"""A rough mixed model of one marker alone. It scales the priors, and starts the mode search."""

from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import block_diag, solve_triangular

from .._typing import Bools, Floats, Ints

_CLIP = 6.0  # robust sds; a normal sample of a million stays inside
_EM_STEPS = 15  # stopping early keeps a variance that the data cannot see away from 0
_MOST_SUBJECTS = 2000


class Scales(NamedTuple):
    """Sizes on the scale of the marker's link."""

    location: float
    spread: float  # the sd of all values
    residual: float  # their sd around the trend
    noise: float  # their sd around each subject's own trajectory
    coef: Floats  # the trend
    between: Floats  # the sd of each effect, for columns of size 1
    outliers: int = 0  # a few values, if they would double a normal model's noise variance


class EffectScales(NamedTuple):
    """b = basis b*, where the priors describe b*. See `effect_basis`."""

    basis: Floats  # (q, q)
    large: Floats  # the b* that alone would explain all variation around the trend
    likely: Floats  # a rough sd of b*

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        nothing = cls(np.empty((0, 0)), np.empty(0), np.empty(0))
        bases, large, likely = zip(nothing, *parts, strict=True)
        return cls(block_diag(*bases), np.concatenate(large), np.concatenate(likely))

    def in_users_units(self) -> Self:
        """Return the scales of b itself."""
        large, likely = (np.linalg.norm(self.basis * sd, axis=1) for sd in self[1:])
        return type(self)(np.eye(len(large)), large, likely)


# A frailty is a log hazard ratio. Its sd's prior is then half-normal with sd 1.5.
FRAILTY_SCALES = EffectScales(np.eye(1), np.array([0.6]), np.array([0.5]))


def assumed_scales(location: float, spread: float, x: Floats, root: Floats, q: int) -> Scales:
    """Return scales for values too coarse to show them, such as yes and no."""
    flat = _least_squares(x, root, np.full(len(x), location))
    return Scales(location, spread, spread, spread / 2, flat, np.full(q, spread / 2))


def estimate_scales(subject: Ints, y: Floats, x: Floats, root: Floats, z: Floats) -> Scales:
    """Fit y = x coef + z b + noise, with gross outliers pulled in.

    `root` is the R of `decorrelate(x)`, and each column of z has a size of about 1.
    """
    clipped = clip_outliers(y)
    for _ in range(3):
        coef = _least_squares(x, root, clipped)
        trend = x @ coef
        clipped = trend + clip_outliers(y - trend)
    spread = float(clipped.std())
    if not spread > 1e-14 * abs(clipped.mean()):
        return assumed_scales(float(clipped.mean()), 1.0, x, root, z.shape[1])
    residual = max(float((clipped - trend).std()), 1e-8 * spread)
    number = np.cumsum(np.diff(subject, prepend=subject[0]) != 0)
    chosen = number % (number[-1] // _MOST_SUBJECTS + 1) == 0
    noise, between = _variance_components(
        subject[chosen], (clipped - trend)[chosen] / residual, z[chosen]
    )
    far = np.abs(y - clipped) > 1e-6 * residual
    excess = (y - trend)[far] ** 2 / len(y) / (noise * residual) ** 2  # in noise variances
    is_dominated = far.sum() <= max(2, len(y) / 200) and excess.sum() > 1
    outliers = int((excess > excess.max() / 10).sum()) if is_dominated else 0
    location = float(clipped.mean())
    return Scales(location, spread, residual, noise * residual, coef, between * residual, outliers)


def _least_squares(x: Floats, root: Floats, y: Floats) -> Floats:
    return solve_triangular(root, solve_triangular(root, y @ x / len(x), trans="T"))


def clip_outliers(values: Floats) -> Floats:
    low, middle, high = np.quantile(values, [0.1, 0.5, 0.9])
    sd = (high - low) / 2.563  # as for a normal
    if sd <= 1e-9 * values.std():
        return values
    return np.clip(values, middle - _CLIP * sd, middle + _CLIP * sd)


def _variance_components(subject: Ints, r: Floats, z: Floats) -> tuple[float, Floats]:
    """Return the sds of the noise and of b in r = z b + noise, by EM. r has unit variance."""
    q, starts = z.shape[1], np.flatnonzero(np.diff(subject, prepend=-1))
    if not q:
        return 1.0, np.empty(0)
    zz = np.stack([np.add.reduceat(z * column[:, None], starts) for column in z.T], axis=1)
    zr, rr = np.add.reduceat(z * r[:, None], starts), r @ r
    variance, covariance = 0.5, np.eye(q) * 0.5 / q
    for _ in range(_EM_STEPS):
        spread = np.linalg.inv(zz / variance + np.linalg.inv(covariance))
        mean = np.einsum("nij,nj->ni", spread, zr) / variance
        second = spread + mean[:, :, None] * mean[:, None, :]
        covariance = second.mean(axis=0) + 1e-8 * np.eye(q)
        variance = max((rr - 2 * (mean * zr).sum() + (zz * second).sum()) / len(r), 1e-8)
    return float(np.sqrt(variance)), np.sqrt(np.diag(covariance))


def effect_basis(z: Floats, is_first: Bools, has_intercept: bool) -> Floats:
    """Return the unit triangular A for which the columns z A do not depend on any origin.

    The intercept becomes the level at subjects' first values, and each later column is made
    orthogonal to those before it. So a straight line that starts at time 0 keeps A = I.
    """
    basis, rest = np.eye(z.shape[1]), slice(int(has_intercept), None)
    if has_intercept:
        basis[0, 1:] = -z[is_first, 1:].mean(axis=0)
    if z[:, rest].shape[1] > 1:
        root = np.linalg.qr(z @ basis[:, rest], mode="r")
        basis[:, rest] = basis[:, rest] @ np.linalg.inv(root / np.diag(root)[:, None])
    return basis
