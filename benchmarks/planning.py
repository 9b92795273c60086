"""True costs and violation rates on the field plants with constraints, previews or stages.

python -m benchmarks.planning run RESULTS.jsonl building:3000 economic:3001 --methods leeway,mpc
python -m benchmarks.planning summary RESULTS.jsonl
"""

import json
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import numpy as np
import typer

import leeway
from benchmarks.peers import building_controllers
from leeway.data.log import Log
from leeway.data.preview import get_logged_previews
from leeway.data.window import Window, get_preview
from leeway.errors import InputError, require_known
from leeway.plants.base import Policy
from leeway.plants.field import CHANGED_PLANTS, CONSTRAINED_FAMILIES, FieldCase, generate_case
from leeway.plants.field.generation import generate_base_case
from leeway.plants.field.scoring import (
    EPISODE_COUNT,
    NOMINAL_PLANT,
    Variant,
    compute_violation_rates,
    evaluate_trajectory,
    simulate_variants,
)
from leeway.runtime.controller import Controller
from leeway.studies.markdown import format_table

type Result = dict[str, Any]

PLAIN = "plain"  # After a method and @: on the same plant, with a task that has none of the keys.
_VARIANTS = NOMINAL_PLANT, *CHANGED_PLANTS
# Each reference is scored with the cheapest of these that meets the rates on the nominal plant.
_PREHEAT_HOURS, _MPC_BACKOFFS = (2, 4, 6, 8, 10, 12), (0.2, 0.25, 0.3)
_TIMED_CALL_COUNT, _TIMED_ROUND_COUNT = 500, 7

app = typer.Typer(help=__doc__, add_completion=False, pretty_exceptions_enable=False)


def _score_policy(
    case: FieldCase, policy: Policy, history: int, variants: tuple[Variant, ...]
) -> Result:
    """Return each variant's cost, each one's violation rates, and the least dwell in periods."""
    task, trajectory = case.task, simulate_variants(case, policy, history, variants)
    rates = compute_violation_rates(task, trajectory)
    result: Result = {
        "costs": evaluate_trajectory(task, trajectory)[0].reshape(len(variants), -1).tolist(),
        "violation_rates": np.mean(np.split(rates, len(variants)), axis=1).tolist(),
        "permitted_rates": [x.max_violation_rate for x in task.constraints.values()],
    }
    if task.discrete_actions:
        stages = trajectory.applied[..., 0]
        dwells = np.concatenate([np.diff(np.flatnonzero(np.diff(x))) for x in stages])
        result |= {"values": np.unique(stages).tolist(), "min_dwell": int(dwells.min())}
    return result


def _score_reference(
    case: FieldCase, build_policy: Callable[[np.ndarray], Policy], parameters: tuple[float, ...]
) -> Result:
    policy = build_policy(np.repeat(parameters, EPISODE_COUNT))
    variants = (NOMINAL_PLANT,) * len(parameters)
    result = _score_policy(case, policy, building_controllers.HISTORY, variants)
    is_violated = np.greater(result["violation_rates"], result["permitted_rates"]).any(axis=1)
    index = np.lexsort([np.mean(result["costs"], axis=1), is_violated])[0]
    best = {key: [result[key][index]] for key in ("costs", "violation_rates")}
    return result | best | {"parameter": parameters[index]}


def _time_action(controller: Controller, log: Log) -> float:
    """Return the microseconds of processor time in `Controller.act`, the least of a few rounds."""
    rows, calls = np.arange(_TIMED_CALL_COUNT), []
    for row, preview in zip(rows, get_logged_previews(log, rows), strict=True):
        values = [*log.readings[row].tolist(), *log.applied[row].tolist()]
        readings = dict(zip([*controller.signals, *controller.actions], values, strict=True))
        ends = np.cumsum([*controller.previews.values()], dtype=int)
        for name, future in zip(controller.previews, np.split(preview, ends), strict=False):
            readings[name] = np.insert(future, 0, readings[name])
        calls.append(readings)
    seconds = []
    for _ in range(_TIMED_ROUND_COUNT):
        start_time = time.thread_time()
        for readings in calls:
            controller.act(readings, 1.0, timestamp=0.0)
        seconds.append(time.thread_time() - start_time)
    return 1e6 * min(seconds) / _TIMED_CALL_COUNT


def _train_and_score(case: FieldCase, method: str) -> Result:
    """Score the recommended dial. Where there is none, that is dial 0."""
    name, _, variant = method.partition("@")
    trained_case = case
    if variant == PLAIN:
        is_column = case.family == "purity"
        base = generate_case("column", case.seed) if is_column else generate_base_case(case.seed)
        trained_case = replace(base, family=case.family)  # The name seeds the log.
    log = trained_case.record_log()
    with TemporaryDirectory() as directory:
        start_time = time.process_time()
        try:
            run = leeway.train(log, out=Path(directory) / "run", method=name)
        except InputError as error:  # A refused log leaves the logging controller in service.
            return run_case(case, "logged") | {"refusal": str(error)}
        seconds, controller = time.process_time() - start_time, Controller(run.controller)
    states, statuses = None, []

    def compute_actions(window: Window, rng: np.random.Generator | None) -> np.ndarray:
        nonlocal states
        dial, preview = run.recommended_dial or 0, get_preview(window)
        actions, status, states = controller.step_batch(*window, dial, states, preview)
        statuses.append(status[:EPISODE_COUNT] != 0)
        return actions

    return _score_policy(case, compute_actions, controller.history, _VARIANTS) | {
        "verdict": run.verdict,
        "recommended_dial": run.recommended_dial,
        "reasons": run.reasons,
        "guarded_fraction": float(np.mean(statuses)),
        "training_seconds": seconds,
        "action_microseconds": _time_action(controller, log),
    }


def run_case(case: FieldCase, method: str) -> Result:
    match method:
        case "logged":
            return _score_policy(case, case.pid_policy, 2, _VARIANTS)
        case "preheating-rule":
            build_rule = building_controllers.build_preheating_rule
            return _score_reference(case, build_rule, _PREHEAT_HOURS)
        case "true-model-mpc":
            return _score_reference(
                case, lambda x: building_controllers.TrueModelMPC(case, x), _MPC_BACKOFFS
            )
        case "foresight":
            return {"costs": [[building_controllers.compute_foresight_cost(case)]]}
    return _train_and_score(case, method)


def _read_results(path: Path) -> dict[tuple[str, str], Result]:
    return {(x["case"], x["method"]): x for x in map(json.loads, path.read_text().splitlines())}


@app.command("run")
def run_benchmark(
    results_path: Annotated[Path, typer.Argument(help="Lines already in it are not run again.")],
    cases: Annotated[list[str], typer.Argument(help="Each is FAMILY:SEED.")],
    methods: Annotated[
        str, typer.Option(help=f"With commas. A name may end in @{PLAIN}, except on a building.")
    ] = "leeway,mpc",
) -> None:
    """Append one JSON line for each case and method, and for the case's references."""
    results_path.touch()
    finished = _read_results(results_path)
    for name in cases:
        family, _, seed = name.partition(":")
        require_known("family", [family], CONSTRAINED_FAMILIES)
        case = generate_case(family, int(seed))
        references = ["preheating-rule", "true-model-mpc", "foresight"] * (family == "building")
        for method in ["logged", *references, *filter(None, methods.split(","))]:
            if (name, method) not in finished:
                result = {"case": name, "method": method} | run_case(case, method)
                with results_path.open("a") as file:
                    print(json.dumps(result), file=file)


@app.command("summary")
def print_summary(results_path: Path) -> None:
    """Print costs relative to the logged controller's, and rates relative to the permitted ones."""
    results, rows = _read_results(results_path), []
    for (name, method), result in sorted(results.items(), key=lambda item: item[0][0]):
        costs, logged = (np.array(x["costs"]) for x in (result, results[name, "logged"]))
        ratios = costs.mean(axis=1) / logged.mean(axis=1)[: len(costs)]
        row = [name, method, f"{ratios[0]:.3f}", *[""] * 6]
        if len(costs) > 1:
            row[3] = f"{np.exp(np.log(ratios[1:]).mean()):.3f}"
        if result.get("permitted_rates"):
            rates = np.divide(result["violation_rates"], result["permitted_rates"])
            row[4:6] = (f"{x.max():.2f}" if x.size else "" for x in (rates[0], rates[1:]))
        if "verdict" in result:
            row[6] = f"{result['verdict']}, {result['recommended_dial']}"
            row[7:] = (f"{result[x]:.0f}" for x in ("training_seconds", "action_microseconds"))
        elif "refusal" in result:
            row[6] = "refused"
        rows.append(row)
    header = ["Case", "Controller", "Cost", "Changed", "Rate", "Changed, worst", "Verdict, dial"]
    print(format_table([*header, "Training, s", "Action, µs"], rows))


if __name__ == "__main__":
    app()
