"""Finds what was added to a copy of a built model, from the copy's draws alone.

NUTS records the log density of each draw. Taking away the built model's own log density leaves
the terms that were added. If those are a function of the population's parameters, they are only
more evidence on those. Otherwise they may change the distribution of the random effects.
"""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import xarray as xr
from pytensor.graph import ancestors, graph_replace

from .._progress import logger
from .._report.tree import DRAW
from .._typing import Floats, Ints
from .build import Built
from .graphs import frozen
from .stepwise import is_function_of

# A term whose sd over the draws is this small moves no posterior mean by more than as many sds.
_TOLERANCE = 0.02
_ROUNDING = 1e-6  # in a log density that is computed twice
_COMPARED, _REGRESSED = 100, 1000  # draws
_MOST_VALUES = 200  # of one variable. A larger one, like the effects, could explain anything.


class Added(Enum):
    NOTHING = auto()
    POPULATION_TERM = auto()
    OTHER_TERM = auto()  # it may read the random effects
    UNKNOWN = auto()


class DensityCheck:
    """Compares the log density that a sampler recorded with that of the model as it was built.

    `constants` are the data with which it was sampled, and include the values that `pm.do` set.
    """

    def __init__(self, built: Built, idata: xr.DataTree, constants: Mapping[str, Floats]) -> None:
        self._built, self._constants = built, constants
        self._draws = idata["posterior"].to_dataset()
        self._recorded = _recorded_density(idata)

    def shows_a_change(self) -> bool:
        return self._compare() is Added.OTHER_TERM

    def added(self) -> Added:
        """Say what was added, and if need be look further for what it reads."""
        if (found := self._compare()) is not Added.OTHER_TERM:
            return found
        chosen = self._spread(_REGRESSED)
        difference = self._paired()[chosen] - self._density(chosen)
        if np.isfinite(difference).all() and is_function_of(
            difference, self._population(chosen), _TOLERANCE
        ):
            return Added.POPULATION_TERM
        return Added.OTHER_TERM

    def _compare(self) -> Added:
        # Where other steps follow NUTS, as for a discrete variable, its record is of another point.
        if self._recorded is None or self._built.root.discrete_value_vars:
            return Added.UNKNOWN
        chosen = self._spread(_COMPARED)
        try:
            if any(variable.name not in self._draws for variable in self._model.free_RVs):
                return Added.UNKNOWN
            own, recorded = self._density(chosen), self._paired()[chosen]
        except (ValueError, TypeError, NotImplementedError) as error:
            logger.warning("The draws cannot be compared with the built model: %s", error)
            return Added.UNKNOWN
        # A draw that rounds to the edge of its range cannot be transformed back.
        own, recorded = own[np.isfinite(own)], recorded[np.isfinite(own)]
        if not len(own):
            return Added.UNKNOWN
        # Draws may have been thinned and renumbered apart from their statistics.
        every = self._recorded.to_numpy().ravel()
        is_found = all(np.abs(every - each).min() < _ROUNDING for each in own)
        is_same = is_found or np.std(recorded - own) <= _TOLERANCE
        return Added.NOTHING if is_same else Added.OTHER_TERM

    @cached_property
    def _model(self) -> pm.Model:
        return _as_sampled(self._built.root, self._constants)

    @cached_property
    def _function(self) -> Callable[..., Floats]:
        return _density_function(self._model)

    def _spread(self, count: int) -> Ints:
        total = self._draws.sizes["chain"] * self._draws.sizes["draw"]
        return np.linspace(0, total - 1, min(count, total)).astype(np.intp)

    def _paired(self) -> Floats:
        """Return the recorded log density of each draw, chain after chain."""
        assert self._recorded is not None
        recorded = self._recorded
        if any(recorded.sizes[dim] != self._draws.sizes[dim] for dim in DRAW):
            recorded = recorded.reindex({dim: self._draws[dim].to_numpy() for dim in DRAW})
        return recorded.to_numpy().ravel()

    def _values(self, name: str, chosen: Ints) -> Floats:
        values = self._draws[name].transpose(*DRAW, ...).to_numpy()
        return values[np.unravel_index(chosen, values.shape[:2])]

    def _density(self, chosen: Ints) -> Floats:
        values = [self._values(v.name, chosen).astype(v.dtype) for v in self._model.free_RVs]
        with np.errstate(all="ignore"):
            return np.array([self._function(*draw) for draw in zip(*values, strict=True)])

    def _population(self, chosen: Ints) -> Floats:
        """Return the built model's variables that do not follow from the effects, side by side."""
        model, columns = self._model, [np.empty((len(chosen), 0))]
        effects = model.named_vars.get(f"{self._built.prefix}re")
        for variable in model.unobserved_RVs:
            reads_effects = any(each is effects for each in ancestors([variable]))
            if variable.name in self._draws and not reads_effects:
                columns.append(self._values(variable.name, chosen).reshape(len(chosen), -1))
        return np.hstack([each for each in columns if each.shape[1] <= _MOST_VALUES])


def _recorded_density(idata: xr.DataTree) -> xr.DataArray | None:
    statistics: Any = idata.children.get("sample_stats", {})
    for name in ("lp", "logp"):  # as PyMC and nutpie call it
        if name in statistics and set(statistics[name].dims) == set(DRAW):
            return statistics[name].transpose(*DRAW)
    return None


def _as_sampled(root: pm.Model, constants: Mapping[str, Floats]) -> pm.Model:
    """Set the variables and data of a model to the values that they had when it was sampled."""
    data, changes = {v.name: v for v in root.data_vars}, {}
    for name, value in constants.items():
        if (variable := root.named_vars.get(name)) is None:
            continue
        value = np.asarray(value, variable.dtype)
        value = value if variable.ndim else value.reshape(())
        if name not in data or not np.array_equal(value, data[name].eval(mode="FAST_COMPILE")):
            changes[name] = value
    return pm.do(root, changes) if changes else root


def _density_function(model: pm.Model) -> Callable[..., Floats]:
    """Return the log density that NUTS sees, as a function of the free variables as recorded."""
    inputs = {variable: variable.type() for variable in model.free_RVs}
    unconstrained = {}
    for variable in model.free_RVs:
        value = variable
        if (transform := model.rvs_to_transforms[variable]) is not None:
            value = transform.forward(variable, *variable.owner.inputs)
        unconstrained[model.rvs_to_values[variable]] = value
    values = graph_replace(list(unconstrained.values()), inputs, strict=False)
    replacements = {
        old: old.type.filter_variable(new) for old, new in zip(unconstrained, values, strict=True)
    }
    (density,) = frozen([graph_replace(model.logp(), replacements, strict=False)])
    # For so few draws, NumPy takes less time than compiling would.
    return pytensor.function(
        list(inputs.values()), density, mode="FAST_COMPILE", on_unused_input="ignore"
    )
