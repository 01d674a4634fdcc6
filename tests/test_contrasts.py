"""Contrasts against brute force, hazard ratios' steps, pooling, and ArviZ's groups."""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special

import pmjoint as pj

from .histories import NAMES
from .structures import CLASSES, GROUPS
from .studies import LINE, PBC, QUIET, SIMULATED, TRUTH, WEIBULL, by_hand, fixed, pbc_model

ARMS = {"drug": ["placebo", "penicillamine"]}


def by_brute_force(w, in_hazards, in_marker, landmark, time):
    """Return TRUTH's quantities, averaged over the values of w."""
    z, weights = special.roots_hermitenorm(40)
    b = (
        np.stack(np.meshgrid(z, z), -1).reshape(-1, 2)
        @ np.linalg.cholesky([[0.81, 0.054], [0.054, 0.04]]).T
    )
    t, weights = np.linspace(0, time, 601), np.outer(weights, weights).ravel()
    y, found, alive = 1 - 0.3 * in_marker + b[:, :1] + (0.2 + b[:, 1:]) * t, [], []
    start = np.searchsorted(t, landmark - 1e-9)
    for each in w:
        a = np.exp(-4.6 + 0.5 * in_hazards + 0.3 * each + 0.8 * y) * 1.3 * t**0.3
        rates = a + np.exp(-2.8 - 0.4 * in_hazards - 0.4 * y)
        free = np.exp(-integrate.cumulative_trapezoid(rates, t, initial=0))
        shares = weights / (weights @ free[:, start])
        curve, density = (shares @ free)[start:], (shares @ (a * free))[start:]
        risk = integrate.cumulative_trapezoid(density, t[start:], initial=0)
        found.append([risk[-1], curve[-1], *np.trapezoid([risk, curve], t[start:])])
        alive.append([shares @ (free * y)[:, -1], curve[-1]])
    keys = [(quantity, name) for quantity in ("risk", "rmst") for name in ("a", "event-free")]
    means = dict(zip(keys, np.mean(found, axis=0), strict=True))
    means["marker", "y"] = 1 - 0.3 * in_marker + 0.2 * time
    return pd.Series(means | {("marker among event-free", "y"): np.divide(*np.sum(alive, axis=0))})


@pytest.fixture(scope="module")
def known():
    visits, subjects, *_ = by_hand(40, 0)
    subjects["w"] = np.resize([-1.0, 0.5, 0.5, 2.0], 40)
    return fixed(pj.JointModel(pj.Study(visits, subjects, **SIMULATED), LINE, WEIBULL), TRUTH)


@pytest.mark.parametrize("landmark", [0, 2])
def test_contrasts_and_their_parts_match_brute_force(known, landmark):
    first, between, second = (
        by_brute_force([-1, 0.5, 0.5, 2], *setting, landmark, 8)
        for setting in [(0, 0), (0, 1), (1, 1)]
    )

    def ask(method, **options):
        table = method({"x": [0, 1]}, times=[5, 8], landmark=landmark, **options)
        return table[table["time"] == 8].set_index(["quantity", "name"])

    assert list(known.contrast({"x": [0, 1]}, times=1))[2:] == ["time", "mean", "lower", "upper"]
    for kind, expected in {"difference": second - first, "ratio": second / first}.items():
        found = ask(known.contrast, kind=kind).iloc[:, 1][expected.index]
        assert found.tolist() == pytest.approx(expected.tolist(), abs=0.002)
    parts = ask(known.mediation)
    for part, expected in {"through markers": between - first, "direct": second - between}.items():
        found = parts[parts["part"] == part]["mean"][expected.index[:4]]
        assert found.tolist() == pytest.approx(expected.tolist()[:4], abs=0.002)


def test_a_few_weighted_subjects_give_each_draws_own_contrast(marginal):
    subjects = marginal.model.study.subjects[:60]
    draws = marginal.contrast(ARMS, times=6, subjects=subjects, return_draws=True)
    for i in (1, 777, 1500):
        params = dict(zip(marginal.model.parameters, marginal._draws(2000)[i], strict=True))
        own = fixed(marginal.model, params).contrast(ARMS, times=6, subjects=subjects)["mean"]
        errors = abs(draws[i] - own.to_numpy()) / (draws.std("draw") + 1e-9)
        assert errors.max() < 0.06


def test_states_and_counts_have_their_closed_forms():
    table = pd.DataFrame({"id": range(4), "end": 2.0, "status": "dead", "x": [0, 1] * 2})
    events = pd.DataFrame({"id": range(4), "t": 1.0, "status": "flare"})
    hazards = {
        "flare": pj.Hazard("x", "constant", recurrent=True),
        "dead": pj.Hazard("1", "constant"),
    }
    model = pj.JointModel(pj.Study(None, table, events=events, **NAMES), {}, hazards)
    fit = fixed(model, {"flare_log_rate": 0, "flare_coef[x]": np.log(3), "dead_log_rate": -1})
    found = fit.contrast({"x": [0, 1]}, times=2, kind="levels").set_index(["quantity", "name"])
    alive = np.e * (1 - np.exp(-2 / np.e))
    means = found["mean"].sort_index()
    assert means["count", "flare"].tolist() == pytest.approx([alive, 3 * alive], abs=2e-3)
    assert means["time in state", "event-free"].tolist() == pytest.approx([alive] * 2, abs=2e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"x": [0]}, "two values"), ({"X": [0, 1]}, "Did you mean 'x'"), ("x", "two values")],
)
def test_a_setting_that_would_change_nothing_is_refused(known, settings, message):
    with pytest.raises(pj.SpecificationError, match=message):
        known.contrast(settings, times=1)


def test_hazard_ratios_and_the_typical_baseline_ignore_units_and_origins(marginal):
    visits, subjects = pj.datasets.pbc()
    days = pbc_model(
        "pbc_competing", tables=(visits, subjects.assign(age=1000 * subjects["age"] + 1e4))
    )
    params = marginal.params
    moved = params.copy()
    for cause in ("dead", "transplanted"):
        moved[f"{cause}_coef[age]"] /= 1000
        moved[moved.index.str.startswith(f"{cause}_baseline[")] -= 10 * params[f"{cause}_coef[age]"]
    old, new = fixed(marginal.model, params), fixed(days, moved)
    assert new.hazard_ratios().loc[("dead", "age"), ["per", "median"]].tolist() == pytest.approx(
        [1e4, np.exp(10 * params["dead_coef[age]"])]
    )
    per_sd = new.hazard_ratios(per="sd")["per"]["dead"]
    assert per_sd.tolist()[:2] == pytest.approx([1000 * subjects["age"].std(), 1], rel=0.01)
    pd.testing.assert_frame_equal(new.baseline_hazard([2, 8]), old.baseline_hazard([2, 8]))
    crude = (subjects["status"] == "dead").sum() / subjects["years"].sum()
    assert 0.2 < new.baseline_hazard([4])["median"][0] / crude < 1


def test_pooling_adds_the_variance_between_fits(known):
    other = fixed(known.model, TRUTH | {"a_coef[x]": 1.5})
    pooled = pj.pool([known, other])
    row = pooled.summary().loc["a_coef[x]"]
    assert row[["mean", "sd", "between"]].tolist() == pytest.approx([1, 0.5, 1])
    ends = [fit.contrast({"x": [0, 1]}, times=5)["mean"][0] for fit in (known, other)]
    found = pooled.contrast({"x": [0, 1]}, times=5).iloc[0]
    assert found[["mean", "lower", "upper"]].tolist() == pytest.approx([np.mean(ends), *ends])
    assert pooled.hazard_ratios()["upper"]["a", "x"] == pytest.approx(np.exp(1.5))


@pytest.mark.filterwarnings("ignore::FutureWarning")  # raised inside ArviZ
def test_arviz_finds_its_groups_and_a_file_without_subjects_has_none(marginal, tmp_path):
    fit, visits = marginal.thin(200), pj.datasets.pbc()[0]
    idata = fit.idata
    assert idata["observed_data"]["bili"].to_numpy() == pytest.approx(np.log(visits["bili"]))
    errors = idata["posterior_predictive"]["bili"] - idata["observed_data"]["bili"]
    assert errors.std().item() == pytest.approx(np.sqrt(2) * fit.params["bili_sigma"], rel=0.03)
    assert az.psense_summary(idata, var_names=["dead_coef"])["prior"].max() < 0.1
    assert idata["prior"]["bili_sigma"].std() > 10 * idata["posterior"]["bili_sigma"].std()
    fit.save(tmp_path / "fit.nc", subjects=False)
    assert not {"observed_data", "posterior_predictive"} & {*pj.load(tmp_path / "fit.nc").idata}


def test_the_log_prior_is_the_density_that_was_given():
    study = pj.Study(*pj.datasets.pbc(), **PBC)
    hazards = {"e": pj.Hazard("1", "weibull", ["dead", "transplanted"])}
    priors = {
        "e_log_rate": pj.Prior("Normal", mu=0, sigma=2),
        "e_shape": pj.Prior("HalfNormal", sigma=3),
    }
    idata = (
        pj.JointModel(study, {}, hazards, priors=priors).fit(progressbar=False, random_seed=1).idata
    )
    expected = (
        -((idata["posterior"]["e_log_rate"] / 2) ** 2 + (idata["posterior"]["e_shape"] / 3) ** 2)
        / 2
    )
    assert (idata["log_prior"]["joint"] - expected).std() < 1e-9


def test_a_plot_goes_on_the_given_axes_and_fits_a_small_risk(known):
    table, (_, axes) = (
        known.population_risk(pd.DataFrame({"x": [0], "w": 0}), times=[0, 1]),
        plt.subplots(1, 3),
    )
    assert table.plot(ax=axes) is axes[0].figure
    assert axes[0].lines[0].get_ydata() == pytest.approx(table["mean"][:2])
    assert axes[0].get_ylim()[1] < 0.1
    with pytest.raises(pj.SpecificationError, match="3 panels"):
        table.plot(ax=axes[0])


def test_time_lost_to_a_delayed_effect_is_the_same_whatever_else_is_asked():
    table = pd.DataFrame({"id": range(4), "end": 10.0, "status": "a", "x": [0, 1] * 2})
    hazards = {"a": pj.Hazard("I(x * (t > 2))", "constant")}
    model = pj.JointModel(pj.Study(None, table, **NAMES), {}, hazards)
    fit = fixed(model, {"a_log_rate": np.log(0.2), "a_coef[I(x * (t > 2))]": np.log(0.5)})
    expected = np.exp(-0.4) * (-np.expm1(-0.05) / 0.1 + np.expm1(-0.1) / 0.2)
    for times in ([2.5], [0.1, 2.5, 10]):
        found = fit.contrast({"x": [0, 1]}, times=times).set_index(["quantity", "name", "time"])
        assert found["mean"]["rmst", "event-free", 2.5] == pytest.approx(expected, rel=1e-3)


def test_subjects_enter_at_the_landmark_in_the_formulas_too():
    table = pd.DataFrame(
        {"id": range(4), "in": [1, 2, 3, 4], "end": 9, "status": "a", "x": [0, 1] * 2}
    )
    study = pj.Study(None, table.rename(columns={"in": "entered"}), entry="entered", **NAMES)
    model = pj.JointModel(study, {}, {"a": pj.Hazard("x + entered", "constant")})
    fit = fixed(model, {"a_log_rate": -2, "a_coef[x]": 1, "a_coef[entered]": 0.2})
    found = fit.contrast({"x": [0, 1]}, landmark=5, times=6, kind="levels")["mean"][:2]
    assert found.tolist() == pytest.approx(1 - np.exp(-np.exp([-1, 0])), abs=1e-4)
    given = pd.DataFrame({"entered": [2.5]})
    found = fit.contrast({"x": [0, 1]}, subjects=given, landmark=5, times=6, kind="levels")
    assert found["mean"][:2].tolist() == pytest.approx(1 - np.exp(-np.exp([-1.5, -0.5])), abs=1e-4)


def test_a_contrast_reads_given_classes_and_refuses_a_misspelt_centre():
    fit, rows = fixed(CLASSES.model(), CLASSES.truth), pd.DataFrame({"x": [0], "latent_class": 1})
    found = fit.contrast({"x": [0, 1]}, times=4, subjects=rows, kind="levels")["mean"][0]
    assert found == pytest.approx(fit.population_risk(rows, times=4)["mean"][0], abs=1e-3)
    with pytest.raises(pj.SpecificationError, match="no arm 'Q'"):
        fixed(GROUPS.model(), GROUPS.truth).contrast({"arm": ["p", "Q"]}, times=4)


def test_thousands_of_distinct_subjects_are_all_averaged():
    table = pd.DataFrame({"id": range(300), "end": np.linspace(1, 9, 300), "status": "a"})
    rng = np.random.default_rng(0)
    table = table.assign(
        x=rng.integers(2, size=300), v=rng.normal(size=300), w=rng.normal(size=300)
    )
    hazards = {"a": pj.Hazard("x + v + w", "constant")}
    fit = pj.JointModel(pj.Study(None, table, **NAMES), {}, hazards).fit(**QUIET)
    people = pd.DataFrame(rng.normal(0, 8, (3000, 2)), columns=["v", "w"])
    found = fit.contrast(
        {"x": [0, 1]},
        times=3,
        subjects=people,
        kind="levels",
        return_draws=True,
        assume=pj.Assume(outside_range=True),
    )
    draws = az.extract(fit.idata, var_names=["a_coef", "a_log_rate"], random_seed=0)
    logs = people.to_numpy() @ draws["a_coef"][1:].to_numpy() + draws["a_log_rate"].to_numpy()
    expected, ends = -np.expm1(-3 * np.exp(logs)).mean(axis=0), [0.025, 0.5, 0.975]
    assert np.quantile(found[:, 0], ends) == pytest.approx(
        np.quantile(expected, ends), abs=0.04 * expected.std()
    )


def test_the_time_axis_has_the_name_of_the_clock(marginal):
    people = pj.datasets.pbc()[1][["age", "drug"]][:1]
    tables = [
        marginal.population_risk(people, times=[1, 2], draws=5),
        marginal.population_marker(people, times=[1, 2], draws=5),
        marginal.contrast(ARMS, times=[1, 2], subjects=people, draws=5),
        marginal.baseline_hazard(),
    ]
    assert {ax.get_xlabel() for table in tables for ax in table.plot().axes} == {"year"}


def test_a_calibration_group_without_events_has_wilsons_limit(known):
    visits, subjects, *_ = by_hand(40, 0)
    study = pj.Study(visits, subjects.assign(status="censored", follow_up=20.0), **SIMULATED)
    groups = known.score(study, landmark=1, horizon=2).calibration
    assert groups["upper"].tolist() == pytest.approx([1.96**2 / (40 + 1.96**2)] * 2, rel=1e-3)
