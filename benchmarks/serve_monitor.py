"""When the service's monitor says to retrain, on an unchanged and on changed simulated plants.

python -m benchmarks.serve_monitor RUN --plant exchanger:steady --periods 100000

The controller, the plant and the monitor run without OPC UA, so that it takes a minute.
"""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from leeway.data.window import Window
from leeway.plants.base import Plant
from leeway.plants.registry import load_plant
from leeway.runtime.controller import STATUSES
from leeway.serving.deployment import Deployment
from leeway.serving.monitor import Monitor
from leeway.serving.status import Row
from leeway.studies.markdown import format_table

_UNCHANGED_EPISODE_COUNT = 2
_CHANGED_PERIODS = 3000


def monitor_episodes(
    deployment: Deployment, plant: Plant, sweep: str | None, values: list[float], period_count: int
) -> list[list[str]]:
    """Return a table row for each of `values`, from one episode at the run's dial."""
    controller, (dial, _) = deployment.controller, deployment.select_dial()
    env = plant.reset(sweep, np.array(values, float), np.random.default_rng(1))
    actions = np.full((len(values), len(controller.actions)), plant.resting_action)
    window, state = Window.from_initial_row(env.first_readings, actions, controller.history), None
    monitors = [Monitor(deployment.task, deployment.assessment) for _ in values]
    alarms = np.zeros((len(values), period_count), bool)
    for period in range(period_count):
        actions, statuses, state = controller.step_batch(*window, dial, state)
        rows = np.hstack([window.readings[:, -1], window.applied[:, -1]]).tolist()
        for index, monitor in enumerate(monitors):
            status = STATUSES[int(statuses[index])]
            monitor.add_row(Row(period, rows[index], None, dial, "active", status), True)
            alarms[index, period] = monitor.status.retrain
        window = window.append_row(env.step(np.arange(len(values)), actions).readings, actions)
    return [
        [
            f"{sweep} {value:+g}" if sweep else "unchanged",
            str(period_count),
            str(episode.argmax() + 1) if episode.any() else "never",
            f"{monitor.status.prediction_error_ratio or np.nan:.2f}",
            f"{monitor.status.response_change or np.nan:+.2f}",
            " ".join(monitor.status.reasons),
        ]
        for value, episode, monitor in zip(values, alarms, monitors, strict=True)
    ]


def main(
    run: Annotated[Path, typer.Argument(description="A run of that plant.", exists=True)],
    plant: Annotated[str, typer.Option(description="A built-in plant.")] = "exchanger:steady",
    periods: Annotated[int, typer.Option(description="On the unchanged plant.")] = 100_000,
) -> None:
    deployment, loaded = Deployment.load(run), load_plant(plant)
    rows = monitor_episodes(deployment, loaded, None, [0] * _UNCHANGED_EPISODE_COUNT, periods)
    for sweep in loaded.sweeps:
        values = loaded.get_sweep_values(sweep)
        extremes = [value for value in (min(values), max(values)) if value]
        rows += monitor_episodes(deployment, loaded, sweep, extremes, _CHANGED_PERIODS)
    header = "Plant", "Periods", "First advice", "Error ratio", "Response change", "Last reasons"
    print(format_table([*header], rows))


if __name__ == "__main__":
    typer.run(main)
