"""Normal effects, followed by those of groups that the fit has not seen. It serves predictions."""

from dataclasses import dataclass
from itertools import combinations
from typing import Any, ClassVar, Self

import numpy as np

from ..._errors import SpecificationError
from ..._typing import Ints
from ..scales import FRAILTY_SCALES, EffectScales
from .base import Effects
from .normal import AbstractNormalEffects


@dataclass(frozen=True, eq=False)
class ExtendedEffects(AbstractNormalEffects):
    own: Effects
    sds: list[int]  # the positions of the groups'

    @classmethod
    def of(cls, own: Effects, labels: list[str], sds: list[int]) -> Self:
        if own.q and not own.is_continuous:
            raise SpecificationError("A prediction for a new group needs normal random effects.")
        scales = EffectScales.join([own.scales, *[FRAILTY_SCALES] * len(sds)])
        return cls(own.labels + labels, scales, own, sds, owners=own.owners + [None] * len(sds))

    def covariance_index(self, size: int) -> Ints:
        q, index = self.own.q, self.own.covariance_index(size)
        known = dict(zip(combinations(range(q), 2), index[q:], strict=True))
        correlations = [known.get(pair, -1) for pair in combinations(range(self.q), 2)]
        return np.array([*index[:q], *self.sds, *correlations], np.intp)

    # They have no parameters of their own, and so are never fitted.
    add_to: ClassVar[Any] = None
    priors: ClassVar[Any] = None
    natural: ClassVar[Any] = None
    pullback: ClassVar[Any] = None
    coordinates_of: ClassVar[Any] = None
    coordinate_groups: ClassVar[Any] = None
    symbolic: ClassVar[Any] = None
