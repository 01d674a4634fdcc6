"""Runs nutpie on a log density that is already compiled."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from .._typing import Bools, Floats
from .mode import LogDensity

MAX_DEPTH = 10
# This integrator follows a standard normal exactly: round a circle, in a time of 2 pi. So near one,
# a single step of about a quarter turn gives an independent draw, and no draw needs half a turn.
# It can stick in a long tail, where plain leapfrog steps do not.
_EXACT_NORMAL = {
    "exact_normal_trajectory": True,
    "max_step_size": 1.9,
    "target_integration_time": 2.7,
    "mindepth": 1,
    "step_size_jitter": 0.3,  # the shorter steps free a chain that has stuck
}
_STATISTICS = {
    "diverging": "diverging",
    "energy": "energy",
    "logp": "lp",
    "depth": "tree_depth",
    "n_steps": "n_steps",
    "step_size": "step_size",
    "mean_tree_accept": "acceptance_rate",
}


class SamplerSettings(NamedTuple):
    tune: int
    target_accept: float
    exact_normal: bool  # suits a nearly normal posterior


class AboveCeiling(Exception):
    """A chain found a log density that is too high to be true."""


@dataclass(frozen=True, eq=False)
class Chains:
    z: Floats  # (chains, draws, dimensions)
    statistics: dict[str, Any]  # each (chains, draws)
    interrupted: bool = False
    error: Exception | None = None  # what the log density raised, which interrupted them

    @property
    def divergences(self) -> int:
        return int(self.statistics["diverging"].sum())

    def then(self, more: Self) -> Self:
        if len(more.z) < len(self.z):  # interrupted before every chain had gone on
            return type(self)(self.z, self.statistics, True, more.error)
        statistics = {k: np.hstack([v, more.statistics[k]]) for k, v in self.statistics.items()}
        z = np.concatenate([self.z, more.z], axis=1)
        return type(self)(z, statistics, more.interrupted, more.error)

    @property
    def sound(self) -> Bools:
        """Mark the draws before each chain's first divergence, shape (chains, draws)."""
        return np.cumsum(self.statistics["diverging"], axis=1) == 0

    def mended(self, more: Self) -> Self:
        """Replace each chain's draws from its first divergence on by those of `more`."""
        if more.interrupted:
            return type(self)(self.z, self.statistics, True, more.error)
        gaps = ~self.sound

        def fill(old: Any, new: Any) -> Any:
            filled = old.copy()
            filled[gaps] = new.reshape(-1, *new.shape[2:])[: gaps.sum()]
            return filled

        statistics = {k: fill(v, more.statistics[k]) for k, v in self.statistics.items()}
        return type(self)(fill(self.z, more.z), statistics)


@cache
def library() -> Any:
    """Import nutpie, which takes half a second and only sampling needs."""
    import nutpie.compiled_pyfunc

    return nutpie


def run(
    density: LogDensity,
    size: int,
    chains: int,
    draws: int,
    settings: SamplerSettings,
    cores: int,
    seed: int,
    progressbar: bool,
    ceiling: float = np.inf,
) -> Chains:
    """Sample a nearly standard normal density. An interrupt may leave fewer chains, or none."""
    nutpie = library()
    errors: list[Exception] = []

    def guarded(z: Floats) -> tuple[float, Floats]:
        # An exception would poison nutpie's locks. So it runs on to the end, on draws marked NaN.
        if not errors:
            try:
                found = density(z)
                if found[0] > ceiling:
                    raise AboveCeiling
                return found
            except Exception as error:
                errors.append(error)
        return -0.5 * float(z @ z), -z

    model = nutpie.compiled_pyfunc.from_pyfunc(
        size,
        lambda: guarded,
        lambda *seeds: _recorder(settings.tune + draws, errors),
        [np.dtype(float)],
        [(size,)],
        ["z"],
        # nutpie's first metric is 1 / |gradient|, which is then about 1, as it should be.
        make_initial_point_fn=lambda seed: np.random.default_rng(seed).choice([-1.2, 1.2], size),
    )
    trace = nutpie.sample(
        model,
        draws=draws,
        tune=settings.tune,
        chains=chains,
        cores=min(cores, chains),
        seed=seed,
        maxdepth=MAX_DEPTH,
        target_accept=settings.target_accept,
        progress_bar=progressbar,
        return_raw_trace=True,
        **(_EXACT_NORMAL if settings.exact_normal else {}),
    )
    error = errors[0] if errors else None
    if isinstance(error, AboveCeiling):
        raise error
    # The raw tables spare the 25 ms that a tree takes to build.
    every = [_after_warm_up(a, b, size) for a, b in zip(*trace.get_arrow_trace(), strict=True)]
    # Interrupted chains differ in length. Keep the rectangle that holds the most draws.
    lengths = np.array([(~np.isnan(each["z"][:, 0])).sum() for each in every])
    if not lengths.any():
        return Chains(np.empty((0, 0, size)), {}, True, error)
    length = max(lengths, key=lambda n: n * (lengths >= n).sum())
    kept = [each for each, own in zip(every, lengths, strict=True) if own >= length]
    statistics = {name: np.array([each[name][:length] for each in kept]) for name in kept[0]}
    statistics["reached_max_treedepth"] = statistics["tree_depth"] >= MAX_DEPTH
    return Chains(statistics.pop("z"), statistics, (len(kept), length) != (chains, draws), error)


def _recorder(draws: int, errors: list[Exception]) -> Callable[[Floats], dict[str, Floats]]:
    """Return what copies each of a chain's draws, and keeps its thread's state until the last.

    Python would build and free the state of nutpie's thread at every call, which takes as long as
    a small study's gradient. One more claim on it than nutpie's own prevents that.
    """
    done, claim = 0, 0

    def record(z: Floats) -> dict[str, Floats]:
        nonlocal done, claim
        done += 1
        if done == 1:
            claim = ctypes.pythonapi.PyGILState_Ensure()
        if done == draws:
            ctypes.pythonapi.PyGILState_Release(claim)
        return {"z": z * np.nan if errors else z.copy()}

    return record


def _after_warm_up(draws: Any, statistics: Any, size: int) -> dict[str, Any]:
    """Read one chain's Arrow tables."""
    draws, statistics = pa.record_batch(draws), pa.record_batch(statistics)
    found = {
        new: statistics[old].to_numpy(zero_copy_only=False) for old, new in _STATISTICS.items()
    }
    found["z"] = draws["z"].flatten().to_numpy().reshape(-1, size)
    first = statistics["tuning"].to_numpy(zero_copy_only=False).sum()
    return {name: values[first:] for name, values in found.items()}
