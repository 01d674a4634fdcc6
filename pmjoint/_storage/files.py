"""Saves and loads a fit as one netCDF file of arrays and JSON. docs/saving.md has the format."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from .._data import columns as col
from .._data.names import Names
from .._data.study import StudyData
from .._errors import DataError, SpecificationError, few
from .._inference.bound import BoundModel
from .._model.design import Design
from .._model.effects.kinds import describe_effects, restore_effects
from .._model.specification import Specification
from .._spec.hazard import Hazard
from .._spec.marker import Marker
from .._spec.prior import Prior
from .._typing import Floats
from . import encoding
from .migration import FORMAT, complete, upgrade
from .privacy import without_subjects

_TABLES = ("study_visits", "study_subjects", "study_events")
_LABELS, _MIXTURE = "pmjoint_labels", "pmjoint_mixture"


def describe(model: BoundModel) -> str:
    """Write the specification, and what it learned, as JSON."""
    markers, hazards, effects = model.design.specification
    fields = {
        "names": asdict(model.design.names),
        "markers": {name: asdict(spec) for name, spec in markers.items()},
        "hazards": {name: asdict(spec) for name, spec in hazards.items()},
        "priors": {
            k: asdict(p) if isinstance(p, Prior) else p for k, p in model.given_priors.items()
        },
        "random_effects": describe_effects(effects),
        "learned": model.design.state,
    }
    return encoding.dumps(fields)


def used_tables(model: BoundModel) -> list[pd.DataFrame]:
    """Return the visits, subjects and any events, with only the columns that the model reads."""
    cohort = model.study.cohort
    if strange := [label for label in cohort.ids if not encoding.is_kept(label)]:
        raise DataError(
            f"Column {cohort.names.id!r} holds ids of a type that a file cannot keep, such as "
            f"{few(strange, 1)}. Convert them to text, or save with subjects=False."
        )
    return [pd.DataFrame({name: _simple(t[name]) for name in t}) for t in model.tables]


def _simple(column: pd.Series) -> pd.Series:
    """Reduce a column to NumPy numbers, or a categorical of labels that JSON keeps."""
    column = col.plain(column)
    if column.dtype.kind in "biuf":
        return column
    labels = column.map(lambda v: v if encoding.is_kept(v) else str(v), na_action="ignore")
    return labels.astype("category")


def _write_table(frame: pd.DataFrame) -> xr.Dataset:
    # Users' names and labels go in as JSON, where any text is safe.
    variables = {}
    for j, (name, column) in enumerate(frame.items()):
        levels = column.cat.categories.tolist() if column.dtype == "category" else None
        values = column if levels is None else column.cat.codes
        variables[f"column_{j}"] = (
            "row",
            values.to_numpy(),
            {"json": encoding.dumps([name, levels])},
        )
    return xr.Dataset(variables)


def _read_table(dataset: xr.DataTree) -> pd.DataFrame:
    columns = {}
    for variable in dataset.data_vars.values():
        name, levels = encoding.loads(variable.attrs["json"])
        values = variable.to_numpy()
        if levels is not None:
            columns[name] = pd.Categorical.from_codes(values, levels)
        else:
            # Format 1 holds float32 as it came, and its fits took those values by their bits.
            columns[name] = values.astype(float) if values.dtype == np.float32 else values
    return pd.DataFrame(columns)


def _write_labels(group: xr.Dataset) -> xr.Dataset:
    """Turn coordinates that netCDF cannot hold into text, with their true labels as JSON."""
    for name, index in group.indexes.items():
        if index.dtype == object and index.inferred_type != "string":
            attributes = {_LABELS: encoding.dumps(index.tolist())}
            group = group.assign_coords({name: (name, list(map(str, index)), attributes)})
    return group


def _read_labels(group: xr.Dataset) -> xr.Dataset:
    for name, coordinate in group.coords.items():
        if _LABELS in coordinate.attrs:
            labels = encoding.loads(coordinate.attrs[_LABELS])
            group = group.assign_coords({name: np.array(labels, object)})
    return group


def to_tree(model: BoundModel, idata: xr.DataTree, subjects: bool) -> xr.DataTree:
    """Describe a fit as a tree that netCDF can hold, as a whole file or as a part of one."""
    if not subjects:
        model, idata = without_subjects(model, idata)
    groups = {name: node.to_dataset() for name, node in idata.children.items()}
    attributes = idata.attrs | {"pmjoint_model": describe(model)}
    if model.has_study:
        groups |= dict(zip(_TABLES, map(_write_table, used_tables(model)), strict=False))
        attributes["pmjoint_one_table"] = int(model.study.is_one_table)
    tree = xr.DataTree.from_dict({name: _write_labels(group) for name, group in groups.items()})
    tree.attrs = attributes
    return tree


def from_tree(tree: xr.DataTree, version: int) -> tuple[BoundModel, xr.DataTree]:
    """Undo `to_tree`, for a tree in this `version` of the format. The tree is not changed."""
    tree = tree.copy()
    tree.name = None  # a subtree becomes a tree of its own
    model = _read_model(tree, version)
    return model, tree.drop_nodes(_TABLES, errors="ignore").map_over_datasets(_read_labels)


def write_file(tree: xr.DataTree, path: str | os.PathLike[str]) -> None:
    """Write a tree with the format's number. An old file is replaced only by a complete one."""
    tree = tree.copy()
    tree.attrs["pmjoint_format"] = FORMAT
    target = Path(path).expanduser().resolve()
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        tree.to_netcdf(partial, engine="h5netcdf")
        if target.exists():
            partial.chmod(target.stat().st_mode)
        with partial.open("r+b") as written:
            os.fsync(written.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def read_file(path: str | os.PathLike[str]) -> tuple[xr.DataTree, int]:
    """Return the tree that `write_file` wrote, and the number of its format."""
    with Path(path).expanduser().open("rb") as file:
        try:
            with xr.open_datatree(file, engine="h5netcdf") as opened:
                tree = opened.load()
        except (OSError, ValueError, KeyError, RuntimeError) as error:
            raise DataError(f"{os.fspath(path)!r} is cut off, or is not a netCDF file.") from error
    version = tree.attrs.pop("pmjoint_format", None)
    if version is None:
        raise DataError(f"{os.fspath(path)!r} is a netCDF file, but `Fit.save` did not write it.")
    if str(version) not in map(str, range(1, FORMAT + 1)):
        raise DataError(
            f"{os.fspath(path)!r} has format {version}. Upgrade pmjoint, which reads {FORMAT}."
        )
    return tree, int(version)


@contextmanager
def reporting_damage(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turn the errors of making a fit from a damaged tree into one that names its file."""
    try:
        yield
    except DataError, SpecificationError:
        raise
    except (KeyError, TypeError, ValueError, IndexError, AttributeError, ArithmeticError) as error:
        raise DataError(f"{os.fspath(path)!r} is damaged: {error!r}") from error


class Mixture(NamedTuple):
    """The fits of a pool or a stack, each as `to_tree` describes it."""

    trees: dict[Any, xr.DataTree]
    weights: Floats
    classes_agree: bool  # their latent classes, if any, are numbered alike

    def to_tree(self) -> xr.DataTree:
        if strange := [name for name in self.trees if not encoding.is_kept(name)]:
            raise DataError(f"A file cannot keep the names {few(strange)}. Name the fits by text.")
        tree = xr.DataTree(children={f"fit_{i}": t for i, t in enumerate(self.trees.values())})
        tree.attrs[_MIXTURE] = encoding.dumps(self._asdict() | {"trees": list(self.trees)})
        return tree


def read_mixture(tree: xr.DataTree) -> Mixture | None:
    """Undo `Mixture.to_tree`, or return None for the tree of a single fit."""
    if _MIXTURE not in tree.attrs:
        return None
    fields = encoding.loads(tree.attrs[_MIXTURE])
    trees = {name: tree.children[f"fit_{i}"] for i, name in enumerate(fields["trees"])}
    return Mixture(trees, fields["weights"], fields["classes_agree"])


def _read_model(tree: xr.DataTree, version: int) -> BoundModel:
    fields = encoding.loads(tree.attrs.pop("pmjoint_model"))
    upgrade(version, fields, tree)
    labels = {key: tuple(fields["names"][key]) for key in ("censored", "unknown")}
    names = Names(**fields["names"] | labels)
    study = None
    if _TABLES[0] in tree.children:
        visits, subjects, events = (
            _read_table(tree.children[name]) if name in tree.children else None for name in _TABLES
        )
        is_one_table = tree.attrs.pop("pmjoint_one_table")
        study = StudyData(
            visits, None if is_one_table else subjects, replace(names, origin=None), events
        )
    specification = Specification(
        {name: Marker(**spec) for name, spec in fields["markers"].items()},
        {name: Hazard(**spec) for name, spec in fields["hazards"].items()},
        restore_effects(*fields["random_effects"]),
    )
    priors = {
        key: Prior(p["distribution"], **p["arguments"]) if isinstance(p, dict) else p
        for key, p in fields["priors"].items()
    }
    model = BoundModel(study, Design.create(names, fields["learned"], specification), priors)
    complete(version, model)
    return model
