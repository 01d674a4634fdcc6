"""What users write to specify a hazard."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from .._data.study import as_labels
from .._errors import SpecificationError, check_count, choose
from .._terms.baselines import BASELINES

MAX_KNOTS = 50


@dataclass(frozen=True)
class Hazard:
    """The hazard of one cause, recurrent event or transition.

    Parameters
    ----------
    formula : str
        Covariates and associations, such as "age + value(bili)". "1" has neither.
    baseline : str
        "spline", "weibull", "piecewise" or "constant".
    status : label or list of labels, optional
        The statuses that count as this cause. The default is the cause's name.
    knots : int or list of times, optional
        The interior knots of a spline or piecewise baseline. A count (5 by default) places them
        at quantiles of the event times.
    strata : str, optional
        A column, each of whose values gets its own baseline.
    recurrent : bool
        The event can repeat, and leaves the subject's state as it is.
    after : label or list of labels, optional
        It is at risk only in the states that these events began. In a list, None is the first
        state. The default is the first state, and for a recurrent hazard every state.
    clock : "study" or "gap"
        On a gap clock, the baseline's time restarts at the hazard's own last event if it is
        recurrent, and otherwise on entering the state.
    visits : str, optional
        A marker. The hazard is then recurrent, and its events are that marker's times after 0.
    """

    formula: str
    baseline: str = "spline"
    status: Any = None
    _: KW_ONLY
    knots: int | Sequence[float] | None = None
    strata: str | None = None
    recurrent: bool = False
    after: Any = None
    clock: str = "study"
    visits: str | None = None

    def __post_init__(self) -> None:
        baseline = choose(BASELINES, self.baseline, "baseline")
        if self.status is not None:
            object.__setattr__(self, "status", as_labels(self.status))
        choose(dict.fromkeys(["study", "gap"]), self.clock, "clock")
        if not isinstance(self.recurrent, bool | np.bool_):
            raise SpecificationError(f"`recurrent` is True or False, not {self.recurrent!r}.")
        if self.visits is not None and self.status is not None:
            raise SpecificationError("A hazard of visits has no `status=`.")
        object.__setattr__(self, "recurrent", bool(self.recurrent) or self.visits is not None)
        if self.after is not None:
            object.__setattr__(self, "after", as_labels(self.after))
        if self.after == ():
            raise SpecificationError("`after=` needs at least one state.")
        if self.knots is None:
            return
        if baseline.default_knots is None:
            raise SpecificationError("Only spline and piecewise baselines take `knots=`.")
        if np.ndim(self.knots):
            object.__setattr__(self, "knots", tuple(np.asarray(self.knots, float).tolist()))
        count = len(self.knots) if isinstance(self.knots, tuple) else self.knots
        check_count("The number of knots", count, 0, MAX_KNOTS)
        if isinstance(self.knots, np.integer):
            object.__setattr__(self, "knots", int(self.knots))
