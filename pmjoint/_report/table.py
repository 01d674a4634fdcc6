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

    @classmethod
    def stacked(cls, tables: list[Self], name: str, labels: list[Any]) -> Self:
        """Join tables of curves. A new key `name`, after their own keys, says whose each row is."""
        keys = tables[0]._extras["keys"]
        while name in tables[0]:
            name += "_"
        frame = pd.concat(map(pd.DataFrame, tables), ignore_index=True)
        frame.insert(len(keys), name, np.repeat(labels, [len(each) for each in tables]))
        return cls.of(frame, tables[0]._picture, **tables[0]._extras | {"keys": [*keys, name]})

    @property
    def plot(self) -> _Plotter:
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


def summarise(draws: Floats, ci_prob: float, axis: int = 0) -> dict[str, Floats]:
    """Reduce the draws' axis to flat columns: the mean, and an equal-tailed interval."""
    # NumPy sorts with SIMD, after which its selection has nothing left to do.
    ordered = np.sort(draws, axis=axis)
    lower, upper = np.quantile(ordered, tails(ci_prob), axis=axis, overwrite_input=True)
    return {"mean": draws.mean(axis=axis).ravel(), "lower": lower.ravel(), "upper": upper.ravel()}


class Estimates(NamedTuple):
    """The draws, shape (draws, rows), behind a table whose rows have these `keys`."""

    keys: pd.DataFrame
    draws: Floats
    picture: str
    extras: dict[str, Any]
    centre: str = "mean"  # or the median, for a ratio
    last: tuple[str, ...] = ()  # keys that follow the results

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        """Put several fits' draws together."""
        if not all(part.keys.equals(parts[0].keys) for part in parts):
            raise SpecificationError("The fits must have the same causes, markers and terms.")
        return parts[0]._replace(draws=np.concatenate([part.draws for part in parts]))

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
