"""Comparisons, LOO, predictive checks, reports and plots."""

import arviz as az
import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text
from scipy import special

import pmjoint as pj
from pmjoint._data.incidence import product_limit

from .studies import LINE, MARKER_TRUTH, PBC, QUIET, TRUTH, WEIBULL, fixed, pbc_model, simulated

pytestmark = pytest.mark.filterwarnings("ignore:Estimated shape parameter")


def test_a_comparison_notices_a_shifted_posterior(marginal, sampled):
    assert pj.compare_formulations(marginal, sampled).verdict.startswith("The fits agree")
    shifted = sampled.idata.copy(deep=True)
    shifted["posterior"]["bili_sigma"] += 0.5 * float(shifted["posterior"]["bili_sigma"].std())
    comparison = pj.compare_formulations(marginal, pj.Fit(sampled.model, shifted))
    assert not comparison.agree
    assert comparison.verdict.endswith("in bili_sigma.")
    assert comparison.parameters["difference_sd"]["bili_sigma"] == pytest.approx(0.5, abs=0.1)
    assert pj.compare_formulations(marginal.thin(20), sampled).verdict.startswith("No verdict")


def test_a_comparison_needs_the_same_model_and_data(marginal):
    visits, subjects = pj.datasets.pbc()
    visits.loc[5, "bili"] += 0.1
    for other, message in [
        (pbc_model("pbc_competing", "weibull"), "models"),
        (pbc_model("pbc_competing", tables=(visits, subjects)), "data"),
    ]:
        with pytest.raises(pj.SpecificationError, match=f"different {message}"):
            pj.compare_formulations(marginal, pj.Fit(other, marginal.idata))


@pytest.mark.filterwarnings("ignore::pmjoint.ConvergenceWarning")
@pytest.mark.slow
def test_loo_matches_exact_refits():
    markers, hazards = {"y": "y ~ t"}, {"e": pj.Hazard("value(y)", "constant", ["a", "b"])}
    study = simulated(40, visits=range(4))
    model = pj.JointModel(study, markers, hazards)
    found, exact = model.fit(**QUIET).loo().elpd_i.to_series(), {}
    for subject in [*found.nsmallest(3).index, *found.index[:9]]:
        refit = model.with_study(study.select(study.ids.drop(subject))).fit(**QUIET)
        held = pj.Fit(
            model.with_study(study.select([subject])), refit.idata.drop_nodes("log_likelihood")
        )
        terms = held.add_subjects().idata["log_likelihood"]["joint"].to_numpy()
        exact[subject] = special.logsumexp(terms) - np.log(terms.size)
    assert (found - pd.Series(exact)).abs().max() < 0.15


@pytest.mark.slow
def test_loo_picks_the_true_association():
    truth = MARKER_TRUTH | {"e_log_rate": -3.0, "e_coef[slope(y)]": 5.0}
    study = simulated(600, hazards={"e": pj.Hazard("slope(y)", "constant")}, truth=truth)
    fits = {
        term: pj.JointModel(study, LINE, {"e": pj.Hazard(f"{term}(y)", "constant")}).fit(**QUIET)
        for term in ("value", "slope", "area")
    }
    assert az.compare({term: fit.idata for term, fit in fits.items()}).index[0] == "slope"
    assert az.compare({term: fit.loo("events") for term, fit in fits.items()}).index[0] == "slope"


def test_events_given_markers_are_the_events_alone_without_association():
    study = simulated(200)
    fit = pj.JointModel(study, LINE, {"e": pj.Hazard("1", "constant", ["a", "b"])}).fit(**QUIET)
    events = (study.subjects["status"] != "censored").sum()
    exposure = study.subjects["follow_up"].sum()
    assert fit.loo("events").elpd == pytest.approx(
        events * (np.log(events / exposure) - 1) - 1, abs=0.6
    )


@pytest.fixture(scope="module")
def curved():
    right = {"y": pj.Marker("y ~ t + x + I(t ** 2)", "t")}
    truth = TRUTH | {"y_coef[t]": -0.2, "y_coef[I(t ** 2)]": 0.05}
    study = simulated(400, 0, right, truth=truth)
    return [pj.JointModel(study, markers, WEIBULL).fit(**QUIET) for markers in (right, LINE)]


def test_checks_flag_a_line_through_curves_and_pass_the_curve(curved):
    right, wrong = (fit.posterior_predictive().summary["flagged"] for fit in curved)
    assert not right.any()
    assert wrong["y", "change from first value"]
    right, wrong = (
        fit.residuals().groupby("time")["residual"].mean().abs().max() for fit in curved
    )
    assert right < 0.25 < 0.5 < wrong


def test_checks_flag_a_wrong_baseline():
    study = simulated(600, truth=TRUTH | {"b_shape": 0.3, "b_log_rate": -1.0})
    fit = pj.JointModel(study, LINE, WEIBULL | {"b": pj.Hazard("x + value(y)", "constant")}).fit(
        **QUIET
    )
    assert fit.posterior_predictive().summary["flagged"]["b", "incidence"]


def test_the_default_prior_is_wide_and_a_wrong_one_shows(competing):
    curves = competing.prior_predictive(200).curves.query("statistic != 'sd'")
    assert curves["observed"].between(curves["lower"], curves["upper"]).all()
    absurd = pbc_model(
        "pbc_value", priors={"bili_coef[Intercept]": pj.Prior("Normal", mu=50, sigma=0.1)}
    )
    assert absurd.prior_predictive().summary["flagged"]["bili", "mean"]


def test_aalen_johansen_by_hand():
    # Five subjects: a at 1, censored at 2, b at 3, a at 4 after entering at 3.5, censored at 5.
    events = np.array([[1.0, 0, 0, 1, 0], [0, 0, 1, 0, 0]])
    steps = product_limit(np.arange(1.0, 6), events, np.array([0, 0, 0, 3.5, 0]))
    assert steps.incidence(np.array([0.5, 3, 5])) == pytest.approx(
        np.array([[0, 1 / 4, 1 / 4 + 3 / 16], [0, 3 / 8, 3 / 8]])
    )


def test_reports_agree_with_the_draws(marginal):
    posterior = marginal.idata["posterior"]
    ratios = marginal.hazard_ratios(ci_prob=0.9).loc["dead", "value(bili)"]
    draws = np.exp(posterior["dead_coef"].sel(dead_term="value(bili)"))
    assert ratios.tolist()[:3] == pytest.approx(np.quantile(draws, [0.5, 0.05, 0.95]), rel=1e-5)

    line = (posterior["re"] + posterior["bili_coef"].to_numpy()[:, :, None]).sel(subject=2)
    fitted = marginal.fitted().query("id == 2")
    expected = line.mean(("chain", "draw")).to_numpy() @ [np.ones(len(fitted)), fitted["time"]]
    assert fitted["fitted"].to_numpy() == pytest.approx(expected, abs=0.02)
    by_hand = (
        marginal.params["dead_coef[age]"] * 56.4463
        + marginal.params["dead_coef[value(bili)]"] * expected[0]
    )
    assert marginal.linear_predictor([0])["dead"][2, 0] == pytest.approx(by_hand, abs=0.1)

    stripped = marginal.idata.copy()
    del stripped["posterior"]["re"]
    streamed = pj.Fit(marginal.model, stripped).random_effects(draws=1000)
    stored = marginal.random_effects()
    assert ((streamed["mean"] - stored["mean"]) / stored["sd"]).abs().max().max() < 0.12
    assert (streamed["sd"] / stored["sd"] - 1).abs().max().max() < 0.15


def test_event_residuals_of_the_right_model(curved):
    martingale, cox_snell = curved[0].residuals("martingale"), curved[0].residuals("cox_snell")
    assert martingale.groupby("cause")["residual"].sum().abs().max() < 3
    grids, curves = cox_snell._extras["grids"], cox_snell._extras["curves"]
    assert curves.mean(axis=0)[:, 20] == pytest.approx(grids[:, 20], rel=0.2)


def test_event_residuals_of_constant_hazards_by_hand():
    study, rates = simulated(30), {"a": 0.05, "b": 0.2}
    model = pj.JointModel(study, LINE, dict.fromkeys(rates, pj.Hazard("1", "constant")))
    fit = fixed(model, MARKER_TRUTH | {f"{k}_log_rate": np.log(v) for k, v in rates.items()})
    martingale, cox_snell = fit.residuals("martingale"), fit.residuals("cox_snell")
    for cause, rate in rates.items():
        cumulative = rate * study.subjects["follow_up"]
        event = study.subjects["status"] == cause
        for found, expected in [(cox_snell, cumulative), (martingale, event - cumulative)]:
            assert found["residual"][found["cause"] == cause].tolist() == pytest.approx(
                expected.tolist()
            )


def test_a_simulated_study_keeps_the_design(competing, marginal):
    study = competing.simulate(marginal.params, 0)
    assert study.subjects[["id", "age", "drug"]].equals(
        competing.study.subjects[["id", "age", "drug"]]
    )
    assert study.visits.equals(competing.simulate(marginal.params, 0).visits)
    assert len(study.visits) == pytest.approx(1945, rel=0.15)
    assert (study.subjects["status"] == "dead").sum() == pytest.approx(140, abs=25)


@pytest.mark.filterwarnings("ignore::pmjoint.ConvergenceWarning")
def test_every_result_plots_and_users_text_stays_text():
    name, level = r"<b>$\oops$", "<script>$x^$"
    visits, subjects = pj.datasets.pbc()
    subjects = subjects.replace({"status": {"dead": name}, "drug": {"placebo": level}})
    study = pj.Study(visits, subjects, **PBC)
    model = pj.JointModel(
        study,
        {"$m_$": pj.Marker("log(bili) ~ year", "year")},
        {name: "drug + value(`$m_$`)", "transplanted": "1"},
    )
    fit, one = model.fit(draws=100, **QUIET), (visits[visits["id"] == 2], subjects[1:2])
    profiles = pd.DataFrame({"drug": [level, "penicillamine"]})
    results = [
        pj.compare_formulations(fit, fit.thin(50)),
        fit.posterior_predictive(10),
        fit.hazard_ratios(),
        fit.baseline_hazard(),
        fit.random_effects(),
        fit.fitted(),
        *map(fit.residuals, ("marker", "martingale", "cox_snell")),
        fit.predict_risk(*one, landmark=1, times=[2, 3]),
        fit.predict_marker(*one, times=[2, 3]),
        fit.population_risk(profiles, times=[2, 3]),
        fit.population_marker(profiles, times=[2, 3]),
        fit.score(landmark=1, horizon=5),
        model.check_integration(fit.params),
        model.integrand(fit.params, 1),
    ]
    for result in results:
        assert "<b>" not in result._repr_html_()
        assert "<script>" not in result._repr_html_()
    for make in [
        *(r.plot for r in results),
        lambda: study.plot("log(bili)"),
        lambda: fit.plot_prediction(*one, landmark=[1, 4], horizon=9),
    ]:
        figure = make()
        figure.canvas.draw()  # bad mathematics would raise here
        assert any(text.get_text() for text in figure.findobj(Text))
        assert all(ax.has_data() for ax in figure.axes)
