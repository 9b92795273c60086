"""Runs each job in a subprocess, on this machine or on a Dask cluster."""

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from importlib.util import find_spec
from itertools import cycle, islice, takewhile
from pathlib import Path
from queue import SimpleQueue

from leeway.errors import InputError

# One thread per job gives the best throughput, and results that do not depend on the core count.
_SINGLE_THREAD_ENV = dict.fromkeys(["NPROC", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
# Otherwise the first job preallocates 75% of a GPU's memory, and the next 75% of the remainder.
_SHARED_GPU_ENV = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
_GPU_QUERY_TIMEOUT_SECONDS = 30

FAILURE_PREFIX = "The run failed: "  # Marks the error message in a worker's standard error.

# The job as JSON, whether it succeeded, and its result as JSON or its error message.
JobOutput = tuple[str, bool, str]


def list_gpus() -> list[str]:
    """Return the entries of `CUDA_VISIBLE_DEVICES` if it is set, or else each NVIDIA GPU's UUID."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        # CUDA ignores every entry from the first invalid index on.
        return [*takewhile(lambda x: not x.startswith("-"), visible.replace(",", " ").split())]
    command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    try:
        output = subprocess.check_output(
            command, text=True, stderr=subprocess.DEVNULL, timeout=_GPU_QUERY_TIMEOUT_SECONDS
        )
    except OSError, subprocess.SubprocessError:
        return []
    return output.split()


def run_in_subprocess(
    job_json: str, study_directory: Path, work_directory: Path, gpu: str | None = None
) -> JobOutput:
    """Run one job in a new process, which isolates the other jobs even from a crash.

    Args:
        job_json: The job.
        study_directory: The directory of the study file.
        work_directory: The directory of the study's logs and runs.
        gpu: The process's `CUDA_VISIBLE_DEVICES`. None inherits the variable.
    """
    gpu_env = {"CUDA_VISIBLE_DEVICES": gpu} if gpu else {}
    command = [sys.executable, "-P", "-m", "leeway.studies.worker", study_directory, work_directory]
    process = subprocess.run(
        list(map(str, command)),
        input=job_json,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        env=_SHARED_GPU_ENV | os.environ | _SINGLE_THREAD_ENV | gpu_env | {"PYTHONUTF8": "1"},
    )
    if process.returncode == 0 and process.stdout:
        return job_json, True, process.stdout
    if process.returncode < 0:
        message = f"The process was killed by signal {-process.returncode}. Try fewer --workers."
        return job_json, False, message
    lines = process.stderr.strip().splitlines() or ["The process exited without a result."]
    messages = [line.partition(FAILURE_PREFIX)[2] for line in lines if FAILURE_PREFIX in line]
    return job_json, False, (messages or lines)[-1]


def run_locally(
    jobs: Sequence[str], study_directory: Path, work_directory: Path, worker_count: int
) -> Iterator[JobOutput]:
    """Run `jobs` (as JSON) `worker_count` at a time, and yield outputs in order of completion.

    With several GPUs, the workers are assigned to them round-robin.
    """
    gpus, idle_gpus = list_gpus(), SimpleQueue[str | None]()
    for gpu in islice(cycle(gpus if len(gpus) > 1 else [None]), worker_count):
        idle_gpus.put(gpu)

    def run_job(job_json: str) -> JobOutput:
        gpu = idle_gpus.get()
        try:
            return run_in_subprocess(job_json, study_directory, work_directory, gpu)
        finally:
            idle_gpus.put(gpu)

    pool = ThreadPoolExecutor(worker_count)
    try:
        futures = [pool.submit(run_job, job) for job in jobs]
        for future in as_completed(futures):
            yield future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def run_on_dask(
    jobs: Sequence[str], study_directory: Path, work_directory: Path, scheduler: str
) -> Iterator[JobOutput]:
    """Run `jobs` (as JSON) on the cluster at `scheduler`, and yield outputs in order of completion.

    Dask reassigns a lost worker's job to another worker, which resumes it.
    """
    if find_spec("distributed") is None:
        raise InputError("--scheduler needs Dask. Run: pip install 'leeway-rl[dask]'")
    import distributed

    try:
        client = distributed.Client(scheduler)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot connect to --scheduler {scheduler}: {error}. Check the address, and that the "
            "Dask scheduler is running."
        ) from None
    with client:
        futures = {
            client.submit(run_in_subprocess, job, study_directory, work_directory, pure=False): job
            for job in jobs
        }
        for future in distributed.as_completed(futures):
            try:
                yield future.result()
            except Exception as error:  # Any failure of the job's workers fails only that job.
                yield futures[future], False, f"{type(error).__name__}: {error}"
