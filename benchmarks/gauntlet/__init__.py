"""The gauntlet: random studies whose truth is known. See `python -m benchmarks.gauntlet --help`.

`simulator/` draws the studies, and `truth/` finds the true answers to questions about them. Neither
imports pmjoint. `fits.py` and `answers.py` compare pmjoint's results with theirs.
"""

from .fits import build_model
from .simulator.studies import draw, kind_of
from .timing import time_import

__all__ = ["build_model", "draw", "kind_of", "time_import"]
