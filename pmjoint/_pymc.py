"""Both formulations as plain PyMC models. Only this module and users' priors need PyMC."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numba
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import Interval
from pytensor.gradient import DisconnectedType
from pytensor.graph import Apply, Op
from pytensor.link.numba.dispatch.basic import numba_funcify

from ._core import layout as slots
from ._core.blocks import ragged
from ._core.terms import Rows
from ._design import Design
from ._inference.plan import Plan
from ._inference.priors import Priors, Replacement
from ._integration import Integration
from ._likelihood import Records
from ._terms.effects import NormalEffects
from ._terms.families import Normal
from ._terms.marker import MarkerModel
from ._terms.measurement import Values
from ._typing import Floats, Ints, Tensor

if TYPE_CHECKING:
    from ._model import JointModel


class MarginalLogLikelihood(Op):
    """The kernel as a PyTensor Op: from the parameters to the total and its gradient."""

    def __init__(self, model: "JointModel", integration: Integration, entry_only: bool) -> None:
        self.arguments = model, integration, entry_only

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.arguments  # packed rows hold addresses in this process

    @cached_property
    def evaluate(self) -> Callable[[Floats], tuple[float, Floats]]:
        model, integration, entry_only = self.arguments
        likelihood = model._likelihood(integration.time_nodes)
        rule = likelihood.rule(integration)
        return partial(likelihood.gradient, rule=rule, cores=1, entry_only=entry_only)

    def make_node(self, params: Tensor) -> Apply:  # type: ignore[override]
        return Apply(self, [params], [pt.dscalar(), params.type()])

    def compute(self, params: Floats) -> tuple[Floats, Floats]:
        with np.errstate(all="ignore"):
            total, gradient = self.evaluate(np.array(params, float))
        return np.array(total), gradient

    def perform(self, node: Any, inputs: Any, outputs: Any) -> None:
        outputs[0][0], outputs[1][0] = self.compute(inputs[0])

    def infer_shape(self, node: Any, shapes: Any) -> list[Any]:
        return [(), shapes[0]]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Tensor]:
        if not isinstance(cotangents[1].type, DisconnectedType):
            raise NotImplementedError("The marginal likelihood has no second derivatives.")
        return [cotangents[0] * outputs[1]]


@numba_funcify.register(MarginalLogLikelihood)
def _compile_op(op: MarginalLogLikelihood, **_: Any) -> Any:
    # The kernel is compiled already and releases the GIL, so a call back costs little.
    def compute(params: Floats) -> tuple[Floats, Floats]:
        return op.compute(params)

    scalar, vector = (numba.types.Array(numba.float64, ndim, "C") for ndim in (0, 1))

    @numba.njit
    def call(params: Floats) -> tuple[Floats, Floats]:
        with numba.objmode(total=scalar, gradient=vector):
            total, gradient = compute(params)
        return total, gradient

    return call


def build(model: "JointModel", plan: Plan) -> pm.Model:
    design, records, integration = model._design, model._records, plan.laplace.reference.integration
    variables = design.layout.variables.values()
    with pm.Model(coords={v.dim: list(v.labels) for v in variables if v.dim}) as built:
        start = plan.space.at(plan.whitening.x(np.zeros(plan.space.size))).rows[0]
        coordinates, head = _coordinates(design, plan.space.priors, start), design.head
        params = pt.concatenate(
            [
                model._priors.head_parameters(coordinates, head),
                model._priors.effects.symbolic(pt, coordinates[head:]),
            ]
        )
        for name, positions, dim, _ in variables:
            if name not in built.named_vars:
                pm.Deterministic(name, params[positions if dim else positions[0]], dims=dim)
        if not plan.is_sampled:
            pm.Potential("marginal", MarginalLogLikelihood(model, integration, False)(params)[0])  # type: ignore[index]
            return built
        assert isinstance(model._priors.effects, NormalEffects)
        built.add_coord("subject", records.cohort.ids.tolist())
        root = pt.linalg.cholesky(model._priors.effects.symbolic_covariance(pt, coordinates[head:]))
        effects = _random_effects(records, params, root)
        factors = pt.concatenate([params, [1.0], pt.log(pt.abs(params) + 1e-300)])
        for name, marker in design.markers.items():
            _observe(records, marker, records.values[name], params, factors, effects)
        pm.Potential(_unused("events"), _events(records, plan.setting.time_nodes, factors, effects))
        if records.is_truncated:
            pm.Potential(
                _unused("entry"),
                MarginalLogLikelihood(model, integration, True)(params)[0],  # type: ignore[index]
            )
    return built


def _unused(name: str) -> str:
    """Keep clear of the markers' names."""
    return _unused(f"{name}_") if name in pm.modelcontext(None).named_vars else name


def _coordinates(design: Design, priors: Priors, start: Floats) -> Tensor:
    """Create the free variables, and return the vector of coordinates that they make."""
    replaced = {i: r for r in priors.replacements for i in r.positions}
    groups: dict[tuple[str, str, bool], list[int]] = {}
    for i, ((owner, _), c) in enumerate(zip(design.coordinates, priors.coordinates, strict=True)):
        key = (replaced[i].key, "user") if i in replaced else (owner, c.distribution)
        groups.setdefault((*key, c.smoothed_by >= 0), []).append(i)
    parts: list[Tensor] = []
    order: list[int] = []
    # Smoothed coefficients come last, after their scales.
    for (name, kind, smoothed), members in sorted(groups.items(), key=lambda item: item[0][2]):
        chosen = [priors.coordinates[i] for i in members]
        a, b, lower, upper = np.array([(c.a, c.b, c.lower, c.upper) for c in chosen]).T
        variable = design.layout.variables.get(name)
        is_itself = (
            variable is not None
            and variable.positions.tolist() == members
            and name not in ("re_corr", "re_support")
            and not (name == "re_sd" and getattr(priors.effects, "is_rebased", False))
            and all(c.combination is None for c in chosen)
        )
        shape = {"dims": variable.dim} if variable and is_itself else {"shape": len(members)}
        is_scalar = shape == {"dims": None}
        if kind == "Normal":
            scale = (
                pt.concatenate(parts)[[order.index(c.smoothed_by) for c in chosen]]
                if smoothed
                else b
            )
            drawn = a + scale * pm.Normal(f"{name}_{'bends' if smoothed else 'z'}", shape=len(a))
        elif kind == "Beta":
            drawn = lower + (upper - lower) * pm.Beta(f"{name}_share", a, b)
        else:
            label = name if is_itself or variable is None else f"{name}_part"
            if kind == "user":
                bounds = [x[0] if is_scalar else x for x in (lower, upper, start[members])]
                drawn = _replacement(replaced[members[0]], label.replace("/", "_"), shape, *bounds)
            else:
                arguments = {"sigma": b} | ({"mu": a} if kind == "LogNormal" else {})
                drawn = getattr(pm, kind)(
                    label, **{k: v[0] if is_scalar else v for k, v in arguments.items()}, **shape
                )
        parts.append(pt.atleast_1d(drawn))
        order += members
    return pt.concatenate(parts)[np.argsort(order)]


def _replacement(
    replacement: Replacement,
    name: str,
    shape: dict[str, Any],
    lower: Floats,
    upper: Floats,
    start: Floats,
) -> Tensor:
    """Create a user's prior, cut to the values that its parameter can take."""
    ends = [end if np.isfinite(end).all() else None for end in (lower, upper)]
    options = {}
    if any(end is not None for end in ends):
        options = {"default_transform": Interval(bounds_fn=lambda *_: ends), "initval": start}
    return replacement.distribution()(name, **replacement.prior.arguments, **shape, **options)


def _random_effects(records: Records, params: Tensor, root: Tensor) -> Tensor:
    """Create `re` as mean + B z, given the normal markers alone. Then z has no funnel."""
    n, q = len(records.cohort), records.design.effects.q
    inverse = pt.linalg.solve_triangular(root, pt.eye(q), lower=True)
    precision, shift = (inverse.T @ inverse)[None] + np.zeros((n, 1, 1)), pt.zeros((n, q))
    for name, marker in records.design.markers.items():
        if not isinstance(marker.family, Normal):
            continue
        subject, time, y, *_ = records.values[name]
        rows, fixed = marker.design(records.cohort, subject, time), len(marker.coef)
        z = np.zeros((len(y), q))
        z[:, marker.effects] = rows[:, fixed:]
        products = np.zeros((n, q, q + fixed + 1))
        np.add.at(products, subject, z[:, :, None] * np.c_[z, rows[:, :fixed], y][:, None, :])
        variance = params[marker.own[0]] ** 2
        precision += products[..., :q] / variance
        shift += (
            products[..., -1] - (products[..., q:-1] * params[marker.coef]).sum(axis=-1)
        ) / variance
    factor, dims = pt.linalg.cholesky(precision), ("subject", "effect")
    whitened = pt.linalg.solve_triangular(factor, shift, lower=True, b_ndim=1) + pm.Flat(
        "re_z", dims=dims
    )
    effects = pm.Deterministic(
        "re", pt.linalg.solve_triangular(factor.mT, whitened, b_ndim=1), dims=dims
    )
    log_jacobian = -pt.log(pt.diagonal(factor, axis1=1, axis2=2)).sum()
    log_prior = (
        -0.5 * (((effects @ inverse.T) ** 2).sum() + n * q * np.log(2 * np.pi))
        - n * pt.log(pt.diagonal(root)).sum()
    )
    pm.Potential("re_prior", log_prior + log_jacobian)
    return effects


def _predictor(rows: Rows, subject: Ints, factors: Tensor, effects: Tensor) -> Tensor:
    total = pt.zeros(len(subject))
    for slot, (columns, first, second) in rows.matrices.items():
        value = (factors[first] * factors[second]) @ columns
        total += value if slot == slots.OFFSET else 0
        total += value * effects[subject, slot - slots.LOADING] if slot >= slots.LOADING else 0
    return total


def _observe(
    records: Records,
    marker: MarkerModel,
    values: Values,
    params: Tensor,
    factors: Tensor,
    effects: Tensor,
) -> None:
    rows = marker.trajectory(records.cohort, values.subject, values.time)
    u = _predictor(rows, values.subject, factors, effects) + values.offset
    a, b = marker.family.arguments(params, marker.own)
    if marker.spec.correlation:
        rho = pt.exp(-marker.gaps(records.cohort, values.subject, values.time) / b)
        u, a = u + rho * pt.roll(values.y - u, 1), a * pt.sqrt(1 - rho**2)
    marker.family.observe(pm, marker.name, u, values.y, values.n, a, b)


def _events(records: Records, time_nodes: int, factors: Tensor, effects: Tensor) -> Tensor:
    """Return each subject's log event term: every cause's survival, times the event's hazard."""
    n, breaks = len(records.cohort), records.breaks(time_nodes)
    units = records.histories(np.arange(n), breaks, time_nodes)
    total = pt.as_tensor(units.log_weight)
    for rows in records.event_rows(units, breaks, time_nodes):
        u = _predictor(rows, units.subject[rows.unit], factors, effects)
        weight = rows.terms[-1].column
        total = total[rows.unit].inc(weight * (-pt.exp(u) if rows.kind == slots.EXPOSURE else u))
    subject, step = ragged(np.bincount(units.subject))
    if not step.any():
        return total
    return pt.logsumexp(pt.full((n, step.max() + 1), -1e300)[subject, step].set(total), axis=1)
