"""Partly pooled effects of groups of subjects, as in (1 | centre).

Each known group's effect is a parameter. For a subject of a new group, it is one more element of b.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from .._data import columns as col
from .._data.cohort import LATENT_CLASS, Cohort
from .._errors import DataError, SpecificationError
from .._formula.parsing import advice_on_bars, refuse_nested_groups
from .._terms.parameters import Coordinate, Layout, half_normal
from .._typing import Floats, Ints
from . import slots
from .rows import Term

_TERM = re.compile(r"(?<![\w.)`])\(\s*1\s*\|\s*(?:`([^`]+)`|([^\W\d][\w.]*))\s*\)")


def split_groups(text: Any) -> tuple[Any, list[str]]:
    """Return a formula with 1 in place of each (1 | column), or nothing, and those columns."""
    if not isinstance(text, str):
        return text, []
    refuse_nested_groups(text)  # while the advice can still show the whole formula
    columns = [quoted or bare for quoted, bare in _TERM.findall(text)]
    rest = re.sub(rf"\+\s*{_TERM.pattern}\s*(?=$|[-+])", "", text)
    rest = re.sub(rf"(^|~)(\s*){_TERM.pattern}\s*(?=$|[-+])", r"\1\g<2>1 ", rest)
    return rest, list(dict.fromkeys(columns))


def _spelt(labels: pd.Series) -> list[Any]:
    return [v if pd.api.types.is_number(v) else str(v) for v in labels.tolist()]


def learn_groups(text: Any, cohort: Cohort) -> dict[str, list[Any]]:
    """List the levels of each of a formula's groups."""
    found = {}
    for column in split_groups(text)[1]:
        if column == cohort.names.id:
            raise SpecificationError(advice_on_bars(text))
        if column == LATENT_CLASS:
            raise SpecificationError(
                f"For (1 | {column}), write {column}: classes are too few to pool."
            )
        levels = _spelt(cohort.group(column).drop_duplicates())
        col.refuse_misspellings(column, levels)
        if len(levels) < 2 or len(levels) == len(cohort):
            raise DataError(f"(1 | {column}) needs two or more groups, each of several subjects.")
        found[column] = sorted(levels, key=lambda level: (isinstance(level, str), level))
    return found


@dataclass(frozen=True, eq=False)
class Group:
    name: str  # of the variable that holds its effects
    column: str
    levels: list[Any]
    positions: Ints
    sd: int  # its position
    layout: Layout
    effect: int | None  # the place in b of a new group's effect, in a design for predictions

    @classmethod
    def create_all(
        cls, owner: str, state: dict[str, Any], layout: Layout, places: Iterable[int | None]
    ) -> list[Self]:
        """Add a submodel's groups to `layout`. Each takes the next of `places`."""
        groups = []
        for (column, levels), place in zip(state.get("groups", {}).items(), places, strict=False):
            name = f"{owner}_{re.sub(r'[][/]', '_', column)}"
            positions = layout.add(name, f"{name}_level", [str(level) for level in levels])
            sd = int(layout.add(f"{name}_sd")[0])
            groups.append(cls(name, column, levels, positions, sd, layout, place))
        return groups

    def codes(self, cohort: Cohort) -> Ints:
        """Number each subject's group, with -1 for a new one."""
        codes, found = pd.factorize(cohort.group(self.column))
        labels, position = _spelt(pd.Series(found)), {v: i for i, v in enumerate(self.levels)}
        if new := [label for label in labels if label not in position]:
            col.refuse_misspellings(self.column, new, self.levels)
        return np.array([position.get(label, -1) for label in labels], np.intp)[codes]

    def terms(self, cohort: Cohort, subject: Ints, column: Floats, factor: int) -> list[Term]:
        """Describe a factor times a column times the effect of each row's group."""
        level = self.codes(cohort)[subject]
        known = column * (level >= 0)
        terms = []
        if self.levels:  # a fit that was saved without its subjects may have none left
            first = int(self.positions[0])
            terms.append(Term(slots.OFFSET, known, factor, first, np.maximum(level, 0)))
        if (level < 0).any():
            problem = f"Column {self.column!r} has a group whose effect is not among the parameters"
            advice = "To simulate new groups, give their effects to `simulate_study`."
            col.refuse((level < 0) & (self.effect is None), cohort.ids[subject], problem, advice)
            assert self.effect is not None
            terms.append(Term(slots.LOADING + self.effect, column - known, factor, self.layout.one))
        return terms

    def priors(self, typical: float) -> list[Coordinate]:
        """`typical` is a large sd between groups."""
        note = f"Normal(0, {self.layout.rows[self.sd]})"
        each = Coordinate("Normal", 0.0, typical / 2, note, smoothed_by=self.sd)
        return [*[each] * len(self.levels), half_normal(typical)]
