"""The kernel's own elementary and special functions, against SciPy's."""

import numba
import numpy as np
import pytest
from scipy import special

from pmjoint._simd import lanes, matrices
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


@numba.njit
def multiply(a, b, out, shape, form):
    tables = [lanes.part(lanes.table(each), 0, each.shape[1]) for each in (a, b, out)]
    matrices.product(tables[0], tables[1], tables[2], shape[0], shape[1], shape[2], form)


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 3, 3), (4, 4, 4), (5, 2, 3), (2, 5, 6)])
def test_products_are_numpys_in_every_form(shape):
    rng, (rows, columns, depth) = np.random.default_rng(0), shape
    for form in range(32 if rows == columns == depth else 4):
        a, b, start = rng.normal(size=(3, lanes.WIDTH, 7, 7))
        b = np.triu(b) if form & matrices.B_UPPER else b
        left = a.mT if form & matrices.A_TRANSPOSED else a
        right = b.mT if form & matrices.B_TRANSPOSED else b
        expected = start.copy()
        expected[:, :rows, :columns] *= bool(form & matrices.ADD)
        expected[:, :rows, :columns] += left[:, :rows, :depth] @ right[:, :depth, :columns]
        tables = [np.moveaxis(each, 0, 2).copy() for each in (a, b, start)]
        multiply(*tables, shape, form)
        found = np.moveaxis(tables[2], 2, 0)
        kept = np.tril if form & matrices.LOWER_ONLY else np.asarray
        assert kept(found) == pytest.approx(kept(expected))
