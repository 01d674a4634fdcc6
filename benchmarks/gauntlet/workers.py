"""Runs studies in processes that can be stopped, and gathers a record of each."""

import multiprocessing
import pickle
import time
import warnings
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

import pmjoint as pj

from .answers import calls, describe
from .fits import fit_or_load, judge_fit, saved_path
from .simulator.studies import draw
from .truth.questions import draw_questions

FIT = {"kind": "fit", "method": "fit", "about": ""}


@dataclass(frozen=True)
class Options:
    timeout: float  # seconds for the fit, and for each later step
    answers: bool = False
    fits: Path | None = None  # the folder in which fits are kept
    draws: int | None = None  # in each chain, in place of as many as the checks need


def warm_up(options):
    """Compile and import what any model needs, so that no study is charged for it."""
    visits, subjects = pj.datasets.pbc()
    study = pj.Study(
        visits, subjects, id="id", time="year", follow_up="years", status="status", censored="alive"
    )
    hazards = {"dead": "value(bili)", "transplanted": "value(bili)"}
    model = pj.JointModel(study, {"bili": "log(bili) ~ year"}, hazards)
    for formulation in ("marginal", "sampled"):
        model.fit(formulation, draws=100, random_seed=0, progressbar=False).summary()
    robust = {"bili": pj.Marker("log(bili) ~ year", family="student_t")}
    pj.JointModel(study, robust, hazards).maximize()
    if options.answers:
        curved = dict.fromkeys(hazards, "I(value(bili) ** 2)")
        for each in (model, pj.JointModel(study, {"bili": "log(bili) ~ year"}, curved)):
            fit = each.fit(draws=100, random_seed=0, progressbar=False)
            fit.score(landmark=2, horizon=5, draws=50)
            fit.predict_marker(visits, subjects[["id"]], landmark=2, times=5, draws=10)
            fit.posterior_predictive(draws=10)


def work(case, seed, options):
    """Yield messages: ("starting", a step's labels), ("study", fields) or ("call", its record)."""
    fit, seconds = fit_or_load(case, seed, options.fits, options.draws)
    yield "study", judge_fit(case, fit) | ({} if seconds is None else {"seconds": seconds})
    if options.fits is not None and seconds is not None:
        saved_path(options.fits, seed).write_bytes(pickle.dumps(fit))
    if options.answers:
        yield "starting", {"kind": "gauntlet", "method": "truth", "about": ""}
        start = time.perf_counter()
        questions, validation = draw_questions(case, seed)
        yield "study", {"truth_seconds": time.perf_counter() - start}
        for call in calls(case, fit, questions, validation):
            yield "starting", call.labels
            yield "call", call.record()


def serve(connection, options):
    warnings.simplefilter("ignore", pj.ConvergenceWarning)  # fit.problems says the same
    warm_up(options)
    connection.send("ready")
    while True:
        case, seed = connection.recv()
        try:
            for message in work(case, seed, options):
                connection.send(message)
            connection.send(("done", None))
        except Exception as error:
            connection.send(("failed", describe(error)))


class Worker:
    """A process that works on one study at a time. It is replaced if it dies or overruns."""

    def __init__(self, options):
        self.options, self.process = options, None

    def start(self):
        context = multiprocessing.get_context("spawn")
        self.connection, remote = context.Pipe()
        self.process = context.Process(target=serve, args=(remote, self.options))
        self.process.start()
        remote.close()
        self.connection.recv()

    def stop(self):
        if self.process is not None:
            self.process.kill()
            self.process.join()
            self.process = None

    def submit(self, seed):
        if self.process is None:
            self.start()
        case = draw(seed)
        effects = sum(row.startswith("re_sd") for row in case.truth)
        self.record = {
            "seed": seed,
            "traits": case.traits,
            "is_ordinary": len(case.subjects) <= 1000 and effects <= 6,
            "has_typos": case.has_typos,
            "asks_answers": self.options.answers,
            "calls": [],
        }
        self.connection.send((case, seed))
        self.step, self.started = FIT, time.monotonic()

    def failed(self, outcome, fields):
        """The record of a study that ended early, in its present step."""
        fields = fields | {"outcome": outcome}
        if self.step is FIT:
            return self.record | fields
        return self.record | {"calls": [*self.record["calls"], self.step | fields]}

    def collect(self):
        """The study's record, or None while it may still run."""
        while self.connection.poll():
            try:
                message, fields = self.connection.recv()
            except EOFError, ConnectionError:
                self.process.join()
                reason = f"The worker died with exit code {self.process.exitcode}"
                self.stop()
                return self.failed("error", {"exception": reason})
            match message:
                case "starting":
                    self.step, self.started = fields, time.monotonic()
                case "study":
                    self.record |= fields
                case "call":
                    self.record["calls"].append(fields)
                case "failed":
                    return self.failed("error", fields)
                case "done":
                    return self.record
        if time.monotonic() - self.started > self.options.timeout:
            self.stop()
            return self.failed("timeout", {"seconds": self.options.timeout})
        return None


def run(seeds, n_workers, options):
    """Yield each study's record as it ends."""
    waiting = list(seeds)
    idle, busy = [Worker(options) for _ in range(n_workers)], []
    try:
        while waiting or busy:
            while waiting and idle:
                busy.append(idle.pop())
                busy[-1].submit(waiting.pop(0))
            wait([worker.connection for worker in busy], timeout=0.5)
            for worker in busy.copy():
                if record := worker.collect():
                    busy.remove(worker)
                    idle.append(worker)
                    yield record
    finally:
        for worker in idle + busy:
            worker.stop()
