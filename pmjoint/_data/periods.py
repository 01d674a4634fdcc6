"""Explains what to write for (start, stop] rows that cannot be read as they stand."""

from typing import Any

import pandas as pd

from .._errors import DataError
from . import columns as col
from .names import Names


def advice_on_gaps(names: Names) -> str:
    """Show how to close the gaps between rows, and how to end follow-up at the first."""
    id, start, stop = map(repr, (names.id, names.start, names.follow_up))
    return (
        "Only a recurrent hazard can pause. If an event in a gap would have been recorded, "
        "close the gaps:\n"
        f"    rows = subjects.sort_values([{id}, {start}])\n"
        f"    rows[{stop}] = rows.groupby({id})[{start}].shift(-1).fillna(rows[{stop}])\n"
        "If it would have been missed, end follow-up at the first gap, and give "
        "late_visits='drop':\n"
        f"    rows = subjects.sort_values([{id}, {start}])\n"
        f"    is_resumed = rows[{start}] > rows.groupby({id})[{stop}].shift()\n"
        f"    rows = rows[~is_resumed.groupby(rows[{id}]).cummax()]\n"
        "Either way, give `rows` as the subjects."
    )


def refuse_other_layouts(subjects: Any, names: Names) -> None:
    """Raise if a subjects table that could not be read has a fault that is easy to name."""
    if not col.is_table(subjects):
        return
    table = col.tidy(subjects, "subjects")
    if names.start is not None and col.find(names.start, table.columns) is None:
        error = col.no_such_column(names.start, table.columns, "the subjects table")
        raise DataError(f"`start=` names the column with each row's start. {error}") from None
    start = names.start or "Tstart"
    if {names.id, names.follow_up, start, "from", "to", "status"} <= set(table.columns):
        key = [names.id] if names.start is None else [names.id, start]
        if table.duplicated(key).any() and table["status"].isin([0, 1]).all():
            raise DataError(_advice_on_mstate(table, names, start)) from None


def _advice_on_mstate(table: pd.DataFrame, names: Names, start: str) -> str:
    """Restate the long table of R's mstate, which has a row for each transition at risk."""
    origins, targets = col.plain(table["from"]), col.plain(table["to"])
    entered = origins[table.sort_values(start).drop_duplicates(names.id).index]
    unreached = entered[~entered.isin(targets)]
    first = (unreached if len(unreached) else entered).mode().tolist()[0]
    is_numbered = targets.dtype.kind in "iu" and not targets.isin([0]).any()
    censored = 0 if is_numbered else "censored"
    lines = [
        f"rows = subjects.sort_values([{names.id!r}, {start!r}, 'status'])",
        f"rows = rows.drop_duplicates([{names.id!r}, {start!r}, 'from'], keep='last')",
        f"rows['status'] = rows['to'].astype(object).where(rows['status'] == 1, {censored!r})",
    ]
    options = (
        f"id={names.id!r}, time={names.time!r}, start={start!r}, follow_up={names.follow_up!r}, "
        f"status='status', censored={censored!r}"
    )
    if (entered != first).any():
        # An event at entry says in which state a subject enters.
        lines += [
            f"entered = rows.drop_duplicates({names.id!r}).query({f'`from` != {first!r}'!r})",
            f"events = entered[[{names.id!r}]].assign(status=entered['from'])",
            f"events[{names.time!r}] = entered[{start!r}]",
        ]
        options += ", events=events"
    lines += [f"study = Study(visits, rows, {options})", "hazards = {"]
    for origin, target in sorted(set(zip(origins.tolist(), targets.tolist(), strict=True))):
        after = f", after={origin!r}"
        if origin == first:
            after = f", after=[None, {first!r}]" if targets.isin([first]).any() else ""
        lines.append(f"    {f'{origin} to {target}'!r}: Hazard('1', status={target!r}{after}),")
    return (
        "The subjects table looks like mstate's long format, with a row for each transition at "
        "risk. Keep one row for each stay in a state, with the next state as its status, and "
        "give each transition a hazard:\n"
        + "".join(f"    {line}\n" for line in [*lines, "}"])
        + "Each hazard has its own coefficients, so write plain covariates in place of '1'. "
        "Columns that differ by transition, as from expand.covs, would give the outcome away."
    )
