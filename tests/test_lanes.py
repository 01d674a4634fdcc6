"""The kernel's own elementary and special functions, against SciPy's."""

import numba
import numpy as np
import pytest
from scipy import special

from pmjoint._simd import lanes
from pmjoint._simd.special import log_cdf, log_gamma, logistic


@numba.njit
def evaluate(x, out):
    cells, results = lanes.table(x), lanes.part(lanes.table(out), 0, 7)
    for i in range(len(x)):
        size = abs(cells[i])
        results[i, 0], results[i, 1] = lanes.exp(cells[i]), lanes.log(size)
        results[i, 2], results[i, 3], results[i, 4] = log_gamma(size)
        results[i, 5], results[i, 6] = log_cdf(cells[i])[0], logistic(cells[i])[1]


def test_functions_are_accurate_over_their_range():
    rng = np.random.default_rng(0)
    x = rng.choice([-1, 1], (200, lanes.WIDTH)) * np.exp(rng.uniform(-12, 5.5, (200, lanes.WIDTH)))
    out = np.empty((200, 7, lanes.WIDTH))
    evaluate(x, out)
    size = np.abs(x)
    assert out[:, 0] == pytest.approx(np.exp(x), rel=1e-11, abs=0)
    expected = [
        np.log(size),
        special.gammaln(size),
        special.digamma(size),
        special.polygamma(1, size),
        special.log_ndtr(x),
        np.logaddexp(0, x),
    ]
    assert out[:, 1:] == pytest.approx(np.stack(expected, axis=1), rel=1e-9, abs=1e-10)


def test_nan_is_never_hidden():
    out = np.empty((1, 7, lanes.WIDTH))
    evaluate(np.full((1, lanes.WIDTH), np.nan), out)
    assert np.isnan(out).all()
