"""The settings that every method has, their documented names and the types of their values."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _parse_list(value: Any) -> Any:
    return str(value).strip("[]() ").split(",") if isinstance(value, str | int) else value


Count = Annotated[int, Field(ge=1, le=10**8)]
BatchSize = Annotated[int, Field(ge=1, le=2**13)]
SmallCount = Annotated[int, Field(ge=1, le=1000)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
OpenFraction = Annotated[float, Field(gt=0, lt=1)]
LayerSizes = Annotated[
    tuple[Annotated[int, Field(ge=1, le=4096)], ...],
    BeforeValidator(_parse_list),
    Field(min_length=1, max_length=10),
]


# From a field's name to its alias, the name in the manual, `--set`, `run.json` and study files. A
# field whose alias depends on the method declares it in its `Field`. A new setting has no alias.
_ALIASES = {
    "act_interval": "act_every",
    "acting_candidates": "acting_proposals",
    "action_samples": "tried_actions",
    "actor_learning_rate": "actor_rate",
    "anchor_weight": "anchor",
    "backup_candidates": "backup_proposals",
    "bc_batch_size": "clone_batch_size",
    "bc_hidden_sizes": "clone_hidden",
    "bc_history": "clone_history",
    "bc_learning_rate": "clone_rate",
    "bc_steps": "clone_steps",
    "bc_weight": "loyalty",
    "center_actions": "centre_actions",
    "conservative_weight": "conservatism",
    "cosine_decay": "anneal",
    "coupling_scale": "slope",
    "critic_learning_rate": "critic_rate",
    "density_samples": "density_draws",
    "deviation_weight": "penalty",
    "dial_concentration": "dial_shape",
    "disagreement_weight": "caution",
    "dual_hidden_sizes": "dual_hidden",
    "dual_learning_rate": "dual_rate",
    "encode_interval": "encode_every",
    "ensemble_size": "members",
    "filtered_fraction": "filtered_share",
    "gap_samples": "gap_draws",
    "hidden_sizes": "hidden",
    "initial_rows": "opening_rows",
    "lag_decay": "recency",
    "learning_rate": "rate",
    "max_grad_norm": "steepest",
    "max_rollout_grad_norm": "steepest",
    "model_hidden_sizes": "model_hidden",
    "model_history": "twin_history",
    "model_learning_rate": "model_rate",
    "noise_scale": "noise",
    "ood_decay": "daring",
    "optimistic_clipping": "forgiving",
    "penalty_decay": "daring",
    "pretrain_fraction": "shortening",
    "prioritized": "prioritised",
    "q_weight": "boldness",
    "rnn_batch_size": "cell_batch_size",
    "rnn_count": "cells",
    "rnn_learning_rate": "cell_rate",
    "rnn_steps": "cell_steps",
    "rnn_type": "cell",
    "rnn_unroll_length": "lookahead",
    "rnn_weight_decay": "cell_decay",
    "rnn_width": "cell_width",
    "robust_simulated_backup": "merged",
    "rollout_interval": "rollout_every",
    "saturation_weight": "restraint",
    "td_lambda": "trace",
    "threshold_divisor": "strictness",
    "top_fraction": "top_share",
    "unfiltered_fraction": "unfiltered_share",
    "uniform_starts": "start_anywhere",
    "unroll_length": "lookahead",
    "use_linear_fit": "linear",
    "use_nll": "likelihood",
    "use_soap": "rotate",
    "vae_hidden_sizes": "proposal_hidden",
    "vae_learning_rate": "proposal_rate",
    "value_scale": "value_gain",
}


class PretrainBudget(NamedTuple):
    """Shortens the stages that precede the last one."""

    fraction: float  # Of a stage's full number of updates.
    min_steps: int = 1

    def cap_steps(self, steps: int) -> int:
        """Return `fraction` of `steps`, at least `min_steps` and at most `steps`."""
        return min(steps, max(self.min_steps, round(steps * self.fraction)))


class Settings(BaseModel):
    """The base of every settings mixin. Code uses field names, and users see only aliases.

    A method's class combines mixins. Their order determines that of the fields, which is part of
    a study's cache keys.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        alias_generator=lambda name: _ALIASES.get(name, name),
        validate_by_name=True,
        serialize_by_alias=True,
    )

    steps: Count = 500_000  # The number of updates in the last stage.
    batch_size: BatchSize = 100
    cosine_decay: bool = False  # Whether learning rates follow a cosine decay to zero.
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    pretrain_fraction: Fraction = 1  # `steps` as a fraction of the preset's, at most 1.

    @classmethod
    def get_aliases(cls) -> dict[str, str]:
        """Return the documented name of every setting, by field name."""
        return {name: field.alias or name for name, field in cls.model_fields.items()}

    @property
    def pretrain_budget(self) -> PretrainBudget:
        """No stage is shortened below the length of the last one."""
        return PretrainBudget(self.pretrain_fraction, self.steps)

    @property
    def decay_steps(self) -> int | None:
        """The length of the cosine decay, or None for constant learning rates."""
        return self.steps if self.cosine_decay else None

    def __repr_args__(self) -> Iterator[tuple[str, Any]]:
        """Use the aliases, because a study's cache keys are hashes of the `repr`."""
        return ((alias, getattr(self, name)) for name, alias in self.get_aliases().items())
