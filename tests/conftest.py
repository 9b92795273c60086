import os
import sys
from collections import Counter
from pathlib import Path

import hypothesis
import jaxtyping
import pytest
import toy
from stored.interrupted import run_command
from stored.versions import copy_stored_files

import leeway
from leeway.cli import main

# Checks these modules' shape annotations at each call, which under `jit` is once per trace.
jaxtyping.install_import_hook(
    ["leeway.methods.common.bellman"],
    "beartype.beartype(conf=beartype.BeartypeConf(is_pep484_tower=True))",
)
hypothesis.settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--rounds", type=int, default=1, help="Multiplies the injected faults.")
    parser.addoption("--extended", action="store_true", help="Also run the slowest variants.")


def pytest_runtest_setup(item):
    if item.get_closest_marker("extended") and not item.config.getoption("extended"):
        pytest.skip("runs with --extended")


def pytest_terminal_summary(terminalreporter):
    if terminalreporter.config.getoption("rounds") > 1:
        for report in terminalreporter.stats.get("passed", []):
            for _, counts in report.user_properties:
                terminalreporter.line(f"{report.head_line}: {counts}")


@pytest.fixture
def strict_promotion():
    """Make JAX raise on implicit rank promotion and dtype promotion."""
    import jax

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


@pytest.fixture
def fault_rounds(request):
    return request.config.getoption("rounds")


@pytest.fixture
def record_outcome(record_property):
    """Return a function that counts the outcomes of injected faults, for the summary."""
    counts = {}
    record_property("outcomes", counts)
    return lambda outcome: counts.update(Counter(counts) + Counter([outcome]))


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """Run a command line in an empty directory. Returns its exit code, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run_command(line):
        monkeypatch.setattr(sys, "argv", ["leeway", *line.split()])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code or 0, *capsys.readouterr()

    return run_command


@pytest.fixture(scope="session", autouse=True)
def private_compilation_cache(tmp_path_factory):
    """Shared by this run's processes, and separate from the user's."""
    import jax

    base = tmp_path_factory.getbasetemp()
    cache = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "jax")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = cache
    jax.config.update("jax_compilation_cache_dir", cache)


@pytest.fixture(scope="session")
def public_data():
    if "LEEWAY_DATA" not in os.environ:
        pytest.skip("set LEEWAY_DATA to a directory that holds d4rl/ and industrial/")
    return Path(os.environ["LEEWAY_DATA"])


@pytest.fixture(scope="session")
def d4rl(public_data):
    return public_data / "d4rl"


@pytest.fixture(scope="session")
def toy_log():
    return toy.make_log()


@pytest.fixture(scope="session")
def dial_run(tmp_path_factory):
    log = leeway.read_log(
        toy.make_arrays(), toy.TASK.model_copy(update={"time_limit": toy.EPISODE_LENGTH})
    )
    return toy.train(log, "lion", tmp_path_factory.mktemp("dial") / "run", report=True)


@pytest.fixture(scope="session")
def toy_run(toy_log, tmp_path_factory):
    """A finished behavior cloning run, for tests that do not modify it."""
    return toy.train(toy_log, "bc", tmp_path_factory.mktemp("toy") / "run")


@pytest.fixture(scope="session")
def guarded_runs(tmp_path_factory):
    """The directory of the stored `pid` and `mpc` runs, exported again."""
    directory = copy_stored_files(2, tmp_path_factory.mktemp("readback") / "runs", "identified")
    for method in ("pid", "mpc"):
        (directory / method / "controller.onnx").unlink()
        run_command(directory, method, report=False)
    return directory
