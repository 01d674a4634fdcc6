"""Example data."""

from importlib.resources import files

import pandas as pd


def pbc() -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the visits and subjects of the Mayo Clinic trial in primary biliary cholangitis.

    The trial followed 312 patients (Murtaugh et al., 1994). The tables are `pbcseq` from the R
    package survival (Therneau; LGPL 2 or later), with days divided by 365.25.
    """
    with (
        files(__name__).joinpath("pbc_visits.csv").open() as visits,
        files(__name__).joinpath("pbc_subjects.csv").open() as subjects,
    ):
        return pd.read_csv(visits), pd.read_csv(subjects)
