"""JSON for what a saved fit holds: arrays, and users' ids and labels of any common type."""

import json
from collections.abc import Callable
from datetime import date, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd

# A tag chooses among these readers and nothing else, so a file cannot name code to run.
_TAGS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "__array__": (np.ndarray, np.ndarray.tolist, lambda values: np.array(values, float)),
    "__uuid__": (UUID, str, UUID),
    "__decimal__": (Decimal, str, Decimal),
    "__bytes__": (bytes, bytes.hex, bytes.fromhex),
    "__datetime__": (datetime, lambda moment: moment.isoformat(), pd.Timestamp),
    "__date__": (date, date.isoformat, date.fromisoformat),
}


def is_kept(label: Any) -> bool:
    """Say if a label comes back from JSON as it went in."""
    kinds = (kind for kind, _, _ in _TAGS.values())
    return isinstance(label, (str, int, float, np.number, np.bool_, *kinds))


def dumps(value: Any) -> str:
    return json.dumps(_plain(value))


def loads(text: str) -> Any:
    return json.loads(text, object_hook=_restored)


def _plain(value: Any) -> Any:
    for tag, (kind, write, _) in _TAGS.items():
        if isinstance(value, kind):
            return {tag: write(value)}
    if isinstance(value, dict):
        if all(isinstance(key, str) for key in value):
            return {key: _plain(item) for key, item in value.items()}
        return {"__pairs__": _plain(list(value.items()))}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _restored(value: dict[str, Any]) -> Any:
    if len(value) != 1:
        return value
    ((tag, content),) = value.items()
    if tag == "__pairs__":
        return {tuple(key) if isinstance(key, list) else key: item for key, item in content}
    return _TAGS[tag][2](content) if tag in _TAGS else value
