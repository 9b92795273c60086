"""Returns of `iql`, `td3bc` and `rebrac`, compared with d3rlpy's at equal updates."""

import os
import statistics
from concurrent.futures import ThreadPoolExecutor

import leeway
from benchmarks.context import BenchmarkContext, Row, Rows
from benchmarks.returns import evaluate_peer

_PEER_ALGORITHMS = {"rebrac": "ReBRAC", "iql": "IQL", "td3bc": "TD3+BC"}  # The slowest is first.
_ROBOT, _UPDATE_COUNT, _TRAINING_SEEDS = "hopper", 30_000, range(3)
_EPISODE_COUNT, _EVALUATION_SEED = 50, 1


def compare_baselines(context: BenchmarkContext) -> Rows:
    """Train each implementation on each seed, one process per core, and score its final policy."""
    context.collect_robot_log(_ROBOT)
    jobs = {f"d3rlpy's {x}": (_measure_peer, x) for x in _PEER_ALGORITHMS.values()} | {
        f"{method} {preset}": (_measure_leeway, method, preset)
        for preset in ("paper", "fast")
        for method in _PEER_ALGORITHMS
    }
    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        futures = {
            name: [
                pool.submit(context.measure_cached, f"{name} {seed}", *job, seed, context)
                for seed in _TRAINING_SEEDS
            ]
            for name, job in jobs.items()
        }
        return {name: _summarize_seeds([x.result() for x in futures[name]]) for name in jobs}


def _measure_leeway(method: str, preset: str, seed: int, context: BenchmarkContext) -> Row:
    name = f"{method}-{preset}-{seed}"
    options = f"--method {method} --preset {preset} --seed {seed} --steps {_UPDATE_COUNT}"
    context.time_command(f"train log.npz --out {name} {options} --no-report")
    evaluation = leeway.evaluate(
        context.directory / name, plant=_ROBOT, episodes=_EPISODE_COUNT, seed=_EVALUATION_SEED
    )
    return {"return": evaluation.mean_return}


def _measure_peer(algorithm: str, seed: int, context: BenchmarkContext) -> Row:
    with context.start_peer("d3rlpy_algorithms.py", algorithm, f"--robot={_ROBOT}") as peer:
        peer("restart", _UPDATE_COUNT, seed)
        peer("update", _UPDATE_COUNT)
        return {"return": evaluate_peer(peer, _ROBOT, _EPISODE_COUNT, _EVALUATION_SEED).mean_return}


def _summarize_seeds(rows: list[Row]) -> Row:
    returns = [row["return"] for row in rows]
    return {
        "updates": _UPDATE_COUNT,
        "return": statistics.mean(returns),
        "standard deviation": statistics.stdev(returns),
    } | {f"seed {seed}": x for seed, x in zip(_TRAINING_SEEDS, returns, strict=True)}
