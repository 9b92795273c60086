"""Checks that a repeated `train` command describes the stored run."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from leeway.errors import InputError
from leeway.runs.directory import RunRecord

type TaskDump = Mapping[str, Any]  # `Task.model_dump(mode="json", exclude_defaults=True)`.

_SIGNAL_GROUPS = ("observations", "disturbances", "setpoints", "actions")

# The task keys that training ignores, as `key` or `group.key`. A repeated command may change them.
VERDICT_KEYS = frozenset({"extrapolate"})
# A setpoint's range is not among these, because training samples from it.
GUARD_KEYS = frozenset(
    {"actions.fallback"}
    | {f"{group}.{key}" for group in ("observations", "disturbances") for key in ("min", "max")}
)
# These reach training only through the data, whose hash is compared.
READER_KEYS = frozenset({"encoding", "decimal", "day_first", "time_unit", "long_table"})


def find_changed_task_keys(stored: TaskDump, requested: TaskDump) -> set[str]:
    """Return the keys that differ: `key`, `group.key`, or `group` for its names or their order."""
    changed = _find_changed_keys(stored, requested) - {*_SIGNAL_GROUPS}
    for group in _SIGNAL_GROUPS:
        stored_signals, signals = stored.get(group, {}), requested.get(group, {})
        if list(stored_signals) != list(signals):
            changed.add(group)
            continue
        for name, spec in signals.items():
            changed |= {f"{group}.{key}" for key in _find_changed_keys(stored_signals[name], spec)}
    return changed


def find_changed_training_keys(stored: TaskDump, requested: TaskDump) -> set[str]:
    return find_changed_task_keys(stored, requested) - VERDICT_KEYS - GUARD_KEYS - READER_KEYS


def require_same_values(
    directory: Path, stored: Mapping[str, Any], requested: Mapping[str, Any]
) -> None:
    """Raise `InputError` for the first key of `requested` with another value in `stored`."""
    for key, value in requested.items():
        if stored.get(key) != value:
            raise _build_error(directory, f"{key} = {stored.get(key)}, not {value}")


def require_same_overrides(
    directory: Path,
    record: RunRecord,
    configured: Mapping[str, Any],
    override_names: Collection[str],
) -> None:
    """Check the settings that either command gave explicitly. The others keep their stored values.

    Args:
        directory: The run directory, for the error message.
        record: The stored run.
        configured: Every setting that the repeated command would give a new run, as JSON values.
        override_names: The settings that the repeated command gives explicitly.
    """
    explicit = {name: value for name, value in configured.items() if name in override_names}
    require_same_values(directory, record.settings, explicit)
    stored_names = list(record.overrides)
    if record.settings["shortening"] < 1 and "shortening" not in override_names:
        stored_names.append("steps")  # Which a version 1 run of `leeway` shows in no other way.
    for name in stored_names:
        if name in configured and configured[name] != record.settings[name]:
            cause = f"{name} = {record.settings[name]}, which this command does not set"
            raise _build_error(directory, cause)


def require_same_run(directory: Path, record: RunRecord, requested: RunRecord) -> None:
    """Raise `InputError` unless `requested` describes the training that `record` stores."""
    scalars = requested.model_dump(include={"method", "method_revision", "preset", "seed"})
    require_same_values(directory, dict(record), scalars)
    if changed_keys := find_changed_training_keys(record.task, requested.task):
        raise _build_error(directory, f"a different task ({', '.join(sorted(changed_keys))})")
    if record.data != requested.data:
        raise InputError(
            f"{directory} holds a run with different data ({record.data['transitions']} "
            f"transitions; this log gives {requested.data['transitions']}). Give its original "
            "log. If this is that log, this release reads it differently (see `leeway inspect`): "
            "train with a new --out. A finished run still works with `tune` and `report`."
        )
    if record.simulator != requested.simulator:
        raise _build_error(directory, "a different simulator")
    require_same_values(directory, record.settings, requested.settings)


def _find_changed_keys(stored: Mapping[str, Any], requested: Mapping[str, Any]) -> set[str]:
    return {key for key in {*stored, *requested} if stored.get(key) != requested.get(key)}


def _build_error(directory: Path, difference: str) -> InputError:
    return InputError(
        f"{directory} holds a run with {difference}. Repeat its command to resume it, or use a "
        "new --out."
    )
