"""The errors and warnings that users see, and the phrases they are built from."""

import difflib
from collections.abc import Iterable
from typing import Any

import numpy as np


class DataError(ValueError):
    """The tables are wrong or ambiguous."""


class SpecificationError(ValueError):
    """The model or the request is wrong, or cannot be computed."""


class ConvergenceWarning(UserWarning):
    """A fit failed one of its checks."""


def few(values: Iterable[Any], limit: int = 5) -> str:
    """List the first distinct values, and count the rest."""
    distinct = list(dict.fromkeys(values))
    shown = [repr(v.item() if isinstance(v, np.generic) else v) for v in distinct[:limit]]
    rest = len(distinct) - limit
    return ", ".join(shown) + (f" and {rest} more" if rest > 0 else "")


def suggest(name: Any, options: Iterable[Any]) -> str:
    """Offer the closest spelling among `options`, or else list them."""
    spellings = {str(option).strip().casefold(): option for option in options}
    close = difflib.get_close_matches(str(name).strip().casefold(), spellings, n=1)
    if close:
        return f"Did you mean {spellings[close[0]]!r}?"
    return f"The choices are {few(spellings.values(), 20)}."


def choose[T](options: dict[str, T], name: str, what: str) -> T:
    if not isinstance(name, str) or name not in options:
        raise SpecificationError(f"Unknown {what} {name!r}. {suggest(name, options)}")
    return options[name]


def check_count(name: str, value: Any, lowest: int, highest: int) -> None:
    if not isinstance(value, int | np.integer) or not lowest <= value <= highest:
        raise SpecificationError(
            f"{name} must be a whole number from {lowest:,} to {highest:,}, not {value!r}."
        )
