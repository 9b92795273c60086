"""Which actions still need a test."""

import numpy as np

from leeway.experiment.channels import Channel
from leeway.experiment.information import find_control_bins, measure_uncertainty
from leeway.experiment.spectra import GRID, evaluate_controller
from leeway.sysid.analysis import LogAnalysis
from leeway.sysid.transfer_function import evaluate_transfer_function

MAX_UNCERTAINTY = 0.2  # Chosen empirically, on the field benchmark's development cases.


def estimate_uncertainty(analysis: LogAnalysis, channel: Channel) -> float:
    """Return the uncertainty of the channel's plant, or infinity if the log does not show it.

    An action that is in no loop is judged by its best-known response.
    """
    task = analysis.log.task
    index = [*task.actions].index(channel.action)
    if not analysis.is_action_usable[index]:
        return np.inf
    model = analysis.plant if analysis.plant.is_action_usable[index] else analysis.best_plant
    controller = evaluate_controller(channel.loop, task.period or 1, GRID)[0] if channel.loop else 0
    uncertainties = [np.inf]
    for output, name in enumerate(model.outputs):
        if model.is_usable[output, index] and channel.measurement in (None, name):
            estimate = evaluate_transfer_function(model.parameters[output, index], GRID)
            samples = evaluate_transfer_function(model.samples[:, output, index], GRID)
            bins = find_control_bins(estimate[None], (estimate * controller)[None])[0]
            uncertainties.append(measure_uncertainty(estimate, samples, bins))
    return min(uncertainties)


def find_exemption(analysis: LogAnalysis, channel: Channel) -> str | None:
    """Return why the channel gets no test although its plant is uncertain, or None."""
    task = analysis.log.task
    if not channel.is_setpoint and channel.action in task.discrete_actions:
        return "it is discrete and has no setpoint, so switch it by hand at irregular times"
    if channel.action not in task.undeclared_actions:
        return "a next formula states its effect"
    if channel.loop and task.reward_names and channel.measurement not in task.objective_names:
        return f"the reward does not read {channel.measurement}, so its loop is kept"
    return None
