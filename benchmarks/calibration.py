"""Do 90% intervals cover at their rate, and how biased is a two-stage fit?

python benchmarks/calibration.py [studies]
"""

import sys
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pandas as pd
from models import LINE, TRUTH, WEIBULL, simulate
from scipy import optimize, special, stats

import pmjoint as pj

SUBJECTS = 300


def two_stage(study: pj.Study) -> pd.Series:
    """Fit the marker alone, then each hazard with the fitted trajectories taken as known."""
    alone = (
        pj.JointModel(study, LINE, dict.fromkeys("ab", pj.Hazard("1", "constant")))
        .maximize()
        .params
    )
    p = alone[alone.index.str.match("y_|re_")]
    sd, rho = p.iloc[4:6].to_numpy(), p.iloc[6]
    prior = np.linalg.inv(np.outer(sd, sd) * [[1, rho], [rho, 1]])
    subjects, lines = study.subjects, []
    for x, (_, rows) in zip(subjects["x"], study.visits.groupby("id"), strict=True):
        z = np.c_[np.ones(len(rows)), rows["t"]]
        mean = np.array([p.iloc[0] + p.iloc[2] * x, p.iloc[1]])
        lines.append(
            mean
            + np.linalg.solve(z.T @ z + prior * p["y_sigma"] ** 2, z.T @ (rows["y"] - z @ mean))
        )
    start, slope = np.array(lines).T
    end = subjects["follow_up"].to_numpy()
    s, w = special.roots_sh_legendre(20)

    def loss(theta, events):
        def log_hazard(t):
            linear = (
                theta[3]
                + subjects[["x", "w"]].to_numpy() @ theta[:2]
                + theta[2] * (start + slope * t)
            )
            return linear + theta[4] + (np.exp(theta[4]) - 1) * np.log(t)

        return (3 * s**2 * w) @ np.exp(log_hazard(end * s[:, None] ** 3)) @ end - log_hazard(
            end
        ) @ events

    for cause in "ab":
        theta = optimize.minimize(
            loss, [0, 0, 0, -3, 0], ((subjects["status"] == cause).to_numpy(),)
        ).x
        p = pd.concat(
            [
                p,
                pd.Series(
                    [*theta[:4], np.exp(theta[4])], [k for k in TRUTH if k.startswith(cause)]
                ),
            ]
        )
    return p


def one(seed: int) -> pd.DataFrame:
    warnings.simplefilter("ignore", pj.ConvergenceWarning)
    study, truth = simulate(SUBJECTS, seed), pd.Series(TRUTH)
    columns = {"two-stage bias": two_stage(study) - truth}
    for formulation in ("marginal", "sampled"):
        fit = pj.JointModel(study, LINE, WEIBULL).fit(
            formulation, draws=400, cores=1, random_seed=seed, progressbar=False
        )
        summary = fit.summary(kind="stats", ci_prob=0.9)
        columns[f"{formulation} coverage"] = 1.0 * truth.between(
            summary["eti90_lb"], summary["eti90_ub"]
        )
        columns[f"{formulation} bias"] = summary["mean"] - truth
    return pd.DataFrame(columns | {"posterior sd": summary["sd"]}, truth.index)


if __name__ == "__main__":
    studies = int(sys.argv[1]) if sys.argv[1:] else 200
    with ProcessPoolExecutor() as pool:
        table = pd.concat(pool.map(one, range(studies))).groupby(level=0, sort=False).mean()
    band = np.array(stats.binom.interval(1 - 0.05 / len(table), studies, 0.9)) / studies
    coverage = table.filter(like="coverage")
    print(
        table[[*coverage, "posterior sd", *sorted(table.filter(like="bias"))]].round(3).to_string()
    )
    print(f"95% band for all {len(table)} parameters at once: {band[0]:.3f} to {band[1]:.3f}")
    print("Outside it:", int(((coverage < band[0]) | (coverage > band[1])).sum().sum()))
