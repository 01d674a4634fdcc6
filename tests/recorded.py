"""Studies whose events are recorded in many ways, simulated with none of pmjoint's code.

A marker with a random intercept and slope drives two causes, or illness and death, or flares and
death. `Design` says how that was recorded. Each study comes with its true model.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

import pmjoint as pj

LENGTH = 8
MARKER_TRUTH = {"y_coef[Intercept]": 0.0, "y_coef[t]": 0.1, "y_sigma": 0.4}
MARKER_TRUTH |= {"re_sd[y:Intercept]": 0.8, "re_sd[y:t]": 0.15, "re_corr[y:Intercept, y:t]": 0.0}
# For each hazard: its rate, and its log hazard ratios for the marker and for x.
RATES = {
    "causes": {"a": (0.1, 0.7, 0.8), "b": (0.04, 0.0, 0.0)},
    "illness": {"ill": (0.15, 0.6, 0.5), "dead": (0.04, 0.0, 0.0), "later": (0.2, 0.4, 0.0)},
    "flares": {"flare": (0.4, 0.6, 0.5), "dead": (0.06, 0.5, 0.0)},
}


@dataclass(frozen=True)
class Design:
    history: str = "causes"
    visits: str = "yearly"  # a schedule; see `schedule`
    checks: str | None = None  # a schedule, or "visits"; None if all times are exact
    found: tuple = ("a", "b", "ill")  # the events that are found only at checks
    values_stop: str = "event"  # or at the "clean check" or the "finding"; for illness, "never"
    checks_stop: bool = False  # once they have found the illness
    censoring: str = "uniform"  # or at the "last check", "last visit", "closing date", or "by x"
    late_entry: bool = False
    from_entry: bool = True  # schedules and rounding count from entry
    unit: float = 0.0  # to which times are rounded
    rounding: str = "ceil"
    unknown: float = 0.0
    missing: float = 0.0
    stays: bool = False
    value_at_event: bool = False
    switch: str | None = None  # x turns to 1 at a random visit, as "rows" or the "visits" record


def schedule(rng, name, x):
    """One subject's times after 0."""
    steps = np.arange(1, 200)
    return {
        "quarterly": lambda: steps / 4,
        "yearly": lambda: 1.0 * steps,
        "two-yearly": lambda: 2.0 * steps,
        "jittered": lambda: 1.5 * steps + rng.uniform(-0.3, 0.3, len(steps)),
        "own gap": lambda: rng.uniform(0.5, 2.5) * steps,
        "by x": lambda: (0.5 if x else 2.0) * steps,
        "irregular": lambda: np.cumsum(rng.exponential(1.2, len(steps))),
        "widening": lambda: 0.25 * steps**2,
        "missed": lambda: 1.0 * steps[rng.random(len(steps)) < 0.7],
        "once": lambda: np.r_[rng.uniform(0.5, LENGTH), 1000],
    }[name]()


def _event_time(rng, hazard, start, line, x):
    """Invert the cumulative hazard, which has a closed form for a straight marker."""
    rate, by_marker, by_x = hazard
    now, slope = (
        rate * np.exp(by_marker * (line[0] + line[1] * start) + by_x * x),
        by_marker * line[1],
    )
    level = rng.exponential() / now
    if slope == 0:
        return start + level
    return start + np.log1p(slope * level) / slope if slope * level > -1 else np.inf


def _history(rng, design, entry, line, x):
    """The true events, as (time, status, length of stay), until long after any censoring."""
    rates = RATES[design.history]
    first = {
        name: _event_time(rng, rates[name], entry, line, x) for name in rates if name != "later"
    }
    if design.history == "flares":
        events, time = [], first["flare"]
        while time < min(first["dead"], entry + 2 * LENGTH):
            stay = rng.choice([0.1, 0.2, 1.0]) * design.stays
            events.append((time, "flare", stay))
            time = _event_time(rng, rates["flare"], time + stay, line, x)
        return [*events, (first["dead"], "dead", 0)]
    name = min(first, key=first.get)
    if name != "ill":
        return [(first[name], name, 0)]
    death = _event_time(rng, rates["later"], first[name], line, x)
    return [(first[name], "ill", 0), (death, "dead", 0)]


def _subject(rng, design):
    """One subject's row, times of visits with their values, and rows of events."""
    x, line = rng.integers(2), (rng.normal(0, 0.8), rng.normal(0.1, 0.15))
    entry = rng.uniform(0, 3) * design.late_entry
    origin, x = entry * design.from_entry, 0 if design.switch else x

    def planned(name):
        times = origin + schedule(rng, name, x)
        return np.r_[entry, times[times > entry]]

    def rounded(time, earliest=entry):
        if not design.unit or np.isinf(time):
            return time
        least = np.floor((earliest - origin) / design.unit + 1e-6) + 1
        units = getattr(np, design.rounding)((time - origin) / design.unit)
        return origin + design.unit * max(units, least)

    visits = planned(design.visits)
    checks = visits if design.checks in (None, "visits") else planned(design.checks)
    censoring = entry + rng.uniform(3, LENGTH)
    if design.censoring == "closing date":
        censoring = LENGTH
    elif design.censoring == "by x":
        censoring = entry + (rng.uniform(1, 3) if x else rng.uniform(5, LENGTH))
    elif design.censoring != "uniform":
        times = checks if design.censoring == "last check" else visits
        censoring = (
            times[1] if design.checks == "once" else max(times[times <= censoring][-1], times[1])
        )
    censoring = rounded(censoring)

    *others, (true_end, status, _) = _history(rng, design, entry, line, x)
    switch = visits[min(rng.geometric(0.3), LENGTH + 1)] if design.switch else np.inf
    if true_end > switch:
        ((true_end, status, _),) = _history(rng, design, switch, line, 1)
    if true_end > censoring:
        true_end, status = censoring, "censored"
    end = true_end if status == "censored" else min(rounded(true_end), censoring)
    row, values_until = {"x": x, "entry": entry, "after": np.nan}, min(true_end, end)
    if design.checks and status in design.found:
        row["after"] = checks[checks < true_end][-1]
        end = min(checks[checks >= true_end][0], censoring)
        values_until = {"event": true_end, "clean check": row["after"], "finding": end}[
            design.values_stop
        ]
    row["last_seen"] = checks[checks <= end][-1]

    events, free = [], entry
    for time, name, stay in (event for event in others if event[0] <= true_end):
        event = {"t": rounded(time, free), "status": name, "after": np.nan}
        if design.checks and name in design.found:
            event |= {"t": checks[checks >= time][0], "after": checks[checks < time][-1]}
            if design.checks_stop and event["t"] <= end:
                row["last_seen"] = event["t"]
        if event["t"] <= end:
            free = event["t"] + (
                design.unit * np.ceil(stay / design.unit - 1e-9) if design.unit else stay
            )
            events.append(event | {"resume": min(free, end)})
            if name == "ill" and design.values_stop == "finding":
                values_until = event["t"]

    times = visits[visits <= values_until]
    if design.value_at_event:
        times = np.union1d(times, [e["t"] for e in events] + [end] * (status != "censored"))
    y = rng.normal(line[0] + line[1] * times, 0.4)
    y[1:][rng.random(len(y) - 1) < design.missing] = np.nan
    if status != "censored" and rng.random() < design.unknown:
        status = "unknown"
    return row | {"end": end, "status": status, "switch": switch}, times, y, events


def recorded_study(design, size, seed):
    rng = np.random.default_rng(seed)
    rows, times, values, events = zip(*(_subject(rng, design) for _ in range(size)), strict=True)
    subjects = pd.DataFrame(rows).assign(id=range(size))
    ids = np.repeat(range(size), list(map(len, times)))
    visits = pd.DataFrame({"id": ids, "t": np.concatenate(times), "y": np.concatenate(values)})
    events = pd.DataFrame([event | {"id": i} for i, own in enumerate(events) for event in own])
    names = {"id": "id", "time": "t", "follow_up": "end", "status": "status", "entry": "entry"}
    names |= {"censored": "censored", "unknown": "unknown"}
    if design.switch == "visits":
        visits["x"] = 1 * (visits["t"] >= subjects["switch"].to_numpy()[ids])
        del subjects["x"]
    elif design.switch == "rows":
        later = subjects.query("switch < end").assign(x=1, start=subjects["switch"])
        first = subjects.assign(start=0.0)
        first.loc[later.index, "end"], first.loc[later.index, "status"] = later["start"], "censored"
        subjects, names["start"] = pd.concat([first, later]), "start"
    if design.checks:
        names["event_after"] = "after"
    if design.history == "illness" and (design.checks not in (None, "visits") or design.missing):
        names["last_seen"] = "last_seen"
    if design.stays:
        names["resume"] = "resume"
    return pj.Study(visits, subjects, events=events if len(events) else None, **names)


def true_model(design, size, seed, baseline="constant"):
    """Return the model of a new study, and its true parameters under constant baselines."""
    hazards, truth = {}, dict(MARKER_TRUTH)
    options = {"flare": {"recurrent": True}, "later": {"status": "dead", "after": "ill"}}
    for name, (rate, by_marker, by_x) in RATES[design.history].items():
        hazards[name] = pj.Hazard("value(y) + x", baseline, **options.get(name, {}))
        truth[f"{name}_log_rate"] = np.log(rate)
        truth |= {f"{name}_coef[value(y)]": by_marker, f"{name}_coef[x]": by_x}
    study = recorded_study(design, size, seed)
    return pj.JointModel(study, {"y": pj.Marker("y ~ t", "t")}, hazards), truth


_SCHEDULES = ("two-yearly", "jittered", "own gap", "irregular", "widening", "missed")
_ILLNESS = {"history": "illness", "values_stop": "never"}
DESIGNS = {
    "exact": Design(),
    "visits by x": Design(visits="by x", missing=0.3),
    "widening visits": Design(visits="widening", censoring="last visit"),
    "censoring by x": Design(censoring="by x"),
    "closing date": Design(censoring="closing date", late_entry=True),
    "unknown causes": Design(unknown=0.25),
    "value at the event": Design(value_at_event=True),
    "days": Design(unit=1 / 365.25),
    "months, up": Design(unit=1 / 12),
    "quarters, nearest": Design(unit=1 / 4, rounding="round", visits="quarterly"),
    "quarters from entry, down": Design(unit=1 / 4, rounding="floor", late_entry=True),
    **{f"{name} checks": Design(checks=name, censoring="last check") for name in _SCHEDULES},
    "one check": Design(checks="once", censoring="last check"),
    "a check at censoring": Design(checks="two-yearly"),
    "checks from entry": Design(checks="two-yearly", censoring="last check", late_entry=True),
    "checks on the study's clock": Design(
        checks="two-yearly", censoring="closing date", late_entry=True, from_entry=False
    ),
    "one cause at checks": Design(checks="jittered", found=("a",), unknown=0.15),
    **{
        f"values until the {stop}": Design(
            visits="quarterly", checks="two-yearly", censoring="last check", values_stop=stop
        )
        for stop in ("clean check", "event", "finding")
    },
    **{
        f"found at visits, values until the {stop}": Design(
            visits="irregular", checks="visits", censoring="last visit", values_stop=stop
        )
        for stop in ("event", "finding")
    },
    "illness": Design(**_ILLNESS),
    "illness in months": Design(**_ILLNESS, unit=1 / 12),
    "illness ends the visits": Design("illness", values_stop="finding"),
    "illness at visits": Design(**_ILLNESS, visits="jittered", checks="visits"),
    "illness at visits without values": Design(**_ILLNESS, checks="visits", missing=0.4),
    "illness at visits, which it ends": Design("illness", checks="visits", values_stop="finding"),
    **{f"illness at {name} checks": Design(**_ILLNESS, checks=name) for name in _SCHEDULES},
    "illness ends the checks": Design(**_ILLNESS, checks="irregular", checks_stop=True),
    "illness at checks from entry": Design(
        **_ILLNESS, checks="two-yearly", checks_stop=True, late_entry=True
    ),
    "flares": Design("flares"),
    "stays": Design("flares", stays=True),
    "stays in weeks": Design("flares", stays=True, unit=7 / 365.25),
    "a value at each flare": Design("flares", value_at_event=True),
    **{f"a switch in the {table}": Design(switch=table) for table in ("visits", "rows")},
}
