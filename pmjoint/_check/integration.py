"""How the log-likelihood settles as the integration gets finer."""

from dataclasses import replace

import numpy as np
import pandas as pd

from .._errors import SpecificationError
from .._inference.bound import BoundModel
from .._quadrature.rules import (
    GRID_DIRECTIONS,
    GaussHermite,
    Integration,
    MonteCarlo,
    check_integration,
    rule_sequence,
)
from .._report.table import Table
from .._typing import Floats

_REPLICATES = 16  # other seeds, whose spread is a Monte Carlo rule's standard error


def integration_table(model: BoundModel, params: Floats, rules: list[Integration] | None) -> Table:
    model.design.require("random effects")
    if not model.design.effects.is_continuous:
        raise SpecificationError("Discrete effects are summed exactly: there is nothing to check.")
    if rules is None:
        rank = model.likelihood(None).rank
        counts = (1, 2, 3, 5, 7, 9, 15, 21)[: 8 if rank < 3 else 10 - rank]
        rules = (
            rule_sequence(rank)[:5] if rank > GRID_DIRECTIONS else [GaussHermite(n) for n in counts]
        )

    def evaluate(integration: Integration) -> Floats:
        likelihood = model.likelihood(integration.time_nodes)
        return likelihood.pointwise(params, likelihood.rule(integration))

    for integration in rules:
        check_integration(integration)
    values, rows = [evaluate(integration) for integration in rules], []
    for integration, pointwise in zip(rules, values, strict=True):
        likelihood = model.likelihood(integration.time_nodes)
        errors = np.abs(pointwise - values[-1])
        worst = [i for i in np.argsort(-errors)[:3] if errors[i] > 0]
        row = {
            "nodes": len(likelihood.rule(integration).nodes(params).log_weights),
            "log_likelihood": pointwise.sum(),
            "error": pointwise.sum() - values[-1].sum(),
            "worst_error": errors.max(),
            "worst_subjects": model.study.ids[worst].tolist(),
        }
        if isinstance(integration, MonteCarlo):
            others = [replace(integration, random_seed=seed) for seed in range(_REPLICATES)]
            row["standard_error"] = np.std([evaluate(other).sum() for other in others], ddof=1)
        rows.append(row)
    return Table.of(
        pd.DataFrame(rows, pd.Index(map(repr, rules), name="rule")), "checks.integration"
    )
