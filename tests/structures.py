"""Cases with curves, a second predictor, latent classes or groups, and a simulator of its own."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
from scipy import special, stats

import pmjoint as pj

from . import oracle
from .cases import SECOND, STUDY, SUBJECTS, Case, line, normal, second


def normal_values(rng, t, b, s):
    return {"y": rng.normal(line(t, b, s), 0.4)}


@dataclass
class Structure(Case):
    """`draw` gives the columns of the markers, by subject and visit."""

    draw: object = normal_values
    random_effects: object = "normal"

    def model(self, **options):
        return super().model(**{"random_effects": self.random_effects} | options)

    def classes(self, s):
        """List each latent class's probability, with the subject as a member of it."""
        return [(1.0, s)]

    def _one(self, s, integrate):
        shares, members = zip(*self.classes(s), strict=True)
        return special.logsumexp([Case._one(self, m, integrate) for m in members], b=shares)

    def simulated(self, n, seed=0):
        """Return the model of a study of n subjects that none of pmjoint's code has drawn."""
        rng, t, edges = np.random.default_rng(seed), np.arange(0, 6, 0.75), np.linspace(0, 6, 301)
        kinds = [SimpleNamespace(x=x, arm=arm) for x in (0, 1) for arm in "pq"]
        shares, members = zip(*(each for s in kinds for each in self.classes(s)), strict=True)
        visits, subjects, cov = [], [], oracle.covariance(self.truth)
        for s, size in zip(members, rng.multinomial(n, np.divide(shares, 4)), strict=True):
            b, ids = (
                rng.multivariate_normal(0 * cov[0], cov, size),
                len(subjects) * n + np.r_[:size],
            )
            times = [rng.uniform(4.5, 6, size)]
            for hazard in self.hazards(s):
                totals = np.pad(hazard(edges[1:] - 0.01, b).cumsum(axis=1) * 0.02, [(0, 0), (1, 0)])
                pairs = zip(rng.exponential(size=size), totals, strict=True)
                times.append([np.interp(e, h, edges, right=np.inf) for e, h in pairs])
            end, status = np.min(times, axis=0), np.array(["none", *"ab"])[np.argmin(times, axis=0)]
            subjects.append(
                pd.DataFrame({"id": ids, "end": end, "status": status, "x": s.x, "arm": s.arm})
            )
            values = {k: v.ravel() for k, v in self.draw(rng, t, b, s).items()}
            frame = pd.DataFrame({"id": ids.repeat(len(t)), "t": np.tile(t, size)} | values)
            visits.append(frame[(t <= end[:, None]).ravel()])
        study = pj.Study(pd.concat(visits), pd.concat(subjects), **STUDY)
        hazards = {"a": self.hazard, "b": pj.Hazard("value(y)", "constant")}
        return pj.JointModel(study, self.markers, hazards, random_effects=self.random_effects)


def hazard(terms, breaks=(), **more):
    """`terms` maps each to its coefficient and its function."""
    params = {f"a_coef[{term}]": coef for term, (coef, _) in terms.items()}
    return Structure(
        pj.Hazard(" + ".join(terms), "constant"),
        {"a_log_rate": -3.0} | params,
        lambda t, b, s: -3 + sum(coef * f(t, b, s) for coef, f in terms.values()),
        breaks=breaks,
        **more,
    )


def slope(t, b, s):
    return 0.2 + b[:, 1:2] + 0 * t


def decaying_mean(t, b, s, rate=np.log(2) / 1.5):  # noqa: B008
    return line(t - 1 / rate + t / np.expm1(rate * t), b, s)


def effects(*extra):
    """Describe more effects, each with its sd and its correlations with those before."""
    labels, found = ["y:Intercept", "y:t"], {}
    for label, sd, *correlations in extra:
        found[f"re_sd[{label}]"] = sd
        found |= {f"re_corr[{a}, {label}]": r for a, r in zip(labels, correlations, strict=True)}
        labels.append(label)
    return found


def log_sigma(t, b, s):
    return -0.9 + 0.2 * s.x + b[:, 2:3] + 0 * t


def scaled(v, b, s):
    v = v.dropna(subset="y")
    t = v.t.to_numpy()
    return stats.norm.logpdf(v.y.to_numpy(), line(t, b, s), np.exp(log_sigma(t, b, s))).sum(axis=1)


def with_zeros(family, law, own=None, column="count"):
    """`law` gives the distribution of the part that is not the zeros, from exp(u)."""
    is_inflated, is_count = "inflated" in family, column == "count"

    def parts(t, b, s):
        return special.expit(-0.8 + 0.1 * t + b[:, 2:3]), law(np.exp(line(t, b, s)))

    def log_markers(v, b, s):
        v = v.dropna(subset=column)
        y, (p, base) = v[column].to_numpy(), parts(v.t.to_numpy(), b, s)
        rest = base.logpmf(y) if is_count else base.logpdf(y + (y == 0))
        if is_count and not is_inflated:
            rest = rest - np.log(base.sf(0) + 1e-300)
        at_zero = np.log(p + (1 - p) * np.exp(rest)) if is_inflated else np.log(p)
        return np.where(y == 0, at_zero, np.log1p(-p) + rest).sum(axis=1)

    def draw(rng, t, b, s):
        p, base = parts(t, b, s)
        low = base.cdf(0) * (not is_inflated)
        return {column: base.ppf(rng.uniform(low, 1)) * (rng.random(p.shape) > p)}

    more = {"y_sigma": None, "y_zero_coef[Intercept]": -0.8, "y_zero_coef[t]": 0.1} | (own or {})
    return Structure(
        markers={"y": pj.Marker(f"{column} ~ t + x", "t", family, zero="t", zero_random="1")},
        more=more | effects(("y_zero:Intercept", 0.9, -0.3, 0.1)),
        log_markers=log_markers,
        draw=draw,
    )


def negative_binomial(mean):
    return stats.nbinom(3, 3 / (3 + mean))


def beta_binomial(t, b, s, n):
    u = line(t, b, s)
    return stats.betabinom(n, 12 * special.expit(u), 12 * special.expit(-u))


def two_markers(random_effects, **changes):
    def log_markers(v, b, s):
        z = v.dropna(subset="z")
        own = stats.norm.logpdf(z.z.to_numpy(), second(z.t.to_numpy(), b), 0.3)
        return normal(v, b, s) + own.sum(axis=1)

    product = {"value(y):value(z)": (0.4, lambda t, b, s: line(t, b, s) * second(t, b))}
    return hazard(
        product,
        markers={"y": pj.Marker("y ~ t + x", "t"), "z": pj.Marker("z ~ t", "t")},
        more={k: v for k, v in SECOND.items() if not k.startswith("re_corr[y")} | changes,
        log_markers=log_markers,
        draw=lambda rng, t, b, s: (
            normal_values(rng, t, b, s) | {"z": rng.normal(second(t, b), 0.3)}
        ),
        random_effects=random_effects,
    )


class Classes(Structure):
    def classes(self, s):
        share = special.expit(-0.5 + 0.8 * s.x)
        fields = s._asdict() if isinstance(s, tuple) else vars(s)
        return [(p, SimpleNamespace(**fields, c=c)) for c, p in enumerate([1 - share, share])]


def in_class(t, b, s):
    return line(t, b, s) + s.c * (2.5 + 0.4 * t)


def shifted(v, b, s):
    return normal(v.assign(y=v.y - s.c * (2.5 + 0.4 * v.t)), b, s)


CLASSES = Classes(
    pj.Hazard("latent_class", "constant"),
    {"a_log_rate": -3.0, "a_coef[latent_class[T.1]]": 1.2},
    lambda t, b, s: -3 + 1.2 * s.c,
    {"y": pj.Marker("y ~ t * latent_class + x", "t")},
    {"y_coef[latent_class[T.1]]": 2.5, "y_coef[t:latent_class[T.1]]": 0.4}
    | {"class_coef[1, Intercept]": -0.5, "class_coef[1, x]": 0.8},
    shifted,
    in_class,
    draw=lambda rng, t, b, s: {"y": rng.normal(in_class(t, b, s), 0.4)},
    random_effects=pj.LatentClasses(2, "x"),
)
SQUARE = {"value(y)": (0.5, line), "I(value(y) ** 2)": (0.1, lambda *at: line(*at) ** 2)}
STRUCTURES = {
    "square": hazard(SQUARE),
    "expit and abs": hazard(
        {
            "expit(value(y))": (1.5, lambda *at: special.expit(line(*at))),
            "abs(slope(y))": (1.0, lambda *at: np.abs(slope(*at))),
        }
    ),
    "windows": hazard(
        {
            "change(y, window=2)": (0.6, lambda t, b, s: np.minimum(t, 2) * slope(t, b, s)),
            "mean(y, window=1)": (0.5, lambda t, b, s: line(t - np.minimum(t, 1) / 2, b, s)),
        },
        breaks=(1, 2),
    ),
    "decay": hazard({"mean(y, half_life=1.5)": (0.7, decaying_mean)}),
    "product, by marker": two_markers("by_marker"),
    "independent": replace(
        hazard({"value(y)": (0.8, line)}),
        more={"re_corr[y:Intercept, y:t]": None},
        random_effects="independent",
    ),
    "scale": hazard(
        {"value(y)": (0.8, line), "log_sigma(y)": (0.5, log_sigma)},
        markers={"y": pj.Marker("y ~ t + x", "t", scale="x", scale_random="1")},
        more={"y_sigma": None, "y_scale_coef[Intercept]": -0.9, "y_scale_coef[x]": 0.2}
        | effects(("y_scale:Intercept", 0.4, 0.2, -0.1)),
        log_markers=scaled,
        draw=lambda rng, t, b, s: {"y": rng.normal(line(t, b, s), np.exp(log_sigma(t, b, s)))},
    ),
    "inflated poisson": with_zeros("zero_inflated_poisson", stats.poisson),
    "inflated negative binomial": with_zeros(
        "zero_inflated_negative_binomial", negative_binomial, {"y_shape": 3.0}
    ),
    "hurdle poisson": with_zeros("hurdle_poisson", stats.poisson),
    "hurdle negative binomial": with_zeros(
        "hurdle_negative_binomial", negative_binomial, {"y_shape": 3.0}
    ),
    "hurdle lognormal": with_zeros(
        "hurdle_lognormal", lambda scale: stats.lognorm(0.6, scale=scale), {"y_sigma": 0.6}, "dose"
    ),
    "hurdle gamma": with_zeros(
        "hurdle_gamma", lambda mean: stats.gamma(4, scale=mean / 4), {"y_shape": 4.0}, "dose"
    ),
    "beta binomial": Structure(
        markers={"y": pj.Marker("count ~ t + x", "t", "beta_binomial", trials=9)},
        more={"y_sigma": None, "y_precision": 12.0},
        log_markers=lambda v, b, s: np.nansum(
            beta_binomial(v.t.to_numpy(), b, s, 9).logpmf(v["count"].to_numpy()), axis=1
        ),
        draw=lambda rng, t, b, s: {"count": beta_binomial(t, b, s, 9).rvs(random_state=rng)},
    ),
    "classes": CLASSES,
}
BY_ARM = {"y_arm[p]": 0.3, "y_arm[q]": -0.2, "a_arm[p]": -0.4, "a_arm[q]": 0.5}


def in_arm(t, b, s):
    return line(t, b, s) + BY_ARM[f"y_arm[{s.arm}]"]


GROUPS = Structure(
    pj.Hazard("value(y) + (1 | arm)", "constant"),
    {"a_log_rate": -3.0, "a_coef[value(y)]": 0.8},
    lambda t, b, s: -3 + 0.8 * in_arm(t, b, s) + BY_ARM[f"a_arm[{s.arm}]"],
    {"y": pj.Marker("y ~ t + x + (1 | arm)", "t")},
    BY_ARM | {"y_arm_sd": 0.5, "a_arm_sd": 0.7},
    lambda v, b, s: normal(v.assign(y=v.y - BY_ARM[f"y_arm[{s.arm}]"]), b, s),
    in_arm,
    subjects=SUBJECTS,
)
