"""What users write to specify a hazard."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from .._data.study import as_labels
from .._errors import SpecificationError, check_count, choose
from .._formula.functions import read_boundary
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
        The interior knots of a spline or piecewise baseline. A count places them at quantiles of
        the event times. By default there are 5, and more wherever the events show a need.
    boundary : (low, high), optional
        The times between which a spline baseline runs. It is constant outside them. By default
        they are the first entry and the longest follow-up.
    strata : str or list of str, optional
        A column, each of whose values gets its own baseline, or an expression of counts, such as
        "minimum(count(flare), 2)". With a list, each combination that occurs gets one.
    offset : str, optional
        A column or an expression, such as "log(days)", that is added to the log hazard.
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
    boundary: Sequence[float] | None = None
    strata: str | Sequence[str] | None = None
    offset: str | None = None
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
        if not isinstance(self.offset, str | None):
            raise SpecificationError(
                f"`offset=` is a column or an expression, such as 'log(days)', not {self.offset!r}."
            )
        object.__setattr__(self, "strata", _read_strata(self.strata))
        if self.boundary is not None:
            if self.baseline != "spline":
                raise SpecificationError("Only a spline baseline takes `boundary=`.")
            object.__setattr__(self, "boundary", read_boundary(self.boundary, lowest=0.0))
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

    @property
    def stratified_by(self) -> tuple[str, ...]:
        """The columns and expressions in `strata`."""
        return (self.strata,) if isinstance(self.strata, str) else tuple(self.strata or ())


def _read_strata(strata: Any) -> str | tuple[str, ...] | None:
    if isinstance(strata, str | None):
        return strata
    is_list = isinstance(strata, list | tuple) and all(isinstance(each, str) for each in strata)
    if not is_list or not strata or len(set(strata)) < len(strata):
        raise SpecificationError(
            f"`strata=` is a column or a list of different ones, as in ['sex', 'site'], not "
            f"{strata!r}."
        )
    return strata[0] if len(strata) == 1 else tuple(strata)
