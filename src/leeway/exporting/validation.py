"""Detect faulty controller inputs, in JAX, for the exported graph.

An input is a signal or an actuator readback. All inputs pass through the same vectorized checks,
and `ValidationLimits` disables those that do not apply. On one row, ONNX Runtime's cost is per
node, and a `where` costs three times as much as a product, so masks are often multiplied.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from leeway.exporting.validation_limits import UNLIMITED, ValidationLimits

_INVALID = np.float32(1e30)  # Replaces a value that is non-finite or out of bounds.
_MAX_STEP_DECAY = 0.97  # Per period: an action's effect may arrive after a dead time.
# Of `max_step`, per period since the last valid value. Cancels that limit's safety factor.
_OUTAGE_DRIFT = 0.5
# Of the jump limit, per period, at the center of the logged range. A persistent step of twice the
# limit that ends there is accepted as real after 125 periods.
_SETTLING_RATE = 0.008
_FIRST_JUMP_SCALE = 1e9  # Accepts any first value that is neither invalid nor a fault code.
_RECENT_STEP_DECAY = 0.5  # Per period: the decay of `recent_step` while the value changes.
_MIN_ABRUPT_STEP = 0.05  # Noise standard deviations. A noise-free plant settles in smaller steps.


class InputState(NamedTuple):
    """The validation state of each input. Each array has shape [batch, inputs].

    The last two have width 0 where the task does not need them.
    """

    # Multiplies `max_step`: 1 after a valid row, and growing during an outage. It comes first in
    # the file's state, where `Controller` multiplies it by the periods that a late call spans.
    jump_scale: Array
    reference: Array  # The last valid value; for a readback, the last action.
    previous: Array  # The last value that was neither invalid nor a fault code.
    max_step: Array  # The jump limit, raised by the recent actions and disturbances.
    slack: Array  # Added to the jump limit. It grows while a latched value resembles the log.
    drift: Array  # How far the true value may have moved since the jump.
    latch: Array  # -UNLIMITED after a jump, and else 0.
    stalled_rows: Array  # Consecutive rows that were repeats, invalid or fault codes.
    flush_rows: Array  # Periods until the last faulty row has left the window.
    recent_step: Array  # The decaying maximum of the step size.


class Validation(NamedTuple):
    """Every array has shape [batch, inputs]."""

    state: InputState
    fault_level: Array  # Positive while a row of the window is faulty, and else 0.
    recent_fault_level: Array  # The same for the rows that dial 0 reads.
    suspect_repeats: Array  # Positive while an input with `benign_repeats` exceeds them.


def get_initial_state(limits: ValidationLimits, history: int) -> InputState:
    """Return the state before the first row, as NumPy arrays of shape [inputs]."""
    zeros = np.zeros_like(limits.center)
    never_repeated = np.nextafter(limits.saturation_high.astype(np.float32), np.float32(np.inf))
    initial = {
        "jump_scale": zeros + _FIRST_JUMP_SCALE,
        "reference": limits.center,
        "previous": np.where(limits.freeze_rows < UNLIMITED, never_repeated, limits.center),
        "stalled_rows": zeros + _FIRST_JUMP_SCALE,  # Keeps `jump_scale` through an initial outage.
        "flush_rows": zeros if history > 1 else zeros[:0],
        "recent_step": zeros if limits.may_settle else zeros[:0],
    }
    return InputState._make(initial.get(name, zeros) for name in InputState._fields)


def validate_inputs(
    window: Array, state: InputState, started: Array, limits: ValidationLimits, recent_rows: int
) -> Validation:
    """Check the newest row against the state, and the older rows against each other.

    Args:
        window: Shape [batch, history, inputs], in plant units, oldest row first.
        state: The result of the previous period, or the initial state.
        started: Shape [batch, 1]. 0 for the initial state, and else at least 1.
        limits: The limits derived from the log.
        recent_rows: The newest rows that dial 0 reads: all of them, or at least 2.
    """
    history = window.shape[1]
    window = jnp.where((window >= limits.low) & (window <= limits.high), window, _INVALID)
    value = window[:, -1]
    codes = np.vstack([np.full_like(limits.center, _INVALID), limits.codes])
    is_unusable = (value[:, None] == codes).any(axis=1)
    usable = jnp.where(is_unusable, state.previous, value)
    step = usable - state.previous
    is_repeat = jnp.clip(value, limits.saturation_low, limits.saturation_high) == state.previous
    is_zero = value == 0  # Exactly 0 may be a physical bound of any signal.
    is_repeat &= ~is_zero
    repeat = is_repeat.astype(jnp.float32)

    deviation = jnp.abs(usable - limits.center)
    max_step = deviation @ limits.gains + limits.max_jump[None]
    max_step = jnp.maximum(max_step, _MAX_STEP_DECAY * state.max_step)
    # A stuck value gains nothing from the time that has passed.
    max_jump = jnp.maximum(limits.max_jump, (1 - repeat) * state.jump_scale * max_step)
    code_radius = limits.code_radius
    if limits.shutoff_weights.any():
        # A latched 0 stays a fault, or a fallback that shuts the valve would clear it.
        is_shut_off = usable @ limits.shutoff_weights + state.latch > limits.shutoff_thresholds
        code_radius = jnp.where(is_shut_off & is_zero, max_step, code_radius)
    max_jump = jnp.where(is_unusable, code_radius, max_jump + state.slack)
    distance = jnp.abs(value - state.reference)
    is_jump = distance > max_jump
    jump = is_jump.astype(jnp.float32)
    latch = -UNLIMITED * jump

    # Once a latched sensor has given a changing, implausible value, time alone cannot clear it.
    is_stalled = is_repeat | (is_unusable & is_jump)
    stalled_rows = jnp.maximum(jnp.where(is_stalled, state.stalled_rows + 1, state.latch), latch)
    fault, recent_step = jump, state.recent_step
    if (limits.freeze_rows < UNLIMITED).any():
        is_frozen = stalled_rows > limits.freeze_rows - 1
        if limits.may_settle:
            memory = jnp.maximum(repeat, _RECENT_STEP_DECAY)
            recent_step = jnp.maximum(jnp.abs(step), memory * recent_step)
            is_frozen &= recent_step > _MIN_ABRUPT_STEP * limits.noise_std
        fault = (is_jump | is_frozen).astype(jnp.float32)

    # A second jump, back toward the reference, is a recovery if the plant can have moved to where
    # it lands. It becomes the reference, and the next row confirms it.
    drift = state.drift + max_step
    is_unrecovered = step * jnp.sign(state.reference - state.previous) <= limits.max_jump
    is_unrecovered |= distance > _OUTAGE_DRIFT * drift
    fault_level, flush_rows = fault, state.flush_rows
    if history > 1:
        flush_rows = jnp.maximum(history * fault, flush_rows - 1)
        fault_level = jnp.maximum(flush_rows, _measure_window_jumps(window, started, limits))
    recent_fault_level = fault_level
    if recent_rows < history:
        jumps = _measure_window_jumps(window[:, -recent_rows:], started, limits)
        recent_fault_level = jnp.maximum(
            jnp.maximum(flush_rows - (history - recent_rows), 0), jumps
        )
    next_state = InputState(
        jump_scale=fault * (_OUTAGE_DRIFT * stalled_rows + (_OUTAGE_DRIFT - 1)) + 1,
        reference=jnp.where(is_jump & is_unrecovered, state.reference, value),
        previous=usable,
        max_step=max_step,
        slack=jump * (state.slack + _compute_settling(deviation, limits)),
        drift=jump * drift,
        latch=latch,
        stalled_rows=stalled_rows,
        flush_rows=flush_rows,
        recent_step=recent_step,
    )
    suspect_repeats = repeat
    if not np.isin(limits.benign_repeats, (0, UNLIMITED)).all():
        suspect_repeats = jnp.maximum(repeat * stalled_rows - limits.benign_repeats, 0)
    return Validation(next_state, fault_level, recent_fault_level, suspect_repeats)


def _compute_settling(deviation: Array, limits: ValidationLimits) -> Array:
    """Return the slack's growth: most at the logged range's center, and 0 beyond its margin."""
    peak = np.where(limits.max_jump < UNLIMITED, _SETTLING_RATE * limits.max_jump, 0)
    slope = np.divide(peak, limits.normal_deviation, np.zeros_like(peak), where=peak > 0)
    return jnp.maximum(deviation @ np.diag(-slope) + peak[None], 0)


def _measure_window_jumps(window: Array, started: Array, limits: ValidationLimits) -> Array:
    """Return a positive number for an invalid older row or, on a call without state, a jump."""
    largest_step = jnp.abs(window[:, 1:] - window[:, :-1]).max(axis=1)
    disabling = np.full((1, len(limits.center)), UNLIMITED)
    return largest_step - (started @ disabling + limits.max_window_jump[None])
