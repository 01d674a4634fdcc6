"""Puts users' priors in place of the defaults."""

import threading
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from .._errors import SpecificationError, suggest
from .._spec.prior import Prior
from .._terms.parameters import Coordinate
from .._typing import Floats, Ints, Tensor
from .design import Design
from .effects.base import Effects
from .horseshoe import is_horseshoe
from .replacements import Replacement, built_in_coordinates, pymc_coordinates


def mixing(coordinates: list[Coordinate]) -> Floats:
    """Return the matrix that takes parameters to their coordinates."""
    matrix = np.zeros((len(coordinates),) * 2)
    for i, coordinate in enumerate(coordinates):
        for j, weight in (coordinate.combination or {i: 1.0}).items():
            matrix[i, j] = weight
    return matrix


def unmixing(coordinates: list[Coordinate]) -> Floats:
    matrix = mixing(coordinates)
    try:
        inverse = np.linalg.inv(matrix)
    except np.linalg.LinAlgError:
        raise SpecificationError(
            "The priors leave some baseline coefficients without one."
        ) from None
    # Rounding must not leak other coordinates into a parameter that is its own.
    own = [i for i, coordinate in enumerate(coordinates) if coordinate.combination is None]
    inverse[own] = matrix[own]
    return inverse


@dataclass(frozen=True, eq=False)
class Priors:
    coordinates: list[Coordinate]
    replacements: list[Replacement]
    external: dict[str, list[int]]  # the coordinates of each key that a PyMC model supplies
    defaults: list[Coordinate]
    effects: Effects  # maps the last coordinates to the parameters of the effects
    adjustable: Ints  # coordinates whose prior is a default, and is not there to smooth
    weights: Floats  # the power to which each default is raised; below 1, it is wider
    centring: tuple[Floats, Floats, Floats]  # each `Centring`'s parts, as rows (any, head)

    @classmethod
    def resolve(
        cls, design: Design, given: Mapping[Any, Prior | float], external: Collection[str] = ()
    ) -> Self:
        """`external` are keys whose priors a PyMC model will supply. Here they keep defaults."""
        # A horseshoe is part of the design, and so among the defaults.
        keys: dict[str, Prior | float | None] = {
            row: prior
            for key, prior in given.items()
            for row in (key if isinstance(key, tuple) else [key])
            if not is_horseshoe(prior)
        }
        keys |= dict.fromkeys(external)
        effects = design.effects
        if any(name in keys for pair in design.coordinates[design.n_regression :] for name in pair):
            effects = replace(effects, scales=effects.scales.in_users_units())
        defaults = design.priors() + effects.priors()
        coordinates, replacements, claimed = list(defaults), [], {}
        for key, prior in keys.items():
            positions = _positions(design, key, keys)
            if joint := effects.joint_prior(key, prior):
                whole = _positions(design, key, ())
                for i in positions:
                    coordinates[i] = joint[whole.index(i)]
            elif positions:
                claimed[key] = positions
                if isinstance(prior, Prior):
                    is_row = design.coordinates[positions[0]][0] != key
                    replacement = Replacement(key, np.array(positions), prior, is_row)
                    replacements.append(_replace(replacement, coordinates))
                elif prior is not None:
                    _fix(key, prior, positions, coordinates)
        taken = [i for positions in claimed.values() for i in positions]
        smoothing = {c.smoothed_by for c in defaults}
        adjustable = [
            i
            for i, (c, default) in enumerate(zip(coordinates, defaults, strict=True))
            if c is default and c.smoothed_by < 0 and i not in smoothing and i not in taken
        ]
        return cls(
            coordinates,
            replacements,
            {key: positions for key, positions in claimed.items() if key in external},
            defaults,
            effects,
            np.array(adjustable, np.intp),
            np.ones(len(defaults)),
            _centring(design, taken),
        )

    def widened(self, weights: Floats) -> Self:
        coordinates = list(self.coordinates)
        for i in self.adjustable:
            coordinates[i] = self.defaults[i].widened(weights[i])
        return replace(self, coordinates=coordinates, weights=weights)

    def regression_coordinates(self, params: Floats) -> Floats:
        """Turn the parameters before those of the effects, shape (..., head), into coordinates."""
        return (params + self.centring_shift(params)) @ mixing(
            self.coordinates[: params.shape[-1]]
        ).T

    def regression_parameters(self, coordinates: Any, head: int) -> Any:
        """Undo `regression_coordinates`, with NumPy or PyTensor."""
        params = coordinates[..., :head] @ unmixing(self.coordinates[:head]).T
        return params - self.centring_shift(params) if len(self.centring[0]) else params

    def centring_shift(self, params: Any) -> Any:
        coefficient, mean, shifts = self.centring
        return ((params @ coefficient.T) * (params @ mean.T)) @ shifts

    def coordinates_of(self, params: Floats) -> Floats:
        """Turn parameters (draws, parameters) into coordinates (draws, coordinates)."""
        tail = self.effects.coordinates_of(params)
        head = len(self.coordinates) - tail.shape[1]
        return np.hstack([self.regression_coordinates(params[:, :head]), tail])

    def describe(self, design: Design) -> list[tuple[str, str]]:
        """List each variable's priors. A row is named only where it differs from the rest."""
        named = {r.key for r in self.replacements}
        named |= {
            row
            for (_, row), c in zip(design.coordinates, self.coordinates, strict=True)
            if c.distribution == "Fixed"
        }
        notes: dict[str, dict[str, None]] = {}
        for (variable, row), c in zip(design.coordinates, self.coordinates, strict=True):
            arguments = f"{c.b:.3g}" if c.distribution == "HalfNormal" else f"{c.a:.3g}, {c.b:.3g}"
            key = variable if c.note and row not in named else row
            notes.setdefault(key, {})[c.note or f"{c.distribution}({arguments})"] = None
        return [(key, "; ".join(texts)) for key, texts in notes.items()]

    def sample(self, rng: np.random.Generator, size: int) -> Floats:
        """Draw the coordinates, shape (size, coordinates)."""
        values = np.empty((size, len(self.coordinates)))
        for i, c in enumerate(self.coordinates):
            if c.distribution != "PyMC":
                values[:, i] = c.draw(rng, size)
        for replacement in (r for r in self.replacements if not r.is_built_in):
            import pymc as pm

            drawn = pm.draw(replacement.variable(), 20 * size, random_seed=rng)
            for i, column in zip(replacement.positions, drawn.T, strict=True):
                c = self.coordinates[i]
                values[:, i] = np.resize(column[(column > c.lower) & (column < c.upper)], size)
        for i, c in reversed(list(enumerate(self.coordinates))):  # scales follow what they shrink
            values[:, i] *= c.sd(values[:, c.smoothed_by]) if c.smoothed_by >= 0 else 1
        return values

    def draw_parameters(self, design: Design, rng: np.random.Generator, size: int) -> Floats:
        """Return shape (size, parameters)."""
        values = self.sample(rng, size)
        values[:, : design.n_regression] = self.regression_parameters(values, design.n_regression)
        return np.array([self.effects.natural(row) for row in values])

    def compile_others(self) -> Callable[[Floats], tuple[float, Floats]] | None:
        """Return the log density and gradient, by the coordinates, of the priors that need PyMC."""
        others = [r for r in self.replacements if not r.is_built_in]
        if not others:
            return None
        import pymc as pm
        import pytensor.tensor as pt

        values = pt.vector("coordinates")
        total: Tensor = sum(pm.logp(r.variable(), values[r.positions]).sum() for r in others)
        gradient = pt.grad(total, values, disconnected_inputs="ignore")
        function, lock = pm.pytensorf.compile([values], [total, gradient]), threading.Lock()

        def evaluate(coordinates: Floats) -> tuple[float, Floats]:
            with lock:  # a PyTensor function keeps its inputs and outputs in itself
                value, slopes = function(coordinates)
                return float(value), slopes.copy()

        return evaluate


def _positions(design: Design, key: str, keys: Collection[str]) -> list[int]:
    """Find a key's coordinates. One for a row, among `keys`, wins over one for its variable."""
    own = [i for i, (_, row) in enumerate(design.coordinates) if row == key]
    whole = [i for i, (name, _) in enumerate(design.coordinates) if name == key]
    if not own and not whole:
        names = dict.fromkeys(name for pair in design.coordinates for name in pair)
        raise SpecificationError(f"No parameter {key!r} takes a prior. {suggest(key, names)}")
    return own or [i for i in whole if design.coordinates[i][1] not in keys]


def _replace(replacement: Replacement, coordinates: list[Coordinate]) -> Replacement:
    """Put a user's prior among the `coordinates`, cut to the values that they can take."""
    restate = built_in_coordinates if replacement.is_built_in else pymc_coordinates
    is_cut = False
    for i, new in zip(replacement.positions, restate(replacement), strict=True):
        old = coordinates[i]
        lower, upper = max(old.lower, new.lower), min(old.upper, new.upper)
        if lower >= upper:
            raise SpecificationError(
                f"The prior for {replacement.key!r} excludes every valid value."
            )
        is_cut |= (lower, upper) != (new.lower, new.upper)
        on_gaps = old.is_gap or replacement.key.startswith("re_support")
        coordinates[i] = new._replace(
            note=f"{replacement.prior} on gaps" if on_gaps else repr(replacement.prior),
            combination=old.combination if old.is_gap else None,
            is_gap=old.is_gap,
            lower=lower,
            upper=upper,
        )
    return replacement._replace(is_cut=is_cut)


def _fix(key: str, value: float, positions: list[int], coordinates: list[Coordinate]) -> None:
    for i in positions:
        old = coordinates[i]
        if old.is_gap:
            raise SpecificationError(f"{key!r} is tied to its neighbours, so it cannot be fixed.")
        if not old.lower < value < old.upper:
            raise SpecificationError(
                f"{key!r} must be in ({old.lower:g}, {old.upper:g}), so it cannot be {value:g}."
            )
        coordinates[i] = Coordinate("Fixed", value, 0.0, f"fixed at {value:g}")
        for j, other in enumerate(coordinates):
            if other.smoothed_by == i:
                coordinates[j] = other._replace(b=other.sd(value), smoothed_by=-1, slab=0.0)


def _centring(design: Design, replaced: list[int]) -> tuple[Floats, Floats, Floats]:
    found = [each for cause in design.causes.values() for each in cause.centring()]
    matrices = np.zeros((3, len(found), design.n_regression))
    for i, (coefficient, mean, shifts) in enumerate(found):
        # A user's prior is for the parameter itself.
        if not any(abs(shifts.get(j, 0)) > 1e-9 for j in replaced):
            for matrix, weights in zip(matrices, ({coefficient: 1.0}, mean, shifts), strict=True):
                matrix[i, list(weights)] = list(weights.values())
    return matrices[0], matrices[1], matrices[2]
