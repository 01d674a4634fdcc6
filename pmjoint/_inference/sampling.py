"""Samples until the checks pass: more care for divergences, finer rules, and more draws."""

import time
from dataclasses import dataclass, replace

import numpy as np

from .._errors import SpecificationError, check_count
from .._threads import CORES, spread
from .._typing import Floats, Seed
from . import accuracy, nuts
from .diagnostics import Diagnostics
from .plan import Plan

MAX_VALUES = 250_000_000  # chains times draws times dimensions
_DRAWS, _MOST_DRAWS = 1000, 8000
_ACCEPTANCE = (0.8, 0.93, 0.99)


@dataclass(frozen=True)
class Options:
    """The arguments of `JointModel.fit`. None leaves the choice to us."""

    draws: int | None
    tune: int | None
    chains: int | None
    cores: int | None
    target_accept: float | None
    random_seed: Seed
    progressbar: bool

    def __post_init__(self) -> None:
        limits = {"draws": 10**6, "tune": 10**6, "chains": 256, "cores": 1024}
        for name, highest in limits.items():
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), 1, highest)
        if self.target_accept is not None and not 0 < self.target_accept < 1:
            raise SpecificationError("target_accept must lie between 0 and 1.")

    @property
    def threads(self) -> int:
        return self.cores or CORES

    @property
    def chain_count(self) -> int:
        return self.chains or min(max(self.threads, 2), 4)

    def refuse_too_many(self, dimensions: int) -> None:
        if (values := self.chain_count * (self.draws or _DRAWS) * dimensions) > MAX_VALUES:
            raise SpecificationError(
                f"The draws would hold {values:,} numbers, and the limit is {MAX_VALUES:,}. "
                "Use formulation='marginal', or fewer draws."
            )


@dataclass(frozen=True, eq=False)
class Run:
    plan: Plan
    chains: nuts.Chains
    params: Floats  # (chains, draws, parameters)
    effects: Floats | None  # (chains, draws, subjects, q), if they were sampled
    diagnostics: Diagnostics
    shift: float  # sds by which a finer integration would move a mean
    target_accept: float
    seconds: float = 0.0
    seed: int = 0  # for what is drawn afterwards


def sample(plan: Plan, options: Options) -> Run:
    """Sample. An interrupt ends it early, and is raised again only if there is nothing to keep."""
    rng, began = np.random.default_rng(options.random_seed), time.perf_counter()
    cores, count = options.threads, options.chain_count
    rows = plan.setting.likelihoods.records.design.layout.rows
    accepts = [options.target_accept] if options.target_accept else list(_ACCEPTANCE)

    def run(draws: int) -> nuts.Chains:
        # With fewer chains than cores, each gradient is spread over them instead.
        density = plan.density(cores if count < cores else 1)
        tune = options.tune or (300 if plan.is_sampled else 150)
        seed = int(rng.integers(2**63))
        return nuts.run(
            density, plan.size, count, draws, tune, cores, accepts[0], seed, options.progressbar
        )

    def assess(chains: nuts.Chains, shift: float) -> Run:
        params = plan.params(chains.z)
        diagnostics = Diagnostics.of(params, rows, chains.divergences)
        return Run(plan, chains, params, None, diagnostics, shift, accepts[0])

    result = None
    try:
        while True:
            chains = run(options.draws or _DRAWS)
            if chains.interrupted:
                result = assess(chains, np.nan) if chains.z.size else result
                raise KeyboardInterrupt
            result = assess(chains, np.nan)
            most = min(_MOST_DRAWS, MAX_VALUES // (count * plan.size))
            while not options.draws and not (chains.divergences and len(accepts) > 1):
                done, shortfall = chains.z.shape[1], result.diagnostics.shortfall
                more = min(int(done * np.clip(1.2 * shortfall - 1, 0.5, 2)), most - done)
                if shortfall <= 1 or more < 100:
                    break
                result = assess(chains := chains.then(run(more)), np.nan)
                if chains.interrupted:
                    raise KeyboardInterrupt
            if chains.divergences and len(accepts) > 1:
                accepts.pop(0)
                continue
            draws, setting = result.params.reshape(-1, len(rows)), plan.setting
            result = replace(
                result, shift=accuracy.measured_shift(setting, setting.ours(), draws, cores)
            )
            finer = setting.step(1, 1)
            if result.shift <= accuracy.TOLERANCE or finer == setting:
                break
            if (
                setting.given
                and accuracy.measured_shift(setting, setting.finer(), draws, cores)
                <= accuracy.TOLERANCE
            ):
                break  # the fault lies with the user's own rule
            plan = replace(plan, setting=finer)
    except KeyboardInterrupt:
        if result is None:
            raise
        result = replace(result, chains=replace(result.chains, interrupted=True))
    seconds = time.perf_counter() - began
    return replace(
        result, effects=_effects(result, rng, cores), seconds=seconds, seed=int(rng.integers(2**63))
    )


def _effects(run: Run, rng: np.random.Generator, cores: int) -> Floats | None:
    if not run.plan.is_sampled:
        return None
    likelihood, head = run.plan.setting.likelihood, run.plan.space.size

    def chain(work: tuple[Floats, Floats, np.random.Generator]) -> Floats:
        params, z, rng = work
        return np.array(
            [likelihood.sampled_effects(p, d[head:], rng) for p, d in zip(params, z, strict=True)]
        )

    return np.stack(
        spread(chain, zip(run.params, run.chains.z, rng.spawn(len(run.params)), strict=True), cores)
    )
