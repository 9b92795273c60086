"""How long an identified plant takes to forget a change of controller."""

import math

import numpy as np

from leeway.sysid.analysis import LogAnalysis
from leeway.sysid.responses import estimate_settling_times, find_significant_responses
from leeway.sysid.transfer_function import A0

# An integrator settles only under feedback. SIMC's integral time is 8 dead times, which with an
# equal lag is about this many settling times of the slope.
_INTEGRATOR_FACTOR = 2


def estimate_settling_periods(analysis: LogAnalysis) -> int | None:
    """Return the periods in which the slowest response to an action settles, if there is one."""
    model, action_count = analysis.best_plant, len(analysis.log.task.actions)
    is_counted = (find_significant_responses(model) & model.is_usable)[:, :action_count]
    parameters = model.parameters[:, :action_count][is_counted]
    factors = np.where(parameters[:, A0] == 0, _INTEGRATOR_FACTOR, 1)
    return math.ceil((factors * estimate_settling_times(parameters)).max(initial=0)) or None
