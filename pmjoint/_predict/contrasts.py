"""Compares two settings of covariates, and splits the difference by its path."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._data.times import read_time_list
from .._errors import SpecificationError, choose
from .._inference.bound import BoundModel
from .._report.table import Estimates
from .._threads import spread
from .._typing import Floats
from .standardised import Curves, Setting, at_entry, read_settings, standardise


class Question(NamedTuple):
    """The arguments of `Fit.contrast`."""

    model: BoundModel
    settings: Any
    subjects: Any
    draws: Floats
    landmark: Any
    times: Any
    kind: str

    def under(self, *pairs: tuple[int, int], with_markers: bool = True) -> list[Curves]:
        """Standardise under each pair of settings, 0 or 1: the hazards', and the markers'."""
        design, grid = self.model.design, read_time_list(self.times)
        if not pd.api.types.is_number(self.landmark) or not 0 <= self.landmark <= grid[0]:
            raise SpecificationError(
                "A contrast takes one number as its landmark, and times from then on."
            )
        both, start = read_settings(design, self.settings), float(self.landmark)
        subjects = at_entry(self.model.records) if self.subjects is None else self.subjects
        settings = [Setting(both[hazards], both[markers]) for hazards, markers in pairs]
        asked = self.draws, start, grid, with_markers
        return spread(lambda setting: standardise(design, subjects, setting, *asked), settings)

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

    def answer(self, column: str | None, parts: dict[str, Curves]) -> Estimates:
        """Tabulate the `parts`, whose names go in a `column` if there is one."""
        rows = [(*key, part) for key in next(iter(parts.values())) for part in parts]
        keys = pd.DataFrame(
            [(*row, time) for row in rows for time in read_time_list(self.times)],
            columns=["quantity", "name", column or "", "time"],
        )
        values = np.hstack([parts[part][quantity, name] for quantity, name, part in rows])
        design = self.model.design
        first, second = (
            ", ".join(f"{name} {value}" for name, value in each.items())
            for each in read_settings(design, self.settings)
        )
        extras = {
            "kind": self.kind,
            "clock": design.names.time,
            "title": f"{second} against {first}",
            "responses": {name: str(m.response) for name, m in design.markers.items()},
        }
        return Estimates(
            keys if column else keys.drop(columns=""),
            values,
            "predictions.contrast",
            extras,
            "median" if self.kind == "ratio" else "mean",
        )


def contrast(question: Question) -> Estimates:
    choose(dict.fromkeys(["difference", "ratio", "levels"]), question.kind, "kind")
    both = question.under((0, 0), (1, 1))
    if question.kind != "levels":
        return question.answer(None, {"": question.compare(*both)})
    settings = read_settings(question.model.design, question.settings)
    labels = (", ".join(map(str, each.values())) for each in settings)
    return question.answer("setting", dict(zip(labels, both, strict=True)))


def mediation(question: Question) -> Estimates:
    choose(dict.fromkeys(["difference", "ratio"]), question.kind, "kind")
    question.model.design.require("markers")
    question.model.design.require("hazards")
    before, between, after = question.under((0, 0), (0, 1), (1, 1), with_markers=False)
    parts = {
        "total": question.compare(before, after),
        "through markers": question.compare(before, between),
        "direct": question.compare(between, after),
    }
    return question.answer("part", parts)
