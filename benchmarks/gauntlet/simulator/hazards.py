"""The gauntlet's hazards: baselines, associations, and event times by inversion."""

from dataclasses import dataclass, replace

import numpy as np

from .design import COVARIATES, choose, covariate_column, log_uniform
from .markers import Marker, linear_predictor, polynomials, power_terms

# The midpoint rule's relative error is (change in log hazard per cell)^2 / 24: about 1e-5.
CELLS = 400


@dataclass(frozen=True)
class Baseline:
    """A baseline hazard, up to a constant factor."""

    kind: str
    fitted: str  # the `baseline=` of the model
    shape: float = 1.0  # Weibull
    growth: float = 0.0  # Gompertz: the slope of the log hazard
    knot: float = 0.0  # step: its time
    jump: float = 0.0  # step: its log hazard ratio

    def cumulative(self, t):
        if self.kind == "gompertz":
            return np.expm1(self.growth * t) / self.growth
        if self.kind == "step":
            return np.minimum(t, self.knot) + np.exp(self.jump) * np.maximum(t - self.knot, 0)
        return t**self.shape


@dataclass(frozen=True)
class Association:
    marker: Marker
    kind: str  # "value", "slope", "area", "mean" or "shared"
    lag: float = 0.0
    effect: int = 0  # which random effect is shared
    by_arm: bool = False
    coefficient: float = 0.0
    centre: float = 0.0  # taken off before exponentiating, and put back in the truth

    @property
    def term(self):
        lag = f", lag={self.lag:g}" if self.lag else ""
        return f"{self.kind}({self.marker.name}{lag}){':arm' if self.by_arm else ''}"

    def evaluate(self, design, subjects, effects, t):
        """The marker's part of the term, at (subjects, times)."""
        b = effects[self.marker.name]
        t = np.maximum(t - self.lag, 0)
        if self.kind == "shared":
            return np.broadcast_to(b[:, [self.effect]], t.shape)
        if self.kind == "value":
            return linear_predictor(design, self.marker, subjects, b, t)
        level, slope, curve = polynomials(self.marker, subjects, b)
        if self.kind == "slope":
            return slope + 2 * curve * (t - design.centre)
        mean = level + slope * t / 2 + curve * t**2 / 3  # drawn only where the centre is 0
        return mean if self.kind == "mean" else mean * t


@dataclass(frozen=True)
class Hazard:
    name: str
    baseline: Baseline
    covariates: list[str]
    effects: dict[str, float]  # of each column of the covariates
    associations: list[Association]
    log_rate: float = 0.0  # with covariates and associations at their centres


def column_means():
    return {name: mean for each in COVARIATES.values() for name, (mean, _) in each.items()}


def draw_baseline(rng, design):
    kind = choose(rng, {"weibull": 35, "constant": 20, "gompertz": 33, "step": 12})
    if kind == "constant":
        return Baseline(kind, choose(rng, {"spline": 7, "constant": 2, "piecewise": 1}))
    if kind == "gompertz":
        growth = rng.uniform(1, 3.5) if design.clock == "age" else rng.uniform(-2, 2.5)
        fitted = choose(rng, {"spline": 85, "constant": 15})  # a constant takes t as a covariate
        return Baseline(kind, fitted, growth=growth / design.width)
    if kind == "step":
        knot = float(f"{design.times(rng.uniform(0.2, 0.45)):.3g}")
        fitted = choose(rng, {"piecewise": 7, "constant": 3})  # a constant takes I(t > knot)
        return Baseline(kind, fitted, knot=knot, jump=rng.uniform(-1.2, 1.2))
    # Rounding up the many early events of a falling hazard would bias its shape.
    shape = log_uniform(rng, 1 if design.ties == "rounded" else 0.5, 3)
    # A spline cannot follow log t near 0, which only the age clock stays away from.
    is_spline = design.clock == "age" and rng.random() < 0.7
    return Baseline(kind, "spline" if is_spline else "weibull", shape=shape)


def draw_associations(rng, design, marker):
    """One marker's terms in one hazard, without their coefficients."""
    weights = {"value": 52, "shared": 12, "lag": 6, "interaction": 8}
    if marker.n_effects > 1:
        weights |= {"slope": 4, "value and slope": 12}
    if design.clock != "age":  # nobody averages a marker from birth
        weights |= {"area": 5, "mean": 6}
    if marker.regime == "strong trend":
        weights["shared"] = 100
    value = Association(marker, "value")
    match choose(rng, weights):
        case "shared":
            return [Association(marker, "shared", effect=k) for k in range(marker.n_effects)]
        case "lag":
            return [replace(value, lag=float(f"{design.length * rng.uniform(0.05, 0.2):.2g}"))]
        case "interaction":
            return [value, replace(value, by_arm=True)]
        case "value and slope":
            return [value, Association(marker, "slope")]
        case kind:
            return [Association(marker, kind)]


def draw_hazard(rng, design, name, markers, subjects, effects):
    """A hazard whose associations are scaled on the pilot cohort `subjects` and `effects`."""
    terms = [term for marker in markers for term in draw_associations(rng, design, marker)]
    t = np.tile(design.times(np.linspace(0, 1, 5)), (len(subjects), 1))
    associations = []
    for term in terms:
        values = term.evaluate(design, subjects, effects, t)
        between = np.sqrt(values.var(axis=0).mean())
        # A trend shared by everyone may move the log hazard by at most about 3.
        scale = max(between * np.sqrt(len(terms)), np.ptp(values.mean(axis=0)) / 2.5)
        size = rng.uniform(-0.5, 0.5) if term.by_arm else rng.uniform(-1.2, 1.2)
        associations.append(replace(term, coefficient=size / scale, centre=values.mean()))

    covariates = [covariate for covariate in COVARIATES if rng.random() < 0.4]
    if any(term.by_arm for term in terms) and "arm" not in covariates:
        covariates.append("arm")
    log_ratios = {
        column: rng.uniform(-0.6, 0.6) / sd
        for covariate in covariates
        for column, (_, sd) in COVARIATES[covariate].items()
    }
    return Hazard(name, draw_baseline(rng, design), covariates, log_ratios, associations)


def relative_hazard(design, hazard, subjects, effects, t):
    """What multiplies the baseline, at (subjects, times)."""
    log_hazard = np.full(t.shape, hazard.log_rate)
    for column, effect in hazard.effects.items():
        centred = covariate_column(subjects, column) - column_means()[column]
        log_hazard += effect * centred[:, None]
    for term in hazard.associations:
        values = term.evaluate(design, subjects, effects, t) - term.centre
        if term.by_arm:
            values = values * covariate_column(subjects, "arm")[:, None]
        log_hazard += term.coefficient * values
    return np.exp(log_hazard)


def cell_hazards(design, hazard, subjects, effects, start, cells, origin=0.0):
    """The edges of equal cells from `start` to censoring, and the hazard accumulated in each.

    The baseline is integrated exactly, so its singularities and steps cost no accuracy.
    """
    edges = np.linspace(start, subjects["censoring"].to_numpy(), cells + 1, axis=1)
    middles = (edges[:, 1:] + edges[:, :-1]) / 2
    relative = relative_hazard(design, hazard, subjects, effects, middles)
    return edges, relative * np.diff(
        hazard.baseline.cumulative(edges - np.reshape(origin, (-1, 1)))
    )


def set_rates(design, hazards, shares, subjects, effects):
    """The hazards, with rates that give about these shares of the pilot cohort each event."""
    entry = subjects["entry"].to_numpy()
    totals = np.array(
        [cell_hazards(design, each, subjects, effects, entry, 20)[1].sum(1) for each in hazards]
    )
    rates = shares / totals.mean(axis=1)
    for _ in range(50):
        cumulative = rates[:, None] * totals
        overall = cumulative.sum(axis=0)
        rates *= shares / (cumulative / overall * -np.expm1(-overall)).mean(axis=1)
    return [replace(each, log_rate=np.log(rate)) for each, rate in zip(hazards, rates, strict=True)]


def draw_event_times(rng, design, hazard, subjects, effects, start, origin=0.0, offset=0.0):
    """Latent times of one cause for subjects at risk from `start`; infinite if after censoring.

    The baseline runs from `origin`, and `offset` is added to the log hazard.
    """
    edges, increments = cell_hazards(design, hazard, subjects, effects, start, CELLS, origin)
    increments = increments * np.exp(np.reshape(offset, (-1, 1)))
    cumulative = increments.cumsum(axis=1)
    threshold = rng.exponential(size=len(subjects))
    rows = np.flatnonzero(threshold < cumulative[:, -1])
    cell = (cumulative[rows] < threshold[rows, None]).sum(axis=1)
    unused = (cumulative[rows, cell] - threshold[rows]) / increments[rows, cell]

    # Within its cell, an event is placed by bisection on the cumulative baseline.
    origin = np.broadcast_to(origin, len(subjects))[rows]
    low, high = edges[rows, cell] - origin, edges[rows, cell + 1] - origin
    baseline = hazard.baseline.cumulative
    target = unused * baseline(low) + (1 - unused) * baseline(high)
    for _ in range(50):
        middle = (low + high) / 2
        is_early = baseline(middle) < target
        low, high = np.where(is_early, middle, low), np.where(is_early, high, middle)
    times = np.full(len(subjects), np.inf)
    times[rows] = origin + high
    return times


def time_effects(baseline):
    """The terms in time, with their coefficients, that turn a constant into this baseline."""
    if baseline.fitted == "constant" and baseline.kind == "gompertz":
        return {"t": baseline.growth}
    if baseline.fitted == "constant" and baseline.kind == "step":
        return {f"I(t > {baseline.knot:g})": baseline.jump}
    return {}


def hazard_keywords(hazard):
    baseline = hazard.baseline
    associations = dict.fromkeys(association.term for association in hazard.associations)
    terms = [*hazard.covariates, *time_effects(baseline), *associations]
    keywords = {"formula": " + ".join(terms), "baseline": baseline.fitted}
    if baseline.fitted == "piecewise" and baseline.kind == "step":
        keywords["knots"] = [baseline.knot]
    return keywords


def hazard_truth(design, hazard):
    coefficients = hazard.effects | time_effects(hazard.baseline)
    log_rate = hazard.log_rate
    for column, effect in hazard.effects.items():
        log_rate -= effect * column_means()[column]
    for term in hazard.associations:
        effect = f"[{power_terms(design)[term.effect]}]" if term.kind == "shared" else ""
        coefficients[term.term + effect] = term.coefficient
        if term.by_arm:
            coefficients["arm"] -= term.coefficient * term.centre
        else:
            log_rate -= term.coefficient * term.centre

    truth = {f"coef[{term}]": value for term, value in coefficients.items()}
    if hazard.baseline.fitted in ("constant", "weibull"):
        truth["log_rate"] = log_rate
    if hazard.baseline.fitted == "weibull":
        truth["shape"] = hazard.baseline.shape
    return {f"{hazard.name}_{row}": value for row, value in truth.items()}
