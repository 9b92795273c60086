"""Where a test signal can enter each loop, and the error that the loop has without one."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from leeway.baselines.objective import TrackingObjective
from leeway.experiment.spectra import Spectrum, estimate_spectrum
from leeway.sysid.analysis import LogAnalysis
from leeway.sysid.control_law import PIDLoop
from leeway.sysid.segments import Segments, build_lag_basis, compute_increments

# All chosen empirically.
_MAX_RESPONSE_LAG = 1000  # Periods. Of the error's response to a setpoint move.
_ROWS_PER_RESPONSE_LAG = 4
_QUANTILE_COUNT = 1000
_MIN_ERROR_FRACTION = 0.01  # Of the rows. With fewer errors, the setpoint copies the measurement.
_MAX_CENTERED_MEDIAN = 0.3  # Of the mean absolute error.
_MIN_OFFSET_STDS = 8  # Robust standard deviations from which an action's move is not the law's.


@dataclass(frozen=True, eq=False)
class Channel:
    """One action, and the signal whose offset excites it.

    Attributes:
        name: The setpoint that gets the offset or, if the loop has none, the action.
        action: The action's name.
        measurement: The observation that the action controls, or None if that is unknown.
        loop: The existing controller, or None if none was recovered.
        errors: Contiguous segments of the measurement less its target, without the response to any
            setpoint move or earlier test. Empty if `measurement` is None.
    """

    name: str
    action: str
    measurement: str | None
    loop: PIDLoop | None
    errors: list[np.ndarray]

    @property
    def is_setpoint(self) -> bool:
        return self.name != self.action

    @cached_property
    def spectrum(self) -> Spectrum:
        return estimate_spectrum(self.errors)

    @cached_property
    def mean_error(self) -> float:
        return float(abs(self._error_quantiles).mean())

    @cached_property
    def peak_error(self) -> float:
        """The largest absolute error, apart from the rarest outliers."""
        return float(abs(self._error_quantiles).max())

    def predict_error_increase(self, deviations: np.ndarray) -> np.ndarray:
        """Return [...], the relative rise of the mean absolute error.

        Args:
            deviations: [..., periods], added to the measurement independently of its error.
        """
        errors = self._error_quantiles
        # The mean of |errors + x| is piecewise linear in x, with a knot at each negated error.
        below, counts = errors.cumsum(), np.arange(1, len(errors) + 1)
        means = (below[-1] - 2 * below + (2 * counts - len(errors)) * errors) / len(errors)
        clipped = (-deviations).clip(errors[0], errors[-1])
        totals = np.interp(clipped, errors, means) + abs(deviations + clipped)
        return totals.mean(axis=-1) / self.mean_error - 1

    @cached_property
    def _error_quantiles(self) -> np.ndarray:
        levels = (np.arange(_QUANTILE_COUNT) + 0.5) / _QUANTILE_COUNT
        return np.quantile(np.concatenate(self.errors), levels)


def find_channels(analysis: LogAnalysis, open_loop_actions: Collection[str]) -> list[Channel]:
    """Return one channel for each action.

    Args:
        analysis: Of a log that has segments.
        open_loop_actions: The actions that do not depend on the measurements.
    """
    log, loops = analysis.original_log, analysis.control_law.loops
    task, segments = log.task, Segments.from_log(log)
    assert segments is not None
    pairs = _find_tracked_pairs(analysis)
    for loop in filter(None, loops):
        pairs = {x: y for x, y in pairs.items() if x != loop.measurement and y != loop.setpoint}
    columns = dict(zip(task.signals, log.readings.T.astype(float), strict=True))
    # The test for feedback can miss a slow controller, which still centers its error on 0.
    is_regulated = all(
        task.setpoints[y].value is None and _is_centered(columns[x] - columns[y])
        for x, y in pairs.items()
    )
    is_unpaired = [
        loop is None and (is_regulated or name not in open_loop_actions) and np.ptp(values) > 0
        for name, loop, values in zip(task.actions, loops, log.actions.T, strict=True)
    ]
    # Each remaining setpoint is assumed to belong to one of the controllers that are not PIDs.
    unused_pairs = iter(pairs.items() if len(pairs) == sum(is_unpaired) else ())
    channels = []
    for index, (action, loop) in enumerate(zip(task.actions, loops, strict=True)):
        measurement = setpoint = None
        if loop:
            measurement, setpoint = loop.measurement, loop.setpoint
        elif is_unpaired[index]:
            measurement, setpoint = next(unused_pairs, (None, None))
        errors = []
        if measurement:
            target = np.full(len(log), loop.constant_setpoint if loop else 0.0)
            target = columns[setpoint] if setpoint else target
            causes = [target]
            if setpoint not in task.setpoints and analysis.control_law.is_usable[index]:
                causes.append(_extract_action_offsets(analysis, index))
            errors = _remove_responses(segments, columns[measurement] - target, causes)
        if not errors or np.mean(np.concatenate(errors) != 0) < _MIN_ERROR_FRACTION:
            measurement, setpoint, loop, errors = None, None, None, []
        name = setpoint if setpoint and setpoint in task.setpoints else action
        channels.append(Channel(name, action, measurement, loop, errors))
    return channels


def _is_centered(errors: np.ndarray) -> bool:
    return abs(np.median(errors)) < _MAX_CENTERED_MEDIAN * abs(errors).mean()


def _find_tracked_pairs(analysis: LogAnalysis) -> dict[str, str]:
    """Return the setpoint at which the reward wants each observation that has one."""
    task, outputs = analysis.log.task, analysis.controlled_outputs
    if all(analysis.control_law.loops) or task.reward_column or not outputs:
        return {}
    weights = TrackingObjective.from_log(analysis.log, outputs).targets.weights
    return {
        output: name
        for name, row in zip(task.signals, weights, strict=True)
        for output, weight in zip(outputs, row, strict=True)
        if weight == 1 and name in task.setpoints
    }


def _extract_action_offsets(analysis: LogAnalysis, index: int) -> np.ndarray:
    """Return [rows], the sum of the large moves of an action that its law does not explain."""
    log, law = analysis.original_log, analysis.control_law
    expected = law.compute_action(log.get_windows(np.arange(len(log)), law.history))
    moves = (log.actions - log.task.clip_action(expected, log.applied))[:, index].astype(float)
    if not law.form.is_incremental[index]:
        moves = compute_increments(moves)
    threshold = _MIN_OFFSET_STDS * max(1.48 * np.median(abs(moves)), 0.1 * moves.std())
    return np.cumsum(moves * (abs(moves) > threshold))


def _remove_responses(
    segments: Segments, errors: np.ndarray, causes: list[np.ndarray]
) -> list[np.ndarray]:
    """Return the segments of `errors`, [rows], less their linear response to moves of `causes`."""
    transform = segments.transform
    gathered, *inputs = segments.gather(np.column_stack([errors, *causes]))
    is_logged = np.diff(segments.rows, prepend=-1) != 0  # A short segment repeats its last row.
    residuals, moves = gathered[is_logged], compute_increments(np.array(inputs))
    if moves.any():
        max_lag = min(_MAX_RESPONSE_LAG, transform.length // _ROWS_PER_RESPONSE_LAG)
        basis = transform.forward(build_lag_basis(max_lag)[:, 1:])
        regressors = transform.inverse(basis[:, None, None] * transform.forward(moves))
        regressors = regressors[:, moves.any(axis=(1, 2))][..., is_logged]
        regressors = regressors.reshape(-1, len(residuals)).T
        residuals = residuals - regressors @ np.linalg.lstsq(regressors, residuals)[0]
    return np.split(residuals, is_logged.sum(axis=1).cumsum()[:-1])
