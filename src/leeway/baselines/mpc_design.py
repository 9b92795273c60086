"""The matrices of an offset-free linear MPC that needs only a window of rows.

The decision variables are each action's rate of change in blocks of geometrically growing length.
The prediction is the model's response to the moves and disturbances in the window, plus the Wiener
prediction of the unmeasured disturbance. The latter includes the response to the moves before the
window, which are unknown. This is a Kalman filter of finite memory.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from leeway.baselines.linear_law import LinearLaw
from leeway.data.task import MAX_HISTORY
from leeway.sysid.transfer_function import (
    A0,
    DELAY,
    compute_step_response,
    estimate_settling_scale,
)

# All chosen empirically. Times are in periods.
_BLOCK_RATIO = 1.6
_HORIZON_PER_RESPONSE_TIME, _HORIZON_RANGE = 12, (100, 1500)
_MEMORY_PER_TIME_CONSTANT, _MEMORY_RANGE = 2, (40, 100)  # Rows beyond the dead time.
_PRIOR_MOVE_COUNT = 300  # The moves before the window that are modeled.
_TARGET_LAG_COUNT, _MIN_TARGET_CORRELATION, _TARGET_JITTER = 10, 0.8, 1e-4
_JITTER = 1e-9  # Relative to a covariance's diagonal.


def choose_history(parameters: np.ndarray) -> int:
    """Return the rows in the window, for transfer functions of shape [outputs, inputs, 5]."""
    responses = parameters[parameters[..., :DELAY].any(axis=-1)]
    scales = np.where(responses[:, A0] > 0, estimate_settling_scale(responses), np.inf)
    memory = np.clip(_MEMORY_PER_TIME_CONSTANT * scales.max(initial=0), *_MEMORY_RANGE)
    return int(min(responses[:, DELAY].max(initial=0) + memory, MAX_HISTORY))


def compute_response_times(parameters: np.ndarray) -> np.ndarray:
    """Return each transfer function's dead time plus its lags, in periods."""
    return 1 + parameters[..., DELAY] + estimate_settling_scale(parameters)


@dataclass(frozen=True)
class MPCDesign:
    """The parts of the MPC problem that do not depend on its weights.

    Attributes:
        parameters: [outputs, inputs, 5], the transfer functions. Actions precede disturbances.
        action_count: The number of actions.
        history: The rows in the window.
        input_variances: [inputs], the variance per period of each input as a random walk.
        target_increments: [outputs, rows], the logged changes of the targets.
    """

    parameters: np.ndarray
    action_count: int
    history: int
    input_variances: np.ndarray
    target_increments: np.ndarray

    @cached_property
    def response_times(self) -> np.ndarray:
        """[outputs, actions]."""
        return compute_response_times(self.parameters[:, : self.action_count])

    @cached_property
    def horizon(self) -> int:
        is_integrating = (self.parameters[:, : self.action_count, A0] == 0).any()
        longest = np.inf if is_integrating else self.response_times.max()
        return int(np.clip(_HORIZON_PER_RESPONSE_TIME * longest, *_HORIZON_RANGE))

    @cached_property
    def block_edges(self) -> np.ndarray:
        """[blocks + 1], the periods at which the blocks start, and the end of the last."""
        edges = [0, 1]
        while (edge := max(edges[-1] + 1, round(edges[-1] * _BLOCK_RATIO))) < self.horizon / 2:
            edges.append(edge)
        return np.array(edges)

    @cached_property
    def step_responses(self) -> np.ndarray:
        """[outputs, inputs, periods]."""
        length = self.horizon + self.history + _PRIOR_MOVE_COUNT + 2
        return compute_step_response(self.parameters, length)

    @cached_property
    def dynamic_matrices(self) -> np.ndarray:
        """[outputs, variables, horizon], the effect of each variable on the outputs from period 1.

        The variables are ordered by block, and then by action.
        """
        ramps = self.step_responses[:, : self.action_count].cumsum(axis=-1)
        times = np.arange(1, self.horizon + 1) - self.block_edges[:, None]
        responses = -np.diff(ramps[..., np.maximum(times, 0)], axis=2)
        return responses.swapaxes(1, 2).reshape(len(ramps), -1, self.horizon)

    @cached_property
    def _output_hessians(self) -> np.ndarray:
        return self.dynamic_matrices @ self.dynamic_matrices.mT

    def build_hessian(self, output_weights: np.ndarray, move_weights: np.ndarray) -> np.ndarray:
        """Return [variables, variables], for weights on squared errors and on squared moves."""
        move_costs = np.outer(np.diff(self.block_edges), move_weights).ravel()
        return np.tensordot(output_weights, self._output_hessians, 1) + np.diag(move_costs)

    def build_gradients(self, autocovariance: np.ndarray) -> LinearLaw:
        """Return the gradient of each output's cost at no move, as a function of the window.

        Args:
            autocovariance: [at least history + horizon, outputs, outputs], of the increments of
                the unmeasured disturbance.

        Returns:
            A law whose results are ordered by output, and then by variable.
        """
        output_count, lag_count = len(self.parameters), self.history - 1
        in_window, future_effects, prior_covariance, prior_products = self._input_effects
        lags = np.arange(lag_count)
        two_sided = np.concatenate([autocovariance[:0:-1].mT, autocovariance])
        covariance = two_sided[len(autocovariance) - 1 + lags - lags[:, None]].transpose(0, 2, 1, 3)
        covariance = covariance.reshape(lag_count * output_count, -1) + prior_covariance
        covariance += np.diag(_JITTER * covariance.diagonal() + 1e-300)
        # [output, other output, variables, lags]
        products = self._correlate(np.moveaxis(autocovariance, 0, -1)[..., 1:], lag_count)
        products = products.transpose(3, 1, 0, 2).reshape(len(covariance), -1) + prior_products
        output_gains = np.linalg.solve(covariance, products)
        input_gains = (future_effects - in_window.T @ output_gains).reshape(
            lag_count, -1, products.shape[1]
        )
        output_gains = output_gains.reshape(lag_count, output_count, -1)
        action_gains, disturbance_gains = np.split(input_gains, [self.action_count], axis=1)
        sums = self.dynamic_matrices.sum(axis=-1)
        return LinearLaw(
            np.concatenate(
                [output_gains, self._target_gains, disturbance_gains, action_gains], axis=1
            ),
            -(np.eye(output_count)[..., None] * sums).reshape(output_count, -1),
        )

    @cached_property
    def _target_gains(self) -> np.ndarray:
        """[lags, outputs, results], which extrapolate a target that moves smoothly, as a servo's.

        A target that moves in steps is predicted to stay.
        """
        increments, lags = (
            self.target_increments,
            np.arange(min(_TARGET_LAG_COUNT, self.history - 1)),
        )
        length = increments.shape[1] + self.horizon + len(lags) + 1
        autocovariance = np.fft.irfft(abs(np.fft.rfft(increments, length)) ** 2, length)
        products = self._correlate(autocovariance[:, None, 1:], len(lags))[:, 0]
        gains = np.zeros((self.history - 1, len(increments), *products.shape[:2]))
        for index, values in enumerate(autocovariance):
            if values[1] > _MIN_TARGET_CORRELATION * values[0]:
                covariance = values[abs(lags - lags[:, None])] + _TARGET_JITTER * values[
                    0
                ] * np.eye(len(lags))
                gains[lags, index, index] = -np.linalg.solve(covariance, products[index].T)
        return gains.reshape(*gains.shape[:2], -1)

    def _correlate(self, increments: np.ndarray, lag_count: int) -> np.ndarray:
        """Return [outputs, n, variables, lags], the gradients that future increments cause.

        Args:
            increments: [outputs, n, periods]. At each lag, the sequence is advanced by that lag.
            lag_count: The number of lags.
        """
        tail_sums = self.dynamic_matrices[..., ::-1].cumsum(axis=-1)[..., ::-1]
        length = 2 ** (self.horizon + lag_count).bit_length()
        spectra = np.fft.rfft(increments[..., : self.horizon + lag_count], length)[:, :, None]
        spectra = spectra * np.fft.rfft(tail_sums, length).conj()[:, None]
        return np.fft.irfft(spectra, length)[..., :lag_count]

    @cached_property
    def _input_effects(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return the effects of the inputs' increments on the window's outputs and on the gradient.

        Returns:
            Both effects of the increments in the window, [lags * outputs, lags * inputs] and
            [lags * inputs, results]. Then the covariance that earlier increments add to the
            window's outputs, and their covariance with the gradient.
        """
        lag_count = self.history - 1
        total_count = lag_count + _PRIOR_MOVE_COUNT
        impulses = np.diff(self.step_responses, prepend=0)
        # An applied action's increment was made one period before its row.
        is_action = (np.arange(impulses.shape[1]) < self.action_count)[:, None]
        impulses = np.where(is_action, impulses[..., 1:], impulses[..., :-1])
        padded = np.pad(impulses[..., :total_count], ((0, 0), (0, 0), (lag_count - 1, 0)))
        past = sliding_window_view(padded, total_count, axis=-1)[:, :, ::-1].transpose(2, 0, 3, 1)
        past = past.reshape(lag_count * len(impulses), -1)
        future = self._correlate(impulses[..., 1:], total_count).transpose(3, 1, 0, 2)
        future = future.reshape(past.shape[1], -1)
        size = lag_count * impulses.shape[1]
        weighted = past[:, size:] * np.tile(self.input_variances, _PRIOR_MOVE_COUNT)
        return past[:, :size], future[:size], weighted @ past[:, size:].T, weighted @ future[size:]
