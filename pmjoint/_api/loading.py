"""Opens a saved fit, pool or stack."""

import os

import xarray as xr

from .._storage import files
from .combination import Combination
from .fit import Fit
from .model import JointModel


def load(path: str | os.PathLike[str]) -> Fit | Combination:
    """Load what `Fit.save` or `Combination.save` wrote. Nothing in the file is run as code."""
    tree, version = files.read_file(path)

    def fit_of(own: xr.DataTree) -> Fit:
        model, idata = files.from_tree(own, version)
        return Fit(JointModel._of(model), idata)

    with files.reporting_damage(path):
        loaded: Fit | Combination
        if (mixture := files.read_mixture(tree)) is None:
            loaded = fit_of(tree)
        else:
            fits = {name: fit_of(own) for name, own in mixture.trees.items()}
            loaded = Combination._aligned(fits, mixture.weights, mixture.classes_agree)
        repr(loaded)  # reads all that a fit must have
    return loaded
