"""The likelihood's terms at given random effects, and the shortcuts that people build from them."""

from typing import Any

import numpy as np
import pandas as pd

from .._errors import SpecificationError, choose, few
from .._inference.bound import BoundModel
from .._inference.pointwise import precisely
from .._kernel.likelihood import Likelihood
from .._kernel.shard import Shard
from .._model.histories import Histories
from .._model.records import Records
from .._model.rows import factors, total
from .._quadrature.rules import FINE_TIME_NODES
from .._report.table import Table
from .._typing import Floats


def _read_effects(model: BoundModel, re: Any) -> Floats:
    ids, labels = model.study.ids, model.design.effects.labels
    if isinstance(re, pd.Series) and len(labels) == 1 and set(re.index) == set(ids):
        re = re.to_frame(labels[0])
    if isinstance(re, pd.DataFrame):
        if len(absent := ids.difference(re.index)):
            raise SpecificationError(f"`re` needs the ids as its index, and lacks {few(absent)}.")
        re = re.loc[ids]
    names = (
        re.columns
        if isinstance(re, pd.DataFrame)
        else re.index
        if isinstance(re, pd.Series)
        else None
    )
    if names is not None and not isinstance(names, pd.RangeIndex):
        if set(names) != set(labels):
            raise SpecificationError(f"The effects in `re` must be {few(labels, 30)}.")
        re = re[labels]
    values = np.atleast_1d(np.asarray(re, float))
    if (
        values.shape not in ((len(labels),), (len(ids), len(labels)))
        or not np.isfinite(values).all()
    ):
        raise SpecificationError(
            f"`re` needs a number for each of {few(labels, 30)}, for all or by subject."
        )
    return np.broadcast_to(values, (len(ids), len(labels)))


def _halves(records: Records) -> tuple[Likelihood, Likelihood]:
    """Return the likelihoods of the markers alone and of the events alone."""
    if records.is_mixture:
        raise SpecificationError(
            "Latent classes tie a subject's values and events together even given b, so they have "
            "no separate terms. `log_likelihood` and `fit.class_probabilities()` work."
        )
    return Likelihood(records.without_events(), 1), Likelihood(
        records, FINE_TIME_NODES, markers=False
    )


def terms(model: BoundModel, params: Floats, re: Any) -> pd.DataFrame:
    records, design, effects = model.records, model.design, _read_effects(model, re)
    markers, events = _halves(records)
    columns = {
        "markers": markers.conditional(params, effects),
        "event": events.conditional(params, effects),
        "prior": design.effects.log_density(params, effects),
    }
    if events.has_entry:
        columns["entry"] = precisely(records, events, params).by_subject(Shard.log_entry, params)
    at_end, totals = [], []
    for subject in records.runs():
        hazards, at_risk = records.hazards_at(subject, records.outcomes.end[subject])
        rates = [np.exp(rows.predictor(factors(params), effects)) for rows in hazards]
        at_end.append(np.reshape(rates, at_risk.T.shape) * at_risk.T)
        rows = records.event_rows(Histories.recorded(records.outcomes, subject), FINE_TIME_NODES)
        sums = [total(each, params, effects[subject]) for each in rows[: len(hazards)]]
        totals.append(np.reshape(sums, at_risk.T.shape))
    for name, hazard, integral in zip(
        design.causes, np.hstack(at_end), np.hstack(totals), strict=True
    ):
        columns |= {f"{name}_hazard": hazard, f"{name}_cumulative_hazard": integral}
    transitions = np.hstack(totals)[~design.graph.is_recurrent[design.graph.kind]]
    return pd.DataFrame(columns | {"survival": np.exp(-transitions.sum(axis=0))}, model.study.ids)


def shortcuts(model: BoundModel, params: Floats, re: Any) -> pd.DataFrame:
    records = model.records
    joint, (markers, events) = precisely(records, model.likelihood(None), params), _halves(records)
    effects = joint.by_subject(Shard.means, params) if re is None else _read_effects(model, re)
    plug_in = markers.conditional(params, effects) + events.conditional(params, effects)
    halves = (records.without_events(), markers), (records, events)
    separate = sum(precisely(*half, params).log_likelihood(params) for half in halves)
    columns = {
        "joint": joint.log_likelihood(params),
        "plug_in (not the likelihood)": plug_in - joint.by_subject(Shard.log_entry, params),
        "separate (not the likelihood)": separate,
    }
    return pd.DataFrame(columns, model.study.ids)


def integrand(model: BoundModel, params: Floats, subject: Any, effect: str | None) -> Table:
    design = model.design
    design.require("random effects")
    if not design.effects.is_continuous:
        raise SpecificationError(
            "Discrete effects have no density. See `fit.class_probabilities()`."
        )
    labels = design.effects.labels
    d = choose({label: d for d, label in enumerate(labels)}, effect or labels[0], "effect")
    records = Records.of(design, model.study.select([subject]))
    joint, (markers, events) = Likelihood(records, FINE_TIME_NODES), _halves(records)
    mean = precisely(records, joint, params).by_subject(Shard.means, params)[0]
    values, weights = design.effects.along(params, np.eye(1, len(labels), d))
    reach = max(3 * np.sqrt(weights @ values[:, 0] ** 2), 1.3 * abs(mean[d]))
    # The second grid resolves a peak far narrower than the prior.
    grid = np.union1d(
        np.linspace(-reach, reach, 121), mean[d] + reach / 10 * np.linspace(-1, 1, 80) ** 3
    )
    effects = np.where(np.arange(len(labels)) == d, grid[:, None], mean)
    columns = {
        "markers": np.concatenate([markers.conditional(params, b) for b in effects]),
        "event": np.concatenate([events.conditional(params, b) for b in effects]),
        "prior": design.effects.log_density(params, effects),
    }
    frame = pd.DataFrame(
        columns | {"product": sum(columns.values())}, pd.Index(grid, name=labels[d])
    )
    return Table.of(frame, "checks.integrand", subject=subject)
