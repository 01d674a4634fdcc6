"""A hazard's log hazard ratios, and what each multiplies."""

from typing import NamedTuple

from .._errors import SpecificationError
from .._formula.formula import Formula
from .._terms.associations import ASSOCIATIONS, Link, read_link
from .marker import MarkerModel


class Coefficient(NamedTuple):
    """A log hazard ratio: it multiplies a design column, and perhaps an association."""

    label: str
    column: int
    link: Link | None = None
    effect: int | None = None  # for shared()


def read_coefficients(formula: Formula, markers: dict[str, MarkerModel]) -> list[Coefficient]:
    found = []
    for j, (label, special) in enumerate(
        zip(formula.labels, formula.state["special"], strict=True)
    ):
        if len(special) > 1:
            raise SpecificationError(
                f"Cannot use {label!r}: an association can be multiplied by covariates, but not "
                "by another association."
            )
        if not special:
            found += [Coefficient(label, j)] * (label != "Intercept")
            continue
        link = read_link(text := special[0], formula.special[text], markers)
        marker = markers[link.marker]
        if ASSOCIATIONS[link.kind].rows:
            found.append(Coefficient(label, j, link))
        elif not marker.effects:
            raise SpecificationError(f"{text!r} needs a marker with random effects.")
        else:
            for d, effect in zip(marker.effects, marker.formulas["random"].labels, strict=True):
                found.append(Coefficient(label.replace(text, f"{text}[{effect}]"), j, link, d))
    return found
