"""A model bound to its study: all that inference starts from."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, Self

import pandas as pd

from .._data import columns as col
from .._data.study import StudyData
from .._data.tables import SOURCE
from .._errors import SpecificationError
from .._kernel.likelihood import Likelihood, Likelihoods
from .._model.design import Design
from .._model.fixing import refuse_fixed_on_learned
from .._model.knots import Knots
from .._model.priors import Priors
from .._model.records import Records
from .._model.replacements import read_priors
from .._model.specification import Specification
from .._quadrature.rules import FINE_TIME_NODES, Integration
from .baseline_check import hazards_with_free_knots, knots_for_events
from .plan import WITH_SHORTCUT, Plan
from .sampling import Options, Run, sample


class BoundModel:
    """`study` is None for a model that was saved without its subjects."""

    def __init__(
        self, study: StudyData | None, design: Design, given_priors: Mapping[str, Any]
    ) -> None:
        self._study, self.design = study, design
        self.given_priors = read_priors(given_priors)
        self.priors = Priors.resolve(design, self.given_priors)

    def __reduce__(self) -> tuple[Any, ...]:
        # Packed rows hold addresses in this process, so only what was learned travels.
        learned = self.design.names, self.design.state, self.design.specification
        return _restore, (self._study, learned, self.given_priors)

    @classmethod
    def learn(
        cls,
        study: StudyData,
        specification: Specification,
        population: str,
        priors: Mapping[Any, Any],
    ) -> Self:
        """Make a model of a study, with as many knots as its events show a need for."""
        model = cls(study, Design.learn(study, specification, population, priors, {}), priors)
        refuse_fixed_on_learned(model.design, model.priors)
        if not (hazards := hazards_with_free_knots(model.design, model.priors)):
            return model
        knots = knots_for_events(model.records, hazards)
        return model._with_knots(knots) if knots else model

    def with_study(self, study: StudyData) -> Self:
        """Return the same specification on other data, with knots and prior scales from those."""
        design = self.design
        return self.learn(study, design.specification, design.clock.population, self.given_priors)

    def with_knots_of_fit(self, knots: Knots) -> Self:
        """Return the model with the knots that a fit of it showed a need for, and record that."""
        model = self._with_knots(knots)
        model.design.state["refitted"] = sorted({*self.design.refitted, *knots})
        return model

    def _with_knots(self, knots: Knots) -> Self:
        old, priors = self.design, self.given_priors
        every = {name: c.searched_knots for name, c in old.causes.items() if c.searched_knots}
        design = Design.learn(
            self.study, old.specification, old.clock.population, priors, {**every, **knots}
        )
        return type(self)(self.study, design, priors)

    def reading(self, records: Records) -> Self:
        """Return the model with other records of its study."""
        model = type(self)(self._study, self.design, self.given_priors)
        vars(model)["records"] = records
        return model

    @property
    def has_study(self) -> bool:
        return self._study is not None

    @property
    def study(self) -> StudyData:
        if self._study is None:
            raise SpecificationError(
                "This fit was saved without its subjects. It can summarise, predict and score a "
                "study that you give it, but this call needs the original data."
            )
        return self._study

    @property
    def tables(self) -> list[pd.DataFrame]:
        """The study's tables, with only the columns that the model reads."""
        cohort = self.study.cohort
        used = (self.design.columns | {SOURCE}) - {cohort.names.origin}
        frames = [
            table.frame for table in (cohort.recorded, cohort.subjects, cohort.events) if table
        ]
        return [f[sorted({col.find(name, f.columns) for name in used} - {None})] for f in frames]

    @cached_property
    def records(self) -> Records:
        return Records.of(self.design, self.study)

    @cached_property
    def _likelihoods(self) -> Likelihoods:
        return Likelihoods(self.records)

    def likelihood(self, time_nodes: int | None) -> Likelihood:
        """Return the likelihood under a time rule. Only the latest one is kept."""
        self._likelihoods.keep(time_nodes or FINE_TIME_NODES)
        return self._likelihoods[time_nodes or FINE_TIME_NODES]

    def sample(
        self,
        formulation: str,
        integration: Integration | None,
        options: Options,
        priors: Priors | None = None,
    ) -> Run[Plan]:
        """Sample. Given `priors` are taken as they are, and are not widened."""
        self.design.refuse_unidentified()
        sampled = len(self.study) * self.design.effects.q * (formulation == "sampled")
        options.refuse_too_many(len(self.design.coordinates) + sampled)
        plan = Plan.make(
            self.records,
            priors or self.priors,
            formulation,
            integration,
            options.threads,
            widen=priors is None,
            most_nodes=WITH_SHORTCUT,
        )
        return sample(plan.with_shortcut(), options)


def _restore(
    study: StudyData | None, learned: tuple[Any, ...], priors: dict[str, Any]
) -> BoundModel:
    return BoundModel(study, Design.create(*learned), priors)
