"""A hazard's log hazard ratios, and what each multiplies."""

import ast
from typing import NamedTuple

from .._errors import SpecificationError
from .._formula.formula import Formula
from .._terms.associations import ASSOCIATIONS, Link, read_link
from .marker import MarkerModel

FRAILTY = "frailty"


class Coefficient(NamedTuple):
    """A log hazard ratio: it multiplies a design column, and perhaps an association."""

    label: str
    column: int
    link: Link | None = None
    effect: int | None = None  # for shared() and frailty()


def has_frailty(name: str, formula: Formula) -> bool:
    """Say if a hazard has a frailty of its own: that term, alone."""
    alone = [term.factors[0].expr for term in formula.terms if len(term.factors) == 1]
    return any(_frailty_of(text, formula) == name for text in alone)


def _frailty_of(text: str, formula: Formula) -> str | None:
    match formula.special.get(text):
        case ast.Call(func=ast.Name(id="frailty"), args=[ast.Name(id=name)], keywords=[]):
            return name
        case ast.Call(func=ast.Name(id="frailty")):
            raise SpecificationError(f"Cannot use {text!r}: frailty() takes a hazard's name.")
    return None


def read_coefficients(
    name: str, formula: Formula, markers: dict[str, MarkerModel], frailties: dict[str, int]
) -> list[Coefficient]:
    """`frailties` has each one's place in b. The hazard's own has no coefficient."""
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
        if (owner := _frailty_of(text := special[0], formula)) is not None:
            if owner not in frailties:
                raise SpecificationError(
                    f"{text!r} needs a hazard {owner!r} that has that term too, on its own. There "
                    "its coefficient is 1, which gives it its scale."
                )
            if (owner, label) != (name, text):
                found.append(Coefficient(label, j, Link(FRAILTY, owner, 0.0), frailties[owner]))
            continue
        link = read_link(text, formula.special[text], markers)
        marker = markers[link.marker]
        if ASSOCIATIONS[link.kind].rows:
            found.append(Coefficient(label, j, link))
        elif not marker.effects:
            raise SpecificationError(f"{text!r} needs a marker with random effects.")
        else:
            for d, effect in zip(marker.effects, marker.formulas["random"].labels, strict=True):
                found.append(Coefficient(label.replace(text, f"{text}[{effect}]"), j, link, d))
    return found
