"""References for the building: a preheating rule, MPC with the true model, and a lower bound.

The first two read the same sensors and forecasts as a trained controller. Each has one
parameter, with a value for each episode of the batch.
"""

import highspy
import numpy as np
from scipy import sparse
from scipy.linalg import solve_discrete_are, toeplitz
from scipy.optimize import Bounds, LinearConstraint, milp

from leeway.data.clock import advance_clock
from leeway.data.window import Window, get_preview
from leeway.plants.base import Policy
from leeway.plants.field import FieldCase
from leeway.plants.field.building import (
    DAY_HOURS,
    DAY_LIMIT,
    DWELL_PERIODS,
    NIGHT_LIMIT,
    PERIODS_PER_HOUR,
    PREVIEW,
    UPPER_LIMIT,
    switch_stages,
)
from leeway.plants.field.scoring import NOMINAL_PLANT, simulate_variants

HISTORY = 250  # Rows, over which the Kalman filter converges before its first action.
_PREHEAT_SETPOINT, _PEAK_SETPOINT = 23.5, 20.8  # °C. The second keeps the thermostat above 20.
_VIOLATION_COST = 10  # Per K and period, where a stage costs its price.
# The unmeasured heat gain is a fast and a slow autoregression, in stages.
_GAIN_POLES, _GAIN_NOISE_STDS = np.array([0.93, 0.9995]), np.array([0.03, 0.002])


def build_preheating_rule(preheat_hours: np.ndarray) -> Policy:
    """Return the thermostat with a high setpoint before the peak price, and a low one during it."""

    def select_stages(window: Window, rng: np.random.Generator | None) -> np.ndarray:
        _, _, price, _, setpoint = window.readings[:, -1].T
        prices = get_preview(window)[:, PREVIEW:]
        is_near = np.arange(PREVIEW) < PERIODS_PER_HOUR * preheat_hours[:, None]
        setpoint = np.where(
            (is_near & (prices > price[:, None])).any(1), _PREHEAT_SETPOINT, setpoint
        )
        return switch_stages(window, np.where(price > prices.min(axis=1), _PEAK_SETPOINT, setpoint))

    return select_stages


class TrueModelMPC:
    """A Kalman filter and a linear program over the preview, whose first stage is rounded.

    The state is the building's two modes, and then the two heat gains.
    """

    def __init__(self, case: FieldCase, backoffs: np.ndarray) -> None:
        """`backoffs` is [batch], in K from both comfort limits."""
        process, self._backoffs = case.process, backoffs[:, None]
        spans, self._rest = process.measurement_spans, process.resting_measurements
        (poles, heat), (_, outdoor) = (_discretize_modes(case, index) for index in range(2))
        self._resting_stage = process.resting_actions[0]
        self._transition = np.diag([*poles, *_GAIN_POLES])
        self._transition[:2, 2:] = heat[:, None]
        self._input_gains = np.pad([heat, outdoor], ((0, 0), (0, 2)))
        self._output = output = np.array([1.0, 1, 0, 0])
        variance = (process.conditions.noise_std[0] * spans[0]) ** 2
        noise = np.diag([0, 0, *_GAIN_NOISE_STDS**2])
        covariance = solve_discrete_are(self._transition.T, output[:, None], noise, [[variance]])
        self._filter_gain = covariance @ output / (output @ covariance @ output + variance)
        powers = np.array(
            [output @ np.linalg.matrix_power(self._transition, i) for i in range(PREVIEW + 1)]
        )
        self._free_response = powers[1:]
        self._heat_response, self._outdoor_response = (
            toeplitz(impulse, np.zeros(PREVIEW)) for impulse in self._input_gains @ powers[:-1].T
        )
        self._programs = [self._build_program(case.task.high[0]) for _ in backoffs]
        self._states: np.ndarray | None = None

    def __call__(self, window: Window, rng: np.random.Generator | None) -> np.ndarray:
        states = self._update_states(window)
        _, outdoor, price, hour, _ = window.readings[:, -1, :, None].astype(float).swapaxes(0, 1)
        outdoors, prices = (
            np.hstack([present, future[:, :-1]])
            for present, future in zip(
                (outdoor, price), np.hsplit(get_preview(window), 2), strict=True
            )
        )
        free = self._rest[0] + states @ self._free_response.T
        free += (outdoors - self._rest[1]) @ self._outdoor_response.T
        free -= self._resting_stage * self._heat_response.sum(axis=1)
        hours = advance_clock(hour, np.arange(PREVIEW) * 3600 / PERIODS_PER_HOUR, "day")
        lows = _get_lower_limits(hours)
        lows, highs = lows + self._backoffs - free, UPPER_LIMIT - self._backoffs - free
        stages, indices = window.applied[:, -1].copy(), np.arange(PREVIEW, dtype=np.int32)
        is_free = (window.applied[:, -DWELL_PERIODS:] == stages[:, None]).all(axis=(1, 2))
        for i in np.flatnonzero(is_free):
            program = self._programs[i]
            program.changeColsCost(PREVIEW, indices, prices[i])
            program.changeRowsBounds(PREVIEW, indices, lows[i], highs[i])
            program.run()
            stages[i] = np.mean(program.getSolution().col_value[:DWELL_PERIODS]).round()
        return stages

    def _update_states(self, window: Window) -> np.ndarray:
        """Filter the whole window at the first call, and then only its newest row."""
        first_row = 1 if self._states is None else HISTORY - 1
        states = np.zeros((len(window.readings), 4)) if self._states is None else self._states
        for row in range(first_row, HISTORY):
            inputs = np.column_stack([window.applied[:, row], window.readings[:, row - 1, 1]])
            inputs = inputs - [self._resting_stage, self._rest[1]]
            states = states @ self._transition.T + inputs @ self._input_gains
            errors = window.readings[:, row, 0] - self._rest[0] - states @ self._output
            states = states + np.outer(errors, self._filter_gain)
        self._states = states
        return states

    def _build_program(self, max_stage: float) -> highspy.Highs:
        """Return the program in the stages, and the violations of the lower and the upper limit."""
        program, identity = highspy.Highs(), np.eye(PREVIEW)
        program.silent()
        uppers = np.repeat([max_stage, np.inf, np.inf], PREVIEW)
        program.addVars(len(uppers), np.zeros(len(uppers)), uppers)
        indices = np.arange(len(uppers), dtype=np.int32)
        program.changeColsCost(len(uppers), indices, np.full(len(uppers), float(_VIOLATION_COST)))
        for row in np.hstack([self._heat_response, identity, -identity]):
            program.addRow(0, 0, np.count_nonzero(row), indices[row != 0], row[row != 0])
        return program


def compute_foresight_cost(case: FieldCase) -> float:
    """Return the least mean cost of fractional stages, given all future weather and heat gains.

    No controller that keeps the comfort band can cost less on the scored episodes.
    """
    resting = case.process.resting_actions
    readings, _ = simulate_variants(
        case, lambda window, rng: np.tile(resting, (len(window.readings), 1)), 2, [NOMINAL_PLANT]
    )
    length, costs = case.episode_length, []
    poles, heat = _discretize_modes(case, 0)
    # Each mode's sequence is a variable, which keeps the program sparse.
    identity, lag = sparse.eye_array(length), sparse.eye_array(length, k=-1)
    modes = sparse.block_diag([identity - pole * lag for pole in poles])
    dynamics = LinearConstraint(sparse.hstack([sparse.kron(-heat[:, None], identity), modes]), 0, 0)
    limits = np.repeat([case.task.low - resting, case.task.high - resting], length, axis=1)
    bounds = Bounds(*np.hstack([limits, np.outer([-np.inf, np.inf], np.ones(2 * length))]))
    for episode in readings:
        (_, _, prices, hours, _), free = episode[:-1].T, episode[1:, 0]
        outputs = sparse.kron([[0, 1, 1]], identity)
        comfort = LinearConstraint(outputs, _get_lower_limits(hours) - free, UPPER_LIMIT - free)
        result = milp(
            np.pad(prices, (0, 2 * length)), constraints=[dynamics, comfort], bounds=bounds
        )
        stages = resting + result.x[:length, None]
        window = Window(episode[:-1, None], stages[:, None])
        costs.append(-case.task.compute_rewards(window, stages, episode[1:]).mean())
    return float(np.mean(costs))


def _discretize_modes(case: FieldCase, input_index: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the two modes' poles, and their gains in plant units from the stage or the weather."""
    process = case.process
    poles, gains = np.real(process.dynamics.linearize()[0][input_index].discretize())[:, :2]
    span = process.measurement_spans[1] if input_index else process.action_spans[0]
    return poles, gains * process.measurement_spans[0] / span


def _get_lower_limits(hours: np.ndarray) -> np.ndarray:
    return np.where((hours >= DAY_HOURS[0]) & (hours < DAY_HOURS[1]), DAY_LIMIT, NIGHT_LIMIT)
