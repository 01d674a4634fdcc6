"""Event histories, with a likelihood and a simulator that share no code with pmjoint."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pandas as pd
from scipy import linalg, special, stats

import pmjoint as pj

from . import oracle
from .studies import LINE, MARKER_TRUTH

NAMES = {"id": "id", "time": "t", "follow_up": "end", "status": "status", "censored": "censored"}
FRAILTY_SD, MOST_COUNTED = 0.6, 3


@dataclass(frozen=True)
class Process:
    """A Weibull hazard. b is the marker's intercept and slope, and then the frailty of "flare"."""

    log_rate: float
    shape: float = 1.0
    x: float = 0.3
    value: float = 0.4
    frailty: float = 0.0
    count: float = 0.0  # times the flares so far, up to MOST_COUNTED
    status: str | None = None
    after: tuple | None = None
    recurrent: bool = False
    clock: str = "study"
    visits: str | None = None

    def log_ratio(self, t, b, x, flares):
        value = 1 + 0.2 * t - 0.3 * x + b[..., 0] + b[..., 1] * t
        shared = self.frailty * b[..., -1] + self.count * np.minimum(flares, MOST_COUNTED)
        return self.log_rate + self.x * x + self.value * value + shared


FLARE = Process(-1.3, 1.3, -0.4, frailty=1.0, recurrent=True, clock="gap")
DEAD, ILL = Process(-4.0, 1.3, value=0.6), Process(-2.8, 1.2, -0.4, 0.6)
DEAD_ILL = Process(-2.6, 0.8, 0.1, 0.5, status="dead", after=("ill",))
VISIT = Process(-0.3, 1.0, 0.0, 0.3, recurrent=True, visits="y")
PROCESSES = {
    "gap": {"flare": FLARE, "dead": replace(DEAD, frailty=0.8)},
    "falling gap": {"flare": replace(FLARE, log_rate=-0.9, shape=0.7, frailty=0), "dead": DEAD},
    "counted": {
        "flare": replace(FLARE, shape=0.9, clock="study", count=0.2, frailty=0),
        "dead": replace(DEAD, count=0.3),
    },
    "illness": {"ill": ILL, "dead": DEAD, "dead_ill": DEAD_ILL},
    "illness gap": {"ill": ILL, "dead": DEAD, "dead_ill": replace(DEAD_ILL, clock="gap")},
    "cycle": {
        "ill": replace(ILL, log_rate=-1.8, after=(None, "well"), clock="gap"),
        "well": Process(-0.3, 1.4, 0.2, -0.3, after=("ill",), clock="gap"),
        "dead": replace(DEAD, after=(None, "ill", "well")),
    },
    "flares and illness": {
        "flare": replace(FLARE, frailty=0),
        "ill": replace(ILL, count=0.2),
        "dead": DEAD,
        "dead_ill": replace(DEAD_ILL, clock="gap"),
    },
    "visits": {"visit": VISIT, "dead": DEAD},
}


@dataclass(frozen=True)
class World:
    processes: dict
    stay: float = 0.0  # the mean of an exponential pause after each flare

    @property
    def has_frailty(self):
        return any(p.frailty for p in self.processes.values())

    @property
    def covariance(self):
        of_marker = oracle.covariance(MARKER_TRUTH)
        return linalg.block_diag(of_marker, FRAILTY_SD**2) if self.has_frailty else of_marker

    def _terms(self, p):
        terms = {"x": p.x, "value(y)": p.value, "frailty(flare)": p.frailty}
        terms[f"minimum(count(flare), {MOST_COUNTED})"] = p.count
        return {term: value for term, value in terms.items() if value}

    def hazards(self, baseline="weibull"):
        options = ("after", "recurrent", "clock", "visits")
        return {
            name: pj.Hazard(
                " + ".join(self._terms(p)),
                baseline,
                p.status,
                **{k: getattr(p, k) for k in options},
            )
            for name, p in self.processes.items()
        }

    def model(self, visits, subjects, events, baseline="weibull", **columns):
        study = pj.Study(visits, subjects, events=events, **NAMES, **columns)
        return pj.JointModel(study, LINE, self.hazards(baseline))

    @property
    def truth(self):
        truth = MARKER_TRUTH | ({"re_sd[flare:frailty]": FRAILTY_SD} if self.has_frailty else {})
        for name, p in self.processes.items():
            truth |= {f"{name}_log_rate": p.log_rate, f"{name}_shape": p.shape}
            truth |= {f"{name}_coef[{term}]": value for term, value in self._terms(p).items()}
        truth.pop("flare_coef[frailty(flare)]", None)
        return truth

    def status(self, name):
        return self.processes[name].status or name

    def is_recurrent(self, status):
        return any(p.recurrent for name, p in self.processes.items() if self.status(name) == status)

    def situation(self, events, stays=()):
        """Return the state after (time, status) `events`, each clock's start, and the flares."""
        moves = [(0.0, None), *(e for e in events if not self.is_recurrent(e[1]))]
        origins = {}
        for name, p in self.processes.items():
            own = [0.0, *(dict(stays).get(t, t) for t, s in events if s == self.status(name))]
            origins[name] = 0.0 if p.clock == "study" else own[-1] if p.recurrent else moves[-1][0]
        return moves[-1][1], origins, sum(status == "flare" for _, status in events)

    def at_risk(self, name, state):
        p = self.processes[name]
        return state != "dead" if p.recurrent and not p.after else state in (p.after or (None,))

    def log_events(self, b, x, events, end, entry=0.0, stays=()):
        """Return log E(b) of exact `events`, which are in order. `stays` are (start, stop)."""
        total = np.zeros(len(b))

        def log_hazard(name, t, origin, flares):
            p = self.processes[name]
            baseline = np.log(p.shape) + (p.shape - 1) * np.log(t)
            return baseline + p.log_ratio(origin + t, b[:, None], x, flares)

        cuts = np.unique(
            np.clip([entry, end, *(t for t, _ in events), *np.ravel(stays)], entry, end)
        )
        for start, stop in pairwise(cuts):
            state, origins, flares = self.situation([e for e in events if e[0] <= start], stays)
            for name, origin in origins.items():
                is_paused = name == "flare" and any(a <= start < z for a, z in stays)
                if self.at_risk(name, state) and not is_paused:
                    total -= oracle.over_time(
                        lambda t: np.exp(log_hazard(name, t, origin, flares)),  # noqa: B023
                        start - origin,
                        stop - origin,
                        nodes=12,
                    )
        for i, (time, status) in enumerate(events):
            if time > entry:
                state, origins, _ = self.situation(events[:i], stays)
                flares = sum(s == "flare" and t < time for t, s in events)
                (name,) = (
                    k for k in origins if self.status(k) == status and self.at_risk(k, state)
                )
                total += log_hazard(name, np.array([time - origins[name]]), origins[name], flares)[
                    :, 0
                ]
        return total

    def simulate(self, rng, b, x, start, end, past=()):
        """Return the `who`, `t`, `hazard` and `resume` of each event in (start, end]."""
        names, n = list(self.processes), len(b)
        statuses = [None, *dict.fromkeys(map(self.status, names))]
        first, origins, flares = self.situation(past)
        state, flares = np.full(n, statuses.index(first)), np.full(n, flares)
        origins = np.tile(np.array(list(origins.values()))[:, None], n)
        time, resume, end = np.full(n, float(start)), np.zeros(n), np.broadcast_to(end, n)
        who, found = np.arange(n), []
        while len(who):
            times, bounds = np.full((2, len(names), len(who)), np.inf)
            own = b[who], x[who], flares[who]
            for k, (name, p) in enumerate(self.processes.items()):
                bounds[k] = np.maximum(*(p.log_ratio(t[who], *own) for t in (time, end)))
                since = np.maximum(time, resume * (name == "flare"))[who] - origins[k, who]
                wait = rng.exponential(size=len(who)) / np.exp(bounds[k])
                can = np.array([self.at_risk(name, s) for s in statuses])[state[who]]
                times[k, can] = (origins[k, who] + (since**p.shape + wait) ** (1 / p.shape))[can]
            winner, time[who] = times.argmin(axis=0), times.min(axis=0)
            for k, (name, p) in enumerate(self.processes.items()):
                i = np.flatnonzero((winner == k) & (time[who] <= end[who]))
                chance = np.exp(
                    p.log_ratio(time[who[i]], *(each[i] for each in own)) - bounds[k, i]
                )
                hit = who[i[rng.random(len(i)) < chance]]
                if name == "flare":
                    flares[hit] += 1
                    resume[hit] = time[hit] + self.stay * rng.exponential(size=len(hit))
                if not p.recurrent:
                    state[hit] = statuses.index(self.status(name))
                for j, other in enumerate(self.processes.values()):
                    if other.clock == "gap" and (j == k if other.recurrent else not p.recurrent):
                        origins[j, hit] = np.maximum(time, resume * (name == "flare"))[hit]
                columns = {"who": hit, "t": time[hit], "hazard": k, "resume": resume[hit]}
                found.append(pd.DataFrame(columns))
            who = who[time[who] <= end[who]]
        return pd.concat(found, ignore_index=True)

    def tables(self, n, seed, longest=8.0):
        """Simulate a study's visits, subjects and events."""
        rng = np.random.default_rng(seed)
        x, b = (
            rng.integers(2, size=n),
            rng.multivariate_normal(0 * self.covariance[0], self.covariance, n),
        )
        end = np.minimum(rng.uniform(0.25, 1.5, n), 1) * longest
        events = self.simulate(rng, b, x, 0, end).rename(columns={"who": "id"})
        events["status"] = np.array([self.status(k) for k in self.processes])[events.pop("hazard")]
        dead, status = events[events["status"] == "dead"], np.full(n, "censored", object)
        end[dead["id"]], status[dead["id"]] = dead["t"], "dead"
        who, t = np.repeat(range(n), 8), np.tile(np.arange(8) * longest / 8, n)
        if "visit" in self.processes:
            seen = events[events["status"] == "visit"]
            who, t = np.r_[range(n), seen["id"]], np.r_[np.zeros(n), seen["t"]]
        y = rng.normal(1 + 0.2 * t - 0.3 * x[who] + b[who, 0] + b[who, 1] * t, 0.4)
        visits = pd.DataFrame({"id": who, "t": t, "y": y})[t <= end[who]]
        events = events[~events["status"].isin(["dead", "visit"])]
        events = events.assign(resume=np.minimum(events["resume"], end[events["id"]]))
        subjects = pd.DataFrame({"id": range(n), "x": x, "end": end, "status": status})
        return visits, subjects, events if self.stay else events.drop(columns="resume")

    def history(self, visits, events, s, until=np.inf):
        """List one subject's events, and stays."""
        own = events[(events["id"] == s.id) & (events["t"] <= until)].sort_values(
            "t", kind="stable"
        )
        listed = list(zip(own["t"], own["status"], strict=True))
        if "visit" in self.processes:
            times = visits.loc[visits["id"] == s.id, "t"]
            listed = sorted(listed + [(t, "visit") for t in times if 0 < t <= until])
        listed += [(s.end, s.status)] * (s.status != "censored" and s.end <= until)
        stays = list(zip(own["t"], own["resume"], strict=True)) if "resume" in own else []
        return listed, stays

    def grid(self, visits, s, log_events, until=np.inf):
        """Return a dense grid of b, and the log of each cell's part of the likelihood."""
        v = visits[(visits["id"] == s.id) & (visits["t"] <= until)]
        t, y = v["t"].to_numpy(), v["y"].to_numpy()

        def log_f(b):
            means = 1 + 0.2 * t - 0.3 * s.x + b[:, :1] + b[:, 1:2] * t
            return stats.norm.logpdf(y, means, 0.4).sum(axis=1) + log_events(b)

        return oracle.grid(log_f, self.covariance)

    def log_likelihoods(self, visits, subjects, events):
        found = []
        for s in subjects.itertuples():
            listed, stays = self.history(visits, events, s)
            given = s.x, listed, s.end, getattr(s, "entry", 0.0), stays
            terms = self.grid(visits, s, lambda b: self.log_events(b, *given))[1]  # noqa: B023
            found.append(special.logsumexp(terms))
        return found

    def future(self, visits, events, s, landmark, times, paths, seed=0):
        """Return the `risk`, `state` and `count` by name, each as (paths, times), by simulation."""
        past, _ = self.history(visits, events, s, landmark)
        grid, terms = self.grid(
            visits, s, lambda b: self.log_events(b, s.x, past, landmark), landmark
        )
        rng = np.random.default_rng(seed)
        b = grid[
            np.searchsorted(np.cumsum(special.softmax(terms)), (np.arange(paths) + 0.5) / paths)
        ]
        found = self.simulate(rng, b, np.full(paths, s.x), landmark, max(times), past)
        found = found.sort_values("t")
        who, hazard, t = (found[c].to_numpy() for c in ("who", "hazard", "t"))
        counts = {
            name: np.stack(
                [np.bincount(who[(hazard == k) & (t <= end)], minlength=paths) for end in times], 1
            )
            for k, name in enumerate(self.processes)
        }
        moves = {name: n for name, n in counts.items() if not self.processes[name].recurrent}
        names = ["event-free", *dict.fromkeys(map(self.status, moves))]
        state = np.full((paths, len(times)), names.index(self.situation(past)[0] or "event-free"))
        codes = np.array([names.index(self.status(k)) if k in moves else -1 for k in counts])[
            hazard
        ]
        for j, end in enumerate(times):
            state[who[(codes >= 0) & (t <= end)], j] = codes[(codes >= 0) & (t <= end)]
        return {
            "risk": {k: n > 0 for k, n in moves.items()} | {"event-free": sum(moves.values()) == 0},
            "state": {name: state == code for code, name in enumerate(names)},
            "count": {k: n for k, n in counts.items() if k not in moves},
        }


WORLDS = {name: World(processes) for name, processes in PROCESSES.items()}
WORLDS["stays"] = World({"flare": replace(FLARE, frailty=0), "dead": DEAD}, stay=0.3)
