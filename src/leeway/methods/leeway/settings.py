"""The settings of the default method. `method.derive_settings` replaces some of the defaults.

The manual, `--set` and `run.json` use aliases, such as `loyalty` for `bc_weight`. They are listed
in `leeway.training.settings`, unless a field declares its own.
"""

from typing import Annotated, Literal

from pydantic import Field

from leeway.data.task import MAX_HISTORY
from leeway.methods.leeway.policy import CloneSettings
from leeway.models.randomization import PerturbationSettings
from leeway.models.residual import ResidualDynamicsSettings
from leeway.training.settings import (
    BatchSize,
    Count,
    Fraction,
    LayerSizes,
    NonNegative,
    OpenFraction,
    Positive,
)

# All chosen empirically.
DEFAULT_UNROLL_LENGTH = 16  # Periods, for a plant with a short dead time.
DEFAULT_ROLLOUT_COUNT = 128
# Bounds on a rollout's gradient, in reward scales per standard deviation of the state.
_MAX_GRAD_NORM, _MAX_GRAD_NORM_LONG_UNROLL = 30, 1000
CRITIC_STEPS_PER_UPDATE = 2


class LeewaySettings(PerturbationSettings, ResidualDynamicsSettings, CloneSettings):
    """Adds the settings of the actor-critic to those of the earlier stages."""

    steps: Count = 4000  # Actor updates.
    batch_size: BatchSize = DEFAULT_ROLLOUT_COUNT  # Rollouts.
    # The model steps that a gradient passes through.
    unroll_length: Annotated[int, Field(ge=2, le=1000, multiple_of=CRITIC_STEPS_PER_UPDATE)] = (
        DEFAULT_UNROLL_LENGTH
    )
    discount: OpenFraction = 0.995
    hidden_sizes: LayerSizes = (128, 128, 128)  # Of the actor and of the critic.
    learning_rate: Positive = 7e-3  # Of the actor.
    critic_learning_rate: NonNegative = 5e-3
    td_lambda: Fraction = 0.9  # The λ of TD(λ).
    keep_integral: bool = True  # Preserve integral action. See `ResidualPolicy.from_clone`.
    # Penalty weights at dial 0.5. See `compute_penalty_weights`.
    bc_weight: NonNegative = 0.3  # On the squared distance from the clone's action.
    disagreement_weight: NonNegative = 160  # On the cube of the ensemble disagreement.
    # On the out-of-distribution distance of the observations.
    ood_weight: NonNegative = Field(0.5, alias="wariness")
    # Decades by which the disagreement weight falls from dial 0.5 to 1.
    penalty_decay: Annotated[float, Field(ge=0, le=10)] = 1.5
    history: Annotated[int, Field(ge=1, le=MAX_HISTORY)] = 1  # Rows in the policy's state.
    # The class of the dynamics model. See `leeway.methods.leeway.method`.
    dynamics: Literal["neural", "identified", "planning", "unidentified"] = "neural"
    use_recovered_pid: bool = False  # With a neural model: whether the clone is that PID.
    select_observations: bool = False  # Ignore those that `leeway.sysid.relevance` rules out.

    @property
    def max_rollout_grad_norm(self) -> float:
        """The bound on the gradient with respect to a rollout's state.

        In a plant that needs a long unroll an error persists, so its true gradients are large.
        """
        is_short = self.unroll_length <= DEFAULT_UNROLL_LENGTH
        return _MAX_GRAD_NORM if is_short else _MAX_GRAD_NORM_LONG_UNROLL
