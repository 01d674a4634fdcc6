"""Fits bilirubin jointly with death and transplantation in the PBC trial."""

import pmjoint as pj

visits, subjects = pj.datasets.pbc()
study = pj.Study(
    visits, subjects, id="id", time="year", follow_up="years", status="status", censored="alive"
)
model = pj.JointModel(
    study,
    markers={"bili": pj.Marker("log(bili) ~ year", random="year")},
    hazards={"dead": "age + drug + value(bili)", "transplanted": "age + drug + value(bili)"},
)
fit = model.fit(random_seed=1)
print(fit)
print(fit.summary().round(3).to_string())
