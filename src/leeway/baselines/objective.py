"""Reads a tracking objective out of the task's reward formula, by evaluating it.

A classical controller needs a target and a weight for each controlled variable. The target is the
value that maximizes the reward, as a function of the setpoints and the disturbances.
"""

from types import ModuleType
from typing import Any, NamedTuple, Self

import numpy as np

from leeway.data.log import Log
from leeway.data.window import Window

# All chosen empirically.
_PROBE_ROW_COUNT, _GRID_SIZE = 128, 401
_REFINEMENT_COUNT, _REFINED_SIZE = 4, 41  # Finer grids, each around the last one's maximizer.
_GRID_MARGIN = 0.05  # Of an observation's logged range.
_TOLERANCE_CELLS = 1.5  # Of the grid. A target this near a signal is that signal.
_MIN_MATCHED_FRACTION = 0.5  # Of the rows, for a target that is a signal between two limits.
_ASYMMETRY_STDS = 2  # The error at which the two sides of a target are compared.
_DEAD_BAND_STDS = 4, 8, 16, 32  # Larger errors, for a reward that ignores the logged ones.
UNBOUNDED = 1e30  # Finite, like everything in a checkpoint.


class Targets(NamedTuple):
    """Each output's target: `clip(readings @ weights + offset, low, high)`."""

    weights: Any  # [signals, outputs]
    offset: Any  # [outputs], like the next two.
    low: Any
    high: Any

    def __call__(self, readings: Any, xp: ModuleType = np) -> Any:
        """Return [..., outputs], from `readings` of shape [..., signals]."""
        return xp.minimum(xp.maximum(readings @ self.weights + self.offset, self.low), self.high)


class TrackingObjective(NamedTuple):
    """A quadratic approximation of the reward. The arrays have shape [outputs].

    Attributes:
        targets: Where the reward is highest.
        error_stds: The root mean square of the logged errors from the targets.
        weights: The reward that an error of `error_stds` loses, over its square. It is 0 for an
            output that the reward does not depend on.
        is_asymmetric: Whether errors to one side cost more, as next to a limit.
        is_economic: Whether the reward depends on an action's level, and not only on its moves.
    """

    targets: Targets
    error_stds: np.ndarray
    weights: np.ndarray
    is_asymmetric: np.ndarray
    is_economic: bool

    @classmethod
    def from_log(cls, log: Log, outputs: list[str]) -> Self:
        """Probe the reward formula around logged rows, for the observations named `outputs`."""
        task = log.task
        columns = [[*task.observations].index(name) for name in outputs]
        rows = np.linspace(0, len(log) - 1, _PROBE_ROW_COUNT).astype(int)
        readings, actions = log.readings[rows].astype(float), log.actions[rows].astype(float)
        fits = [_fit_target(log, readings, actions, column) for column in columns]
        targets = Targets(*(np.stack(parts, axis=-1) for parts in zip(*fits, strict=True)))
        errors = log.readings[:, columns] - targets(log.readings)
        error_stds = np.sqrt(np.square(errors).mean(axis=0))
        error_stds = np.where(error_stds > 0, error_stds, 1)

        readings[:, columns] = targets(readings)
        offsets = np.zeros((len(columns), 1, readings.shape[1]))
        offsets[range(len(columns)), 0, columns] = error_stds
        best = _compute_steady_rewards(log, readings, actions)
        above, below, far_above, far_below = (
            best - _compute_steady_rewards(log, readings + size * offsets, actions)
            for size in (1, -1, _ASYMMETRY_STDS, -_ASYMMETRY_STDS)
        )
        losses = np.maximum((above + below).mean(axis=1) / 2, 0)
        far_losses = np.maximum((far_above + far_below).mean(axis=1) / 2, 0)
        weights = np.maximum(losses, far_losses / _ASYMMETRY_STDS**2) / error_stds**2
        for size in _DEAD_BAND_STDS:
            errors = np.multiply.outer([size, -size], offsets)
            losses = (best - _compute_steady_rewards(log, readings + errors, actions)).mean((0, 2))
            weights = np.where(weights > 0, weights, losses.clip(0) / (size * error_stds) ** 2)
        is_asymmetric = abs(far_above - far_below).max(axis=1) > 0.2 * far_losses
        shifted = _compute_steady_rewards(log, readings, actions + (task.high - task.low) / 10)
        is_economic = bool(abs(shifted - best).max() > 1e-6 * far_losses.sum())
        return cls(targets, error_stds, weights, is_asymmetric, is_economic)


def _fit_target(
    log: Log, readings: np.ndarray, actions: np.ndarray, column: int
) -> tuple[np.ndarray, float, float, float]:
    """Return the fields of `Targets` for one observation."""
    minima, maxima = log.reading_range
    first_exogenous = len(log.task.observations)
    margin = _GRID_MARGIN * (maxima[column] - minima[column]) or 1
    low, high = float(minima[column]) - margin, float(maxima[column]) + margin
    best = _find_best_values(log, readings, actions, column, low, high)

    weights = np.zeros(readings.shape[1])
    tolerance = _TOLERANCE_CELLS * (high - low) / (_GRID_SIZE - 1)
    exogenous, exogenous_names = (
        readings[:, first_exogenous:],
        [*log.task.signals][first_exogenous:],
    )
    # A loop with an offset, such as a P controller's, may never reach its setpoint.
    is_tracked = np.isin(exogenous_names, [*log.task.reward_names & log.task.setpoints.keys()])
    candidates = np.where(is_tracked, exogenous.clip(low, high), exogenous)
    matches = (abs(candidates - best[:, None]) <= tolerance).mean(axis=0)
    if matches.max(initial=0) >= _MIN_MATCHED_FRACTION:
        index = len(matches) - 1 - matches[::-1].argmax()  # A setpoint before a disturbance.
        weights[first_exogenous + index] = 1
        # A limit of the grid is not one of the reward.
        raised = best[(best > exogenous[:, index] + tolerance) & (best > low + tolerance)]
        lowered = best[(best < exogenous[:, index] - tolerance) & (best < high - tolerance)]
        return (
            weights,
            0,
            raised.min(initial=UNBOUNDED) if len(raised) else -UNBOUNDED,
            (lowered.max() if len(lowered) else UNBOUNDED),
        )
    is_read = np.isin(exogenous_names, [*log.task.reward_names])
    if np.ptp(best) > tolerance and is_read.any():
        centered = (exogenous - exogenous.mean(axis=0)) * is_read
        weights[first_exogenous:] = np.linalg.lstsq(centered, best - best.mean())[0]
    return weights, (best - readings @ weights).mean(), -UNBOUNDED, UNBOUNDED


def _find_best_values(
    log: Log, readings: np.ndarray, actions: np.ndarray, column: int, low: float, high: float
) -> np.ndarray:
    """Return [rows], the value in [`low`, `high`] of one observation that maximizes the reward.

    Of a plateau, such as a dead band, it is the middle.
    """

    def find_maximizers(
        starts: np.ndarray, stops: np.ndarray, size: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the first and the last maximizer on each row's grid."""
        probes = np.repeat(readings[None], size, axis=0)
        probes[..., column] = grid = np.linspace(starts, stops, size)
        rewards = _compute_steady_rewards(log, probes, actions)
        is_best = rewards >= rewards.max(axis=0) - 1e-9 * np.ptp(rewards, axis=0)
        maximizers = np.where(is_best, grid, np.nan)
        return np.nanmin(maximizers, axis=0), np.nanmax(maximizers, axis=0)

    lows, highs, span = np.full(len(readings), low), np.full(len(readings), high), high - low
    first, last = find_maximizers(lows, highs, _GRID_SIZE)
    best, cell = (first + last) / 2, span / (_GRID_SIZE - 1)
    # A dead band that the interval truncates has its middle elsewhere.
    if (is_truncated := (first < last) & ((first == low) | (last == high))).any():
        first, last = find_maximizers(lows - span, highs + span, 3 * _GRID_SIZE - 2)
        is_bounded = (first > low - span + cell / 2) & (last < high + span - cell / 2)
        best = np.where(is_truncated & is_bounded, (first + last) / 2, best).clip(low, high)
    for _ in range(_REFINEMENT_COUNT):
        first, last = find_maximizers(
            (best - cell).clip(low), (best + cell).clip(max=high), _REFINED_SIZE
        )
        best, cell = (first + last) / 2, 2 * cell / (_REFINED_SIZE - 1)
    return best


def _compute_steady_rewards(log: Log, readings: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Return [..., rows], the reward at constant `readings` [..., rows, signals] and `actions`."""
    flat = readings.reshape(-1, readings.shape[-1])
    actions = np.tile(actions, (len(flat) // len(actions), 1))
    with np.errstate(all="ignore"):
        rewards = log.task.compute_rewards(Window(flat[:, None], actions[:, None]), actions, flat)
    return np.where(np.isfinite(rewards), rewards, log.rewards.min()).reshape(readings.shape[:-1])
