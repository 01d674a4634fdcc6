"""Samples until the checks pass: more care for divergences, finer rules, and more draws."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np

from .._errors import SpecificationError, check_count
from .._progress import stage
from .._threads import CORES
from .._typing import Floats, Ints, Seed
from . import nuts
from .accuracy import TOLERANCE
from .diagnostics import Diagnostics
from .mode import LogDensity
from .rescaling import Rescaling
from .reweighting import FEWEST, reweighted
from .shifts import FAR_OUT, Shift

MAX_VALUES = 250_000_000  # chains times draws times dimensions
_FIRST_DRAWS, _DRAWS, _MOST_DRAWS = 300, 1000, 8000
_WORTH_WEIGHTS = 1.5  # times the work of a gradient, that drawing from a coarser plan must save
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

    @property
    def has_long_tail(self) -> bool: ...

    @property
    def ceiling(self) -> float:
        """A log density past which a chain has run off to where its `density` is wrong."""

    @property
    def work(self) -> float:
        """The time of a gradient, in any unit."""

    def density(self, cores: int) -> LogDensity: ...

    def params(self, z: Floats) -> Floats: ...

    def check_integration(self, z: Floats, cores: int) -> Shift: ...

    def refined(self, shift: Shift, z: Floats) -> Self | None: ...

    def after_failure_of(self, failed: Self) -> Self: ...

    def log_densities(self, z: Floats, cores: int) -> Floats: ...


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
        for attempt in _Sampler(plan, options, rng).attempts():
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


class _Sampler[T: Target]:
    """Draws from a `proposal`, and reweights to the `plan` once a check has made that finer."""

    def __init__(self, plan: T, options: Options, rng: np.random.Generator) -> None:
        self.plan = self.proposal = plan
        self.options, self.rng = options, rng
        if options.target_accept:
            self.schedule = [(options.target_accept, False)]
        else:
            self.schedule = list(_SETTINGS[plan.has_long_tail :])

    def attempts(self) -> Iterator[Run[T]]:
        """Yield ever better runs, until one passes the checks or nothing more can be done."""
        stage("Sampling")
        try:
            yield from self._improve()
        except nuts.AboveCeiling:
            self._say("Sampling again, as a chain ran off to where a shortcut is wrong")
            self.plan = self.proposal = self.plan.after_failure_of(self.proposal)
            yield from self.attempts()

    def _improve(self) -> Iterator[Run[T]]:
        options, run, shift, remedied = self.options, None, None, None
        while True:
            if run is None:
                yield (run := self._start())
            shift = shift or self.plan.check_integration(run.chains.z, options.threads)
            yield replace(run, shift=shift.both)
            if self.plan.has_rivals and not shift.has_failed:
                return
            finer, divergences = self.plan.refined(shift, run.chains.z), run.chains.divergences
            can_slow = len(self.schedule) > 1
            if finer is not None:
                run, remedy = self._refine(run, finer, shift), shift.remedy
                shift = remedied = remedy.left if remedy and run else None
                if run is not None:
                    yield run
            elif can_slow and run.is_stuck:
                self._say("Sampling again with shorter steps, as the chains mixed badly")
                self.schedule, run, shift = self.schedule[1:], None, None
            elif can_slow and divergences:
                run, shift = self._redraw(run), None
                yield run
            elif more := self._draws_lacking(run):
                self._say(f"Drawing {more:,} more in each chain, for a larger effective sample")
                # More draws from the same posterior can only change a close call.
                shift = shift if shift.both < TOLERANCE / 2 or shift is remedied else None
                yield (run := self._run(run.chains.then(self._draw(more, run))))
            else:
                return

    def _start(self) -> Run[T]:
        """Begin afresh. Short steps are dear and often fail a check, so they stop early for one."""
        is_long = self._settings.exact_normal or self.plan.has_rivals
        return self._run(self._draw(self.options.draws or (_DRAWS if is_long else _FIRST_DRAWS)))

    def _refine(self, run: Run[T], finer: T, shift: Shift) -> Run[T] | None:
        """Go over to a finer plan, and return the run's draws under it, if they can be kept."""
        failed, self.plan = self.plan, finer
        reason = f"a finer integration would move the result by {shift.both:.2f} sd"
        if not run.is_stuck and finer.size == failed.size:
            stage(f"Reweighting the draws: {reason}")
            if (chains := self._reweighted(run.chains)) is not None:
                if finer.work < _WORTH_WEIGHTS * self.proposal.work:
                    self.proposal = finer
                return self._run(chains)
        self._say(f"Sampling again: {reason}")
        self.plan = self.proposal = finer.after_failure_of(failed)
        # Under an integration that is far out, the sampler is not to blame.
        has_trouble = run.is_stuck or run.chains.divergences > 0
        if has_trouble and shift.both < FAR_OUT and len(self.schedule) > 1:
            self.schedule = self.schedule[1:]
        return None

    def _redraw(self, run: Run[T]) -> Run[T]:
        """Keep what came before a divergence. Had the steps been far too long, that is little."""
        self.schedule, lost = self.schedule[1:], int((~run.chains.sound).sum())
        count = run.chains.divergences
        self._say(f"Redrawing {lost:,} draws with shorter steps, after {count} divergence(s)")
        needed = lost if self.proposal is self.plan else max(lost, FEWEST)  # to judge weights by
        more = self._draw(-(-needed // self.options.chain_count), run)
        return self._run(run.chains.mended(more))

    def _draws_lacking(self, run: Run[T]) -> int:
        options, plan = self.options, self.plan
        done, shortfall = run.params.shape[1], run.diagnostics.shortfall(plan.baselines)
        most = min(_MOST_DRAWS, MAX_VALUES // (options.chain_count * plan.size))
        more = min(int(done * np.clip(1.2 * shortfall - 1, 0.3, 2)), most - done)
        if done < _DRAWS and not options.draws:
            return _DRAWS - done
        is_done = options.draws or shortfall <= 1 or more < 100 or run.chains.divergences
        return 0 if is_done else more

    def _say(self, doing: str) -> None:
        stage(doing, at_once=self.options.progressbar)

    @property
    def _settings(self) -> nuts.SamplerSettings:
        accept, exact_normal = self.schedule[0]
        tune = self.options.tune or (80 if exact_normal else self.plan.tune)
        return nuts.SamplerSettings(tune, accept, exact_normal)

    def _reweighted(self, chains: nuts.Chains) -> nuts.Chains | None:
        cores = self.options.threads
        return reweighted(chains, lambda z: self.plan.log_densities(z, cores), self.rng)

    def _draw(self, draws: int, earlier: Run[T] | None = None) -> nuts.Chains:
        """Return new draws of the plan. Short steps take their scales from an `earlier` run."""
        options, proposal = self.options, self.proposal
        count, cores, seed = options.chain_count, options.threads, int(self.rng.integers(2**63))
        # With fewer chains than cores, each gradient is spread over them instead.
        density = proposal.density(cores if count < cores else 1)
        rescaling = None
        if earlier and not self._settings.exact_normal:
            rescaling = Rescaling.learn(proposal.density(1), earlier.chains.z, cores)
        density = rescaling.wrap(density) if rescaling else density
        sizes, shown = (proposal.size, count, draws), options.progressbar
        chains = nuts.run(density, *sizes, self._settings, cores, seed, shown, proposal.ceiling)
        if rescaling:
            chains = replace(chains, z=rescaling.z(chains.z))
        if proposal is self.plan:
            return chains
        if chains.interrupted:  # and so never weighted
            raise chains.error or KeyboardInterrupt
        if (weighted := self._reweighted(chains)) is not None:
            return weighted
        self.proposal = self.plan
        return self._draw(draws, earlier)

    def _run(self, chains: nuts.Chains) -> Run[T]:
        if not chains.z.size:
            raise chains.error or KeyboardInterrupt
        params = self.plan.params(chains.z)
        diagnostics = Diagnostics.of(params, self.plan.rows, chains.divergences)
        return Run(self.plan, chains, params, diagnostics, self._settings)
