"""The field benchmark: true costs of trained controllers on simulated process plants.

python -m benchmarks.field run RESULTS.jsonl --methods leeway,mpc --seeds 0-3
python -m benchmarks.field summary RESULTS.jsonl
"""

import hashlib
import json
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import numpy as np
import typer

import leeway
from benchmarks import field_summary
from benchmarks.field_summary import LOGGED_PID, RECIPE, ROUNDED_LOG, SECOND_SEED, Result
from benchmarks.peers import arx_mpc
from leeway.data.log import Log
from leeway.data.window import Window
from leeway.errors import InputError, require_known
from leeway.files import write_atomically
from leeway.methods import METHODS
from leeway.plants import field
from leeway.plants.field import FieldCase, Score, generate_case, score_policy, score_variants
from leeway.plants.field.scoring import (
    CHANGED_PLANTS,
    EPISODE_COUNT,
    NOMINAL_PLANT,
    score_logging_controller,
)
from leeway.runs.assessment import Assessment, Verdict
from leeway.runs.directory import RunDirectory
from leeway.runtime.controller import Controller

__all__ = ["app", "evaluate_controller", "evaluate_recipe", "run_case", "score_policy"]

DIALS = (0, 0.1, 0.2, 0.25, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1)
DEFAULT_CACHE_DIRECTORY = Path.home() / ".cache" / "leeway-field"
_METHOD_ALIASES = {"tuned-pid": "pid"}  # "pid" itself is the logging controller.
_ROUNDED_DECIMALS = 5

app = typer.Typer(help=__doc__, add_completion=False, pretty_exceptions_enable=False)


def _compare_scores(score: Score, baseline: Score) -> dict[str, float]:
    differences = np.subtract(score.episode_costs, baseline.episode_costs) / baseline.cost
    return {
        "cost_ratio": score.cost / baseline.cost,
        "standard_error": float(differences.std(ddof=1) / np.sqrt(len(differences))),
        "error_ratio": score.error / baseline.error,
        "travel_ratio": score.travel / baseline.travel,
        "trips": score.trips,
    }


def _summarize_scores(scores: list[Score], baselines: list[Score]) -> Result:
    """Take the scores on the nominal plant, and then on each of `CHANGED_PLANTS`."""
    nominal, *changed = map(_compare_scores, scores, baselines, strict=True)
    names = [f"{sweep} {value:+g}" for sweep, value in CHANGED_PLANTS]
    return {"nominal": nominal, "changed": dict(zip(names, changed, strict=True))}


def evaluate_recipe(case: FieldCase, log: Log, baselines: list[Score]) -> Result:
    """Fit the recipe, and score the move weight with the fewest trips and then the lowest cost."""
    start_time = time.process_time()
    model = arx_mpc.fit_arx(log)
    training_seconds = time.process_time() - start_time

    def score_weights(weights: np.ndarray, variants: list[Any]) -> list[Score]:
        policy = arx_mpc.build_mpc_policy(log, model, np.repeat(weights, EPISODE_COUNT))
        return score_variants(case, policy, model.order + 1, variants)

    weights = arx_mpc.MOVE_WEIGHTS
    trials = score_weights(weights, [NOMINAL_PLANT] * len(weights))
    index = min(range(len(trials)), key=lambda i: (trials[i].trips, trials[i].cost))
    changed = score_weights(np.full(len(CHANGED_PLANTS), weights[index]), [*CHANGED_PLANTS])
    return _summarize_scores([trials[index], *changed], baselines) | {
        "training_seconds": training_seconds,
        "order": model.order,
        "move_weight": float(weights[index]),
        "trial_cost_ratios": [x.cost / baselines[0].cost for x in trials],
    }


def evaluate_controller(
    case: FieldCase, controller: Controller, verdict: Verdict | None, baselines: list[Score]
) -> Result:
    """Score every dial on the nominal plant, and the recommended one on the changed plants.

    Where the verdict is not to deploy, the plant keeps its logging controller. A controller with no
    verdict has no dial.
    """
    recommended = verdict.recommended_dial if verdict else 0.0
    intervals = [x.model_dump() for x in verdict.gains] if verdict else []
    dials = sorted({*(DIALS if verdict else ()), *(x["dial"] for x in intervals), recommended or 0})
    changed = CHANGED_PLANTS if recommended is not None else ()
    batch_dials = np.repeat([*dials, *[recommended or 0] * len(changed)], EPISODE_COUNT)
    states = None

    def compute_actions(window: Window, rng: np.random.Generator | None) -> np.ndarray:
        nonlocal states
        actions, _, states = controller.step_batch(*window, batch_dials, states)
        return actions

    variants = [*[NOMINAL_PLANT] * len(dials), *changed]
    scores = score_variants(case, compute_actions, controller.history, variants)
    deployed = baselines
    if recommended is not None:
        deployed = [scores[dials.index(recommended)], *scores[len(dials) :]]
    return _summarize_scores(deployed, baselines) | {
        "verdict": verdict.word if verdict else None,
        "recommended_dial": recommended,
        "reasons": verdict.reasons if verdict else [],
        "intervals": intervals,
        "dials": [
            {"dial": dial} | _compare_scores(score, baselines[0])
            for dial, score in zip(dials, scores, strict=False)
        ],
    }


def _train_and_evaluate(case: FieldCase, log: Log, method: str, baselines: list[Score]) -> Result:
    name, _, variant = method.partition("@")
    if variant == ROUNDED_LOG:
        arrays = ("readings", "next_readings", "actions", "applied")
        rounded = {x: getattr(log, x).astype(float).round(_ROUNDED_DECIMALS) for x in arrays}
        log = replace(log, **{x: array.astype(np.float32) for x, array in rounded.items()})
    with TemporaryDirectory() as directory:
        start_time = time.process_time()
        try:
            run = leeway.train(
                log,
                out=Path(directory) / "run",
                method=_METHOD_ALIASES.get(name, name),
                seed=int(variant == SECOND_SEED),
            )
        except InputError as error:  # A refused log leaves the logging controller in service.
            return _summarize_scores(baselines, baselines) | {"refusal": str(error)}
        end_time = time.process_time()
        verdict = Assessment.read(RunDirectory(run.path).assessment).verdict
        result = evaluate_controller(case, Controller(run.controller), verdict, baselines)
    return result | {
        "training_seconds": end_time - start_time,
        "evaluation_seconds": time.process_time() - end_time,
    }


@cache
def _hash_sources() -> str:
    """Return a digest of the code on which the cached results depend."""
    paths = [*sorted(Path(field.__file__).parent.glob("*.py")), arx_mpc.__file__, __file__]
    return hashlib.sha256(b"".join(Path(x).read_bytes() for x in paths)).hexdigest()[:16]


def _load_cached(directory: Path, key: str, compute: Callable[[], Any]) -> Any:
    path = directory / _hash_sources() / f"{key.replace(':', '_')}.json"
    if not path.is_file():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps(compute()).encode())
    return json.loads(path.read_text())


def run_case(case: FieldCase, log: Log, method: str, cache_directory: Path) -> Result:
    """Return the result line of `method`, trained on `log`, on the plant of `case`."""
    stored = _load_cached(cache_directory, case.name, partial(score_logging_controller, case))
    baselines = [Score(*x) for x in stored]
    if method == LOGGED_PID:
        result = _summarize_scores(baselines, baselines) | {"description": case.description}
        result |= {"score": baselines[0]._asdict()}
    elif method == RECIPE:
        compute = partial(evaluate_recipe, case, log, baselines)
        result = _load_cached(cache_directory, f"{case.name}:{log.digest()[:16]}", compute)
    else:
        result = _train_and_evaluate(case, log, method, baselines)
    return {"family": case.family, "seed": case.seed, "method": method} | result


def _parse_seeds(text: str) -> range:
    first, _, last = text.partition("-")
    if not (first.isdigit() and (last or first).isdigit() and int(first) <= int(last or first)):
        raise typer.BadParameter(f"seeds is '{text}'; give one seed or a range, such as 0-3.")
    return range(int(first), int(last or first) + 1)


@app.command("run")
def run_benchmark(
    results_path: Annotated[Path, typer.Argument(help="Lines already in it are not run again.")],
    methods: Annotated[
        str,
        typer.Option(
            help="Methods of leeway.train, with commas. tuned-pid is --method pid. A name may end "
            f"in @{SECOND_SEED} or @{ROUNDED_LOG}. {LOGGED_PID} and {RECIPE} always run."
        ),
    ] = "",
    seeds: Annotated[str, typer.Option(help="One seed, or an inclusive range.")] = "0-3",
    families: Annotated[
        str, typer.Option(help="With commas. The default is the split that the seeds are in.")
    ] = "",
    log_path: Annotated[
        Path | None, typer.Option("--log", help="Train on this log of the one case.")
    ] = None,
    task_path: Annotated[Path | None, typer.Option("--task", help="The task of --log.")] = None,
    cache_directory: Path = DEFAULT_CACHE_DIRECTORY,
) -> None:
    """Append one JSON line for each case and method to the results file."""
    seed_range = _parse_seeds(seeds)
    is_held_out = seed_range.start >= field.FIRST_HELD_OUT_SEED
    split = field.FAMILIES if is_held_out else field.DEVELOPMENT_FAMILIES
    names = families.split(",") if families else split
    require_known("field family", names, [*field.FAMILIES, *field.RECONSTRUCTIONS])
    if log_path and len(names) > 1:
        raise typer.BadParameter(f"--log is {log_path}; name its one plant with --families.")
    method_names = [*dict.fromkeys([LOGGED_PID, RECIPE, *filter(None, methods.split(","))])]
    for name, _, variant in (x.partition("@") for x in method_names):
        require_known("method", [name], [LOGGED_PID, RECIPE, *_METHOD_ALIASES, *METHODS])
        require_known("variant", [variant] if variant else [], [SECOND_SEED, ROUNDED_LOG])
    results_path.parent.mkdir(parents=True, exist_ok=True)
    results_path.touch()
    finished, has_crashed = field_summary.read_results([results_path]), False
    for seed, family in product(seed_range, names):
        if not (pending := [x for x in method_names if (family, seed) not in finished.get(x, ())]):
            continue
        case = generate_case(family, seed)
        log = leeway.read_log(log_path, task_path) if log_path else case.record_log()
        for method in pending:
            try:
                result = run_case(case, log, method, cache_directory)
            except Exception:  # The other cases still run, and a repeated command retries this one.
                traceback.print_exc()
                has_crashed = True
                continue
            with results_path.open("a") as file:
                file.write(json.dumps(result) + "\n")
            print(f"{case.name} {method}: {result['nominal']['cost_ratio']:.3f}", flush=True)
    raise typer.Exit(int(has_crashed))


@app.command("summary")
def print_summary(results_paths: list[Path]) -> None:
    """Print the costs by family, and each method's figures beside their targets."""
    print(field_summary.format_summary(field_summary.read_results(results_paths)))


if __name__ == "__main__":
    app()
