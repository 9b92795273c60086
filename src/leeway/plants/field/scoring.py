"""True costs of policies on a case, with common random numbers."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from leeway.data.task import Task
from leeway.data.window import Window
from leeway.plants.base import EpisodeWindow, Policy
from leeway.plants.field.case import FieldCase
from leeway.plants.field.dynamics import Perturbation
from leeway.plants.field.simulation import Simulation, Trajectory, run_policies

Variant = tuple[str | None, float]  # A sweep and its value.
NOMINAL_PLANT: Variant = (None, 0)
CHANGED_PLANTS: tuple[Variant, ...] = (
    ("gain", -0.3),
    ("gain", 0.4),
    ("dead-time", 0.3),
    ("lag", -0.25),
    ("lag", 0.4),
    ("stiction", 0.01),
    ("load", 0.5),
)
EPISODE_COUNT = 8
_EVALUATION_STREAM = 2
_WARMUP_FRACTION = 1 / 3  # Of the episode length.


class Score(NamedTuple):
    """A policy's result on one plant. The means are per period, over all episodes."""

    cost: float  # The negated reward.
    trips: int  # The episodes in which the failure rule held at any time.
    error: float  # The mean absolute error as a fraction of the sensor's range, over the loops.
    travel: float  # The mean absolute move as a fraction of the action's range, over the loops.
    episode_costs: list[float]


def simulate_variants(
    case: FieldCase,
    policy: Policy,
    history: int,
    variants: Sequence[Variant],
    episode_count: int = EPISODE_COUNT,
    seed: int = 0,
) -> Trajectory:
    """Run the same episodes on every variant in one batch, and return the rows under `policy`.

    The logging controller first brings each episode to a random operating point, so `policy` takes
    over a running plant with a real history. Episode j of variant i has the batch index
    `i * episode_count + j`.
    """
    process, length = case.process, case.episode_length
    warmup, rng = round(_WARMUP_FRACTION * length), case.create_generator(_EVALUATION_STREAM, seed)
    scenario = process.conditions.sample_scenario(
        warmup + length, episode_count, process.loop_count, rng, has_initial_step=True
    )
    sweeps, values = zip(*(x for x in variants for _ in range(episode_count)), strict=True)
    episode_indices = np.tile(np.arange(episode_count), len(variants))
    simulation = Simulation(
        process, scenario, Perturbation.from_sweeps(sweeps, values), episode_indices
    )

    def compute_actions(window: Window, rng: np.random.Generator | None) -> np.ndarray:
        assert isinstance(window, EpisodeWindow)
        newest = Window(window.readings[:, -history:], window.applied[:, -history:])
        return policy(EpisodeWindow.from_window(newest, window.policy_states, window.preview), rng)

    phases = [(case.pid_policy, warmup), (compute_actions, length)]
    return Trajectory(*(x[:, warmup:] for x in run_policies(simulation, phases, max(history, 2))))


def evaluate_trajectory(task: Task, trajectory: Trajectory) -> tuple[np.ndarray, np.ndarray]:
    """Return [batch] each episode's mean cost per period, and whether it ever failed."""
    costs, has_failed = [], []
    for readings, applied in zip(*trajectory, strict=True):
        transitions = Window(readings[:-1, None], applied[:-1, None]), applied[1:], readings[1:]
        costs.append(-task.compute_rewards(*transitions).mean())
        has_failed.append(task.detect_failures(*transitions).any())
    return np.array(costs), np.array(has_failed)


def compute_violation_rates(task: Task, trajectory: Trajectory) -> np.ndarray:
    """Return [batch, constraints], the fraction of each episode's periods that violate each."""
    return np.array(
        [
            task.detect_violations(
                Window(readings[:-1, None], applied[:-1, None]), applied[1:], readings[1:]
            ).mean(axis=0)
            for readings, applied in zip(*trajectory, strict=True)
        ]
    )


def score_variants(
    case: FieldCase,
    policy: Policy,
    history: int,
    variants: Sequence[Variant],
    episode_count: int = EPISODE_COUNT,
    seed: int = 0,
) -> list[Score]:
    """Return one score per variant. See `simulate_variants`.

    To compare several settings of a policy in one batch, repeat a variant, and let `policy` apply
    each setting to its block of `episode_count` rows.
    """
    process, count = case.process, case.process.loop_count
    readings, applied = trajectory = simulate_variants(
        case, policy, history, variants, episode_count, seed
    )
    errors = np.abs(readings[:, 1:, :count] - readings[:, :-1, -count:]).mean(axis=1)
    moves = np.abs(np.diff(applied, axis=1)).mean(axis=1)
    results = (
        *evaluate_trajectory(case.task, trajectory),
        errors / process.measurement_spans[:count],
        moves / process.action_spans,
    )
    return [
        Score(float(x.mean()), int(trips.sum()), float(e.mean()), float(u.mean()), x.tolist())
        for x, trips, e, u in zip(*(np.split(x, len(variants)) for x in results), strict=True)
    ]


@lru_cache(maxsize=64)
def score_logging_controller(case: FieldCase) -> list[Score]:
    """Return its score on the nominal plant, and then on each of `CHANGED_PLANTS`."""
    return score_variants(case, case.pid_policy, 2, [NOMINAL_PLANT, *CHANGED_PLANTS])


def score_policy(case: FieldCase, policy: Policy, history: int) -> dict[str, float]:
    """Compare a window policy with the logging controller on the same episodes.

    Returns:
        `cost_ratio`, `error_ratio`, `travel_ratio` and `trips` on the nominal plant, and
        `changed_cost_ratio`, a geometric mean, and `changed_trips` on `CHANGED_PLANTS`.
    """
    scores = score_variants(case, policy, history, [NOMINAL_PLANT, *CHANGED_PLANTS])
    baselines = score_logging_controller(case)
    ratios = [x.cost / baseline.cost for x, baseline in zip(scores, baselines, strict=True)]
    return {
        "cost_ratio": ratios[0],
        "error_ratio": scores[0].error / baselines[0].error,
        "travel_ratio": scores[0].travel / baselines[0].travel,
        "trips": scores[0].trips,
        "changed_cost_ratio": float(np.exp(np.log(ratios[1:]).mean())),
        "changed_trips": sum(x.trips for x in scores[1:]),
    }
