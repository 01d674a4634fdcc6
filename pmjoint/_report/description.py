"""Printed models and fits."""

import numpy as np

from .._errors import few
from .._inference.bound import BoundModel
from .._inference.posterior import Posterior
from .._model.design import Design
from .._model.knots import as_arguments
from .._model.learned import learned_calls


def describe_model(model: BoundModel) -> str:
    design = model.design
    state, lines = design.state, []
    censored = f", {state['censored']:,} of them censored" if design.names.has_outcomes else ""
    lines += [f"Joint model of {state['subjects']:,} subjects{censored}", "Markers"]
    for name, marker in design.markers.items():
        spec = marker.spec
        options = [
            f"{key}={value!r}" for key, value in list(vars(spec).items())[3:] if value is not None
        ]
        details = [
            spec.family,
            f"random: {marker.formulas['random']}",
            *options,
            f"{marker.state['count']:,} values",
        ]
        lines.append(f"  {name}: {spec.formula}  ({'; '.join(details)})")
    lines += ["  none"] * (not design.markers)
    lines.append("Hazards")
    for name, cause in design.causes.items():
        baseline = f"{cause.spec.baseline} baseline"
        if cause.spec.strata:
            baseline += f" by {' and '.join(cause.spec.stratified_by)}"
        options = ["recurrent"] * cause.spec.recurrent + ["gap clock"] * (cause.spec.clock == "gap")
        options += [f"visits of {cause.spec.visits}"] * bool(cause.spec.visits)
        options += [f"after {few(cause.spec.after)}"] if cause.spec.after else []
        options += ["found at visits"] * (design.graph.kind_of(name) in design.hidden)
        options += [f"stays of {cause.stays.mean:.3g} on average"] * bool(cause.stays.mean)
        options += [f"offset {cause.spec.offset}"] * bool(cause.spec.offset)
        baseline = "; ".join([*options, baseline])
        if knots := cause.baseline.knots:
            baseline += f", knots at {', '.join(f'{knot:.3g}' for knot in knots)}"
        lines.append(
            f"  {name}: {cause.spec.formula}  ({baseline}; {cause.state['count']:,} events)"
        )
    known = state["censored"] + sum(cause.state["count"] for cause in design.causes.values())
    if unknown := state.get("unknown", state["subjects"] - known):
        lines.append(f"  and {unknown:,} events of unknown cause")
    lines += ["  none"] * (not design.causes)
    has_effects = design.effects.q or design.membership
    lines.append(
        f"Random effects: {design.specification.random_effects if has_effects else 'none'}"
    )
    if design.clock.is_delayed:
        lines.append(f"Delayed entry: population={design.clock.population!r}")
    lines.append("Priors")
    lines += [f"  {name}: {text}" for name, text in model.priors.describe(design)]
    if learned := _describe_learned(design):
        lines += ["Learned from the study", *learned]
    return "\n".join(lines)


def _describe_learned(design: Design) -> list[str]:
    """Write out knots, centres and scales, so that they can be pasted into another model."""
    parts = {**design.sources.predictors, **design.causes, "membership": design.membership}
    lines = [
        f"  {name}: {call} is {explicit}"
        for name, part in parts.items()
        for formula in (part.formulas.values() if part else ())
        for calls in learned_calls(formula).values()
        for call, explicit in calls.items()
    ]
    lines += [
        f"  {name}: the baseline has {as_arguments(cause.spec, cause.baseline.edges)}"
        for name, cause in design.causes.items()
        if cause.baseline.default_knots
    ]
    return list(dict.fromkeys(lines))


def describe_fit(posterior: Posterior, verdict: list[str]) -> str:
    (chains, draws, _), checks, record = (
        posterior.params.shape,
        posterior.diagnostics,
        posterior.record,
    )
    design, rule = posterior.model.design, repr(posterior.integration)
    if record["formulation"] == "sampled" or not design.effects.is_continuous:
        rule = f"{posterior.integration.time_nodes} time nodes"
    seconds = f" in {record['seconds']:.1f} s" if "seconds" in record else ""
    lines = [
        f"Fit of {design.state['subjects']:,} subjects, {record['formulation']} formulation",
        f"{chains} chains of {draws:,} draws{seconds}",
        f"Integration: {rule}, good to {record['integration_shift']:.2f} sd"
        if "integration_shift" in record
        else "Integration: not known, as the draws were made elsewhere or are too few",
        f"Largest R-hat {np.max(checks.rhat):.3f}, lowest bulk ESS {np.min(checks.ess):,.0f}, "
        f"{checks.divergences} divergences",
    ]
    return "\n".join(lines + verdict)
