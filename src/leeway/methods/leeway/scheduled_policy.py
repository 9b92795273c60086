"""The default method's policy on an identified plant: the linear solution with scheduled gains.

The move is that of the tuned linear MPC plus a weighted sum of features, whose weights a network
computes from the features themselves. That can form what no linear law can, such as a gap that
ignores noise beside a fast response to a load. Every feature is 0 at rest on target, so the policy
is offset-free whatever the network has learned.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from leeway.baselines.linear_law import LinearLaw, LoopSignals
from leeway.baselines.mpc import MPCTuner
from leeway.data.window import Window
from leeway.nn.networks import MLP

# All chosen empirically.
# Changes of the observer's levels and of the move weights, in decades, for alternative moves.
_DETUNINGS = (-1.5, -1.5, 1, -1), (1, 0, -1, 0), (0, 1.5, 0, 1)
_SCALE_QUANTILE = 0.8  # Of a feature's magnitude in closed loop.
_MIN_LIMIT_SCALES = 8
_WEIGHT_SCALE, _MAX_WEIGHT = 0.3, 3


class ScheduledPolicy(NamedTuple):
    """The fixed part of the policy.

    Attributes:
        signals: Maps a window to the channels of `features`.
        features: Its first results are the linear solution's moves.
        scales: [features], their typical magnitudes.
        limits: [features], their largest magnitudes on the log. From there to twice as far, the
            network's correction fades out, which leaves the linear solution.
        is_asymmetric: [features], 1 where the network also reads a feature's sign.
    """

    signals: LoopSignals
    features: LinearLaw
    scales: Any
    limits: Any
    is_asymmetric: Any

    @classmethod
    def from_tuner(cls, tuner: MPCTuner) -> Self:
        """Build the features around the best tuning."""
        best, problem = tuner.best_tuning, tuner.problem
        signals, law = tuner.build_signals(best), tuner.build_law(best)
        laws = [law]
        for *observer, weight in _DETUNINGS:
            observer, weights = np.maximum(best.observer + observer, 0), best.move_weights + weight
            laws.append(tuner.build_law(best._replace(observer=observer, move_weights=weights)))
        (_, channel_count, action_count), output_count = (
            law.increment_gains.shape,
            signals.output_count,
        )
        # The latest increments of the outputs, the targets and the actions, and then the errors.
        channels = np.r_[: 2 * output_count, channel_count - action_count : channel_count]
        increments = np.eye(channel_count)[None, :, channels]
        laws.append(LinearLaw(increments, np.zeros((output_count, len(channels)))))
        laws.append(LinearLaw(np.zeros((1, channel_count, output_count)), np.eye(output_count)))
        features = LinearLaw.concatenate(laws)

        closed_loop = problem.simulation.run(signals, law, 1)[0] or problem.replay
        values = abs(problem.simulation.filter_log(signals, features, closed_loop))
        scales = np.maximum(
            np.quantile(values, _SCALE_QUANTILE, axis=0), np.square(values).mean(axis=0) ** 0.5 / 3
        )
        is_asymmetric = np.pad(problem.objective.is_asymmetric, (len(scales) - output_count, 0))
        limits = np.maximum(values.max(axis=0), _MIN_LIMIT_SCALES * scales)
        scales, limits = np.where(scales > 0, [scales, limits], 1)
        return cls(signals, features, scales, limits, is_asymmetric)

    def get_layer_sizes(self, hidden_sizes: tuple[int, ...], action_count: int) -> list[int]:
        return [2 * len(self.scales), *hidden_sizes, action_count * len(self.scales)]

    def get_linear_solution(self, action_count: int) -> LinearLaw:
        return self.features.combine(np.eye(len(self.scales), action_count))

    def compute_action(self, network: MLP, window: Window) -> Array:
        """Return [batch, actions], the action in plant units, before the task's limits."""
        move = self.compute_move(network, self.features(self.signals(window, jnp)))
        return self.signals.action_characteristic.shift(window.applied[:, -1], move, jnp)

    def compute_move(self, network: MLP, features: Array) -> Array:
        """Return [batch, actions], the move in linearized units, from `features` [batch, n]."""
        batch_size, feature_count = features.shape
        action_count = network.biases[-1].shape[-1] // feature_count
        scaled = features / self.scales
        signs = scaled / jnp.sqrt(1 + scaled**2)
        # These inputs are even functions, so a symmetric plant gets a symmetric policy.
        references = jnp.tile(signs[:, :action_count], -(-feature_count // action_count))
        references = jnp.where(self.is_asymmetric > 0, 1, references[:, :feature_count])
        weights = network(jnp.log(1 + scaled**2) / 2 - 0.3, signs * references)
        weights = _MAX_WEIGHT * jnp.tanh(weights / _MAX_WEIGHT).reshape(
            batch_size, action_count, feature_count
        )
        trust = jnp.clip(2 - abs(features / self.limits).max(axis=1, keepdims=True), 0, 1)
        correction = jax.lax.stop_gradient(trust) * (weights * scaled[:, None]).sum(axis=2)
        return features[:, :action_count] + _WEIGHT_SCALE * self.scales[:action_count] * correction
