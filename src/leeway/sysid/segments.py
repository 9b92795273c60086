"""A log as contiguous segments of equal length, and causal filtering of them by the FFT.

The z-transform is evaluated on a circle outside the unit circle. The wrap-around of circular
convolution is then negligible for every causal filter, integrators included, without any padding.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from leeway.data.log import Log

_WRAP_AROUND = 1e-7  # Relative. Its reciprocal amplifies the rounding errors of float64.
# The others were chosen empirically.
MIN_SEGMENT_LENGTH = 20  # Rows.
_MAX_ROW_COUNT = 30_000  # Of a longer log, the segments whose actions vary most are kept.
_MAX_SEGMENT_LENGTH = _MAX_ROW_COUNT // 2
_MAX_PADDING = 1.3  # The size of the padded arrays, relative to the rows in them.
_BURN_IN_FRACTION, _MAX_BURN_IN = 0.1, 200  # Of a segment. Its initial state is unknown.
_KNOT_RATIO = 1.6  # Of successive lags in `build_lag_basis`.


@dataclass(frozen=True)
class ZTransform:
    """The z-transform of sequences of `length` samples, along the last axis."""

    length: int

    @cached_property
    def backshift(self) -> np.ndarray:
        """[frequencies], the values of 1 / z."""
        return np.exp(self.log_backshift)

    @cached_property
    def log_backshift(self) -> np.ndarray:
        indices = np.arange(self._fft_length // 2 + 1)
        return (np.log(_WRAP_AROUND) - 2j * np.pi * indices) / self._fft_length

    def forward(self, sequences: np.ndarray) -> np.ndarray:
        """Transform sequences, which are padded with zeros if they are shorter than `length`."""
        return np.fft.rfft(sequences * self._weights[: sequences.shape[-1]], self._fft_length)

    def inverse(self, spectra: np.ndarray) -> np.ndarray:
        return np.fft.irfft(spectra, self._fft_length)[..., : self.length] / self._weights

    @cached_property
    def _fft_length(self) -> int:
        """The smallest of 4, 5, 6 or 7.5 times a power of 2 that holds a sequence."""
        power = 2 ** max(int(self.length).bit_length() - 4, 1)
        return min(size for size in power * np.array([8, 10, 12, 15, 16]) if size >= self.length)

    @cached_property
    def _weights(self) -> np.ndarray:
        return _WRAP_AROUND ** (np.arange(self.length) / self._fft_length)


@dataclass(frozen=True)
class Segments:
    """Contiguous runs of log rows.

    Attributes:
        rows: [segments, length], row indices. A shorter segment repeats its last row.
        is_fitted: [segments, length], false for the padding and for each segment's burn-in.
    """

    rows: np.ndarray
    is_fitted: np.ndarray

    @classmethod
    def from_log(cls, log: Log) -> Segments | None:
        """Return None if no episode has `MIN_SEGMENT_LENGTH` rows."""
        ends = np.flatnonzero(log.ends) + 1
        lengths = np.diff(ends, prepend=0)
        is_long = lengths >= MIN_SEGMENT_LENGTH
        if not is_long.any():
            return None
        ends, lengths = ends[is_long], lengths[is_long]
        length = min(lengths.max(), _MAX_SEGMENT_LENGTH)
        while length > 2 * MIN_SEGMENT_LENGTH:
            if np.ceil(lengths / length).sum() * length <= _MAX_PADDING * lengths.sum():
                break
            length = int(0.8 * length)
        counts = -(-lengths // length)
        starts = np.concatenate(
            [np.arange(end - size, end, length) for end, size in zip(ends, lengths, strict=True)]
        )
        sizes = np.minimum(ends.repeat(counts) - starts, length)
        starts, sizes = starts[sizes >= MIN_SEGMENT_LENGTH], sizes[sizes >= MIN_SEGMENT_LENGTH]
        offsets = np.arange(length)
        rows = starts[:, None] + np.minimum(offsets, sizes[:, None] - 1)
        if rows.size > _MAX_PADDING * _MAX_ROW_COUNT:
            variances = log.actions[rows].var(axis=1)
            scores = (variances / (variances.mean(axis=0) + 1e-30)).sum(axis=1)
            kept = np.sort(np.argsort(-scores)[: _MAX_ROW_COUNT // length])
            rows, sizes = rows[kept], sizes[kept]
        burn_in = np.minimum(_BURN_IN_FRACTION * sizes, _MAX_BURN_IN)
        return cls(rows, (offsets >= burn_in[:, None]) & (offsets < sizes[:, None]))

    @cached_property
    def transform(self) -> ZTransform:
        return ZTransform(self.rows.shape[1])

    @cached_property
    def row_count(self) -> int:
        """The number of fitted rows."""
        return int(self.is_fitted.sum())

    def gather(self, columns: np.ndarray) -> np.ndarray:
        """Return [columns, segments, length] in float64, from `columns`, [log rows, columns]."""
        return np.moveaxis(columns[self.rows], -1, 0).astype(float, order="C")

    def select_rows(self, sequences: np.ndarray) -> np.ndarray:
        """Return [..., `row_count`]: the fitted rows, less the mean of each segment.

        Args:
            sequences: [..., segments, length].
        """
        if len(self.rows) == 1:
            selected = sequences[..., 0, self.is_fitted[0].argmax() :]
            return selected - selected.mean(axis=-1, keepdims=True)
        selected = sequences.reshape(*sequences.shape[:-2], self.rows.size)
        selected = selected.compress(self.is_fitted.ravel(), axis=-1)
        sizes = self.is_fitted.sum(axis=1)
        means = np.add.reduceat(selected, sizes.cumsum() - sizes, axis=-1) / sizes
        return selected - means.repeat(sizes, axis=-1)

    def invert(self, spectra: np.ndarray) -> np.ndarray:
        """Return `select_rows` of the sequences whose z-transforms are `spectra`."""
        return self.select_rows(self.transform.inverse(spectra))


def compute_increments(sequences: np.ndarray) -> np.ndarray:
    """Return the differences along the last axis, with 0 for the first sample."""
    return np.diff(sequences, prepend=sequences[..., :1])


def build_lag_basis(max_lag: int, knot_ratio: float = _KNOT_RATIO) -> np.ndarray:
    """Return [filters, lags], the impulse responses of piecewise-linear filters.

    Their knots are spaced geometrically from lag 1 to at most `max_lag`, so a few coefficients
    span a long memory. Lag 0 is not used.
    """
    knots = [0, 1, 2]
    while (knot := max(knots[-1] + 1, round(knots[-1] * knot_ratio))) <= max_lag:
        knots.append(knot)
    lags = np.arange(knots[-1])
    return np.array([np.interp(lags, knots, unit) for unit in np.eye(len(knots))[1:-1]])
