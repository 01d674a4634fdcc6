"""What users write to specify random effects that take arguments."""

from dataclasses import dataclass

from .._errors import check_count


@dataclass(frozen=True)
class LatentClasses:
    """Subjects belong to one of `k` classes, and their effects are normal within each.

    Any formula, and `strata=`, can use the factor `latent_class`, whose levels count from 0.
    `membership` is the formula of a multinomial logit for the classes.
    """

    k: int
    membership: str = "1"

    def __post_init__(self) -> None:
        check_count("The number of classes", self.k, 2, 8)
        object.__setattr__(self, "k", int(self.k))


@dataclass(frozen=True)
class Discrete:
    """Random effects that take one of `points` values, with estimated locations and weights.

    Their weighted mean is 0, and they are numbered in order of the first effect.
    """

    points: int

    def __post_init__(self) -> None:
        check_count("The number of points", self.points, 2, 20)
        object.__setattr__(self, "points", int(self.points))
