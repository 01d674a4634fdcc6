"""Builds and fits a study's model, and compares its parameters with the true ones."""

import pickle
import time

import pmjoint as pj

LEVELS = (0.5, 0.9, 0.95)


def build_model(case):
    options = dict(case.model)
    if isinstance(options.get("random_effects"), dict):
        options["random_effects"] = pj.LatentClasses(**options["random_effects"])
    if "horseshoe" in options:
        options["priors"] = {options.pop("horseshoe"): pj.Prior("Horseshoe")}
    return pj.JointModel(
        pj.Study(case.visits, case.subjects, events=case.events, **case.study),
        {name: pj.Marker(**keywords) for name, keywords in case.markers.items()},
        {name: pj.Hazard(**keywords) for name, keywords in case.hazards.items()},
        **options,
    )


def kind_of_parameter(case, row):
    variable, _, label = row.partition("[")
    owner, _, role = variable.partition("_")
    if owner in case.markers:
        return "marker coefficient" if role == "coef" else f"marker {role}"
    if owner in case.hazards and role != "coef":
        return f"baseline {role}"
    if owner in case.hazards:
        is_association = any(f"({name}" in label for name in case.markers)
        return "association" if is_association else "hazard covariate"
    return variable


def saved_path(folder, seed):
    """Fits are pickled, since `save` would first compute every subject's effects."""
    return folder / f"{seed}.pickle"


def fit_or_load(case, seed, folder, draws=None):
    """The fit, and the seconds that it took. They are None if it was already in the `folder`."""
    if folder is not None and saved_path(folder, seed).exists():
        return pickle.loads(saved_path(folder, seed).read_bytes()), None
    start = time.perf_counter()
    fit = build_model(case).fit(draws=draws, random_seed=seed, progressbar=False)
    return fit, time.perf_counter() - start


def judge_fit(case, fit):
    # Summaries, since `fit.idata` would also compute every subject's effects.
    summaries = [fit.summary(kind="stats", ci_prob=level, ci_kind="eti") for level in LEVELS]
    parameters = {
        row: {
            "kind": kind_of_parameter(case, row),
            "truth": truth,
            "mean": summaries[0]["mean"][row],
            "sd": summaries[0]["sd"][row],
            **{
                f"{level:.0%}": bool(lower <= truth <= upper)
                for level, summary in zip(LEVELS, summaries, strict=True)
                for lower, upper in [summary.filter(like="eti").loc[row]]
            },
        }
        for row, truth in case.truth.items()
    }
    return {
        "outcome": "failed checks" if fit.problems else "passed",
        "formulation": fit.formulation,
        "integration": str(fit.integration),
        "problems": [str(problem) for problem in fit.problems],
        "parameters": parameters,
    }
