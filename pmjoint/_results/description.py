"""Printed models and fits."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from .._fit import Fit
    from .._model import JointModel


def describe_model(model: "JointModel") -> str:
    design = model._design
    state, lines = design.state, []
    lines += [
        f"Joint model of {state['subjects']:,} subjects, {state['censored']:,} of them censored",
        "Markers",
    ]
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
    lines.append("Hazards")
    for name, cause in design.causes.items():
        baseline = f"{cause.spec.baseline} baseline" + f" by {cause.spec.strata}" * bool(
            cause.spec.strata
        )
        if knots := cause.baseline.knots:
            baseline += f", knots at {', '.join(f'{knot:.3g}' for knot in knots)}"
        lines.append(
            f"  {name}: {cause.spec.formula}  ({baseline}; {cause.state['count']:,} events)"
        )
    known = state["censored"] + sum(cause.state["count"] for cause in design.causes.values())
    if known < state["subjects"]:
        lines.append(f"  and {state['subjects'] - known:,} events of unknown cause")
    lines.append(f"Random effects: {model.random_effects}")
    if design.clock.is_delayed:
        lines.append(f"Delayed entry: population={model.population!r}")
    lines.append("Priors")
    lines += [f"  {name}: {text}" for name, text in model._priors.describe(design)]
    return "\n".join(lines)


def describe_fit(fit: "Fit") -> str:
    (chains, draws, _), checks, attributes = fit._params.shape, fit._diagnostics, fit._tree.attrs
    subjects, rule = fit.model._design.state["subjects"], repr(fit.integration)
    if fit.formulation == "sampled" or fit.model._discrete:
        rule = f"{fit.integration.time_nodes} time nodes"
    lines = [
        f"Fit of {subjects:,} subjects, {fit.formulation} formulation",
        f"{chains} chains of {draws:,} draws in {attributes['seconds']:.1f} s",
        f"Integration: {rule}, good to {attributes['integration_shift']:.2f} sd",
        f"Largest R-hat {np.max(checks.rhat):.3f}, lowest bulk ESS {np.min(checks.ess):,.0f}, "
        f"{checks.divergences} divergences",
    ]
    return "\n".join(lines + (fit.problems or ["All checks passed."]) + fit.notes)
