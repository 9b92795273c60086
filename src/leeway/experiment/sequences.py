"""Random binary test signals."""

import numpy as np

# Both chosen empirically.
_RUN_LENGTH_SPREAD = 2.5  # The longest run over the median one, and that over the shortest.
_CANDIDATE_COUNT = 20


def generate_sequence(row_count: int, hold: float, rng: np.random.Generator) -> np.ndarray:
    """Return [`row_count`] values of ±1 that switch every `hold` periods on average.

    Both levels get the same run lengths in different orders, so the mean is nearly 0.
    """
    pair_count = max(round(row_count / hold / 2), 1)
    lengths = _RUN_LENGTH_SPREAD ** ((2 * np.arange(pair_count) + 1) / pair_count - 1)
    ends = np.column_stack([rng.permutation(lengths), rng.permutation(lengths)]).cumsum()
    run_indices = np.searchsorted(ends / ends[-1] * row_count, np.arange(row_count) + 0.5)
    return 1 - 2.0 * (run_indices % 2)


def generate_uncorrelated_sequences(row_count: int, holds: list[float]) -> np.ndarray:
    """Return [signals, `row_count`], each the candidate least correlated with those before it."""
    rng = np.random.default_rng(0)
    sequences = generate_sequence(row_count, holds[0], rng)[None]
    for hold in holds[1:]:
        candidates = np.array(
            [generate_sequence(row_count, hold, rng) for _ in range(_CANDIDATE_COUNT)]
        )
        new, old = (np.fft.rfft(x, 2 * row_count) for x in (candidates, sequences))
        correlations = abs(np.fft.irfft(new[:, None] * old.conj())).max(axis=(1, 2))  # Any lag.
        sequences = np.vstack([sequences, candidates[correlations.argmin()]])
    return sequences
