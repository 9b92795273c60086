"""Estimates a valve's stiction, from the prediction error of the output that it acts on.

A sticky valve ignores small moves, so a fit to its demand finds too low a gain at high frequencies,
and a controller that is designed from that fit is too aggressive.
"""

from dataclasses import replace
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from leeway.sysid.prediction_error import OutputFit, OutputProblem
from leeway.sysid.segments import compute_increments

# All chosen empirically.
_BANDS = 0.003 * 2.0 ** np.arange(5)  # Fractions of the action's range.
_SLIP_RATIOS = 0.3, 0.65, 1.0
_REFINEMENTS = 2**0.5, 2**0.25  # Factors on the best band.
_TRIAL_ITERATIONS = 2
_MIN_DEVIANCE = 25


class Stiction(NamedTuple):
    """The friction of each valve. See `simulate_stiction`. The arrays have shape [actions]."""

    bands: np.ndarray  # Fractions of the actions' ranges. 0 for a valve that does not stick.
    slip_ratios: np.ndarray

    def step_lags(self, lags: Any, moves: Any, xp: ModuleType = np) -> Any:
        """Return the demands minus the positions after `moves`, in ranges, [..., actions]."""
        lags = lags + moves
        shortfalls = xp.sign(lags) * (1 - self.slip_ratios) * self.bands
        return xp.where(abs(lags) > self.bands, shortfalls, lags)

    def compute_lags(self, moves: np.ndarray) -> np.ndarray:
        """Return the result of `step_lags` after each row of `moves`, [rows, actions]."""
        demands = np.pad(moves, ((1, 0), (0, 0))).cumsum(axis=0).T
        positions = map(simulate_stiction, demands[:, None], *self, strict=True)
        return (demands - np.concatenate([*positions])).T[1:]


def simulate_stiction(demand: np.ndarray, band: float, slip_ratio: float) -> np.ndarray:
    """Return a valve's positions, given its `demand` of shape [segments, length].

    The valve moves once the demand is more than `band` away. It then slips by the fraction
    `slip_ratio` of the band, and stays short by the rest.
    """
    shortfall, positions = (1 - slip_ratio) * band, []
    for values in demand.tolist():
        position = values[0]
        for value in values:
            if value - position > band:
                position = value - shortfall
            elif position - value > band:
                position = value + shortfall
            positions.append(position)
    return np.reshape(positions, demand.shape)


def estimate_stiction(
    problem: OutputProblem, fit: OutputFit, index: int, demand: np.ndarray, action_range: float
) -> tuple[float, float]:
    """Return the band as a fraction of the range, or 0, and the slip ratio.

    Args:
        problem: The data of an output that the action affects.
        fit: Its fit without stiction.
        index: The action's index among the inputs.
        demand: [segments, length], the standardized action.
        action_range: The width of its limits, in the same units.
    """
    is_refitted = fit.is_free & (np.arange(len(fit.is_free)) == index)[:, None]

    @cache
    def compute_deviance(band: float, slip_ratio: float) -> float:
        inputs = problem.inputs.copy()
        positions = simulate_stiction(demand, band * action_range, slip_ratio)
        inputs[index] = problem.segments.transform.forward(compute_increments(positions))
        trial = replace(problem, inputs=inputs)
        return trial.minimize(
            trial.evaluate(fit.parameters, is_refitted), _TRIAL_ITERATIONS
        ).deviance

    band = min(_BANDS, key=lambda x: compute_deviance(x, _SLIP_RATIOS[0]))
    if compute_deviance(band, _SLIP_RATIOS[0]) > fit.deviance:
        return 0, 1
    slip_ratio = _SLIP_RATIOS[0]
    for factor in _REFINEMENTS:
        band = min(band * factor ** np.arange(-1, 2), key=lambda x: compute_deviance(x, slip_ratio))
        slip_ratio = min(_SLIP_RATIOS, key=lambda x: compute_deviance(band, x))
    if compute_deviance(band, slip_ratio) > fit.deviance - _MIN_DEVIANCE:
        return 0, 1
    return float(band), slip_ratio
