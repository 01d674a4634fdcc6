"""The default priors as PyMC distributions, and transforms under which NUTS meets no funnel.

Each variable keeps its own name and prior. Only the space in which it is sampled is changed, by
a transform that reads the distribution's arguments, so `pm.do` and prior draws are not affected.
"""

from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import Interval, Transform

from .._model import serial
from .._model.serial import longest_run
from .._typing import Floats, Tensor


class Standardisation(NamedTuple):
    """From standard normal z to a variable's departure from its prior mean. See `Whitening`."""

    origin: Floats  # (size,)
    matrix: Floats  # (size, size)
    parents: Floats  # (size, scales): 1 where a smoothing scale shrinks an axis
    precision: Floats  # (size,): the data's, along each shrunk axis
    score: Floats  # (size,): that times the data's estimate
    unit: Floats  # (size,): of each shrunk axis


class Standardised(Transform):
    """Measures a normal vector from its posterior mode, given any smoothing scales."""

    name = "standardised"
    ndim_supp = 1

    def __init__(self, standardisation: Standardisation) -> None:
        self.standardisation = standardisation

    def centre_and_sd(self, arguments: tuple[Tensor, ...]) -> tuple[Any, Any]:
        """Return the conditional mean and sd along each axis."""
        _, _, parents, precision, score, unit = self.standardisation
        if not parents.size:
            return np.zeros(len(unit)), np.ones(len(unit))
        prior = (parents * arguments[1].ravel() ** -2).sum(axis=1) * unit**2
        variance = 1 / (precision + prior + (1 - parents.sum(axis=1)))
        return score * variance, pt.sqrt(variance)

    def place(self, z: Tensor, arguments: tuple[Tensor, ...]) -> Tensor:
        origin, matrix, *_ = self.standardisation
        centre, sd = self.centre_and_sd(arguments)
        return arguments[0] + origin + product(matrix, centre + z * sd)

    # A distribution's inputs are its size, and then its arguments.
    def backward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        return self.place(value, inputs[1:])

    def forward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        origin, matrix, *_ = self.standardisation
        centre, sd = self.centre_and_sd(inputs[1:])
        return (product(np.linalg.inv(matrix), value - inputs[1] - origin) - centre) / sd

    def log_jac_det(self, value: Tensor, *inputs: Tensor) -> Tensor:
        constant = np.linalg.slogdet(self.standardisation.matrix)[1]
        return constant + pt.log(self.centre_and_sd(inputs[1:])[1]).sum()


def product(matrix: Floats, vector: Tensor) -> Tensor:
    """Multiply by a small matrix. This compiles sooner than a call to BLAS."""
    return (matrix * vector).sum(axis=1)


def normal_prior(
    name: str,
    label: str,
    mean: Tensor,
    mixing: Floats,
    sds: Floats,
    scales: Tensor | None,
    standardisation: Standardisation,
    dims: str | None,
) -> Tensor:
    """Create x, for which `mixing` (x - mean) are independent normals.

    Their sds are `sds`, or the smoothing `scales` that `standardisation.parents` picks. `label`
    is the name under which the distribution prints.
    """
    parents, transform = standardisation.parents, Standardised(standardisation)

    def sd(arguments: tuple[Tensor, ...]) -> Any:
        if scales is None:
            return sds
        return sds * (1 - parents.sum(axis=1)) + product(parents, arguments[1].ravel())

    def draw(*arguments: Tensor) -> Tensor:
        z = pm.Normal.dist(shape=len(sds))
        return arguments[0] + product(np.linalg.inv(mixing), z * sd(arguments))

    def logp(value: Tensor, *arguments: Tensor) -> Tensor:
        scores = product(mixing, value - arguments[0]) / sd(arguments)
        constant = np.linalg.slogdet(mixing)[1] - len(sds) * np.log(2 * np.pi) / 2
        return constant - (scores**2 / 2 + pt.log(sd(arguments))).sum()

    arguments = [pt.specify_shape(pt.as_tensor(mean), len(sds))] + (
        [] if scales is None else [scales]
    )
    more = "" if scales is None else ",(s)" if scales.ndim else ",()"
    return pm.CustomDist(
        name,
        *arguments,
        dist=draw,
        logp=logp,
        support_point=lambda rv, size, *given: transform.place(pt.zeros(len(sds)), given),
        signature=f"(k){more}->(k)",
        class_name=label,
        default_transform=transform,
        dims=dims,
    )


def correlation_prior(name: str, a: Floats, dims: str | None) -> Tensor:
    """Create partial correlations that are Beta(a, a) on (-1, 1), as those of an LKJ matrix are."""
    return pm.CustomDist(
        name,
        pt.as_tensor(a),
        dist=lambda a, size: 2 * pm.Beta.dist(a, a, size=size) - 1,
        logp=lambda value, a: pm.logp(pm.Beta.dist(a, a), (value + 1) / 2) - np.log(2),
        support_point=lambda rv, size, a: pt.zeros_like(rv),
        class_name="LKJ",
        default_transform=Interval(-1, 1),
        dims=dims,
    )


class PartlyCentred(Transform):
    """Measures each subject's b from its mode, and lets the part that its prior sets follow D.

    With L the Cholesky factor of D and R that at the mode, b = (R W + L (I - W)) (m + B z). W is
    diagonal, and holds the data's share in each axis. So b is centred where the data pin it down,
    and non-centred where they do not. The inputs are those of `pm.MvNormal`.

    The data pin down only the sum of a marker's mean and its subjects' mean effect. So the few
    directions of z that follow the coefficients are far wider than the rest, and are stretched.
    """

    name = "partlycentred"  # PyMC cuts a value's name at the last underscore
    ndim_supp = 1

    def __init__(self, root: Floats, means: Floats, covariances: Floats, moves: Floats) -> None:
        """`means` (subjects, q) and `covariances` describe b given the data, and `root` is R.

        `moves` (subjects, q, any) are the means' changes for an sd along each axis of the rest.
        """
        self.root, inverse = root, np.linalg.inv(root)
        self.mean, self.basis = (
            means @ inverse.T,
            np.linalg.cholesky(inverse @ covariances @ inverse.T),
        )
        self.prior_share = np.minimum((self.basis**2).sum(axis=2), 1)
        in_z = np.linalg.solve(self.basis, inverse @ moves).reshape(means.size, -1)
        self.axes, sizes, _ = np.linalg.svd(in_z, full_matrices=False)
        self.widths = np.sqrt(1 + sizes**2)

    def stretch(self, z: Any, power: float) -> Any:
        """Multiply flattened z by its widths, to a power, with NumPy or PyTensor."""
        return z + ((z @ self.axes) * (self.widths**power - 1)) @ self.axes.T

    def backward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        z = self.stretch(value.ravel(), 1).reshape(self.mean.shape)
        standard = self.mean + (self.basis * z[:, None, :]).sum(axis=2)
        change = pt.linalg.cholesky(inputs[-1].reshape(self.root.shape)) - self.root
        return standard @ self.root.T + (standard * self.prior_share) @ change.T

    def forward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        change = pt.linalg.cholesky(inputs[-1].reshape(self.root.shape)) - self.root
        standard = pt.linalg.solve(self.root + change * self.prior_share[:, None], value, b_ndim=1)
        z = (np.linalg.inv(self.basis) * (standard - self.mean)[:, None, :]).sum(axis=2)
        return self.stretch(z.ravel(), -1).reshape(self.mean.shape)

    def log_jac_det(self, value: Tensor, *inputs: Tensor) -> Tensor:
        fixed = np.diag(self.root)
        change = pt.diagonal(pt.linalg.cholesky(inputs[-1].reshape(self.root.shape))) - fixed
        constant = np.log(np.diagonal(self.basis, axis1=1, axis2=2)).sum(axis=1)
        constant += np.log(self.widths).sum() / len(constant)
        return constant + pt.log(fixed + change * self.prior_share).sum(axis=1)


def serial_normal(
    name: str, u: Tensor, sigma: Tensor, length: Tensor, gaps: Floats, **options: Any
) -> Tensor:
    """Create values around u whose residuals have the correlation exp(-gap / `length`)."""

    def draw(u: Tensor, sigma: Tensor, length: Tensor, size: Tensor) -> Tensor:
        rho, sd = serial.innovation(pt, gaps, sigma, length)
        return u + serial.accumulate(pt, rho, pm.Normal.dist(0, sd), longest_run(gaps))

    def logp(y: Tensor, u: Tensor, sigma: Tensor, length: Tensor) -> Tensor:
        return serial_log_density(y - u, sigma, length, gaps).sum()

    return pm.CustomDist(
        name,
        u,
        sigma,
        length,
        dist=draw,
        logp=logp,
        signature="(n),(),()->(n)",
        class_name="SerialNormal",
        **options,
    )


def serial_log_density(residuals: Tensor, sigma: Tensor, length: Tensor, gaps: Floats) -> Tensor:
    """Return each residual's log density given the one before, along the first axis."""
    rho, sd = serial.innovation(pt, gaps, sigma, length)
    return pm.logp(pm.Normal.dist(rho * pt.roll(residuals, 1, axis=0), sd), residuals)
