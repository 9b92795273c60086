"""The assignment of a study's jobs to GPUs, with a mock in place of each subprocess."""

import subprocess
import threading
from collections import Counter

import pytest

from leeway.studies import executors

WORKER_COUNT = 4


def count_jobs_by_gpu(monkeypatch, tmp_path):
    """Run three batches of concurrent jobs, and count the values of CUDA_VISIBLE_DEVICES."""
    barrier = threading.Barrier(WORKER_COUNT, timeout=60)

    def run_process(command, env, **options):
        barrier.wait()
        return subprocess.CompletedProcess(command, 0, f"[{env.get('CUDA_VISIBLE_DEVICES')}]")

    monkeypatch.setattr(subprocess, "run", run_process)
    outputs = executors.run_locally(["{}"] * 3 * WORKER_COUNT, tmp_path, tmp_path, WORKER_COUNT)
    return Counter(output[1:-1] for _, _, output in outputs)


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        ("2, 5", {"2": 6, "5": 6}),
        ("0,1,2", {"0": 6, "1": 3, "2": 3}),
        ("3", {"3": 12}),
        ("", {"": 12}),
        ("0,-1,1", {"0,-1,1": 12}),
    ],
)
def test_jobs_are_distributed_over_visible_gpus(monkeypatch, tmp_path, visible, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert count_jobs_by_gpu(monkeypatch, tmp_path) == expected


def test_gpus_are_queried_if_variable_is_unset(monkeypatch, tmp_path):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(subprocess, "check_output", lambda *_, **__: "GPU-a\nGPU-b\n")
    assert count_jobs_by_gpu(monkeypatch, tmp_path) == {"GPU-a": 6, "GPU-b": 6}


def test_no_gpu_is_listed_without_nvidia_smi(monkeypatch, tmp_path):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert executors.list_gpus() == []
