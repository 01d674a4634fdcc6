"""What users write to say how the future goes on, where the tables cannot."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._data import columns as col
from .._data.study import as_labels
from .._errors import SpecificationError, choose


@dataclass(frozen=True, kw_only=True, eq=False)
class Assume:
    """What a prediction, a contrast or a score assumes beyond what was observed.

    Every such call takes one as `assume=`. None is needed unless the tables allow two readings
    that give different answers. The call then raises an error that shows both choices.

    Parameters
    ----------
    courses : mapping of column to "hold" or a table, optional
        How a covariate that changes over time goes on after the landmark. "hold" keeps its last
        value. A table has the study's time column and the covariate, and each row holds from its
        time until the next. Any other column, such as the id or the arm, says whose rows they are.
    known_ahead : mapping of column to bool, optional
        For a column that a formula compares with the time, as in `I(t > switch)` or
        `expit(t - switch)`: True if it is known in advance, as the date of a planned operation is.
        False if it is known only once it has passed, as the date of a relapse is. A subject who
        has not reached it by the landmark is then predicted as one who never will.
    trajectories : "continue" or "hold", optional
        Whether markers, and hazards' terms in time, follow their formulas past the study's longest
        follow-up, or stay where they were then.
    deaths : hazard name or list of them, optional
        The hazards that end life, where others, such as dropout, only end follow-up. A contrast
        then has each marker's mean among the living. The deaths of those who left are taken to
        follow the same hazards.
    outside_range : bool
        Accept covariates and marker values that lie beyond the range in the study by more than
        twice its width. They are refused by default, since most are slips or in other units.

    Examples
    --------
    >>> fit.score(landmark=2, horizon=5, assume=pj.Assume(known_ahead={"relapse": False}))
    >>> doses = pd.DataFrame({"year": [0, 2], "dose": [10, 5]})
    >>> fit.contrast(arms, times=5, assume=pj.Assume(courses={"dose": doses}))
    """

    courses: Mapping[str, Any] = field(default_factory=dict)
    known_ahead: Mapping[str, bool] = field(default_factory=dict)
    trajectories: str | None = None
    deaths: Sequence[str] | str | None = None
    outside_range: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.courses, Mapping) or not all(
            course == "hold" if isinstance(course, str) else col.is_table(course)
            for course in self.courses.values()
        ):
            raise SpecificationError("`courses=` maps each column to 'hold', or to a table.")
        if not isinstance(self.known_ahead, Mapping) or not all(
            isinstance(value, bool | np.bool_) for value in self.known_ahead.values()
        ):
            raise SpecificationError("`known_ahead=` maps each column to True or False.")
        if self.trajectories is not None:
            choose(dict.fromkeys(["continue", "hold"]), self.trajectories, "`trajectories=`")
        if not isinstance(self.outside_range, bool | np.bool_):
            raise SpecificationError("`outside_range=` is True or False.")
        object.__setattr__(self, "deaths", as_labels(self.deaths))


def read_assumptions(given: Any) -> Assume:
    if given is not None and not isinstance(given, Assume):
        raise SpecificationError("`assume=` takes a pmjoint.Assume(...).")
    return given or Assume()
