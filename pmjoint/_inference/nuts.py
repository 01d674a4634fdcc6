"""Runs nutpie on a log density that is already compiled."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from .._imports import quickly
from .._typing import Floats
from .mode import LogDensity

MAX_DEPTH = 10
_STATISTICS = {
    "diverging": "diverging",
    "energy": "energy",
    "logp": "lp",
    "depth": "tree_depth",
    "n_steps": "n_steps",
    "step_size": "step_size",
    "mean_tree_accept": "acceptance_rate",
}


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


def run(
    density: LogDensity,
    size: int,
    chains: int,
    draws: int,
    tune: int,
    cores: int,
    target_accept: float,
    depth: int,
    seed: int,
    progressbar: bool,
) -> Chains:
    """Sample a nearly standard normal density. An interrupt may leave fewer chains, or none."""
    with quickly():
        import nutpie
        from nutpie.compiled_pyfunc import from_pyfunc

    model = from_pyfunc(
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
        tune=tune,
        chains=chains,
        cores=min(cores, chains),
        seed=seed,
        target_accept=target_accept,
        maxdepth=depth,
        progress_bar=progressbar,
        save_warmup=False,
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
