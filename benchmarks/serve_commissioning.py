"""Commissions a simulated plant over OPC UA, from a steady loop to control, and then changes it.

python -m benchmarks.serve_commissioning DIRECTORY --periods 100000
"""

import asyncio
import json
from contextlib import AbstractAsyncContextManager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import leeway
from benchmarks.serve_rig import ObservedServer, Rig, build_table, run_service, write_config
from leeway.serving.plant_configs import format_plant_files
from leeway.serving.simulated_plant import SimulatedPlant

PLANT = "exchanger:steady"
CHANGE = "steam", -0.3  # The sweep, and its value.
_STEADY_PERIODS, _SHADOW_PERIODS = 1000, 200
_MAX_PERIODS = 100_000  # Of the plan, and of the trials.
_MAX_DETECTION_PERIODS = 5000
_FLUSH_INTERVAL = 5000  # The plant's seconds.


@dataclass(frozen=True)
class Commissioning:
    """Costs are the plant's own, per period. Both are under the same disturbances and noise."""

    plan_periods: int
    verdict: str | None
    shadow_write_count: int
    shadow_difference: float  # At dial 0, over the size of the plant's own move.
    trial_count: int
    trial_periods: int
    dial: float | None
    control_periods: int
    active_periods: int
    pi_cost: float
    cost: float
    false_alarm_periods: int  # In which the monitor said to retrain, on the unchanged plant.
    max_error_ratio: float
    detection_periods: int | None = None  # From the change until it said so.
    reasons: tuple[str, ...] = ()


async def commission_plant(
    server: ObservedServer, directory: Path, period_count: int, budget: int | None = None
) -> Commissioning:
    """Run every step, each on the files that the earlier ones wrote.

    Args:
        server: Serves `PLANT`.
        directory: Takes the task, the plan, the run and the recording.
        period_count: The periods in control before the plant changes.
        budget: The most trials. None selects the autopilot's default.
    """
    task_text = format_plant_files(server.plant.task, server.endpoint)["task.toml"]
    (directory / "task.toml").write_text(task_text)
    recording, run = directory / "recordings/plant", directory / "run"

    def start(step: str, **keys: float) -> AbstractAsyncContextManager[Rig]:
        config = write_config(directory, build_table(server, step, **keys))
        return run_service(server, config, _FLUSH_INTERVAL)

    async with start("record") as rig:
        await rig.step(_STEADY_PERIODS)
    plan = leeway.excite(recording, out=directory / "plan.csv")
    await server.advance()
    async with start("excite") as rig:
        await rig.step_until(lambda: rig.loop.is_done, _MAX_PERIODS)
    verdict = leeway.train(recording, out=run).verdict
    await server.advance()
    server.writes = []
    async with start("shadow", dial=0.0) as rig:
        await rig.step(_SHADOW_PERIODS)
        (shadow,) = rig.loop.get_status().shadow or []
    shadow_write_count = len(server.writes)
    leeway.tune(run, budget=budget)
    await server.advance()
    async with start("trial") as rig:
        await rig.step_until(lambda: rig.loop.is_done, _MAX_PERIODS)
        trial_count, trial_periods = len(rig.loop.get_trials()), rig.loop.get_status().periods

    await server.reset(SimulatedPlant(PLANT, seed=1))
    twin = SimulatedPlant(PLANT, seed=1)  # Stays under its PI loop.
    figures = np.zeros((period_count, 4))
    async with start("control") as rig:
        for row in figures:
            await rig.step()
            twin.advance()
            server.writes.clear()
            monitor = rig.loop.get_status().monitor
            assert monitor is not None
            error_ratio = monitor.prediction_error_ratio or 0
            row[:] = -twin.reward, -server.plant.reward, monitor.retrain, error_ratio
        pi_costs, costs, alarms, error_ratios = figures.T
        result = Commissioning(
            plan_periods=plan.rows,
            verdict=verdict,
            shadow_write_count=shadow_write_count,
            shadow_difference=shadow.rms_difference / shadow.rms_plant_move,
            trial_count=trial_count,
            trial_periods=trial_periods,
            dial=rig.loop.get_status().dial,
            control_periods=period_count,
            active_periods=rig.loop.state_counts["active"],
            pi_cost=float(pi_costs.mean()),
            cost=float(costs.mean()),
            false_alarm_periods=int(alarms.sum()),
            max_error_ratio=float(error_ratios.max()),
        )
        server.plant.change_plant(*CHANGE)
        for index in range(_MAX_DETECTION_PERIODS):
            await rig.step()
            if (monitor := rig.loop.get_status().monitor) and monitor.retrain:
                return replace(result, detection_periods=index + 1, reasons=(*monitor.reasons,))
    return result


def main(
    directory: Annotated[Path, typer.Argument(description="A new directory for the files.")],
    periods: Annotated[int, typer.Option(description="In control, before the change.")] = 100_000,
) -> None:
    async def run_steps() -> Commissioning:
        async with ObservedServer(SimulatedPlant(PLANT)) as server:
            return await commission_plant(server, directory, periods)

    directory.mkdir(parents=True)
    print(json.dumps(asdict(asyncio.run(run_steps())), indent=1))


if __name__ == "__main__":
    typer.run(main)
