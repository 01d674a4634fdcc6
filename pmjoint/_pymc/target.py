"""Any PyMC model as a target for our sampler: from its mode, whitened by the curvature there."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph import graph_replace

from .._errors import SpecificationError, few
from .._inference.mode import LogDensity, Mode, find_mode
from .._inference.shifts import Shift
from .._inference.tails import has_long_tail
from .._inference.whitening import Whitening
from .._progress import stage
from .._typing import Bools, Floats, Ints, Tensor
from .distributions import PartlyCentred
from .graphs import compile_function, frozen

_MOST_WHITENED = 200  # a larger variable, such as `re`, is left to the sampler's own adaptation


@dataclass(frozen=True)
class _Unconstrained:
    """What the mode search needs to know of a space."""

    size: int
    smoothed: dict[int, Ints] = field(default_factory=dict)

    @property
    def unused(self) -> Bools:
        return np.zeros(self.size, bool)


class PymcTarget:
    """`reported` are further variables to record; `baselines` need fewer draws."""

    def __init__(self, model: pm.Model, reported: list[str], baselines: list[str]) -> None:
        if model.discrete_value_vars:
            raise SpecificationError(
                f"NUTS cannot sample discrete {few(v.name for v in model.discrete_value_vars)}. "
                "Sum it out, or use `pm.sample` and then `Fit(model, idata)`."
            )
        stage("Compiling the PyMC model")
        self._model, point = model, model.initial_point(random_seed=0)

        effects = {
            model.rvs_to_values[rv]: transform
            for rv, transform in model.rvs_to_transforms.items()
            if isinstance(transform, PartlyCentred)
        }
        # The mode is sought given typical effects. PyMC starts them at 0, where their sds vanish.
        rng = np.random.default_rng(0)
        point |= {v.name: rng.normal(size=point[v.name].shape) for v in effects}

        def is_large(value: Tensor) -> bool:
            return point[value.name].size > _MOST_WHITENED or value in effects

        values = sorted(model.value_vars, key=is_large)
        self._start = np.concatenate([point[v.name].ravel() for v in values]).astype(float)
        self.size = len(self._start)
        self._whitened = sum(point[v.name].size for v in values if not is_large(v))
        self._is_effect = np.concatenate(
            [np.full(point[v.name].size, v in effects) for v in values]
        )
        # The effects are measured from where the whitened variables put them: see `_values`.
        self._origin = np.zeros(self._whitened)
        self._slopes = np.zeros((self._is_effect.sum(), self._whitened))
        self._names = list(dict.fromkeys([v.name for v in model.unobserved_RVs] + reported))
        self._checked = [model.values_to_rvs[v].name for v in values if not is_large(v)] + reported
        self._baselines = baselines

        x, pieces, end = pt.vector("x", shape=(self.size,)), {}, 0
        for value in values:
            start, end = end, end + point[value.name].size
            # Effects follow the coefficients here, so they need no stretching.
            piece = effects[value].stretch(x[start:end], -1) if value in effects else x[start:end]
            pieces[value] = piece.reshape(point[value.name].shape)
        logp = graph_replace(model.logp(), pieces, strict=False)
        (logp,) = frozen([logp])
        logp = pm.pytensorf.rewrite_pregrad(logp)
        self._log_density = compile_function([x], [logp, pt.grad(logp, x)])
        named = model.replace_rvs_by_values([pt.as_tensor(model[name]) for name in self._names])
        named = graph_replace(named, pieces, strict=False)
        # One vector, since numba is slow to compile a function with many results.
        self._variables = compile_function(
            [x], [pt.concatenate([v.ravel().astype("float64") for v in named])]
        )
        shapes = pm.compile(
            [x], [v.shape for v in frozen(named)], mode="FAST_COMPILE", on_unused_input="ignore"
        )
        self._shapes = dict(zip(self._names, map(tuple, shapes(self._start)), strict=True))

    def _values(self, x: Floats) -> Floats:
        """Return PyMC's values. Effects follow the rest, such as a marker's mean."""
        values = x.copy()
        values[self._is_effect] += self._slopes @ (x[: self._whitened] - self._origin)
        return values

    def _density(self, x: Floats) -> tuple[float, Floats]:
        value, gradient = self._log_density(self._values(x))
        gradient[: self._whitened] += gradient[self._is_effect] @ self._slopes
        return float(value), gradient

    def _mode(self, start: Floats) -> Mode:
        """Return the mode of the whitened variables, given the others."""
        size, rest = self._whitened, self._start[self._whitened :]

        def conditional(x: Floats) -> tuple[float, Floats]:
            value, gradient = self._density(np.r_[x, rest])
            return value, gradient[:size]

        mode = find_mode(conditional, _Unconstrained(size), 1, 0.5, start)  # type: ignore[arg-type]
        if mode.is_peak and mode.distance < 1 and np.diag(mode.covariance).max() < 1e4:
            return mode
        # A centred hierarchy has no mode, so start where PyMC would.
        return Mode(start, np.arange(size), np.eye(size) / 2, {}, np.inf, False, 0)

    @cached_property
    def _whitening(self) -> Whitening:
        stage("Searching for the mode")
        mode = self._mode(self._start[: self._whitened])
        if mode.is_peak and self._is_effect.any():
            # The effects' own curvature is about 1, so their mode moves as their gradient does.
            centre = np.r_[mode.x, self._start[self._whitened :]] * ~self._is_effect
            steps = 1e-3 * np.sqrt(np.diag(mode.covariance))
            here = self._density(centre)[1][self._is_effect]
            moved = [
                self._density(centre + step * np.eye(1, self.size, j)[0])[1][self._is_effect]
                for j, step in enumerate(steps)
            ]
            self._origin, self._slopes = mode.x, (np.array(moved) - here).T / steps
            mode = self._mode(mode.x)
        self._has_mode = mode.is_peak
        return Whitening(mode, {})

    @property
    def tune(self) -> int:
        return 200 if self.size == self._whitened and self._has_mode else 600

    def density(self, cores: int) -> LogDensity:
        return self._whitening.wrap(self._density)

    @property
    def has_rivals(self) -> bool:
        return False  # only one mode is sought

    @property
    def has_long_tail(self) -> bool:
        density = self.density(1)
        if self.size > self._whitened or not self._has_mode:
            return True
        return has_long_tail(density, self.size, self.size)

    @cached_property
    def _columns(self) -> dict[str, Ints]:
        """Each variable's place in the vector of them all."""
        sizes = [int(np.prod(shape)) for shape in self._shapes.values()]
        return dict(
            zip(self._shapes, np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1]), strict=True)
        )

    @cached_property
    def _monitored(self) -> dict[str, int]:
        """The rows that the checks look at, and their places."""
        return {
            f"{name}[{j}]" if self._shapes[name] else name: int(column)
            for name in self._checked
            for j, column in enumerate(self._columns[name])
        }

    @property
    def rows(self) -> list[str]:
        return list(self._monitored)

    @property
    def baselines(self) -> Ints:
        places = [column for name in self._baselines for column in self._columns[name]]
        return np.flatnonzero(np.isin(list(self._monitored.values()), places))

    def _evaluate(self, z: Floats) -> Floats:
        x = [self._whitening.x(np.array(draw)) for draw in z.reshape(-1, self.size)]
        values = [self._variables(self._values(each))[0] for each in x]
        return np.reshape(values, (*z.shape[:2], -1))

    @property
    def ceiling(self) -> float:
        return np.inf

    @property
    def work(self) -> float:
        return 1.0

    def params(self, z: Floats) -> Floats:
        return self._evaluate(z)[..., list(self._monitored.values())]

    def check_integration(self, z: Floats, cores: int) -> Shift:
        """The rule is part of the user's model, so it is checked once the draws are a fit."""
        return Shift(0.0, 0.0, 0.0)

    def refined(self, shift: Shift, z: Floats) -> Self | None:
        return None

    def after_failure_of(self, failed: Self) -> Self:
        return self

    def log_densities(self, z: Floats, cores: int) -> Floats:
        density = self.density(cores)
        return np.array([density(each)[0] for each in z])

    def posterior(self, z: Floats) -> xr.Dataset:
        """Return every variable at these draws, labelled as PyMC would."""
        values, model, variables = self._evaluate(z), self._model, {}
        for name, shape in self._shapes.items():
            given = model.named_vars_to_dims.get(name) or [None] * len(shape)
            dims = [dim or f"{name}_dim_{j}" for j, dim in enumerate(given)]
            drawn = values[..., self._columns[name]].reshape(*z.shape[:2], *shape)
            variables[name] = (("chain", "draw", *dims), drawn)
        used = {dim for dims, _ in variables.values() for dim in dims}
        coords: dict[Any, Any] = {
            k: list(v) for k, v in model.coords.items() if k in used and v is not None
        }
        return xr.Dataset(variables, coords | {"chain": range(len(z)), "draw": range(z.shape[1])})
