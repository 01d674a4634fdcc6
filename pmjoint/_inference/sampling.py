"""Samples until the checks pass: more care for divergences, finer rules, and more draws."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from .._errors import SpecificationError, check_count
from .._progress import stage
from .._threads import CORES, spread
from .._typing import Floats, Seed
from . import nuts
from .diagnostics import Diagnostics
from .plan import Plan

MAX_VALUES = 250_000_000  # chains times draws times dimensions
_DRAWS, _MOST_DRAWS = 1000, 8000
_LEAST_WORTH = 0.2  # the ESS of one draw, below which a brisk run has stuck
# Each pace's target_accept, and whether it is brisk. A run that fails goes on to the next.
_PACES = ((0.75, True), (0.8, False), (0.93, False), (0.99, False))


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
    diagnostics: Diagnostics
    pace: nuts.Pace
    shift: float = np.nan  # sds by which a finer integration would move a mean
    effects: Floats | None = None  # (chains, draws, subjects, q), if they were sampled
    seconds: float = 0.0
    seed: int = 0  # for what is drawn afterwards

    @property
    def is_stuck(self) -> bool:
        """Whether it was brisk, and mixed badly."""
        ess_per_draw = np.min(self.diagnostics.ess) / self.params[..., 0].size
        return self.pace.is_brisk and not ess_per_draw > _LEAST_WORTH


def sample(plan: Plan, options: Options) -> Run:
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
    run = replace(run, seconds=time.perf_counter() - began, seed=int(rng.integers(2**63)))
    return replace(run, effects=_effects(run, rng, options.threads))


def _attempts(plan: Plan, options: Options, rng: np.random.Generator) -> Iterator[Run]:
    """Yield ever better runs, until one passes the checks or nothing more can be done."""
    if options.target_accept:
        paces = [(options.target_accept, False)]
    else:
        paces = list(_PACES[1:] if plan.has_long_tail(options.threads) else _PACES)
    run, baselines = None, plan.setting.likelihoods.records.design.baseline_coefficients

    def draw(count: int, join: Callable[[nuts.Chains], nuts.Chains] = lambda new: new) -> Run:
        accept, is_brisk = paces[0]
        tune = options.tune or (80 if is_brisk else 250 if plan.is_sampled else 150)
        return _draw(plan, options, nuts.Pace(tune, accept, is_brisk), count, rng, join)

    def say(doing: str) -> None:
        stage(doing, at_once=options.progressbar)

    stage("Sampling")
    while True:
        if run is None:
            yield (run := draw(options.draws or _DRAWS))
        shift = plan.check_integration(run.chains.z, options.threads)
        yield replace(run, shift=shift.both)
        finer, divergences = plan.setting.climb(*shift.rungs), run.chains.divergences
        slower = (run.is_stuck or divergences > 0) and len(paces) > 1
        paces = paces[1:] if slower else paces
        if finer != plan.setting:
            say(f"Sampling again: a finer integration would move the result by {shift.both:.2f} sd")
            plan, run = plan.refined(finer, run.chains.z), None
        elif slower and run.is_stuck:
            say("Sampling again with shorter steps, as the chains mixed badly")
            run = None
        elif slower:
            # What came before a divergence is sound. Had the steps been far too long, it is little.
            lost = int((~run.chains.sound).sum())
            say(f"Redrawing {lost:,} draws with shorter steps, after {divergences} divergence(s)")
            yield (run := draw(-(-lost // options.chain_count), run.chains.mended))
        else:
            done, shortfall = run.params.shape[1], run.diagnostics.shortfall(baselines)
            most = min(_MOST_DRAWS, MAX_VALUES // (options.chain_count * plan.size))
            more = min(int(done * np.clip(1.2 * shortfall - 1, 0.3, 2)), most - done)
            if options.draws or shortfall <= 1 or more < 100 or divergences:
                return
            say(f"Drawing {more:,} more in each chain, for a larger effective sample")
            yield (run := draw(more, run.chains.then))


def _draw(
    plan: Plan,
    options: Options,
    pace: nuts.Pace,
    draws: int,
    rng: np.random.Generator,
    join: Callable[[nuts.Chains], nuts.Chains],
) -> Run:
    """Run the chains, and `join` them to any that came before."""
    count, cores, seed = options.chain_count, options.threads, int(rng.integers(2**63))
    # With fewer chains than cores, each gradient is spread over them instead.
    density = plan.density(cores if count < cores else 1)
    chains = join(
        nuts.run(density, plan.size, count, draws, pace, cores, seed, options.progressbar)
    )
    if not chains.z.size:
        raise chains.error or KeyboardInterrupt
    params, rows = plan.params(chains.z), plan.setting.likelihoods.records.design.layout.rows
    diagnostics = Diagnostics.of(params, rows, chains.divergences)
    return Run(plan, chains, params, diagnostics, pace)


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
