"""A peer that runs one d3rlpy algorithm on log.npz."""

import dataclasses
import sys
from typing import Any

import numpy as np
from serving import build_parser, serve_requests, time_per_call

sys.stdout = sys.stderr  # d3rlpy logs to standard output, starting at import.

import d3rlpy  # noqa: E402
import torch  # noqa: E402
from d3rlpy import algos, optimizers, preprocessing  # noqa: E402
from d3rlpy.models import VectorEncoderFactory as EncoderFactory  # noqa: E402

# The actor's and the critic's penalty weights, from d3rlpy's reproduction of the paper.
REBRAC_PENALTIES = {"halfcheetah": (0.001, 0.01), "walker2d": (0.05, 0.1), "hopper": (0.01, 0.001)}


def build_config(name: str, robot: str, updates: int) -> Any:
    """Configure BC, BCQ and CQL like Leeway's `paper` preset, and the others as published."""
    scaler_options = {"observation_scaler": preprocessing.StandardObservationScaler()}
    return {
        "BC": algos.BCConfig(encoder_factory=EncoderFactory([256, 256]), batch_size=256),
        "BCQ": algos.BCQConfig(
            actor_encoder_factory=EncoderFactory([400, 300]),
            critic_encoder_factory=EncoderFactory([400, 300]),
            imitator_encoder_factory=EncoderFactory([750, 750]),
            batch_size=100,
            n_action_samples=10,
            action_flexibility=0.1,
        ),
        "CQL": algos.CQLConfig(
            actor_encoder_factory=EncoderFactory([256, 256, 256]),
            critic_encoder_factory=EncoderFactory([256, 256, 256]),
            batch_size=256,
            n_action_samples=10,
            alpha_learning_rate=0,  # No Lagrange multiplier, as in Leeway's CQL.
        ),
        "TD3+BC": algos.TD3PlusBCConfig(**scaler_options),
        "IQL": algos.IQLConfig(
            reward_scaler=preprocessing.ReturnBasedRewardScaler(multiplier=1000),
            actor_optim_factory=optimizers.AdamFactory(
                lr_scheduler_factory=optimizers.CosineAnnealingLRFactory(T_max=updates)
            ),
        ),
        "ReBRAC": algos.ReBRACConfig(
            actor_encoder_factory=EncoderFactory([256, 256, 256]),
            critic_encoder_factory=EncoderFactory([256, 256, 256], use_layer_norm=True),
            actor_beta=REBRAC_PENALTIES[robot][0],
            critic_beta=REBRAC_PENALTIES[robot][1],
            **scaler_options,
        ),
    }[name]


class Algorithm:
    def __init__(self, name: str, robot: str, device: str, compile_graph: bool) -> None:
        log, keys = np.load("log.npz"), ("observations", "actions", "rewards", "terminals")
        self._dataset = d3rlpy.dataset.MDPDataset(*(log[key] for key in keys), log["timeouts"])
        self._name, self._robot, self._row = name, robot, log["observations"][:1]
        self._device, self._compile_graph = device, compile_graph
        self._build(updates=10**6, seed=0)

    def restart(self, updates: int, seed: int = 0) -> None:
        """Rebuild the algorithm for `updates` updates, on one thread since peers share the CPU."""
        torch.set_num_threads(1)
        self._build(updates, seed)

    def update(self, count: int) -> float:
        sample, batch_size = self._dataset.sample_transition_batch, self._algorithm.batch_size
        return time_per_call(lambda: self._algorithm.update(sample(batch_size)), count)

    def act(self, observations: list[list[float]]) -> list[list[float]]:
        return self._algorithm.predict(np.float32(observations)).tolist()

    def time_action(self, count: int) -> float:
        return time_per_call(lambda: self._algorithm.predict(self._row), count)

    def _build(self, updates: int, seed: int) -> None:
        d3rlpy.seed(seed)
        config = build_config(self._name, self._robot, updates)
        config = dataclasses.replace(config, compile_graph=self._compile_graph)
        self._algorithm = config.create(device=self._device)
        algos.utility.build_scalers_with_transition_picker(self._algorithm, self._dataset)
        self._algorithm.build_with_dataset(self._dataset)


parser = build_parser()
parser.add_argument("--robot", default="hopper", choices=REBRAC_PENALTIES)
parser.add_argument("--compile-graph", action="store_true", help="torch.compile and CUDA graphs.")
serve_requests(Algorithm(**vars(parser.parse_args())))
