"""Wrap a trained policy as the deployed function: in plant units, and safe for any input."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from leeway.data.log import Log
from leeway.data.task import Task
from leeway.data.window import PreviewWindow, Window
from leeway.exporting.discrete_guard import guard_discrete_actions
from leeway.exporting.preview_guard import PreviewGuard
from leeway.exporting.readback_guard import ReadbackGuard, ReadbackState
from leeway.exporting.validation import InputState, Validation, get_initial_state, validate_inputs
from leeway.exporting.validation_limits import UNLIMITED, ValidationLimits, derive_validation_limits
from leeway.models.ood import SupportBounds
from leeway.runtime.controller import STATUSES
from leeway.training.normalization import Normalizer
from leeway.training.stage import WindowPolicy

_TRIPPED, _DEGRADED = (float(STATUSES.index(name)) for name in ("tripped", "degraded"))
# Of an action's range. In a trip, a readback farther than this from the held action shows that an
# operator moved the actuator. A nearer one is noise or bias, and following it would drift.
_HOLD_DEADBAND = 0.05
_LATCH_WEIGHT = 1e9  # Makes a latch outweigh any count of repeats, in periods.

# From observation, previous_action, dial, state and any preview to action, status and next state.
GuardedPolicy = Callable[..., tuple[Array, Array, Array]]


class _GuardState(NamedTuple):
    """The file's `state` is these arrays, concatenated along axis 1."""

    inputs: InputState
    held_action: Any  # [batch, actions]
    dwell_wait: Any  # As in `enforce_dwell`. Its width is 0 if no action has a `min_dwell`.
    readback: ReadbackState
    # [batch, 1]: 0 before the first call, 1 in normal operation, and 2 in a trip.
    mode: Any


def build_guarded_policy(
    policy: WindowPolicy,
    support: SupportBounds | None,
    log: Log,
    normalizer: Normalizer,
    fallback_rows: int,
    has_velocity_form: bool,
) -> tuple[GuardedPolicy, int]:
    """Return the deployed function and the width of its state.

    Args:
        policy: Maps windows and dials to actions, in plant units.
        support: The normalized reading bounds outside which the dial is reduced, if there is one.
        log: The training log, from which the validation limits are derived.
        normalizer: The normalization of `support`.
        fallback_rows: The newest rows that dial 0 reads. An older faulty row selects dial 0, and
            does not trip.
        has_velocity_form: Whether `policy` adds a move to the readback, which adds `ReadbackGuard`.
    """
    task, limits = log.task, derive_validation_limits(log)
    signal_count = len(task.signals)
    degrades = _find_disturbances(task)[:, None].astype(np.float32)  # Other faulty inputs trip.
    fallbacks = [action.fallback for action in task.actions.values()]
    is_stated = np.array([fallback is not None for fallback in fallbacks])
    holds = np.array([fallback in (None, "hold") for fallback in fallbacks])
    fallback_values = np.where(holds, 0, np.array(fallbacks, object)).astype(np.float32)
    initial_state = _GuardState(
        get_initial_state(limits, task.window_rows),
        limits.center[signal_count:],
        np.zeros(len(task.actions) if task.dwell_periods.max() > 1 else 0),
        ReadbackState(*(np.zeros(size * has_velocity_form) for size in (len(task.actions), 1))),
        np.zeros(1),
    )
    supported = support and np.array(support) * normalizer.reading_std + normalizer.reading_mean
    preview_guard = PreviewGuard.from_log(log, limits, supported)
    readback_guard = ReadbackGuard.from_log(log) if has_velocity_form else None

    def act(
        observation: Array,
        previous_action: Array,
        dial: Array,
        packed_state: Array,
        preview: Array | None = None,
    ) -> tuple[Array, Array, Array]:
        state = _unpack_state(packed_state, initial_state)
        validation = validate_inputs(
            jnp.concatenate([observation, previous_action], axis=2),
            state.inputs,
            state.mode,
            limits,
            fallback_rows,
        )
        inputs, fault_level = validation.state, validation.fault_level
        valid_signals, applied = jnp.split(inputs.reference, [signal_count], axis=1)
        if task.disturbances:  # A constant column has no step for the feedforward to answer.
            # Any other faulty signal trips, so replacing it too has no effect.
            is_replaced = fault_level[:, None, :signal_count] > 0
            observation = jnp.where(is_replaced, valid_signals[:, None], observation)
        window = PreviewWindow(observation, previous_action)

        dial = jnp.minimum(jnp.where(dial > 0, dial, 0), 1)  # NaN compares false.
        status = jnp.zeros((1, 1))
        if support:
            trust = support.compute_trust(normalizer.normalize_readings(observation))
            dial *= trust
            status = jnp.ceil(1 - trust)[:, None]
        if task.disturbances:
            status = jnp.maximum(status, _DEGRADED * jnp.sign(fault_level @ degrades))
        if preview is not None:
            window.preview, is_faulty = preview_guard.validate_preview(preview, valid_signals)
            status = jnp.where(is_faulty, _DEGRADED, status)
        policy_window, readback_state = window, state.readback
        fallback_level = fault_level @ (1 - degrades)  # Selects dial 0 where it is positive.
        if readback_guard is not None:
            readback_state, correction = readback_guard.check_readback(
                readback_state, applied, *_get_last_actions(state, task)
            )
            fallback_level += readback_state.hold_fraction
            policy_window = PreviewWindow.from_preview(
                Window(observation, previous_action + correction[:, None]), window.preview
            )
        if has_velocity_form or fallback_rows < task.window_rows:
            uses_dial_0 = fallback_level > 0
            dial = jnp.where(uses_dial_0[:, 0], 0, dial)
            status = jnp.where(uses_dial_0, _DEGRADED, status)
        if task.failure:
            failed = task.has_failed(window, jnp).astype(jnp.float32)
            dial *= 1 - failed
        requested = policy(policy_window, dial)

        # The product with 0 is NaN where the policy's output is not finite.
        trip_level = validation.recent_fault_level @ (1 - degrades)
        trip_level += requested @ np.zeros((len(holds), 1))
        is_running = uses_policy = trip_level == 0
        if task.failure:
            is_running = trip_level + failed[:, None] == 0
            if is_stated.all():
                uses_policy = is_running
            elif is_stated.any():
                uses_policy = trip_level + failed[:, None] * is_stated == 0

        held, fallback = applied, fallback_values
        if holds.any():
            held = _choose_held_action(applied, state, validation, limits, task)
            fallback = held if holds.all() else held * holds + fallback_values
        action = task.clip_action(jnp.where(uses_policy, requested, fallback), applied, jnp)
        dwell_wait = state.dwell_wait
        if task.discrete_actions:
            is_first_call = state.mode == 0
            last_action = jnp.where(
                is_first_call, applied, state.inputs.reference[:, signal_count:]
            )
            action, dwell_wait = guard_discrete_actions(
                task,
                action,
                applied,
                last_action,
                previous_action,
                dwell_wait,
                is_running | is_first_call,
            )

        # A readback's reference is the last action, which replaces it in a fault.
        mode = 2 - is_running.astype(jnp.float32)
        parts = [inputs.jump_scale, valid_signals, action, *inputs[2:], held, dwell_wait]
        parts += [*readback_state, mode]
        next_state = jnp.concatenate([part for part in parts if part.shape[1]], axis=1)
        return action, jnp.where(is_running, status, _TRIPPED)[:, 0], next_state

    return act, sum(map(len, jax.tree.leaves(initial_state)))


def _choose_held_action(
    applied: Array, state: _GuardState, validation: Validation, limits: ValidationLimits, task: Task
) -> Array:
    """Return [batch, actions]: what a trip in this period holds, and `next_state` keeps.

    Args:
        applied: [batch, actions] The latest valid readbacks.
        state: The state from the previous period.
        validation: The result of this period's input checks.
        limits: The limits of those checks.
        task: The task.
    """
    last_action, last_readback = _get_last_actions(state, task)
    # The deadband is 0 outside a trip. While a sensor may be frozen it is unlimited, which keeps
    # the action from before the first repeat, unless another fault causes a trip.
    columns = np.ones(len(task.actions))
    freeze_weights = np.outer(UNLIMITED * (limits.benign_repeats < UNLIMITED), columns)
    latch_weights = np.outer(_LATCH_WEIGHT * ~_find_disturbances(task), columns)
    freeze_band = validation.suspect_repeats @ freeze_weights
    freeze_band += validation.state.latch @ latch_weights
    trip_band = _HOLD_DEADBAND * (task.high - task.low)[None]
    deadband = jnp.maximum(state.mode @ trip_band - trip_band, freeze_band)
    # A readback can fail together with a measurement, as on a lost input card. So a trip starts
    # from the last action if the readback jumps, and follows no stuck or 0 one.
    readback_step = jnp.abs(applied - last_readback)
    is_suspect = applied * readback_step == 0
    has_jumped = (state.mode == 1) & (readback_step > trip_band)
    latest = jnp.where(has_jumped, last_action, applied)
    keeps_held = jnp.abs(latest - state.held_action) <= deadband
    return jnp.where(keeps_held | (is_suspect & (state.mode > 1)), state.held_action, latest)


def _get_last_actions(state: _GuardState, task: Task) -> tuple[Array, Array]:
    """Return the previous period's output and its readback, both [batch, actions]."""
    start = len(task.signals)
    return state.inputs.reference[:, start:], state.inputs.previous[:, start:]


def _find_disturbances(task: Task) -> np.ndarray:
    """Return a boolean mask over the inputs: the signals, then the readbacks."""
    return np.array([name in task.disturbances for name in (*task.signals, *task.actions)])


def _unpack_state(packed_state: Array, initial_state: _GuardState) -> _GuardState:
    """Split `packed_state`, of shape [batch, width]. A zero or non-finite row is reinitialized."""
    leaves, structure = jax.tree.flatten(initial_state)
    initial = np.concatenate(leaves, dtype=np.float32)
    # The product is the mode, or NaN if any number in the row is not finite.
    has_started = packed_state @ np.eye(len(initial), 1, 1 - len(initial)) > 0
    state = jnp.where(has_started, packed_state, initial)
    widths = [len(leaf) for leaf in leaves if len(leaf)]
    parts = iter(jnp.split(state, np.cumsum(widths[:-1]), axis=1))
    return jax.tree.unflatten(structure, [next(parts) if len(x) else x[None] for x in leaves])
