"""The numerical core. It sees arrays only: no tables, formulas or PyMC."""
