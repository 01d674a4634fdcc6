"""Puts risks from fits that each left some subjects out on one scale, so that they can be ranked.

Leaving out a case lowers everyone's risks a little, and leaving out a control raises them. Where
risks nearly tie, that alone would sort subjects by outcome. So each risk is placed among those of
a panel of subjects under the same fit, and is given the value of that place under a common fit.
"""

import numpy as np

from .._typing import Floats

PANEL = 512  # subjects


def align(risks: Floats, panels: Floats, common: Floats) -> Floats:
    """Move `risks` (n,) from their `panels`, (n, panel) or (1, panel), to the `common` one."""
    panels = np.pad(np.sort(panels), ((0, 0), (1, 1)), constant_values=(0, 1))
    common = np.r_[0, np.sort(common), 1]
    above = np.clip((panels < risks[:, None]).sum(axis=1), 1, len(common) - 1)
    low, high = (np.take_along_axis(panels, i[:, None], 1)[:, 0] for i in (above - 1, above))
    share = np.clip((risks - low) / (high - low + 1e-300), 0, 1)
    aligned = common[above - 1] + share * (common[above] - common[above - 1])
    return aligned.astype(np.float32).astype(float)  # so that rounding breaks no ties
