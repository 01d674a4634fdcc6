"""A user's prior: checking it, and restating it for the coordinates that it replaces."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .._errors import SpecificationError, suggest
from .._spec.prior import Prior
from .._terms.parameters import Coordinate
from .._typing import Ints, Tensor

# These need no PyMC, and so no wait for it to import and compile.
_BUILT_IN = {"Normal": {"mu", "sigma"}, "LogNormal": {"mu", "sigma"}, "HalfNormal": {"sigma"}}


class Replacement(NamedTuple):
    key: str
    positions: Ints  # of its coordinates
    prior: Prior
    is_scalar: bool
    is_cut: bool = False  # it reaches past the values that its parameters can take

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


def built_in_coordinates(replacement: Replacement) -> list[Coordinate]:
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


def pymc_coordinates(replacement: Replacement) -> list[Coordinate]:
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


def read_priors(given: Mapping[str, Any]) -> dict[str, Prior | float]:
    priors: dict[str, Prior | float] = {}
    for key, prior in given.items():
        is_number = isinstance(prior, int | float | np.number) and not isinstance(prior, bool)
        if not isinstance(prior, Prior) and not (is_number and np.isfinite(prior)):
            raise SpecificationError(
                f"The prior for {key!r} must be a pmjoint.Prior, or a number that fixes it."
            )
        priors[key] = prior if isinstance(prior, Prior) else float(prior)
    return priors
