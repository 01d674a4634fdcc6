"""The gauntlet's markers: their true trajectories, and values around them."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy import linalg, special, stats

from .design import COVARIATES, choose, covariate_column, log_uniform

FAMILIES = {
    "normal": 44,
    "student_t": 12,
    "bernoulli": 7,
    "binomial": 5,
    "poisson": 8,
    "negative_binomial": 6,
    "gamma": 6,
    "beta": 5,
    "ordinal": 7,
}


@dataclass(frozen=True)
class Marker:
    """eta(t) is a polynomial in t - centre. Covariates move its intercept, and arm its slope."""

    name: str
    family: str
    feature: str  # "", "lower_limit", "upper_limit", "ar1", "outliers" or "offset"
    regime: str  # "", "strong trend" or "big counts"
    trend: np.ndarray  # the fixed coefficient of each power of time
    covariates: list[str]
    effects: dict[str, float]  # of each column of the covariates
    arm_slope: float
    loadings: np.ndarray  # b = loadings @ z, for z with unit variances
    parameters: dict[str, float]  # of the family
    cutpoints: np.ndarray

    @property
    def n_effects(self):
        return len(self.loadings)


def power_terms(design):
    shifted = f"(t - {design.centre:g})" if design.centre else "t"
    return ["Intercept", design.time_term, f"I({shifted} ** 2)"]


def change_of_basis(design):
    """Maps a quadratic in the fraction of the observed span to one in t - centre."""
    shift = (design.centre - design.first_entry) / design.width
    shifted = np.array([[1, shift, shift**2], [0, 1, 2 * shift], [0, 0, 1]])
    return shifted / design.width ** np.arange(3.0)[:, None]


def draw_scale(rng, family, regime):
    """The location and between-subject sd of eta, and the family's parameters."""
    if family in ("normal", "student_t"):
        sd = log_uniform(rng, 1e-3, 1e5) if rng.random() < 0.6 else log_uniform(rng, 0.3, 10)
        parameters = {"sigma": sd * log_uniform(rng, 0.2, 1.2)}
        if family == "student_t":
            parameters["nu"] = rng.uniform(3, 8)
        return sd * choose(rng, {0: 3, 5: 4, 30: 2, 1000: 1}), sd, parameters
    if regime == "big counts":
        location, sd = np.log(log_uniform(rng, 1e4, 1e6)), log_uniform(rng, 0.03, 0.15)
        shape = log_uniform(rng, 1, 10) / sd**2
    elif family in ("poisson", "negative_binomial"):
        location, sd = np.log(log_uniform(rng, 1, 50)), rng.uniform(0.3, 0.9)
        shape = log_uniform(rng, 1, 10)
    elif family == "gamma":
        location, sd = np.log(log_uniform(rng, 1e-3, 1e5)), rng.uniform(0.3, 0.9)
        shape = log_uniform(rng, 2, 30)
    elif family == "beta":
        precision = log_uniform(rng, 10, 60)
        return rng.uniform(-1.5, 0), rng.uniform(0.3, 0.7), {"precision": precision}
    else:
        return rng.uniform(-1.5, 1), rng.uniform(0.8, 2), {}
    return location, sd, {} if family == "poisson" else {"shape": shape}


def draw_feature(rng, design, family):
    if family == "normal":
        ar1 = 15 if design.visits >= 6 else 0
        return choose(rng, {"": 65, "lower_limit": 14, "upper_limit": 6, "ar1": ar1})
    if family == "student_t":
        return choose(rng, {"": 4, "outliers": 6})
    if family in ("poisson", "negative_binomial"):
        return choose(rng, {"": 7, "offset": 3})
    return ""


def draw_marker(rng, design, name, is_first):
    family = choose(rng, FAMILIES)
    feature = draw_feature(rng, design, family)
    regime = ""
    if family in ("normal", "student_t") and "limit" not in feature and rng.random() < 0.15:
        regime = "strong trend"
    elif family in ("poisson", "negative_binomial") and rng.random() < 0.3:
        regime = "big counts"
    location, sd, parameters = draw_scale(rng, family, regime)
    if feature == "ar1":
        parameters["range"] = design.length / design.visits * rng.uniform(0.5, 1.5)

    # As in practice, a marker that says little about each subject gets few random effects.
    is_coarse = family in ("bernoulli", "ordinal")
    if is_coarse and design.visits < 6:
        n_effects = 1
    elif is_coarse or design.schedule == "sparse" or not is_first:
        n_effects = choose(rng, {1: 7, 2: 3})
    else:
        n_effects = choose(rng, {1: 25, 2: 63, 3: 12 if design.visits >= 6 else 0})
    n_powers = 3 if n_effects == 3 or rng.random() < 0.1 else 2
    basis = change_of_basis(design)
    spread = sd * np.array([1, rng.uniform(0.5, 1.5), rng.uniform(0.5, 1.2)])
    change = rng.uniform(10, 60) if regime == "strong trend" else rng.uniform(-1.5, 1.5)
    trend = np.array([location, sd * change, sd * rng.uniform(-0.7, 0.7)])
    trend = basis[:n_powers, :n_powers] @ trend[:n_powers]

    covariates = [covariate for covariate in COVARIATES if rng.random() < 0.3]
    effects = {}
    for covariate in covariates:
        for column, (column_mean, column_sd) in COVARIATES[covariate].items():
            effects[column] = sd * rng.uniform(-0.5, 0.5) / column_sd
            trend[0] -= effects[column] * column_mean
    arm_slope = 0.0
    if "arm" in covariates and design.clock != "age" and rng.random() < 0.5:
        arm_slope = sd * rng.uniform(-0.7, 0.7) / design.width

    cutpoints = np.empty(0)
    if family == "ordinal":
        # The cutpoints take the place of the intercept.
        cutpoints = location + sd * np.linspace(-1, 1, rng.integers(2, 6)) - trend[0]
        trend[0] = 0
    return Marker(
        name=name,
        family=family,
        feature=feature,
        regime=regime,
        trend=trend,
        covariates=covariates,
        effects=effects,
        arm_slope=arm_slope,
        loadings=(basis * spread)[:n_effects, :n_effects],
        parameters=parameters,
        cutpoints=cutpoints,
    )


def draw_covariance_factor(rng, markers):
    """F such that all markers' random effects have the covariance F F'."""
    loadings = linalg.block_diag(*(marker.loadings for marker in markers))
    # Rows of unit length give correlations that are mostly within 0.6 of 0.
    rows = rng.normal(size=(len(loadings), len(loadings) + 6))
    return loadings @ (rows / np.linalg.norm(rows, axis=1, keepdims=True))


def draw_random_effects(rng, markers, factor, size):
    return random_effects(markers, factor, rng.normal(size=(size, factor.shape[1])))


def random_effects(markers, factor, normals):
    """For each marker's name, its (subjects, effects) array."""
    b = normals @ factor.T
    blocks = np.split(b, np.cumsum([marker.n_effects for marker in markers])[:-1], axis=1)
    return {marker.name: block for marker, block in zip(markers, blocks, strict=True)}


def polynomials(marker, subjects, b):
    """Each subject's coefficients of 1, t - centre and its square: (3, subjects, 1)."""
    coefficients = np.zeros((3, len(subjects)))
    coefficients[: len(marker.trend)] += marker.trend[:, None]
    coefficients[: marker.n_effects] += b.T
    for column, effect in marker.effects.items():
        coefficients[0] += effect * covariate_column(subjects, column)
    if marker.arm_slope:
        coefficients[1] += marker.arm_slope * covariate_column(subjects, "arm")
    return coefficients[:, :, None]


def linear_predictor(design, marker, subjects, b, t):
    level, slope, curve = polynomials(marker, subjects, b)
    return level + (t - design.centre) * (slope + (t - design.centre) * curve)


def draw_normal_residuals(rng, marker, t):
    residuals = rng.normal(size=t.shape)
    if marker.feature == "ar1":
        for visit, rho in enumerate(np.exp(-np.diff(t).T / marker.parameters["range"]), start=1):
            innovation = np.sqrt(1 - rho**2) * residuals[:, visit]
            residuals[:, visit] = rho * residuals[:, visit - 1] + innovation
    return marker.parameters["sigma"] * residuals


def draw_values(rng, marker, eta, t, trials, exposure):
    """Values at the planned visits. Every array is (subjects, visits)."""
    p = marker.parameters
    if marker.feature == "offset":
        eta = eta + np.log(exposure)
    match marker.family:
        case "normal":
            return eta + draw_normal_residuals(rng, marker, t)
        case "student_t":
            return eta + p["sigma"] * rng.standard_t(p["nu"], eta.shape)
        case "bernoulli":
            return rng.binomial(1, special.expit(eta))
        case "binomial":
            return rng.binomial(trials, special.expit(eta))
        case "poisson":
            return rng.poisson(np.exp(eta))
        case "negative_binomial":
            return rng.poisson(rng.gamma(p["shape"], np.exp(eta) / p["shape"]))
        case "gamma":
            return rng.gamma(p["shape"], np.exp(eta) / p["shape"])
        case "beta":
            mean = special.expit(eta)
            values = rng.beta(mean * p["precision"], (1 - mean) * p["precision"])
            return np.clip(values, 1e-300, 1 - 1e-16)  # a draw can round to 0 or 1
        case "ordinal":
            return np.searchsorted(marker.cutpoints, eta + rng.logistic(size=eta.shape))
    raise ValueError(marker.family)


def log_density(marker, eta, visits, limits):
    """The log density of each of one subject's values, for each row of `eta` (people, visits)."""
    p, y = marker.parameters, visits[marker.name].to_numpy()
    if marker.feature == "offset":
        eta = eta + np.log(visits["exposure"].to_numpy())
    match marker.family:
        case "normal":
            return normal_log_density(marker, y, eta, visits["t"].to_numpy(), limits)
        case "student_t":
            return stats.t.logpdf(y, p["nu"], eta, p["sigma"])
        case "bernoulli":
            return special.log_expit(np.where(y == 1, eta, -eta))
        case "binomial":
            return stats.binom.logpmf(y, visits["trials"].to_numpy(), special.expit(eta))
        case "poisson":
            return stats.poisson.logpmf(y, np.exp(eta))
        case "negative_binomial":
            return stats.nbinom.logpmf(y, p["shape"], p["shape"] / (p["shape"] + np.exp(eta)))
        case "gamma":
            return stats.gamma.logpdf(y, p["shape"], scale=np.exp(eta) / p["shape"])
        case "beta":
            return stats.beta.logpdf(y, *p["precision"] * special.expit([eta, -eta]))
        case "ordinal":
            edges, level = np.r_[-np.inf, marker.cutpoints, np.inf], y.astype(int)
            return np.log(special.expit(edges[level + 1] - eta) - special.expit(edges[level] - eta))
    raise ValueError(marker.family)


def normal_log_density(marker, y, eta, t, limits):
    sigma, residuals = marker.parameters["sigma"], y - eta
    if marker.feature == "ar1":
        rho = np.exp(-np.diff(t, prepend=-np.inf) / marker.parameters["range"])
        innovations = residuals - rho * np.roll(residuals, 1, axis=1)
        return stats.norm.logpdf(innovations, scale=sigma * np.sqrt(1 - rho**2))
    densities = stats.norm.logpdf(residuals, scale=sigma)
    is_low = y <= limits.get("lower_limit", -np.inf)
    is_high = y >= limits.get("upper_limit", np.inf)
    densities[:, is_low] = special.log_ndtr(residuals[:, is_low] / sigma)
    densities[:, is_high] = special.log_ndtr(-residuals[:, is_high] / sigma)
    return densities


def mean_value(marker, eta):
    """The mean of a value, for one trial, no offset and no detection limit."""
    match marker.family:
        case "normal" | "student_t":
            return eta
        case "bernoulli" | "binomial" | "beta":
            return special.expit(eta)
        case "poisson" | "negative_binomial" | "gamma":
            return np.exp(eta)
        case "ordinal":  # whose levels are 0, 1, 2 and so on
            return sum(special.expit(eta - cutpoint) for cutpoint in marker.cutpoints)
    raise ValueError(marker.family)


def draw_limits(rng, marker, values):
    """The keywords of the marker's detection limit, if it has one."""
    if marker.feature == "lower_limit":
        return {"lower_limit": float(np.quantile(values, rng.uniform(0.05, 0.35)))}
    if marker.feature == "upper_limit":
        return {"upper_limit": float(np.quantile(values, rng.uniform(0.75, 0.95)))}
    return {}


def record_values(rng, marker, values, limits, missing):
    """The column as a laboratory would report it."""
    values = np.clip(values, limits.get("lower_limit", -np.inf), limits.get("upper_limit", np.inf))
    values[rng.random(len(values)) < missing] = np.nan
    if marker.feature == "outliers":
        observed = np.flatnonzero(~np.isnan(values))
        for row in rng.choice(observed, 1 + len(observed) // 1000, replace=False):
            values[row] = rng.choice([999, 10 * values[row], 100 * values[row]])
    return values


def marker_keywords(design, marker):
    powers = power_terms(design)
    terms = [*powers[1 : len(marker.trend)], *marker.covariates]
    if marker.arm_slope:
        terms.append(f"{design.time_term}:arm")
    keywords = {
        "formula": f"{marker.name} ~ {' + '.join(terms)}",
        "random": " + ".join(powers[1 : marker.n_effects]) or "1",
        "family": marker.family,
    }
    if marker.family == "binomial":
        keywords["trials"] = "trials"
    if marker.feature == "offset":
        keywords["offset"] = "log(exposure)"
    if marker.feature == "ar1":
        keywords["correlation"] = "ar1"
    return keywords


def marker_truth(design, marker):
    coefficients = dict(zip(power_terms(design), marker.trend, strict=False)) | marker.effects
    if marker.arm_slope:
        coefficients[f"{design.time_term}:arm"] = marker.arm_slope
    if marker.family == "ordinal":
        del coefficients["Intercept"]
    truth = {f"coef[{term}]": value for term, value in coefficients.items()}
    truth |= {f"cutpoints[{k}|{k + 1}]": value for k, value in enumerate(marker.cutpoints)}
    if marker.feature != "outliers":  # typos make the tails heavier than they were drawn
        truth |= marker.parameters
    return {f"{marker.name}_{row}": value for row, value in truth.items()}


def random_effects_truth(design, markers, factor):
    names = [
        f"{marker.name}:{term}"
        for marker in markers
        for term in power_terms(design)[: marker.n_effects]
    ]
    covariance = factor @ factor.T
    sd = np.sqrt(np.diag(covariance))
    truth = {f"re_sd[{name}]": value for name, value in zip(names, sd, strict=True)}
    for i, j in combinations(range(len(names)), 2):
        truth[f"re_corr[{names[i]}, {names[j]}]"] = covariance[i, j] / (sd[i] * sd[j])
    return truth
