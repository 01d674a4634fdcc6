"""Tells two spellings of one label, such as 'Treated' and 'Treated.', from two labels.

A label is read as words, numbers and marks. Marks that only decorate or separate are passed over.
Those that can carry meaning are kept: signs, comparisons, and anything between two numbers.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate
from typing import Any, NamedTuple

_MINUS = "\u2212"
_SIGN = re.compile(r"(?<!\w)-(?=\.?\d)")
_INITIALS = re.compile(r"\b(?:[^\W\d_]\.)+[^\W\d_]\b")  # as in U.S.
_TOKEN = re.compile(r"\d+|[^\W\d_]+|[*?#]+|\S")
_NUMERALS = "ivx"
_SHORTEST_WORD = 3  # letters. Anything shorter is taken for a code, such as A* or C#.
_PERIODS = {"hour", "day", "week", "month", "year", "visit"}  # 'day-1' may be the day before


class _Reading(NamedTuple):
    parts: tuple[str, ...]  # with neighbouring words run together
    breaks: frozenset[int]  # the number of characters before each place where a token ended


def visible(label: Any) -> str:
    """Return a label as it looks, in lower case, with single spaces and plain dashes and quotes."""
    text = " ".join(unicodedata.normalize("NFKC", str(label)).casefold().split())
    return " ".join("".join(map(_plain_character, text)).split())


def _plain_character(character: str) -> str:
    category = unicodedata.category(character)
    if category in ("Cc", "Cf") or "\ufe00" <= character <= "\ufe0f":  # none of these prints
        return ""
    if category == "Pd" or character == _MINUS:
        return "-"
    if category in ("Pi", "Pf") or character in '"`\u201a\u201e\u02bc':
        return "'"
    return character


def _is_word(token: str) -> bool:
    return token.isalpha() and len(token) >= _SHORTEST_WORD


def _is_stray(before: str, mark: str, after: str, is_quoted: bool) -> bool:
    """Say if a token between these two can be left out without changing the label's meaning."""
    if before.isdigit() and after.isdigit():  # 1.5, 1-2, 02:01
        return False
    if mark == "." and after.isdigit():  # 'no. 5', but not .5
        return before.isalpha()
    if mark == "-" and after.isdigit():  # covid-19, but not D-1
        return _is_word(before) and before not in _PERIODS
    if mark == "-":  # non-smoker, but not ER-
        return before.isalnum() and after.isalpha()
    if mark in "()[]{}":  # but not (0, 5]
        return not (before.isdigit() or after.isdigit())
    if mark == "'":  # but not a prime, as in 3'
        return is_quoted or _is_word(before) or after.isalpha()
    if mark[0] in "*?#":
        return _is_word(before) or _is_word(after)
    return mark in ".,;:!_/\\"


def _run_together(first: str, second: str) -> bool:
    """Say if two tokens may be one word: 'non smoker', but not 'A/B' or 'I-IIa'."""
    are_numerals = not first.strip(_NUMERALS) and second[0] in _NUMERALS
    are_letters = first.isalpha() and second.isalpha()
    return are_letters and (_is_word(first) or _is_word(second)) and not are_numerals


def _read(label: Any) -> _Reading:
    text = _INITIALS.sub(lambda match: match[0].replace(".", ""), visible(label))
    tokens = _TOKEN.findall(_SIGN.sub(_MINUS, text))
    if any(token.isalnum() for token in tokens):
        neighbours = zip(["", *tokens], tokens, [*tokens[1:], ""], strict=False)
        is_quoted = tokens[0] == "'"
        tokens = [each[1] for each in neighbours if not _is_stray(*each, is_quoted)]
    parts: list[str] = []
    for before, token in zip(["", *tokens], tokens, strict=False):
        if _run_together(before, token):
            parts[-1] += token
        else:
            parts.append(token.replace(_MINUS, "-"))
    return _Reading(tuple(parts), frozenset(accumulate(map(len, tokens))))


def find_misspelling(labels: Iterable[Any], known: Iterable[Any] | None = None) -> list[Any]:
    """Return the first two labels that are spellings of one, or an empty list.

    If `known` labels are given, each of `labels` is compared with those alone.
    """
    seen: dict[tuple[str, ...], list[tuple[Any, _Reading]]] = defaultdict(list)
    for label in known or ():
        reading = _read(label)
        seen[reading.parts].append((label, reading))
    for label in labels:
        reading = _read(label)
        for other, its_reading in seen[reading.parts]:
            # A break between words may be left out, but not moved: 'Ann Aberg', 'Anna Berg'.
            ours, theirs = reading.breaks, its_reading.breaks
            if other != label and (ours <= theirs or theirs <= ours):
                return [other, label]
        if known is None:
            seen[reading.parts].append((label, reading))
    return []
