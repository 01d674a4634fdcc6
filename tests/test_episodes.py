"""Time at risk as episodes, against closed forms."""

import numpy as np
import pandas as pd
import pytest

import pmjoint as pj
from pmjoint._data.episodes import Episodes, Histories
from pmjoint._kernel.blocks import Blocks
from pmjoint._quadrature.nodes import Nodes, in_every_lane

from .studies import SIMULATED


def test_recurrences_gap_clocks_and_states_are_rows_of_one_table():
    table = pd.DataFrame({"id": [1, 2], "t": 0, "y": [0, 1], "follow_up": 9, "status": ["a", "b"]})
    hazards = {"a": pj.Hazard("shared(y)", "weibull"), "b": pj.Hazard("1", "constant")}
    model = pj.JointModel(pj.Study(table, **SIMULATED), {"y": "y ~ 1"}, hazards)
    params = {"y_coef[Intercept]": 0, "y_sigma": 1, "re_sd[y:Intercept]": 1, "b_log_rate": -2}
    params |= {"a_log_rate": -1, "a_shape": 3, "a_coef[shared(y)[Intercept]]": 0.5}
    # "a" happens at 2 and at 5, each time restarting its clock. From 5 to 6 the subject is not at
    # risk, and from then on only of "b", which happens at 9.
    episodes = Episodes(
        history=np.zeros(3, int),
        start=np.array([0.0, 2, 6]),
        stop=np.array([2.0, 5, 9]),
        at_risk=np.array([[True, True], [True, True], [False, True]]),
        origin=np.array([[0.0, 0], [2, 0], [5, 0]]),
        event=np.array([0, 0, 1]),
    )
    rows = model._bound.records.event_rows(Histories(np.zeros(1, int), np.zeros(1), episodes), 32)
    at_b = Nodes(in_every_lane(np.array([[0.4]])), np.zeros(1), 0.0)
    found = Blocks(rows, 1, model._design).run(model._design.vector(params), at_b)[0][0, 0]
    rate, gaps = np.exp(-1 + 0.5 * 0.4), np.array([2, 3])
    expected = (np.log(rate * 3 * gaps**2) - rate * gaps**3).sum() - 2 - 8 * np.exp(-2)
    assert found == pytest.approx(expected)
