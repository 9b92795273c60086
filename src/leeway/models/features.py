"""Lagged regressors of a log: the inputs and targets of the ARX fit, and model order selection.

The inputs are a normalized state, the action, and the next values of the declared observations.
The targets are the learned observations and then, if the log records it, the reward. An observation
is declared if the task has a `next` formula for it, and learned otherwise. The ARX fit itself is
`leeway.models.residual.fit_arx_ensemble`.
"""

from functools import cached_property
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from leeway.data.log import Log
from leeway.models.ood import SupportBounds
from leeway.models.signal_roles import SignalRoles
from leeway.sysid import least_squares
from leeway.training.normalization import Normalizer
from leeway.training.replay import Transitions

# All chosen empirically.
_MAX_SAMPLE_ROWS = 20_000
# The relative increase in error variance that is accepted for a lower model order.
_FINE_TOLERANCE, _COARSE_TOLERANCE = 0.005, 0.05
_CONSTANT_ACTION_STD = 0.3  # On [-1, 1]. Assumed for an action that is constant in the sample.


class RegressionBatch(NamedTuple):
    inputs: Any  # [rows, inputs]
    targets: Any  # [rows, targets]


class LagIndex(NamedTuple):
    """The signal and the lag of each column of a regressor matrix."""

    signals: np.ndarray  # [columns]. All lags of one signal have the same index.
    lags: np.ndarray  # [columns], in periods. -1 marks a column that the model must not read.

    def build_selection_basis(self, order: int) -> np.ndarray:
        """Return [columns, selected columns], the matrix that selects the lags below `order`."""
        return np.eye(len(self.lags))[:, (self.lags >= 0) & (self.lags < order)]

    def build_pooling_basis(self, growth_factor: float) -> np.ndarray:
        """Return [columns, blocks], the matrix that sums each signal over blocks of lags.

        Args:
            growth_factor: The ratio of successive block edges, so that old lags are pooled most.
        """
        edges = [1]
        while edges[-1] <= self.lags.max():
            edges.append(max(edges[-1] + 1, round(edges[-1] * growth_factor)))
        blocks = self.signals * len(edges) + np.searchsorted(edges, self.lags, side="right")
        is_read = self.lags >= 0
        return 1.0 * (blocks[:, None] == np.unique(blocks[is_read])) * is_read[:, None]


class FeatureSet:
    """A random sample of a log, and the regressors that a dynamics model may read.

    Attributes:
        roles: The signals that the model reads and predicts.
        rows: The log rows to learn from.
        sample: The normalized transitions of a random subset of `rows`, in float64.
        sample_episode_steps: [sample rows], each row's index in its episode.
        learned_indices: `roles.learned` as an array.
        is_persistent: [targets], whether a target is predicted as a change from its last value.
            True for the targets in `roles.fed_back`. It is unrelated to persistent excitation.
    """

    def __init__(
        self,
        log: Log,
        normalizer: Normalizer,
        rows: np.ndarray | None = None,
        replayed: tuple[int, ...] = (),
    ) -> None:
        """By default, `rows` are all the rows with a next observation."""
        self.log, self.normalizer, self.task = log, normalizer, log.task
        self.roles = SignalRoles.from_task(log.task, replayed)
        self.rows = np.flatnonzero(log.has_next) if rows is None else rows
        sample_rows = np.random.default_rng(0).permutation(self.rows)[:_MAX_SAMPLE_ROWS]
        sample = Transitions.from_log(log, normalizer, sample_rows)
        self.sample = Transitions(*(column.astype(float) for column in sample))
        self.sample_episode_steps = log.episode_steps[sample_rows]
        self.learned_indices = np.array(self.roles.learned, int)
        target_count = len(self.roles.get_target_indices(len(self.task.observations)))
        self.is_persistent = np.isin(range(target_count), self.roles.fed_back)

    @property
    def support_bounds(self) -> SupportBounds:
        return SupportBounds.from_log(self.log, self.normalizer)

    @cached_property
    def action_std(self) -> np.ndarray:
        """[actions], the standard deviations of the actions on [-1, 1]."""
        action = self.sample.action
        return np.where(np.ptp(action, axis=0) > 0, action.std(axis=0), _CONSTANT_ACTION_STD)

    @cached_property
    def state_std(self) -> np.ndarray:
        """[state size], the standard deviations of a normalized state's columns."""
        signal_stds = np.concatenate([np.ones(len(self.task.signals)), self.action_std])
        return signal_stds[self.state_lag_index.signals]

    @cached_property
    def state_lag_index(self) -> LagIndex:
        """The lag index of a state's columns."""
        history, signal_count = self.normalizer.history, len(self.task.signals)
        action_signals = self.get_action_signal_index(np.arange(self.normalizer.applied_width))
        signals = np.concatenate(
            [np.tile(indices, history) for indices in (range(signal_count), action_signals)]
        )
        # An applied action was chosen one period before its row.
        lags = np.minimum(self.normalizer.lags + (signals >= signal_count), history - 1)
        return LagIndex(signals, np.where(np.isin(signals, self.roles.replayed), -1, lags))

    @cached_property
    def input_lag_index(self) -> LagIndex:
        """The lag index of `build_inputs`. Setpoints are read only if the reward is recorded."""
        roles, (signals, lags) = self.roles, self.state_lag_index
        action_signals = self.get_action_signal_index(np.arange(len(self.task.actions)))
        fed_back_signals = self.learned_indices[list(roles.fed_back)]
        read_signals = [*fed_back_signals, *roles.declared, *roles.exogenous]
        read_signals += [action_signals[i] for i in roles.actions]
        appended_signals = np.array([*action_signals, *roles.declared])
        is_read = np.isin(np.concatenate([signals, appended_signals]), read_signals)
        return LagIndex(
            np.concatenate([signals, self._get_appended_signal_index(appended_signals)]),
            np.where(is_read, np.pad(lags, (0, len(appended_signals))), -1),
        )

    @cached_property
    def arx_lag_index(self) -> LagIndex:
        """`input_lag_index` without the setpoints.

        In closed loop, a fit would attribute the action's effect to a setpoint.
        """
        (signals, lags), signal_count = self.input_lag_index, len(self.task.signals)
        is_setpoint = np.isin(signals, range(self.task.measurement_count, signal_count))
        return LagIndex(signals, np.where(is_setpoint, -1, lags))

    def get_action_mask(self, action_index: int) -> np.ndarray:
        """Return a mask [inputs] of one action's current and past values."""
        signal = self.get_action_signal_index(action_index)
        appended_signal = self._get_appended_signal_index(signal)
        return np.isin(self.input_lag_index.signals, [signal, appended_signal])

    def get_action_signal_index(self, action_index: Any) -> Any:
        """Return an action's index in `LagIndex.signals`, where actions follow the readings."""
        return len(self.task.signals) + action_index

    def _get_appended_signal_index(self, signal_index: Any) -> Any:
        """Return the separate index of a signal's value that `build_inputs` appends to a state."""
        return len(self.task.signals) + len(self.task.actions) + signal_index

    def build_inputs(self, state: Any, action: Any, next_readings: Any, xp: ModuleType) -> Any:
        """Return the dynamics model's inputs, [rows, inputs].

        Args:
            state: [rows, state size], normalized.
            action: [rows, actions], normalized.
            next_readings: [rows, at least observations], standardized. Only the declared
                observations are read.
            xp: NumPy or `jax.numpy`.
        """
        declared = next_readings[:, np.array(self.roles.declared, int)]
        return xp.concatenate([state, action, declared], axis=1)

    def build_batch(self, transitions: Transitions, xp: ModuleType = np) -> RegressionBatch:
        """Return the dynamics model's inputs and targets for normalized `transitions`."""
        next_observations = self.normalizer.get_latest_readings(
            transitions.next_state, len(self.task.observations)
        )
        reward = transitions.reward[:, None][:, : int(self.roles.has_reward_target)]
        levels = xp.concatenate([next_observations[:, self.learned_indices], reward], axis=1)
        inputs = self.build_inputs(transitions.state, transitions.action, next_observations, xp)
        return RegressionBatch(inputs, levels - self.get_target_offsets(transitions.state, xp))

    @cached_property
    def regression_sample(self) -> RegressionBatch:
        """The inputs and targets of `sample`."""
        return self.build_batch(self.sample)

    def get_target_offsets(self, state: Any, xp: ModuleType) -> Any:
        """Return [rows, targets]: the last value of each persistent target, and 0 for the rest."""
        observations = self.normalizer.get_latest_readings(state, len(self.task.observations))
        padding = (0, 0), (0, int(self.roles.has_reward_target))
        return self.is_persistent * xp.pad(observations[:, self.learned_indices], padding)

    def find_independent_actions(self, order: int) -> np.ndarray:
        """Return a mask [actions] of the actions whose effect the log identifies.

        An action is dependent if it is a linear function of the other inputs with lags below
        `order`, as it is under a linear control law at a constant setpoint.
        """
        inputs, lags = self.regression_sample.inputs, self.arx_lag_index.lags
        # A window that is padded with copies of its first row violates any control law, but
        # carries no information.
        episode_steps = self.sample_episode_steps
        is_full_window = episode_steps >= min(self.normalizer.history, np.median(episode_steps))
        is_read = (lags >= 0) & (lags < order)
        action_columns = self.sample.state.shape[1] + np.arange(len(self.task.actions))
        tested_columns = np.flatnonzero(np.isin(np.flatnonzero(is_read), action_columns))
        is_action_read = is_read[action_columns]
        is_independent = np.ones(len(action_columns), bool)
        is_independent[is_action_read] = least_squares.find_independent_columns(
            inputs[is_full_window][:, is_read],
            tested_columns,
            self.log.move_variance_ratio[is_action_read],
        )
        return is_independent

    def select_model_orders(self) -> list[int]:
        """Return the lowest ARX orders within the fine and the coarse tolerance of the best fit."""
        inputs, targets = self.regression_sample
        return least_squares.select_model_orders(
            inputs, self.arx_lag_index.lags, targets, _FINE_TOLERANCE, _COARSE_TOLERANCE
        )

    def select_bc_order(self) -> int:
        """Return the lowest order, in rows, that suffices for behavior cloning."""
        orders = least_squares.select_model_orders(
            self.sample.state, self.state_lag_index.lags, self.sample.action, _COARSE_TOLERANCE
        )
        return orders[0]
