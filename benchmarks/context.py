"""Shared benchmark infrastructure: a working directory, command timing, logs and peer processes."""

import json
import os
import shutil
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Generator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

import leeway
from leeway.methods import METHODS
from leeway.training.jax_config import choose_precision, describe_machine

# The others need a reward formula and an identifiable plant, and have no updates to time.
LEARNED_METHODS = {name: METHODS[name] for name in METHODS if name not in ("pid", "mpc")}

Row = dict[str, float]
Rows = dict[str, Row]
Timer = Callable[[], float]  # Runs a workload and returns the seconds per operation.
Peer = Callable[..., Any]  # Calls a function of the peer's script, by name.

BENCHMARK_DIRECTORY = Path(__file__).parent


def describe_environment() -> dict[str, Any]:
    """Describe the hardware, the libraries and the automatically selected precision.

    Processors with the same name can differ in precision support, and by a factor of 2 in speed.
    """
    return describe_machine() | {"precision": choose_precision("auto")}


@dataclass(frozen=True)
class BenchmarkContext:
    """The resources of one benchmark case."""

    directory: Path
    peer_python: Path | None
    partial_results_path: Path  # JSON lines: the rows that `measure_cached` has completed.

    def measure_cached(self, name: str, measure: Callable[..., Row], *arguments: Any) -> Row:
        """Return `measure(*arguments)`, cached by `name` and machine to survive an interruption."""
        key = f"{name} on {describe_environment()}"
        with self.partial_results_path.open("a+") as file:
            file.seek(0)
            cached_rows = dict(map(json.loads, file))
            if key not in cached_rows:
                cached_rows[key] = measure(*arguments)
                print(json.dumps([key, cached_rows[key]]), file=file)
        return cached_rows[key]

    def time_command(self, command_line: str, first_file: str = "") -> Row:
        """Run a `leeway` command in a new process and measure it.

        Args:
            command_line: The command's arguments, separated by spaces.
            first_file: If not empty, the time until this file exists is also measured.
        """
        cache = {"JAX_COMPILATION_CACHE_DIR": str(self.directory / "cache")}
        environment = os.environ | cache | {"PYTHONPATH": str(BENCHMARK_DIRECTORY.parent)}
        launcher = [sys.executable, BENCHMARK_DIRECTORY / "launch.py", first_file]
        command = [*launcher, sys.executable, "-m", "leeway", *command_line.split()]
        process = subprocess.run(command, cwd=self.directory, env=environment, capture_output=True)
        if process.returncode:
            raise SystemExit(f"leeway {command_line} failed: {process.stderr.decode()}")
        print(command_line, process.stdout.decode(), end="", file=sys.stderr)
        return json.loads(process.stdout)

    def clear_compilation_cache(self) -> None:
        shutil.rmtree(self.directory / "cache", ignore_errors=True)

    def collect_robot_log(self, robot: str) -> leeway.Log:
        """Collect a log with D4RL's medium policy, and save it as log.npz."""
        policy = Path(os.environ["LEEWAY_DATA"], "d4rl", f"{robot}_medium-v2.hdf5")
        return leeway.collect(robot, policy=policy, rows=100_000, out=self.directory / "log.npz")

    @contextmanager
    def start_peer(self, script: str, *arguments: str) -> Generator[Peer]:
        """Start `script` with the peer interpreter and yield a function that sends it requests.

        The peer uses a GPU if JAX does.
        """

        def call_peer(*request: Any) -> Any:
            print(json.dumps(request), file=process.stdin, flush=True)
            if not (response := process.stdout.readline()):
                raise SystemExit(f"The peer {script} {arguments} exited during '{request[0]}'.")
            return json.loads(response)

        command = [self.peer_python.absolute(), BENCHMARK_DIRECTORY / "peers" / script, *arguments]
        command.append("--device=cuda:0" if jax.default_backend() == "gpu" else "--device=cpu:0")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, cwd=self.directory, text=True, **pipes) as process:
            yield call_peer


def time_interleaved(timers: Mapping[str, Timer], round_count: int = 5) -> dict[str, float]:
    """Return each timer's median seconds over `round_count` rounds, after a warm-up round.

    The timers are interleaved, so that a drift in machine speed affects all of them equally.
    """
    times = defaultdict(list)
    for _ in range(1 + round_count):
        for name, timer in timers.items():
            times[name].append(timer())
    return {name: statistics.median(samples[1:]) for name, samples in times.items()}
