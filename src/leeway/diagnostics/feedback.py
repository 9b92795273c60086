"""Checks of excitation, feedback and time alignment.

On a process plant, the identified model and the recovered control law decide on excitation and
feedback. Linear fits with lagged regressors check the alignment, and the rest on any other plant.
"""

from collections.abc import Iterator

import numpy as np

from leeway.baselines.thermostat import find_confirmed_actions
from leeway.data.log import Log
from leeway.diagnostics.finding import Finding, FindingKind
from leeway.diagnostics.identifiability import (
    describe_excitation_remedy,
    describe_excluded_rows,
    is_process_plant,
)
from leeway.diagnostics.lagged_fits import LaggedSample
from leeway.sysid import least_squares
from leeway.sysid.analysis import LogAnalysis

# All of these were chosen empirically.
_MAX_MANUAL_MOVE_FRACTION = 0.2  # Of the rows. An action that changes on fewer is set manually.
_LONG_HISTORY = 30  # Rows.
# Thresholds on the residual variance with a set of regressors, relative to that without them.
_NO_FEEDBACK_RATIO = 0.9  # Above this, the readings do not explain the action.
_STRONG_DEPENDENCE_RATIO = 1 / 2  # Below this, an action and a reading are strongly related.
_ANTICIPATION_RATIO = 1 / 4  # Below this, the next setpoint change explains the action.

# An observation is persistent if its past leaves less than this fraction of its variance.
_MAX_PERSISTENT_VARIANCE = 0.75


def detect_feedback_problems(analysis: LogAnalysis) -> Iterator[Finding]:
    """Yield the findings of the kinds `unexcited`, `short`, `shifted` and `no feedback`."""
    log = analysis.log
    task, sample = log.task, LaggedSample.from_log(log)
    is_constant = np.ptp(log.actions, axis=0) == 0
    for name in np.array([*task.actions])[is_constant].tolist():
        yield Finding(
            FindingKind.LOW_EXCITATION,
            name,
            f"{name} is constant, so its effect cannot be identified from the log. The trained "
            "controller will hold it constant unless you provide a simulator that models it.",
        )
    if sample is None:
        message = "The log is too short to check for feedback and excitation. Record a longer log."
        yield Finding(FindingKind.SHORT_LOG, None, message)
        return
    # Each action's residual variance under three nested models of the controller.
    regressors = sample.applied, sample.readings, sample.setpoint_changes
    autoregressive, feedback, anticipating = (
        sample.compute_residual_variance(sample.action, *regressors[:count]) for count in (1, 2, 3)
    )
    is_open_loop = feedback > _NO_FEEDBACK_RATIO * autoregressive
    is_manual = sample.move_fractions < _MAX_MANUAL_MOVE_FRACTION
    if is_identified := is_process_plant(analysis):
        has_loop = find_confirmed_actions(analysis) | analysis.control_law.is_automatic.any(axis=0)
        if not (has_loop | is_open_loop).all():
            is_open_loop |= _detect_test_signals(log, feedback)
        is_open_loop &= ~has_loop
        is_manual &= ~has_loop  # A historian's compression also leaves few moves.
    is_late = is_manual & (feedback < _STRONG_DEPENDENCE_RATIO * autoregressive)
    if is_late.any():
        is_late &= _detect_feedthrough(sample)
    is_late_noise = _detect_late_noise(sample)
    describe_excitation = _describe_unidentified_effect if is_identified else _describe_dependence
    for i, name in enumerate(task.actions):
        if is_constant[i]:
            continue
        if not is_late_noise[i] and (
            message := describe_excitation(analysis, sample, i, is_open_loop[i])
        ):
            yield Finding(FindingKind.LOW_EXCITATION, name, message)
        if anticipating[i] < _ANTICIPATION_RATIO * feedback[i]:
            yield _report_shift(name, "responds to a setpoint change one row early", "down")
        elif is_late[i] or is_late_noise[i]:
            yield _report_shift(name, "affects a measurement in the row in which it changes", "up")
        elif is_open_loop[i]:
            yield Finding(
                FindingKind.NO_FEEDBACK,
                name,
                f"{name} barely depends on the measurements, as in a step test or under manual "
                "control. Dial 0 imitates that, so do not rely on it as a fallback controller. "
                "Record a closed-loop log that includes every input of the controller.",
            )


def _describe_unidentified_effect(
    analysis: LogAnalysis, sample: LaggedSample, index: int, is_open_loop: bool
) -> str | None:
    """Return a message if the identified plant lacks the effect of the action at `index`."""
    if analysis.is_action_usable[index]:
        return None
    # Open-loop moves excite the plant, though a linear model may not fit their effect.
    is_moving = sample.move_fractions[index] >= _MAX_MANUAL_MOVE_FRACTION
    if is_open_loop and (is_moving or sample.is_independent[index]):
        return None
    log = analysis.log
    cause = "its moves are too few or too small beside the plant's own variation"
    if not is_open_loop:
        cause = (
            "nearly all of its moves are feedback, which cannot be separated from the "
            "disturbances that caused it"
        )
    message = (
        f"The log does not determine the effect of {[*log.task.actions][index]}: {cause}. Do not "
        f"expect a trained controller to use it better. To change that, "
        f"{describe_excitation_remedy(analysis, [index])}, state the response under [[responses]], "
        "or provide a simulator."
    )
    return f"{message} {describe_excluded_rows(log)}".strip()


def _describe_dependence(
    analysis: LogAnalysis, sample: LaggedSample, index: int, is_open_loop: bool
) -> str | None:
    """Return a message if the action at `index` is confounded, or varies by feedback alone."""
    name = [*analysis.log.task.actions][index]
    if analysis.excitation.is_confounded[index]:
        return (
            f"{name} appears to respond to measurement values that differ from the logged ones, as "
            "when a historian samples or rounds separately from the controller. A model would "
            "identify its effect as too weak or with the wrong sign, so the default method's "
            "neural model imitates the logged controller for it at every dial. Record some "
            "setpoint steps, which `leeway excite` plans for a process loop."
        )
    if not is_open_loop and not sample.is_independent[index]:
        return (
            f"{name} is fully determined by feedback from the measurements, so its effect cannot "
            "be separated from the plant's own dynamics. Record some setpoint steps, which `leeway "
            "excite` plans for a process loop, or provide a simulator."
        )
    return None


def _detect_test_signals(log: Log, feedback_variance: np.ndarray) -> np.ndarray:
    """Return [actions], whether each is predicted by its own long past, as a multisine is.

    Over a short history, the measurements help to predict such a signal, because they filter it.

    Args:
        log: The log.
        feedback_variance: [actions], the residual variance given that short history of all signals.
    """
    if (sample := LaggedSample.from_log(log, _LONG_HISTORY)) is None:
        return np.zeros(len(feedback_variance), bool)
    autoregressive = sample.compute_residual_variance(sample.action, sample.applied)
    feedback = sample.compute_residual_variance(sample.action, sample.applied, sample.readings)
    return (autoregressive < feedback_variance) & (feedback > _NO_FEEDBACK_RATIO * autoregressive)


def _detect_feedthrough(sample: LaggedSample) -> np.ndarray:
    """Return [actions], whether each action appears to change an observation in its own row."""
    count, action = len(sample.log.task.observations), sample.action
    observations, past = sample.readings[-1, :count], (sample.readings[:-1], sample.applied)
    next_values = least_squares.standardize(sample.log.next_readings[sample.rows, :count])
    variance_with_action = sample.compute_residual_variance(observations, *past, action)
    variance_ratio = variance_with_action / sample.compute_residual_variance(observations, *past)
    # Feedback also correlates an action with a jump in its own row, but then the action's effect
    # in the next row opposes the jump.
    jumps, totals = (
        sample.fit_coefficients(values, *past, action)[-len(action) :]
        for values in (sample.values[:, observations], next_values)
    )
    is_same_direction = jumps * (totals - jumps) > 0
    return ((variance_ratio < _STRONG_DEPENDENCE_RATIO) & is_same_direction).any(axis=1)


def _detect_late_noise(sample: LaggedSample) -> np.ndarray:
    """Return [actions], whether each is white noise that drives an observation in its own row.

    Feedback from an observation that its past predicts would be predictable too.
    """
    past = sample.readings[:-1], sample.applied
    is_white = sample.compute_residual_variance(sample.action, *past) > _NO_FEEDBACK_RATIO
    if not is_white.any():
        return is_white
    observations = sample.readings[-1, : len(sample.log.task.observations)]
    variances = sample.compute_residual_variance(observations, *past)
    for i in np.flatnonzero(is_white):
        remaining = sample.compute_residual_variance(observations, *past, sample.action[[i]])
        is_driven = remaining < _STRONG_DEPENDENCE_RATIO * variances
        is_white[i] = (is_driven & (variances < _MAX_PERSISTENT_VARIANCE)).any()
    return is_white


def _report_shift(name: str, symptom: str, direction: str) -> Finding:
    return Finding(
        FindingKind.TIME_SHIFT,
        name,
        f"{name} {symptom}. Each row must contain the measurements and the action computed from "
        f"them, so shift the {name} column one row {direction}: for a table, add shift = "
        f"{-1 if direction == 'up' else 1} to {name} in the task.",
        # An early response is not refused, because a controller may have setpoint preview.
        refused=direction == "up",
    )
