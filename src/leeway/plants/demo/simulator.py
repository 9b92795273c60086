"""A rough model of the quadruple tank, such as one might write from its data sheet.

It is wrong: it has no upper tanks, its pumps are 25% too strong, and its outlets 10% too wide.
"""

from collections.abc import Mapping

import numpy as np

Signals = Mapping[str, np.ndarray]

PERIOD = 5  # s
GRAVITY = 981  # cm/s²


def step(state: Signals, action: Signals) -> Signals:
    """Each observation's value a period later. The arrays all have one length."""
    flow_1, flow_2 = 4.1625 * action["pump_1"], 4.1875 * action["pump_2"]  # cm³/s
    return {
        "level_1": tank(state["level_1"], 0.7 * flow_1 + 0.4 * flow_2, area=28, outlet=0.0781),
        "level_2": tank(state["level_2"], 0.3 * flow_1 + 0.6 * flow_2, area=32, outlet=0.0627),
    }


def tank(level: np.ndarray, inflow: np.ndarray, area: float, outlet: float) -> np.ndarray:
    outflow = outlet * np.sqrt(2 * GRAVITY * np.maximum(level, 0))
    return level + PERIOD * (inflow - outflow) / area
