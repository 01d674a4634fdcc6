"""The kernel as PyTensor Ops. It is compiled already, and releases the GIL, so they call back."""

from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import joblib
import numba
import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, disconnected_type
from pytensor.graph import Apply, Op
from pytensor.link.numba.dispatch.basic import register_funcify_and_cache_key

from .._inference.bound import BoundModel
from .._kernel.likelihood import Likelihood
from .._model.effects.base import Rule
from .._quadrature.nodes import Nodes
from .._quadrature.rules import Integration
from .._typing import Floats, Tensor


class KernelOp(Op):
    """From the parameters to two arrays. With `entry_only`, it is for the chance of entering."""

    ndims: tuple[int, int]
    twin: KernelOp  # the equal Op that compiled code calls, which this one keeps alive

    def __init__(self, model: BoundModel, integration: Integration, entry_only: bool) -> None:
        self.model, self.integration, self.entry_only = model, integration, entry_only

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model, self.integration, self.entry_only)

    @cached_property
    def likelihood(self) -> Likelihood:
        return self.model.likelihood(self.integration.time_nodes)

    @cached_property
    def digest(self) -> str:
        """The same for any two Ops that compute the same."""
        design = self.model.design
        tables = [(list(t), pd.util.hash_pandas_object(t).to_numpy()) for t in self.model.tables]
        own = type(self).__name__, repr(self.integration), self.entry_only
        model = repr(design.names), repr(design.specification), design.state
        return joblib.hash((Path(__file__).read_bytes(), own, model, tables))

    def compute(self, params: Floats) -> tuple[Floats, Floats]:
        raise NotImplementedError

    def make_node(self, params: Tensor) -> Apply:
        outputs = [pt.tensor(dtype="float64", shape=(None,) * ndim) for ndim in self.ndims]
        return Apply(self, [pt.as_tensor(params)], outputs)

    def perform(self, node: Any, inputs: Any, outputs: Any) -> None:
        outputs[0][0], outputs[1][0] = self.compute(inputs[0])


class MarginalLogLikelihood(KernelOp):
    """The total, and its gradient."""

    ndims = 0, 1

    @cached_property
    def rule(self) -> Rule:
        return self.likelihood.rule(self.integration)

    def compute(self, params: Floats) -> tuple[Floats, Floats]:
        with np.errstate(all="ignore"):
            total, gradient = self.likelihood.gradient(
                np.array(params, float), self.rule, 1, self.entry_only
            )
        return np.array(total), gradient

    def infer_shape(self, node: Any, shapes: Any) -> list[Any]:
        return [(), shapes[0]]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Tensor]:
        if not isinstance(cotangents[1].type, DisconnectedType):
            raise NotImplementedError("For second derivatives, build with quadrature='pytensor'.")
        return [cotangents[0] * outputs[1]]


class AdaptiveNodes(KernelOp):
    """Where the nodes go, shape (units, nodes, q), and their log weights for an integral over b.

    An integral does not depend on where its nodes are, so no derivative passes through them.
    """

    ndims = 3, 2

    @cached_property
    def nodes(self) -> Nodes:
        q = self.likelihood.effects.q
        return self.integration.spanning(q, self.likelihood.rank).place(q, q)

    def compute(self, params: Floats) -> tuple[Floats, Floats]:
        every = [shard.entry if self.entry_only else shard for shard in self.likelihood.shards]
        with np.errstate(all="ignore"):
            parts = [
                shard.blocks.nodes(np.array(params, float), self.nodes) for shard in every if shard
            ]
        most = max(log_weights.shape[1] for _, log_weights in parts)
        points = [np.pad(b, ((0, 0), (0, most - b.shape[1]), (0, 0)), "edge") for b, _ in parts]
        weights = [
            np.pad(w, ((0, 0), (0, most - w.shape[1])), constant_values=-700.0) for _, w in parts
        ]
        return np.ascontiguousarray(np.concatenate(points)), np.ascontiguousarray(
            np.concatenate(weights)
        )

    def connection_pattern(self, node: Any) -> list[list[bool]]:
        return [[False, False]]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Tensor]:
        return [disconnected_type()]


# Compiled code finds its Op by digest, so PyTensor can keep that code on disk.
_COMPILED: WeakValueDictionary[str, KernelOp] = WeakValueDictionary()


def _compute(digest: str, params: Floats) -> tuple[Floats, Floats]:
    return _COMPILED[digest].compute(params)


@register_funcify_and_cache_key(KernelOp)
def _compile(op: KernelOp, **_: Any) -> tuple[Any, str]:
    digest = op.digest
    one, two = (numba.types.Array(numba.float64, ndim, "C") for ndim in op.ndims)

    @numba.njit
    def call(params: Floats) -> tuple[Floats, Floats]:
        with numba.objmode(first=one, second=two):
            first, second = _compute(digest, params)
        return first, second

    op.twin = _COMPILED.setdefault(digest, op)
    return call, digest
