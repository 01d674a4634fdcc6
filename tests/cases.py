"""Small models, one for each feature, each with its likelihood written out by hand."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy import interpolate, special, stats

import pmjoint as pj

from . import oracle
from .studies import MARKER_TRUTH

SUBJECTS = pd.DataFrame(
    {
        "id": range(6),
        "end": [5.0, 2.5, 6.0, 0.7, 4.0, 3.0],
        "status": ["a", "b", "none", "?", "a", "none"],
        "x": [0, 1, 1, 0, 1, 0],
        "arm": list("pqpqqp"),
        "entry": [1.0, 0, 2.5, 0, 0.5, 1.0],
        "after": [3.0, np.nan, np.nan, 0.0, 3.5, np.nan],
    }
)
VISITS = pd.DataFrame(
    {
        "id": [0, 0, 0, 0, 1, 1, 2, 2, 2, 3, 4],
        "t": [0, 1, 2.2, 5, 0, 2, 0.5, 1.5, 4, 0, 0],
        "y": [1.2, 1.9, np.nan, 3.1, -0.4, 0.1, 0.8, 0.5, 0.9, 2.4, np.nan],
        "z": [0.3, np.nan, 0.1, -0.5, 1.1, 0.7, np.nan, 0.2, 0.4, np.nan, 0.9],
        "count": [2, 0, 5, 9, 0, 1, 3, 1, 1, 7, np.nan],
        "n": [9, 4, 6, 9, 3, 3, 5, 5, 2, 8, np.nan],
        "binary": [1, 0, 1, 1, 0, 0, 1, 0, 1, 1, np.nan],
        "share": [0.6, 0.8, 0.7, 0.95, 0.2, 0.5, 0.4, 0.7, 0.9, 0.85, np.nan],
        "grade": [1, 2, 2, 3, 0, 1, 0, 3, 2, 3, np.nan],
        "dose": [0, 1, 1, 3, 2, 0, 1, 0, 2, 1, 1],
    }
)
STUDY = {
    "id": "id",
    "time": "t",
    "follow_up": "end",
    "status": "status",
    "censored": "none",
    "unknown": "?",
}
PERIODS = pd.DataFrame(
    {"id": [0, 0, 2], "start": [0, 1.5, 0], "end": [1.5, 3.2, 4.4], "drug": [0, 2, 2]}
)


def line(t, b, s):
    return 1 + 0.2 * t - 0.3 * s.x + b[:, :1] + b[:, 1:2] * t


def dose(s, t, side="left"):
    rows = VISITS[VISITS.id == s.id]
    return rows.dose.to_numpy()[np.maximum(np.searchsorted(rows.t, t, side) - 1, 0)]


def normal(v, b, s):
    v = v.dropna(subset="y")
    return stats.norm.logpdf(v.y.to_numpy(), line(v.t.to_numpy(), b, s), 0.4).sum(axis=1)


@dataclass
class Case:
    """By default y is a normal line, and b has a constant hazard times exp(-0.4 y(t))."""

    hazard: pj.Hazard = field(default_factory=lambda: pj.Hazard("value(y)", "constant"))
    params: dict = field(default_factory=lambda: {"a_log_rate": -3.0, "a_coef[value(y)]": 0.8})
    log_hazard: Callable = lambda t, b, s: -3 + 0.8 * line(t, b, s)
    markers: dict = field(default_factory=lambda: {"y": pj.Marker("y ~ t + x", "t")})
    more: dict = field(default_factory=dict)  # None removes a parameter
    log_markers: Callable = normal
    value: Callable = line
    study: dict = field(default_factory=dict)
    breaks: tuple = ()
    subjects: pd.DataFrame = field(default_factory=lambda: SUBJECTS)

    population: str = "entrants"

    def model(self, **options):
        options = {"population": self.population} | options
        visits = VISITS[VISITS.id.isin(self.subjects.id)]
        hazards = {"a": self.hazard, "b": pj.Hazard("value(y)", "constant")}
        return pj.JointModel(
            pj.Study(visits, self.subjects, **STUDY, **self.study), self.markers, hazards, **options
        )

    @property
    def truth(self):
        merged = (
            MARKER_TRUTH | {"b_log_rate": -2.0, "b_coef[value(y)]": -0.4} | self.params | self.more
        )
        return {k: v for k, v in merged.items() if v is not None}

    def hazards(self, s):
        return [
            lambda t, b: np.exp(self.log_hazard(t, b, s) + 0 * t * b[:, :1]),
            lambda t, b: np.exp(-2 - 0.4 * self.value(t, b, s)),
        ]

    def expected(self, integrate=None):
        integrate = integrate or (lambda f: oracle.log_integral(f, oracle.covariance(self.truth)))
        return [
            self._one(s, integrate)
            for s in self.subjects.drop_duplicates("id", keep="last").itertuples()
        ]

    def log_event(self, s, b):
        """Return log E(b), from the time at which the subject's hazards start."""
        causes = {"a": [0], "b": [1], "?": [0, 1], "none": []}[s.status]
        after = s.after if "event_after" in self.study and s.after >= 0 else None
        total = oracle.log_event(self.hazards(s), b, s.end, causes, self.breaks, after)
        return total - self.log_entry(s, b) if self.population == "entrants" else total

    def log_entry(self, s, b):
        entry = s.entry if "entry" in self.study else 0
        return oracle.log_survival(self.hazards(s), b, entry, self.breaks)

    def _one(self, s, integrate):
        v = VISITS[VISITS.id == s.id]
        total = integrate(lambda b: self.log_markers(v, b, s) + self.log_event(s, b))
        if self.population == "origin" and s.entry:
            total -= integrate(lambda b: self.log_entry(s, b))
        return total


def association(term, function, label=None, breaks=()):
    params = {"a_log_rate": -3.0, f"a_coef[{label or term}]": 0.3}
    return Case(
        pj.Hazard(term, "constant"),
        params,
        lambda t, b, s: -3 + 0.3 * function(t, b, s),
        breaks=breaks,
    )


def family(column, name, log_density, own=None, **options):
    def log_markers(v, b, s):
        v = v.dropna(subset=column)
        return log_density(v[column].to_numpy(), line(v.t.to_numpy(), b, s), v.n.to_numpy()).sum(
            axis=1
        )

    marker = pj.Marker(f"{column} ~ t + x", "t", name, **options)
    return Case(
        markers={"y": marker}, more={"y_sigma": None} | (own or {}), log_markers=log_markers
    )


def serial(v, b, s):
    v = v.dropna(subset="y")
    if v.empty:
        return 0 * b[:, 0]
    t = v.t.to_numpy()
    noise = stats.multivariate_normal(cov=0.16 * np.exp(-np.abs(t - t[:, None]) / 1.5))
    return noise.logpdf(v.y.to_numpy() - line(t, b, s))


def censored(y, u, n):
    inside = stats.norm.logpdf(y, u, 0.4)
    return np.where(
        y <= 0.5,
        stats.norm.logcdf(0.5, u, 0.4),
        np.where(y >= 2, stats.norm.logsf(2, u, 0.4), inside),
    )


def ordinal(y, u, n):
    cuts, y = np.array([-np.inf, 0.2, 1.0, 2.5, np.inf]), y.astype(int)
    return np.log(special.expit(cuts[y + 1] - u) - special.expit(cuts[y] - u) + 1e-300)


def ordinal_case():
    # Cutpoints take the intercept's place, so the predictor is the usual line less 1.
    cuts = {"y_cutpoints[0|1]": -0.8, "y_cutpoints[1|2]": 0.0, "y_cutpoints[2|3]": 1.5}
    shifted = {"y_coef[Intercept]": None, "a_log_rate": -2.2, "b_log_rate": -2.4}
    return family("grade", "ordinal", ordinal, cuts | shifted)


def second(t, b):
    return 0.5 - 0.1 * t + b[:, 2:3] + b[:, 3:4] * t


def two_markers(v, b, s):
    z = v.dropna(subset="z")
    return normal(v, b, s) + stats.norm.logpdf(z.z.to_numpy(), second(z.t.to_numpy(), b), 0.3).sum(
        axis=1
    )


SECOND = {
    "z_coef[Intercept]": 0.5,
    "z_coef[t]": -0.1,
    "z_sigma": 0.3,
    "re_sd[z:Intercept]": 0.6,
    "re_sd[z:t]": 0.1,
    "re_corr[y:Intercept, z:Intercept]": -0.4,
    "re_corr[y:Intercept, z:t]": 0.1,
    "re_corr[y:t, z:Intercept]": 0.2,
    "re_corr[y:t, z:t]": -0.3,
    "re_corr[z:Intercept, z:t]": 0.1,
}
SPLINE = [-3.5, -2.6, -3.2, -2.5, -3.4, -2.9]
KNOTS = [-3, -2, -1, 0, 1, 3, 6, 9, 12, 15]


def curved(t, b, s):
    return line(t, b, s) + 0.05 * t**2 + 0.1 * s.x * t


def with_dose(t, b, s, side="left"):
    return line(t, b, s) + 0.3 * dose(s, t, side)


def dosed(v, b, s):
    v = v.dropna(subset="y")
    return stats.norm.logpdf(v.y.to_numpy(), with_dose(v.t.to_numpy(), b, s, "right"), 0.4).sum(
        axis=1
    )


def counting_process():
    last = SUBJECTS.assign(start=[3.2, 0, 4.4, 0, 0, 0], drug=1)
    rows = pd.concat([PERIODS.assign(status="none", x=[0, 0, 1]), last]).sort_values(
        ["id", "start"]
    )

    def drug(t, s):
        own = rows[rows.id == s.id]
        return own.drug.to_numpy()[np.searchsorted(own.end, t - 1e-12)]

    params = {"a_log_rate": -3.0, "a_coef[drug]": 0.7}
    hazard = pj.Hazard("drug", "constant")
    return Case(
        hazard,
        params,
        lambda t, b, s: -3 + 0.7 * drug(t, s),
        study={"start": "start"},
        breaks=(1.5, 3.2, 4.4),
        subjects=rows,
    )


def weibull(shape):
    return Case(
        pj.Hazard("x + value(y)", "weibull"),
        {"a_log_rate": -2.5, "a_shape": shape, "a_coef[x]": 0.5, "a_coef[value(y)]": 0.8},
        lambda t, b, s: -2.5 + np.log(shape * t ** (shape - 1)) + 0.5 * s.x + 0.8 * line(t, b, s),
    )


CASES = {
    "constant": Case(),
    "weibull": weibull(1.6),
    "weibull below 1": weibull(0.4),
    "piecewise": Case(
        pj.Hazard("value(y)", "piecewise", knots=[1, 4]),
        {
            "a_baseline[0]": -4.0,
            "a_baseline[1]": -2.0,
            "a_baseline[2]": -3.0,
            "a_coef[value(y)]": 0.8,
        },
        lambda t, b, s: np.select([t <= 1, t <= 4], [-4, -2], -3) + 0.8 * line(t, b, s),
        breaks=(1, 4),
    ),
    "spline": Case(
        pj.Hazard("value(y)", knots=[1, 3]),
        {f"a_baseline[{j}]": c for j, c in enumerate(SPLINE)} | {"a_coef[value(y)]": 0.8},
        lambda t, b, s: interpolate.BSpline(KNOTS, SPLINE, 3)(t) + 0.8 * line(t, b, s),
        breaks=(1, 3),
    ),
    "strata": Case(
        pj.Hazard("1", "weibull", strata="arm"),
        {"a_log_rate[p]": -2.0, "a_log_rate[q]": -1.0, "a_shape[p]": 1.0, "a_shape[q]": 2.0},
        lambda t, b, s: -2 if s.arm == "p" else -1 + np.log(2 * t),
    ),
    "slope": association("slope(y)", lambda t, b, s: 0.2 + b[:, 1:]),
    "area": association("area(y)", lambda t, b, s: t * line(t / 2, b, s)),
    "running mean": association("mean(y)", lambda t, b, s: line(t / 2, b, s)),
    "lag": association(
        "value(y, lag=1)", lambda t, b, s: line(np.maximum(t - 1, 0), b, s), breaks=(1,)
    ),
    "effect that steps": association("I(t > 2):x", lambda t, b, s: (t > 2) * s.x, breaks=(2,)),
    "effect that drifts": association("value(y):t", lambda t, b, s: t * line(t, b, s)),
    "shared": Case(
        pj.Hazard("shared(y)", "constant"),
        {"a_log_rate": -2.0, "a_coef[shared(y)[Intercept]]": 0.7, "a_coef[shared(y)[t]]": 2.0},
        lambda t, b, s: -2 + 0.7 * b[:, :1] + 2 * b[:, 1:],
    ),
    "interaction": Case(
        pj.Hazard("value(y) + value(y):arm", "constant"),
        {"a_log_rate": -3.0, "a_coef[value(y)]": 0.3, "a_coef[value(y):arm[T.q]]": 0.6},
        lambda t, b, s: -3 + (0.3 + 0.6 * (s.arm == "q")) * line(t, b, s),
    ),
    "curve": Case(
        pj.Hazard("slope(y) + area(y)", "constant"),
        {"a_log_rate": -3.0, "a_coef[slope(y)]": 1.0, "a_coef[area(y)]": 0.1},
        lambda t, b, s: (
            -3
            + (0.2 + b[:, 1:] + 0.1 * t + 0.1 * s.x)
            + 0.1 * (t * line(t / 2, b, s) + 0.05 * t**3 / 3 + 0.05 * s.x * t**2)
        ),
        markers={"y": pj.Marker("y ~ t * x + I(t ** 2)", "t")},
        more={"y_coef[I(t ** 2)]": 0.05, "y_coef[t:x]": 0.1},
        log_markers=lambda v, b, s: normal(v.assign(y=v.y - 0.05 * v.t**2 - 0.1 * s.x * v.t), b, s),
        value=curved,
    ),
    "two markers": Case(
        pj.Hazard("value(y) + value(z)", "constant"),
        {"a_log_rate": -3.0, "a_coef[value(y)]": 0.8, "a_coef[value(z)]": -0.7},
        lambda t, b, s: -3 + 0.8 * line(t, b, s) - 0.7 * second(t, b),
        markers={"y": pj.Marker("y ~ t + x", "t"), "z": pj.Marker("z ~ t", "t")},
        more=SECOND,
        log_markers=two_markers,
    ),
    "unlinked marker": Case(
        markers={"y": pj.Marker("y ~ t + x", "t"), "z": pj.Marker("z ~ t", "t")},
        more=SECOND,
        log_markers=two_markers,
    ),
    "entrants": Case(study={"entry": "entry"}),
    "interval and entrants": Case(study={"event_after": "after", "entry": "entry"}),
    "entry": Case(study={"entry": "entry"}, population="origin"),
    "interval": Case(study={"event_after": "after"}),
    "interval and entry": Case(
        study={"event_after": "after", "entry": "entry"}, population="origin"
    ),
    "changing covariate": Case(
        pj.Hazard("dose + value(y)", "constant"),
        {"a_log_rate": -3.0, "a_coef[dose]": -0.5, "a_coef[value(y)]": 0.8},
        lambda t, b, s: -3 - 0.5 * dose(s, t) + 0.8 * with_dose(t, b, s),
        markers={"y": pj.Marker("y ~ t + x + dose", "t")},
        more={"y_coef[dose]": 0.3},
        log_markers=dosed,
        value=with_dose,
        breaks=(1, 1.5, 2, 4),
        subjects=SUBJECTS.iloc[:5],
    ),
    "start and stop": counting_process(),
    "serial": Case(
        markers={"y": pj.Marker("y ~ t + x", "t", correlation="ar1")},
        more={"y_range": 1.5},
        log_markers=serial,
    ),
    "limits": family("y", "normal", censored, {"y_sigma": 0.4}, lower_limit=0.5, upper_limit=2),
    "student_t": family(
        "y",
        "student_t",
        lambda y, u, n: stats.t.logpdf(y, 5, u, 0.4),
        {"y_sigma": 0.4, "y_nu": 5.0},
    ),
    "bernoulli": family("binary", "bernoulli", lambda y, u, n: special.log_expit((2 * y - 1) * u)),
    "binomial": family(
        "count", "binomial", lambda y, u, n: stats.binom.logpmf(y, n, special.expit(u)), trials="n"
    ),
    "poisson": family(
        "count",
        "poisson",
        lambda y, u, n: stats.poisson.logpmf(y, np.exp(u) * n / 5),
        offset="log(n / 5)",
    ),
    "negative_binomial": family(
        "count",
        "negative_binomial",
        lambda y, u, n: stats.nbinom.logpmf(y, 3, 3 / (3 + np.exp(u))),
        {"y_shape": 3.0},
    ),
    "gamma": family(
        "n",
        "gamma",
        lambda y, u, n: stats.gamma.logpdf(y, 4, scale=np.exp(u) / 4),
        {"y_shape": 4.0},
    ),
    "beta": family(
        "share",
        "beta",
        lambda y, u, n: stats.beta.logpdf(y, 12 * special.expit(u), 12 * special.expit(-u)),
        {"y_precision": 12.0},
    ),
    "ordinal": ordinal_case(),
}
