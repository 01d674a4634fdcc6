"""The gauntlet's curves, scales, zeros, classes, centres and horseshoes, in random combinations."""

import numpy as np
import pandas as pd
from gauntlet_design import choose, log_uniform
from scipy import special, stats

END, CELLS = 8.0, 400
# Each is a function of the marker's level, its slope and the time.
ASSOCIATIONS = {
    "value(y)": lambda a, s, t: a + s * t,
    "I(value(y) ** 2)": lambda a, s, t: (a + s * t) ** 2,
    "expit(value(y))": lambda a, s, t: special.expit(a + s * t),
    "value(y):slope(y)": lambda a, s, t: (a + s * t) * s,
    "mean(y, window=2)": lambda a, s, t: a + s * (t - np.minimum(t, 2) / 2),
    "change(y, window=3)": lambda a, s, t: s * np.minimum(t, 3),
}
MARKERS = {"normal": 5, "scale": 3, "beta_binomial": 1, "hurdle_lognormal": 1, "hurdle_gamma": 1}
MARKERS |= {"hurdle_poisson": 1, "zero_inflated_poisson": 1, "zero_inflated_negative_binomial": 1}


def draw_values(rng, kind, u, second):
    """Return values given the predictor and that of log sigma or a zero, with their parameters."""
    if kind == "scale":
        return rng.normal(u, np.exp(second)), {}
    if kind == "normal":
        return rng.normal(u, 0.4), {"y_sigma": 0.4}
    if kind == "beta_binomial":
        return rng.binomial(12, rng.beta(*10 * special.expit([u, -u]))), {"y_precision": 10.0}
    mean = np.exp(u)
    law, own = {
        "lognormal": (stats.lognorm(0.5, scale=mean), {"y_sigma": 0.5}),
        "gamma": (stats.gamma(4, scale=mean / 4), {"y_shape": 4.0}),
        "poisson": (stats.poisson(mean), {}),
        "binomial": (stats.nbinom(4, 4 / (4 + mean)), {"y_shape": 4.0}),
    }[kind.rpartition("_")[2]]
    values = law.ppf(rng.uniform(law.cdf(0) * kind.startswith("hurdle"), 1))
    return values * (rng.random(len(u)) > special.expit(second)), own


def draw_structure(rng):
    """Return the fields of a `Case`."""
    n, kind = round(log_uniform(rng, 200, 1000)), choose(rng, MARKERS)
    extras = [name for name in ("classes", "centres", "horseshoe") if rng.random() < 0.25]
    random_effects = choose(rng, {"normal": 3, "independent": 1, "by_marker": 1})
    subjects = pd.DataFrame({"id": range(n), "x": rng.integers(2, size=n)})
    x, sds = subjects["x"].to_numpy(), rng.uniform([0.5, 0.1, 0.3], [1.0, 0.2, 0.6])
    rho = 0.0 if random_effects == "independent" else rng.uniform(-0.4, 0.4)
    z = rng.normal(size=(3, n))
    level = 1 - 0.3 * x + sds[0] * z[0]
    slope = 0.1 + sds[1] * (rho * z[0] + np.sqrt(1 - rho**2) * z[1])
    truth = {"y_coef[Intercept]": 1.0, "y_coef[x]": -0.3, "y_coef[t]": 0.1, "death_coef[x]": 0.4}
    truth |= {"re_sd[y:Intercept]": sds[0], "re_sd[y:t]": sds[1]}
    marker, terms, log_ratio = {"formula": "y ~ t + x", "random": "t"}, ["x"], 0.4 * x
    model = {"random_effects": random_effects}

    second = -0.9 + 0.3 * x
    if kind == "scale" or "_" in kind.replace("beta_", ""):
        role = "scale" if kind == "scale" else "zero"
        marker[role] = "x"
        truth |= {f"y_{role}_coef[Intercept]": -0.9, f"y_{role}_coef[x]": 0.3}
        if role == "scale" or rng.random() < 0.5:
            marker[f"{role}_random"], second = "1", second + sds[2] * z[2]
            truth[f"re_sd[y_{role}:Intercept]"] = sds[2]
    if kind == "scale":
        terms, log_ratio = [*terms, "log_sigma(y)"], log_ratio + 0.6 * second
        truth["death_coef[log_sigma(y)]"] = 0.6
    elif kind != "normal":
        marker |= {"family": kind} | ({"trials": 12} if kind == "beta_binomial" else {})
    if "classes" in extras:
        is_second = rng.random(n) < special.expit(-0.6 + 0.5 * x)
        level, slope = level + 2.0 * is_second, slope + 0.2 * is_second
        marker["formula"] += " + latent_class + t:latent_class"
        model["random_effects"] = {"k": 2, "membership": "x"}
        truth |= {"y_coef[latent_class[T.1]]": 2.0, "y_coef[t:latent_class[T.1]]": 0.2}
        truth |= {"class_coef[1, Intercept]": -0.6, "class_coef[1, x]": 0.5}
    if "centres" in extras:
        subjects["centre"] = centre = rng.integers(20, size=n)
        level = level + rng.normal(0, 0.4, 20)[centre]
        log_ratio = log_ratio + rng.normal(0, 0.4, 20)[centre]
        marker["formula"] += " + (1 | centre)"
        terms, truth = (
            [*terms, "(1 | centre)"],
            truth | {"y_centre_sd": 0.4, "death_centre_sd": 0.4},
        )
    if "horseshoe" in extras:
        noise = pd.DataFrame(rng.normal(size=(n, 8))).add_prefix("w")
        subjects, log_ratio = subjects.join(noise), log_ratio + 0.6 * noise["w0"].to_numpy()
        terms, truth = [*terms, *noise], truth | {"death_coef[w0]": 0.6}
        model["horseshoe"] = tuple(f"death_coef[{name}]" for name in noise)

    edges, name = np.linspace(0, END, CELLS + 1), choose(rng, dict.fromkeys(ASSOCIATIONS, 1))
    path = ASSOCIATIONS[name](level[:, None], slope[:, None], edges[1:] - END / CELLS / 2)
    truth[f"death_coef[{name}]"] = alpha = rng.uniform(0.3, 0.8) / path[:, CELLS // 2].std()
    totals = np.pad(np.exp(log_ratio[:, None] + alpha * path).cumsum(axis=1), [(0, 0), (1, 0)])
    levels = rng.exponential(np.median(totals[:, -1]) / rng.uniform(0.4, 1), n)
    death = [np.interp(e, own, edges, right=np.inf) for e, own in zip(levels, totals, strict=True)]
    end = np.minimum(death, rng.uniform(4, END, n))
    subjects = subjects.assign(follow_up=end, status=np.where(end == death, "death", "censored"))
    who, step = np.nonzero(np.arange(0, END, 0.8) < end[:, None])
    y, own = draw_values(rng, kind, level[who] + slope[who] * 0.8 * step, second[who])
    names = {"id": "id", "time": "t", "follow_up": "follow_up", "status": "status"}
    return (
        pd.DataFrame({"id": who, "t": 0.8 * step, "y": y}),
        subjects,
        names | {"censored": "censored"},
        {"y": marker},
        {"death": {"formula": " + ".join([*terms, name])}},
        model,
        truth | own,
        ", ".join([f"{n} subjects", kind, name, random_effects, *extras]),
    )
