"""A hazard's strata: the combinations of levels that each have a baseline of their own."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from .._data import columns as col
from .._data.cohort import LATENT_CLASS, Cohort
from .._errors import SpecificationError, few
from .._formula.formula import Counts, Formula
from .._formula.language import COUNT, reads_counts
from .._formula.parsing import parse
from .._spec.hazard import Hazard
from .._typing import Floats, Ints

_HIGHEST_CAP = 50  # an expression that still changes past this count is taken to have no cap


def strata_formulas(spec: Hazard) -> dict[str, Formula]:
    """Return a factor for each column or expression in `strata=`."""
    formulas = {}
    for j, text in enumerate(spec.stratified_by):
        key = f"strata{j or ''}"
        if reads_counts(text):
            formulas[key] = Formula.read(parse(f"0 + C({text})"), special=["count"])
        else:
            formulas[key] = Formula.read(parse(f"0 + C(`{text}`)"))
    return formulas


@dataclass(frozen=True, eq=False)
class Strata:
    """Without any factors, there is one stratum."""

    factors: dict[str, Formula]  # keyed as in `strata_formulas`
    cells: Ints  # (strata, factors): the number of each stratum's level in each factor

    @classmethod
    def create(cls, spec: Hazard, formulas: Mapping[str, Formula], cells: Any) -> Self:
        """Take the factors from a hazard's `formulas`. Earlier formats saved no `cells`."""
        factors = {key: formulas[key] for key in strata_formulas(spec)}
        if cells is None:
            cells = list(np.ndindex(*(len(factor.labels) for factor in factors.values())))
        return cls(factors, np.array(cells, np.intp))

    @classmethod
    def learn(
        cls,
        spec: Hazard,
        cohort: Cohort,
        subject: Ints,
        time: Floats,
        counts: Counts,
        recurrent: Mapping[str, bool],
    ) -> Self:
        """Find the strata that occur at these points, or that further events would lead to.

        `recurrent` says of each hazard whether its count can pass 1.
        """
        factors = {key: f.with_levels(cohort) for key, f in strata_formulas(spec).items()}
        if not factors:
            return cls.create(spec, {}, None)
        codes = []
        counted = {name: recurrent[name] for f in factors.values() for name in f.counted}
        if counted:
            frames = [f.frame(cohort, subject, time, True, counts) for f in factors.values()]
            kept = np.flatnonzero(~pd.concat(frames, axis=1, ignore_index=True).duplicated())
            counts = {name: values[kept] for name, values in counts.items()}
            subject, time, counts = _with_further_counts(subject[kept], time[kept], counts, counted)
        for text, (key, factor) in zip(spec.stratified_by, factors.items(), strict=True):
            frame = factor.frame(cohort, subject, time, True, counts)
            _refuse_uncapped(text, factor, frame)
            factors[key] = factor.encode(frame)
            codes.append(factors[key].evaluate(frame, cohort.ids[subject]).argmax(axis=1))
        if len(factors) == 1:
            return cls.create(spec, factors, None)
        cells = np.unique(np.transpose(codes), axis=0)
        if LATENT_CLASS in spec.stratified_by:
            # Anyone may be in any class, whichever one was dealt to them for now.
            j = spec.stratified_by.index(LATENT_CLASS)
            classes = np.unique(cells[:, j])
            cells = np.repeat(cells, len(classes), axis=0)
            cells[:, j] = np.resize(classes, len(cells))
        return cls(factors, np.unique(cells, axis=0))

    @property
    def labels(self) -> list[Any]:
        """Each stratum's level, or its levels joined by commas. It is [None] without factors."""
        return [self._label(cell) for cell in self.cells]

    def _label(self, cell: Ints) -> Any:
        levels = [_levels(f)[code] for f, code in zip(self.factors.values(), cell, strict=True)]
        if len(levels) > 1:
            return ", ".join(map(str, levels))
        return levels[0] if levels else None

    def at(self, cohort: Cohort, subject: Ints, time: Floats, counts: Counts | None) -> Floats:
        """Mark each row's stratum, shape (rows, strata)."""
        marked = np.ones((len(time), len(self.cells)))
        rows = [f.rows(cohort, subject, time, True, counts) for f in self.factors.values()]
        for own, codes in zip(rows, self.cells.T, strict=True):
            marked *= own[:, codes]
        if (is_new := ~marked.any(axis=1)).any():
            cells = np.transpose([own[is_new].argmax(axis=1) for own in rows])
            col.refuse(
                is_new,
                cohort.ids[subject],
                f"The study had no stratum {few(map(self._label, cells))}, so there is no baseline",
                f"The strata are {few(self.labels, 20)}.",
            )
        return marked


def _levels(factor: Formula) -> list[Any]:
    *_, outermost = factor.state["transforms"].values()
    levels = outermost["levels"]
    if factor.counted:
        return [int(x) if isinstance(x, float) and x.is_integer() else x for x in levels]
    return list(levels)


def _with_further_counts(
    subject: Ints, time: Floats, counts: Counts, recurrent: Mapping[str, bool]
) -> tuple[Ints, Floats, Counts]:
    """Add copies of the points, with every count from the lowest among them on."""
    found = [counts]
    for name, is_recurrent in recurrent.items():
        for count in range(int(counts[name].min()), _HIGHEST_CAP + 2 if is_recurrent else 2):
            found.append({**counts, name: np.full(len(time), float(count))})
    joined = {name: np.concatenate([each[name] for each in found]) for name in counts}
    return np.tile(subject, len(found)), np.tile(time, len(found)), joined


def _refuse_uncapped(text: str, factor: Formula, frame: pd.DataFrame) -> None:
    """Refuse an expression that would take a new value at each further event."""
    if not factor.counted:
        return
    (call,) = factor.trees.values()
    assert isinstance(call, ast.Call)
    values = pd.Series(factor.evaluator(frame).value(call.args[0]))
    for name in factor.counted:
        if not values.isin(values[frame[COUNT + name] <= _HIGHEST_CAP]).all():
            raise SpecificationError(
                f"With strata={text!r}, each further event would need a baseline of its own. "
                f"Cap the count, as in strata='minimum(count({name}), 2)'."
            )
