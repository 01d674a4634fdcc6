"""Checks the names and the short forms in what a user gives as markers and hazards."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from .._errors import SpecificationError, choose
from .._spec.hazard import Hazard
from .._spec.marker import Marker
from .effects.kinds import describe_effects, restore_effects


class Specification(NamedTuple):
    markers: dict[str, Marker]
    hazards: dict[str, Hazard]
    random_effects: Any  # as users give it; see `effects.kinds`


def read_specification(
    markers: Mapping[str, Marker | str], hazards: Mapping[Any, Hazard | str], random_effects: Any
) -> Specification:
    for what, given, kind in (("markers", markers, Marker), ("hazards", hazards, Hazard)):
        if not (
            isinstance(given, Mapping) and all(isinstance(v, kind | str) for v in given.values())
        ):
            raise SpecificationError(f"`{what}` maps names to a {kind.__name__} or a formula.")
    if not markers and not hazards:
        raise SpecificationError("A model needs one or more markers or hazards.")
    causes = {}
    for name, hazard in hazards.items():
        spec = Hazard(hazard) if isinstance(hazard, str) else hazard
        if spec.visits is not None:
            choose(dict(markers), spec.visits, "marker")
        causes[str(name)] = (
            spec
            if isinstance(name, str) or spec.status or spec.visits
            else replace(spec, status=name)
        )
    names = [*markers, *causes]
    for name in names:
        if (
            not isinstance(name, str)
            or not name
            or set(name) & set("/[]")
            or name in ("event-free", "re")
        ):
            raise SpecificationError(
                f"{name!r} cannot name a marker or a cause. Use text without '/' or brackets, "
                "other than 're' and 'event-free'. Hazard(status=) takes any label."
            )
        if names.count(name) > 1:
            raise SpecificationError(f"{name!r} names both a marker and a cause.")
    specs = {k: Marker(m) if isinstance(m, str) else m for k, m in markers.items()}
    return Specification(specs, causes, restore_effects(*describe_effects(random_effects)))
