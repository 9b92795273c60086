"""Benchmarks of `leeway identify`.

python -m benchmarks.identification coverage --first-seed 14 --seed-count 14
python -m benchmarks.identification halves $LEEWAY_DATA/logs/chemical_plant/loops.parquet
python -m benchmarks.identification sippy PYTHON_WITH_SIPPY
"""

import json
import subprocess
import time
from collections import Counter
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import typer

import leeway
from leeway.data.log import Log
from leeway.plants.field import generate_case
from leeway.studies.markdown import format_table
from leeway.sysid.analysis import LogAnalysis
from leeway.sysid.identification import identify_plant
from leeway.sysid.responses import Response, summarize_responses
from leeway.sysid.transfer_function import compute_step_response

app = typer.Typer(help=__doc__, add_completion=False, pretty_exceptions_enable=False)

# By controller tag, the tag of its measurement. LT_286B is the transmitter that tracks LIC_286.
CHEMICAL_PLANT_LOOPS = {
    **{f"FIC_{x}": f"FT_{x}" for x in (107, 117, 174, 181, 306, 308, 2004)},
    "LIC_201": "LT_201",
    "LIC_286": "LT_286B",
    **{f"PIC_{x}": f"PT_{x}" for x in (269, 278, 303, 305, 306)},
}
_LINEAR_FAMILIES = "self-regulating,dead-time,integrating,inverse-response,2x2"
_QUANTITIES = "gain", "dead_time", "time_constant"

# The simulated plant of the comparison with SIPPY: a first-order lag with dead time, in periods.
_GAIN, _DEAD_TIME, _TIME_CONSTANT = 2.0, 5, 20
_ROW_COUNT, _STEP_RESPONSE_LENGTH = 3000, 120
# SIPPY does not search for these, so it gets the true dead time and, for ARMAX, the true order.
_SIPPY_ORDERS = {"ARX": [20, 20, _DEAD_TIME], "ARMAX": [2, 2, 2, _DEAD_TIME]}


@app.command("coverage")
def report_coverage(
    families: str = _LINEAR_FAMILIES, first_seed: int = 14, seed_count: int = 14
) -> None:
    """Count how often the intervals of identifiable responses hold on simulated plants."""
    counts = Counter[str]()
    for family, seed in product(families.split(","), range(first_seed, first_seed + seed_count)):
        case = generate_case(family, seed)
        log = case.record_log()
        responses = summarize_responses(LogAnalysis(log).plant, log)
        for truth, response in zip(case.true_responses, responses, strict=True):
            counts["responses"] += 1
            counts["identifiable"] += response.identifiable
            if response.identifiable and response.integrating == truth.integrating:
                counts["with the true value of integrating"] += 1
                for name in _QUANTITIES:
                    low, high = getattr(response, f"{name}_interval")
                    counts[f"of those, {name} covered"] += low <= getattr(truth, name) <= high
    print(format_table(["", "count"], [[name, str(count)] for name, count in counts.items()]))


class HalfResult(NamedTuple):
    """The identification of one loop from half of its log."""

    response: Response
    required_sign: int  # Of the gain, for negative feedback.
    has_loop: bool  # A controller was recovered, so the estimator enforced `required_sign`.
    is_rejected_by_sign: bool  # It would be identifiable without that.

    def describe(self) -> str:
        response = self.response
        if not (response.identifiable and response.gain_interval):
            return "rejected by its sign" if self.is_rejected_by_sign else "not identifiable"
        text = "{:.3g} [{:.3g}, {:.3g}]".format(response.gain, *response.gain_interval)
        text += " per s" * response.integrating + " (no PID found)" * (not self.has_loop)
        return text + ", wrong sign" * (response.gain * self.required_sign < 0)


def build_loop_task(tag: str) -> leeway.Task:
    """Return the task of one chemical plant loop, without shutdowns and saturation."""
    return leeway.Task(
        time="time",
        valid="0 < output < 100",
        reward="-abs(measurement - setpoint)",
        observations={"measurement": {"column": CHEMICAL_PLANT_LOOPS[tag]}},
        setpoints={"setpoint": {"column": f"{tag}.SPT"}},
        actions={"output": {"column": tag.replace("IC", "V") + ".OUT", "min": 0, "max": 100}},
    )


def identify_halves(table: pl.DataFrame, task: leeway.Task) -> list[HalfResult]:
    """Identify the single loop of `task` from each half of `table`."""
    results = []
    for half in (table[: len(table) // 2], table[len(table) // 2 :]):
        log = leeway.read_log(half, task)
        analysis = LogAnalysis(log)
        response, loop = summarize_responses(analysis.plant, log)[0], analysis.control_law.loops[0]
        sign = int(np.sign(loop.gain if loop else _estimate_integral_gain(log)))
        is_rejected = bool(
            loop
            and response.gain * sign < 0
            and identify_plant(
                log, [response.output], [], np.zeros((1, 1)), np.zeros(1, bool)
            ).is_identifiable[0, 0]
        )
        results.append(HalfResult(response, sign, loop is not None, is_rejected))
    return results


def compare_gains(first: Response, second: Response) -> bool | None:
    """Return whether the gains' intervals overlap, or None unless both are identifiable."""
    if not (first.identifiable and second.identifiable):
        return None
    lows, highs = np.transpose([first.gain_interval, second.gain_interval])
    return first.integrating == second.integrating and bool(lows.max() <= highs.min())


def _estimate_integral_gain(log: Log) -> float:
    """Return the action's move per unit of a constant control error, by least squares."""
    rows = np.flatnonzero(log.episode_steps > 0)
    errors = np.diff(log.readings.astype(float), axis=1)[:, 0]
    regressors = np.column_stack([errors[rows], errors[rows - 1]])
    return np.linalg.lstsq(regressors, (log.actions - log.applied)[rows, 0])[0].sum()


@app.command("halves")
def report_halves(path: Path) -> None:
    """Compare the gains from the two halves of each loop of the real chemical plant."""
    table, rows = pl.read_parquet(path), []
    for tag in CHEMICAL_PLANT_LOOPS:
        first, second = identify_halves(table, build_loop_task(tag))
        agreement = {True: "yes", False: "no", None: ""}[compare_gains(first[0], second[0])]
        rows.append([tag, first.describe(), second.describe(), agreement])
    print(format_table(["Loop", "Gain, first half", "Gain, second half", "Agree"], rows))


def simulate_loop(is_closed: bool, seed: int) -> Log:
    """Return a log of steps of the valve or of a PI loop's setpoint, under a drifting load."""
    rng, pole = np.random.default_rng(seed), np.exp(-1 / _TIME_CONSTANT)
    steps = rng.uniform(-1, 1, _ROW_COUNT // 100).repeat(100)
    loads = rng.normal(0, 0.02, _ROW_COUNT).cumsum()
    outputs, actions, state, error = rng.normal(0, 0.05, _ROW_COUNT), np.zeros(_ROW_COUNT), 0, 0
    for row in range(_ROW_COUNT):
        outputs[row] += state + loads[row]
        previous_error, error = error, steps[row] - outputs[row]
        move = 0.6 * (error - previous_error + error / _TIME_CONSTANT)
        actions[row] = actions[row - 1] + move if is_closed else steps[row]
        state = pole * state + (1 - pole) * _GAIN * actions[row - _DEAD_TIME]
    task = leeway.Task(
        reward="-abs(level - target)",
        observations={"level": {}},
        setpoints={"target": {}},
        actions={"valve": {"min": -100, "max": 100}},
    )
    columns = {"level": outputs, "target": steps * is_closed, "valve": actions}
    return leeway.read_log(pl.DataFrame(columns), task)


@app.command("sippy")
def compare_with_sippy(python: Path, seed_count: int = 8) -> None:
    """Compare step responses with those of SIPPY, which the interpreter PYTHON can import."""
    times = np.maximum(np.arange(_STEP_RESPONSE_LENGTH) - _DEAD_TIME, 0)
    expected, rows = _GAIN * (1 - np.exp(-times / _TIME_CONSTANT)), []
    for is_closed, method in product((False, True), ("Leeway", *_SIPPY_ORDERS)):
        logs = [simulate_loop(is_closed, seed) for seed in range(seed_count)]
        fits = map(_fit_leeway, logs) if method == "Leeway" else _fit_sippy(python, method, logs)
        responses, seconds = map(np.array, zip(*fits, strict=True))
        errors = np.sqrt(np.square(responses - expected).mean(axis=1)) / _GAIN
        figures = f"{np.median(errors):.1%}", f"{errors.max():.1%}", f"{np.median(seconds):.2f}"
        rows.append(["closed" if is_closed else "open", method, *figures])
    print(format_table(["Loop", "Method", "Median error", "Largest error", "Seconds"], rows))


def _fit_leeway(log: Log) -> tuple[np.ndarray, float]:
    """Return the identified step response, and the processor time in seconds."""
    start = time.process_time()
    parameters = LogAnalysis(log).plant.parameters[0, 0]
    return compute_step_response(parameters, _STEP_RESPONSE_LENGTH), time.process_time() - start


def _fit_sippy(python: Path, method: str, logs: list[Log]) -> list[tuple[list[float], float]]:
    """Return what `_fit_leeway` does for each of `logs`, from one SIPPY process."""
    settings = method, _SIPPY_ORDERS[method], _STEP_RESPONSE_LENGTH
    requests = [[x.readings[:, 0].tolist(), x.actions[:, 0].tolist(), *settings] for x in logs]
    command = [python, Path(__file__).with_name("peers") / "sippy_fit.py"]
    output = subprocess.check_output(command, input=json.dumps(requests), text=True)
    return json.loads(output.splitlines()[-1])


if __name__ == "__main__":
    app()
