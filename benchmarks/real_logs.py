"""What the default method makes of real logs.

python -m benchmarks.real_logs verdicts $LEEWAY_DATA/logs benchmarks/results/real-logs.jsonl
python -m benchmarks.real_logs cascaded-tanks $LEEWAY_DATA/logs/cascaded_tanks/dataBenchmark.csv
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import typer

import leeway
from benchmarks.excitation_real import list_loops
from leeway.data.log import Log
from leeway.data.window import Window
from leeway.methods.leeway import neural
from leeway.methods.leeway.method import LEEWAY
from leeway.methods.leeway.settings import LeewaySettings
from leeway.models.base import StepInputs
from leeway.models.residual import ResidualDynamics, build_dynamics_config
from leeway.runs.assessment import Assessment
from leeway.runs.directory import RunDirectory
from leeway.sysid.analysis import LogAnalysis
from leeway.sysid.transfer_function import compute_step_response
from leeway.training.loop import run_stages

_TANKS_TASK = Path(__file__).parents[1] / "examples" / "cascaded_tanks.toml"

app = typer.Typer(help=__doc__, add_completion=False, pretty_exceptions_enable=False)


def _train_default(log: Log) -> dict[str, Any]:
    with TemporaryDirectory() as output_directory:
        run = leeway.train(log, out=output_directory)
        verdict = Assessment.read(RunDirectory(run.path).assessment).verdict
    assert verdict is not None
    gains = {x.dial: x.model_dump() for x in verdict.gains}
    return {
        "verdict": verdict.word,
        "recommended_dial": verdict.recommended_dial,
        "improvement": gains.get(verdict.recommended_dial),
        "reasons": verdict.reasons,
    }


@app.command("verdicts")
def record_verdicts(directory: Path, results_path: Path) -> None:
    """Train on each real loop under DIRECTORY that RESULTS_PATH lacks, and append its verdict."""
    results_path.touch()
    finished = {json.loads(line)["log"] for line in results_path.read_text().splitlines()}
    for name, source, task in list_loops(directory):
        if name not in finished:
            log = leeway.read_log(source, task)
            result = {"log": name, "rows": len(log)} | _train_default(log)
            with results_path.open("a") as file:
                file.write(json.dumps(result) + "\n")


def _simulate_identified(analysis: LogAnalysis, actions: np.ndarray) -> np.ndarray:
    """Return the output under `actions`, from rest at the training log's mean action."""
    log, model = analysis.log, analysis.best_plant
    response = np.diff(compute_step_response(model.parameters[0, 0], len(actions)), prepend=0)
    logged, tested = (
        model.action_characteristic.apply(x.reshape(-1, 1))[:, 0] for x in (log.actions, actions)
    )
    fitted, predicted = (
        np.convolve(x - logged.mean(), response)[: len(x)] for x in (logged, tested)
    )
    offset = model.output_characteristic.apply(log.readings[:, :1]).mean() - fitted.mean()
    return model.output_characteristic.invert().apply((predicted + offset)[:, None])[:, 0]


def _simulate_neural(analysis: LogAnalysis, actions: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    """Return the ensemble's mean output under `actions`, from the first window of `outputs`."""
    log = analysis.log
    settings = LEEWAY.resolve_settings("fast", log.task, {"dynamics": "neural"}, analysis)
    assert isinstance(settings, LeewaySettings)
    problem, history = neural.build_problem(settings, analysis, None), settings.history
    config = build_dynamics_config(settings, problem.features, None, settings.pretrain_budget)
    data, normalizer = problem.build_dataset(), problem.normalizer
    states, _ = run_stages([config.build_stage()], data, 0, "float32", lambda *_: None)
    model = ResidualDynamics.from_stages(config, problem.features, states, data)

    def step_model(state: jax.Array, action: jax.Array) -> tuple[jax.Array, jax.Array]:
        action = normalizer.normalize_action(action[None, None])
        readings = normalizer.get_latest_readings(state, len(log.task.signals))
        inputs = StepInputs(state, action, readings)
        output = model.predict_step(None, inputs, normalizer)[1].mean(axis=0)[0, 0]
        return normalizer.advance_state(state, readings.at[0, 0].set(output), action), output

    readings = jnp.asarray(log.readings[:history]).at[:, 0].set(outputs[:history])
    applied = jnp.asarray(np.r_[actions[0], actions[: history - 1]])
    state = normalizer.encode_window(Window(readings[None], applied[None, :, None]))
    _, predicted = jax.lax.scan(step_model, state, jnp.asarray(actions[history - 1 : -1]))
    return np.r_[
        outputs[:history], predicted * normalizer.reading_std[0] + normalizer.reading_mean[0]
    ]


@app.command("cascaded-tanks")
def report_cascaded_tanks(path: Path) -> None:
    """Print each model's root mean square error in a free simulation of the test rows, in volts."""
    analysis = LogAnalysis(leeway.read_log(path, _TANKS_TASK))
    actions, outputs = np.genfromtxt(path, delimiter=",", skip_header=1, usecols=(1, 3)).T
    for name, predicted in {
        "identified": _simulate_identified(analysis, actions),
        "neural": _simulate_neural(analysis, actions, outputs),
    }.items():
        print(f"{name}: {np.sqrt(np.square(predicted - outputs).mean()):.2f}")


if __name__ == "__main__":
    app()
