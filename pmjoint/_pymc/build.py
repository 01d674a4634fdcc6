"""Puts a joint model together as a PyMC model, in either formulation."""

import json
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pymc as pm

from .._errors import SpecificationError, choose, few
from .._inference.bound import BoundModel
from .._inference.laplace import Laplace
from .._inference.plan import Plan
from .._inference.posterior import record_plan
from .._model.design import Design
from .._model.effects.normal import correlation_matrix
from .._model.priors import Priors
from .._quadrature.rules import (
    FINE_TIME_NODES,
    Integration,
    QuasiMonteCarlo,
    encode,
    for_any_integrand,
)
from .._threads import CORES
from .._typing import Ints, Tensor
from .conditional import Conditional
from .distributions import PartlyCentred
from .marginal import Extra, Marginal, covariance, traced
from .ops import AdaptiveNodes, MarginalLogLikelihood
from .parameters import ParameterBuilder, Parameters, dimension, unused

MAX_CELLS = 200_000_000  # rows times nodes, in the PyTensor quadrature
LOG_LIKELIHOOD = "log_likelihood_by_subject"


@dataclass(frozen=True, eq=False)
class Built:
    """What `build` added to a PyMC model."""

    root: pm.Model
    prefix: str  # of its variables and dimensions
    key: int  # also among the model's data, so its copies and draws can be traced to it
    record: dict[str, Any]  # as in `Posterior`
    names: frozenset[str]  # of all its variables
    rule: Integration
    conditional: Conditional
    extra: Extra | None


def build(
    model: BoundModel,
    formulation: str,
    integration: Integration | None,
    quadrature: str | None,
    given: Mapping[str, Any],
    extra: Extra | None,
    name: str,
) -> Built:
    """See `JointModel.build`."""
    choose(dict.fromkeys(["kernel", "pytensor"]), quadrature or "kernel", "quadrature")
    if extra is not None and quadrature == "kernel" and formulation != "sampled":
        raise SpecificationError("The kernel cannot hold `extra=`. Use quadrature='pytensor'.")
    if quadrature == "pytensor" and formulation == "auto":
        formulation = "marginal"
    design = model.design
    _refuse_baseline_rows(design, given)
    _refuse_rows_of_given_effects(design, given, model.given_priors)
    extra = extra and traced(extra, len(model.study), design.effects.q)
    priors = Priors.resolve(design, model.given_priors, list(given))
    plan = Plan.make(model.records, priors, formulation, integration, CORES)
    rule = plan.laplace.reference.integration
    if extra is not None and integration is None:
        rule = for_any_integrand(rule, design.effects.q)
    in_pytensor = quadrature == "pytensor" or (extra is not None and not plan.is_sampled)
    if in_pytensor and not plan.is_sampled:
        _refuse_large_graph(model, rule, plan.quadrature.likelihood.rank)

    with pm.Model(name=name) as inner:
        before = set(inner.root.named_vars)
        if taken := [n for n in design.layout.variables if inner.name_for(n) in before]:
            raise SpecificationError(f"The PyMC model already has {few(taken)}. Give `name=`.")
        key = secrets.randbits(31)
        pm.Data("build_key", np.array(key))
        params = ParameterBuilder(design, plan.laplace, given).build()
        conditional = Conditional(model.records, params, rule.time_nodes or FINE_TIME_NODES)
        if plan.is_sampled:
            _add_sampled(model, plan.laplace, conditional, rule, in_pytensor, extra)
        elif in_pytensor:
            terms, dims = Marginal(model, conditional, rule).log_likelihood(extra), _subjects(model)
            if extra is not None:
                pm.Deterministic(LOG_LIKELIHOOD, terms, dims=dims)
            pm.Potential("marginal", terms, dims=dims)
        else:
            pm.Potential("marginal", _by_kernel(model, params, rule, entry_only=False))
    record = record_plan(plan) | {
        "integration": json.dumps(encode(rule)),
        "given": json.dumps(list(given)),
    }
    names = frozenset(inner.root.named_vars) - before
    return Built(inner.root, inner.name_for(""), key, record, names, rule, conditional, extra)


def _add_sampled(
    model: BoundModel,
    laplace: Laplace,
    conditional: Conditional,
    rule: Integration,
    in_pytensor: bool,
    extra: Extra | None,
) -> None:
    design, subjects, histories = model.design, _subjects(model), conditional.histories
    b = pm.MvNormal(
        "re",
        np.zeros(design.effects.q),
        covariance(design, conditional.params),
        dims=(subjects, dimension("effect", design.effects.labels)),
        default_transform=_partly_centred(model, laplace, rule, conditional.units(histories)),
    )
    by_unit = b[conditional.units(histories)]
    terms, name = conditional.events(histories, by_unit), "events"
    if model.records.is_mixture:
        # Classes are summed over, so a subject's values and events make one term.
        terms, name = terms + conditional.markers(histories, by_unit), "classes"
    for marker in design.markers.values():
        if marker.state["count"] and not model.records.is_mixture:
            conditional.observe(marker, b)
    pm.Potential(unused(name), conditional.by_subject(histories, terms), dims=subjects)
    if model.records.is_truncated and in_pytensor:
        pm.Potential(unused("entry"), -Marginal(model, conditional, rule).log_entry())
    elif model.records.is_truncated:
        pm.Potential(unused("entry"), _by_kernel(model, conditional.params, rule, entry_only=True))
    if extra is not None:
        pm.Potential(unused("extra"), extra(b), dims=subjects)


def _partly_centred(
    model: BoundModel, laplace: Laplace, rule: Integration, subject: Ints
) -> PartlyCentred:
    """Describe each subject's b at the mode, by the kernel's curvature for its first history."""
    q, params = model.design.effects.q, laplace.params
    op = AdaptiveNodes(model, replace(QuasiMonteCarlo(64), time_nodes=rule.time_nodes), False)
    first = np.searchsorted(subject, np.arange(len(model.study)))
    b = op.compute(params)[0][first, :64]
    means = b.mean(axis=1)
    centred = b - means[:, None]
    # How the means move with the markers' coefficients, for a posterior sd along each axis.
    coef = np.concatenate(
        [np.empty(0, np.intp), *(p.coef for p in model.design.sources.predictors.values())]
    )
    variances, axes = np.linalg.eigh(laplace.covariance[np.ix_(coef, coef)])
    moves = np.zeros((*means.shape, len(coef)))
    for j, axis in enumerate((axes * np.sqrt(np.maximum(variances, 0))).T):
        moved = params.copy()
        moved[coef] += axis
        moves[..., j] = op.compute(moved)[0][first, :64].mean(axis=1) - means
    spread = np.r_[params, 0.0][model.design.effects.covariance_index(len(params))]
    root = spread[:q, None] * np.linalg.cholesky(correlation_matrix(np, q, spread[q:]))
    return PartlyCentred(root, means, centred.mT @ centred / 64, moves)


def _by_kernel(
    model: BoundModel, params: Parameters, rule: Integration, entry_only: bool
) -> Tensor:
    vector = params.take(range(len(model.design.layout.rows)))
    return MarginalLogLikelihood(model, rule, entry_only)(vector)[0]


def _subjects(model: BoundModel) -> str:
    return dimension("subject", model.study.ids.tolist())


def _refuse_baseline_rows(design: Design, given: Mapping[str, Any]) -> None:
    for cause in design.causes.values():
        rows = {design.layout.rows[i] for i in cause.baseline_index[:, :-1].ravel()}
        if cause.baseline.default_knots and (chosen := rows & set(given)):
            raise SpecificationError(
                f"{few(sorted(chosen))} is smoothed with its neighbours. Give the whole baseline."
            )


def _refuse_rows_of_given_effects(
    design: Design, given: Mapping[str, Any], priors: Mapping[str, Any]
) -> None:
    for variable, row in design.coordinates[design.n_regression :]:
        if variable in given and (row in given or row in priors):
            raise SpecificationError(
                f"{variable!r} is given as a whole, so {row!r} cannot be set apart. Put its value "
                "in what you give, or give each row."
            )


def _refuse_large_graph(model: BoundModel, rule: Integration, rank: int) -> None:
    design, q = model.design, model.design.effects.q
    rows = sum(m.state["count"] for m in design.markers.values())
    rows += len(model.study) * len(design.causes) * (rule.time_nodes or FINE_TIME_NODES)
    nodes = rule.spanning(q, rank).size(q, q) if design.effects.is_continuous else 1
    if rows * nodes > MAX_CELLS:
        raise SpecificationError(
            f"The PyTensor quadrature would hold {rows * nodes:,} numbers, and the limit is "
            f"{MAX_CELLS:,}. Use formulation='sampled', or give a coarser `integration=`."
        )
