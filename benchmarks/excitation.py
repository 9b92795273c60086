"""What the plan of `leeway excite` costs and gains, on simulated plants with constant setpoints.

python -m benchmarks.excitation run RESULTS.jsonl --first-seed 2000 --case-count 4
python -m benchmarks.excitation summary RESULTS.jsonl
"""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import numpy as np
import typer

import leeway
from leeway.data.log import Log
from leeway.data.plan import ExcitationPlan
from leeway.data.window import Window
from leeway.plants.base import Policy
from leeway.plants.field import FieldCase, generate_case, score_variants
from leeway.plants.field.case import ManualOperation
from leeway.plants.field.dynamics import Perturbation
from leeway.plants.field.families import (
    LOG_ROW_COUNT,
    compute_response_time,
    draw_linear_process,
)
from leeway.plants.field.scenario import RandomSignal
from leeway.plants.field.scoring import (
    EPISODE_COUNT,
    NOMINAL_PLANT,
    compute_violation_rates,
    evaluate_trajectory,
)
from leeway.plants.field.simulation import Simulation, Trajectory, run_policies
from leeway.studies.markdown import format_table

type Result = dict[str, Any]

_FAMILIES = "self-regulating,dead-time,integrating,inverse-response,underdamped,2x2"
_WARMUP_LENGTH = 1000  # Periods before a test, in which the loads leave their resting values.
_TEST_EPISODE_COUNT = 32
_TEST_STREAM = 3  # Of a case's random streams.
_RICH_STEP_COUNT = 50  # Setpoint steps in the richly excited log: the field benchmark's most.
_RESPONSE_TIMES_PER_SETTLING_TIME = 3
_CONSTRAINT_QUANTILE = 0.99
_MIN_GAIN, _MAX_COST_FACTOR = 0.1, 1.15
_DIALS = 0.5, 1.0  # At which a possible gain is looked for, besides the recommended one.

app = typer.Typer(description=__doc__, add_completion=False, pretty_exceptions_enable=False)


@dataclass(frozen=True, eq=False)
class _FixedSignal(RandomSignal):
    values: Any = None  # [periods, columns]

    def sample_values(
        self, shape: tuple[int, int, int], rng: np.random.Generator, has_initial_step: bool
    ) -> np.ndarray:
        return np.broadcast_to(self.values[:, None], shape)


@dataclass(frozen=True, eq=False)
class _TestedCase(FieldCase):
    action_offsets: Any = None  # [periods, actions]

    @property
    def pid_policy(self) -> Policy:
        """The logging controller plus the offsets, for one run."""
        policy = FieldCase.pid_policy.func(self)
        moves = iter(np.diff(self.action_offsets, axis=0, prepend=0))
        return lambda window, rng: policy(window, rng) + next(moves)


def list_steady_cases(family: str, first_seed: int) -> Iterator[FieldCase]:
    """Yield the cases of a linear family whose setpoints never move, by increasing seed."""
    for seed in count(first_seed):
        process = draw_linear_process(family, np.random.default_rng([seed, *family.encode()]))
        if not process.conditions.setpoints.step_rate:
            case = generate_case(family, seed)
            assert not case.description["expected_setpoint_moves"]
            yield case


def _replace_setpoints(case: FieldCase, setpoints: RandomSignal) -> FieldCase:
    conditions = replace(case.process.conditions, setpoints=setpoints)
    return replace(case, process=replace(case.process, conditions=conditions))


def _apply_plan(case: FieldCase, plan: ExcitationPlan) -> FieldCase:
    """Return the case whose runs have a warm-up, and then follow `plan` in automatic mode."""
    names = [*case.task.setpoints, *case.task.actions]
    offsets = np.zeros((_WARMUP_LENGTH + len(plan) + 1, len(names)))
    offsets[_WARMUP_LENGTH:-1, [*map(names.index, plan.names)]] = plan.offsets
    setpoints, actions = np.hsplit(offsets, 2)
    spans = case.process.measurement_spans[: case.process.loop_count]
    tested = _replace_setpoints(case, _FixedSignal(values=setpoints / spans))
    return _TestedCase(
        case.family,
        case.seed,
        tested.process,
        case.true_loops,
        case.episode_length,
        case.historian,
        ManualOperation(),
        action_offsets=actions,
    )


def record_test(case: FieldCase, plan: ExcitationPlan, seed: int) -> Log:
    """Return the historian's log of the periods in which `plan` is followed."""
    log = _apply_plan(case, plan).record_log(_WARMUP_LENGTH + len(plan), seed)
    return log.filter_rows(np.arange(len(log)) >= _WARMUP_LENGTH)


def _simulate_test(case: FieldCase, plan: ExcitationPlan) -> Trajectory:
    case, length = _apply_plan(case, plan), _WARMUP_LENGTH + len(plan)
    process, episodes = case.process, np.arange(_TEST_EPISODE_COUNT)
    scenario = process.conditions.sample_scenario(
        length, len(episodes), process.loop_count, case.create_generator(_TEST_STREAM), True
    )
    perturbation = Perturbation.from_sweeps([None] * len(episodes), [0] * len(episodes))
    simulation = Simulation(process, scenario, perturbation, episodes)
    trajectory = run_policies(simulation, [(case.pid_policy, length)], history=2)
    return Trajectory(*(x[:, _WARMUP_LENGTH:] for x in trajectory))


def measure_test(case: FieldCase, plan: ExcitationPlan) -> Result:
    """Compare the same episodes without the plan and with it."""
    loop_count, task = case.process.loop_count, case.task
    runs = [_simulate_test(case, x) for x in (replace(plan, offsets=0 * plan.offsets), plan)]
    setpoints = case.process.resting_measurements[:loop_count]
    errors = [abs(x.readings[..., :loop_count] - setpoints).mean(axis=(0, 1)) for x in runs]
    return {
        "error_increases": (errors[1] / errors[0] - 1).tolist(),
        "trips": [int(evaluate_trajectory(task, x)[1].sum()) for x in runs],
        "violation_rates": [float(compute_violation_rates(task, x).sum(1).mean()) for x in runs],
    }


def _measure_constrained_test(case: FieldCase, log: Log) -> Result:
    """Plan a test under an upper limit that the first loop's logged measurement often reaches."""
    limit = np.quantile(log.readings[:, 0], _CONSTRAINT_QUANTILE)
    rule = {"rule": f"{next(iter(case.task.observations))} <= {limit:.7g}"}
    task = leeway.Task.model_validate(case.task.model_dump() | {"constraints": {"limit": rule}})
    result = leeway.excite(replace(log, task=task))
    case = replace(case, process=replace(case.process, task=task))
    return {"rows": result.rows} | (measure_test(case, result.plan) if result.plan else {})


def _train_and_score(case: FieldCase, logs: list[Log], method: str, report: bool = True) -> Result:
    """Return the verdict, and true costs over the logging controller's at constant setpoints."""
    with TemporaryDirectory() as directory:
        try:
            run = leeway.train(logs, out=directory, method=method, report=report)
        except leeway.InputError as error:
            return {"verdict": None, "cost_ratio": 1, "best_cost_ratio": 1, "reason": str(error)}
        controller = leeway.Controller(run)
    dials = [run.recommended_dial or 0, *_DIALS]
    states = None

    def compute_actions(window: Window, rng: np.random.Generator | None) -> np.ndarray:
        nonlocal states
        actions, _, states = controller.step_batch(*window, np.repeat(dials, EPISODE_COUNT), states)
        return actions

    scores = score_variants(case, compute_actions, controller.history, [NOMINAL_PLANT] * len(dials))
    baseline = score_variants(case, case.pid_policy, 2, [NOMINAL_PLANT])[0].cost
    return {
        "verdict": run.verdict,
        "dial": run.recommended_dial,
        "cost_ratio": scores[0].cost / baseline if run.recommended_dial else 1,
        "best_cost_ratio": min(x.cost for x in scores) / baseline,
    }


def run_case(case: FieldCase, method: str, is_constrained: bool = False) -> Result:
    """Follow the first plan on the steady log, and train on both logs and on a rich one.

    Where a gain is possible and the verdict is not `better`, the next plan is followed too.
    """
    logs = [case.record_log()]
    response_time = compute_response_time(case.process.dynamics)
    start_time = time.process_time()
    answer = leeway.excite(logs)
    result = {
        "family": case.family,
        "seed": case.seed,
        "seconds": time.process_time() - start_time,
        "settling_periods": _RESPONSE_TIMES_PER_SETTLING_TIME * response_time,
        "rows": answer.rows,
        "expected_error_increase": answer.expected_error_increase,
    }
    if answer.plan:
        result |= measure_test(case, answer.plan)
        if is_constrained:
            result["constrained"] = _measure_constrained_test(case, logs[0])
        logs.append(record_test(case, answer.plan, seed=1))
        answer = leeway.excite(logs)
    result |= {"still_needed": answer.needed, "potential": answer.potential_cost_reduction}
    if not method:
        return result
    step_rate = _RICH_STEP_COUNT / LOG_ROW_COUNT / case.process.loop_count
    rich = _replace_setpoints(case, replace(case.process.conditions.setpoints, step_rate=step_rate))
    tested = _train_and_score(case, logs, method)
    reference = _train_and_score(case, [rich.record_log()], method, report=False)
    result |= {"method": method, "tested": tested, "rich_cost_ratio": reference["best_cost_ratio"]}
    if answer.plan and _could_gain(result) and tested["verdict"] != "better":
        logs.append(record_test(case, answer.plan, seed=2))
        result["retested"] = {"rows": answer.rows} | _train_and_score(case, logs, method)
    return result


def _could_gain(result: Result) -> bool:
    return min(result["tested"]["best_cost_ratio"], result["rich_cost_ratio"]) <= 1 - _MIN_GAIN


def _read_results(path: Path) -> list[Result]:
    return [*map(json.loads, path.read_text().splitlines())]


@app.command("run")
def run_benchmark(
    results_path: Annotated[Path, typer.Argument(help="Lines already in it are not run again.")],
    first_seed: int = 0,
    case_count: Annotated[int, typer.Option(help="Of each family.")] = 4,
    families: Annotated[str, typer.Option(help="Linear families, with commas.")] = _FAMILIES,
    method: Annotated[str, typer.Option(help="Empty to measure only the tests.")] = "mpc",
    constrained: Annotated[bool, typer.Option(help="Also plan under a constraint.")] = False,
) -> None:
    """Append one JSON line for each case to the results file."""
    results_path.touch()
    finished = {(x["family"], x["seed"]) for x in _read_results(results_path)}
    iterators = [list_steady_cases(family, first_seed) for family in families.split(",")]
    for cases in islice(zip(*iterators, strict=True), case_count):
        for case in cases:
            if (case.family, case.seed) not in finished:
                line = json.dumps(run_case(case, method, constrained))
                with results_path.open("a") as file:
                    file.write(line + "\n")


def _format_share(flags: list[bool]) -> str:
    return f"{sum(flags)} of {len(flags)}"


@app.command("summary")
def print_summary(results_path: Path) -> None:
    """Print the figures of a results file."""
    results = _read_results(results_path)
    plans = [x for x in results if x["rows"]]
    increases = [max(x["error_increases"]) for x in plans]
    factors = [
        x["expected_error_increase"] / increase
        for x, increase in zip(plans, increases, strict=True)
        if x["expected_error_increase"]
    ]
    limited = [x["constrained"] for x in plans if "constrained" in x]
    violation_rates = np.array([x["violation_rates"] for x in limited if x["rows"]]).reshape(-1, 2)
    trained = [x for x in results if "method" in x]
    improvable = [*filter(_could_gain, trained)]
    figures = {
        "Plants that get a plan": _format_share([x["rows"] > 0 for x in results]),
        "Error increase of the loop with the largest: mean, maximum": (
            f"{np.mean(increases):.1%}, {max(increases):.1%}"
        ),
        "Predicted increase within a factor of 1.5": _format_share(
            [1 / 1.5 <= x <= 1.5 for x in factors]
        ),
        "Predicted over true increase: median, range": (
            f"{np.median(factors):.2f}, {min(factors):.2f} to {max(factors):.2f}"
        ),
        "Within 3,000 periods or 60 settling times": _format_share(
            [x["rows"] <= max(3000, 60 * x["settling_periods"]) for x in plans]
        ),
        "Median length, periods": f"{np.median([x['rows'] for x in plans]):.0f}",
        "Episodes that fail, without and with the test": "{}, {}".format(
            *np.sum([x["trips"] for x in plans], axis=0)
        ),
        "Under a constraint: gets a plan": _format_share([x["rows"] > 0 for x in limited]),
        "Under a constraint: violated no more often": _format_share(
            [after <= before for before, after in violation_rates]
        ),
        "No further test is needed": _format_share([not x["still_needed"] for x in plans]),
        "Plants that could gain 10%": f"{len(improvable)} of {len(trained)}",
    }
    for label, key in (("After the test", "tested"), ("With a second plan", "retested")):
        outcomes = [(x.get(key, x["tested"]), x["rich_cost_ratio"]) for x in improvable]
        accepted = [(x["cost_ratio"], rich) for x, rich in outcomes if x["verdict"] == "better"]
        close_count = sum(cost <= _MAX_COST_FACTOR * rich for cost, rich in accepted)
        costs = np.log([(x["cost_ratio"], rich) for x, rich in outcomes] or [(1, 1)])
        figures |= {
            f"{label}: `better`": f"{len(accepted)} of {len(outcomes)}",
            f"{label}: also within 15% of the rich log's cost": f"{close_count} of {len(outcomes)}",
            f"{label}: cost over the PID's, and the rich log's": "{:.2f}, {:.2f}".format(
                *np.exp(costs.mean(axis=0))
            ),
        }
    verdicts = [x[key] for x in trained for key in ("tested", "retested") if key in x]
    figures["`better`, and costlier than the PID"] = _format_share(
        [x["cost_ratio"] > 1 for x in verdicts if x["verdict"] == "better"]
    )
    print(format_table(["Figure", "Value"], [[*item] for item in figures.items()]))


if __name__ == "__main__":
    app()
