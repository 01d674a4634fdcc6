"""Compares settings of covariates, and splits a difference by its path."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._data import columns as col
from .._data.cohort import LATENT_CLASS
from .._data.times import read_time_list, refuse_dates
from .._errors import DataError, SpecificationError, choose, few, suggest
from .._inference.mixture import Part
from .._model.design import Design
from .._progress import logger
from .._report.table import Estimates
from .._spec.assume import Assume
from . import assumed
from .meaning import common_markers, refuse_other_hazards
from .standardised import Curves, Population, Setting, at_entry, standardise

_MOST_SETTINGS = 20


def read_settings(designs: Sequence[Design], given: Any) -> list[dict[str, Any]]:
    """Turn {column: [first, second, ...]} into a mapping of the columns for each setting."""
    columns = dict(given) if isinstance(given, Mapping) else {}
    sizes = {len(v) if pd.api.types.is_list_like(v) else 0 for v in columns.values()}
    if len(sizes) != 1 or not 2 <= min(sizes) <= _MOST_SETTINGS:
        raise SpecificationError(
            "Give two values of each column, as in {'drug': ['no', 'yes']}, or the same larger "
            f"number of each, up to {_MOST_SETTINGS}."
        )
    groups = [group for design in designs for group in design.groups]
    known = [name for design in designs for name in assumed.covariates_of(design)]
    known += [group.column for group in groups]
    for name in columns:
        if name not in known + [LATENT_CLASS] * all(d.membership is not None for d in designs):
            raise SpecificationError(f"No formula reads {name!r}. {suggest(name, known)}")
    for group in groups:
        if unknown := [v for v in columns.get(group.column, ()) if v not in group.levels]:
            advice = suggest(unknown[0], group.levels)
            raise SpecificationError(f"The fit has no {group.column} {unknown[0]!r}. {advice}")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


class Comparison(NamedTuple):
    """The arguments of `Fit.contrast`."""

    parts: Sequence[Part]
    settings: list[dict[str, Any]]
    subjects: Any
    landmark: Any
    times: Any
    kind: str
    assume: Assume

    def under(self, pairs: list[tuple[int, int]], with_markers: bool) -> list[Curves]:
        """Standardise under each pair of settings: the hazards', and the markers'."""
        grid = read_time_list(self.times)
        refuse_dates(self.landmark)
        if not pd.api.types.is_number(self.landmark) or not 0 <= self.landmark <= grid[0]:
            raise SpecificationError(
                "A contrast takes one number as its landmark, and times from then on."
            )
        designs = [part.design for part in self.parts]
        refuse_other_hazards(designs)
        settings = [Setting(self.settings[i], self.settings[j]) for i, j in pairs]
        found = [
            standardise(
                p.design, self._population(p), settings, self.assume, p.draws, grid, with_markers
            )
            for p in self.parts
        ]
        markers = common_markers(designs)
        if with_markers and (
            left_out := [k for d in designs for k in d.markers if k not in markers]
        ):
            logger.warning(
                "The fits do not all model %s, or not on one scale, so it has no rows.",
                few(left_out),
            )
        keys = [key for key in found[0][0] if "marker" not in key[0] or key[1] in markers]
        return [
            {key: np.concatenate([curves[key] for curves in each]) for key in keys}
            for each in zip(*found, strict=True)
        ]

    def _population(self, part: Part) -> Population:
        if self.subjects is not None:
            frame = col.tidy(self.subjects, "subjects") if self._has_columns else self.subjects
            if not len(frame):
                raise DataError("There are no subjects.")
            _refuse_several_rows(frame, part.design.names.id)
            return Population(frame, float(self.landmark), False)
        frame = at_entry(part.posterior.model.records)
        assumed.ask_for_courses(part.design, self.assume, self.settings[0])
        return Population(frame, float(self.landmark), True)

    @property
    def _has_columns(self) -> bool:
        return not isinstance(self.subjects, pd.DataFrame) or bool(len(self.subjects.columns))

    def compare(self, old: Curves, new: Curves) -> Curves:
        if self.kind != "ratio":
            return {key: new[key] - old[key] for key in old}
        found = {}
        for key in old:
            # Means that can be below 0, as a log's can, have no ratio.
            is_signed = (np.minimum(old[key], new[key]) < 0).any(axis=0) & ("marker" in key[0])
            with np.errstate(all="ignore"):
                found[key] = np.where(is_signed, np.nan, new[key] / old[key])
        return found

    def answer(self, column: str | None, parts: list[tuple[str, Curves]]) -> Estimates:
        """Tabulate the named `parts`, whose names go in a `column` if there is one."""
        rows = [(*key, label, curves[key]) for key in parts[0][1] for label, curves in parts]
        keys = pd.DataFrame(
            [(*row[:3], time) for row in rows for time in read_time_list(self.times)],
            columns=["quantity", "name", column or "", "time"],
        )
        design = self.parts[0].design
        first, *others = (", ".join(f"{k} {v}" for k, v in each.items()) for each in self.settings)
        extras = {
            "kind": self.kind,
            "clock": design.names.time,
            "title": f"{' and '.join(others)} against {first}",
            "responses": {name: str(m.response) for name, m in design.markers.items()},
        }
        return Estimates(
            keys if column else keys.drop(columns=""),
            np.hstack([row[3] for row in rows]),
            "predictions.contrast",
            extras,
            "median" if self.kind == "ratio" else "mean",
        )


def _refuse_several_rows(frame: pd.DataFrame, id_name: str) -> None:
    """A subject may be repeated whole, as in a bootstrap sample, but not have differing rows."""
    if (key := col.find(id_name, frame.columns)) is not None and frame[key].duplicated().any():
        ids = frame.drop_duplicates()[key].dropna()
        col.refuse(
            ids.duplicated().to_numpy(),
            ids,
            "`subjects=` takes one row for each subject, but has several",
            f"Keep each one's first, as with drop_duplicates({id_name!r}), and give the course of "
            "any covariate that changes as assume=pj.Assume(courses=...). If each row is meant to "
            f"count as a subject, drop the column {id_name!r}.",
        )


def contrast(question: Comparison) -> Estimates:
    choose(dict.fromkeys(["difference", "ratio", "levels"]), question.kind, "kind")
    levels = question.under([(i, i) for i in range(len(question.settings))], True)
    labels = [", ".join(map(str, each.values())) for each in question.settings]
    if question.kind == "levels":
        return question.answer("setting", list(zip(labels, levels, strict=True)))
    compared = [question.compare(levels[0], each) for each in levels[1:]]
    column = "setting" if len(compared) > 1 else None
    return question.answer(column, list(zip(labels[1:], compared, strict=True)))


def mediation(question: Comparison) -> Estimates:
    choose(dict.fromkeys(["difference", "ratio"]), question.kind, "kind")
    if len(question.settings) > 2:
        raise SpecificationError("`mediation` takes two settings. Call it once for each pair.")
    for part in question.parts:
        part.design.require("markers")
        part.design.require("hazards")
    before, between, after = question.under([(0, 0), (0, 1), (1, 1)], False)
    parts = [
        ("total", question.compare(before, after)),
        ("through markers", question.compare(before, between)),
        ("direct", question.compare(between, after)),
    ]
    return question.answer("part", parts)
