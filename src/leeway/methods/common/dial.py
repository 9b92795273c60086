"""A policy conditioned on the dial, which trades off behavior cloning (0) against return (1).

The functions are shared. LION uses `ConditionedPolicy`, and the default method has its own policy
class, `leeway.methods.leeway.policy.ResidualPolicy`.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from leeway.nn.networks import MLP

# Scales the clone's action so that arctanh is finite at the action limits. Chosen empirically.
CLONE_ACTION_SCALE = 0.97
# Larger magnitudes are penalized, because tanh's gradient vanishes there. Chosen empirically.
_PRE_TANH_BOUND = 2.5
_CLONE_WEIGHT_EXPONENT = 4  # Chosen empirically.
_QUANTILE_COUNT = 4096  # The size of the table that approximates the inverse Beta CDF.


class PolicyOutput(NamedTuple):
    action: Array  # [batch, action_size]
    clone_action: Array  # The behavior clone's action, [batch, action_size].
    saturation: Array  # The scalar penalty of `compute_saturation`.


class ConditionedPolicy(eqx.Module):
    """The fixed parts of a policy around a trainable network of the state and the dial.

    With `is_residual`, the network corrects the clone, and the policy equals the clone at dial 0.
    """

    clone: MLP
    input_scale: Array  # A factor on each state feature, [state_size].
    is_residual: bool = eqx.field(static=True)

    def compute_action(self, network: MLP, state: Array, dial: Array) -> PolicyOutput:
        """Evaluate the policy.

        Args:
            network: Maps the scaled state and the standardized dial to pre-tanh actions.
            state: Shape [batch, state_size].
            dial: Values on [0, 1], of shape [batch].
        """
        clone_action = jnp.tanh(self.clone(state))
        pre_tanh = network(state * self.input_scale, standardize_dial(dial))
        if self.is_residual:
            pre_tanh += jnp.arctanh(CLONE_ACTION_SCALE * clone_action)
        action = jnp.tanh(pre_tanh)
        if self.is_residual:
            action += compute_clone_weight(dial) * (clone_action - action)
        return PolicyOutput(action, clone_action, compute_saturation(pre_tanh))


def standardize_dial(dial: Array) -> Array:
    """Map [batch] dials to a [batch, 1] network input, with mean 0 and variance 1 if uniform."""
    return (dial[:, None] - 0.5) * 12**0.5


def compute_clone_weight(dial: Array) -> Array:
    """Return the clone's weight in the action, [batch, 1]: 1 at dial 0, and 0 at dial 1."""
    return (1 - dial[:, None]) ** _CLONE_WEIGHT_EXPONENT


def compute_saturation(pre_tanh: Array) -> Array:
    """Return the mean squared excess of |`pre_tanh`| over `_PRE_TANH_BOUND`."""
    return jnp.square(jax.nn.relu(jnp.abs(pre_tanh) - _PRE_TANH_BOUND)).mean()


def sample_dials(key: Array, concentration: float, count: int) -> Array:
    """Return a stratified sample of `count` dials from Beta(`concentration`, `concentration`)."""
    samples = np.random.default_rng(0).beta(concentration, concentration, _QUANTILE_COUNT)
    quantiles = np.sort(samples).astype(np.float32)
    probabilities = (jnp.arange(count) + jax.random.uniform(key, (count,))) / count
    return jnp.asarray(quantiles)[(probabilities * (len(quantiles) - 1)).astype(int)]
