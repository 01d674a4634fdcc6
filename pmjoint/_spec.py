"""What users write to specify a model. These records know nothing of any data."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from numbers import Real
from typing import Any

import numpy as np

from ._data.study import as_labels
from ._errors import SpecificationError, check_count, choose, few
from ._terms.baselines import BASELINES
from ._terms.families import FAMILIES

MAX_KNOTS = 50


def _number_or_column(option: str, value: Any) -> float | str:
    """Restate a marker's option as Python's own float or text."""
    if isinstance(value, str):
        return str(value)
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if isinstance(value, bool) or not isinstance(value, Real) or value != value:
        raise SpecificationError(f"`{option}=` takes a number or a column's name, not {value!r}.")
    # A float32 prints as the number that was meant, such as 0.1.
    return float(str(value)) if isinstance(value, np.floating) else float(value)


@dataclass(frozen=True)
class Marker:
    """A repeatedly measured marker.

    Parameters
    ----------
    formula : str
        The response and the fixed effects, such as "log(bili) ~ year + drug".
    random : str
        The random effects, with an intercept unless it says "0 +".
    family : str
        "normal", "student_t", "bernoulli", "binomial", "poisson", "negative_binomial", "gamma",
        "beta" or "ordinal".
    trials : int or str, optional
        A binomial marker's number of trials, or the column that holds it.
    offset : str, optional
        An expression added to a count's linear predictor, such as "log(days)". Hazards do not
        see it.
    lower_limit, upper_limit : float or str, optional
        A normal marker's detection limits, or the columns that hold them, in the units of its
        column. A value at or beyond a limit is known only to be so.
    correlation : "ar1", optional
        Gives a normal marker's residuals the correlation exp(-gap / range).
    """

    formula: str
    random: str = "1"
    family: str = "normal"
    _: KW_ONLY
    trials: int | str | None = None
    offset: str | None = None
    lower_limit: float | str | None = None
    upper_limit: float | str | None = None
    correlation: str | None = None

    def __post_init__(self) -> None:
        family = choose(FAMILIES, self.family, "family")
        if self.correlation is not None:
            choose({"ar1": None}, self.correlation, "correlation")
        for option in (field.name for field in fields(self) if field.kw_only):
            if getattr(self, option) is not None and option not in family.options:
                takers = [name for name, other in FAMILIES.items() if option in other.options]
                raise SpecificationError(
                    f"A {self.family} marker takes no `{option}=`. That is for {few(takers)}."
                )
        for option in ("trials", "offset", "lower_limit", "upper_limit"):
            if (value := getattr(self, option)) is not None:
                object.__setattr__(self, option, _number_or_column(option, value))
        if isinstance(self.trials, float):
            if not (self.trials >= 1 and self.trials.is_integer()):
                raise SpecificationError(
                    f"`trials=` must be a whole number, 1 or more, not {self.trials:g}."
                )
            object.__setattr__(self, "trials", int(self.trials))
        if "trials" in family.options and self.trials is None:
            raise SpecificationError(f"A {self.family} marker needs `trials=`.")
        if self.has_limits and self.correlation:
            raise SpecificationError(
                "A marker can have detection limits or serial correlation, but not both. "
                "A spline of time in `random=` also lets nearby values move together."
            )

    @property
    def has_limits(self) -> bool:
        return self.lower_limit is not None or self.upper_limit is not None


@dataclass(frozen=True)
class Hazard:
    """The hazard of one cause.

    Parameters
    ----------
    formula : str
        Covariates and associations, such as "age + value(bili)". "1" has neither.
    baseline : str
        "spline", "weibull", "piecewise" or "constant".
    status : label or list of labels, optional
        The statuses that count as this cause. The default is the cause's name.
    knots : int or list of times, optional
        The interior knots of a spline or piecewise baseline. A count (5 by default) places them
        at quantiles of the event times.
    strata : str, optional
        A column, each of whose values gets its own baseline.
    """

    formula: str
    baseline: str = "spline"
    status: Any = None
    _: KW_ONLY
    knots: int | Sequence[float] | None = None
    strata: str | None = None

    def __post_init__(self) -> None:
        baseline = choose(BASELINES, self.baseline, "baseline")
        if self.status is not None:
            object.__setattr__(self, "status", as_labels(self.status))
        if self.knots is None:
            return
        if baseline.default_knots is None:
            raise SpecificationError("Only spline and piecewise baselines take `knots=`.")
        if np.ndim(self.knots):
            object.__setattr__(self, "knots", tuple(np.asarray(self.knots, float).tolist()))
        count = len(self.knots) if isinstance(self.knots, tuple) else self.knots
        check_count("The number of knots", count, 0, MAX_KNOTS)
        if isinstance(self.knots, np.integer):
            object.__setattr__(self, "knots", int(self.knots))


@dataclass(frozen=True, init=False, repr=False)
class Prior:
    """A continuous PyMC distribution, in the units in which the parameter is reported.

    For example `Prior("Normal", mu=0, sigma=0.1)`. Its arguments are numbers, or arrays of them.
    """

    distribution: str
    arguments: dict[str, Any]

    def __init__(self, distribution: str, **arguments: Any) -> None:
        values = {name: np.asarray(value) for name, value in arguments.items()}
        if not isinstance(distribution, str):
            raise SpecificationError("A prior takes a distribution's name: Prior('Normal', ...).")
        for name, value in values.items():
            if value.dtype.kind not in "iuf" or np.isnan(value).any():
                raise SpecificationError(f"The prior's argument {name!r} must be numbers.")
            if name in ("shape", "size"):
                raise SpecificationError(f"A prior takes its {name} from the parameter.")
        object.__setattr__(self, "distribution", distribution)
        object.__setattr__(self, "arguments", {k: v.tolist() for k, v in values.items()})

    def __repr__(self) -> str:
        return f"{self.distribution}({', '.join(f'{k}={v}' for k, v in self.arguments.items())})"


@dataclass(frozen=True)
class Discrete:
    """Random effects that take one of `points` values, with estimated locations and weights.

    Their weighted mean is 0, and they are numbered in order of the first effect.
    """

    points: int

    def __post_init__(self) -> None:
        check_count("The number of points", self.points, 2, 20)
        object.__setattr__(self, "points", int(self.points))
