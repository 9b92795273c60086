"""Exports the trained policy as `controller.onnx`, with a numerical parity check."""

import json
from typing import Any

import jax
import numpy as np
import onnx

from leeway.data.log import Log
from leeway.data.preview import get_logged_previews
from leeway.errors import LeewayError
from leeway.exporting.graph import build_model
from leeway.exporting.guards import GuardedPolicy, build_guarded_policy
from leeway.exporting.lowering import lower_function
from leeway.exporting.simplify import simplify_graph
from leeway.methods.base import Method
from leeway.runtime.controller import (
    CHECKSUM_PLACEHOLDER,
    FORMAT_VERSION,
    INPUTS,
    NEXT_STATE,
    OUTPUTS,
    PREVIEW,
    STATE,
    add_checksum,
    open_session,
)
from leeway.training.stage import Problem, State

PARITY_ROW_COUNT = 256
ACTION_TOLERANCE = 1e-3  # Fraction of an action's range.
# Where two candidate actions' Q-values tie to the last digit, either runtime may pick either.
_MAX_MISMATCH_FRACTION = 0.02
# The reference runs twice, so optimizing it would take far longer than it saves.
_FAST_COMPILER_OPTIONS = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_opt_preset": "CPU_OPT_PRESET_FAST_COMPILE",
}


def export_controller(method: Method, state: State, problem: Problem) -> bytes:
    """Return the ONNX file of the guarded policy.

    Args:
        method: The training algorithm, which builds the policy from `state`.
        state: The final state of the last training stage.
        problem: The training log and its normalizer.
    """
    log, task = problem.log, problem.log.task
    policy = problem.wrap_policy(method.build_policy(state))
    act, state_size = build_guarded_policy(
        policy,
        method.get_support(state),
        log,
        problem.normalizer,
        problem.fallback_rows,
        problem.has_velocity_form,
    )
    rows = task.window_rows
    shapes = [(rows, len(task.signals)), (rows, len(task.actions)), (), (state_size,)]
    row_shapes = dict(zip((*INPUTS, STATE), shapes, strict=True))
    if preview_size := sum(task.previews.values()):
        row_shapes[PREVIEW] = (preview_size,)
    inputs, outputs = lower_function(act, row_shapes)
    outputs = simplify_graph(inputs, outputs, optional_inputs=inputs[len(INPUTS) :])
    model = build_model(inputs, dict(zip((*OUTPUTS, NEXT_STATE), outputs, strict=True)))
    _make_input_optional(model, STATE, np.zeros(state_size))
    if preview_size:
        _make_input_optional(model, PREVIEW, np.full(preview_size, np.nan))
    metadata: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "method": method.name,
        "has_dial": method.has_dial,
        "signals": list(task.signals),
        "actions": list(task.actions),
        "min": task.low.tolist(),
        "max": task.high.tolist(),
        "period": task.period,
        "history": rows,
        "needs_applied_action": task.uses_applied_actions,
        "typical_action": np.median(log.actions, axis=0).tolist(),
        "logged_ranges": dict(
            zip(task.signals, np.transpose(log.reading_range).tolist(), strict=True)
        ),
        "state_size": state_size,
        "task": task.model_dump(mode="json", exclude_defaults=True),
    } | ({"previews": task.previews} if preview_size else {})
    onnx.helper.set_model_props(
        model, {"leeway": json.dumps(metadata), "sha256": CHECKSUM_PLACEHOLDER}
    )
    onnx.checker.check_model(model)
    content = add_checksum(model.SerializeToString())
    check_parity(content, act, log, state_size)
    return content


def _make_input_optional(model: onnx.ModelProto, name: str, default_row: np.ndarray) -> None:
    """Default the input `name` to one row, which broadcasts against any batch size."""
    default = default_row[None].astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(default, name))
    (port,) = (port for port in model.graph.input if port.name == name)
    port.type.tensor_type.shape.dim[0].dim_param = f"{name}_batch"


def check_parity(model: bytes, act: GuardedPolicy, log: Log, state_size: int) -> None:
    """Compare the file with `act` on logged rows, in one batch and one row at a time.

    Each row is run without a state, and then its successor with the state that resulted.
    """
    session = open_session(model, "The exported controller")
    first_rows = np.linspace(0, max(len(log) - 2, 0), PARITY_ROW_COUNT).astype(int)
    dials = np.linspace(0, 1, PARITY_ROW_COUNT, dtype=np.float32)
    compiled = jax.jit(act, compiler_options=_FAST_COMPILER_OPTIONS)
    state = np.zeros((PARITY_ROW_COUNT, state_size), np.float32)
    exported_state: dict[str, np.ndarray] = {}
    for rows in (first_rows, np.minimum(first_rows + 1, len(log) - 1)):
        inputs = (*log.get_windows(rows), dials)
        preview = {PREVIEW: get_logged_previews(log, rows)} if log.task.previews else {}
        action, status, state = map(np.asarray, compiled(*inputs, state, *preview.values()))
        feed = dict(zip(INPUTS, inputs, strict=True)) | exported_state | preview
        for batch_size in (PARITY_ROW_COUNT, 1):
            outputs = [
                session.run(
                    None, {name: values[i : i + batch_size] for name, values in feed.items()}
                )
                for i in range(0, PARITY_ROW_COUNT, batch_size)
            ]
            exported_action, exported_status, exported_state[STATE] = map(
                np.concatenate, zip(*outputs, strict=True)
            )
            is_close = np.abs(exported_action - action) <= ACTION_TOLERANCE * (
                log.task.high - log.task.low
            )
            mismatch_fraction = 1 - (is_close.all(axis=1) & (exported_status == status)).mean()
            if mismatch_fraction > _MAX_MISMATCH_FRACTION:
                raise LeewayError(
                    "The exported controller differs from the trained one on "
                    f"{mismatch_fraction:.0%} of logged rows, so it was not written. The "
                    "checkpoint is kept; please report this."
                )
