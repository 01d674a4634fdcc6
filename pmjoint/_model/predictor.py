"""A linear predictor that follows time: a marker's own, or that of its scale or its zeros."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .._data.cohort import Cohort
from .._formula.formula import Formula
from .._terms.parameters import WIDE, Coordinate, Layout, decorrelate
from .._typing import Floats, Ints
from . import slots
from .groups import Group
from .rows import Rows, Term
from .scales import EffectScales, Scales, effect_basis


def learn_predictor(
    formulas: dict[str, Formula],
    cohort: Cohort,
    subject: Ints,
    time: Floats,
    end: Floats,
    estimate: Callable[[Floats, Floats, Floats], Scales],
) -> dict[str, Any]:
    """Learn the "fixed" and "random" formulas from these visits, and scales for their priors.

    `estimate` takes the rows X, their `decorrelate` root, and standardised rows Z.
    """
    fixed, random = (formulas[key].learn(cohort, subject, time) for key in ("fixed", "random"))
    x, z = (formula.rows(cohort, subject, time) for formula in (fixed, random))
    root, problems = decorrelate(x, fixed.labels)
    problems += [f"random effect {p}" for p in decorrelate(z, random.labels)[1]]
    basis = np.eye(z.shape[1])
    if not problems:
        is_first = np.diff(subject, prepend=-1) != 0
        basis = effect_basis(z, is_first, random.labels[:1] == ["Intercept"])
    # A hazard sees the effects to the end of follow-up, which may be long after the last visit.
    at_end = random.rows(cohort, np.arange(len(end)), end)
    squares = [((rows @ basis) ** 2).mean(axis=0) for rows in (z, at_end)]
    sizes = np.sqrt(np.maximum(squares[0], np.mean(squares, axis=0)))
    sizes[sizes == 0] = 1.0
    return {
        "formulas": {"fixed": fixed.state, "random": random.state},
        "scales": estimate(x, root, z @ basis / sizes)._asdict(),
        "root": root,
        "level": np.linalg.solve(root.T, x.mean(axis=0)),
        "basis": basis,
        "sizes": sizes,
        "problems": problems,
    }


@dataclass(frozen=True, eq=False, kw_only=True)
class Predictor:
    name: str
    formulas: dict[str, Formula]
    state: dict[str, Any]
    layout: Layout
    coef: Ints  # positions of the fixed effects
    effects: range  # its part of b
    groups: list[Group]

    @staticmethod
    def add_to(
        layout: Layout,
        name: str,
        formulas: dict[str, Formula],
        state: dict[str, Any],
        q: int,
        places: Iterator[int | None],
        has_intercept: bool = True,
    ) -> dict[str, Any]:
        """Add its parameters, and return its fields. Its effects follow `q` others."""
        formulas = {k: f.restore(state["formulas"][k]) for k, f in formulas.items()}
        labels = formulas["fixed"].labels[not has_intercept :]
        return {
            "name": name,
            "formulas": formulas,
            "state": state,
            "layout": layout,
            "coef": layout.add(f"{name}_coef", f"{name}_term", labels),
            "effects": range(q, q + len(formulas["random"].labels)),
            "groups": Group.create_all(name, state, layout, places),
        }

    @property
    def parts(self) -> list[Formula]:
        return [self.formulas["fixed"], self.formulas["random"]]

    @cached_property
    def scales(self) -> Scales:
        return Scales(**self.state["scales"])

    @property
    def effect_scales(self) -> EffectScales:
        sizes, q = np.asarray(self.state["sizes"]), len(self.effects)
        basis = np.reshape(self.state["basis"], (q, q))
        return EffectScales(basis, self.scales.residual / sizes, self.scales.between / sizes)

    @property
    def _skipped(self) -> int:
        """1 if cutpoints take the place of the intercept."""
        return len(self.formulas["fixed"].labels) - len(self.coef)

    def design(
        self, cohort: Cohort, subject: Ints, time: Floats, held: Floats | None = None
    ) -> Floats:
        """Return the rows [X, Z], and a 1 for each group's effect.

        A hazard gives `held`, the times at which to read covariates.
        """
        blocks, ids, cohort = [], cohort.ids[subject], cohort.for_markers or cohort
        for formula in self.parts:
            frame = formula.frame(cohort, subject, time if held is None else held, held is not None)
            frame[cohort.names.time] = np.minimum(time, cohort.held_from)
            blocks.append(formula.evaluate(frame, ids).T)
        return np.vstack([*blocks, np.ones((len(self.groups), len(time)))])[self._skipped :].T

    def split(self, design: Floats) -> list[Floats]:
        """Return X, Z and the groups' columns."""
        return np.split(design, np.cumsum([len(self.coef), len(self.effects)]), axis=1)

    def terms(self, cohort: Cohort, subject: Ints, design: Floats, factor: int) -> list[Term]:
        """Describe a factor times the rows of a `design`, times their coefficients and effects."""
        targets = [(slots.OFFSET, position) for position in self.coef]
        targets += [(slots.LOADING + d, self.layout.one) for d in self.effects]
        terms = [
            Term(slot, column, factor, second)
            for (slot, second), column in zip(targets, design.T, strict=False)
        ]
        for group, column in zip(self.groups, self.split(design)[2].T, strict=True):
            terms += group.terms(cohort.for_markers or cohort, subject, column, factor)
        return [term for term in terms if term.column.any()]

    def trajectory(self, cohort: Cohort, subject: Ints, time: Floats) -> Rows:
        """Return the linear predictor at these times, without any offset."""
        terms = self.terms(cohort, subject, self.design(cohort, subject, time), self.layout.one)
        return Rows(slots.FAMILY, subject, tuple(terms))

    @property
    def _root(self) -> Floats:
        return np.reshape(self.state["root"], (len(self.state["level"]),) * 2)

    @property
    def centre(self) -> dict[int, float]:
        """The combination of the coefficients that is the mean, if there is no intercept."""
        return dict(zip(self.coef, self._root[0, 1:], strict=True)) if self._skipped else {}

    def linear_priors(self) -> list[Coordinate]:
        """Give the default priors of the coefficients, and then of the groups."""
        scales, sd, root, skip = self.scales, WIDE * self.scales.spread, self._root, self._skipped
        means, starts = scales.location * np.asarray(self.state["level"]), root @ scales.coef
        note = f"Normal, sd {sd:.3g}, on standardised and decorrelated columns"
        priors = [
            Coordinate(
                "Normal",
                means[j],
                sd,
                note,
                dict(zip(self.coef, root[j, skip:], strict=True)),
                start=starts[j],
                unit=WIDE * scales.residual,
            )
            for j in range(skip, len(means))
        ]
        return priors + [p for group in self.groups for p in group.priors(scales.residual / 2)]
