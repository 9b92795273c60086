"""Process plants with a constraint or a preview. Each restates the task of another case."""

from dataclasses import replace
from typing import Any

import numpy as np

from leeway.data.task import Task
from leeway.plants.field.building import PREVIEW
from leeway.plants.field.case import FieldCase
from leeway.plants.field.pid import list_loop_names
from leeway.plants.field.reconstructions import build_column_case
from leeway.plants.field.scoring import NOMINAL_PLANT, simulate_variants

_VIOLATION_RATES = 0.01, 0.02, 0.05
_PILOT_SEED, _PILOT_EPISODE_COUNT = 2**31 + 1, 8
_TRAVEL_SHARE = 0.05  # The logging controller's valve travel, as a fraction of its cost.


def build_economic_case(base: FieldCase, seed: int) -> FieldCase:
    """Return the plant of `base` with a reward of costs alone, and a limit on every output.

    Each limit is on the side that saves most. The logging controller violates it at half of the
    permitted rate, so the saving is its distance from the limit.
    """
    rng, process = np.random.default_rng([seed, *b"economic"]), base.process
    task, count = process.task, process.loop_count
    pilot = simulate_variants(
        base, base.pid_policy, 2, [NOMINAL_PLANT], _PILOT_EPISODE_COUNT, _PILOT_SEED
    )
    prices = rng.uniform(0.5, 2, count) / process.action_spans
    gains = np.array([[x.gain for x in row[:count]] for row in process.dynamics.linearize()])
    is_lower_limit = np.linalg.solve(gains.T, prices * process.action_spans) > 0
    mean_cost = prices @ (pilot.applied.mean(axis=(0, 1)) - task.low)
    travels = abs(np.diff(pilot.applied, axis=1)).mean(axis=(0, 1))
    terms, constraints = [], {}
    for i, (measurement, _, action) in enumerate(list_loop_names(task)):
        move_weight = _TRAVEL_SHARE * mean_cost / count / travels[i]
        terms.append(f"{prices[i]:.2g} * ({action} - {task.low[i]:g})")
        terms.append(f"{move_weight:.2g} * abs(change({action}))")
        rate = float(rng.choice(_VIOLATION_RATES))
        limit = np.quantile(pilot.readings[..., i], rate / 2 if is_lower_limit[i] else 1 - rate / 2)
        rule = f"{measurement} {'>=' if is_lower_limit[i] else '<='} {limit:.5g}"
        constraints[f"{measurement}_limit"] = {"rule": rule, "max_violation_rate": rate}
    keys = {"reward": "-" + " - ".join(terms), "constraints": constraints, "failure": None}
    return _restate_task(base, "economic", seed, keys)


def build_purity_case(seed: int) -> FieldCase:
    """Return the column with a constraint on its top purity, in place of the reward's penalty."""
    reward = "-abs(top - top_sp) - abs(bottom - bottom_sp) - abs(change(reflux))"
    keys = {
        "reward": f"{reward} - abs(change(steam))",
        "constraints": {"purity": {"rule": "top >= 95.9", "max_violation_rate": 0.01}},
    }
    return _restate_task(build_column_case(seed), "purity", seed, keys)


def build_preview_case(base: FieldCase, seed: int) -> FieldCase:
    """Return the plant and the task of `base`, with setpoints that are known in advance."""
    setpoints = {
        name: spec.model_dump() | {"preview": PREVIEW} for name, spec in base.task.setpoints.items()
    }
    return _restate_task(base, "preview", seed, {"setpoints": setpoints})


def _restate_task(base: FieldCase, family: str, seed: int, keys: dict[str, Any]) -> FieldCase:
    task = Task.model_validate(base.task.model_dump() | keys)
    return replace(base, family=family, seed=seed, process=replace(base.process, task=task))
