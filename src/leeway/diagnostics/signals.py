"""Checks of single signals and of pairs: stuck sensors, outliers, resampling and reward errors."""

import math
from collections.abc import Iterator

import numpy as np

from leeway.data.labeling import mark_out_of_range
from leeway.data.log import Log
from leeway.data.signals import MIN_FAULT_CODE
from leeway.diagnostics.finding import Finding, FindingKind

# By finding kind. The placeholder is the count.
_DEFECT_MESSAGES = {
    FindingKind.MISSING_VALUE: (
        "{} rows have a missing value, and each ends an episode. If that is many, export the log "
        "again with a value in every cell."
    ),
    FindingKind.TIME_GAP: (
        "The timestamps have {} gaps, and each ends an episode. If that is many, export evenly "
        "spaced rows."
    ),
    FindingKind.INVALID_ROW: (
        "{} rows are excluded by the task's valid rule. Check that this is intended."
    ),
    FindingKind.DUPLICATE_ROW: (
        "{} rows are exact duplicates of another row, and are used once. Check for overlapping "
        "exports."
    ),
    FindingKind.FAILED_ROW: (
        "{} rows are excluded because the failure rule is already true on them. Check that this "
        "is intended."
    ),
    FindingKind.EMPTY_FILE: (
        "{} of the files contain no new transition, and are excluded. Check that they are the "
        "intended files."
    ),
    FindingKind.EVENT_ROW: (
        "{} rows lie between two periodic rows, and are skipped. To read a faster period, export "
        "evenly spaced rows."
    ),
    FindingKind.NEAR_DUPLICATE_TIME: (
        "{} rows have nearly another's time, and are excluded. Export timestamps in UTC."
    ),
}

# All of these numbers were chosen empirically.
_MAX_SAMPLE_SIZE = 200_000  # Rows.

# Stuck sensors. A run is a sequence of rows with the same value.
_LONG_RUN_QUANTILE = 0.98
_STUCK_RUN_RATIO = 20  # Multiple of that quantile of the run lengths.

# Outliers. A span is the width of the signal's usual range.
_USUAL_RANGE_QUANTILES = 0.05, 0.95
_LARGE_CHANGE_QUANTILE = 0.9  # Of the nonzero changes between consecutive rows.
_OUTLIER_JUMP, _EXTREME_JUMP = 10, 300  # Multiples of a large change.
_OUTLIER_SPANS, _EXTREME_SPANS = 1, 10  # Distance from the usual range.
_MAX_BOUND_SPANS = 5  # Distance from the usual range to the bound that the message suggests.

# Action limits. Beyond either threshold, the log is refused.
_MAX_VIOLATION_FRACTION = 0.05  # Of the rows.
_MAX_VIOLATION_RANGES = 10  # Distance beyond a limit, in multiples of the range between the limits.

# Resampling.
_MAX_RESAMPLING_ROWS = 3000  # Consecutive rows that are examined.
_MAX_SAMPLING_INTERVAL = 60  # Rows.
_MIN_SAMPLE_COUNT = 20  # Measured rows among those examined.
_MIN_PHASE_FRACTION = 0.95  # Of the squared differences, which must fall on every n-th row.

# Reversed reward.
_MAX_PROBE_COUNT = 100  # Rows at which the reward formula is evaluated.

# Copied setpoints.
_MIN_CHANGE_COUNT = 10  # Rows on which the observation changes.
_MAX_COPY_NOISE_RATIO = 0.3  # Noise of the control error, relative to that of the observation.

# Concentration of a total in a few rows.
_BEST_REWARD_QUANTILE = 0.99  # Reward loss is measured from this quantile.
_WORST_ROW_FRACTION, _MAX_LOSS_FRACTION = 0.2, 0.9
_UPSET_ROW_FRACTION, _MAX_MOVE_FRACTION = 0.02, 0.8


def report_row_defects(log: Log) -> Iterator[Finding]:
    """Report the rows and files that the reader excluded, and the gaps that it found."""
    for kind, message in _DEFECT_MESSAGES.items():
        if log.defect_counts[kind]:
            yield Finding(kind, None, message.format(log.defect_counts[kind]))


def detect_stuck_sensors(log: Log) -> Iterator[Finding]:
    """Find observations that are constant throughout, or for far longer than is usual for them."""
    has_changed = log.readings != log.next_readings
    for i, name in enumerate(log.task.observations):
        run_ends = np.flatnonzero(has_changed[:, i] | ~log.has_next)
        if len(run_ends) <= (~log.has_next).sum():
            remedy = "Check its sensor and its column, or remove it from the task."
            yield Finding(FindingKind.STUCK_SENSOR, name, f"{name} never changes. {remedy}")
            continue
        run_lengths = np.diff(run_ends, prepend=-1, append=len(log)) - 1
        long_run = 1 + np.quantile(_subsample_rows(run_lengths), _LONG_RUN_QUANTILE)
        if run_lengths.max() <= _STUCK_RUN_RATIO * long_run:
            continue
        value = log.readings[np.append(run_ends, len(log))[run_lengths.argmax()] - 1, i]
        # A measurement at either end of its range may be saturated, which is not a fault.
        if log.readings[:, i].min() < value < log.readings[:, i].max():
            yield Finding(
                FindingKind.STUCK_SENSOR,
                name,
                f"{name} stays at {value:g} for {run_lengths.max() + 1} rows, though it usually "
                "varies. If its sensor was stuck, clear those cells.",
            )


def detect_outliers(log: Log) -> Iterator[Finding]:
    """Find signals that jump far outside their usual range and outside any stated range."""
    for i, (name, spec) in enumerate(log.task.signals.items()):
        values, next_values = log.readings[:, i], log.next_readings[:, i]
        jumps = np.abs(next_values - values)
        changes = _subsample_rows(jumps)[_subsample_rows(jumps) > 0]
        large_change = np.quantile(changes, _LARGE_CHANGE_QUANTILE) if len(changes) else np.inf
        # A setpoint changes so rarely that fault codes would determine the quantile.
        if is_setpoint := name in log.task.setpoints:
            large_change = 0
        if not len(rows := np.flatnonzero(jumps > _OUTLIER_JUMP * large_change)):
            continue
        low, high = np.quantile(_subsample_rows(values), _USUAL_RANGE_QUANTILES)
        endpoints = np.column_stack([values[rows], next_values[rows]]).astype(float)
        spans = np.maximum(low - endpoints, endpoints - high) / ((high - low) or np.inf)
        has_range = spec.min is not None or spec.max is not None
        spans[has_range & ~mark_out_of_range(endpoints, spec)] = 0
        if spans.max() <= _OUTLIER_SPANS:
            continue
        jump, value = jumps[rows[spans.max(axis=1).argmax()]], endpoints.flat[spans.argmax()]
        is_extreme = spans.max() > _EXTREME_SPANS and jump > _EXTREME_JUMP * large_change
        is_refused = bool(is_extreme and (has_range or abs(value) >= MIN_FAULT_CODE))
        if is_setpoint and not (is_refused and abs(value) >= MIN_FAULT_CODE):
            continue
        comparison, nearest = ("<", high) if value > high else (">", low)
        offset_range = np.array([-_MAX_BOUND_SPANS, _MAX_BOUND_SPANS]) * (high - low)
        bound = nearest + np.clip((value - nearest) / 2, *offset_range)
        yield Finding(
            FindingKind.OUTLIER,
            name,
            f"{name} jumps to values such as {value:g}, far outside its usual range of {low:.4g} "
            f"to {high:.4g}. If those are sensor faults, clear those cells, or add "
            f'valid = "{name} {comparison} {bound:.3g}" to a table\'s task. If they are real, '
            "state its min and max in the task.",
            refused=is_refused,
        )


def detect_resampling(log: Log) -> Iterator[Finding]:
    """Find a log that a historian has upsampled by zero-order hold or linear interpolation.

    A held row repeats the past, and an interpolated row contains information from the future.
    """
    first_row, observation_count = log.remaining_transitions.argmax(), len(log.task.observations)
    row_count = min(log.remaining_transitions[first_row], _MAX_RESAMPLING_ROWS)
    rows = slice(first_row, first_row + row_count)
    columns = np.hstack([log.readings[rows, :observation_count], log.actions[rows]])
    for order, fill_method in ((1, "held"), (2, "interpolated")):
        squares = np.square(np.diff(columns.astype(float), order, axis=0))
        if squares[:, :observation_count].any() and (interval := _find_sampling_interval(squares)):
            yield Finding(
                FindingKind.RESAMPLED,
                None,
                f"Only one row in {interval} is measured, and the others are {fill_method}. "
                "Export the raw samples at their own sampling period.",
                refused=True,
            )
            return


def _find_sampling_interval(squares: np.ndarray) -> int | None:
    """Return the largest n for which each nonzero column has nearly all its sum on every n-th row.

    Args:
        squares: [rows, signals], squared first or second differences.
    """
    squares = squares[:, squares.any(axis=0)]
    # Clip the largest values, so that a few upsets do not determine the result.
    squares = np.minimum(squares, np.sort(squares, axis=0)[-_MIN_SAMPLE_COUNT:][0])
    for interval in range(min(len(squares) // _MIN_SAMPLE_COUNT, _MAX_SAMPLING_INTERVAL), 1, -1):
        row_count = len(squares) // interval * interval
        by_phase = squares[:row_count].reshape(-1, interval, squares.shape[1])
        largest_phase_sums = by_phase.sum(axis=0).max(axis=0)
        if (largest_phase_sums > _MIN_PHASE_FRACTION * by_phase.sum(axis=(0, 1))).all():
            return interval
    return None


def detect_reversed_reward(log: Log) -> Iterator[Finding]:
    """Find a tracking cost that was given as the reward without a minus sign."""
    task, rows = log.task, np.arange(len(log))[:: math.ceil(len(log) / _MAX_PROBE_COUNT)]
    if not task.reward_names & task.setpoints.keys():
        return
    window, actions = log.get_windows(rows), log.actions[rows]
    next_readings = log.next_readings[rows]
    distance = 2 * np.abs(next_readings).max() + 1  # Greater than any control error in these rows.
    for i, name in enumerate(task.observations):
        if name in task.reward_names:
            offset = distance * (np.arange(next_readings.shape[1]) == i)
            rewards = [
                task.compute_rewards(window, actions, next_readings + x) for x in (-offset, offset)
            ]
            if (np.minimum(*rewards) > log.rewards[rows]).all():
                yield Finding(
                    FindingKind.REVERSED_REWARD,
                    name,
                    f"The reward increases as {name} moves far from its logged values, in either "
                    "direction. The reward is maximized, so put a minus sign before a cost.",
                    refused=True,
                )


def detect_limit_violations(log: Log) -> Iterator[Finding]:
    """Find logged actions outside the actuator limits that the task states."""
    for values, (name, spec) in zip(log.actions.T, log.task.actions.items(), strict=True):
        if (is_outside := mark_out_of_range(values, spec)).any():
            excess = max(spec.min - values.min(), values.max() - spec.max) / (spec.max - spec.min)
            is_frequent = is_outside.mean() > _MAX_VIOLATION_FRACTION
            yield Finding(
                FindingKind.LIMIT_VIOLATION,
                name,
                f"{name} is outside its limits, {spec.min:g} to {spec.max:g}, on "
                f"{is_outside.sum()} rows, and ranges from {values.min():g} to {values.max():g}. "
                "The controller cannot reproduce those actions. If a table holds the demand "
                f"before clipping, add clip = true to {name}. If the actuator goes there, widen "
                "the limits. Otherwise exclude those rows.",
                refused=bool(is_frequent or excess > _MAX_VIOLATION_RANGES),
            )


def detect_copied_setpoints(log: Log) -> Iterator[Finding]:
    """Find a setpoint that equals an observation or shares its noise, as under PV tracking."""
    task, readings = log.task, log.readings[:_MAX_SAMPLE_SIZE]

    def compute_changes(index: int) -> np.ndarray:
        return (log.next_readings[:_MAX_SAMPLE_SIZE, index] - readings[:, index]).astype(float)

    for i, setpoint_name in enumerate(task.setpoints, task.measurement_count):
        setpoint_changes = compute_changes(i)
        for j, name in enumerate(task.observations):
            changes = compute_changes(j)
            has_changed = changes != 0
            if (
                has_changed.sum() < _MIN_CHANGE_COUNT
                or (setpoint_changes[has_changed] != 0).mean() < 0.5
            ):
                continue
            is_equal = (readings[has_changed, i] == readings[has_changed, j]).mean() > 0.5
            # A good loop tracks a setpoint's ramps, but no real setpoint tracks sensor noise.
            noise, error_noise = (np.diff(changes - x).std() for x in (0, setpoint_changes))
            shares_noise = error_noise < _MAX_COPY_NOISE_RATIO * noise and noise > changes.std() / 2
            if is_equal or shares_noise:
                yield Finding(
                    FindingKind.COPIED_SETPOINT,
                    setpoint_name,
                    f"The setpoint {setpoint_name} tracks the measurement {name}, so their "
                    "difference is not a control error. Use the column with the real setpoint, or "
                    "give the setpoint a value in the task.",
                    refused=True,
                )


def detect_skewed_reward(log: Log) -> Iterator[Finding]:
    """Find a reward whose loss is concentrated in a few rows."""
    rewards = _subsample_rows(log.rewards)
    losses = (np.quantile(rewards, _BEST_REWARD_QUANTILE) - rewards).clip(0)
    fraction = _compute_top_fraction(losses, _WORST_ROW_FRACTION)
    if fraction > _MAX_LOSS_FRACTION:
        yield Finding(
            FindingKind.SKEWED_REWARD,
            None,
            f"The worst {_WORST_ROW_FRACTION:.0%} of the rows account for {fraction:.0%} of the "
            "reward loss, so they will dominate any estimated improvement. If they are start-ups "
            "or shutdowns, exclude them with valid in the task.",
        )


def detect_rare_moves(log: Log) -> Iterator[Finding]:
    """Find actions whose squared deviation from the median is concentrated in a few rows."""
    for name, values in zip(log.task.actions, _subsample_rows(log.actions).T, strict=True):
        squares = np.square(values - np.median(values), dtype=float)
        fraction = _compute_top_fraction(squares, _UPSET_ROW_FRACTION)
        if fraction > _MAX_MOVE_FRACTION:
            yield Finding(
                FindingKind.RARE_MOVES,
                name,
                f"{fraction:.0%} of the variation of {name} is in {_UPSET_ROW_FRACTION:.0%} of the "
                "rows or fewer. If it was responding to a disturbance there, a model will identify "
                "its effect as too weak or with the wrong sign. Record some deliberate steps of "
                f"{name} or of a setpoint.",
            )


def _compute_top_fraction(values: np.ndarray, row_fraction: float) -> float:
    """Return the fraction of the sum of `values` that is in the largest `row_fraction` of them."""
    values = np.sort(values)[::-1]
    return values[: round(row_fraction * len(values))].sum() / (values.sum() or 1)


def _subsample_rows(rows: np.ndarray) -> np.ndarray:
    return rows[:: math.ceil(len(rows) / _MAX_SAMPLE_SIZE)]
