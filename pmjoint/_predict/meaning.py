"""Says whether several fits' results mean the same, so that their draws can be mixed."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from .._errors import SpecificationError, few
from .._model.design import Design
from .._typing import Floats


def _as_text(learned: Any) -> str:
    """Write what was learned so that it compares alike before and after a fit is saved."""
    return json.dumps(learned, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x))


def _marker_meaning(design: Design, name: str) -> Any:
    if (marker := design.markers.get(name)) is None:
        return None
    response = marker.response
    learned = _as_text(response.state.get("transforms", {}))
    return str(response), learned, marker.categories, marker.spec.trials, marker.spec.offset


def common_markers(designs: Sequence[Design]) -> list[str]:
    """List the markers that every design has, each as the same response on the same scale."""
    first = designs[0]
    return [
        name
        for name in first.markers
        if all(_marker_meaning(d, name) == _marker_meaning(first, name) for d in designs)
    ]


def have_same_markers(designs: Sequence[Design]) -> bool:
    return all(list(design.markers) == common_markers(designs) for design in designs)


def refuse_other_markers(designs: Sequence[Design]) -> None:
    common = common_markers(designs)
    if others := [name for design in designs for name in design.markers if name not in common]:
        forms = [str(d.markers[others[0]].response) for d in designs if others[0] in d.markers]
        raise SpecificationError(
            f"The fits do not all model {others[0]!r} as the same response on the same scale (they "
            f"have {few(forms)}), so its values cannot be averaged. Ask each of `.fits` on its "
            "own. Their risks can be mixed."
        )


def refuse_other_hazards(designs: Sequence[Design]) -> None:
    def meaning(design: Design) -> Any:
        graph = design.graph
        statuses = [frozenset(graph.statuses[kind]) for kind in graph.kind]
        return graph.hazards, statuses, graph.at_risk.tolist(), graph.is_recurrent.tolist()

    if any(meaning(design) != meaning(designs[0]) for design in designs):
        raise SpecificationError(
            "The fits must have the same hazards, in the same order and for the same statuses."
        )


def refuse_other_terms(designs: Sequence[Design]) -> None:
    """Refuse to mix coefficients, unless they multiply the same columns in every design."""

    def meaning(design: Design) -> str:
        variables = [
            v.rows for k, v in design.layout.variables.items() if k not in _baselines(design)
        ]
        markers = [_marker_meaning(design, name) for name in design.markers]
        return _as_text([variables, markers, [f.state["transforms"] for f in design.predictors]])

    if len(set(map(meaning, designs))) > 1:
        raise SpecificationError(
            "The fits' parameters differ, or are for other responses, knots, centres or scales, so "
            "they cannot be mixed. Predictions and contrasts can. Give splines their `knots=` and "
            "`boundary=`, and write I(age - 50) for center(age)."
        )


def _baselines(design: Design) -> dict[str, Any]:
    """Map each baseline's variables to what they mean."""
    return {
        f"{name}_{suffix}": (type(baseline), baseline.knots and baseline.edges.tolist())
        for name, cause in design.causes.items()
        for baseline in [cause.baseline]
        for suffix in baseline.variables()
    }


def common_variables(designs: Sequence[Design]) -> list[str]:
    """List the variables of designs with the same terms, but for baselines that are not alike."""
    baselines = [_baselines(design) for design in designs]
    return [
        name
        for name in designs[0].layout.variables
        if all(each.get(name) == baselines[0].get(name) for each in baselines)
    ]


def weighted_mean[T: pd.DataFrame](frames: Sequence[T], weights: Floats, columns: list[Any]) -> T:
    """Average these columns of several fits' tables, which must be alike in all else."""
    first = frames[0]
    for frame in frames[1:]:
        is_alike = frame.columns.equals(first.columns) and frame.index.equals(first.index)
        if not is_alike or not frame.drop(columns=columns).equals(first.drop(columns=columns)):
            raise SpecificationError(
                "The fits differ in their subjects, values or terms, so these results cannot be "
                "averaged. Ask each of `.fits` on its own."
            )
    first[columns] = np.tensordot(weights, [frame[columns].to_numpy() for frame in frames], 1)
    return first
