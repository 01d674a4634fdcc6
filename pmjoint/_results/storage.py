"""Saves and loads a fit as one netCDF file of arrays and JSON. docs/saving.md has the format."""

import json
import os
import uuid
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from .._data import columns as col
from .._data.names import Names
from .._data.study import Study
from .._errors import DataError, SpecificationError
from .._model import JointModel
from .._spec import Discrete, Hazard, Marker, Prior
from .migration import FORMAT, upgrade

if TYPE_CHECKING:
    from .._fit import Fit

_TABLES = ("study_visits", "study_subjects")


def _plain(value: Any) -> Any:
    """Restate arrays, and mappings whose keys are not text, in a form that JSON keeps."""
    if isinstance(value, np.ndarray):
        return {"__array__": value.tolist()}
    if isinstance(value, dict):
        if all(isinstance(key, str) for key in value):
            return {key: _plain(item) for key, item in value.items()}
        return {"__pairs__": _plain(list(value.items()))}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _restored(value: dict[str, Any]) -> Any:
    if list(value) == ["__array__"]:
        return np.array(value["__array__"], float)
    return dict(value["__pairs__"]) if list(value) == ["__pairs__"] else value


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
    return json.dumps(_plain(fields))


def used_tables(model: JointModel) -> list[pd.DataFrame]:
    """Return the visits and subjects, with only the columns that the model reads."""
    cohort, tables = model.study._cohort, []
    for frame in (cohort.recorded.frame, cohort.subjects.frame):
        found = {
            col.find(name, frame.columns) for name in model._design.columns - {cohort.names.origin}
        }
        tables.append(pd.DataFrame({name: _simple(frame[name]) for name in sorted(found - {None})}))
    return tables


def _simple(column: pd.Series) -> pd.Series:
    """Reduce a column to NumPy numbers, or a categorical of numbers and text."""
    column = col.plain(column)
    if column.dtype.kind in "biuf":
        return column
    return column.map(
        lambda v: v if isinstance(v, int | float) else str(v), na_action="ignore"
    ).astype("category")


def _write_table(frame: pd.DataFrame) -> xr.Dataset:
    # Users' names and labels go in as JSON, where any text is safe.
    variables = {}
    for j, (name, column) in enumerate(frame.items()):
        levels = column.cat.categories.tolist() if column.dtype == "category" else None
        values = column if levels is None else column.cat.codes
        variables[f"column_{j}"] = (
            "row",
            values.to_numpy(),
            {"json": json.dumps([name, _plain(levels)])},
        )
    return xr.Dataset(variables)


def _read_table(dataset: xr.DataTree) -> pd.DataFrame:
    columns = {}
    for variable in dataset.data_vars.values():
        name, levels = json.loads(variable.attrs["json"])
        values = variable.to_numpy()
        columns[name] = values if levels is None else pd.Categorical.from_codes(values, levels)
    return pd.DataFrame(columns)


def save(fit: "Fit", path: str | os.PathLike[str], subjects: bool) -> None:
    groups = {name: node.to_dataset() for name, node in fit.idata.children.items()}
    attributes = fit.idata.attrs | {"pmjoint_format": FORMAT, "pmjoint_model": describe(fit.model)}
    if not subjects:
        # Only what is known to be about the population stays, whatever a user has added.
        population = groups["posterior"][list(fit.model._design.layout.variables)]
        groups = {
            "posterior": population,
            "sample_stats": groups["sample_stats"].drop_dims("subject", errors="ignore"),
        }
    elif fit.model._study is not None:
        groups |= dict(zip(_TABLES, map(_write_table, used_tables(fit.model)), strict=True))
        attributes["pmjoint_one_table"] = int(fit.model.study._one_table)
    tree, target = xr.DataTree.from_dict(groups), Path(path).resolve()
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

    with Path(path).open("rb") as file:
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
        fit = Fit(_read_model(tree, int(version)), tree.drop_nodes(_TABLES, errors="ignore"))
        repr(fit)  # reads all that a fit must have
    except (DataError, SpecificationError):
        raise
    except (KeyError, TypeError, ValueError, IndexError, AttributeError) as error:
        raise DataError(f"{os.fspath(path)!r} is damaged: {error!r}") from error
    return fit


def _read_model(tree: xr.DataTree, version: int) -> JointModel:
    fields = json.loads(tree.attrs.pop("pmjoint_model"), object_hook=_restored)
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
