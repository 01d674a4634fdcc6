"""Refuses to fix a parameter whose meaning rests on what the model learned from its study.

A fixed value mostly comes from a fit to another study, which had other knots, centres and scales.
A 0 only removes a term, and means the same everywhere.
"""

import re
from collections.abc import Iterable, Iterator, Mapping

from .._errors import SpecificationError
from .._formula.formula import Formula
from .design import Design
from .hazard import HazardModel
from .knots import as_arguments
from .learned import learned_calls, only_shifts
from .marker import MarkerModel
from .priors import Priors

type Columns = dict[str, list[int]]  # the positions of the parameters that go with each label
type Fixed = Mapping[int, float]  # by position

_INTERCEPT = "Intercept"
_NO_PARAMETER = -1
_WHERE = "Printing the model that the value came from shows its numbers."


def refuse_fixed_on_learned(design: Design, priors: Priors) -> None:
    rows = design.layout.rows
    fixed = {
        rows.index(row): prior.a
        for (_, row), prior in zip(design.coordinates, priors.coordinates, strict=True)
        if prior.distribution == "Fixed"
    }
    if not fixed:
        return
    for formula, columns in _regressions(design):
        for position, factor in _dependent(formula, columns, fixed):
            call, explicit = next(iter(learned_calls(formula)[factor].items()))
            raise SpecificationError(
                f"{rows[position]!r} cannot be fixed, since its meaning rests on what {call} "
                "learns from each study. Write that out, in the formula and in the keys of "
                f"`priors`. {_WHERE} For this study it is {explicit}."
            )
    for cause in design.causes.values():
        _refuse_fixed_baseline(cause, fixed)


def _regressions(design: Design) -> Iterator[tuple[Formula, Columns]]:
    """Yield each formula, with the parameters whose meaning its columns set."""
    for p in design.sources.predictors.values():
        columns = _columns(reversed(p.formulas["fixed"].labels), reversed(p.coef))
        if isinstance(p, MarkerModel):
            if p.categories is not None:
                columns[_INTERCEPT] = p.dispersion_index.tolist()
            yield p.response, {str(p.response): [*p.coef, *p.dispersion_index]}
            yield from _shift(p.response, columns)
        yield p.formulas["fixed"], columns
        yield from _shift(p.formulas.get("offset"), columns)
        labels = zip(p.formulas["random"].labels, p.effects, strict=True)
        yield p.formulas["random"], {label: _of_effect(design, d) for label, d in labels}
    for cause in design.causes.values():
        formula = cause.formulas["terms"]
        columns = _columns((formula.labels[c.column] for c in cause.coefficients), cause.coef)
        columns[_INTERCEPT] = [
            i for at in cause.baseline_index for i in cause.baseline.constant(at)
        ]
        yield formula, columns
        yield from _shift(cause.formulas.get("offset"), columns)
    if design.membership is not None:
        formula = design.membership.formulas["terms"]
        yield formula, dict(zip(formula.labels, design.membership.by_class.T.tolist(), strict=True))


def _columns(labels: Iterable[str], positions: Iterable[int]) -> Columns:
    columns: Columns = {}
    for label, position in zip(labels, positions, strict=False):
        columns.setdefault(label, []).append(position)
    return columns


def _shift(formula: Formula | None, columns: Columns) -> Iterator[tuple[Formula, Columns]]:
    """A response or an offset is to the intercept as a column whose coefficient is not 0."""
    if formula is not None:
        yield formula, {_INTERCEPT: columns.get(_INTERCEPT, []), str(formula): [_NO_PARAMETER]}


def _of_effect(design: Design, effect: int) -> list[int]:
    """List a random effect's sd, its correlations and its coefficients in hazards."""
    pattern = re.compile(rf"^re_\w+\[(.*, )?{re.escape(design.effects.labels[effect])}(, .*)?\]$")
    found = [i for i, row in enumerate(design.layout.rows) if pattern.match(row)]
    for cause in design.causes.values():
        pairs = zip(cause.coef, cause.coefficients, strict=True)
        found += [position for position, c in pairs if c.effect == effect]
    return found


def _dependent(formula: Formula, columns: Columns, fixed: Fixed) -> Iterator[tuple[int, str]]:
    """Yield each fixed parameter that depends on something learned, with the factor that did."""
    learned = learned_calls(formula)
    if not learned:
        return
    rescaling = {factor for factor in learned if not only_shifts(formula, factor)}
    factors = {label: _factors_in(label, formula) for label in columns}
    for label, positions in columns.items():
        own = factors[label]
        for position in (each for each in positions if each in fixed):
            if fixed[position] and (scaled := own & rescaling):
                yield position, min(scaled)
            # A factor's origin sets the point at which the terms without it are read.
            for other, others in columns.items():
                more = factors[other] - own
                is_above = own <= factors[other] or _is_intercept(label, columns)
                values = [fixed.get(each) for each in others]
                matters = any(values) or (fixed[position] and None in values)
                if is_above and more and more <= learned.keys() and matters:
                    yield position, min(more)


def _factors_in(label: str, formula: Formula) -> set[str]:
    names = [*formula.trees, *formula.special]
    return {name for name in names if re.search(rf"(^|:){re.escape(name)}(\[|:|$)", label)}


def _is_intercept(label: str, columns: Columns) -> bool:
    """Say if a column is a level of a factor that takes the intercept's place."""
    return _INTERCEPT not in columns and bool(re.fullmatch(r"[^:]*\[(?!T\.)[^:]*\]", label))


def _refuse_fixed_baseline(cause: HazardModel, fixed: Fixed) -> None:
    spec, baseline = cause.spec, cause.baseline
    has_knots = isinstance(spec.knots, tuple) or spec.knots == 0
    if not baseline.default_knots or (has_knots and (spec.boundary or baseline.has_jumps)):
        return
    for positions in map(baseline.constant, cause.baseline_index):
        values = [fixed.get(position) for position in positions]
        # Equal coefficients give a constant hazard, wherever the knots are.
        if any(values) and len(set(values)) > 1:
            row = cause.layout.rows[next(i for i in positions if fixed.get(i))]
            raise SpecificationError(
                f"{row!r} cannot be fixed, since its meaning rests on knots that are learned from "
                f"each study. Give them to the Hazard. {_WHERE} For this study they are "
                f"{as_arguments(spec, baseline.edges)}."
            )
