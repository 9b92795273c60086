"""Reconciles a task's `[[loops]]` with what the log shows."""

import math

from leeway.data.loops import Loop
from leeway.data.task import Task
from leeway.sysid.control_law.derivative import DEFAULT_FILTER_RATIO
from leeway.sysid.control_law.equation import Term
from leeway.sysid.control_law.law import PIDLoop
from leeway.sysid.control_law.matching import compute_first_move
from leeway.sysid.control_law.moments import Estimate
from leeway.sysid.control_law.selection import Restrictions, estimate_ratio

# A stated value is contradicted if the estimate is beyond both. Chosen on simulated loops.
_CONFLICT_STANDARD_ERRORS = 4.0
_CONFLICT_RELATIVE_DIFFERENCE = 0.25
_DERIVATIVE_TIME_RESOLUTION = 1.0  # Periods.
_DERIVATIVE_BIAS = 0.5  # Relative. What a compressed measurement can add to the estimate.


def get_stated_direction(task: Task, loop: Loop) -> int:
    """Return the sign of the gain that the task implies, or 0 if it implies none."""
    if loop.gain is not None and loop.gain < 0:
        return -1
    for prior in task.responses:
        if (prior.input, prior.output) == (loop.action, loop.measurement):
            return prior.known_sign or 0  # Negative feedback needs the plant's sign.
    return 0


def supports_direction(task: Task, loop: Loop, estimate: Estimate) -> bool:
    """Return whether the task supports the sign of an estimate that the log leaves in doubt.

    It does if it implies the same sign, or implies none and states about the same gain.
    """
    gain, error = (x[Term.PROPORTIONAL] for x in (estimate.coefficients, estimate.standard_errors))
    if direction := get_stated_direction(task, loop):
        return bool(direction * gain > 0)
    tolerance = _CONFLICT_RELATIVE_DIFFERENCE * abs(gain) - error
    return loop.gain is not None and bool(abs(abs(gain) - loop.gain) <= tolerance)


def build_restrictions(loop: Loop, direction: int, period: float) -> Restrictions:
    """Return the stated parameters, with the gain's sign `direction` and times in periods."""
    return Restrictions(
        None if loop.gain is None else direction * abs(loop.gain),
        None if loop.integral_time is None else loop.integral_time / period or math.inf,
        None if loop.derivative_time is None else loop.derivative_time / period,
    )


def build_unconfirmed_loop(
    task: Task, loop: Loop, mean_measurement: float, mean_action: float
) -> PIDLoop | None:
    """Return a stated loop that the log does not show, or None unless it is fully stated."""
    direction = get_stated_direction(task, loop)
    if not direction or loop.gain is None or loop.integral_time is None:
        return None
    return PIDLoop(
        loop.action,
        loop.measurement,
        loop.setpoint,
        direction * abs(loop.gain),
        loop.integral_time or math.inf,
        loop.derivative_time or 0.0,
        DEFAULT_FILTER_RATIO * (loop.derivative_time or 0.0),
        constant_setpoint=0.0 if loop.setpoint else mean_measurement,
        bias=0.0 if loop.integral_time else mean_action,
        is_stated=True,
        mismatch_reason=f"it shows no feedback from {loop.measurement}",
    )


def list_direction_conflicts(task: Task, loop: Loop, estimate: Estimate) -> list[str]:
    """Return a sentence if the task implies the opposite direction to that of `estimate`."""
    first_move, _ = compute_first_move(estimate)
    if get_stated_direction(task, loop) * first_move >= 0:
        return []
    source = f"gain = {loop.gain:g}" if (loop.gain or 0) < 0 else "the sign in [[responses]]"
    return [
        f"the log shows the action {'falling' if first_move > 0 else 'rising'} as "
        f"{loop.measurement} rises, and {source} implies the opposite. Correct the task."
    ]


def list_value_conflicts(task: Task, loop: Loop, estimate: Estimate, is_exact: bool) -> list[str]:
    """Return a sentence for each stated value that the log contradicts.

    Args:
        task: The task that states `loop`.
        loop: The stated loop.
        estimate: The law that the log gives with no parameter fixed.
        is_exact: The log holds the samples that the controller read, so an absent derivative term
            is evidence against a stated one.
    """
    period, conflicts = task.period or 1, []
    gain, gain_error = (x[Term.PROPORTIONAL] for x in (estimate[0], estimate.standard_errors))

    def compare(name: str, stated: float, value: float, error: float, shown: float) -> None:
        tolerance = _CONFLICT_RELATIVE_DIFFERENCE * min(stated, value)
        if abs(stated - value) > max(tolerance, _CONFLICT_STANDARD_ERRORS * error):
            conflicts.append(
                f"{name} = {getattr(loop, name):g} is stated, and the log gives {shown:.3g}. "
                "Check its unit, or remove it from [[loops]]."
            )

    if loop.gain is not None:
        compare("gain", abs(loop.gain), abs(gain), gain_error, abs(gain))
    rate, rate_error = estimate_ratio(estimate, Term.INTEGRAL, Term.PROPORTIONAL)
    if loop.integral_time is not None and (rate or is_exact):
        stated_rate = period / loop.integral_time if loop.integral_time else 0.0
        compare("integral_time", stated_rate, rate, rate_error, period / rate if rate else 0.0)
    time, time_error = estimate_ratio(estimate, Term.DERIVATIVE, Term.PROPORTIONAL)
    if loop.derivative_time is not None and (time or is_exact):
        resolution = max(_DERIVATIVE_TIME_RESOLUTION, 0 if is_exact else _DERIVATIVE_BIAS * time)
        time_error = max(time_error, resolution / _CONFLICT_STANDARD_ERRORS)
        compare(
            "derivative_time", loop.derivative_time / period, time, time_error, abs(time) * period
        )
    return conflicts
