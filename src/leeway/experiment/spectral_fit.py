"""The plants that are consistent with a steady loop's controller and its error spectrum.

Feedback alone does not identify a plant. But the error is the disturbance filtered by the
sensitivity 1 / (1 + G C), and C is known. With a prior on the disturbances and on how loops are
tuned, that bounds the closed loop's bandwidth, which suffices to size a test. The posterior is
sampled by differential-evolution Metropolis steps on a tempered Whittle likelihood. No controller
is ever designed on these plants.
"""

from typing import NamedTuple

import numpy as np

from leeway.experiment.spectra import FREQUENCIES, GRID, Spectrum, evaluate_controller
from leeway.sysid.control_law import PIDLoop

# The log-uniform prior. Times are in periods.
_LOG_LOWS, _LOG_HIGHS = np.log(
    [
        (0.3, 250),  # The dead time.
        (0.5, 5000),  # The sum of the two time constants. The longest acts as an integrator.
        (0.003, 4),  # Their product over the square of that sum. Above 1/4 is underdamped.
        (0.005, 0.9),  # The gain, as a fraction of the one at which the loop is unstable.
        (30, 5000),  # The correlation time of the loads.
        (0.01, 300),  # The lag of a load that bypasses the plant. Below 1, there is no such load.
        (0.1, 20),  # The correlation time of the historian's own error.
    ]
).T
# All chosen empirically, on the field benchmark's development cases.
_INTEGRAL_TIME_SPREAD = 0.6  # Of its logarithm, around Skogestad's SIMC rule.
_CROSSOVER_SPREAD = 1.0  # Of the logarithm of its product with the crossover frequency, around 1.
_BYPASS_PENALTY = 6  # Of the log posterior. Such a load can imitate almost any plant.
_MAX_BIN_WEIGHT = 20  # Periodogram ordinates. The model's own error dominates beyond that.
_DRAW_COUNT, _CHAIN_COUNT, _STEP_COUNT = 768, 64, 40
_VARIANCE_ITERATIONS = 10
_PROPOSAL_SCALE, _PROPOSAL_JITTER = 0.4, 0.05


class SpectralFit(NamedTuple):
    plants: np.ndarray  # [samples, 5], the parameters of `leeway.sysid.transfer_function`.
    misfit: float  # The root mean square error of the logarithm of the spectrum.


def sample_plausible_plants(
    loop: PIDLoop, period: float, spectrum: Spectrum, count: int
) -> SpectralFit:
    """Return `count` plants on which `loop` would leave an error with this `spectrum`."""
    rng, weights = (
        np.random.default_rng(0),
        1 / (1 / (spectrum.counts + 1e-9) + 1 / _MAX_BIN_WEIGHT),
    )
    controller = evaluate_controller(loop, period, GRID)[0] / loop.gain

    def evaluate_points(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the log posterior, the plant and the deviance of each of `points`."""
        values = np.exp(points.clip(_LOG_LOWS, _LOG_HIGHS))
        plants, responses = _build_plants(values, controller)
        deviances = _fit_disturbances(values, responses, controller, spectrum.power, weights)
        log_prior = _compute_tuning_prior(values, responses * controller, loop, period)
        log_prior -= _BYPASS_PENALTY * (values[:, 5] > 1)
        is_inside = ((points >= _LOG_LOWS) & (points <= _LOG_HIGHS)).all(axis=1)
        return np.where(is_inside, log_prior - deviances, -np.inf), plants, deviances

    points = rng.uniform(_LOG_LOWS, _LOG_HIGHS, (_DRAW_COUNT, len(_LOG_LOWS)))
    scores = evaluate_points(points)[0]
    best = np.argsort(-scores)[:_CHAIN_COUNT]
    points, scores = points[best], scores[best]
    for step in range(_STEP_COUNT):
        first, second = points[rng.integers(_CHAIN_COUNT, size=(2, _CHAIN_COUNT))]
        proposals = points + _PROPOSAL_SCALE * (first - second) * rng.random((_CHAIN_COUNT, 1))
        proposals += rng.normal(0, _PROPOSAL_JITTER, points.shape)
        proposed_scores = evaluate_points(proposals)[0]
        is_accepted = proposed_scores > scores - rng.exponential(size=_CHAIN_COUNT)
        points[is_accepted], scores[is_accepted] = (
            x[is_accepted] for x in (proposals, proposed_scores)
        )
        if step in (_STEP_COUNT // 4, _STEP_COUNT // 2):  # Restarts the chains that are stuck.
            best = np.argsort(-scores)[: _CHAIN_COUNT // 2].repeat(2)
            points, scores = points[best], scores[best]
    _, plants, deviances = evaluate_points(points[rng.permutation(_CHAIN_COUNT)[:count]])
    plants[:, 0] /= loop.gain
    return SpectralFit(plants, float(np.sqrt(2 * deviances.min() / weights.sum())))


def _build_plants(values: np.ndarray, controller: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the parameters [points, 5] and the responses [points, frequencies] of stable loops.

    Args:
        values: [points, 7], in the order of the prior.
        controller: [frequencies], with a proportional gain of 1.
    """
    delay, lag, ratio, gain_fraction = values.T[:4, :, None]
    spread = np.sqrt(0.25 - ratio + 0j)
    first, second = (np.exp(-1 / (lag * (0.5 + sign * spread))) for sign in (1, -1))
    a0, a1 = ((1 - first) * (1 - second)).real, 1 - (first * second).real
    factors = 1 - first * GRID.backshift, 1 - second * GRID.backshift
    phases = -np.angle(factors[0]) - np.angle(factors[1]) - (1 + delay) * FREQUENCIES
    magnitudes = a0 / abs(factors[0] * factors[1])

    # The gain margin is set by the largest loop gain at or beyond the phase crossover.
    loop_phases, log_gains = phases + np.angle(controller), np.log(magnitudes * abs(controller))
    fractions = (loop_phases[:, :-1] + np.pi) / np.maximum(-np.diff(loop_phases), 1e-9)
    crossing_gains = log_gains[:, :-1] + fractions.clip(0, 1) * np.diff(log_gains)
    is_beyond = np.c_[loop_phases[:, 1:-1] <= -np.pi, np.ones(len(values), bool)]
    gain = gain_fraction * np.exp(-np.where(is_beyond, crossing_gains, -np.inf).max(1))[:, None]
    return np.hstack([gain * a0, 0 * gain, delay, a0, a1]), gain * magnitudes * np.exp(1j * phases)


def _fit_disturbances(
    values: np.ndarray,
    responses: np.ndarray,
    controller: np.ndarray,
    power: np.ndarray,
    weights: np.ndarray,
) -> np.ndarray:
    """Return [points], the Whittle deviance of `power` at the best variances of four sources.

    They are a load at the plant's input, one that bypasses the plant, the sensor's noise and the
    historian's error. Multiplicative updates keep the variances nonnegative.
    """
    load, bypass, historian = 1 / (1 + (values.T[4:, :, None] * FREQUENCIES) ** 2)
    sensitivity = abs(1 + responses * controller) ** -2
    load = load * sensitivity
    bypass = np.where(values[:, 5, None] > 1, bypass, abs(responses) ** 2)
    sources = np.stack([load * abs(responses) ** 2, load * bypass, sensitivity, historian], axis=1)
    sources = sources / power * (weights > 1e-6)
    sources /= sources.max(axis=2, keepdims=True)
    variances = np.full((len(values), 1, sources.shape[1]), 0.5)
    for _ in range(_VARIANCE_ITERATIONS):
        ratios = 1 / (variances @ sources + 1e-30)
        products = (weights * (weights > 1e-6) * np.hstack([ratios**2, ratios])) @ sources.mT
        variances *= products[:, :1] / products[:, 1:]
    ratios = 1 / ((variances @ sources)[:, 0, weights > 1e-6] + 1e-30)
    return (ratios - np.log(ratios) - 1) @ weights[weights > 1e-6]


def _compute_tuning_prior(
    values: np.ndarray, loop_responses: np.ndarray, loop: PIDLoop, period: float
) -> np.ndarray:
    """Return [points], a heavy-tailed log density of the integral time on each plant."""
    if not loop.has_integral:
        return np.zeros(len(values))
    delay, lag = values.T[:2]
    crossover = FREQUENCIES[(abs(loop_responses) < 1).argmax(axis=1)]
    expected = np.minimum(np.maximum(lag, delay / 3), 4 / crossover)
    ratios = loop.integral_time / period * np.array([1 / expected, crossover])
    distances = np.log(ratios).T / (_INTEGRAL_TIME_SPREAD, _CROSSOVER_SPREAD)
    return -5 * np.log1p(distances**2 / 9).sum(axis=1)  # Student's t with 9 degrees of freedom.
