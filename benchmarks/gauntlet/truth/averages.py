"""True answers for a subject or a population: people's futures, averaged over their effects."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from ..simulator.histories import FIRST_STATE
from .courses import outcomes
from .effects import Proposal, adapt
from .evidence import log_likelihood

REPLICATES = 8  # independent sets of points, whose spread gives the Monte Carlo error
POINTS = 1024  # at least, in each
STEPS = 12  # of the time grid, between two times that matter. Half as many give its error.
BATCH = 8192  # people who are followed at once
# An expected count is nearly log-normal in the effects, so much of it comes from far out.
SPREAD_FOR_COUNTS = 1.3
IMPOSSIBLE = -1e100  # a log likelihood


@dataclass(frozen=True)
class Estimate:
    """A true value at each time, as found by each grid (fine, coarse) and each jackknife sample.

    `values` has shape (2, 1 + REPLICATES, times). The first sample leaves no replicate out.
    """

    values: np.ndarray
    size: np.ndarray  # of the numbers that it came from, which sets its rounding error

    def __sub__(self, other):
        return Estimate(self.values - other.values, self.size + other.size)

    def value_and_error(self):
        """Richardson's extrapolation removes the grid's bias, and the jackknife a ratio's."""
        fine, coarse = self.values
        step = (fine - coarse) / 3
        whole, left_out = (fine + step)[0], (fine + step)[1:]
        value = whole + (REPLICATES - 1) * (whole - left_out.mean(axis=0))
        variance = (REPLICATES - 1) * left_out.var(axis=0) + step[0] ** 2
        return value, np.sqrt(variance + (1e-10 * self.size + 1e-12) ** 2)


def of_subject(rng, population, covariates, visits, evidence, times):
    """The future of the one subject in `covariates`, given its values and its events."""

    def log_likelihood_of(normals, latent_class):
        rows = covariates.iloc[np.zeros(len(normals), int)]
        people = population.people(rows, normals, np.full(len(normals), latent_class))
        with np.errstate(all="ignore"):  # far out, a density may underflow
            total = people.log_density(visits) + log_likelihood(population.graph, evidence, people)
        return np.fmax(total, IMPOSSIBLE)

    normals, log_weights = [], []
    for latent_class in range(population.classes):
        target = partial(log_likelihood_of, latent_class=latent_class)
        proposal = adapt(rng, population.dimension, target)
        drawn = [proposal.draw(rng, POINTS // 2) for _ in range(REPLICATES)]
        normals.append([points for points, _ in drawn])
        log_weights.append([log_ratios + target(points) for points, log_ratios in drawn])
    sample = Sample(np.array(normals)[:, :, None], np.array(log_weights)[:, :, None])
    return average(population, covariates, np.ones(1), sample, evidence, times)


def of_population(rng, population, subjects, settings, evidence, times):
    """For each of the `settings` of some columns, the mean future of the rows of `subjects`.

    All settings use the same points, so most of the error cancels in their difference.
    """
    columns = [
        name for name in population.covariates if name in subjects and name not in settings[0]
    ]
    profiles, counts = subjects[:1], np.ones(1)
    if columns:
        groups = subjects.groupby(columns)
        profiles, counts = groups.first().reset_index(), groups.size().to_numpy()
    # Each profile has its own run of the Sobol sequence, and a run of 2 ** k is evenly spread.
    each = 2 ** max(1, int(np.ceil(np.log2(POINTS / len(profiles)))))
    has_counts = any(process.recurrent for process in population.graph.processes)
    proposal = Proposal.of_prior(population.dimension, SPREAD_FOR_COUNTS if has_counts else 1.0)
    drawn = [proposal.draw(rng, len(profiles) * each) for _ in range(REPLICATES)]
    shape = population.classes, REPLICATES, len(profiles), each
    normals = np.array([[points for points, _ in drawn]] * population.classes)
    log_weights = np.array([[log_ratios for _, log_ratios in drawn]] * population.classes)
    sample = Sample(normals.reshape(*shape, -1), log_weights.reshape(shape))
    shares = counts / counts.sum()
    return [
        average(population, profiles.assign(**setting), shares, sample, evidence, times)
        for setting in settings
    ]


@dataclass(frozen=True)
class Sample:
    normals: np.ndarray  # (classes, replicates, profiles, points, dimension)
    log_weights: np.ndarray  # (classes, replicates, profiles, points), without the classes' shares


def average(population, profiles, shares, sample, evidence, times):
    """Condition each profile on the evidence, and then average the profiles by their `shares`.

    Returns an `Estimate` for each of a contrast's quantities and names.
    """
    graph, shape = population.graph, sample.log_weights.shape
    classes, _, profile, _ = np.indices(shape).reshape(4, -1)
    normals = sample.normals.reshape(len(profile), -1)
    batches = [
        (population.people(profiles.iloc[profile[rows]], normals[rows], classes[rows]), len(rows))
        for rows in np.array_split(np.arange(len(profile)), -(-len(profile) // BATCH))
    ]
    log_shares = np.concatenate(
        [np.broadcast_to(people.log_class_probability, size) for people, size in batches]
    )
    log_weights = sample.log_weights + log_shares.reshape(shape)
    weights = np.exp(log_weights - log_weights.max())
    markers = join([people.marker_means(times) for people, _ in batches], axis=0)

    def jackknife_sums(values):
        """From (times, people) to (1 + REPLICATES, times, profiles)."""
        sums = np.einsum("tcrpk,crpk->rtp", np.reshape(values, (-1, *shape)), weights)
        return sums.sum(axis=0) - np.pad(sums, [(1, 0), (0, 0), (0, 0)])

    def on_grid(steps):
        parts = [outcomes(graph, people, size, evidence, times, steps) for people, size in batches]
        passing = jackknife_sums(np.concatenate([chance for chance, _ in parts]))
        curves = join([curves for _, curves in parts], axis=1)

        def mean(values):
            return jackknife_sums(values) / passing @ shares

        found = {key: mean(values) for key, values in curves.items()}
        among = {
            "marker among event-free": curves["state", FIRST_STATE],
            "marker among survivors": sum(curves["state", state] for state in graph.living_states),
        }
        everyone = jackknife_sums(np.ones(len(profile)))
        for name, means in markers.items():
            found["marker", name] = jackknife_sums(means.T) / everyone @ shares
            for quantity, chance in among.items():
                # Of a subject who has left the first state, nobody asks this.
                with np.errstate(invalid="ignore"):
                    found[quantity, name] = mean(chance * means.T) / mean(chance)
        return found

    fine, coarse = on_grid(STEPS), on_grid(STEPS // 2)
    return {key: Estimate(np.array([fine[key], coarse[key]]), abs(fine[key][0])) for key in fine}


def join(parts, axis):
    return {key: np.concatenate([part[key] for part in parts], axis) for key in parts[0]}
