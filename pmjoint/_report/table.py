"""The frame that results come in, and the intervals in it."""

from pkgutil import resolve_name
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import xarray as xr

from .._errors import SpecificationError
from .._typing import Floats, Ints


class Table(pd.DataFrame):
    """A DataFrame whose `plot()` draws the result that it holds, and returns the figure."""

    _metadata = ["_picture", "_extras"]  # noqa: RUF012

    @classmethod
    def of(cls, frame: pd.DataFrame, picture: str, **extras: Any) -> Self:
        """Wrap a frame. `picture` names the function in `plots` that takes it and the `extras`."""
        table = cls(frame)
        table._picture, table._extras = picture, extras
        return table

    @property
    def plot(self) -> "_Plotter":
        """Draw the result. `ax=` takes an axes for each panel.

        With any other argument, or as in `plot.line()`, this is pandas' plotting.
        """
        return _Plotter(self)


class _Plotter(pd.plotting.PlotAccessor):
    def __init__(self, table: Table) -> None:
        super().__init__(pd.DataFrame(table))
        self._table = table

    def __call__(self, *args: Any, **options: Any) -> Any:
        if args or options.keys() - {"ax"}:
            return super().__call__(*args, **options)
        from .plots.axes import drawing_on  # matplotlib is slow to import

        table = self._table
        draw = resolve_name(f"{__package__}.plots.{table._picture}")
        with drawing_on(options.get("ax")):
            return draw(pd.DataFrame(table), **table._extras)


def with_keys(keys: pd.DataFrame, rows: Ints, results: pd.DataFrame) -> pd.DataFrame:
    """Put `rows` of the user's columns before the results. A name that is taken gets a "_"."""
    left = keys.take(rows).reset_index(drop=True)
    for name in keys.columns.intersection(results.columns):
        new = f"{name}_"
        while new in left:
            new += "_"
        left = left.rename(columns={name: new})
    return pd.concat([left, results.reset_index(drop=True)], axis=1)


def tails(ci_prob: float) -> list[float]:
    if not 0 < ci_prob < 1:
        raise SpecificationError(f"ci_prob must lie between 0 and 1, not {ci_prob!r}.")
    return [(1 - ci_prob) / 2, (1 + ci_prob) / 2]


def summarise(draws: Floats, ci_prob: float) -> dict[str, Floats]:
    """Reduce the first axis to flat columns: the mean, and an equal-tailed interval."""
    # NumPy sorts with SIMD, after which its selection has nothing left to do.
    lower, upper = np.quantile(np.sort(draws, axis=0), tails(ci_prob), axis=0, overwrite_input=True)
    return {"mean": draws.mean(axis=0).ravel(), "lower": lower.ravel(), "upper": upper.ravel()}


class Estimates(NamedTuple):
    """The draws, shape (draws, rows), behind a table whose rows have these `keys`."""

    keys: pd.DataFrame
    draws: Floats
    picture: str
    extras: dict[str, Any]
    centre: str = "mean"  # or the median, for a ratio
    last: tuple[str, ...] = ()  # keys that follow the results

    def result(self, ci_prob: float, return_draws: bool) -> Any:
        """Return the table, or else an array with the dims draw and row."""
        if return_draws:
            keys = self.keys.reset_index(drop=self.keys.index.names == [None])
            coords = {name: ("row", column.to_numpy()) for name, column in keys.items()}
            return xr.DataArray(self.draws, coords, ("draw", "row"))
        with np.errstate(invalid="ignore"):
            columns = summarise(self.draws, ci_prob)
        if self.centre == "median":
            columns = {"median": np.median(self.draws, axis=0)} | columns
            del columns["mean"]
        frame = self.keys.assign(**columns)
        frame = frame[[*frame.columns.drop(list(self.last)), *self.last]]
        return Table.of(frame, self.picture, **self.extras, ci_prob=ci_prob)
