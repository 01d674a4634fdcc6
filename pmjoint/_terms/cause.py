"""One cause's submodel: the rows of its log hazard, and its priors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from .._core import layout as slots
from .._core.terms import Term
from .._data.cohort import Cohort
from .._errors import SpecificationError, few
from .._spec import Hazard
from .._typing import Bools, Floats, Ints
from .associations import ASSOCIATIONS, Link, read_link
from .baselines import BASELINES, Baseline
from .clock import Clock
from .formula import Formula
from .marker import MarkerModel
from .parameters import WIDE, Centring, Coordinate, Layout, decorrelate
from .parsing import parse
from .trajectory import Trajectory

# An association is standardised by this many sds. A wider prior lets an effect that the data
# hardly see become a frailty of absurd size.
_SDS = 2.0
_SIZED_ON = 2000  # subjects


class Outcomes(NamedTuple):
    """How each subject's follow-up began and ended."""

    entry: Floats
    after: Floats  # an event lies in (after, end], or is at the end if the two are equal
    end: Floats
    cause: Ints  # -1 if censored; the number of causes if unknown


class Coefficient(NamedTuple):
    """A log hazard ratio: it multiplies a design column, and perhaps an association."""

    label: str
    column: int
    link: Link | None = None
    effect: int | None = None  # for shared()


def _formulas(spec: Hazard) -> dict[str, Formula]:
    text = str(spec.formula).strip().removeprefix("~").strip() or "1"
    # The baseline is the intercept, so factors are always coded against one.
    formulas = {"terms": Formula.read(parse(f"{text} + 1"), ASSOCIATIONS)}
    if spec.strata is not None:
        formulas["strata"] = Formula.read(parse(f"0 + C(`{spec.strata}`)"))
    return formulas


def _coefficients(formula: Formula, markers: dict[str, MarkerModel]) -> list[Coefficient]:
    found = []
    for j, (label, special) in enumerate(
        zip(formula.labels, formula.state["special"], strict=True)
    ):
        if len(special) > 1:
            raise SpecificationError(
                f"Cannot use {label!r}: an association can be multiplied by covariates, but not "
                "by another association."
            )
        if not special:
            found += [Coefficient(label, j)] * (label != "Intercept")
            continue
        link = read_link(text := special[0], formula.special[text], markers)
        marker = markers[link.marker]
        if ASSOCIATIONS[link.kind].rows:
            found.append(Coefficient(label, j, link))
        elif not marker.effects:
            raise SpecificationError(f"{text!r} needs a marker with random effects.")
        else:
            for d, effect in zip(marker.effects, marker.formulas["random"].labels, strict=True):
                found.append(Coefficient(label.replace(text, f"{text}[{effect}]"), j, link, d))
    return found


def learn_cause(
    name: str,
    spec: Hazard,
    cohort: Cohort,
    outcomes: Outcomes,
    is_own: Bools,
    markers: dict[str, MarkerModel],
    clock: Clock,
    size_of: Callable[[Link], "Size"],
) -> dict[str, Any]:
    """Work out what the model takes from the data: encodings, knots and scales for the priors.

    `size_of` gives an association's `typical_size`.
    """
    formulas = {key: formula.with_levels(cohort) for key, formula in _formulas(spec).items()}
    subject, entry, time = np.arange(len(cohort)), outcomes.entry, outcomes.end
    points = [(subject, time)] + [pair for f in formulas.values() for pair in f.changes(cohort)]
    if cohort.names.time in formulas["terms"].columns:
        points += [(subject, entry + (time - entry) * share) for share in (0.01, 1 / 3, 2 / 3)]
    subject, time = (np.concatenate(part) for part in zip(*points, strict=True))
    at_risk = (time > 0) & (time <= outcomes.end[subject])  # visits may lie outside follow-up
    subject, time = subject[at_risk], time[at_risk]
    formulas = {k: f.encode(f.frame(cohort, subject, time, True)) for k, f in formulas.items()}
    coefficients = _coefficients(formulas["terms"], markers)

    strata, labels, problems = np.ones((len(time), 1)), ["Intercept"], []
    if "strata" in formulas:
        strata = formulas["strata"].rows(cohort, subject, time, True)
        labels = formulas["strata"].labels
    events = is_own @ strata[: len(cohort)]
    if not is_own.any():
        problems.append(f"no subject has the status {few(spec.status or [name])}")
    elif not events.all():
        problems.append(f"there are no events in stratum {few(np.array(labels)[events == 0])}")
    design = formulas["terms"].rows(cohort, subject, time, True)
    columns = _stand_ins(strata, design, coefficients, markers, size_of)
    root, redundant = decorrelate(columns, labels + [c.label for c in coefficients])
    for link in {c.link for c in coefficients if c.link and c.link.kind == "slope"}:
        if not any(cohort.names.time in part.columns for part in markers[link.marker].parts):
            problems.append(f"slope({link.marker}) is constant, as that marker has no time in it")
    exposure = (outcomes.end - outcomes.entry).sum()
    knots = _knots(spec, outcomes, is_own, clock)
    return {
        "formulas": {key: formula.state for key, formula in formulas.items()},
        "knots": knots,
        "start": clock.start if clock.start < min(knots, default=np.inf) else 0.0,
        "ties": _heavy_ties(outcomes, is_own),
        "root": root,
        "centring": _centring(strata, design, coefficients, markers, size_of),
        "log_rate": float(np.log(max(int(is_own.sum()), 0.5) / exposure)),
        "count": int(is_own.sum()),
        "problems": [f"In hazard {name!r}, {problem}." for problem in problems + redundant],
    }


class Size(NamedTuple):
    """An association's value among a study's subjects, roughly."""

    mean: float
    sd: float  # between subjects, around the trend
    row: Floats  # the mean of its columns of X


def typical_size(link: Link, path: Trajectory, outcomes: Outcomes) -> Size:
    subject = np.arange(0, len(outcomes.end), len(outcomes.end) // _SIZED_ON + 1)
    rows = path.rows(link, subject, (outcomes.entry + outcomes.end)[subject] / 2)
    marker, (x, z) = path.marker, np.split(rows, [len(path.marker.coef)], axis=1)
    kept = slice(len(marker.scales.coef) - x.shape[1], None)  # an ordinal marker has no intercept
    basis, _, sds = marker.effect_scales
    between = np.sqrt(((z @ basis * sds) ** 2).sum(axis=1).mean())
    # Without a random effect in it, only covariates and time tell subjects apart.
    spreads = x.std(axis=0) / np.diag(marker.state["root"])[kept]
    sd = between or marker.scales.residual * np.linalg.norm(spreads)
    return Size(float(x.mean(axis=0) @ marker.scales.coef[kept]), float(sd), x.mean(axis=0))


def _stand_ins(
    strata: Floats,
    design: Floats,
    coefficients: list[Coefficient],
    markers: dict[str, MarkerModel],
    size_of: Callable[[Link], "Size"],
) -> Floats:
    """Return rows with about the cross-products that the hazard's columns will have.

    An association's value is not yet known, so it stands in as an independent variable with its
    rough mean and sd. The first block of rows holds the means, and each further one an sd.
    """
    keys = list(dict.fromkeys((c.link, c.effect) for c in coefficients if c.link))
    blocks = np.zeros((1 + len(keys), len(design), strata.shape[1] + len(coefficients)))
    blocks[0, :, : strata.shape[1]] = strata
    for j, (_, column, link, effect) in enumerate(coefficients, strata.shape[1]):
        if link is None:
            blocks[0, :, j] = design[:, column]
        elif effect is None:
            own, (mean, sd, _) = [0, 1 + keys.index((link, None))], size_of(link)
            blocks[own, :, j] = np.outer([mean, _SDS * sd], design[:, column])
        else:
            marker = markers[link.marker]
            basis, _, sds = marker.effect_scales
            own = [1 + keys.index((link, d)) for d in marker.effects]
            blocks[own, :, j] = np.outer(
                basis[effect - marker.effects.start] * _SDS * sds, design[:, column]
            )
    return blocks.reshape(-1, blocks.shape[2]) * np.sqrt(len(blocks))


def _centring(
    strata: Floats,
    design: Floats,
    coefficients: list[Coefficient],
    markers: dict[str, MarkerModel],
    size_of: Callable[[Link], Size],
) -> list[dict[str, Any]]:
    """Describe the mean of each association with an ordinal marker. See `Centring`."""
    own = np.hstack([strata, design[:, [c.column for c in coefficients if not c.link]]])
    return [
        {"term": j, "row": size_of(link).row, "shares": np.linalg.lstsq(own, design[:, column])[0]}
        for j, (_, column, link, effect) in enumerate(coefficients)
        if link and effect is None and markers[link.marker].categories is not None
    ]


def _heavy_ties(outcomes: Outcomes, is_own: Bools) -> int:
    """Count the repeats of each exact time that holds over a twentieth of a cause's events."""
    times = outcomes.end[is_own & (outcomes.after == outcomes.end)]
    counts = np.unique(times, return_counts=True)[1]
    return int((counts[counts > len(times) / 20] - 1).sum())


def _knots(spec: Hazard, outcomes: Outcomes, is_own: Bools, clock: Clock) -> list[float]:
    baseline, horizon = BASELINES[spec.baseline], clock.horizon
    if isinstance(spec.knots, tuple):
        # A spline is constant past the longest follow-up, so it has no use for later knots.
        edges = [0.0, *spec.knots, np.inf if baseline.has_jumps else horizon]
        if not (np.diff(edges) > 0).all():
            raise SpecificationError(
                f"Knots must increase, and lie between 0 and the longest follow-up, {horizon:g}."
            )
        return list(spec.knots)
    count = baseline.default_knots if spec.knots is None else spec.knots
    # Splines share knots across causes. Each piece of a step function needs events of its own.
    times = np.unique(outcomes.end[is_own if baseline.has_jumps else outcomes.cause >= 0])
    if not isinstance(count, int | np.integer) or (baseline.has_jumps and len(times) < 2):
        return []
    if len(times) < 2:
        times = np.array([clock.start, horizon])
    count = min(count, len(times) - 1) if baseline.has_jumps else count
    return list(np.quantile(times, np.arange(1, count + 1) / (count + 1)).tolist())


@dataclass(frozen=True, eq=False)
class CauseModel:
    name: str
    spec: Hazard
    formulas: dict[str, Formula]
    state: dict[str, Any]
    layout: Layout
    markers: dict[str, MarkerModel]
    coefficients: list[Coefficient]
    coef: Ints  # their positions
    baseline: Baseline
    strata: list[Any]  # [None] if there are none
    at: Ints  # (strata, parameters): positions of the baselines' parameters

    @classmethod
    def create(
        cls,
        name: str,
        spec: Hazard,
        state: dict[str, Any],
        layout: Layout,
        markers: dict[str, MarkerModel],
        clock: Clock,
    ) -> Self:
        """Add the cause's parameters to `layout`."""
        formulas = {k: f.restore(state["formulas"][k]) for k, f in _formulas(spec).items()}
        coefficients = _coefficients(formulas["terms"], markers)
        coef = layout.add(f"{name}_coef", f"{name}_term", [c.label for c in coefficients])
        baseline = BASELINES[spec.baseline](
            tuple(state["knots"]), state["start"], clock.horizon, clock.typical, state["ties"]
        )
        strata: list[Any] = [None]
        if "strata" in formulas:
            (transform,) = formulas["strata"].state["transforms"].values()
            strata = transform["levels"]
        blocks = []
        for suffix, size in baseline.variables().items():
            keys = [(s, j) for s in strata for j in (range(size) if size else [None])]
            labels = [", ".join(str(part) for part in key if part is not None) for key in keys]
            dim = f"{name}_basis" if size else f"{name}_stratum" if spec.strata else None
            blocks.append(layout.add(f"{name}_{suffix}", dim, labels).reshape(len(strata), -1))
        return cls(
            name,
            spec,
            formulas,
            state,
            layout,
            markers,
            coefficients,
            coef,
            baseline,
            strata,
            np.hstack(blocks),
        )

    @property
    def links(self) -> list[Link]:
        """The associations that follow a trajectory."""
        return [c.link for c in self.coefficients if c.link and c.effect is None]

    def baseline_terms(self, time: Floats, strata: Floats) -> list[Term]:
        """Describe log lambda_0. `strata` (rows, strata) says which one each row is in."""
        return [
            Term(slots.OFFSET, column * inside, factor, self.layout.one)
            for at, inside in zip(self.at, strata.T, strict=True)
            for column, factor in self.baseline.columns(time, at, self.layout)
        ]

    def terms(
        self, cohort: Cohort, subject: Ints, time: Floats, follow: Callable[[Link], Floats]
    ) -> list[Term]:
        """Describe the log hazard. `follow` gives an association's rows [X, Z]."""
        design = self.formulas["terms"].rows(cohort, subject, time, True)
        strata = np.ones((len(time), 1))
        if "strata" in self.formulas:
            strata = self.formulas["strata"].rows(cohort, subject, time, True)
        terms = self.baseline_terms(time, strata)
        for position, (_, j, link, effect) in zip(self.coef, self.coefficients, strict=True):
            if link is None or effect is not None:
                slot = slots.OFFSET if effect is None else slots.LOADING + effect
                terms.append(Term(slot, design[:, j], position, self.layout.one))
                continue
            terms += self.markers[link.marker].predictor(
                follow(link) * design[:, j, None], position
            )
        return terms

    def centring(self) -> list[Centring]:
        found, strata = [], len(self.strata)
        plain = [
            position for position, c in zip(self.coef, self.coefficients, strict=True) if not c.link
        ]
        for each in self.state["centring"]:
            link = self.coefficients[each["term"]].link
            assert link is not None
            shifts = dict(zip(plain, each["shares"][strata:], strict=True))
            for at, share in zip(self.at, each["shares"], strict=False):
                shifts |= dict.fromkeys(self.baseline.constant(at), share)
            mean = dict(zip(self.markers[link.marker].coef, each["row"], strict=True))
            found.append(Centring(self.coef[each["term"]], mean, shifts))
        return found

    def priors(self) -> list[Coordinate]:
        root, count = np.asarray(self.state["root"]), len(self.strata)
        note = f"Normal, sd {WIDE:g}, on standardised and decorrelated columns"
        priors = {
            position: Coordinate("Normal", 0.0, WIDE, note, dict(zip(self.coef, row, strict=True)))
            for position, row in zip(self.coef, root[count:, count:], strict=True)
        }
        rate = self.state["log_rate"]
        note = f"a typical subject's log hazard ~ Normal({rate:.3g}, {2 * WIDE:g})"
        for s, at in enumerate(self.at):
            means = dict(zip(self.coef, root[s, count:] / root[s, s], strict=True))
            level = Coordinate(
                "Normal",
                rate + self.baseline.shift(),
                2 * WIDE,
                note,
                means | self.baseline.level(at),
            )
            priors |= dict(zip(at, [level, *self.baseline.shape_priors(at)], strict=True))
        return [priors[position] for position in sorted(priors)]
