"""`ExcitationPlan`: the offsets of a plant test, and the CSV file that holds them."""

import csv
import io
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from leeway.data.task import Task, is_same_period
from leeway.errors import InputError, require_known
from leeway.files import StrPath

TIME_COLUMN = "time"
_TIME_TOLERANCE = 0.01  # Periods. Allows for times that a spreadsheet has rounded.


@dataclass(frozen=True, eq=False)
class ExcitationPlan:
    """One row of offsets for each period. Every offset is 0 before the first and after the last.

    Attributes:
        period: Seconds between rows, or 1 if the task has no period.
        names: The task's name of each setpoint or action. The plant adds an action's offset to the
            output of the existing controller.
        offsets: [rows, names], in plant units.
    """

    period: float
    names: tuple[str, ...]
    offsets: np.ndarray

    def __len__(self) -> int:
        return len(self.offsets)

    def format_csv(self) -> bytes:
        """Return the file's content: `time` in seconds from the start, and a column per name."""
        rows = np.column_stack([self.period * np.arange(len(self)), self.offsets]) + 0.0  # No -0.
        lines = [[TIME_COLUMN, *self.names], *([f"{x:.12g}" for x in row] for row in rows.tolist())]
        return "".join(",".join(line) + "\n" for line in lines).encode()

    @classmethod
    def read(cls, path: StrPath, task: Task | None = None) -> Self:
        """Read a plan file.

        Args:
            path: The CSV file.
            task: If given, the columns must name its setpoints or actions, the period must be its
                own, and no offset may exceed the range of its signal.

        Raises:
            InputError: If the file is missing or malformed, or does not fit `task`.
        """
        if not Path(path).is_file():
            raise InputError(f"There is no plan file {path}. Write one with `leeway excite`.")
        try:
            names, rows = _parse_table(Path(path).read_bytes())
            plan = cls(_compute_period(rows[:, 0]), names, rows[:, 1:])
            if task is not None:
                plan._require_task_match(task)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        return plan

    def _require_task_match(self, task: Task) -> None:
        specs = task.setpoints | task.actions
        require_known("setpoint or action", self.names, specs)
        if task.period and not is_same_period(self.period, task.period):
            raise InputError(
                f"its rows are {self.period:g} s apart, and the task's period is {task.period:g} "
                "s. Write the plan again with this task."
            )
        for name, size in zip(self.names, abs(self.offsets).max(axis=0), strict=True):
            low, high = specs[name].min, specs[name].max
            if low is not None and high is not None and size > high - low:
                raise InputError(
                    f"{name} has an offset of {size:g}, which exceeds its range of {low:g} to "
                    f"{high:g}. Give offsets in the task's units."
                )


def _parse_table(content: bytes) -> tuple[tuple[str, ...], np.ndarray]:
    """Return the names after `time`, and the finite values [rows, 1 + names]."""
    try:
        reader = csv.reader(io.StringIO(content.decode("utf-8-sig"), newline=""), strict=True)
        lines = [(reader.line_num, [x.strip() for x in line]) for line in reader]
    except UnicodeDecodeError, csv.Error:
        raise InputError("it is not a CSV file in UTF-8. Save it as one.") from None
    (_, header), *lines = [line for line in lines if any(line[1])] or [(0, [""])]
    if header[0] != TIME_COLUMN or len(header) < 2 or not all(header):
        raise InputError(
            f"its header must be {TIME_COLUMN} and the names of the offsets, separated by commas."
        )
    name, count = Counter(header[1:]).most_common(1)[0]
    if count > 1:
        raise InputError(f"it has {count} columns named {name}. Keep one.")
    if len(lines) < 2:
        raise InputError(f"it has {len(lines)} rows of offsets. Give at least 2.")
    rows = np.empty((len(lines), len(header)))
    for row, (line_number, cells) in zip(rows, lines, strict=True):
        try:
            row[:] = [*map(float, cells)] if len(cells) == len(header) else np.nan
        except ValueError:
            row[:] = np.nan
        if not np.isfinite(row).all():
            raise InputError(f"line {line_number} must hold {len(header)} finite numbers.")
    return tuple(header[1:]), rows


def _compute_period(times: np.ndarray) -> float:
    period = float(times[-1] / (len(times) - 1))
    if period <= 0 or abs(times - period * np.arange(len(times))).max() > _TIME_TOLERANCE * period:
        raise InputError(f"{TIME_COLUMN} must start at 0 and rise by one period in each row.")
    return period
