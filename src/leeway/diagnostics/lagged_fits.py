"""Linear fits with lagged regressors on a sample of a log, all from one Gram matrix."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from leeway.data.log import Log
from leeway.sysid import least_squares

# All of these were chosen empirically.
_MAX_SAMPLE_SIZE = 20_000  # Rows.
_MAX_SAMPLE_ELEMENTS = 2_000_000  # Regressors times rows. A wide log gets fewer rows.
_MIN_HISTORY, _DEFAULT_HISTORY = 2, 4  # Rows.
_MAX_REGRESSOR_COUNT = 400  # The history is shortened to stay within this.
_MIN_ROWS_PER_COEFFICIENT = 5
_VARIANCE_FLOOR = 1e-5  # Added to a standardized residual variance, so that ratios are defined.


@dataclass(frozen=True, eq=False)
class LaggedSample:
    """Random rows that have a complete history and a next row.

    The attributes from `readings` on are indices of the columns of `values`, as are the arguments
    of the methods.
    """

    log: Log
    rows: np.ndarray
    values: np.ndarray  # [rows, columns], standardized.
    readings: np.ndarray  # [history, signals]
    applied: np.ndarray  # [history, actions]
    action: np.ndarray  # [actions]
    setpoint_changes: np.ndarray  # [setpoints], from each row to the next.

    @classmethod
    def from_log(cls, log: Log, max_history: int = _DEFAULT_HISTORY) -> LaggedSample | None:
        """Return the sample, or None if `log` has too few such rows for the fits."""
        row_size = len(log.task.signals) + len(log.task.actions)
        history = int(np.clip(_MAX_REGRESSOR_COUNT // row_size, _MIN_HISTORY, max_history))
        rows = np.flatnonzero((log.episode_steps >= history) & log.has_next)
        min_size = _MIN_ROWS_PER_COEFFICIENT * (history + 1) * row_size
        if len(rows) <= min_size:
            return None
        size = min(_MAX_SAMPLE_SIZE, max(_MAX_SAMPLE_ELEMENTS // (history * row_size), min_size))
        rows = np.random.default_rng(0).choice(rows, min(len(rows), size), replace=False)
        setpoints = slice(log.task.measurement_count, None)
        changes = log.next_readings[rows, setpoints] - log.readings[rows, setpoints]
        blocks = *log.get_windows(rows, history), log.actions[rows], changes
        values = least_squares.standardize(least_squares.stack_columns(*blocks))
        ends = np.cumsum([block[0].size for block in blocks])
        indices = np.split(np.arange(ends[-1]), ends[:-1])
        shaped = (x.reshape(block.shape[1:]) for x, block in zip(indices, blocks, strict=True))
        return cls(log, rows, values, *shaped)

    @cached_property
    def is_independent(self) -> np.ndarray:
        """[actions], whether each differs from every linear function of the measurements' past."""
        measurements = self.readings[:, : self.log.task.measurement_count]
        return least_squares.find_independent_columns(
            self.values[:, _join_indices(measurements, self.applied, self.action)],
            np.arange(-len(self.action), 0),
            self.log.move_variance_ratio,
        )

    @cached_property
    def move_fractions(self) -> np.ndarray:
        """[actions], the fraction of the rows on which each differs from the applied action."""
        return (self.log.actions[self.rows] != self.log.applied[self.rows]).mean(axis=0)

    def compute_residual_variance(self, targets: np.ndarray, *inputs: np.ndarray) -> np.ndarray:
        """Return each target's residual variance, corrected for the fit's degrees of freedom."""
        regressors = _join_indices(*inputs)
        coefficients = self.fit_coefficients(self.values[:, targets], regressors)
        weights = np.zeros((self.values.shape[1], len(targets)))
        weights[regressors] = coefficients
        residuals = self.values[:, targets] - self.values @ weights
        free_fraction = 1 - len(regressors) / len(self.rows)
        return residuals.var(axis=0) / free_fraction + _VARIANCE_FLOOR

    def fit_coefficients(self, targets: np.ndarray, *inputs: np.ndarray) -> np.ndarray:
        """Return [inputs, targets], the ridge fit of the values `targets`, [rows, targets]."""
        regressors = _join_indices(*inputs)
        return np.linalg.solve(
            self._information[np.ix_(regressors, regressors)], (self.values.T @ targets)[regressors]
        )

    @cached_property
    def _information(self) -> np.ndarray:
        return least_squares.compute_information_matrix(self.values)


def _join_indices(*indices: np.ndarray) -> np.ndarray:
    return np.concatenate(indices, axis=None)
