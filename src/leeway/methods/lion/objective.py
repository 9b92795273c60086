"""LION's objective: backpropagation through time over whole rollouts in a pessimistic ensemble."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from leeway.data.task import Task
from leeway.methods.common.dial import PolicyOutput
from leeway.methods.lion.terminal_value import compute_values
from leeway.models.pessimistic_env import EnvState, PessimisticModelEnv
from leeway.nn.gradients import clip_rollout_gradients
from leeway.nn.networks import MLP
from leeway.training.normalization import MEAN_REWARD, Normalizer
from leeway.training.settings import Fraction, OpenFraction, Positive, Settings, SmallCount

# The default rollout length. The minimum is LION's, and both maxima were chosen empirically.
MIN_ROLLOUT_LENGTH, _MAX_ROLLOUT_LENGTH = 100, 400  # Periods.
_MAX_ROLLOUT_HORIZONS = 5


class ObjectiveSettings(Settings):
    rollout_length: SmallCount | None = None  # H. None derives it from `discount`.
    discount: OpenFraction = 0.99
    # The following are not in the paper.
    ood_decay: Fraction = 0  # The fraction of the out-of-distribution penalty removed at dial 1.
    max_rollout_grad_norm: Positive | None = (
        None  # Maximum gradient norm. See `clip_rollout_gradients`.
    )

    def compute_discounts(self, task: Task) -> np.ndarray:
        """Return `discount**t` for each step t of a rollout."""
        horizon = round(1 / (1 - self.discount))
        length = self.rollout_length or min(
            int(np.clip(horizon, MIN_ROLLOUT_LENGTH, _MAX_ROLLOUT_LENGTH)),
            _MAX_ROLLOUT_HORIZONS * horizon,
        )
        return self.discount ** np.arange(min(length, task.time_limit or length), dtype=np.float32)


class Trajectory(NamedTuple):
    """The terms of the objective for a batch of rollouts, and the readings that they visit."""

    returns: Array  # [rollouts], discounted, in plant units.
    bc_losses: Array  # [rollouts], the discounted squared distance from the clone, per step.
    saturation: Array  # Scalar, the mean penalty on saturated actions.
    readings: Array  # [steps * rollouts, signals], normalized.
    is_reached: Array  # [steps * rollouts], whether the survival probability is above 0.5.


def unroll_policy(
    settings: ObjectiveSettings,
    task: Task,
    normalizer: Normalizer,
    env: PessimisticModelEnv,
    policy: Callable[[Array, Array], PolicyOutput],
    state: Array,
    dial: Array,
    key: Array,
    value_network: MLP | None = None,
) -> Trajectory:
    """Run `policy` in `env`. The result is differentiable with respect to the policy's parameters.

    Args:
        settings: Sets the rollout length, the discount and the gradient bound.
        task: Supplies the reward and the failure rule.
        normalizer: Converts between plant units and normalized values.
        env: Steps with the ensemble member that predicts the lowest reward.
        policy: Maps states and dials to actions.
        state: [rollouts, state size], the normalized initial states.
        dial: [rollouts], in [0, 1].
        key: The random key for the model's noise.
        value_network: The terminal value function. None values every surviving state alike.
    """
    discounts = settings.compute_discounts(task)
    floor, signal_count, length = normalizer.reward_floor, len(task.signals), len(discounts)

    def step_rollouts(
        carry: tuple[EnvState, Array], inputs: tuple[Array, Array]
    ) -> tuple[tuple, tuple]:
        (env_state, alive), (step_key, discount) = carry, inputs
        if settings.max_rollout_grad_norm:
            env_state = clip_rollout_gradients(
                env_state, settings.max_rollout_grad_norm * discount / len(state)
            )
        output = policy(env_state.state, dial)
        result = env.step(env_state, output.action, task, normalizer, step_key)
        reward = result.reward - (1 - settings.ood_decay * dial) * result.ood_penalty
        # A failure is absorbing at the reward floor. Below the floor, the survival probability
        # gets no gradient, so the policy does not learn to fail in order to avoid a lower reward.
        detached_alive = jax.lax.stop_gradient(alive)
        reward = floor + jnp.where(reward > floor, alive, detached_alive) * (reward - floor)
        bc_loss = detached_alive * jnp.square(output.action - output.clone_action).mean(axis=1)
        readings = normalizer.get_latest_readings(result.env_state.state, signal_count)
        next_alive = alive * result.survival
        outputs = reward, bc_loss, output.saturation, readings, next_alive > 0.5
        return (result.env_state, next_alive), outputs

    initial_carry = env.reset(state, normalizer), jnp.ones(len(state))
    step_inputs = jax.random.split(key, length), jnp.asarray(discounts)
    (final_env_state, alive), outputs = jax.lax.scan(step_rollouts, initial_carry, step_inputs)
    rewards, bc_losses, saturation, readings, is_reached = outputs
    # A failure also loses the return beyond the rollout, estimated from the mean logged reward.
    tail_weight = settings.discount**length / (1 - settings.discount)
    tail_loss = (1 - alive) * tail_weight * (normalizer.denormalize_reward(MEAN_REWARD) - floor)
    if value_network is not None:
        values = compute_values(value_network, final_env_state.state, settings.discount).min(axis=0)
        excess_values = values - MEAN_REWARD / (1 - settings.discount)
        tail_loss -= alive * settings.discount**length * normalizer.reward_scale * excess_values
    return Trajectory(
        returns=discounts @ rewards - tail_loss,
        bc_losses=discounts @ bc_losses / length,
        saturation=saturation.mean(),
        readings=readings.reshape(-1, signal_count),
        is_reached=is_reached.ravel(),
    )
