"""The C export, called through ctypes and compared with ONNX Runtime."""

import ctypes
import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from exporting.test_planning_guards import DWELL, controller_path, log  # noqa: F401 (fixtures)
from onnx import helper

import leeway
from leeway.api import export as export_api
from leeway.c_export.parity import COMPILER_FLAGS
from leeway.runtime.controller import CHECKSUM_PLACEHOLDER, STATUSES, add_checksum

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests/stored"
FAULTS = np.nan, np.inf, -np.inf, 3e38, -9999, 32767, 0, 8


class CompiledController:
    def __init__(self, run, directory):
        self.result = leeway.export(run, out=directory, check=False)
        self.directory, self.reference = directory, leeway.Controller(run)
        compile_c(directory, "-Wextra", "-pedantic", "-shared", "-fPIC", "leeway.c")
        self._step = ctypes.CDLL(directory / "output").leeway_step
        self._step.argtypes = [ctypes.c_void_p] * 4 + [ctypes.c_float, ctypes.c_void_p]

    def create_state(self):
        return np.zeros(self.result.state_size, np.float32)

    def step(self, state, observation, previous_action, dial, preview=None):
        action = np.zeros(len(self.reference.actions), np.float32)
        inputs = observation, previous_action, preview
        arrays = [x if x is None else np.float32(x) for x in inputs]
        pointers = [x if x is None else x.ctypes.data for x in (state, *arrays)]
        return action, STATUSES[self._step(*pointers, dial, action.ctypes.data)]


def compile_c(directory, *arguments):
    command = ["cc", *COMPILER_FLAGS, *arguments, "-lm", "-o", "output"]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def write_relu_controller(path, signal="level"):
    """Write a version 1 file whose action is min(relu(log(signal)), 1), and 2 if that is NaN."""
    nodes = [
        helper.make_node("Flatten", ["observation"], ["row"]),
        helper.make_node("Log", ["row"], ["logarithm"]),
        helper.make_node("Relu", ["logarithm"], ["positive"]),
        helper.make_node("Constant", [], ["one"], value_float=1.0),
        helper.make_node("Constant", [], ["two"], value_float=2.0),
        helper.make_node("Min", ["positive", "one"], ["requested"]),
        helper.make_node("IsNaN", ["requested"], ["is_nan"]),
        helper.make_node("Where", ["is_nan", "two", "requested"], ["action"]),
        helper.make_node("Sub", ["dial", "dial"], ["status"]),
    ]
    inputs = {"observation": ["batch", 1, 1], "previous_action": ["batch", 1, 1], "dial": ["batch"]}
    ports = [
        [helper.make_tensor_value_info(k, onnx.TensorProto.FLOAT, x) for k, x in group.items()]
        for group in (inputs, {"action": ["batch", 1], "status": ["batch"]})
    ]
    model = helper.make_model(
        helper.make_graph(nodes, "controller", *ports),
        opset_imports=[helper.make_opsetid("", 21)],
        ir_version=10,
    )
    metadata = leeway.Controller(STORED / "v1/run").metadata
    metadata |= {"signals": [signal], "actions": ["SIZE"], "typical_action": [0]}
    metadata |= {"min": [0], "max": [2]}
    helper.set_model_props(model, {"leeway": json.dumps(metadata), "sha256": CHECKSUM_PLACEHOLDER})
    path.write_bytes(add_checksum(model.SerializeToString()))
    return path


@pytest.fixture
def small_controller(tmp_path):
    return write_relu_controller(tmp_path / "controller.onnx")


@pytest.fixture(scope="module", params=["v1/run", "v2/identified/pid"])
def compiled(request, tmp_path_factory):
    return CompiledController(STORED / request.param, tmp_path_factory.mktemp("c"))


def test_random_faults_give_statuses_and_actions_of_onnx_runtime(compiled):
    reference, rng = compiled.reference, np.random.default_rng(1)
    signal_count, statuses = len(reference.signals), set()
    action_range = np.subtract(reference.metadata["max"], reference.metadata["min"])
    for _ in range(30):
        state = compiled.create_state()
        reference.reset()
        for index in range(120):
            row = rng.normal(0.3, 0.03, signal_count + len(reference.actions))
            is_faulty = rng.random(len(row)) < 0.01
            row[is_faulty] = rng.choice(FAULTS, is_faulty.sum())
            dial = rng.random()
            expected = reference.act(row, dial, timestamp=index)
            action, status = compiled.step(state, *np.split(row, [signal_count]), dial)
            assert status == expected.status
            assert (np.abs(action - np.asarray(expected)) <= 1e-4 * action_range).all()
            statuses.add(status)
    assert {"ok", "tripped"} <= statuses


def test_dial_is_clipped_and_nan_counts_as_zero(compiled):
    def compute_action(dial):
        readback = [0] * len(compiled.reference.actions)
        return compiled.step(compiled.create_state(), [0.2, 0.4], readback, dial)[0].tolist()

    assert compute_action(np.nan) == compute_action(-1) == compute_action(0)
    assert compute_action(7) == compute_action(1) != compute_action(0)


def test_null_previous_action_trips_only_if_it_is_required(compiled):
    status = compiled.step(compiled.create_state(), [0.3, 0.3], None, 1)[1]
    assert (status == "tripped") == compiled.reference.metadata["needs_applied_action"]


def test_library_has_one_symbol_and_needs_only_libm_and_memory_copies(compiled):
    def list_symbols(option):
        command = ["nm", "--dynamic", option, compiled.directory / "output"]
        return set(re.findall(r" [A-Z] ([a-z]\w+)", subprocess.check_output(command, text=True)))

    assert list_symbols("--defined-only") == {"leeway_step"}
    assert all(re.fullmatch(r"mem(cpy|move|set)|[a-z]+f", x) for x in list_symbols("-u"))


def test_notes_say_how_to_upgrade_only_version_1(compiled):
    is_version_1 = compiled.reference.metadata["format_version"] == 1
    assert any("repeat its train command" in x for x in compiled.result.notes) == is_version_1


def test_preview_and_dwell_reach_the_graph(controller_path, tmp_path):  # noqa: F811
    """The policy's stage is the demand, and its valve the last price plus the next demand."""
    assert leeway.export(controller_path, out=tmp_path).vector_counts["degraded"] > 0
    controller = CompiledController(controller_path, tmp_path)
    state, action, stages = controller.create_state(), [0, 0], []
    for index, demand in enumerate([1] + [0] * DWELL):
        observation = [20 + 0.01 * index, 2 + 0.01 * index, demand]
        action, status = controller.step(state, observation, action, 1, preview=[3, 4, 1.5])
        assert (action[1], status) == (5.5, "ok")
        stages.append(action[0])
    assert stages == [1] * DWELL + [0]
    action, status = controller.step(controller.create_state(), [20, 2, 1], [0, 0], 1)
    assert (action[1], status) == (2 + 1, "degraded")  # NULL holds the present values.
    header = (tmp_path / "leeway.h").read_text()
    assert "PREVIEW_SIZE 3\n" in header
    assert "PREVIEW_INDEX_demand 2\n" in header


def test_readback_guard_matches_onnx_runtime(guarded_runs, tmp_path):
    compiled = CompiledController(guarded_runs / "pid", tmp_path)
    state, actions, statuses = compiled.create_state(), [0.0, 0.0], []
    for index in range(100):
        signals, readback = [0.01 * (-1) ** index, 0], actions[-2]  # One period late.
        expected = compiled.reference.act([*signals, readback], 1, timestamp=index)
        action, status = compiled.step(state, signals, [readback], 1)
        assert (action[0], status) == (pytest.approx(expected["u0"], abs=1e-3), expected.status)
        actions.append(expected["u0"])
        statuses.append(status)
    assert (statuses[0], statuses[-1]) == ("ok", "degraded")


def test_nan_propagates_through_relu_and_min(small_controller, tmp_path):
    controller = CompiledController(small_controller, tmp_path)
    actions = [controller.step(controller.create_state(), [x], [0], 0)[0][0] for x in (-1, 0.5, 9)]
    assert actions == [2, 0, 1]


@pytest.mark.parametrize("name", ["température_水位", '*/ #error "??/\\\n%s', "NAN"])
def test_signal_name_stays_text(name, tmp_path):
    leeway.export(write_relu_controller(tmp_path / "a.onnx", name), out=tmp_path, check=False)
    (tmp_path / "main.c").write_text(
        '#include <stdio.h>\n#include "leeway.h"\n'
        "int main(void) { const char *x[] = LEEWAY_OBSERVATION_NAMES; fputs(x[0], stdout); }\n"
    )
    compile_c(tmp_path, "main.c", "leeway.c")
    assert subprocess.check_output(tmp_path / "output").decode() == name


def test_documented_program_links_with_second_controller(small_controller, tmp_path):
    for prefix in ("leeway", "tank"):
        leeway.export(small_controller, out=tmp_path, prefix=prefix, check=False)
    example = re.findall(r"```c\n(.*?)```", (ROOT / "docs/c-export.md").read_text(), re.S)[0]
    (tmp_path / "main.c").write_text(
        example.replace("INDEX_valve", "INDEX_SIZE").replace("INDEX_level_sp", "INDEX_level")
        + '#include "tank.h"\nint main(void) {\n'
        "    float state[TANK_STATE_SIZE] = {0}, level = 9, valve = 0, demand;\n"
        "    tank_step(state, &level, &valve, 0, 0, &valve);\n"
        "    control_level(9, 9, 0, &demand);\n"
        "    return !(valve == 1 && demand == 1);\n}\n"
    )
    compile_c(tmp_path, "main.c", "leeway.c", "tank.c")
    subprocess.run(tmp_path / "output", check=True)
    with pytest.raises(AssertionError, match="must detect NaN"):
        compile_c(tmp_path, "-ffast-math", "-c", "leeway.c")


def test_command_reports_parity_and_replaces_earlier_export(run, small_controller):
    command = f"export {small_controller} --format c --out c"
    assert run(f"{command} --no-check")[0] == 0
    result = json.loads(run(f"{command} --json")[1])
    assert result["parity"]["max_action_error"] <= 1e-4
    assert sorted(map(Path, result["files"])) == sorted(Path("c").rglob("*.[ch]"))


def test_mismatch_fails_and_writes_nothing(run, small_controller, monkeypatch):
    def translate_incorrectly(model, translate=export_api.translate_graph):
        graph = translate(model)
        return replace(graph, source=graph.source.replace("logf(", "expf("))

    monkeypatch.setattr(export_api, "translate_graph", translate_incorrectly)
    exit_code, _, errors = run(f"export {small_controller} --out c")
    assert (exit_code, Path("c").exists()) == (1, False)
    assert "differs from ONNX Runtime" in errors


def test_missing_compiler_leaves_parity_unchecked(small_controller, tmp_path, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "")
    result = leeway.export(small_controller, out=tmp_path)
    assert result.parity is None
    assert "No C compiler" in result.notes[-1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing --out c", "no controller missing"),
        ("controller.onnx --out c --format rust", "Unknown format 'rust'"),
        ("controller.onnx --out c --prefix a/b", "not a C identifier"),
        ("controller.onnx --out leeway.c", "is a file"),
        ("controller.onnx --out .", "not from an earlier export"),
        ("leeway.c --out c", "damaged"),
    ],
)
def test_bad_input_exits_with_2(run, small_controller, arguments, message):
    Path("leeway.c").write_text("int user_code;")
    exit_code, _, errors = run(f"export {arguments}")
    assert (exit_code, Path("leeway.c").read_text()) == (2, "int user_code;")
    assert message in errors


def test_public_function_imports_no_jax(small_controller, tmp_path):
    program = (
        "import sys, leeway.exporting, leeway.c_export;"
        "leeway.export(sys.argv[1], out=sys.argv[2], check=False); sys.exit('jax' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, small_controller, tmp_path], check=True)
