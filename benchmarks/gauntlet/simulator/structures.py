"""The gauntlet's curves, scales, zeros, classes, centres and horseshoes, in random combinations."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import special, stats

from .cases import Case, Cohort
from .design import Design, choose, log_uniform, study_keywords
from .hazards import Baseline, Hazard
from .histories import Graph, Process

END, CELLS = 8.0, 400
EDGES = np.linspace(0, END, CELLS + 1)
MIDDLES = EDGES[1:] - END / CELLS / 2
CENTRES, CENTRE_SD = 20, 0.4
NOISE = [f"w{k}" for k in range(8)]  # covariates, of which only the first matters
TRIALS = 12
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
DESIGN = Design(
    size=0,
    clock="years",
    length=END,
    first_entry=0,
    last_entry=0,
    centre=0,
    ties="none",
    grid=0,
    staggered=True,
    dropout=0,
    schedule="common",
    visits=10,
)


def has_zeros(kind):
    return kind.startswith(("hurdle", "zero_inflated"))


def family_truth(kind):
    if kind == "normal":
        return {"y_sigma": 0.4}
    if kind == "beta_binomial":
        return {"y_precision": 10.0}
    if kind.endswith("lognormal"):
        return {"y_sigma": 0.5}
    if kind.endswith(("gamma", "negative_binomial")):
        return {"y_shape": 4.0}
    return {}


def main_part(kind, u):
    """The family, parameters and excluded share of zeros of a marker with a part for zeros."""
    mean = np.exp(u)
    law, parameters = {
        "lognormal": (stats.lognorm, (0.5, 0, mean)),
        "gamma": (stats.gamma, (4, 0, mean / 4)),
        "poisson": (stats.poisson, (mean,)),
        "binomial": (stats.nbinom, (4, 4 / (4 + mean))),
    }[kind.rpartition("_")[2]]
    return law, parameters, law.cdf(0, *parameters) * kind.startswith("hurdle")


def draw_values(rng, kind, u, second):
    """Values, given the marker's predictor and the `second` one: of log sigma, or of a zero."""
    if kind == "scale":
        return rng.normal(u, np.exp(second))
    if kind == "normal":
        return rng.normal(u, 0.4)
    if kind == "beta_binomial":
        return rng.binomial(TRIALS, rng.beta(*10 * special.expit([u, -u])))
    law, parameters, excluded = main_part(kind, u)
    values = law.ppf(rng.uniform(excluded, 1), *parameters)
    return values * (rng.random(len(u)) > special.expit(second))


def log_density(kind, y, u, second):
    if kind == "scale":
        return stats.norm.logpdf(y, u, np.exp(second))
    if kind == "normal":
        return stats.norm.logpdf(y, u, 0.4)
    if kind == "beta_binomial":
        return stats.betabinom.logpmf(y, TRIALS, *10 * special.expit([u, -u]))
    law, parameters, excluded = main_part(kind, u)
    density = law.logpmf if isinstance(law, stats.rv_discrete) else law.logpdf
    main = special.log_expit(-second) + density(y, *parameters) - np.log1p(-excluded)
    zero = special.log_expit(second)
    return np.where(y > 0, main, zero if kind.startswith("hurdle") else np.logaddexp(zero, main))


def mean_value(kind, u, second):
    if kind == "beta_binomial":
        return TRIALS * special.expit(u)
    if not has_zeros(kind):
        return u
    law, parameters, excluded = main_part(kind, u)
    return special.expit(-second) * law.mean(*parameters) / (1 - excluded)


def second_class_probability(x):
    return special.expit(-0.6 + 0.5 * x)


@dataclass(frozen=True)
class StructuredPopulation:
    """A `Population` with one marker and one cause, whose baseline hazard is constant."""

    kind: str  # of marker
    extras: list[str]
    sds: np.ndarray  # of the level, the slope and the second predictor
    rho: float  # between the first two
    has_second_effect: bool
    centre_effects: np.ndarray | None = None  # (2, centres): on the level, and on the log hazard
    association: str = ""
    alpha: float = 0.0  # its coefficient
    mean_total: float = 1.0  # of the relative hazards of the cells that pass before a death
    design = DESIGN

    @property
    def rate(self):
        return CELLS / END / self.mean_total

    @property
    def graph(self):
        hazard = Hazard("death", Baseline("constant", "spline"), [], {}, [])
        return Graph("competing", [Process(hazard, "death")])

    @property
    def covariates(self):
        return (
            ["x"] + ["centre"] * ("centres" in self.extras) + NOISE * ("horseshoe" in self.extras)
        )

    @property
    def dimension(self):
        return 5 if "centres" in self.extras else 3

    @property
    def classes(self):
        return 2 if "classes" in self.extras else 1

    def other_truth(self):
        """True parameters that the gauntlet does not judge, given a constant baseline."""
        truth = {"death_log_rate": np.log(self.rate), "re_corr[y:Intercept, y:t]": self.rho}
        if "centres" in self.extras:
            for owner, effects in zip(("y", "death"), self.centre_effects, strict=True):
                truth |= {f"{owner}_centre[{k}]": effect for k, effect in enumerate(effects)}
        return truth

    def people(self, subjects, normals, classes):
        """Without the column `centre`, each is in a new one, whose effects are the last normals."""
        x, z, sds = subjects["x"].to_numpy(), normals.T, self.sds
        level = 1 - 0.3 * x + sds[0] * z[0] + 2.0 * classes
        slope = 0.1 + sds[1] * (self.rho * z[0] + np.sqrt(1 - self.rho**2) * z[1]) + 0.2 * classes
        second = -0.9 + 0.3 * x + self.has_second_effect * sds[2] * z[2]
        log_ratio = 0.4 * x + 0.6 * second * (self.kind == "scale")
        if "centres" in self.extras:
            if "centre" in subjects:
                effects = self.centre_effects[:, subjects["centre"]]
            else:
                effects = CENTRE_SD * z[3:]
            level, log_ratio = level + effects[0], log_ratio + effects[1]
        if "horseshoe" in self.extras:
            log_ratio = log_ratio + 0.6 * subjects["w0"].to_numpy()
        log_probability = 0.0
        if "classes" in self.extras:
            log_probability = stats.bernoulli.logpmf(classes, second_class_probability(x))
        columns = (each[:, None] for each in (level, slope, second, log_ratio))
        return StructuredPeople(self, *columns, log_probability)

    def draw_cohort(self, rng, size, until):
        subjects = pd.DataFrame({"id": range(size), "x": rng.integers(2, size=size)})
        normals = rng.normal(size=(size, 3))
        classes = self.draw_classes(rng, subjects)
        subjects["centre"] = rng.integers(CENTRES, size=size)
        subjects[NOISE] = rng.normal(size=(size, len(NOISE)))
        subjects = subjects[["id", *self.covariates]]
        return draw_outcomes(rng, subjects, self.people(subjects, normals, classes))

    def draw_classes(self, rng, subjects):
        if "classes" not in self.extras:
            return np.zeros(len(subjects), bool)
        return rng.random(len(subjects)) < second_class_probability(subjects["x"].to_numpy())


@dataclass(frozen=True)
class StructuredPeople:
    """Each of the first arrays has shape (people, 1)."""

    population: StructuredPopulation
    level: np.ndarray
    slope: np.ndarray
    second: np.ndarray  # log sigma, or the logit of a zero
    log_ratio: np.ndarray  # of the hazard, apart from the association
    log_class_probability: np.ndarray | float

    def association(self, times):
        return ASSOCIATIONS[self.population.association](self.level, self.slope, times)

    def hazard_ratio(self, times):
        return np.exp(self.log_ratio + self.population.alpha * self.association(times))

    def relative_hazard(self, process, times):
        return self.population.rate * self.hazard_ratio(times)

    def marker_means(self, times):
        return {"y": mean_value(self.population.kind, self.level + self.slope * times, self.second)}

    def log_density(self, visits):
        u = self.level + self.slope * visits["t"].to_numpy()
        return log_density(self.population.kind, visits["y"].to_numpy(), u, self.second).sum(axis=1)


def draw_outcomes(rng, subjects, people):
    """The cohort of these people. Their true events are known until END."""
    size, population = len(subjects), people.population
    totals = np.pad(people.hazard_ratio(MIDDLES).cumsum(axis=1), [(0, 0), (1, 0)])
    levels = rng.exponential(population.mean_total, size)
    death = [np.interp(e, own, EDGES, right=np.inf) for e, own in zip(levels, totals, strict=True)]
    censoring = rng.uniform(4, END, size)
    end = np.minimum(death, censoring)
    who, step = np.nonzero(np.arange(0, END, 0.8) < end[:, None])
    u = people.level[who, 0] + people.slope[who, 0] * 0.8 * step
    y = draw_values(rng, population.kind, u, people.second[who, 0])
    return Cohort(
        visits=pd.DataFrame({"id": who, "t": 0.8 * step, "y": y}),
        subjects=subjects.assign(follow_up=end, status=np.where(end == death, "death", "censored")),
        events=None,
        study=study_keywords(DESIGN),
        true_events=subjects[["id"]].assign(t=death, status="death")[np.isfinite(death)],
        censoring=censoring,
        marker_means=people.marker_means,
    )


def model_and_truth(population, random_effects):
    """The keywords of the Marker, the Hazard and the JointModel, and the true parameters."""
    kind, extras, sds = population.kind, population.extras, population.sds
    truth = {"y_coef[Intercept]": 1.0, "y_coef[x]": -0.3, "y_coef[t]": 0.1, "death_coef[x]": 0.4}
    truth |= {"re_sd[y:Intercept]": sds[0], "re_sd[y:t]": sds[1]}
    marker, terms = {"formula": "y ~ t + x", "random": "t"}, ["x"]
    model = {"random_effects": random_effects}
    if kind == "scale" or has_zeros(kind):
        role = "scale" if kind == "scale" else "zero"
        marker[role] = "x"
        truth |= {f"y_{role}_coef[Intercept]": -0.9, f"y_{role}_coef[x]": 0.3}
        if population.has_second_effect:
            marker[f"{role}_random"] = "1"
            truth[f"re_sd[y_{role}:Intercept]"] = sds[2]
    if kind == "scale":
        terms.append("log_sigma(y)")
        truth["death_coef[log_sigma(y)]"] = 0.6
    elif kind != "normal":
        marker |= {"family": kind} | ({"trials": TRIALS} if kind == "beta_binomial" else {})
    if "classes" in extras:
        marker["formula"] += " + latent_class + t:latent_class"
        model["random_effects"] = {"k": 2, "membership": "x"}
        truth |= {"y_coef[latent_class[T.1]]": 2.0, "y_coef[t:latent_class[T.1]]": 0.2}
        truth |= {"class_coef[1, Intercept]": -0.6, "class_coef[1, x]": 0.5}
    if "centres" in extras:
        marker["formula"] += " + (1 | centre)"
        terms.append("(1 | centre)")
        truth |= {"y_centre_sd": CENTRE_SD, "death_centre_sd": CENTRE_SD}
    if "horseshoe" in extras:
        terms += NOISE
        truth["death_coef[w0]"] = 0.6
        model["horseshoe"] = tuple(f"death_coef[{name}]" for name in NOISE)
    truth[f"death_coef[{population.association}]"] = population.alpha
    hazard = {"formula": " + ".join([*terms, population.association])}
    return marker, hazard, model, truth | family_truth(kind)


def structures(rng):
    """One marker and one cause. The association and the rate are scaled on the study's subjects."""
    size, kind = round(log_uniform(rng, 200, 1000)), choose(rng, MARKERS)
    extras = [name for name in ("classes", "centres", "horseshoe") if rng.random() < 0.25]
    random_effects = choose(rng, {"normal": 3, "independent": 1, "by_marker": 1})
    subjects = pd.DataFrame({"id": range(size), "x": rng.integers(2, size=size)})
    sds = rng.uniform([0.5, 0.1, 0.3], [1.0, 0.2, 0.6])
    rho = 0.0 if random_effects == "independent" else rng.uniform(-0.4, 0.4)
    normals = rng.normal(size=(3, size)).T
    has_second_effect = kind == "scale" or (has_zeros(kind) and rng.random() < 0.5)
    population = StructuredPopulation(kind, extras, sds, rho, has_second_effect)
    classes = population.draw_classes(rng, subjects)
    if "centres" in extras:
        subjects["centre"] = rng.integers(CENTRES, size=size)
        population = replace(population, centre_effects=rng.normal(0, CENTRE_SD, (2, CENTRES)))
    if "horseshoe" in extras:
        subjects[NOISE] = rng.normal(size=(size, len(NOISE)))

    population = replace(population, association=choose(rng, dict.fromkeys(ASSOCIATIONS, 1)))
    halfway = population.people(subjects, normals, classes).association(MIDDLES)[:, CELLS // 2]
    population = replace(population, alpha=rng.uniform(0.3, 0.8) / halfway.std())
    totals = population.people(subjects, normals, classes).hazard_ratio(MIDDLES).cumsum(axis=1)
    population = replace(population, mean_total=np.median(totals[:, -1]) / rng.uniform(0.4, 1))

    cohort = draw_outcomes(rng, subjects, population.people(subjects, normals, classes))
    marker, hazard, model, truth = model_and_truth(population, random_effects)
    traits = [f"{size} subjects", kind, population.association, random_effects, *extras]
    return Case(
        visits=cohort.visits,
        subjects=cohort.subjects,
        study=cohort.study,
        markers={"y": marker},
        hazards={"death": hazard},
        model=model,
        truth=truth,
        traits=", ".join(traits),
        population=population,
    )
