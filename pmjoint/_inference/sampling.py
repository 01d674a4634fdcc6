"""Samples until the checks pass: more care for divergences, finer rules, and more draws."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np

from .._errors import SpecificationError, check_count
from .._progress import stage
from .._threads import CORES
from .._typing import Floats, Ints, Seed
from . import nuts
from .accuracy import Shift
from .diagnostics import Diagnostics
from .mode import LogDensity

MAX_VALUES = 250_000_000  # chains times draws times dimensions
_DRAWS, _MOST_DRAWS = 1000, 8000
_LEAST_ESS_PER_DRAW = 0.2  # the ESS of one draw, below which a run with long steps has stuck
# Each target_accept, and whether to take long steps. A run that fails goes on to the next.
_SETTINGS = ((0.75, True), (0.8, False), (0.93, False), (0.99, False))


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


class Target(Protocol):
    """A posterior as the sampler takes it: a log density of nearly standard normal z."""

    @property
    def size(self) -> int: ...

    @property
    def tune(self) -> int:
        """The warm-up that plain leapfrog steps need."""

    @property
    def rows(self) -> list[str]:
        """The names of the `params`."""

    @property
    def baselines(self) -> Ints:
        """The positions among those that need a smaller effective sample."""

    @property
    def has_rivals(self) -> bool:
        """Whether it has other modes that matter, so that no run can pass the checks."""

    def density(self, cores: int) -> LogDensity: ...

    def has_long_tail(self, cores: int) -> bool: ...

    def params(self, z: Floats) -> Floats: ...

    def check_integration(self, z: Floats, cores: int) -> Shift: ...

    def refined(self, shift: Shift, z: Floats) -> Self | None: ...


@dataclass(frozen=True, eq=False)
class Run[T: Target]:
    plan: T
    chains: nuts.Chains
    params: Floats  # (chains, draws, parameters)
    diagnostics: Diagnostics
    settings: nuts.SamplerSettings
    shift: float = np.nan  # sds by which a finer integration would move a mean
    seconds: float = 0.0
    seed: int = 0  # for what is drawn afterwards

    @property
    def is_stuck(self) -> bool:
        """Whether it took long steps, and mixed badly."""
        ess_per_draw = np.min(self.diagnostics.ess) / self.params[..., 0].size
        return self.settings.exact_normal and not ess_per_draw > _LEAST_ESS_PER_DRAW


def sample[T: Target](plan: T, options: Options) -> Run[T]:
    """Sample. An interrupt or an error ends it early, and is raised only if no draws are left."""
    rng, began, run = np.random.default_rng(options.random_seed), time.perf_counter(), None
    try:
        for attempt in _attempts(plan, options, rng):
            # A fresh start that was cut short may hold less than the run before it.
            if (
                run is None
                or not attempt.chains.interrupted
                or attempt.params.size > run.params.size
            ):
                run = attempt
            if attempt.chains.interrupted:
                raise attempt.chains.error or KeyboardInterrupt
    except (KeyboardInterrupt, Exception) as stop:
        if run is None:
            raise
        error = stop if isinstance(stop, Exception) else None
        run = replace(run, chains=replace(run.chains, interrupted=True, error=error))
    assert run is not None
    return replace(run, seconds=time.perf_counter() - began, seed=int(rng.integers(2**63)))


def _attempts[T: Target](plan: T, options: Options, rng: np.random.Generator) -> Iterator[Run[T]]:
    """Yield ever better runs, until one passes the checks or nothing more can be done."""
    if options.target_accept:
        schedule = [(options.target_accept, False)]
    else:
        schedule = list(_SETTINGS[1:] if plan.has_long_tail(options.threads) else _SETTINGS)
    run = None

    def draw(count: int, join: Callable[[nuts.Chains], nuts.Chains] = lambda new: new) -> Run[T]:
        accept, exact_normal = schedule[0]
        tune = options.tune or (80 if exact_normal else plan.tune)
        return _draw(
            plan, options, nuts.SamplerSettings(tune, accept, exact_normal), count, rng, join
        )

    def say(doing: str) -> None:
        stage(doing, at_once=options.progressbar)

    stage("Sampling")
    while True:
        if run is None:
            yield (run := draw(options.draws or _DRAWS))
        shift = plan.check_integration(run.chains.z, options.threads)
        yield replace(run, shift=shift.both)
        if plan.has_rivals and not any(shift.steps):
            return
        finer, divergences = plan.refined(shift, run.chains.z), run.chains.divergences
        slower = (run.is_stuck or divergences > 0) and len(schedule) > 1
        schedule = schedule[1:] if slower else schedule
        if finer is not None:
            say(f"Sampling again: a finer integration would move the result by {shift.both:.2f} sd")
            plan, run = finer, None
        elif slower and run.is_stuck:
            say("Sampling again with shorter steps, as the chains mixed badly")
            run = None
        elif slower:
            # What came before a divergence is sound. Had the steps been far too long, it is little.
            lost = int((~run.chains.sound).sum())
            say(f"Redrawing {lost:,} draws with shorter steps, after {divergences} divergence(s)")
            yield (run := draw(-(-lost // options.chain_count), run.chains.mended))
        else:
            done, shortfall = run.params.shape[1], run.diagnostics.shortfall(plan.baselines)
            most = min(_MOST_DRAWS, MAX_VALUES // (options.chain_count * plan.size))
            more = min(int(done * np.clip(1.2 * shortfall - 1, 0.3, 2)), most - done)
            if options.draws or shortfall <= 1 or more < 100 or divergences:
                return
            say(f"Drawing {more:,} more in each chain, for a larger effective sample")
            yield (run := draw(more, run.chains.then))


def _draw[T: Target](
    plan: T,
    options: Options,
    settings: nuts.SamplerSettings,
    draws: int,
    rng: np.random.Generator,
    join: Callable[[nuts.Chains], nuts.Chains],
) -> Run[T]:
    """Run the chains, and `join` them to any that came before."""
    count, cores, seed = options.chain_count, options.threads, int(rng.integers(2**63))
    # With fewer chains than cores, each gradient is spread over them instead.
    density = plan.density(cores if count < cores else 1)
    chains = join(
        nuts.run(density, plan.size, count, draws, settings, cores, seed, options.progressbar)
    )
    if not chains.z.size:
        raise chains.error or KeyboardInterrupt
    params = plan.params(chains.z)
    diagnostics = Diagnostics.of(params, plan.rows, chains.divergences)
    return Run(plan, chains, params, diagnostics, settings)
