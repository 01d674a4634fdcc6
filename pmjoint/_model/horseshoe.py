"""The regularised horseshoe of Piironen and Vehtari (2017), on standardised coefficients.

coefficient ~ Normal(0, slab scale / sqrt(slab^2 + scale^2))
scale ~ HalfCauchy(global)
global ~ HalfCauchy(nonzero / (size - nonzero) / sqrt(n))
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from .._errors import SpecificationError, few, suggest
from .._spec.prior import Prior
from .._terms.parameters import WIDE, Coordinate, Layout
from .._typing import Ints


def is_horseshoe(prior: Any) -> bool:
    return isinstance(prior, Prior) and prior.distribution == "Horseshoe"


def describe_horseshoes(priors: Mapping[Any, Any]) -> list[dict[str, Any]]:
    """Pick them out of a user's priors, as plain values. They add parameters to the model."""
    found = []
    for key, prior in priors.items():
        if is_horseshoe(prior):
            arguments = prior.arguments
            is_positive = all(
                isinstance(v, int | float) and 0 < v < np.inf for v in arguments.values()
            )
            if set(arguments) - {"nonzero", "slab"} or not is_positive:
                raise SpecificationError("A horseshoe takes `nonzero=` and `slab=`, each above 0.")
            found.append({"keys": list(key) if isinstance(key, tuple) else [key]} | arguments)
    return found


@dataclass(frozen=True, eq=False)
class Horseshoe:
    shrunk: Ints  # positions of the coefficients
    scales: Ints
    overall: int  # the position of the global scale
    nonzero: float
    slab: float
    layout: Layout

    @classmethod
    def create(cls, name: str, state: dict[str, Any], layout: Layout, allowed: Ints) -> Self:
        """Add its scales to `layout`. Only the `allowed` positions can be shrunk."""
        rows, chosen = [layout.rows[i] for i in allowed], []
        for key in state["keys"]:
            whole = [r for r in rows if r.startswith(f"{key}[") and r != f"{key}[Intercept]"]
            if not whole and key not in rows:
                raise SpecificationError(
                    f"A horseshoe is for coefficients, each under one, and not for {key!r}. "
                    f"{suggest(key, rows)}"
                )
            chosen += whole or [key]
        chosen = [row for row in rows if row in chosen]
        nonzero = state.get("nonzero", len(chosen) / 5)
        if nonzero >= len(chosen):
            raise SpecificationError(f"`nonzero=` must be below the number of {few(chosen)}.")
        scales = layout.add(f"{name}_scale", f"{name}_row", chosen)
        shrunk, overall = (
            np.array([layout.rows.index(row) for row in chosen]),
            layout.add(f"{name}_global"),
        )
        return cls(shrunk, scales, int(overall[0]), nonzero, state.get("slab", WIDE), layout)

    def apply(self, priors: list[Coordinate], observations: int) -> list[Coordinate]:
        """Replace its coefficients' default `priors`, and add those of its scales."""
        changed, size = list(priors), len(self.shrunk)
        for i, scale in zip(self.shrunk.tolist(), self.scales.tolist(), strict=True):
            (variable,) = (v for v in self.layout.variables.values() if i in v.positions)
            # The defaults know each column's sd, in the units of its submodel.
            others = [
                priors[j]
                for j, label in zip(variable.positions, variable.labels, strict=True)
                if label != "Intercept" or j == i
            ]
            unit = WIDE * np.linalg.norm([(p.combination or {}).get(i, 0.0) / p.b for p in others])
            note = "Horseshoe, on the standardised coefficient"
            changed[i] = Coordinate(
                "Normal", 0.0, 0.3, note, {i: unit}, smoothed_by=scale, slab=self.slab
            )
        typical = self.nonzero / (size - self.nonzero) / np.sqrt(observations)
        note = f"HalfCauchy({self.layout.rows[self.overall]})"
        local = Coordinate(
            "HalfCauchy", 0.0, 1.0, note, lower=0.0, smoothed_by=self.overall, start=0.2
        )
        overall = Coordinate(
            "HalfCauchy", 0.0, typical, f"HalfCauchy({typical:.3g})", lower=0.0, start=0.1
        )
        return [*changed, *[local] * size, overall]
