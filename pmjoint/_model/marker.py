"""One marker's submodel: its design rows, the kernel's rows for its values, and its priors."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from .._data import columns as col
from .._data.cohort import Cohort
from .._errors import SpecificationError
from .._formula.formula import Formula
from .._spec.marker import Marker
from .._terms.families import FAMILIES, Normal, addresses
from .._terms.parameters import WIDE, Coordinate, Layout, decorrelate, log_normal
from .._typing import Floats, Ints
from . import serial, slots
from .measurement import Measurement, Values, learn_measurement, read_formulas
from .rows import Rows, Term, compress
from .scales import EffectScales, Scales, assumed_scales, effect_basis, estimate_scales
from .serial import ENDLESS, longest_run


def learn_marker(name: str, spec: Marker, cohort: Cohort, end: Floats) -> dict[str, Any]:
    """Work out what the model takes from the data: encodings, and scales for the priors."""
    measurement = learn_measurement(spec, cohort)
    formulas, categories = measurement.formulas, measurement.categories
    frame = measurement.frame(cohort)
    values = measurement.read(cohort)
    subject, time = (values.subject, values.time) if len(frame) else (np.arange(len(end)), end)
    for key in ("fixed", "random"):
        formulas[key] = formulas[key].learn(cohort, subject, time)
    x, z = (formulas[key].rows(cohort, subject, time) for key in ("fixed", "random"))
    if categories is not None and formulas["fixed"].labels[:1] != ["Intercept"]:
        raise SpecificationError("An ordinal marker's cutpoints replace its intercept: drop '0 +'.")
    root, problems = decorrelate(x, formulas["fixed"].labels)
    problems += [f"random effect {p}" for p in decorrelate(z, formulas["random"].labels)[1]]
    if not len(values.y) or np.ptp(values.y) == 0 == np.ptp(values.trials):
        problems = ["its values are all the same" if len(values.y) else "it has no values"]
    basis = np.eye(z.shape[1])
    if not problems:
        is_first = np.diff(subject, prepend=-1) != 0
        basis = effect_basis(z, is_first, formulas["random"].labels[:1] == ["Intercept"])
    # A hazard sees the effects to the end of follow-up, which may be long after the last visit.
    at_end = formulas["random"].rows(cohort, np.arange(len(end)), end)
    squares = [((rows @ basis) ** 2).mean(axis=0) for rows in (z, at_end)]
    sizes = np.sqrt(np.maximum(squares[0], np.mean(squares, axis=0)))
    sizes[sizes == 0] = 1.0
    family, observed = measurement.family, (values.y, values.trials, values.offset)
    if assumed := family.assumed(*observed) if len(values.y) else (0.0, 1.0):
        scales = assumed_scales(*assumed, x, root, z.shape[1])
    else:
        scales = estimate_scales(subject, family.linked(*observed), x, root, z @ basis / sizes)
    return {
        "formulas": {key: formula.state for key, formula in formulas.items()},
        "categories": categories,
        "scales": scales._asdict(),
        "root": root,
        "level": np.linalg.solve(root.T, x.mean(axis=0)),
        "basis": basis,
        "sizes": sizes,
        "count": len(values.y),
        "problems": [f"In marker {name!r}, {problem}." for problem in problems],
    }


@dataclass(frozen=True, eq=False)
class MarkerModel(Measurement):
    name: str
    state: dict[str, Any]
    layout: Layout
    coef: Ints  # positions of the fixed effects
    dispersion_index: Ints  # positions of the family's parameters
    effects: range  # its part of b

    @classmethod
    def create(cls, name: str, spec: Marker, state: dict[str, Any], layout: Layout, q: int) -> Self:
        """Add the marker's parameters to `layout`. Its effects follow `q` others."""
        formulas = {k: f.restore(state["formulas"][k]) for k, f in read_formulas(spec).items()}
        categories = state["categories"]
        labels = formulas["fixed"].labels[categories is not None :]
        coef, start = layout.add(f"{name}_coef", f"{name}_term", labels), len(layout.rows)
        for suffix, (dim, rows) in FAMILIES[spec.family].variables(categories or []).items():
            layout.add(f"{name}_{suffix}", dim and f"{name}_{dim}", rows)
        if spec.correlation:
            layout.add(f"{name}_range")
        dispersion_index = np.arange(start, len(layout.rows))
        effects = range(q, q + len(formulas["random"].labels))
        return cls(spec, formulas, categories, name, state, layout, coef, dispersion_index, effects)

    @property
    def parts(self) -> list[Formula]:
        return [self.formulas["fixed"], self.formulas["random"]]

    @property
    def is_exact(self) -> bool:
        """Whether the kernel integrates its values without nodes."""
        return isinstance(self.family, Normal) and not self.spec.has_limits

    @cached_property
    def scales(self) -> Scales:
        return Scales(**self.state["scales"])

    @property
    def effect_scales(self) -> EffectScales:
        sizes, q = np.asarray(self.state["sizes"]), len(self.effects)
        basis = np.reshape(self.state["basis"], (q, q))
        return EffectScales(basis, self.scales.residual / sizes, self.scales.between / sizes)

    @property
    def outliers(self) -> list[str]:
        """Say if a few values dominate a family that takes every value at its word."""
        if self.family.is_robust or not (count := self.scales.outliers):
            return []
        return [
            f"Marker {self.name!r} has {count} gross outlier{'s' * (count > 1)}, which "
            f"dominate{'s' * (count == 1)} its fit. Find and correct any slip with "
            "`fit.residuals()`, or use family='student_t'."
        ]

    def design(
        self, cohort: Cohort, subject: Ints, time: Floats, held: Floats | None = None
    ) -> Floats:
        """Return the rows [X, Z]. A hazard gives `held`, the times at which to read covariates."""
        blocks, ids = [], cohort.ids[subject]
        for formula in self.parts:
            frame = formula.frame(cohort, subject, time if held is None else held, held is not None)
            frame[cohort.names.time] = time
            blocks.append(formula.evaluate(frame, ids).T)
        return np.vstack(blocks)[self.categories is not None :].T

    def predictor(self, design: Floats, factor: int) -> list[Term]:
        """Describe a factor times the rows [X, Z] times [beta, b]."""
        targets = [(slots.OFFSET, position) for position in self.coef]
        targets += [(slots.LOADING + d, self.layout.one) for d in self.effects]
        return [
            Term(slot, column, factor, second)
            for (slot, second), column in zip(targets, design.T, strict=True)
            if column.any()
        ]

    def trajectory(self, cohort: Cohort, subject: Ints, time: Floats) -> Rows:
        """Return the linear predictor at these times, without any offset."""
        terms = self.predictor(self.design(cohort, subject, time), self.layout.one)
        return Rows(slots.FAMILY, subject, tuple(terms))

    def likelihood(self, cohort: Cohort, values: Values) -> list[Rows]:
        """Return the kernel's rows for these values. Each row's unit is its subject."""
        if not len(values.y):
            return []
        one, ones = self.layout.one, np.ones(len(values.y))

        def data(slot: int, column: Floats) -> Term:
            return Term(slot, column, one, one)

        rows = self.trajectory(cohort, values.subject, values.time)
        arguments = [
            Term((slots.FIRST, slots.SECOND)[which], column, position, one)
            for which, column, position in self.family.columns(values.y, self.dispersion_index)
        ]
        rows = rows.plus(data(slots.WEIGHT, ones), *arguments)
        groups, other = [], np.arange(len(ones))
        if isinstance(self.family, Normal):
            exact, other = np.flatnonzero(values.side == 0), np.flatnonzero(values.side)
            residuals = rows.plus(data(slots.OFFSET, -values.y), kind=slots.NORMAL)
            if self.spec.correlation:
                gaps = data(slots.VALUE, self.gaps(cohort, values.subject, values.time))
                groups.append(residuals.plus(gaps, data(slots.EXTRA, ones), kind=slots.SERIAL))
            elif len(exact):
                groups.append(compress(residuals.take(exact, values.subject[exact]), one))
        if len(other):
            given = {
                slots.OFFSET: values.offset,
                slots.VALUE: values.y,
                slots.EXTRA: self.density_argument(values),
            }
            rows = rows.plus(
                *(data(*item) for item in given.items()), addresses=addresses(self.family)
            )
            groups.append(rows.take(other, values.subject[other]))
        return groups

    def gaps(self, cohort: Cohort, subject: Ints, time: Floats) -> Floats:
        """Return the time since the subject's last value, which is endless for the first."""
        gaps = np.where(np.diff(subject, prepend=-1), ENDLESS, np.diff(time, prepend=0))
        problem = (
            f"Serial correlation allows one value of {self.name!r} at a time, but there are two"
        )
        col.refuse((gaps == 0) & bool(self.spec.correlation), cohort.ids[subject], problem)
        return gaps

    def moments(self, params: Floats, u: Floats, n: Floats) -> tuple[Floats, Floats]:
        """Return the mean and variance of a value, given its predictor u."""
        return self.family.moments(u, n, *self.family.arguments(params, self.dispersion_index))

    def draw(
        self, rng: np.random.Generator, params: Floats, u: Floats, n: Floats, gaps: Floats
    ) -> Floats:
        """Draw values around the predictors u. `gaps` are as the method of that name gives them."""
        a, b = self.family.arguments(params, self.dispersion_index)
        if not self.spec.correlation:
            return np.asarray(self.family.draw(rng, u, n, a, b), float)
        rho, sd = serial.innovation(np, gaps, a, b)
        return u + serial.accumulate(np, rho, rng.normal(size=len(u)) * sd, longest_run(gaps))

    def priors(self, duration: float) -> list[Coordinate]:
        """Give the default priors. `duration` is the mean length of follow-up."""
        scales, sd = self.scales, WIDE * self.scales.spread
        means = scales.location * np.asarray(self.state["level"])
        root = np.reshape(self.state["root"], (len(means),) * 2)
        note = f"Normal, sd {sd:.3g}, on standardised and decorrelated columns"
        skip, starts = len(means) - len(self.coef), root @ scales.coef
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
        centre = dict(zip(self.coef, root[0, skip:], strict=True)) if skip else {}
        priors += self.family.priors(scales.noise, self.dispersion_index, centre)
        if self.spec.correlation:
            priors.append(log_normal(duration / 10, 1.5))
        return priors
