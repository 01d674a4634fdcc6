"""The one way from what is known, what is assumed and some draws to each subject's curves.

Every draw is evaluated, under quadrature rules that are chosen for each subject from that subject
alone. A rule stands if a finer one agrees with it at sixteen draws that span the subject's own
results, from the 1st percentile to the 99th. So means and limits are checked alike.
"""

import warnings
from collections.abc import Callable, Sequence

import numpy as np

from .._errors import ConvergenceWarning, SpecificationError, few
from .._progress import progress_bar
from .._simd.lanes import WIDTH
from .._threads import CORES, spread
from .._typing import Floats, Ints
from . import assumed
from .curves import Curves, Question
from .known import Known
from .past import Draws, without_repeats
from .quantities import Quantity
from .rules import DIRECTIONS, Rule

MAX_ROWS = 100_000_000  # of a result
# The error allowed in a probability p is this times sqrt(p (1 - p)), so 0.0004 at most. At 2,000
# draws, that is below the Monte Carlo error of all but the narrowest posteriors.
_TOLERANCE = 8e-4
_LEAST_VARIANCE = 0.003  # added to p (1 - p), so that no error below 0.00005 is pursued
# A large expected count may be off by a share of itself. That is this many of its posterior sds,
# the Monte Carlo error of a mean of 2,500 draws, but it is kept within these two shares.
_COUNT_SDS, _COUNT_SHARES = 0.02, (0.002, 0.01)
# A random rule's errors differ from draw to draw, so they cancel in a mean and hardly widen an
# interval. Their root mean square and their mean may be these multiples of the error allowed.
_RANDOM_NOISE, _RANDOM_BIAS = 10, 3
_UNSETTLED = 10  # times the tolerance: a last step that moves a result this far gets a warning
_NUMBERS_IN_A_BATCH = 4_000_000
# Subjects in a batch. Each batch spends about 20 ms in pandas, and a history has many more rows.
_MOST_SIMPLE, _MOST_WITH_HISTORIES = 1024, 64


class Evaluator:
    """Gives `quantities` at `times`, shape (subjects, times), which rise along each row."""

    def __init__(
        self, known: Known, quantities: Sequence[Quantity], times: Floats, params: Floats
    ) -> None:
        if any(each.process.hazards for each in quantities):
            assumed.refuse_impossible_times(known.records, known.landmark, times)
        assumed.refuse_open_questions(
            known.records, known.assume, known.landmark, quantities, times
        )
        self.known, self.quantities = known, quantities
        distinct, self.repeats = without_repeats(params)
        self.question = Question(known, quantities, times, Draws(known.design, distinct))
        self.unsettled: list[int] = []

    def evaluate(self, subjects: Ints) -> Floats:
        """Return these sorted subjects' results, shape (subjects, quantities, times, draws)."""
        question = self.question
        every = np.arange(len(question.draws))
        found = np.empty((len(subjects), len(self.quantities), question.times.shape[1], len(every)))
        for group in question.alike(subjects):
            search = _Search(self, group)
            for rule, own, values in search.first_results(every):
                refined, checks = search.refined(rule, own, values)
                if len(every) <= WIDTH:  # then the finer rules that checked have given every draw
                    found[np.searchsorted(subjects, own)] = checks
                    continue
                found[np.searchsorted(subjects, own)] = values
                for finer, theirs in refined.items():
                    found[np.searchsorted(subjects, theirs)] = search.under(finer, theirs, every)
        return found if len(every) == len(self.repeats) else found[..., self.repeats]

    def usual_rule(self, subjects: Ints, draws: Ints) -> Rule:
        """Return the median steps of the rules that these subjects need at a few draws."""
        rules = []
        for group in self.question.alike(subjects):
            search = _Search(self, group)
            for first, own, values in search.first_results(draws):
                refined, _ = search.refined(first, own, values, draws)
                rules += [rule for rule, theirs in refined.items() for _ in theirs]
                rules += [first] * (len(own) - sum(map(len, refined.values())))
        self.unsettled.clear()
        return Rule(*np.quantile(rules, 0.5, axis=0, method="higher").tolist())

    def under(self, rule: Rule, subjects: Ints, draws: Ints) -> Floats:
        """As `evaluate`, but at some draws and under one rule, which is not checked."""
        times = self.question.times.shape[1]
        found = np.empty((len(subjects), len(self.quantities), times, len(draws)))
        for group in self.question.alike(subjects):
            index = np.broadcast_to(draws, (len(group), len(draws)))
            curves = Curves(self.question, group, rule.time)
            found[np.searchsorted(subjects, group)] = curves.evaluate(group, rule, index)
        return found

    def tolerance(self, subjects: Ints, values: Floats) -> Floats:
        """Return the error that is allowed in each of these subjects' results."""
        span = (self.question.times[subjects] - self.known.landmark[subjects, None])[..., None]
        found = np.empty(values.shape)
        for j, quantity in enumerate(self.quantities):
            unit = span + 1e-300 if quantity.is_area else 1.0
            p = values[:, j] / unit
            if quantity.kind == "alive":
                alive = p
            if quantity.kind == "marker":
                # A mean among a few survivors adds little to the mean among all.
                found[:, j] = self.question.marker_size(quantity.which, p) / np.sqrt(alive + 1e-4)
            elif quantity.kind == "count":
                variation = p.std(axis=-1, keepdims=True) / (
                    p.mean(axis=-1, keepdims=True) + 1e-300
                )
                share = np.clip(_COUNT_SDS * variation, *_COUNT_SHARES) / _TOLERANCE
                found[:, j] = np.sqrt(np.abs(p) + (share * p) ** 2 + _LEAST_VARIANCE)
            else:
                found[:, j] = unit * np.sqrt(np.abs(p * (1 - p)) + _LEAST_VARIANCE)
        return _TOLERANCE * found

    def batches(self, subjects: Ints, draws: int) -> list[Ints]:
        """Split subjects so that their results at so many draws stay small."""
        each, design = len(self.quantities) * self.question.times.shape[1], self.known.design
        most = _MOST_SIMPLE if design.graph.is_competing else _MOST_WITH_HISTORIES
        return split_subjects(subjects, each, draws, most)

    def warn_if_unsettled(self) -> None:
        if self.unsettled:
            ids = self.known.records.cohort.ids[np.unique(self.unsettled)]
            warnings.warn(
                f"The integral for {self.quantities[0].kind} has not settled for subjects "
                f"{few(ids)}: the finest rule still "
                f"moves a result by over {_UNSETTLED} times the error that is allowed, which for "
                f"a probability is up to {_TOLERANCE / 2:g}. Ask for earlier times.",
                ConvergenceWarning,
                stacklevel=2,
            )


def split_subjects(subjects: Ints, each: int, draws: int, most: int) -> list[Ints]:
    """Make batches of at `most` so many subjects, who have `each` results at every draw."""
    if len(subjects) * each > MAX_ROWS:
        raise SpecificationError(
            f"That is over {MAX_ROWS:,} rows, the limit. Ask for fewer times or subjects."
        )
    size = int(np.clip(_NUMBERS_IN_A_BATCH // (draws * each), 1, most))
    return np.array_split(
        subjects, max(-(-len(subjects) // size), min(CORES, len(subjects) // 8), 1)
    )


def in_batches[T](function: Callable[[Ints], T], batches: list[Ints]) -> list[T]:
    """Apply a function to batches of subjects, on all cores, with a progress bar if it is slow."""
    if len(batches) == 1:
        return [function(batches[0])]
    with progress_bar(sum(map(len, batches)), "subjects") as advance:

        def counted(batch: Ints) -> T:
            result = function(batch)
            advance(len(batch))
            return result

        return spread(counted, batches)


def evaluate_together[T](
    evaluators: Sequence[Evaluator],
    reduce: Callable[[Ints, Floats], T],
    subjects: Ints | None = None,
) -> list[T]:
    """Reduce each batch of subjects' results, with the draws of all the evaluators joined."""
    first, draws = evaluators[0], sum(len(each.repeats) for each in evaluators)
    chosen = np.arange(len(first.known.landmark)) if subjects is None else subjects

    def reduced(batch: Ints) -> T:
        parts = [each.evaluate(batch) for each in evaluators]
        return reduce(batch, parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1))

    found = in_batches(reduced, first.batches(chosen, draws))
    for each in evaluators:
        each.warn_if_unsettled()
    return found


class _Search:
    """Finds each subject's rule in a batch. Rows take time to build, so they are kept."""

    def __init__(self, evaluator: Evaluator, subjects: Ints) -> None:
        self._evaluator, self._question = evaluator, evaluator.question
        self._subjects = self._open = subjects
        self._built: dict[int, list[Curves]] = {}
        self._finest_time = self._question.finest_time(subjects)

    def _curves(self, level: int, subjects: Ints) -> Curves:
        built = self._built.setdefault(level, [])
        for curves in built:
            if np.isin(subjects, curves.subjects).all():
                return curves
        # Others who still lack a rule may well need these rows too.
        built.append(Curves(self._question, np.union1d(subjects, self._open), level))
        return built[-1]

    def under(self, rule: Rule, subjects: Ints, index: Ints) -> Floats:
        """Evaluate subjects at the same draws (any,), or each at its own (subjects, any)."""
        index = np.broadcast_to(index, (len(subjects), index.shape[-1]))
        return self._curves(rule.time, subjects).evaluate(subjects, rule, index)

    def first_results(self, draws: Ints) -> list[tuple[Rule, Ints, Floats]]:
        """Return each of the coarsest rules, with its subjects and their results."""
        ranks = self._curves(1, self._subjects).ranks()
        is_heavy = self._question.known.design.has_robust_markers
        groups = [
            (Rule.coarsest(rank, is_heavy), self._subjects[ranks == rank])
            for rank in np.unique(ranks).tolist()
        ]
        return [(rule, own, self.under(rule, own, draws)) for rule, own in groups]

    def refined(
        self, first: Rule, subjects: Ints, values: Floats, draws: Ints | None = None
    ) -> tuple[dict[Rule, Ints], Floats]:
        """Check the `values` under the `first` rule, and group those who need a finer one.

        Also return the results of each subject's last check.
        """
        chosen = _telling_draws(values)
        index = chosen if draws is None else draws[chosen]
        values = np.take_along_axis(values, chosen[:, None, None], axis=3)
        rules = np.tile(first, (len(subjects), 1))
        is_open = np.ones(len(subjects), bool)
        while is_open.any():
            self._open = subjects[is_open]
            # The coarsest goes first, so that those who reach a rule by two ways go on together.
            rule = Rule(*min(rules[is_open].tolist(), key=lambda each: (sum(each), each)))
            own = np.flatnonzero(is_open & (rules == rule).all(axis=1))
            is_open[own] = False
            values[own], steps = self._step(rule, subjects[own], index[own], values[own])
            for finer, off, theirs in steps:
                rules[own[off]], values[own[off]], is_open[own[off]] = finer, theirs, True
        self._open = subjects[:0]
        distinct = (Rule(*each) for each in np.unique(rules, axis=0).tolist())
        groups = {rule: subjects[(rules == rule).all(axis=1)] for rule in distinct if rule != first}
        return groups, values

    def _step(
        self, rule: Rule, subjects: Ints, index: Ints, values: Floats
    ) -> tuple[Floats, list[tuple[Rule, Ints, Floats]]]:
        """Check a rule by one that is finer on every ladder, and return that one's results.

        Also return the next rules of those who fail, with their positions and their results.
        """
        ladders = tuple(name for name in DIRECTIONS if self._finer(rule, name) != rule)
        if not ladders:
            return values, []
        tolerance = self._evaluator.tolerance(subjects, values)
        check = self.under(self._finer(rule, *ladders), subjects, index)
        off = np.flatnonzero(_moves(rule, check, values, tolerance) > 1)
        if not len(off):
            return check, []
        results = {self._finer(rule, *ladders): check[off]}
        subjects, index, values, tolerance = subjects[off], index[off], values[off], tolerance[off]
        singles = [self._finer(rule, name) for name in ladders]
        results |= {each: self.under(each, subjects, index) for each in set(singles) - set(results)}
        moves = np.array([_moves(rule, results[each], values, tolerance) for each in singles])
        is_raised = moves >= np.minimum(moves.max(axis=0), 0.5)
        found = []
        for pattern in np.unique(is_raised, axis=1).T:
            own = np.flatnonzero((pattern == is_raised.T).all(axis=1))
            finer = self._finer(rule, *np.array(ladders)[pattern].tolist())
            for name, move in zip(ladders, moves[:, own], strict=True):
                if self._finer(finer, name) == finer:
                    self._evaluator.unsettled += subjects[own[move > _UNSETTLED]].tolist()
            known = results.get(finer)
            theirs = self.under(finer, subjects[own], index[own]) if known is None else known[own]
            found.append((finer, off[own], theirs))
        return check, found

    def _finer(self, rule: Rule, *ladders: str) -> Rule:
        return rule.finer(ladders, self._finest_time)


def _moves(rule: Rule, finer: Floats, values: Floats, tolerance: Floats) -> Floats:
    """Return each subject's largest change, as a multiple of the error that is allowed."""
    with np.errstate(invalid="ignore"):
        changes = (finer - values) / tolerance
        if rule.is_random:
            noise = np.sqrt((changes**2).mean(axis=3)) / _RANDOM_NOISE
            changes = np.stack([noise, changes.mean(axis=3) / _RANDOM_BIAS], axis=3)
        return np.nan_to_num(np.abs(changes), nan=np.inf).max(axis=(1, 2, 3))


def _telling_draws(values: Floats) -> Ints:
    """Choose each subject's draws at evenly spaced ranks of its first quantities' last values."""
    subjects, quantities, _, draws = values.shape
    if draws <= WIDTH:
        return np.tile(np.arange(draws), (subjects, 1))
    used = min(quantities, 4)
    ranks = np.round(np.linspace(0.01, 0.99, WIDTH // used) * (draws - 1)).astype(np.intp)
    return np.argsort(values[:, :used, -1], axis=-1)[..., ranks].reshape(subjects, -1)
