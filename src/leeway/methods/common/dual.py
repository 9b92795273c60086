"""Two estimators of the dual variable η of the robust Bellman backup (see `bellman.py`)."""

from dataclasses import replace
from typing import Literal, Self

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from leeway.methods.common import bcq, bellman
from leeway.methods.common.bcq import BCQSettings
from leeway.nn.networks import MLP, TrainState, adam
from leeway.training.replay import Dataset, Transitions
from leeway.training.settings import LayerSizes, OpenFraction, Positive


class RobustSettings(BCQSettings):
    radius: OpenFraction = 0.3
    dual: Literal["batch-quantile", "per-sample"] = "batch-quantile"
    dual_hidden_sizes: LayerSizes = (64, 64)
    dual_learning_rate: Positive = 1e-3
    # The next value of a failure, if `terminals` is true. `released` is RFQI's code: see
    # `sample_logged_batch`. `absorbing` is `bellman.compute_fail_state_value`.
    fail_state: Literal["released", "zero", "absorbing"] = "released"

    @property
    def masks_failures(self) -> bool:
        return self.terminals and self.fail_state != "released"


def sample_logged_batch(settings: RobustSettings, data: Dataset, key: Array) -> Transitions:
    """Sample `batch_size` logged transitions uniformly.

    RFQI's released code reads each next state from the following row and ignores terminal flags.
    So under `fail_state="released"`, a failure leads to the first state of the next episode.
    """
    rows = data.sample_rows(key, settings.batch_size)
    batch, states = data.transitions.take(rows), data.transitions.state
    if not settings.terminals or settings.fail_state != "released":
        return batch
    following_state = states[(rows + 1) % len(states)]
    return batch._replace(
        next_state=jnp.where(batch.alive[:, None] > 0, batch.next_state, following_state)
    )


# The published radii reduce the effective horizon to a few steps, and in HYDRO they give simulated
# states far higher values than logged ones.
FAST_SETTINGS = bcq.FAST_SETTINGS | {"radius": 0.02, "fail_state": "absorbing"}

# The HYDRO paper tuned these for RFQI, and used them for HYDRO as well.
PUBLISHED_SETTINGS: dict[str, dict[str, float]] = {
    "halfcheetah": {"radius": 0.3},
    "walker2d": {"radius": 0.7},
    "hopper": {"radius": 0.7, "actor_learning_rate": 3e-4, "critic_learning_rate": 3e-4},
}


class DualEstimator(eqx.Module):
    """Estimates η as the `dual` setting selects.

    `per-sample` is the paper's network g(s, a), which takes one gradient step per update.

    `batch-quantile` is one scalar per batch. RFQI's released code pairs every η with every next
    value, and its inner loop converges to that scalar.
    """

    network: TrainState[MLP] | None  # None for `batch-quantile`.
    max_reward: Array
    settings: RobustSettings = eqx.field(static=True)

    @classmethod
    def create(cls, settings: RobustSettings, data: Dataset, key: Array) -> Self:
        network = None
        if settings.dual == "per-sample":
            sizes = [sum(data.sizes), *settings.dual_hidden_sizes, 1]
            optimizer = adam(
                settings.dual_learning_rate, settings.decay_steps, eps=bcq.ADAM_EPSILON
            )
            network = TrainState.create(
                MLP(sizes, key, output_scale=settings.value_scale), optimizer
            )
        max_reward = data.transitions.reward.max()
        if not settings.normalize:
            max_reward = jnp.maximum(data.normalizer.denormalize_reward(max_reward), 0)
        return cls(network, max_reward, settings)

    def update(self, batch: Transitions, next_values: Array) -> tuple[Self, Array]:
        """Fit η to one batch (HYDRO, Equation 18).

        Args:
            batch: The transitions, of which only the states and actions are used.
            next_values: V(s'), [batch].

        Returns:
            The updated estimator, and the clipped η of each row, [batch]. The network's η is
            evaluated before its gradient step.
        """
        radius, discount = self.settings.radius, self.settings.discount
        if self.network is None:
            updated = self
            duals = bellman.compute_quantile_dual(next_values, radius).repeat(len(next_values))
        else:

            def predict_duals(network: MLP) -> Array:
                return network(batch.state, batch.action)[:, 0]

            def compute_loss(network: MLP) -> Array:
                return bellman.compute_dual_loss(next_values, predict_duals(network), radius).mean()

            network, _ = self.network.apply_gradient(compute_loss)
            updated, duals = replace(self, network=network), predict_duals(self.network.params)
        return updated, bellman.clip_dual(duals, radius, discount, self.max_reward)

    def apply_fail_state_value(self, next_values: Array, alive: Array, duals: Array) -> Array:
        """Replace the next values of failures, so that none exceeds that of a surviving state.

        Only `batch-quantile` needs this. See `bellman.compute_fail_state_value`.

        Args:
            next_values: V(s'), [batch].
            alive: 0 for a failure and otherwise 1, [batch].
            duals: η, [batch].
        """
        settings = self.settings
        is_absorbing = settings.terminals and settings.fail_state == "absorbing"
        if self.network is not None or not is_absorbing:
            return next_values
        fail_values = bellman.compute_fail_state_value(duals, settings.radius, settings.discount)
        return jnp.where(alive > 0, next_values, fail_values)
