"""Runs nutpie on a log density that is already compiled."""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np

from .._imports import quickly
from .._typing import Floats
from .mode import LogDensity

MAX_DEPTH = 10
# This integrator follows a standard normal exactly: round a circle, in a time of 2 pi. So near one,
# a single step of about a quarter turn gives an independent draw, and no draw needs half a turn.
# It can stick in a long tail, where plain leapfrog steps do not.
_BRISK = {
    "exact_normal_trajectory": True,
    "max_step_size": 1.9,
    "target_integration_time": 2.7,
    "mindepth": 1,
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


class Pace(NamedTuple):
    tune: int
    target_accept: float
    is_brisk: bool  # suits a nearly normal posterior


@dataclass(frozen=True, eq=False)
class Chains:
    z: Floats  # (chains, draws, dimensions)
    statistics: dict[str, Any]  # each (chains, draws)
    interrupted: bool = False

    @property
    def divergences(self) -> int:
        return int(self.statistics["diverging"].sum())

    def then(self, more: Self) -> Self:
        if len(more.z) < len(self.z):  # interrupted before every chain had gone on
            return type(self)(self.z, self.statistics, True)
        statistics = {k: np.hstack([v, more.statistics[k]]) for k, v in self.statistics.items()}
        return type(self)(np.concatenate([self.z, more.z], axis=1), statistics, more.interrupted)


@cache
def library() -> Any:
    """Import nutpie, which takes half a second and only sampling needs."""
    with quickly():
        import nutpie.compiled_pyfunc
    return nutpie


def run(
    density: LogDensity,
    size: int,
    chains: int,
    draws: int,
    pace: Pace,
    cores: int,
    seed: int,
    progressbar: bool,
) -> Chains:
    """Sample a nearly standard normal density. An interrupt may leave fewer chains, or none."""
    nutpie = library()
    model = nutpie.compiled_pyfunc.from_pyfunc(
        size,
        lambda: density,
        lambda *seeds: lambda z: {"z": z.copy()},
        [np.dtype(float)],
        [(size,)],
        ["z"],
        make_initial_point_fn=lambda seed: np.random.default_rng(seed).uniform(-2, 2, size),
    )
    trace = nutpie.sample(
        model,
        draws=draws,
        tune=pace.tune,
        chains=chains,
        cores=min(cores, chains),
        seed=seed,
        maxdepth=MAX_DEPTH,
        target_accept=pace.target_accept,
        progress_bar=progressbar,
        save_warmup=False,
        **(_BRISK if pace.is_brisk else {}),
    )
    if "z" not in trace["posterior"] or not trace["posterior"]["z"].size:
        return Chains(np.empty((0, 0, size)), {}, True)
    z = trace["posterior"]["z"].to_numpy()
    # Interrupted chains differ in length. Keep the rectangle that holds the most draws.
    lengths = (~np.isnan(z[:, :, 0])).sum(axis=1)
    length = max(lengths, key=lambda n: n * (lengths >= n).sum())
    kept = np.flatnonzero(lengths >= length)
    found = trace["sample_stats"]
    statistics = {new: found[old].to_numpy()[kept, :length] for old, new in _STATISTICS.items()}
    statistics["reached_max_treedepth"] = statistics["tree_depth"] >= MAX_DEPTH
    return Chains(z[kept, :length], statistics, (len(kept), length) != (chains, draws))
