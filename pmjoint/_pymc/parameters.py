"""The population parameters as named PyMC variables, each with its prior."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from .._errors import SpecificationError
from .._inference.laplace import Laplace
from .._inference.whitening import Whitening
from .._model.design import Design
from .._model.priors import mixing
from .._terms.parameters import Coordinate, Variable
from .._typing import Floats, Ints, Tensor
from .distributions import Standardisation, correlation_prior, normal_prior, product


class Parameters:
    """Tensors for positions in a vector. A selection reads only the tensors that it needs."""

    def __init__(self) -> None:
        self._places: dict[int, tuple[Tensor, int]] = {}

    def put(self, positions: Sequence[int] | Ints, tensor: Tensor) -> None:
        self._places |= {int(position): (tensor, j) for j, position in enumerate(positions)}

    def __contains__(self, position: int) -> bool:
        return position in self._places

    def take(self, positions: Sequence[int] | Ints) -> Tensor:
        """Return a vector of the values at these positions."""
        places = [self._places[position] for position in positions]
        tensors = list({id(tensor): tensor for tensor, _ in places}.values())
        sizes = [1 + max(j for t, j in self._places.values() if t is tensor) for tensor in tensors]
        starts = dict(zip(map(id, tensors), np.cumsum([0, *sizes]), strict=False))
        index = [starts[id(tensor)] + j for tensor, j in places]
        vectors = [pt.atleast_1d(tensor) for tensor in tensors]
        joined = vectors[0] if len(vectors) == 1 else pt.concatenate(vectors)
        return joined if index == list(range(sum(sizes))) else joined[np.array(index)]

    def variable(self, positions: Ints) -> Tensor:
        """Return the tensor that holds just these positions."""
        return self._places[positions[0]][0]

    def factors(self, indices: Ints, size: int) -> Tensor:
        """Return entries of [parameters, 1, log parameters], for a vector of `size` parameters."""
        if (indices == size).all():
            return np.ones(len(indices))
        if (indices < size).all():
            return self.take(indices)
        plain, logs = np.unique(indices[indices < size]), np.unique(indices[indices > size])
        parts = [self.take(plain)] if len(plain) else []
        parts += [np.ones(1), *([pt.log(self.take(logs - size - 1))] if len(logs) else [])]
        return pt.concatenate(parts)[np.searchsorted(np.r_[plain, size, logs], indices)]


def dimension(name: str, labels: Iterable[Any]) -> str:
    """Add a dimension to the current model, under its prefix, and return its name."""
    model = pm.modelcontext(None)
    model.add_coord(full := model.name_for(name), list(labels))
    return full


class ParameterBuilder:
    """Creates the variables in the current model. `given` replaces priors by the user's tensors."""

    def __init__(self, design: Design, laplace: Laplace, given: Mapping[str, Any]) -> None:
        self.design, self.laplace, self.given = design, laplace, given
        self.priors = laplace.space.priors
        self.named = Parameters()  # the variables of the summary, which the likelihood reads
        self._centred = Parameters()  # what the priors describe; see `Centring`
        self._owner = {int(i): v for v in design.layout.variables.values() for i in v.positions}
        self._keys = {int(i): r.key for r in self.priors.replacements for i in r.positions}
        self._keys |= {i: key for key, positions in self.priors.external.items() for i in positions}

    def build(self) -> Parameters:
        for position in range(self.design.n_regression):
            if position not in self.named:
                self._variable(self._owner[position])
        self._effects()
        return self.named

    def _variable(self, variable: Variable) -> None:
        """Create a variable of the markers or the hazards, after those that its prior reads."""
        own, coordinates = variable.positions.tolist(), self.priors.coordinates
        defaults = [i for i in own if self._is_normal_default(i)]
        for i in own:
            read = coordinates[i].combination if i in defaults else None
            for position in [*(read or ()), coordinates[i].smoothed_by]:
                if position >= 0 and position not in own and position not in self.named:
                    self._variable(self._owner[position])
        coefficient, mean, shifts = self.priors.centring
        centrings = np.flatnonzero(shifts[:, own].any(axis=1))
        gaps = [i for i in own if coordinates[i].is_gap and self._keys.get(i) not in self.given]
        dim = variable.dim and dimension(variable.dim, variable.labels)
        whole = None if gaps or len(centrings) else (variable.name, dim)

        # Gaps between cutpoints take their places for now, until they are added up.
        self._independent(
            variable.name, [i for i in own if i not in defaults], own, whole, self._centred
        )
        if defaults:
            self._normal(variable, defaults, whole if defaults == own else None)
        for i in gaps:
            self._centred.put([i], self._centred.take([i - 1, i]).sum())
        value = self._centred.take(own)
        for c in centrings:
            (j,), used = np.flatnonzero(coefficient[c]), np.flatnonzero(mean[c])
            size = self._centred.take([int(j)])[0] * (mean[c, used] * self.named.take(used)).sum()
            value = value - shifts[c, own] * size if len(used) else value
        self._name(variable, value)
        if not len(centrings):
            self._centred.put(own, pm.modelcontext(None)[variable.name])

    def _name(self, variable: Variable, value: Tensor) -> None:
        """Make a variable of the summary from its value, unless it is free and so has its name."""
        model = pm.modelcontext(None)
        if model.name_for(variable.name) not in model.named_vars:
            dim = variable.dim and dimension(variable.dim, variable.labels)
            pm.Deterministic(variable.name, value if dim else value[0], dims=dim)
        self.named.put(variable.positions, model[variable.name])

    def _is_normal_default(self, i: int) -> bool:
        return self.priors.coordinates[i].distribution == "Normal" and i not in self._keys

    def _independent(
        self,
        name: str,
        chosen: list[int],
        own: list[int],
        whole: tuple[str, str | None] | None,
        into: Parameters,
    ) -> None:
        """Create coordinates whose priors read no other. One that is all of `own` is `whole`."""
        groups: dict[str, list[int]] = {}
        for i in chosen:
            groups.setdefault(
                self._keys.get(i) or self.priors.coordinates[i].distribution, []
            ).append(i)
        for key, members in groups.items():
            priors = [self.priors.coordinates[i] for i in members]
            is_whole = whole is not None and members == own
            is_row = key in self.design.layout.rows and key not in self.design.layout.variables
            suffix = "gaps" if priors[0].is_gap else "rest" if len(groups) == 1 else key.lower()
            label, dim = (
                whole if whole and is_whole else (key if is_row else f"{name}_{suffix}", None)
            )
            is_scalar = dim is None and (is_whole or is_row)
            shape: dict[str, Any] = {"dims": dim} if is_whole or is_row else {"shape": len(members)}
            if key in self.given:
                into.put(members, self._given(key, len(members)))
            else:
                into.put(
                    members,
                    self._create(unused(label.replace("/", "_")), key, priors, shape, is_scalar),
                )

    def _given(self, key: str, size: int) -> Tensor:
        value = pt.as_tensor(self.given[key]).astype("float64")
        length = value.type.shape[0] if value.ndim == 1 else 1
        if value.ndim > 1 or length not in (None, 1, size):
            raise SpecificationError(f"What is given for {key!r} must be 1 value or {size}.")
        return pt.specify_shape(value + np.zeros(size), size)

    def _create(
        self, name: str, key: str, priors: list[Coordinate], shape: dict[str, Any], is_scalar: bool
    ) -> Tensor:
        a, b, lower, upper = (
            x[0] if is_scalar else x
            for x in np.array([(c.a, c.b, c.lower, c.upper) for c in priors]).T
        )
        replacement = next((r for r in self.priors.replacements if r.key == key), None)
        if replacement is not None and replacement.is_cut:
            whole = replacement.distribution().dist(**replacement.prior.arguments)
            ends = (end if np.isfinite(end).all() else None for end in (lower, upper))
            return pm.Truncated(name, whole, *ends, **shape)
        if replacement is not None:
            return replacement.distribution()(name, **replacement.prior.arguments, **shape)
        match key:
            case "Fixed":
                return pt.as_tensor(a)
            case "HalfCauchy":
                scale = (
                    b if priors[0].smoothed_by < 0 else self.named.take([priors[0].smoothed_by])[0]
                )
                return pm.HalfCauchy(name, scale, **shape)
            case "HalfNormal":
                return pm.HalfNormal(name, b, **shape)
            case "Beta" if np.min(lower) < 0:
                return correlation_prior(name, a, shape.get("dims"))
        return getattr(pm, key)(name, a, b, **shape)

    def _normal(
        self, variable: Variable, members: list[int], whole: tuple[str, str | None] | None
    ) -> None:
        """Create the parameters whose combinations have normal default priors."""
        priors = [self.priors.coordinates[i] for i in members]
        rows = mixing(self.priors.coordinates[: self.design.n_regression])[members]
        others = [int(j) for j in np.flatnonzero(rows.any(axis=0)) if j not in members]
        inverse, peaks = np.linalg.inv(rows[:, members]), np.array([c.a for c in priors])
        mean: Any = inverse @ peaks
        if others:
            mean = mean - product(inverse @ rows[:, others], self._centred.take(others))
        name, dim = whole or (
            unused(
                f"{variable.name}_{'rest' if len(members) < len(variable.positions) else 'centred'}"
            ),
            None,
        )
        if len(members) == 1 and dim is None and priors[0].smoothed_by < 0:
            sd = priors[0].b * abs(inverse[0, 0])
            self._centred.put(members, pm.Normal(name, mean[0], sd))
            return
        parents = sorted({c.smoothed_by for c in priors} - {-1})
        scales = self.named.take(parents) if parents else None
        if parents and self._owner[parents[0]].dim is None:
            scales = pm.modelcontext(None)[self._owner[parents[0]].name]
        if shrunk := next((c for c in priors if c.slab), None):
            scales = shrunk.sd(scales)
        kinds = {"steps": "RandomWalk", "differences": "PSpline", "Horseshoe": "Horseshoe"}
        label = next((v for k, v in kinds.items() if any(k in c.note for c in priors)), "MvNormal")
        standardisation = self._standardisation(members, parents, inverse, peaks)
        sds = np.array([c.b for c in priors])
        self._centred.put(
            members,
            normal_prior(name, label, mean, rows[:, members], sds, scales, standardisation, dim),
        )

    def _standardisation(
        self, members: list[int], parents: list[int], inverse: Floats, peaks: Floats
    ) -> Standardisation:
        space, index = self.laplace.space, np.array(members)
        whitening = Whitening(
            self.laplace.mode.marginal(index), {p: space.smoothed[p] for p in parents}
        )
        centre, scale = space.linear(index)
        picks, evidence, unit = (
            np.zeros((len(index), len(parents))),
            np.zeros((len(index), 2)),
            np.ones(len(index)),
        )
        for (child, parent), each in zip(whitening.pairs, whitening.evidence, strict=True):
            j = members.index(child)
            picks[j, parents.index(parent)], evidence[j] = 1, each
            # The scale's own value is the sd in the coordinate, which is centre + scale x.
            unit[j] = np.exp(self.laplace.mode.smoothing[parent].origin) * scale[j]
        origin = inverse @ (centre + scale * whitening.origin[index] - peaks)
        matrix = inverse @ (scale[:, None] * whitening.matrix[np.ix_(index, index)])
        return Standardisation(origin, matrix, picks, evidence[:, 0], evidence[:, 1], unit)

    def _effects(self) -> None:
        effects, variables = self.priors.effects, self.design.layout.variables
        start, coordinates, groups = self.design.n_regression, Parameters(), []
        # A whole variable of the user's stands for the parameters, and not for their coordinates.
        whole = {key for key in self.given if key in variables}
        for name, dim, labels in effects.coordinate_groups():
            own, start = list(range(start, start + len(labels))), start + len(labels)
            if self.design.coordinates[own[0]][0] in whole:
                groups.append(
                    pt.as_tensor(np.array([self.priors.coordinates[i].typical for i in own]))
                )
                continue
            self._independent(name, own, own, (name, dimension(dim, labels)), coordinates)
            groups.append(coordinates.take(own))
        for name, value in effects.symbolic(pt, groups).items():
            size = len(variables[name].positions)
            self._name(variables[name], self._given(name, size) if name in whole else value)


def unused(name: str) -> str:
    """Keep a name of ours clear of those that the current model has."""
    model = pm.modelcontext(None)
    return unused(f"{name}_") if model.name_for(name) in model.named_vars else name
