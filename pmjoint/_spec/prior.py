"""What users write to specify a prior."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .._errors import SpecificationError


@dataclass(frozen=True, init=False, repr=False)
class Prior:
    """A continuous PyMC distribution, in the units in which the parameter is reported.

    For example `Prior("Normal", mu=0, sigma=0.1)`. Its arguments are numbers, or arrays of them.
    """

    distribution: str
    arguments: dict[str, Any]

    def __init__(self, distribution: str, **arguments: Any) -> None:
        values = {name: np.asarray(value) for name, value in arguments.items()}
        if not isinstance(distribution, str):
            raise SpecificationError("A prior takes a distribution's name: Prior('Normal', ...).")
        for name, value in values.items():
            if value.dtype.kind not in "iuf" or np.isnan(value).any():
                raise SpecificationError(f"The prior's argument {name!r} must be numbers.")
            if name in ("shape", "size"):
                raise SpecificationError(f"A prior takes its {name} from the parameter.")
        object.__setattr__(self, "distribution", distribution)
        object.__setattr__(self, "arguments", {k: v.tolist() for k, v in values.items()})

    def __repr__(self) -> str:
        return f"{self.distribution}({', '.join(f'{k}={v}' for k, v in self.arguments.items())})"
