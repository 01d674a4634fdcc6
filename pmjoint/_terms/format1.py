"""Restates what a formula learned in format 1, so that it keeps its columns' values."""

from typing import Any


def upgrade_formula(state: dict[str, Any], role: str, time: str) -> dict[str, Any]:
    """`role` is the formula's key, such as "fixed" or "terms", and `time` the time column."""
    return state
