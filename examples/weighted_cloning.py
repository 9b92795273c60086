"""A method from outside the package: behavior cloning that favors rows with a high reward.

leeway train LOG --method examples/weighted_cloning.py --set temperature=0.5 --out RUN
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array

from leeway.methods.base import Method, Policy
from leeway.nn.networks import MLP, TrainState, adam
from leeway.training.replay import Dataset
from leeway.training.settings import LayerSizes, Positive, Settings
from leeway.training.stage import Metrics, Problem, Stage, State


class WeightedCloningSettings(Settings):
    hidden_sizes: LayerSizes = (64, 64)
    learning_rate: Positive = 3e-3
    temperature: Positive = 1  # In normalized rewards, whose mean is 4.


def build_stages(settings: WeightedCloningSettings, problem: Problem) -> list[Stage]:
    def start(earlier_states: Mapping[str, State], data: Dataset, key: Array) -> TrainState[MLP]:
        state_size, action_size = data.sizes
        network = MLP([state_size, *settings.hidden_sizes, action_size], key)
        return TrainState.create(network, adam(settings.learning_rate, settings.decay_steps))

    def update(actor: TrainState[MLP], data: Dataset, key: Array) -> tuple[State, Metrics]:
        batch = data.sample(key, settings.batch_size)
        weights = jax.nn.softmax(batch.reward / settings.temperature)

        def compute_loss(network: MLP) -> Array:
            return weights @ jnp.square(jnp.tanh(network(batch.state)) - batch.action).mean(axis=1)

        actor, loss = actor.apply_gradient(compute_loss)
        return actor, {"actor_loss": loss}

    return [Stage("improve", settings.steps, start, update)]


def build_policy(actor: TrainState[MLP]) -> Policy:
    return lambda state, dial: jnp.tanh(actor.params(state))


METHOD = Method(
    "weighted-cloning", WeightedCloningSettings, {"steps": 1000}, build_stages, build_policy
)
