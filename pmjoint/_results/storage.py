"""Saves and loads a fit as one netCDF file of arrays and JSON. docs/saving.md has the format."""

import os
import uuid
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr

from .._data import columns as col
from .._data.names import Names
from .._data.study import Study
from .._data.tables import SOURCE
from .._errors import DataError, SpecificationError, few
from .._model import JointModel
from .._spec import Discrete, Hazard, Marker, Prior
from . import encoding
from .migration import FORMAT, upgrade
from .privacy import refuse_identifiers

if TYPE_CHECKING:
    from .._fit import Fit

_TABLES = ("study_visits", "study_subjects")
_LABELS = "pmjoint_labels"


def describe(model: JointModel) -> str:
    """Write the specification, and what it learned, as JSON."""
    fields = {
        "names": asdict(model._design.names),
        "markers": {name: asdict(spec) for name, spec in model.markers.items()},
        "hazards": {name: asdict(spec) for name, spec in model.hazards.items()},
        "priors": {key: asdict(prior) for key, prior in model.priors.items()},
        "points": model._discrete and model._discrete.points,
        "learned": model._design.state,
    }
    return encoding.dumps(fields)


def used_tables(model: JointModel) -> list[pd.DataFrame]:
    """Return the visits and subjects, with only the columns that the model reads."""
    cohort, tables = model.study._cohort, []
    if strange := [label for label in cohort.ids if not encoding.is_kept(label)]:
        raise DataError(
            f"Column {cohort.names.id!r} holds ids of a type that a file cannot keep, such as "
            f"{few(strange, 1)}. Convert them to text, or save with subjects=False."
        )
    used = (model._design.columns | {SOURCE}) - {cohort.names.origin}
    for frame in (cohort.recorded.frame, cohort.subjects.frame):
        found = {col.find(name, frame.columns) for name in used}
        tables.append(pd.DataFrame({name: _simple(frame[name]) for name in sorted(found - {None})}))
    return tables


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


def save(fit: "Fit", path: str | os.PathLike[str], subjects: bool) -> None:
    groups = {name: node.to_dataset() for name, node in fit.idata.children.items()}
    attributes = fit.idata.attrs | {"pmjoint_format": FORMAT, "pmjoint_model": describe(fit.model)}
    if not subjects:
        if fit.model._study is not None:
            refuse_identifiers(fit.model)
        # Only what is known to be about the population stays, whatever a user has added.
        population = groups["posterior"][list(fit.model._design.layout.variables)]
        groups = {
            "posterior": population,
            "sample_stats": groups["sample_stats"].drop_dims("subject", errors="ignore"),
        }
    elif fit.model._study is not None:
        groups |= dict(zip(_TABLES, map(_write_table, used_tables(fit.model)), strict=True))
        attributes["pmjoint_one_table"] = int(fit.model.study._one_table)
    tree = xr.DataTree.from_dict({name: _write_labels(group) for name, group in groups.items()})
    target = Path(path).expanduser().resolve()
    tree.attrs = attributes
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


def load(path: str | os.PathLike[str]) -> "Fit":
    """Load a fit that `Fit.save` wrote. Nothing in the file is run as code."""
    from .._fit import Fit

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
    try:
        model = _read_model(tree, int(version))
        fit = Fit(model, tree.drop_nodes(_TABLES, errors="ignore").map_over_datasets(_read_labels))
        repr(fit)  # reads all that a fit must have
    except (DataError, SpecificationError):
        raise
    except (KeyError, TypeError, ValueError, IndexError, AttributeError, ArithmeticError) as error:
        raise DataError(f"{os.fspath(path)!r} is damaged: {error!r}") from error
    return fit


def _read_model(tree: xr.DataTree, version: int) -> JointModel:
    fields = encoding.loads(tree.attrs.pop("pmjoint_model"))
    upgrade(version, fields, tree)
    labels = {key: tuple(fields["names"][key]) for key in ("censored", "unknown")}
    names = Names(**fields["names"] | labels)
    study = None
    if _TABLES[0] in tree.children:
        visits, subjects = (_read_table(tree.children[name]) for name in _TABLES)
        options = asdict(replace(names, origin=None))
        study = Study(visits, None if tree.attrs.pop("pmjoint_one_table") else subjects, **options)
    return JointModel._restore(
        study,
        names,
        fields["learned"],
        {name: Marker(**spec) for name, spec in fields["markers"].items()},
        {name: Hazard(**spec) for name, spec in fields["hazards"].items()},
        {key: Prior(p["distribution"], **p["arguments"]) for key, p in fields["priors"].items()},
        fields["points"] and Discrete(fields["points"]),
    )
