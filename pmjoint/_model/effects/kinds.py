"""The kinds of random effect. A kind is one class in this folder, and an entry in `EFFECTS`."""

from collections.abc import Callable
from dataclasses import asdict, is_dataclass
from typing import Any

from ..._errors import SpecificationError, few
from ..._spec.effects import Discrete, LatentClasses
from ..scales import EffectScales
from .absent import NoEffects
from .base import Effects
from .discrete import DiscreteEffects
from .normal import EffectsByMarker, IndependentEffects, NormalEffects

# By the text that users give, or by the name of the class, whose fields are further arguments.
EFFECTS: dict[str, Callable[..., Effects]] = {
    "normal": NormalEffects,
    "independent": IndependentEffects,
    "by_marker": EffectsByMarker,
    "Discrete": DiscreteEffects,
}
_SPECIFICATIONS = {"Discrete": Discrete, "LatentClasses": LatentClasses}


def describe_effects(spec: Any) -> tuple[str, dict[str, Any]]:
    """Turn what a user gives as `random_effects` into a key of `EFFECTS`, and arguments."""
    if is_dataclass(spec) and type(spec).__name__ in _SPECIFICATIONS:
        return type(spec).__name__, asdict(spec)  # type: ignore[arg-type]
    names = [name for name in EFFECTS if name not in _SPECIFICATIONS]
    if spec is not None and spec not in names:
        classes = " or ".join(f"{name}(...)" for name in _SPECIFICATIONS)
        raise SpecificationError(f"`random_effects` is {few(names)} or {classes}.")
    return spec or "normal", {}


def restore_effects(kind: str, arguments: dict[str, Any]) -> Any:
    """Undo `describe_effects`."""
    return _SPECIFICATIONS[kind](**arguments) if kind in _SPECIFICATIONS else kind


def create_effects(
    spec: Any, labels: list[str], scales: EffectScales, owners: list[str | None]
) -> Effects:
    # Classes are a factor of the formulas. Within them, the effects are normal.
    kind, arguments = describe_effects("normal" if isinstance(spec, LatentClasses) else spec)
    if not labels and not arguments:
        return NoEffects(labels, scales, owners=owners)
    effects = EFFECTS[kind](labels, scales, *arguments.values(), owners=owners)
    if not labels or (None in owners and not effects.takes_frailties):
        raise SpecificationError(
            f"random_effects={spec!r} is for markers' effects, in a model without a frailty. "
            "Use 'normal', or let the hazards share those effects with shared(marker)."
        )
    return effects
