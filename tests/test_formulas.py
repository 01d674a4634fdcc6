"""What formulas may say, and the errors for what they may not."""

import numpy as np
import pandas as pd
import pytest

import pmjoint as pj

from .studies import BILI, PBC

VISITS, SUBJECTS = pj.datasets.pbc()
STUDY = pj.Study(VISITS, SUBJECTS, **PBC)


def model(hazard="value(bili)", markers=BILI, **options):
    return pj.JointModel(STUDY, markers, {"dead": hazard, "transplanted": "1"}, **options)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("log(bili) ~ year + (year | id)", r"Marker\('log\(bili\) ~ year', random='year'\)"),
        ("log(bili) ~ (1 | id) + year", "random='1'"),
        ("bili ~ year + (ns(year, 2) | id)", r"'bili ~ year', random='ns\(year, 2\)'"),
        ("bili ~ year + (year || id)", "random='year'.*'independent'"),
        ("bili ~ year + (1 | id) + (0 + year | id)", "random='1 \\+ year'.*'independent'"),
        (pj.Marker("bili ~ year", "year || id"), "random='year'.*'independent'"),
        (pj.Marker("bili ~ year", "year | id"), "write random='year'"),
        (pj.Marker("bili ~ year", "~ 1 | id"), "write random='1'"),
        ("bili ~ age + age**2", r"write I\(age \*\* 2\)"),
        ("bili ~ log(age)^3", r"write I\(log\(age\) \*\* 3\)"),
        (pj.Marker("bili ~ year", "year * year"), r"write I\(year \*\* 2\)"),
        ("bili - albumin ~ year", r"inside I\(...\)"),
        ("bili ~ year - age", r"write I\(... - age\)"),
        ("bili ~ I(age > 50 & year < 2)", "each comparison in brackets"),
        ("bili ~ I((age > 50) & stage)", "columns of 0 and 1, but stage is 4"),
        ("bili ~ I(stage == '2')", "compares numbers with text"),
        ("bili ~ (age:year)**2", "crossed with itself"),
        ("bili ~ age.base year", "between `age.base` and `year`"),
        ("bili ~ C(id) * C(age)", "number of levels"),
        ("log(bili) ~ yaer", "Did you mean 'year'"),
        ("log(billi) ~ year", "Did you mean 'bili'"),
        ("np.log(bili) ~ year", r"write log\(...\)"),
        ("lgo(bili) ~ year", "Did you mean 'log'"),
        ("bili ~ I(year ^ 2)", r"write \*\*"),
        ("year + drug", "needs one response"),
        ("bili + albumin ~ year", "needs one response"),
        ("bili ~ year +", "Cannot read"),
        ("bili ~ ns(year, 10000)", "df must be"),
        ("bili ~ C(drug, reference='Placebo')", "Did you mean 'placebo'"),
        ("bili ~ (age + sex + drug + year) ** 99", "more than 5,000 terms"),
    ],
)
def test_a_marker_formula_is_corrected(formula, message):
    with pytest.raises(ValueError, match=message) as caught:
        model(markers={"bili": formula})
    assert isinstance(caught.value, pj.SpecificationError | pj.DataError)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("value(billi)", "Did you mean 'bili'"),
        ("value(log(bili))", "marker's name.*'bili'"),
        ("valeu(bili)", "Did you mean 'value'"),
        ("log(value(bili))", "not finite"),
        ("value(bili) + value(bili)**2", r"I\(value\(bili\) \*\* 2\)"),
        ("value(bili):sex:value(bili)", r"I\(value\(bili\) \*\* 2\)"),
        ("C(year)", "'year' cannot be a factor"),
        ("age + (age | sex)", "vary by subject"),
        ("value(bili, lag=-1)", "lag="),
        ("shared(bili, lag=1)", "only option of shared"),
        ("age + bili", "is the response of marker 'bili'.*value\\(bili\\)"),
        ("age + years", "'years' is the outcome"),
    ],
)
def test_a_hazard_formula_is_corrected(formula, message):
    with pytest.raises(pj.SpecificationError, match=message):
        model(formula)


@pytest.mark.parametrize(
    "attack",
    [
        "I(open('{path}', 'w'))",
        "{{open('{path}', 'w')}}",
        "I(__import__('os').mkdir('{path}'))",
        "I(age.to_csv('{path}'))",
        "I(np.save('{path}', age))",
        "I([open('{path}', 'w') for x in age])",
        "I((lambda: open('{path}', 'w'))())",
        "I(f'{{open(age)}}')",
        "Q('age')",
        'C(drug, reference=\'") or open("{path}", "w") or ("\')',
        "C(drug, _state=age)",
        "I(age + 9 ** 9 ** 9 ** 9)",
        "I(age + I('a') * 99999999999)",
        "I(age - age.mean())",
    ],
)
def test_a_formula_cannot_run_code(attack, tmp_path):
    with pytest.raises(pj.SpecificationError):
        model(attack.format(path=tmp_path / "ran"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "attack",
    [
        "center(open('{path}', 'w')) ~ year",
        "{{open('{path}', 'w').write(bili)}} ~ year",
        "bili ~ scale(open('{path}', 'w')) ~ year",
        'bili ~ center(`") or open("{path}", "w") or ("`)',
    ],
)
def test_a_response_or_a_name_cannot_run_code(attack, tmp_path):
    with pytest.raises((pj.SpecificationError, pj.DataError)):
        model(markers={"bili": attack.format(path=tmp_path / "ran")})
    assert not list(tmp_path.iterdir())


def test_rows_are_named_as_documented():
    assert model("age + drug + shared(bili) + value(bili):sex").parameters[3:9] == [
        "dead_coef[age]",
        "dead_coef[drug[T.placebo]]",
        "dead_coef[shared(bili)[Intercept]]",
        "dead_coef[shared(bili)[year]]",
        "dead_coef[value(bili):sex[f]]",
        "dead_coef[value(bili):sex[m]]",
    ]
    assert model("`age` + age + log(`age`) + value(`bili`)").parameters[3:6] == [
        "dead_coef[age]",
        "dead_coef[log(`age`)]",
        "dead_coef[value(`bili`)]",
    ]


@pytest.mark.parametrize(
    "terms",
    [
        "ns(year, 3) * drug",
        "bs(year, 4)",
        "poly(year, 2) + scale(age)",
        "C(stage):year",
        "C(drug, reference='placebo') + I((age > 50) & (sex == 'f'))",
    ],
)
def test_new_data_keep_the_training_encoding(terms):
    built = model(markers={"bili": pj.Marker(f"log(bili) ~ {terms}")})
    marker, cohort = built._design.markers["bili"], STUDY._data.cohort
    time = np.array([0.0, 3.0, 14.2])
    within = marker.design(cohort, np.repeat(np.arange(312), 3), np.tile(time, 312))[12:15]
    assert marker.design(STUDY.select([5])._data.cohort, np.zeros(3, int), time) == pytest.approx(
        within, abs=1e-12
    )


def test_slope_and_area_of_a_spline_match_its_values():
    built = model(
        "value(bili) + slope(bili) + area(bili)",
        {"bili": pj.Marker("log(bili) ~ ns(year, 3)", "ns(year, 2)")},
    )
    time = np.linspace(0.01, 14, 4001)
    (rows, _) = built._design.hazards(STUDY._data.cohort, np.zeros(len(time), int), time)
    positions = built._design.causes["dead"].coef
    value, slope, area = (sum(t.column for t in rows.terms if t.first == p) for p in positions)
    assert slope == pytest.approx(np.gradient(value, time, edge_order=2), abs=1e-5)
    assert np.gradient(area, time, edge_order=2) == pytest.approx(value, abs=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pj.Marker("y ~ t", family="gausian"), "Unknown family"),
        (lambda: pj.Marker("y ~ t", family="binomial"), "trials="),
        (lambda: pj.Marker("y ~ t", family="binomial", trials=2.5), "whole number"),
        (lambda: pj.Marker("y ~ t", lower_limit=np.nan), "a number or a column"),
        (lambda: pj.Marker("y ~ t", lower_limit=np.ones(3)), "a number or a column"),
        (lambda: pj.Marker("y ~ t", offset="n"), "poisson"),
        (lambda: pj.Marker("y ~ t", correlation="ar1", lower_limit=0), "not both"),
        (lambda: pj.Hazard("x", "wiebull"), "Did you mean 'weibull'"),
        (lambda: model(pj.Hazard("age", knots=[5, 2])), "Knots must increase"),
        (lambda: model(pj.Hazard("age", status=["dead", "alive"])), "more than one meaning"),
        (lambda: model(priors={"dead_coef[agee]": pj.Prior("Normal")}), "No parameter"),
        (lambda: model(priors={"dead_coef": pj.Prior("Normall")}), "Did you mean 'Normal'"),
        (lambda: model(priors={"dead_coef": pj.Prior("CustomDist")}), "no continuous distribution"),
        (lambda: model(priors={"dead_coef": pj.Prior("Normal", sigma=-1)}), "sigma above 0"),
        (lambda: model(priors={"dead_coef": pj.Prior("Normal", sd=1)}), "not valid"),
        (lambda: model(priors={"dead_coef": pj.Prior("Gamma", alpha=-1, beta=1)}), "not valid"),
        (lambda: model(priors={"bili_sigma": pj.Prior("Uniform", lower=-2, upper=-1)}), "excludes"),
        (lambda: model().fit("marginl"), "Did you mean 'marginal'"),
        (lambda: model().fit("sampled", draws=10**6), "limit"),
    ],
)
def test_a_bad_specification_says_what_to_do(make, message):
    with pytest.raises(pj.SpecificationError, match=message):
        make()


@pytest.mark.parametrize(
    ("family", "column"),
    [("bernoulli", "stage"), ("poisson", "bili"), ("beta", "bili"), ("gamma", "hepato")],
)
def test_values_outside_a_family_are_refused(family, column):
    with pytest.raises(pj.DataError, match=f"A {family} marker needs .* for subjects"):
        model(markers={"bili": pj.Marker(f"{column} ~ year", family=family)})


def test_text_markers_need_a_stated_meaning():
    visits = VISITS.assign(big=VISITS["hepato"].map({0: "no", 1: "yes"}))
    study, hazards = pj.Study(visits, SUBJECTS, **PBC), {"dead": "value(m)", "transplanted": "1"}
    fits = [
        pj.JointModel(study, {"m": pj.Marker(f"{y} ~ 1", family="bernoulli")}, hazards).maximize()
        for y in ("I(big == 'yes')", "hepato")
    ]
    pd.testing.assert_series_equal(fits[0].params, fits[1].params)
    with pytest.raises(pj.DataError, match="no stated order"):
        pj.JointModel(study, {"m": pj.Marker("big ~ 1", family="ordinal")}, hazards)


def test_a_printed_model_shows_formulas_priors_and_counts():
    text = repr(
        model("age + value(bili)", priors={"dead_coef[age]": pj.Prior("Normal", mu=0, sigma=0.1)})
    )
    for part in (
        "312 subjects",
        "log(bili) ~ year",
        "1,945 values",
        "140 events",
        "dead_coef[age]: Normal(mu=0, sigma=0.1)",
        "LKJ",
    ):
        assert part in text
