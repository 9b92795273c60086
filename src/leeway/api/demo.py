"""`leeway.demo`: an end-to-end example on the quadruple-tank process."""

from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import numpy as np
import polars as pl

from leeway.api.evaluate import evaluate
from leeway.api.excite import excite
from leeway.api.report import report
from leeway.api.train import Run, train
from leeway.api.tune import tune
from leeway.data.task import Task
from leeway.data.window import Window
from leeway.errors import InputError
from leeway.evaluation.store import save_evaluation
from leeway.files import StrPath, write_atomically
from leeway.plants.registry import load_plant
from leeway.runs.directory import RunDirectory
from leeway.training.loop import ProgressCallback

_PLANT, _LOGGED_POLICY = "tanks:loaded", "pi"
_STEADY_ROW_COUNT = 2880  # Four hours.
# Buffer tanks can afford this, and two coupled loops under frequent loads need it.
_MAX_ERROR_INCREASE = 1
_START_TIME = np.datetime64("2025-03-03T06:00", "ms")
_SWEEP, _WORN_SWEEP_VALUE = "pump-gain", -0.3
_EPISODE_COUNT = 30


@dataclass(frozen=True)
class Costs:
    """The mean episode cost of the behavior policy and of the trained controller."""

    logged: float
    controller: float


@dataclass(frozen=True)
class PlantTest:
    """The test that `excite` planned from the steady log."""

    duration: float  # Seconds.
    expected_error_increase: float | None


@dataclass(frozen=True)
class Demo:
    steady_run: Run  # From the steady log alone.
    test: PlantTest
    run: Run
    dial: float  # As tuned on the nominal plant.
    nominal: Costs
    worn: Costs


def demo(
    out: StrPath = "leeway-demo", on_progress: ProgressCallback = lambda stage, done, planned: None
) -> Demo:
    """Take a simulated quadruple tank from a steady log, through a test, to a tuned controller."""
    directory = Path(out)
    test, task = _write_inputs(directory), directory / "task.toml"
    steady_run = train(
        directory / "steady.csv", task=task, out=directory / "steady-run", on_progress=on_progress
    )
    run = train(
        directory / "plant.csv",
        task=task,
        simulator=directory / "simulator.py",
        out=directory / "run",
        on_progress=on_progress,
    )
    dial = tune(run, plant=_PLANT).dial
    logged, controller = (
        evaluate(policy, plant=_PLANT, sweep=_SWEEP, dial=dial, episodes=_EPISODE_COUNT)
        for policy in (_LOGGED_POLICY, run)
    )
    save_evaluation(RunDirectory(run.path).evaluations, "PI loop", logged)
    report(run)
    costs = {
        logged_point.value: Costs(-logged_point.mean_return, -controller_point.mean_return)
        for logged_point, controller_point in zip(logged.points, controller.points, strict=True)
    }
    return Demo(steady_run, test, run, dial, costs[0], costs[_WORN_SWEEP_VALUE])


def _write_inputs(output_directory: Path) -> PlantTest:
    """Record the steady log, plan the test, record that too, and write the tutorial's files."""
    resources = files("leeway.plants.demo")
    contents = {name: (resources / name).read_bytes() for name in ("task.toml", "simulator.py")}
    _require_unchanged(output_directory, contents)
    task = Task.load(str(resources / "task.toml"))
    historian = _Historian(task)
    historian.record_rows(np.zeros((_STEADY_ROW_COUNT, len(task.setpoints))))
    contents["steady.csv"] = historian.format_csv()
    table = pl.read_csv(contents["steady.csv"])
    answer = excite(table, task=task, max_error_increase=_MAX_ERROR_INCREASE)
    assert answer.plan is not None and answer.plan.names == (*task.setpoints,)
    historian.record_rows(answer.plan.offsets)
    contents |= {"plan.csv": answer.plan.format_csv(), "plant.csv": historian.format_csv()}
    _require_unchanged(output_directory, contents)
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, content in contents.items():
        write_atomically(output_directory / name, content)
    return PlantTest(answer.duration, answer.expected_error_increase)


def _require_unchanged(output_directory: Path, contents: dict[str, bytes]) -> None:
    for name, content in contents.items():
        if (path := output_directory / name).exists() and path.read_bytes() != content:
            raise InputError(f"{path} differs from the demo's file. Give --out a new directory.")


class _Historian:
    """Records one continuous episode under PI control."""

    def __init__(self, task: Task) -> None:
        self._task, self._plant = task, load_plant(_PLANT)
        self._env = self._plant.reset(None, np.zeros(1), np.random.default_rng(0))
        self._readings = self._env.first_readings[0]
        resting_actions = np.broadcast_to(self._plant.resting_action, len(task.actions))
        self._rows = [np.r_[self._readings, resting_actions]]  # The first is not exported.

    def record_rows(self, offsets: np.ndarray) -> None:
        """Run one period for each row of `offsets`, [periods, setpoints]."""
        policy = self._plant.policies[_LOGGED_POLICY]
        for offset in np.pad(offsets, ((0, 0), (self._task.measurement_count, 0))):
            previous, applied = np.split(self._rows[-1], [len(offset)])
            readings = self._readings + offset
            window = Window(np.array([[previous, readings]]), np.array([[applied, applied]]))
            actions = policy(window, None)
            self._rows.append(np.concatenate([readings, actions[0]]))
            self._readings = self._env.step(np.zeros(1, int), actions).readings[0]

    def format_csv(self) -> bytes:
        """Return every row so far, as a process historian's CSV export."""
        task, period = self._task, np.timedelta64(int(self._plant.task.period or 1), "s")
        columns = [str(spec.column) for spec in (task.signals | task.actions).values()]
        table = pl.DataFrame(np.array(self._rows[1:]), columns, orient="row")
        times = pl.Series(str(task.time), _START_TIME + np.arange(len(table)) * period)
        table = table.insert_column(0, times)
        return table.write_csv(float_precision=3, datetime_format="%Y-%m-%d %H:%M:%S").encode()
