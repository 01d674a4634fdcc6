"""A hazard's log hazard ratios, and what each multiplies."""

import ast
from typing import Any, NamedTuple

from .._errors import SpecificationError, suggest
from .._formula.formula import Formula
from .._formula.language import called
from .._terms.associations import ASSOCIATIONS, Link, read_link
from .curves import as_columns
from .marker import MarkerModel
from .predictor import Predictor

FRAILTY, LOG_SIGMA = "frailty", "log_sigma"


def special_functions() -> list[str]:
    return [*ASSOCIATIONS, FRAILTY, LOG_SIGMA]


class Source(NamedTuple):
    """What an association reads: a trajectory, or else one element of b."""

    link: Link
    effect: int | None = None


class Coefficient(NamedTuple):
    """A log hazard ratio: it multiplies a design column, and perhaps an association or a curve."""

    label: str
    column: int
    link: Link | None = None
    effect: int | None = None  # for shared() and frailty()
    curve: tuple[tuple[str, Any], ...] = ()  # factors that are multiplied, each with its column

    @property
    def is_plain(self) -> bool:
        return self.link is None and not self.curve


class Sources(NamedTuple):
    """All that a hazard can be associated with."""

    markers: dict[str, MarkerModel]
    frailties: dict[str, int]  # each one's place in b

    @property
    def predictors(self) -> dict[str, Predictor]:
        return {p.name: p for marker in self.markers.values() for p in marker.predictors}

    def read(self, text: str, call: ast.Call) -> Source:
        if (owner := _frailty_of(text, call)) is not None:
            if owner not in self.frailties:
                raise SpecificationError(
                    f"{text!r} needs a hazard {owner!r} that has that term too, on its own. There "
                    "its coefficient is 1, which gives it its scale."
                )
            return Source(Link(FRAILTY, owner, 0.0), self.frailties[owner])
        if called(call) != LOG_SIGMA:
            return Source(read_link(text, call, self.predictors))
        link = read_link(text, ast.Call(ast.Name("value"), call.args, call.keywords), self.markers)
        if not self.markers[link.marker].has_scale:
            raise SpecificationError(f"{text!r} needs a marker with `scale=` or `scale_random=`.")
        return Source(link._replace(marker=f"{link.marker}_scale"))

    def in_curve(self, text: str, tree: ast.expr) -> tuple[ast.expr, dict[str, Source]]:
        """Return a factor with columns in place of its associations, and what each reads."""
        tree, calls = as_columns(tree, special_functions())
        if any(
            called(call) in ASSOCIATIONS and not ASSOCIATIONS[str(called(call))].rows
            for call in calls.values()
        ):
            raise SpecificationError(
                f"Cannot use {text!r}: shared() may stand for several effects, so it cannot be in "
                "a function or a product. Use value() or slope()."
            )
        return tree, {name: self.read(text, call) for name, call in calls.items()}


def has_frailty(name: str, formula: Formula) -> bool:
    """Say if a hazard has a frailty of its own: that term, alone."""
    alone = [term.factors[0].expr for term in formula.terms if len(term.factors) == 1]
    return any(_frailty_of(text, formula.special.get(text)) == name for text in alone)


def _frailty_of(text: str, tree: ast.expr | None) -> str | None:
    match tree:
        case ast.Call(func=ast.Name(id="frailty"), args=[ast.Name(id=name)], keywords=[]):
            return name
        case ast.Call(func=ast.Name(id="frailty")):
            raise SpecificationError(f"Cannot use {text!r}: frailty() takes a hazard's name.")
    return None


def curved_factors(formula: Formula) -> list[str]:
    """List the factors that are functions of associations, or are multiplied by another."""
    found = []
    for term in formula.terms:
        special = [f.expr for f in term.factors if f.expr in formula.special]
        if len(special) > 1 or any(
            called(formula.special[x]) not in special_functions() for x in special
        ):
            found += special
    return list(dict.fromkeys(found))


def read_coefficients(name: str, formula: Formula, sources: Sources) -> list[Coefficient]:
    """The hazard's own frailty has no coefficient."""
    found, state = [], formula.state
    for j, (label, special) in enumerate(zip(formula.labels, state["special"], strict=True)):
        if not special:
            found += [Coefficient(label, j)] * (label != "Intercept")
            continue
        call = formula.special[text := special[0]]
        if len(special) > 1 or called(call) not in special_functions():
            curve = tuple(
                (text, key)
                for text in special
                for key in state["curves"][text]["keys"]
                if key is None or f"{text}[{key}]" in label
            )
            found.append(Coefficient(label, j, curve=curve))
            continue
        assert isinstance(call, ast.Call)
        link, effect = sources.read(text, call)
        if link.kind == FRAILTY:
            found += [Coefficient(label, j, link, effect)] * ((link.marker, label) != (name, text))
        elif ASSOCIATIONS[link.kind].rows:
            found.append(Coefficient(label, j, link))
        else:
            found += _shared(label, text, call, j, link, sources)
    return found


def _shared(
    label: str, text: str, call: ast.Call, column: int, link: Link, sources: Sources
) -> list[Coefficient]:
    """Give a coefficient to each of a marker's random effects, or to the one in `effect=`."""
    own, found = sources.predictors[link.marker], {}
    for predictor in own.predictors if isinstance(own, MarkerModel) else [own]:
        prefix = predictor.name.removeprefix(own.name).removeprefix("_")
        for d, effect in zip(predictor.effects, predictor.formulas["random"].labels, strict=True):
            name = f"{prefix}:{effect}" if prefix else effect
            row = label.replace(text, f"{text}[{name}]")
            found[name] = Coefficient(row, column, link._replace(marker=predictor.name), d)
    if not found:
        raise SpecificationError(f"{text!r} needs a marker with random effects.")
    if not call.keywords:
        return list(found.values())
    chosen = ast.literal_eval(call.keywords[0].value)
    if chosen not in found:
        raise SpecificationError(
            f"In {text!r}, the marker has no random effect {chosen!r}. {suggest(chosen, found)}"
        )
    return [found[chosen]._replace(label=label)]
