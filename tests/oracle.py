"""Brute-force integration, written from the model's definition and sharing no code with pmjoint."""

from itertools import combinations, pairwise

import numpy as np
from scipy import optimize, special, stats


def covariance(params):
    sd = {k[6:-1]: v for k, v in params.items() if k.startswith("re_sd[")}
    matrix = np.eye(len(sd))
    for (i, a), (j, b) in combinations(enumerate(sd), 2):
        matrix[i, j] = matrix[j, i] = params.get(f"re_corr[{a}, {b}]", 0)
    return matrix * np.outer(*[list(sd.values())] * 2)


def grid(log_f, cov):
    """Return a dense grid of b, and the log of f(b) N(b; 0, cov) times each cell's volume."""
    prior, q = stats.multivariate_normal(cov=cov), len(cov)

    def log_integrand(b):
        return log_f(b) + prior.logpdf(b)

    found = optimize.minimize(lambda b: -log_integrand(b[None]).item(), np.zeros(q))
    centre, root = found.x, np.linalg.cholesky(found.hess_inv)
    # A first pass finds the mean and spread, by which the second lays out its grid.
    for count in {1: (201, 801), 2: (31, 81), 3: (17, 29), 4: (11, 17)}[q]:
        axis = np.linspace(-1, 1, count) * (10 if q < 3 else 7)
        b = centre + np.stack(np.meshgrid(*[axis] * q), axis=-1).reshape(-1, q) @ root.T
        terms = log_integrand(b) + q * np.log(axis[1] - axis[0]) + np.log(np.diag(root)).sum()
        weights = special.softmax(terms)
        centre = weights @ b
        root = np.linalg.cholesky(np.atleast_2d(np.cov(b.T, aweights=weights, bias=True)))
    return b, terms


def log_integral(log_f, cov):
    return special.logsumexp(grid(log_f, cov)[1])


def over_time(f, start, end, breaks=(), nodes=24):
    """Integrate f(t), shape (..., times). Working in t^(1/6) tames a power of t at 0."""
    x, w = special.roots_sh_legendre(nodes)
    total = 0.0
    for a, b in pairwise(np.unique(np.clip([start, end, *breaks], start, end)) ** (1 / 6)):
        s = a + (b - a) * x
        total = total + f(s**6) @ (w * (b - a) * 6 * s**5)
    return total


def log_survival(hazards, b, end, breaks=()):
    """`hazards` are functions of times (T,) and effects (N, q) that return (N, T)."""
    return -over_time(lambda t: sum(h(t, b) for h in hazards), 0, end, breaks) + 0 * b[:, 0]


def log_event(hazards, b, end, causes, breaks=(), after=None):
    """`causes` lists those that may have ended follow-up, and is empty for censoring."""
    if not causes:
        return log_survival(hazards, b, end, breaks)

    def density(t):
        survival = np.exp([log_survival(hazards, b, each, breaks) for each in t]).T
        return survival * sum(hazards[k](t, b) for k in causes)

    if after is None:
        rate = sum(hazards[k](np.array([end]), b)[:, 0] for k in causes)
        return np.log(rate) + log_survival(hazards, b, end, breaks)
    return np.log(over_time(density, after, end, breaks, nodes=12) + 1e-300)
