"""Operations on logged series, with time on the last axis, and a historian's compression."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from leeway.sysid.control_law.pid import compute_derivative_taps, count_derivative_taps

DECAYS = (0.0, 0.5, 0.8, 0.9, 0.96, 0.985)  # The candidates for `sum_forward`.
_DEADBAND_QUANTILE = 0.02  # Of the nonzero changes. A minimum would be set by a single row.
_MAX_LATTICE_ERROR = 0.02  # Quanta, on average. It allows for float32.
_MIN_HOLD_SHARE = 0.02  # A series that repeats its value less often is not compressed.


def delay_series(series: np.ndarray, lag: int) -> np.ndarray:
    """Return `series`, [..., rows], delayed by `lag` rows and padded with its first value."""
    lag = min(lag, series.shape[-1])
    padding = np.repeat(series[..., :1], lag, axis=-1)
    return np.concatenate([padding, series[..., : series.shape[-1] - lag]], axis=-1)


def find_valid_intervals(
    is_edge: np.ndarray, is_valid: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and the stop rows of the intervals between edges with only valid moves."""
    edges = np.flatnonzero(is_edge)
    is_kept = np.diff(np.cumsum(~is_valid)[edges]) == 0
    return edges[:-1][is_kept], edges[1:][is_kept]


def difference_series(series: np.ndarray, is_start: np.ndarray) -> np.ndarray:
    """Return the change of `series` from the previous row, or 0 where `is_start`, [rows]."""
    return np.where(is_start, 0, series - delay_series(series, 1))


def sum_forward(series: np.ndarray, decay: float) -> np.ndarray:
    """Return `Σ decay**j * series[..., k + j]` over j ≥ 0, for each row k."""
    sums, span = series.copy(), 1
    while decay > 1e-3 and span < series.shape[-1]:  # Each pass doubles the span.
        sums[..., :-span] += decay * sums[..., span:]
        decay, span = decay**2, 2 * span
    return sums


def select_decay(residuals: np.ndarray) -> float:
    """Return the `decay` with which `sum_forward` best whitens `residuals`, [rows]."""
    return min(DECAYS, key=lambda decay: float(np.sum(sum_forward(residuals, decay) ** 2)))


def average_past(series: np.ndarray, lag: int, scale_count: int) -> np.ndarray:
    """Return [scale_count, rows] means over adjacent windows of 1, 1, 2, 4, ... rows.

    The first window is `lag` rows back, and each further one precedes it.
    """
    edges = lag + np.r_[0, 2 ** np.arange(scale_count)]
    sums = np.cumsum(np.r_[np.full(edges[-1], series[0]), series])
    delayed = np.stack([sums[edges[-1] - edge : len(sums) - edge] for edge in edges])
    return (delayed[:-1] - delayed[1:]) / np.diff(edges)[:, None]


def filter_derivative(changes: np.ndarray, filter_time: float, span: int) -> np.ndarray:
    """Return [rows] the filtered derivative of a series, given its `changes`."""
    taps = compute_derivative_taps(filter_time, span, count_derivative_taps(filter_time, span))
    return np.convolve(changes, taps)[: len(changes)]


@dataclass(frozen=True, eq=False)
class StoredSeries:
    """A series that a historian may have stored only when it left a deadband."""

    values: np.ndarray  # [rows] As logged: each stored value is held until the next.
    is_start: np.ndarray  # [rows] The first row of each episode.

    @cached_property
    def changes(self) -> np.ndarray:
        return difference_series(self.values, self.is_start)

    @cached_property
    def is_stored(self) -> np.ndarray:
        """[rows] Whether a run of equal values starts at the row."""
        return (self.changes != 0) | self.is_start

    @cached_property
    def run_starts(self) -> np.ndarray:
        """[runs] The first row of each run of equal values."""
        return np.flatnonzero(self.is_stored)

    @cached_property
    def run_lengths(self) -> np.ndarray:
        """[runs] The rows in each run."""
        return np.diff(self.run_starts, append=len(self.values))

    @cached_property
    def ages(self) -> np.ndarray:
        """[rows] The rows since the value was stored."""
        return np.arange(len(self.values)) - np.repeat(self.run_starts, self.run_lengths)

    @cached_property
    def deadband(self) -> float:
        """The smallest change that is stored: the deadband or the quantum. 0 if there is none."""
        sizes = np.abs(self.changes[self.changes != 0])
        if not len(sizes) or np.mean(self.run_lengths > 1) < _MIN_HOLD_SHARE:
            return 0.0
        return float(np.quantile(sizes, _DEADBAND_QUANTILE))

    @cached_property
    def is_quantized(self) -> bool:
        """Whether every change is a multiple of `deadband`, which is then a resolution."""
        if not self.deadband:
            return False
        multiples = self.changes[self.changes != 0] / self.deadband
        return bool(np.abs(multiples - multiples.round()).mean() < _MAX_LATTICE_ERROR)

    @cached_property
    def interpolated(self) -> np.ndarray:
        """[rows] The values with each hold replaced by a ramp, which removes the hold's delay.

        A ramp heads for the next stored value, and stays within the deadband.
        """
        jumps = np.append(self.changes[self.run_starts[1:]], 0)
        slopes = np.clip(jumps, -self.deadband, self.deadband) / self.run_lengths
        return self.values + self.ages * np.repeat(slopes, self.run_lengths)
