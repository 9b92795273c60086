"""Run an exported controller. Needs only NumPy and ONNX Runtime."""

import hashlib
import json
import math
import operator
import struct
import threading
import time
from collections.abc import Iterator, Mapping
from numbers import Real
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnxruntime
from numpy.typing import ArrayLike, DTypeLike

from leeway.errors import InputError, require_fraction
from leeway.files import StrPath

FORMAT_VERSION = 2
INPUTS = ("observation", "previous_action", "dial")
OUTPUTS = ("action", "status")
STATE, NEXT_STATE = "state", "next_state"  # An optional input and an output, from version 2 on.
PREVIEW = "preview"  # An optional input, only where the task has a previewed signal.
_LATE_PERIODS = 1.5  # A call more than this many periods after the previous one is late.
_MIN_LATE_SECONDS = 0.25  # Lets a simulation of a fast plant run slower than real time.
_PAUSE_RATIO = 4  # An interval this many times the usual one, plus _PAUSE_SECONDS, is a pause.
_PAUSE_SECONDS = 1
_FLOAT_BYTES = 4
_MAX_ELAPSED_PERIODS = 1000  # Keeps the scaled jump limits finite in float32.
CHECKSUM_PLACEHOLDER = "?" * 64  # In place of the file's own hash, while that is computed.
_CORRUPT_FILE_MESSAGE = (
    "{} is damaged, or has been edited. Copy it again, or repeat its train command."
)

Status = Literal["ok", "unfamiliar", "tripped", "degraded", "late"]
# Indexed by the file's `status` output. The file has no clock, so only `Controller` reports "late".
STATUSES: tuple[Status, ...] = ("ok", "unfamiliar", "tripped", "degraded")


class Move(Mapping[str, float]):
    """The actions to apply, by name. `numpy.asarray(move)` gives them in the task's order."""

    def __init__(self, actions: dict[str, float], status: Status) -> None:
        self._actions = actions
        self.status = status

    def __getitem__(self, name: str) -> float:
        return self._actions[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._actions)

    def __len__(self) -> int:
        return len(self._actions)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(list(self._actions.values()), dtype)

    def __repr__(self) -> str:
        return f"Move({self._actions}, status={self.status!r})"


class Controller:
    """A `controller.onnx` file, or the run directory that holds one, with its history and state.

    It may be shared between threads: calls that use its history or state run one at a time.
    """

    def __init__(self, path: StrPath) -> None:
        file = Path(path) / "controller.onnx" if Path(path).is_dir() else Path(path)
        if not file.is_file():
            raise InputError(f"There is no controller {file}. Check the path, or finish training.")
        self._session = open_session(content := file.read_bytes(), str(file))
        try:
            stored = self._session.get_modelmeta().custom_metadata_map
        except UnicodeDecodeError:
            raise InputError(_CORRUPT_FILE_MESSAGE.format(file)) from None
        if not {"leeway", "sha256"} <= stored.keys():
            raise InputError(f"{file} was not exported by Leeway. Use a run's controller.onnx.")
        if (
            add_checksum(content.replace(stored["sha256"].encode(), CHECKSUM_PLACEHOLDER.encode()))
            != content
        ):
            raise InputError(_CORRUPT_FILE_MESSAGE.format(file))
        self.sha256: str = stored["sha256"]
        self.metadata: dict[str, Any] = json.loads(stored["leeway"])
        if self.metadata["format_version"] > FORMAT_VERSION:
            raise InputError(f"{file} comes from a newer Leeway. Upgrade leeway-rl to run it.")
        self.signals: list[str] = self.metadata["signals"]
        self.actions: list[str] = self.metadata["actions"]
        self.history: int = self.metadata["history"]
        # The number of future values that each previewed signal takes.
        self.previews: dict[str, int] = self.metadata.get("previews", {})
        self._state_size: int = self.metadata.get("state_size", 0)  # Version 1 has no state.
        self._get_inputs = operator.itemgetter(*self.signals, *self.actions)
        self._lock = threading.Lock()
        self._bind_buffers()
        self.reset()

    def reset(self) -> None:
        """Forget the history and every latched fault, as at the start of an episode."""
        with self._lock:
            self._last_call_time: float | None = None
            self._last_interval = 0.0
            self._last_action[:] = self.metadata["typical_action"]
            self._state[:] = 0

    def set_last_action(self, actions: Mapping[str, float]) -> None:
        """Replace the last output, as a PID's tracking input does. The history and latches remain.

        Args:
            actions: The finite values, by name, that something else has applied instead.
        """
        with self._lock:
            # The state has a jump factor for each input, and then each input's reference.
            start = 2 * len(self.signals) + len(self.actions)
            for name, value in actions.items():
                self._last_action[index := self.actions.index(name)] = value
                if self._state_size:
                    self._state[start + index] = value

    def act(
        self,
        readings: Mapping[str, Any] | ArrayLike,
        dial: float = 0.0,
        *,
        timestamp: float | None = None,
    ) -> Move:
        """Return the move for one period.

        Args:
            readings: The signals by name, and under each action's name the value now applied. An
                array holds the signals in the task's order and then, if known, the applied actions.
                A previewed signal is a sequence: its present value, then its future ones.
            dial: From 0, which imitates the log, to 1.
            timestamp: The plant's time in seconds, for a simulation that runs slower than real
                time. The default is the system's monotonic clock.
        """
        if not (type(dial) is float and 0 <= dial <= 1):  # The general check is slower.
            require_fraction("The dial", dial)
        if timestamp is not None and not (isinstance(timestamp, Real) and math.isfinite(timestamp)):
            raise InputError(f"timestamp must be a finite number of seconds, not {timestamp!r}.")
        with self._lock:
            row = self._pack_row(self._take_previews(readings) if self.previews else readings)
            is_late, restarts = self._track_timing(
                time.monotonic() if timestamp is None else timestamp
            )
            signals, readbacks = row[: self._signal_bytes], row[self._signal_bytes :]
            observation, previous_action = self._observation, self._previous_action
            if restarts:
                observation[:] = signals * self.history
                previous_action[:] = readbacks * self.history
            else:
                observation[:] = observation[len(signals) :] + signals
                previous_action[:] = previous_action[len(readbacks) :] + readbacks
            self._dial[0] = 0 if is_late else dial
            self._session.run_with_iobinding(self._binding)
            actions, status = self._last_action.tolist(), STATUSES[int(self._status[0])]
        if is_late and status in ("ok", "unfamiliar"):
            status = "late"
        return Move(dict(zip(self.actions, actions)), status)  # noqa: B905 (a keyword is slower)

    def act_batch(
        self,
        observation: np.ndarray,
        previous_action: np.ndarray,
        dial: ArrayLike = 0.0,
        preview: np.ndarray | None = None,
    ) -> list[np.ndarray]:
        """Run the file without state on windows that the caller keeps.

        Args:
            observation: Shape [batch, history, signals], oldest row first.
            previous_action: Shape [batch, history, actions].
            dial: A scalar, or shape [batch].
            preview: Shape [batch, sum of `previews`], or None, which holds the present values.

        Returns:
            The actions, of shape [batch, actions], and the status numbers, of shape [batch].
        """
        return self._session.run(
            OUTPUTS, self._build_feed(observation, previous_action, dial, preview)
        )

    def step_batch(
        self,
        observation: np.ndarray,
        previous_action: np.ndarray,
        dial: ArrayLike = 0.0,
        state: np.ndarray | None = None,
        preview: np.ndarray | None = None,
    ) -> list[np.ndarray]:
        """Run the file like `act_batch`, with the guards that need state between periods.

        Args:
            observation: Shape [batch, history, signals], oldest row first.
            previous_action: Shape [batch, history, actions].
            dial: A scalar, or shape [batch].
            state: The previous call's last result, or None in the first period. Each row belongs
                to one episode, and a row of zeros starts an episode.
            preview: As in `act_batch`.

        Returns:
            The actions, the status numbers, and the next state, of shape [batch, state_size].
        """
        feed = self._build_feed(observation, previous_action, dial, preview)
        shape = len(observation), self._state_size
        state = np.zeros(shape, np.float32) if state is None else np.asarray(state, np.float32)
        if state.shape != shape:
            raise InputError(
                f"state must have shape {shape}, not {state.shape}. Pass the state that the "
                "previous call returned, or None."
            )
        if not self._state_size:
            return [*self._session.run(OUTPUTS, feed), state]
        return self._session.run((*OUTPUTS, NEXT_STATE), feed | {STATE: state})

    def _build_feed(
        self,
        observation: np.ndarray,
        previous_action: np.ndarray,
        dial: ArrayLike,
        preview: np.ndarray | None,
    ) -> dict[str, np.ndarray]:
        inputs = (observation, previous_action, np.full(len(observation), dial))
        feed = dict(zip(INPUTS, inputs, strict=True))
        if self.previews and preview is not None:
            if np.shape(preview) != (shape := (len(observation), len(self._preview))):
                raise InputError(
                    f"preview must have shape {shape}, not {np.shape(preview)}. Give the future "
                    f"values of {', '.join(self.previews)}, in that order."
                )
            feed[PREVIEW] = preview
        return {name: np.asarray(x, np.float32) for name, x in feed.items()}

    def _take_previews(self, readings: Any) -> Any:
        """Write the future values to the preview buffer, and return the present readings."""
        is_mapping = hasattr(readings, "keys")
        try:
            present: Any = dict(readings) if is_mapping else list(readings)
        except TypeError:
            return readings  # `_convert_row` names the error.
        start = 0
        for name, count in self.previews.items():
            key = name if is_mapping else self.signals.index(name)
            if key not in (present if is_mapping else range(len(present))):
                continue  # As above.
            try:
                values = np.asarray(present[key], np.float32)
            except (TypeError, ValueError) as error:
                raise InputError(f"Readings must be numbers: {error}.") from None
            if values.shape != (count + 1,):
                raise InputError(
                    f"{name} has preview = {count}, so it takes a sequence of {count + 1} values, "
                    f"not {values.size}. Give the present value first, and NaN for an unknown one."
                )
            present[key], self._preview[start : start + count] = values[0], values[1:]
            start += count
        return present

    def _bind_buffers(self) -> None:
        """Allocate the buffers that the session reads and writes in place.

        They are byte arrays and memory views, whose element access is much faster than NumPy's.
        """
        self._row_format = struct.Struct(f"={len(self.signals) + len(self.actions)}f")
        self._signal_bytes = _FLOAT_BYTES * len(self.signals)
        self._observation = bytearray(self.history * self._signal_bytes)
        self._previous_action = bytearray(self.history * _FLOAT_BYTES * len(self.actions))
        windows = [
            np.frombuffer(buffer, np.float32).reshape(1, self.history, -1)
            for buffer in (self._observation, self._previous_action)
        ]
        self._last_action = np.zeros(len(self.actions), np.float32)
        self._state = np.zeros(self._state_size, np.float32)
        dial, status = np.zeros((2, 1), np.float32)
        self._dial, self._status = dial.data, status.data
        inputs: dict[str, np.ndarray] = dict(zip(INPUTS, (*windows, dial), strict=True))
        outputs: dict[str, np.ndarray] = dict(
            zip(OUTPUTS, (self._last_action[None], status), strict=True)
        )
        if self._state_size:
            # One buffer suffices: the node that writes it depends on every node that reads it.
            inputs[STATE] = outputs[NEXT_STATE] = self._state[None]
        self._preview = np.zeros(sum(self.previews.values()), np.float32)
        if self.previews:
            inputs[PREVIEW] = self._preview[None]
        self._binding, to_ort_value = (
            self._session.io_binding(),
            onnxruntime.OrtValue.ortvalue_from_numpy,
        )
        for name, array in inputs.items():
            self._binding.bind_ortvalue_input(name, to_ort_value(array))
        for name, array in outputs.items():
            self._binding.bind_ortvalue_output(name, to_ort_value(array))

    def _track_timing(self, now: float) -> tuple[bool, bool]:
        """Record a call at `now` seconds. Return if it is late, and if the history restarts."""
        last_call_time, self._last_call_time = self._last_call_time, now
        if last_call_time is None:
            return False, True
        interval, period = now - last_call_time, self.metadata["period"] or math.inf
        if not self._state_size:  # Version 1 restarts the history after any late call, silently.
            return False, interval > _LATE_PERIODS * period + _PAUSE_SECONDS
        last_interval, self._last_interval = self._last_interval, interval
        if interval <= _LATE_PERIODS * period or interval <= _MIN_LATE_SECONDS:
            return False, False
        # The state starts with each input's factor on its jump limit.
        input_count = len(self.signals) + len(self.actions)
        self._state[:input_count] *= min(interval / period, _MAX_ELAPSED_PERIODS)
        # A slow loop needs its history. After a pause, the old rows would cause a bump.
        return True, interval > _PAUSE_RATIO * max(period, last_interval) + _PAUSE_SECONDS

    def _pack_row(self, readings: Mapping[str, float] | ArrayLike) -> bytes:
        """Return the signals and then the applied actions, as float32."""
        if type(readings) is dict and self._state_size:
            try:
                return self._row_format.pack(*self._get_inputs(readings))
            except KeyError, OverflowError, struct.error:
                pass  # The general path fills in readbacks, takes None for NaN, and names errors.
        row = self._convert_row(readings)
        if not self._state_size:
            # Version 1 cannot hold the last move on a non-finite readback, so replace it and trip.
            readbacks = row[len(self.signals) :]
            if not math.isfinite(sum(readbacks.tolist())):
                row[0] = np.nan
                readbacks[:] = np.where(np.isfinite(readbacks), readbacks, self._last_action)
        return row.tobytes()

    def _convert_row(self, readings: Mapping[str, float] | ArrayLike) -> np.ndarray:
        """Return the signals and then the applied actions, of shape [signals + actions]."""
        required = self.signals + (self.actions if self.metadata["needs_applied_action"] else [])
        values: Any = readings
        if hasattr(readings, "keys"):
            if missing := [name for name in required if name not in values]:
                raise InputError(f"Missing readings: {', '.join(missing)}. Give them at each call.")
            applied = map(values.get, self.actions, self._last_action.tolist(), strict=True)
            values = [*(values[name] for name in self.signals), *applied]
        try:
            row = np.array(values, np.float32)
        except (TypeError, ValueError) as error:
            raise InputError(f"Readings must be numbers: {error}.") from None
        if row.shape == (len(self.signals) + len(self.actions),):
            return row
        if row.shape == (len(required),):
            return np.concatenate([row, self._last_action])
        raise InputError(f"Give {len(required)} readings ({', '.join(required)}), not {row.shape}.")


def add_checksum(model: bytes) -> bytes:
    """Replace `CHECKSUM_PLACEHOLDER` with the SHA-256 of `model`, to detect corrupt weights."""
    return model.replace(CHECKSUM_PLACEHOLDER.encode(), hashlib.sha256(model).hexdigest().encode())


def open_session(model: bytes, label: str) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    # One row is too little work to parallelize, and idle pool threads spin on the plant's computer.
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = False  # The system allocator is 2% faster on one row.
    options.log_severity_level = 4  # Fatal only: errors are raised as exceptions.
    try:
        return onnxruntime.InferenceSession(
            model, options, providers=["CPUExecutionProvider"], enable_fallback=False
        )
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        raise InputError(_CORRUPT_FILE_MESSAGE.format(label)) from error
