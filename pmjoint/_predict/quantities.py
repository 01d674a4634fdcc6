"""What can be asked about the future, and which hazards each answer depends on."""

from typing import Literal, NamedTuple

import numpy as np

from .._errors import SpecificationError, suggest
from .._model.design import Design
from .._model.graph import FIRST_STATE

type Hazards = frozenset[int]

_NONE: Hazards = frozenset()


class Process(NamedTuple):
    """The hazards that are followed into the future."""

    from_state: tuple[Hazards, ...] = ()  # those that still matter, once each state is reached
    stops: Hazards = _NONE  # after the landmark, the first event of one of these ends it all
    ignored: Hazards = _NONE  # after the landmark, these have no events

    @property
    def hazards(self) -> Hazards:
        return _NONE.union(*self.from_state)


class Quantity(NamedTuple):
    """One curve over time for each subject.

    `kind` is one of these, and `which` numbers the hazard, state, marker or class:

    - "risk": the chance of a hazard's event, and "count": its expected number of events
    - "state": the chance of being in a state, and "unchanged": of being in that of the landmark
    - "alive": the chance of being in a state that some hazard leaves
    - "marker": a marker's mean among those who are alive in that sense
    - "class": the chance of a latent class or a support point, which does not change with time
    """

    name: str
    kind: Literal["risk", "count", "state", "unchanged", "alive", "marker", "class"]
    process: Process
    which: int = 0
    is_area: bool = False  # the curve's integral from the landmark is wanted


def needed_hazards(design: Design, wanted: set[int]) -> tuple[Hazards, ...]:
    """From each state on: the transitions, the `wanted` hazards, and all that bear on those."""
    possible = [set(np.flatnonzero(row).tolist()) for row in design.graph.hazards_ahead()]
    return tuple(_needed_among(design, wanted, each) for each in possible)


def _needed_among(design: Design, wanted: set[int], possible: set[int]) -> Hazards:
    graph = design.graph
    found = {k for k in possible if k in wanted or not graph.is_recurrent[graph.kind[k]]}
    while True:
        sets = [graph.risk_set(k) for k in found]
        kinds = {graph.kind_of(name) for each in sets for name in each.counted}
        kinds |= {int(graph.kind[k]) for k in found}
        if any(each.pauses for each in sets):
            kinds |= set(design.stay_lengths)
        more = {k for k in possible if graph.kind[k] in kinds}
        if more <= found:
            return frozenset(found)
        found |= more


def first_events(design: Design, names: list[str]) -> list[Quantity]:
    """Return the chance of at least one event of each of these hazards."""
    _require_hazards(design)
    graph, found = design.graph, []
    paths = graph.reachable()
    for name in names:
        if name not in graph.hazards:
            raise SpecificationError(f"There is no hazard {name!r}. {suggest(name, graph.hazards)}")
        k = graph.hazards.index(name)
        kind = graph.kind[k]
        can_repeat = graph.is_recurrent[kind] or (paths[1 + kind] & graph.at_risk[:, k]).any()
        process = Process(needed_hazards(design, {k}), frozenset([k]) if can_repeat else _NONE)
        found.append(Quantity(name, "risk", process, k))
    return found


def risks(design: Design) -> list[Quantity]:
    """Return the risk of each transition and of none. If there are none, of each recurrence."""
    _require_hazards(design)
    graph = design.graph
    chosen = np.flatnonzero(~graph.is_recurrent[graph.kind]).tolist()
    can_return = not chosen or np.diag(graph.reachable()).any()
    chosen = chosen or list(range(len(graph.hazards)))
    process = Process(needed_hazards(design, set(chosen)), frozenset(chosen if can_return else ()))
    each = first_events(design, [graph.hazards[k] for k in chosen])
    return [*each, Quantity(FIRST_STATE, "unchanged", process)]


def states(design: Design) -> list[Quantity]:
    _require_hazards(design)
    if design.graph.is_recurrent.all():
        raise SpecificationError(
            "Every hazard is recurrent, so the model has no states. `predict_risk` gives the "
            "chance of a recurrence, and `predict_count` their number."
        )
    process = Process(needed_hazards(design, set()))
    return [Quantity(name, "state", process, s) for s, name in design.graph.states.items()]


def counts(design: Design) -> list[Quantity]:
    _require_hazards(design)
    graph = design.graph
    if not graph.is_recurrent.any():
        raise SpecificationError("The model has no recurrent hazard. Use `predict_risk`.")
    return [
        Quantity(name, "count", Process(needed_hazards(design, {k})), k)
        for k, name in enumerate(graph.hazards)
        if graph.is_recurrent[graph.kind[k]]
    ]


def among_the_living(design: Design, deaths: list[str] | None) -> list[Quantity]:
    """Return the chance of being alive, and then each marker's mean among the living.

    `deaths` are the hazards that end life. By default they are all that end follow-up.
    """
    graph = design.graph
    ends = [name for k, name in enumerate(graph.hazards) if graph.is_absorbing[graph.kind[k]]]
    if strangers := [name for name in deaths or () if name not in ends]:
        raise SpecificationError(
            f"`deaths=` names {strangers[0]!r}, which is no hazard that ends follow-up. "
            + suggest(strangers[0], ends)
        )
    ignored = frozenset(graph.hazards.index(name) for name in ends if name not in (deaths or ends))
    process = Process(needed_hazards(design, set()), ignored=ignored)
    means = [Quantity(name, "marker", process, j) for j, name in enumerate(design.markers)]
    return [Quantity("alive", "alive", process), *means]


def classes(count: int) -> list[Quantity]:
    return [Quantity(str(c), "class", Process(), c) for c in range(count)]


def _require_hazards(design: Design) -> None:
    if not design.causes:
        raise SpecificationError("The model has no hazards, so it can predict only its markers.")
