"""Returns of the default method without a simulator, compared with d3rlpy's after 30 minutes."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import numpy as np

import leeway
from benchmarks.context import BenchmarkContext, Peer, Row, Rows, time_interleaved
from leeway.data.window import Window
from leeway.evaluation.sweeps import Evaluation, run_sweep
from leeway.plants.registry import load_plant

ROBOTS = ("halfcheetah", "walker2d", "hopper")
_ALGORITHMS = ("TD3+BC", "IQL", "ReBRAC")
_PEER_BUDGET_SECONDS, _SNAPSHOT_COUNT, _EPISODE_COUNT, _SEED = 1800, 6, 20, 1
# Training that exceeds the budget is repeated with each of these step counts in turn.
_LEEWAY_BUDGET_SECONDS, _FALLBACK_STEPS = 180, (1500, 500)


def compare_returns(robot: str, context: BenchmarkContext) -> Rows:
    """Train Leeway and each peer algorithm on a log of `robot`, and evaluate them.

    Each peer gets the number of updates that it would complete in the budget on an idle machine.
    That rate is measured first, so that the peers can then train concurrently.
    """
    context.collect_robot_log(robot)
    rows = {"leeway": context.measure_cached("default", _measure_leeway, robot, context, "default")}
    for steps in _FALLBACK_STEPS:
        if min(row["s"] for row in rows.values()) > _LEEWAY_BUDGET_SECONDS:
            name, option = f"short-{steps}", f"--steps {steps}"
            rows[f"leeway {option}"] = context.measure_cached(
                name, _measure_leeway, robot, context, name, option
            )
    with ExitStack() as stack, ThreadPoolExecutor(len(_ALGORITHMS)) as pool:
        start_peer = partial(context.start_peer, "d3rlpy_algorithms.py")
        peers = {
            name: stack.enter_context(start_peer(name, f"--robot={robot}")) for name in _ALGORITHMS
        }
        times = time_interleaved(
            {name: partial(peer, "update", 100) for name, peer in peers.items()}
        )
        futures = {
            name: pool.submit(
                context.measure_cached, name, _measure_peer, robot, name, peer, times[name]
            )
            for name, peer in peers.items()
        }
        return rows | {name: future.result() for name, future in futures.items()}


def _measure_leeway(robot: str, context: BenchmarkContext, name: str, options: str = "") -> Row:
    """Train with a cold cache, including the verdict and the report, then tune and evaluate."""
    context.clear_compilation_cache()
    command_lines = (
        f"train log.npz --out {name} {options}",
        f"tune {name} --override-verdict --plant {robot}",
    )
    seconds = sum(context.time_command(command_line)["s"] for command_line in command_lines)
    run = context.directory / name
    dial = leeway.tune(run, plant=robot).dial
    evaluation = leeway.evaluate(run, plant=robot, dial=dial, episodes=_EPISODE_COUNT, seed=_SEED)
    return _report_return("leeway", evaluation) | {"s": seconds, "dial": dial}


def _measure_peer(robot: str, name: str, peer: Peer, update_seconds: float) -> Row:
    """Train a peer and return the result of its best snapshot on the plant."""
    update_count = round(_PEER_BUDGET_SECONDS / update_seconds)
    peer("restart", update_count)
    snapshots = []
    for _ in range(_SNAPSHOT_COUNT):
        peer("update", update_count // _SNAPSHOT_COUNT)
        snapshots.append(_report_return(name, evaluate_peer(peer, robot, _EPISODE_COUNT, _SEED)))
    best_row = max(snapshots, key=lambda row: row["return"])
    return best_row | {"budget, s": _PEER_BUDGET_SECONDS, "updates": update_count}


def evaluate_peer(peer: Peer, robot: str, episode_count: int, seed: int) -> Evaluation:
    """Run the peer's current policy on the nominal plant."""

    def compute_actions(window: Window, rng: np.random.Generator | None) -> np.ndarray:
        return np.array(peer("act", window.readings[:, -1].tolist()))

    return run_sweep(load_plant(robot), compute_actions, 1, None, episode_count, seed)


def _report_return(name: str, evaluation: Evaluation) -> Row:
    print(name, evaluation.mean_return, file=sys.stderr)
    return {"return": evaluation.mean_return, "±": evaluation.standard_error}
