"""Restates what a formula learned in format 1, so that it keeps its columns' values."""

import ast
import re
from itertools import islice, product
from typing import Any

from .._formula.expressions import state_key
from .._formula.language import column_nodes

_MAX_READINGS = 1_000  # of one key, so that a damaged file cannot stall the loading


def upgrade_formula(state: dict[str, Any], role: str, time: str) -> dict[str, Any]:
    """`role` is the formula's key, such as "fixed" or "terms", and `time` the time column.

    A natural spline's state holds its constraint, so a centred one stays centred.
    """
    state = state | {"is_format_1": True}
    if role in ("fixed", "random", "terms", "strata"):
        state |= {"time": time, "at_visits": role in ("fixed", "random")}
    if "transforms" in state:
        columns = list(dict.fromkeys([*state["levels"], time]))
        state["transforms"] = {
            key: learned
            for call, learned in state["transforms"].items()
            for key in _keys(call, columns)
        }
    return state


def _keys(call: str, columns: list[str]) -> list[str]:
    """List the calls that formulaic filed under this text. `CD4+` and `CD4-` shared one."""
    try:
        tree = ast.parse(call, mode="eval").body
    except (SyntaxError, RecursionError) as error:
        raise ValueError(f"{call!r} is not a call.") from error
    nodes, keys = column_nodes(tree), []
    readings = product(*(_columns_called(node.id, columns) for node in nodes))
    for names in islice(readings, _MAX_READINGS):
        for node, name in zip(nodes, names, strict=True):
            node.id = name
        keys.append(state_key(tree))
    return keys


def _columns_called(alias: str, columns: list[str]) -> list[str]:
    """Undo formulaic's renaming: _ for each odd character, and ten random letters on a clash."""
    if alias in columns:
        return [alias]
    renamed = {name: re.sub(r"\W|^(?=\d)", "_", name) for name in columns}
    odd = {name: new for name, new in renamed.items() if new != name}
    exact = [name for name, new in odd.items() if new == alias]
    return exact or [name for name, new in odd.items() if re.fullmatch(new + "_[a-z]{10}", alias)]
