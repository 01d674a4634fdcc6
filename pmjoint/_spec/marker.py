"""What users write to specify a marker."""

from dataclasses import KW_ONLY, dataclass, fields
from numbers import Real
from typing import Any

import numpy as np

from .._errors import SpecificationError, choose, few
from .._terms.zeros import FAMILIES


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


def is_blank(formula: Any) -> bool:
    return isinstance(formula, str) and not formula.replace("~", "").strip()


@dataclass(frozen=True)
class Marker:
    """A repeatedly measured marker.

    Parameters
    ----------
    formula : str
        The response and the fixed effects, such as "log(bili) ~ year + drug".
    random : str
        The random effects, with an intercept unless it says "0 +". "0" is none at all.
    family : str
        "normal", "student_t", "bernoulli", "binomial", "poisson", "negative_binomial", "gamma",
        "beta", "ordinal" or "beta_binomial". With a part for zeros: "zero_inflated_poisson",
        "zero_inflated_negative_binomial", "hurdle_poisson", "hurdle_negative_binomial",
        "hurdle_lognormal" or "hurdle_gamma".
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
    scale, scale_random : str, optional
        The fixed and the random effects of a normal marker's log sigma. They default to "1" and
        to none.
    zero, zero_random : str, optional
        The same, for the logit of a zero that the rest of the family does not explain.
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
    scale: str | None = None
    scale_random: str | None = None
    zero: str | None = None
    zero_random: str | None = None

    def __post_init__(self) -> None:
        family = choose(FAMILIES, self.family, "family")
        self._refuse_blank_formulas()
        if self.correlation is not None:
            choose({"ar1": None}, self.correlation, "correlation")
        for option in (field.name for field in fields(self) if field.kw_only):
            if getattr(self, option) is not None and option not in family.options:
                takers = [name for name, other in FAMILIES.items() if option in other.options]
                advice = self._advice_on_limits() if option.endswith("_limit") else ""
                raise SpecificationError(
                    f"A {self.family} marker takes no `{option}=`. That is for {few(takers)}."
                    + advice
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
        if (self.scale or self.scale_random) and (self.has_limits or self.correlation):
            raise SpecificationError(
                "A marker with `scale=` can have neither detection limits nor serial correlation. "
                "Each of the three works alone." + self._advice_on_limits()
            )

    def _refuse_blank_formulas(self) -> None:
        """A formula with no terms has an intercept, which is seldom what a blank means."""
        for option in ("random", "scale_random", "zero_random"):
            value = getattr(self, option)
            is_default = value is None and option != "random"
            if not is_default and (not isinstance(value, str) or is_blank(value)):
                raise SpecificationError(
                    f"`{option}=` takes a formula, not {value!r}. Write {option}='0' for no "
                    f"random effects, or {option}='1' for a random intercept."
                )
        for option in ("scale", "zero"):
            if is_blank(value := getattr(self, option)):
                raise SpecificationError(
                    f"`{option}=` takes a formula, not {value!r}. Write {option}='1' for a "
                    "constant, or leave it out."
                )

    def _advice_on_limits(self) -> str:
        """Show the nearest marker that takes these detection limits, if there is one."""
        response, _, terms = (part.strip() for part in str(self.formula).partition("~"))
        if self.family in ("gamma", "hurdle_gamma", "hurdle_lognormal"):
            purpose = "For skewed values, take the log, and leave the limits in the column's units"
            response = f"log({response})"
        elif self.family == "student_t":
            purpose = "To keep the limits, use normal errors, and look for outliers in residuals()"
        elif self.family == "normal" and self.has_limits:
            purpose = "To keep the limits, use one sigma for all values"
        else:
            return ""
        limits = {"lower_limit": self.lower_limit, "upper_limit": self.upper_limit}
        options = [
            f"{option}={_number_or_column(option, limit)!r}"
            for option, limit in limits.items()
            if limit is not None
        ]
        formula = f"{response} ~ {terms}"
        return f" {purpose}:\n    Marker({formula!r}, random={self.random!r}, {', '.join(options)})"

    @property
    def has_limits(self) -> bool:
        return self.lower_limit is not None or self.upper_limit is not None
