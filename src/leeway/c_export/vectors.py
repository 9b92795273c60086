"""Test vectors: synthetic inputs, healthy and faulty, with ONNX Runtime's outputs for them."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from leeway.runtime.controller import STATUSES, Controller

_HEALTHY_ROW_COUNT = 100  # Beyond the window's length.
_LEAD_ROW_COUNT, _FAULT_ROW_COUNT, _RECOVERY_ROW_COUNT = 3, 3, 6
_FREEZE_ROW_COUNT = 32  # The freeze check usually trips at the 12th to the 29th repeat.
_MAX_FAULTY_INPUTS = 6  # Evenly spaced over the signals and the readbacks.
_NOISE = 0.005  # Of a signal's span. Small enough for the jump check of a slow plant.
_CYCLE_ROW_COUNTS = 150, 300  # The range of the period of each signal's sine wave.
_AMPLITUDE = 0.15  # Of a signal's span.
_DIALS = 1.0, 0.5, 0.0, 0.25, 0.75
_ROWS_PER_DIAL = 7


class Vector(NamedTuple):
    """The arguments and the expected results of one call of `leeway_step`."""

    resets_state: bool
    observation: np.ndarray  # [signals]
    previous_action: np.ndarray  # [actions]
    preview: np.ndarray  # [sum of the previews]
    dial: float
    action: np.ndarray  # [actions]
    status: int


class _Episode(NamedTuple):
    row_count: int
    faulty_input: int | None = None  # An index into the signals, readbacks and preview.
    fault: str | float | None = None  # "jump", "freeze", or the value that replaces the input.
    offset: float = 0.0  # Of each signal's span: its distance from the center of its range.


def generate_vectors(
    controller: Controller, signal_ranges: Mapping[str, tuple[float, float]], seed: int = 0
) -> list[Vector]:
    """Run `controller` on episodes of synthetic inputs. No logged row is included.

    Args:
        controller: The reference. Its state is overwritten.
        signal_ranges: The usual minimum and maximum of each signal, in plant units.
        seed: The seed of the signals' noise, phases and periods.
    """
    rng, metadata = np.random.default_rng(seed), controller.metadata
    low, high = np.array([signal_ranges[name] for name in controller.signals]).T
    typical_action = np.array(metadata["typical_action"])
    is_discrete = ["values" in spec for spec in metadata["task"]["actions"].values()]
    previews = {controller.signals.index(x): count for x, count in controller.previews.items()}
    spans = np.concatenate(
        [
            high - low,
            np.subtract(metadata["max"], metadata["min"]),
            *(np.full(count, high[column] - low[column]) for column, count in previews.items()),
        ]
    )
    input_count, vectors = len(low) + len(typical_action), []
    for episode in _list_episodes(input_count, len(spans) - input_count, controller.history):
        row_indices = np.arange(episode.row_count + max(previews.values(), default=0))
        cycles = row_indices[:, None] / rng.uniform(*_CYCLE_ROW_COUNTS, len(low))
        fractions = 0.5 + episode.offset + _AMPLITUDE * np.sin(2 * np.pi * cycles)
        signals = low + (high - low) * rng.normal(fractions, _NOISE)
        controller.reset()
        action, row = typical_action, np.zeros(len(spans), np.float32)
        for index in range(episode.row_count):
            # Without a plant an integrator would wind up, so the readback is pulled back.
            readback = np.where(is_discrete, action, (action + typical_action) / 2)
            future = [signals[index + 1 :][:count, column] for column, count in previews.items()]
            previous_row, row = row, np.concatenate([signals[index], readback, *future], dtype="f4")
            is_faulty = _LEAD_ROW_COUNT <= index < episode.row_count - _RECOVERY_ROW_COUNT
            if is_faulty and (column := episode.faulty_input) is not None:
                values = {"jump": row[column] + 3 * spans[column], "freeze": previous_row[column]}
                row[column] = values.get(episode.fault, episode.fault)
            dial = _DIALS[len(vectors) // _ROWS_PER_DIAL % len(_DIALS)]
            vectors.append(vector := _compute_vector(controller, row, dial, index))
            action = vector.action
    return vectors


def _compute_vector(controller: Controller, row: np.ndarray, dial: float, index: int) -> Vector:
    """Run period `index` of an episode. `row` is the signals, the readbacks and the preview."""
    names = controller.signals + controller.actions
    readings: dict[str, Any] = dict(zip(names, row, strict=False))
    start = len(names)
    for name, count in controller.previews.items():
        readings[name] = [readings[name], *row[start : start + count]]
        start += count
    move = controller.act(readings, dial, timestamp=index * (controller.metadata["period"] or 1))
    observation, readback, preview = np.split(row, [len(controller.signals), len(names)])
    status = STATUSES.index(move.status)
    return Vector(index == 0, observation, readback, preview, dial, np.asarray(move), status)


def _list_episodes(input_count: int, preview_size: int, history: int) -> Iterator[_Episode]:
    yield _Episode(history + _HEALTHY_ROW_COUNT)
    margin = _LEAD_ROW_COUNT + _RECOVERY_ROW_COUNT
    for offset in (-0.3, 0.3, -1.0, 0.9, 2.0):  # The dial fades outside the logged range.
        yield _Episode(margin, offset=offset)
    columns = np.linspace(0, input_count - 1, min(input_count, _MAX_FAULTY_INPUTS)).astype(int)
    if preview_size:
        columns = np.append(columns, input_count + preview_size - 1)
    faults = np.nan, np.inf, -9999.0, 0.0, "jump"
    for column, fault in itertools.product(columns.tolist(), faults):
        yield _Episode(margin + _FAULT_ROW_COUNT, column, fault)
    yield _Episode(margin + _FREEZE_ROW_COUNT, 0, "freeze")
