"""Fits that can be saved, made without sampling."""

import json

import numpy as np
import xarray as xr

import pmjoint as pj
from pmjoint._quadrature.rules import encode

from .studies import fixed


def savable(model, params):
    """Make a fit whose draws are all but `params`, with the records that a sampler leaves."""
    draws = fixed(model, params).idata["posterior"].to_dataset().isel(chain=[0] * 2, draw=[0] * 8)
    noise = xr.DataArray(np.random.default_rng(0).normal(0, 1e-9, (2, 8)), dims=("chain", "draw"))
    statistics = xr.Dataset({"diverging": noise > 1})
    tree = xr.DataTree.from_dict({"posterior": draws + noise, "sample_stats": statistics})
    tree.attrs = {
        "formulation": "marginal",
        "integration": json.dumps(encode(pj.GaussHermite(3, time_nodes=7))),
        "integration_shift": 0.0,
        "interrupted": 0,
        "seconds": 0.0,
    }
    return pj.Fit(model, tree)
