"""What an identification says about a log: why an action's effect is unknown, and the next step."""

import numpy as np

from leeway.baselines.thermostat import find_confirmed_actions
from leeway.data.log import Log
from leeway.data.task import Task
from leeway.diagnostics.finding import Finding, FindingKind
from leeway.errors import InputError
from leeway.sysid.analysis import LogAnalysis
from leeway.sysid.plant_model import PlantModel

# All chosen for the time that an identification takes.
_MAX_SIGNAL_COUNT = 40  # Of a log that the checks identify.
MAX_INPUT_COUNT, MAX_OUTPUT_COUNT, MAX_RESPONSE_COUNT = 12, 12, 64


def is_within_size_limits(task: Task, output_count: int) -> bool:
    """Return whether `output_count` responses to each input of `task` can be identified."""
    input_count = len(task.actions) + len(task.disturbances)
    return (
        input_count <= MAX_INPUT_COUNT
        and output_count <= MAX_OUTPUT_COUNT
        and input_count * output_count <= MAX_RESPONSE_COUNT
    )


def require_identifiable_size(task: Task, output_count: int, command: str) -> None:
    """Raise `InputError` in the name of `command` unless `is_within_size_limits`."""
    if not is_within_size_limits(task, output_count):
        raise InputError(
            f"The task has {output_count} observations, and "
            f"{len(task.actions) + len(task.disturbances)} actions and disturbances. {command} "
            f"takes at most {MAX_OUTPUT_COUNT} and {MAX_INPUT_COUNT}, and {MAX_RESPONSE_COUNT} "
            "pairs of them. Write a task for each group of interacting loops."
        )


def is_process_plant(analysis: LogAnalysis) -> bool:
    """Return whether transfer functions suit the log's task, and are quick to identify."""
    task = analysis.log.task
    return (
        len(task.signals) <= _MAX_SIGNAL_COUNT  # First, because the next reads the control law.
        and analysis.structural_obstacle is None
        and is_within_size_limits(task, len(analysis.controlled_outputs))
    )


def describe_excluded_rows(log: Log) -> str:
    """Return advice on the rows that the task's `valid` rule excludes, or "" if it has none."""
    if not (count := log.defect_counts[FindingKind.INVALID_ROW]):
        return ""
    return (
        f"The valid rule excludes {count} rows. If they hold an operator's moves in manual mode, "
        "keep them: such moves show the effect, and manual mode is detected without the rule."
    )


def describe_excitation_remedy(analysis: LogAnalysis, action_indices: list[int]) -> str:
    """Return the test that would show the effect of some actions, as an imperative clause."""
    actions, loops = [*analysis.log.task.actions], analysis.control_law.loops
    names = [getattr(loops[i], "setpoint", None) or actions[i] for i in action_indices]
    return f"record the steps of {' and '.join(names)} that `leeway excite` plans"


def describe_next_step(analysis: LogAnalysis, model: PlantModel, findings: list[Finding]) -> str:
    """Return what the user should do next, given `model` and the `findings` of its log."""
    log = analysis.log
    actions = np.array([*log.task.actions])
    if refusals := [finding for finding in findings if finding.refused]:
        return f"Correct the log first, because it makes the model false. {refusals[0].message}"
    is_usable = model.is_usable[:, : len(actions)].any(axis=0)
    if not is_usable.all():
        remedy = describe_excitation_remedy(analysis, np.flatnonzero(~is_usable).tolist())
        step = (
            f"The log does not determine the effect of {', '.join(actions[~is_usable])}. Either "
            f"{remedy}, or state gain, dead_time and either time_constant or integrating under "
            "[[responses]], and then identify again."
        )
        if is_usable.any():
            step += f" `leeway train` can already use {', '.join(actions[is_usable])}."
        return f"{step} {describe_excluded_rows(log)}".strip()
    is_identifiable = model.is_identifiable[:, : len(actions)].any(axis=0)
    step = "The log determines the effect of every action."
    if not is_identifiable.all():
        step = (
            "The log determines the start of every action's response, which suffices for feedback, "
            f"but not the final gain of {', '.join(actions[~is_identifiable])}."
        )
    if analysis.structural_obstacle:
        return (
            f"{step} Train a controller with `leeway train`. The methods pid and mpc do not apply: "
            f"{analysis.structural_obstacle}"
        )
    step += " Train a controller with `leeway train`: by the default method, or by pid or mpc."
    if not (is_confirmed := find_confirmed_actions(analysis)).all():
        step += (
            f" No PID reproduces {', '.join(actions[~is_confirmed])}, so first state the existing "
            "controller, if there is one, under [[loops]]: it is the fallback at dial 0."
        )
    return step
