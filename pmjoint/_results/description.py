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
    lines += [f"Random effects: {model.random_effects}", "Priors"]
    lines += [f"  {name}: {text}" for name, text in model._priors.describe(design)]
    return "\n".join(lines)


def describe_fit(fit: "Fit") -> str:
    chains, draws, _ = fit._params.shape
    diagnostics = fit._diagnostics
    rule = (
        f"{fit.integration.time_nodes} time nodes"
        if fit.formulation == "sampled" or fit.model._discrete
        else fit.integration
    )
    return "\n".join(
        [
            f"Fit of {fit.model._design.state['subjects']:,} subjects, {fit.formulation} formulation ({rule})",
            f"{chains} chains of {draws:,} draws in {fit.idata.attrs['seconds']:.1f} s; largest R-hat "
            f"{np.max(diagnostics.rhat):.3f}, lowest bulk ESS {np.min(diagnostics.ess):,.0f}, "
            f"{diagnostics.divergences} divergences",
            *(fit.problems or ["All checks passed."]),
        ]
    )
