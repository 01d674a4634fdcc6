"""One marker's submodel: the kernel's rows for its values, their distribution, and its priors."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import logit

from .._data import columns as col
from .._data.cohort import Cohort
from .._errors import SpecificationError
from .._formula.formula import Formula
from .._formula.parsing import parse
from .._spec.marker import Marker
from .._terms.families import FAMILIES, Normal, Ordinal, StudentT
from .._terms.parameters import Coordinate, Layout, decorrelate, log_normal
from .._terms.zeros import WithZeros
from .._typing import Floats, Ints
from . import serial
from .groups import learn_groups, split_groups
from .measurement import Measurement, learn_measurement, read_formulas
from .predictor import Predictor, learn_predictor
from .rows import Rows
from .scales import Scales, assumed_scales, estimate_scales
from .serial import ENDLESS, longest_run

# The sds that the default priors assume for log sigma, and for the logit of a zero.
_SPREADS = {"scale": 0.5, "zero": 2.0}


def _second_formulas(spec: Marker) -> tuple[str, str, dict[str, Formula]] | None:
    """Return the role, the text and the formulas of a marker's second predictor, if it has one."""
    if isinstance(FAMILIES[spec.family], WithZeros):
        role, fixed, random = "zero", spec.zero, spec.zero_random
    elif spec.scale is not None or spec.scale_random is not None:
        role, fixed, random = "scale", spec.scale, spec.scale_random
    else:
        return None
    texts = {"fixed": split_groups(fixed or "1")[0], "random": random or "0"}
    return role, fixed or "1", {key: Formula.read(parse(text)) for key, text in texts.items()}


def learn_marker(name: str, spec: Marker, cohort: Cohort, end: Floats) -> dict[str, Any]:
    """Work out what the model takes from the data: encodings, and scales for the priors."""
    measurement = learn_measurement(spec, cohort)
    family, values = measurement.family, measurement.read(cohort)
    at = (values.subject, values.time) if len(values.y) else (np.arange(len(end)), end)

    def estimate(x: Floats, root: Floats, z: Floats) -> Scales:
        kept = values.y > 0 if isinstance(family, WithZeros) else np.ones(len(values.y), bool)
        observed = values.y[kept], values.trials[kept], values.offset[kept]
        if assumed := family.assumed(*observed) if kept.any() else (0.0, 1.0):
            return assumed_scales(*assumed, x, root, z.shape[1])
        if not kept.all():
            root = decorrelate(x[kept], [""] * x.shape[1])[0]
        return estimate_scales(
            values.subject[kept], family.linked(*observed), x[kept], root, z[kept]
        )

    state = learn_predictor(measurement.formulas, cohort, *at, end, estimate)
    if measurement.categories is not None and state["formulas"]["fixed"]["labels"][:1] != [
        "Intercept"
    ]:
        raise SpecificationError("An ordinal marker's cutpoints replace its intercept: drop '0 +'.")
    problems = state["problems"]
    if second := _second_formulas(spec):
        role, text, formulas = second
        location = np.log(state["scales"]["noise"])
        if role == "zero":
            location = logit(((values.y == 0).sum() + 0.5) / (len(values.y) + 1))
            problems += ["it has no zeros"] * bool(values.y.all())

        def assume(x: Floats, root: Floats, z: Floats) -> Scales:
            return assumed_scales(float(location), _SPREADS[role], x, root, z.shape[1])

        state["second"] = learn_predictor(formulas, cohort, *at, end, assume)
        state["second"]["groups"] = learn_groups(text, cohort)
        problems += [f"under `{role}=`, {each}" for each in state["second"]["problems"]]
    if not len(values.y) or np.ptp(values.y) == 0 == np.ptp(values.trials):
        problems = ["its values are all the same" if len(values.y) else "it has no values"]
    return state | {
        "formulas": {key: f.state for key, f in measurement.formulas.items()} | state["formulas"],
        "categories": measurement.categories,
        "groups": learn_groups(spec.formula, cohort),
        "count": len(values.y),
        "problems": [f"In marker {name!r}, {problem}." for problem in problems],
    }


@dataclass(frozen=True, eq=False, kw_only=True)
class MarkerModel(Measurement, Predictor):
    dispersion_index: Ints  # positions of the family's parameters
    second: Predictor | None  # of log sigma, or of the logit of a zero

    @classmethod
    def create(
        cls,
        name: str,
        spec: Marker,
        state: dict[str, Any],
        layout: Layout,
        q: int,
        places: Iterator[int | None],
    ) -> Self:
        """Add the marker's parameters to `layout`. Its effects follow `q` others."""
        categories, formulas, second = (
            state["categories"],
            read_formulas(spec),
            _second_formulas(spec),
        )
        own = Predictor.add_to(layout, name, formulas, state, q, places, categories is None)
        start = len(layout.rows)
        if not (second and second[0] == "scale"):
            for suffix, (dim, rows) in FAMILIES[spec.family].variables(categories or []).items():
                layout.add(f"{name}_{suffix}", dim and f"{name}_{dim}", rows)
        if spec.correlation:
            layout.add(f"{name}_range")
        dispersion_index, other = np.arange(start, len(layout.rows)), None
        if second:
            fields = f"{name}_{second[0]}", second[2], state["second"], own["effects"].stop, places
            other = Predictor(**Predictor.add_to(layout, *fields))
        return cls(
            spec=spec, categories=categories, dispersion_index=dispersion_index, second=other, **own
        )

    @property
    def predictors(self) -> list[Predictor]:
        return [self] if self.second is None else [self, self.second]

    @property
    def has_scale(self) -> bool:
        return self.second is not None and not isinstance(self.family, WithZeros)

    @property
    def is_exact(self) -> bool:
        """Whether the kernel integrates its values without nodes."""
        return isinstance(self.family, Normal) and not self.spec.has_limits and not self.second

    @property
    def is_linear(self) -> bool:
        """Whether its mean is its linear predictor."""
        return isinstance(self.family, Normal | StudentT)

    @property
    def scores(self) -> Floats | None:
        """An ordinal marker's levels as numbers. Levels that are not numbers count from 0."""
        if self.categories is None:
            return None
        if all(map(pd.api.types.is_number, self.categories)):
            return np.array(self.categories, float)
        return np.arange(len(self.categories), dtype=float)

    def on_scale(self, y: Floats) -> Floats:
        """Turn values as the model holds them into the user's: an ordinal marker's scores."""
        return y if self.scores is None else self.scores[np.asarray(y, np.intp)]

    @property
    def usual_trials(self) -> Floats:
        """A prediction is for one trial and no offset, unless the number of trials is fixed."""
        return np.array(self.spec.trials if isinstance(self.spec.trials, int) else 1.0, float)

    @property
    def is_curved(self) -> bool:
        """Whether a value's density is a function of both predictors at once."""
        return self.has_scale or (isinstance(self.family, WithZeros) and self.family.is_inflated)

    @property
    def outliers(self) -> list[str]:
        """Say if a few values dominate a family that takes every value at its word."""
        if self.family.is_robust or self.has_scale or not (count := self.scales.outliers):
            return []
        return [
            f"Marker {self.name!r} has {count} gross outlier{'s' * (count > 1)}, which "
            f"dominate{'s' * (count == 1)} its fit. Find and correct any slip with "
            "`fit.residuals()`, or use family='student_t'."
        ]

    def trajectories(self, cohort: Cohort, subject: Ints, time: Floats, unit: Ints) -> list[Rows]:
        """Return each of its `predictors` at these times, in rows with these units."""
        return [
            p.trajectory(cohort, subject, time).take(slice(None), unit) for p in self.predictors
        ]

    def gaps(self, cohort: Cohort, subject: Ints, time: Floats) -> Floats:
        """Return the time since the subject's last value, which is endless for the first."""
        gaps = np.where(np.diff(subject, prepend=-1), ENDLESS, np.diff(time, prepend=0))
        problem = (
            f"Serial correlation allows one value of {self.name!r} at a time, but there are two"
        )
        col.refuse((gaps == 0) & bool(self.spec.correlation), cohort.ids[subject], problem)
        return gaps

    def arguments(self, params: Floats, second: Floats | None) -> tuple[Any, Any]:
        """Return the family's a and b, given the `second` predictor."""
        a, b = self.family.arguments(params, self.dispersion_index)
        if second is None:
            return a, b
        return (np.exp(second), b) if self.has_scale else (a, second)

    def moments(
        self, params: Floats, n: Floats, u: Floats, second: Floats | None = None
    ) -> tuple[Floats, Floats]:
        """Return the mean and variance of a value, given its predictors."""
        if self.scores is None:
            return self.family.moments(u, n, *self.arguments(params, second))
        mean = self.mean(params, u)
        return mean, self.mean(params, u, scores=self.scores**2) - mean**2

    def mean(
        self, params: Floats, u: Floats, second: Floats | None = None, scores: Floats | None = None
    ) -> Floats:
        """Return the mean that a prediction reports. An ordinal marker may take other `scores`."""
        if self.scores is None:
            return self.moments(params, self.usual_trials, u, second)[0]
        cutpoints = self.arguments(params, None)[0]
        return Ordinal.expectation(u, cutpoints, self.scores if scores is None else scores)

    def draw(
        self,
        rng: np.random.Generator,
        params: Floats,
        n: Floats,
        gaps: Floats,
        u: Floats,
        second: Floats | None = None,
    ) -> Floats:
        """Draw values given their predictors. `gaps` are as the method of that name gives them."""
        a, b = self.arguments(params, second)
        if not self.spec.correlation:
            return np.asarray(self.family.draw(rng, u, n, a, b), float)
        rho, sd = serial.innovation(np, gaps, a, b)
        return u + serial.accumulate(np, rho, rng.normal(size=len(u)) * sd, longest_run(gaps))

    def priors(self, duration: float) -> list[Coordinate]:
        """Give the default priors. `duration` is the mean length of follow-up."""
        priors = self.linear_priors()
        if not self.has_scale:
            priors += self.family.priors(self.scales.noise, self.dispersion_index, self.centre)
        if self.spec.correlation:
            priors.append(log_normal(duration / 10, 1.5))
        return priors + (self.second.linear_priors() if self.second else [])
