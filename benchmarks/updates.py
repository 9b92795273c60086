"""The duration of one update of each method's last stage, excluding simulator calls."""

import statistics
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import jax

import leeway
from benchmarks.context import LEARNED_METHODS, BenchmarkContext, Row, Rows, Timer, time_interleaved
from benchmarks.products import BranchReducer, count_flops, measure_peak_flops, time_blas_operation
from leeway.methods import METHODS
from leeway.methods.base import Overrides
from leeway.plants.registry import load_simulator
from leeway.sysid.analysis import LogAnalysis
from leeway.training.jax_config import bind_thread_context, choose_precision
from leeway.training.loop import run_chunks
from leeway.training.replay import Dataset

_D3RLPY = "d3rlpy_algorithms.py"
# For each Leeway method: the peer's script, its algorithm and the number of updates per round.
_PAIRS = {
    "bc": (_D3RLPY, "BC", 1000),
    "rfqi": (_D3RLPY, "BCQ", 100),
    "cql": (_D3RLPY, "CQL", 25),
    "iql": (_D3RLPY, "IQL", 250),
    "td3bc": (_D3RLPY, "TD3+BC", 250),
    "rebrac": (_D3RLPY, "ReBRAC", 50),
    "lion": ("torch_lion.py", "LION", 3),
}
_PEER_OVERRIDES = {"rfqi": {"batch_size": 100}}  # The batch size of BCQ.
_MAX_FLOPS_PER_ROUND = 1e12


class UpdateBenchmark:
    """A method's last stage, ready to time.

    Earlier stages are initialized but not trained: their weights do not affect an update's time.
    """

    def __init__(
        self, name: str, preset: str, log: leeway.Log, overrides: Overrides | None = None
    ) -> None:
        method, task = METHODS[name], log.task
        analysis = LogAnalysis(log)
        settings = method.resolve_settings(preset, task, overrides or {}, analysis)
        simulator = None if name == "lion" else load_simulator(f"{task.name}:multi", task)
        problem, states = method.build_problem(settings, analysis, simulator), {}
        self._arguments = Dataset.from_log(problem.log, problem.normalizer), jax.random.key(0)
        for stage in method.build_stages(settings, problem):
            state = states[stage.name] = jax.jit(stage.start)(states, *self._arguments)
        self._state = stage.prepare(state, *self._arguments) if stage.prepare else state
        self._stage = replace(stage, steps=10**8, prepare=None)

    def count_flops(self, reduce_branches: BranchReducer = min) -> float:
        jaxpr = jax.make_jaxpr(self._stage.update)(self._state, *self._arguments).jaxpr
        return count_flops(jaxpr, reduce_branches)

    def build_timer(
        self, precision: str, update_count: int, clock: Callable[[], float] = time.perf_counter
    ) -> Timer:
        stage = replace(self._stage, chunk_size=update_count)
        chunks = run_chunks(stage, self._state, *self._arguments, precision)
        return lambda: timeit.timeit(partial(next, chunks), timer=clock, number=1) / update_count


def measure_updates(context: BenchmarkContext) -> Rows:
    get_log, precision = _collect_logs(context), choose_precision("auto")
    peak_flops, rows = measure_peak_flops(precision), {}
    for name, method in LEARNED_METHODS.items():
        for preset in ["fast", "paper"] if method.fast_overrides else ["fast"]:
            benchmark = UpdateBenchmark(name, preset, get_log(name))
            flop_count = benchmark.count_flops()
            update_count = max(
                x for x in (2, 10, 50, 100, 250) if x == 2 or x * flop_count < _MAX_FLOPS_PER_ROUND
            )
            seconds = time_interleaved(
                {name: benchmark.build_timer(precision, update_count)}, round_count=3
            )[name]
            utilization = 100 * flop_count / seconds / peak_flops
            rows[f"{name} {preset}"] = {
                "ms": 1e3 * seconds,
                "GFLOP": flop_count / 1e9,
                "%": utilization,
            }
    return rows | {f"{precision} products": {"ms": 1e3, "GFLOP": peak_flops / 1e9}}


def measure_baseline_utilization(context: BenchmarkContext) -> Rows:
    """Compare the model-free baselines' float32 rates with BLAS's at their hidden layers' shape.

    Both are in processor time. Their ratio bounds a further speedup at equal operations.
    """
    log, rows = leeway.collect("hopper", policy="random", rows=2000), {}
    for name, update_count in {"iql": 20, "td3bc": 20, "rebrac": 4}.items():
        benchmark = UpdateBenchmark(name, "paper", log)
        settings = METHODS[name].settings_class().model_dump(by_alias=False)
        shape = settings["batch_size"], settings["hidden_sizes"][0]
        timers = {
            "update": benchmark.build_timer("float32", update_count, time.process_time),
            "BLAS": partial(time_blas_operation, *shape, product_count=10 * update_count),
        }
        times = time_interleaved(timers)
        # With `policy_delay` = 2, each branch of the actor's `cond` runs in half of the updates.
        flop_count = benchmark.count_flops(statistics.fmean)
        rows[name] = {
            "GFLOP": flop_count / 1e9,
            "GFLOP/s": flop_count / 1e9 / times["update"],
            "BLAS, GFLOP/s": 1e-9 / times["BLAS"],
            "%": 100 * flop_count * times["BLAS"] / times["update"],
        }
    return rows


def compare_updates(context: BenchmarkContext) -> Rows:
    """Time each method beside its peer. On a GPU, d3rlpy also runs with `compile_graph`."""
    get_log, timers = _collect_logs(context), {}
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        for name, (script, algorithm, update_count) in _PAIRS.items():
            variants = {"peer": []}
            if script == _D3RLPY and jax.default_backend() == "gpu":
                variants["compiled peer"] = ["--compile-graph"]
            peers = {
                variant: stack.enter_context(context.start_peer(script, algorithm, *options))
                for variant, options in variants.items()
            }
            benchmark = UpdateBenchmark(name, "paper", get_log(name), _PEER_OVERRIDES.get(name))
            timers[f"{name} and {algorithm}"] = {
                variant: partial(peer, "update", update_count) for variant, peer in peers.items()
            } | {x: benchmark.build_timer(x, update_count) for x in ("float32", "bfloat16")}
        # The first calls compile, so they run concurrently. Nothing else runs during the timing.
        all_timers = [timer for pair in timers.values() for timer in pair.values()]
        for future in [pool.submit(bind_thread_context(timer)) for timer in all_timers]:
            future.result()
        return {name: _compare_timers(pair) for name, pair in timers.items()}


def _compare_timers(timers: dict[str, Timer]) -> Row:
    times = time_interleaved(timers)
    speedup = times["peer"] / times[choose_precision("auto")]
    return {f"{x}, ms": 1e3 * seconds for x, seconds in times.items()} | {"times as fast": speedup}


def _collect_logs(context: BenchmarkContext) -> Callable[[str], leeway.Log]:
    hopper = context.collect_robot_log("hopper")
    industrial = leeway.collect("industrial", policy="optimized", epsilon=0.4, rows=100_000)
    return lambda method: industrial if method == "lion" else hopper
