"""LION's policy update at the published sizes, in plain PyTorch.

It is written from the paper, on random weights and states.
"""

from types import SimpleNamespace

import torch
from serving import build_parser, serve_requests, time_per_call
from torch import nn

torch.set_default_device(build_parser().parse_args().device)

ROLLOUT_COUNT, HORIZON, HISTORY, ENSEMBLE_SIZE = 200, 100, 30, 4
STEERING_STEP_SIZES = torch.tensor([1, 10, 5.75]) / 30  # In standard deviations.


def build_mlp(*sizes: int) -> nn.Module:
    layers = [
        x for i in range(1, len(sizes)) for x in (nn.Linear(*sizes[i - 1 : i + 1]), nn.ReLU())
    ]
    return nn.Sequential(*layers[:-1], nn.Tanh())


policy, behavior_policy = build_mlp(181, 1024, 1024, 3), build_mlp(180, 20, 3).requires_grad_(False)
# A member has one cell for fatigue, which it feeds back, and one for consumption.
cells = [nn.RNNCell(5 - i % 2, 30).requires_grad_(False) for i in range(2 * ENSEMBLE_SIZE)]
output_layers = [nn.Linear(30, 1).requires_grad_(False) for _ in cells]
optimizer = torch.optim.Adam(policy.parameters(), 3e-4)


def step_cells(hidden_states: list, inputs: torch.Tensor) -> list[torch.Tensor]:
    return [
        cell(inputs[:, : cell.input_size], x) for cell, x in zip(cells, hidden_states, strict=True)
    ]


def update_policy() -> None:
    logged, dial = torch.randn(ROLLOUT_COUNT, HISTORY, 6), torch.rand(ROLLOUT_COUNT, 1)
    state, hidden_states, loss = logged, [None] * len(cells), 0
    for frame in range(1, HISTORY):
        hidden_states = step_cells(hidden_states, state[:, frame, :5])
    for step in range(HORIZON):
        flat, last_frame = state.flatten(1), state[:, -1]
        action = policy(torch.cat([flat, dial], 1))
        steerings = torch.cat(
            [last_frame[:, :1], (last_frame[:, 1:4] + STEERING_STEP_SIZES * action).clip(-2, 2)], 1
        )
        hidden_states = step_cells(hidden_states, torch.cat([steerings, last_frame[:, 4:5]], 1))
        predictions = torch.cat(
            [layer(x) for layer, x in zip(output_layers, hidden_states, strict=True)], 1
        )
        predictions = predictions.view(ROLLOUT_COUNT, ENSEMBLE_SIZE, 2)
        cost, worst_member = (3 * predictions[..., 0] + predictions[..., 1]).max(1)
        frame = torch.cat([steerings, predictions[torch.arange(ROLLOUT_COUNT), worst_member]], 1)
        state = torch.cat([state[:, 1:], frame[:, None]], 1)
        distance = (action - behavior_policy(flat)).square().mean(1) / HORIZON
        loss += 0.97**step * (dial[:, 0] * cost + (1 - dial[:, 0]) * distance).mean()
    loss += 0.1 * policy(torch.cat([logged.flatten(1), 0 * dial], 1)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    loss.item()  # Waits for a GPU to finish.


serve_requests(SimpleNamespace(update=lambda count: time_per_call(update_policy, count)))
