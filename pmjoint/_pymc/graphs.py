"""Compiles parts of a PyMC model into plain functions."""

from collections.abc import Callable, Sequence
from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.graph import ancestors, graph_replace

from .._typing import Tensor


def frozen(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Turn shared data and the lengths of dimensions into constants."""
    shared = [v for v in ancestors(outputs) if isinstance(v, SharedVariable) and hasattr(v, "ndim")]
    constants = {v: pt.constant(v.get_value(), dtype=v.dtype) for v in shared}
    return list(graph_replace(list(outputs), constants, strict=False))


def compile_function(inputs: list[Tensor], outputs: Sequence[Tensor]) -> Callable[..., Any]:
    """Return a function that threads can share.

    A PyTensor function keeps its inputs and outputs in itself. What numba made of it does not.
    """
    function = pm.compile(inputs, frozen(outputs), mode="NUMBA", on_unused_input="ignore")
    return function.vm.jit_fn
