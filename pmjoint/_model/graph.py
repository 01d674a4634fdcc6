"""Which events can happen in which state, as the hazards' specifications say.

A *kind* of event is a set of statuses, which one hazard or several claim. State 0 is the first,
and state 1 + e is the one that an event of kind e begins, unless that kind is recurrent.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from .._data.names import Names
from .._errors import SpecificationError, few, suggest
from .._spec.hazard import Hazard
from .._typing import Bools, Ints

FIRST_STATE = "event-free"
STUDY_CLOCK, STATE_CLOCK = -1, 0  # or 1 + e, for the time since the last event of kind e


class RiskSet(NamedTuple):
    """Hazards that are at risk at the same times, on one clock, and so share their time nodes."""

    hazards: tuple[int, ...]
    clock: int
    counted: tuple[str, ...]  # the hazards whose counts they read
    is_recurrent: bool
    pauses: bool  # it is not at risk during a pause


@dataclass(frozen=True, eq=False)
class Graph:
    hazards: list[str]
    statuses: list[tuple[Any, ...]]  # of each kind; none for visits
    kind: Ints  # of each hazard
    is_recurrent: Bools  # by kind
    at_risk: Bools  # (states, hazards)
    risk_sets: list[RiskSet]

    @classmethod
    def create(
        cls, names: Names, hazards: Mapping[str, Hazard], counted: Mapping[str, list[str]]
    ) -> Self:
        """`counted` has the names in each hazard's `count(...)` terms."""
        keys = [
            (spec.visits, () if spec.visits else spec.status or (k,)) for k, spec in hazards.items()
        ]
        distinct = list({(visits, frozenset(own)): own for visits, own in keys}.items())
        kind = np.array(
            [[k for k, _ in distinct].index((v, frozenset(s))) for v, s in keys], np.intp
        )
        statuses, specs = [own for _, own in distinct], list(hazards.values())
        labels = [x for group in (names.censored, names.unknown, *statuses) for x in group]
        is_recurrent = np.zeros(len(statuses), bool)
        is_recurrent[kind] = [spec.recurrent for spec in specs]
        twice = [label for label in labels if labels.count(label) > 1]
        twice += [
            x
            for s, e in zip(specs, kind, strict=True)
            if s.recurrent != is_recurrent[e]
            for x in statuses[e]
        ]
        if twice:
            raise SpecificationError(f"The status {few(twice)} is given more than one meaning.")
        at_risk = np.zeros((1 + len(statuses), len(specs)), bool)
        graph = cls(list(hazards), statuses, kind, is_recurrent, at_risk, [])
        for k, spec in enumerate(specs):
            at_risk[[graph._state(each, k) for each in spec.after or (None,)], k] = True
        everywhere = [k for k, spec in enumerate(specs) if spec.recurrent and spec.after is None]
        at_risk[np.ix_(at_risk.any(axis=1), everywhere)] = True
        graph._refuse_clashes()
        sets: dict[tuple[Any, ...], list[int]] = {}
        for k, (name, spec) in enumerate(hazards.items()):
            if unknown := [each for each in counted[name] if each not in hazards]:
                raise SpecificationError(
                    f"count({unknown[0]}) names no hazard. {suggest(unknown[0], hazards)}"
                )
            clock = 1 + int(kind[k]) if spec.recurrent else STATE_CLOCK
            if spec.clock == "study" or not (spec.recurrent or at_risk[1:, k].any()):
                clock = STUDY_CLOCK
            own = (
                clock,
                tuple(sorted(counted[name])),
                spec.recurrent,
                spec.recurrent and not spec.visits,
            )
            sets.setdefault((at_risk[:, k].tobytes(), *own), []).append(k)
        graph.risk_sets.extend(RiskSet(tuple(members), *key[1:]) for key, members in sets.items())
        return graph

    def _state(self, after: Any, hazard: int) -> int:
        """Find the state that one of a hazard's `after` names: by a status, or else a hazard."""
        if after is None or after == FIRST_STATE:
            return 0
        kinds = [e for e, statuses in enumerate(self.statuses) if after in statuses]
        kinds += [e for name, e in zip(self.hazards, self.kind, strict=True) if name == after]
        where = f"In hazard {self.hazards[hazard]!r}, after={after!r}"
        if not kinds:
            known = [x for e in np.flatnonzero(~self.is_recurrent) for x in self.statuses[e]]
            raise SpecificationError(f"{where} is the event of no hazard. {suggest(after, known)}")
        if self.is_recurrent[kinds[0]]:
            raise SpecificationError(
                f"{where} is recurrent, and so begins no state. For its effect, use count({after})."
            )
        if kinds[0] == self.kind[hazard]:
            raise SpecificationError(f"{where} is its own event. Use recurrent=True for that.")
        return 1 + int(kinds[0])

    def _refuse_clashes(self) -> None:
        for e, statuses in enumerate(self.statuses):
            if (self.at_risk[:, self.kind == e].sum(axis=1) > 1).any():
                raise SpecificationError(
                    f"The status {few(statuses or ['visit'])} is given more than one meaning. "
                    "Hazards that share one must differ in `after=`."
                )

    @cached_property
    def states(self) -> dict[int, str]:
        """Name each state by its status if that is one text, and else by its first hazard."""
        names = {0: FIRST_STATE}
        for e in np.flatnonzero(~self.is_recurrent).tolist():
            (first, *more), hazard = self.statuses[e], self.hazards[self.kind.tolist().index(e)]
            names[1 + e] = first if isinstance(first, str) and not more else hazard
        return names

    @cached_property
    def is_absorbing(self) -> Bools:
        """Mark the kinds of event after which no hazard runs, with the unknown one last."""
        return np.r_[~self.is_recurrent & ~self.at_risk[1:].any(axis=1), True]

    @cached_property
    def changes_state(self) -> Bools:
        """Mark the kinds of event that begin a state, with the unknown one last."""
        return np.r_[~self.is_recurrent, False]

    @cached_property
    def hazard_of(self) -> Ints:
        """Give the hazard of each (state, kind), or -1. An unknown cause has one past the last."""
        table = np.full((len(self.at_risk), len(self.statuses) + 1), -1)
        state, hazard = np.nonzero(self.at_risk)
        table[state, self.kind[hazard]] = hazard
        table[(table[:, self.is_absorbing] >= 0).any(axis=1), -1] = len(self.hazards)
        return table

    @property
    def is_competing(self) -> bool:
        """Whether a subject can have just one event."""
        return bool(self.is_absorbing.all())

    def reachable(self, kinds: Bools | None = None) -> Bools:
        """Mark (from, to) for states with a path between them, by events of the marked kinds."""
        allowed = ~self.is_recurrent if kinds is None else kinds
        paths = np.zeros((len(self.at_risk),) * 2, bool)
        paths[:, 1:] = (self.hazard_of[:, :-1] >= 0) & allowed
        for _ in paths:
            paths |= paths @ paths
        return paths

    def hazards_ahead(self) -> Bools:
        """Mark (states, hazards) for those at risk in a state, or in one that can follow it."""
        return self.at_risk | (self.reachable() @ self.at_risk)

    def risk_set(self, hazard: int) -> RiskSet:
        return next(each for each in self.risk_sets if hazard in each.hazards)

    def kind_of(self, hazard: str) -> int:
        return int(self.kind[self.hazards.index(hazard)])
