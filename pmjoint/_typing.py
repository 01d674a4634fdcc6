"""Names for the array types."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float64]
type Ints = NDArray[np.intp]
type Bools = NDArray[np.bool_]
type Tensor = Any  # a PyTensor variable; PyMC is imported only when a model is built
type Seed = int | np.random.Generator | None
