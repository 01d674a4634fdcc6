"""Puts users' priors in place of the defaults."""

import inspect
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from .._design import Design
from .._errors import SpecificationError, suggest
from .._spec import Prior
from .._terms.effects import Effects
from .._terms.parameters import Coordinate
from .._typing import Floats, Ints, Tensor

# These need no PyMC, and so no wait for it to import and compile.
_BUILT_IN = {"Normal": {"mu", "sigma"}, "LogNormal": {"mu", "sigma"}, "HalfNormal": {"sigma"}}


class Replacement(NamedTuple):
    key: str
    positions: Ints  # of its coordinates
    prior: Prior
    is_scalar: bool

    @property
    def is_built_in(self) -> bool:
        known = _BUILT_IN.get(self.prior.distribution)
        return known is not None and set(self.prior.arguments) <= known

    def distribution(self) -> Any:
        """Look the distribution up in PyMC. Only such a class is ever called."""
        import pymc as pm

        classes = {
            name: value
            for name, value in vars(pm.distributions).items()
            if isinstance(value, type) and issubclass(value, pm.distributions.Continuous)
        }
        if self.prior.distribution not in classes:
            raise SpecificationError(
                f"PyMC has no continuous distribution {self.prior.distribution!r}. "
                + suggest(self.prior.distribution, classes)
            )
        return classes[self.prior.distribution]

    def variable(self) -> Tensor:
        make = self.distribution().dist
        # PyMC passes over an argument that it does not know.
        known = [name for name in inspect.signature(make).parameters if "args" not in name]
        try:
            for name in self.prior.arguments.keys() - known:
                raise ValueError(f"it has no argument {name!r}. {suggest(name, known)}")
            return make(**self.prior.arguments, shape=len(self.positions))
        except (TypeError, ValueError, NotImplementedError) as error:
            raise SpecificationError(f"The prior for {self.key!r} is not valid: {error}") from None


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
    defaults: list[Coordinate]
    effects: Effects  # maps the last coordinates to the parameters of the effects
    adjustable: Ints  # coordinates whose prior is a default, and is not there to smooth
    weights: Floats  # the power to which each default is raised; below 1, it is wider
    centring: tuple[Floats, Floats, Floats]  # each `Centring`'s parts, as rows (any, head)

    @classmethod
    def resolve(cls, design: Design, given: Mapping[str, Prior]) -> Self:
        effects = design.effects
        if any(name in given for pair in design.coordinates[design.head :] for name in pair):
            effects = replace(effects, scales=effects.scales.in_users_units())
        defaults = design.priors() + effects.priors()
        coordinates, replacements = list(defaults), []
        for key, prior in given.items():
            if not isinstance(prior, Prior):
                raise SpecificationError(f"The prior for {key!r} must be a pmjoint.Prior.")
            # A prior for one row wins over one for its whole variable.
            own = [i for i, (_, row) in enumerate(design.coordinates) if row == key]
            whole = [i for i, (name, _) in enumerate(design.coordinates) if name == key]
            if not own and not whole:
                names = dict.fromkeys(name for pair in design.coordinates for name in pair)
                raise SpecificationError(
                    f"No parameter {key!r} takes a prior. {suggest(key, names)}"
                )
            if joint := effects.joint_prior(key, prior):
                for i, coordinate in zip(whole, joint, strict=True):
                    if design.coordinates[i][1] not in given:
                        coordinates[i] = coordinate
                continue
            positions = own or [i for i in whole if design.coordinates[i][1] not in given]
            if positions:
                replacements.append(Replacement(key, np.array(positions), prior, bool(own)))
        for replacement in replacements:
            stated = _built_in(replacement) if replacement.is_built_in else _from_pymc(replacement)
            for i, new in zip(replacement.positions, stated, strict=True):
                old = coordinates[i]
                lower, upper = max(old.lower, new.lower), min(old.upper, new.upper)
                if lower >= upper:
                    raise SpecificationError(
                        f"The prior for {replacement.key!r} excludes every valid value."
                    )
                note = repr(replacement.prior) + " on gaps" * (
                    old.fixed or "re_support" in replacement.key
                )
                combination = old.combination if old.fixed else None
                coordinates[i] = new._replace(
                    note=note, combination=combination, lower=lower, upper=upper
                )
        smoothing = {c.smoothed_by for c in defaults}
        adjustable = [
            i
            for i, (c, default) in enumerate(zip(coordinates, defaults, strict=True))
            if c is default and c.smoothed_by < 0 and i not in smoothing
        ]
        weights = np.ones(len(defaults))
        centring = _centring(design, [i for each in replacements for i in each.positions])
        return cls(
            coordinates,
            replacements,
            defaults,
            effects,
            np.array(adjustable, int),
            weights,
            centring,
        )

    def widened(self, weights: Floats) -> Self:
        coordinates = list(self.coordinates)
        for i in self.adjustable:
            c, weight = self.defaults[i], weights[i]
            if c.distribution == "Beta":
                coordinates[i] = c._replace(a=1 + weight * (c.a - 1), b=1 + weight * (c.b - 1))
            else:
                coordinates[i] = c._replace(b=c.b / np.sqrt(weight))
        return replace(self, coordinates=coordinates, weights=weights)

    def head_coordinates(self, params: Floats) -> Floats:
        """Turn the parameters before those of the effects, shape (..., head), into coordinates."""
        return (params + self.centring_shift(params)) @ mixing(
            self.coordinates[: params.shape[-1]]
        ).T

    def head_parameters(self, coordinates: Any, head: int) -> Any:
        """Undo `head_coordinates`, with NumPy or PyTensor."""
        params = coordinates[..., :head] @ unmixing(self.coordinates[:head]).T
        return params - self.centring_shift(params) if len(self.centring[0]) else params

    def centring_shift(self, params: Any) -> Any:
        coefficient, mean, shifts = self.centring
        return ((params @ coefficient.T) * (params @ mean.T)) @ shifts

    def coordinates_of(self, params: Floats) -> Floats:
        """Turn parameters (draws, parameters) into coordinates (draws, coordinates)."""
        tail = self.effects.coordinates_of(params)
        head = len(self.coordinates) - tail.shape[1]
        return np.hstack([self.head_coordinates(params[:, :head]), tail])

    def describe(self, design: Design) -> list[tuple[str, str]]:
        """List each variable's priors. A row is named only where it differs from the rest."""
        named = {r.key for r in self.replacements}
        notes: dict[str, dict[str, None]] = {}
        for (variable, row), c in zip(design.coordinates, self.coordinates, strict=True):
            arguments = f"{c.b:.3g}" if c.distribution == "HalfNormal" else f"{c.a:.3g}, {c.b:.3g}"
            key = variable if c.note and row not in named else row
            notes.setdefault(key, {})[c.note or f"{c.distribution}({arguments})"] = None
        return [(key, "; ".join(texts)) for key, texts in notes.items()]

    def sample(self, rng: np.random.Generator, size: int) -> Floats:
        """Draw the coordinates, shape (size, coordinates)."""
        from scipy.stats import truncnorm

        values = np.empty((size, len(self.coordinates)))
        for i, c in enumerate(self.coordinates):
            if c.distribution == "Beta":
                values[:, i] = c.lower + (c.upper - c.lower) * rng.beta(c.a, c.b, size)
            elif c.distribution != "PyMC":
                bounds, is_log = np.array([c.lower, c.upper]), c.distribution == "LogNormal"
                bounds = np.log(bounds + 1e-300) if is_log else bounds
                drawn = truncnorm.rvs(*(bounds - c.a) / c.b, c.a, c.b, size, random_state=rng)
                values[:, i] = np.exp(drawn) if is_log else drawn
        for replacement in (r for r in self.replacements if not r.is_built_in):
            import pymc as pm

            drawn = pm.draw(replacement.variable(), 20 * size, random_seed=rng)
            for i, column in zip(replacement.positions, drawn.T, strict=True):
                c = self.coordinates[i]
                values[:, i] = np.resize(column[(column > c.lower) & (column < c.upper)], size)
        for i, c in enumerate(self.coordinates):
            values[:, i] *= values[:, c.smoothed_by] if c.smoothed_by >= 0 else 1
        return values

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


def _centring(design: Design, replaced: list[int]) -> tuple[Floats, Floats, Floats]:
    found = [each for cause in design.causes.values() for each in cause.centring()]
    matrices = np.zeros((3, len(found), design.head))
    for i, (coefficient, mean, shifts) in enumerate(found):
        # A user's prior is for the parameter itself.
        if not any(abs(shifts.get(j, 0)) > 1e-9 for j in replaced):
            for matrix, weights in zip(matrices, ({coefficient: 1.0}, mean, shifts), strict=True):
                matrix[i, list(weights)] = list(weights.values())
    return matrices[0], matrices[1], matrices[2]


def _built_in(replacement: Replacement) -> list[Coordinate]:
    name, arguments = replacement.prior.distribution, replacement.prior.arguments
    size = len(replacement.positions)
    mu, sigma = np.asarray(arguments.get("mu", 0.0)), np.asarray(arguments.get("sigma", 1.0))
    if (
        {mu.shape, sigma.shape} - {(), (size,)}
        or sigma.min() <= 0
        or np.isinf([mu.sum(), sigma.sum()]).any()
    ):
        raise SpecificationError(
            f"The prior for {replacement.key!r} needs finite arguments of length 1 or {size}, "
            "and sigma above 0."
        )
    lower = -np.inf if name == "Normal" else 0.0
    return [
        Coordinate(name, a, b, lower=lower) for a, b, _ in np.broadcast(mu, sigma, np.empty(size))
    ]


def _from_pymc(replacement: Replacement) -> list[Coordinate]:
    """Find a PyMC prior's bounds, and a point within them, which goes in `a`."""
    import pymc as pm
    from pymc.distributions.distribution import support_point
    from pymc.logprob.utils import ParameterValueError

    variable, size = replacement.variable(), len(replacement.positions)
    scratch = pm.Model(model=None)
    transform = scratch.rvs_to_transforms[scratch.register_rv(variable, "prior")]
    if getattr(transform, "ndim_supp", 0):
        raise SpecificationError(
            f"The prior for {replacement.key!r} must not tie its values together."
        )
    ends = [np.full(size, end) for end in (-np.inf, np.inf)]
    try:
        with np.errstate(all="ignore"):
            point = support_point(variable).eval(mode="FAST_COMPILE")
            pm.logp(variable, point).eval(mode="FAST_COMPILE")
            if transform is not None:
                inputs = variable.owner.inputs
                ends = [
                    transform.backward(np.sign(e) * 800, *inputs).eval(mode="FAST_COMPILE")
                    for e in ends
                ]
    except (ParameterValueError, ValueError) as error:
        reason = str(error).splitlines()[0]
        raise SpecificationError(
            f"The prior for {replacement.key!r} is not valid: {reason}"
        ) from None
    lower, upper = np.sort(ends, axis=0)
    return [
        Coordinate("PyMC", a, np.inf, lower=x, upper=y)
        for a, x, y in zip(point, lower, upper, strict=True)
    ]
