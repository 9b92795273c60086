"""Checkpoints: the complete training state in one safetensors file."""

import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from leeway.errors import InputError
from leeway.files import write_atomically
from leeway.runs.document import FORMAT_VERSION
from leeway.runs.migrations import migrate_array_name
from leeway.training.stage import State

_VERSION_1_KEYS = {"progress", "sha256"}  # Its metadata has no `format_version`.


@dataclass
class Progress:
    steps: dict[str, int] = field(default_factory=dict)  # Completed updates, by stage.
    metrics: list[dict[str, Any]] = field(default_factory=list)

    def copy(self) -> Progress:
        return Progress(dict(self.steps), list(self.metrics))


@dataclass
class Checkpoint:
    progress: Progress = field(default_factory=Progress)
    arrays: Mapping[str, np.ndarray] = field(default_factory=dict)
    path: Path | None = None  # For error messages.

    @classmethod
    def read(cls, path: Path) -> Checkpoint:
        """Verify the digest, then migrate the array names. Empty if `path` does not exist."""
        if not path.exists():
            return cls()
        damaged_error = InputError(
            f"{path} is damaged. Restore it, or delete it to restart training."
        )
        try:
            with safe_open(path, "numpy") as file:
                metadata = file.metadata()
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            stored = json.loads(metadata["leeway"])
            version = stored["format_version"] if stored.keys() - _VERSION_1_KEYS else 1
            if version < 1 or stored["sha256"] != _compute_digest(arrays, stored["progress"]):
                raise damaged_error
        except SafetensorError, AttributeError, KeyError, TypeError, ValueError:
            raise damaged_error from None
        if version > FORMAT_VERSION:
            raise InputError(f"{path} comes from a newer Leeway. Upgrade leeway-rl.")
        arrays = {migrate_array_name(name, version): array for name, array in arrays.items()}
        return cls(Progress(**stored["progress"]), arrays, path)

    def require_stages(self, stage_names: Collection[str]) -> None:
        """Raise `InputError` if the checkpoint holds a stage that is not in `stage_names`."""
        if unknown_names := self.progress.steps.keys() - stage_names:
            raise self.build_mismatch_error(f"the method has no stage '{min(unknown_names)}'")

    def restore_state(self, stage: str, template: State) -> State:
        """Return one stage's saved arrays in the structure of `template`.

        Args:
            stage: The stage's name.
            template: A tree of `jax.ShapeDtypeStruct`. The saved arrays must have exactly its
                names, shapes and dtypes.
        """
        expected = {
            _format_array_name(stage, path): _describe_array(leaf)
            for path, leaf in jax.tree.leaves_with_path(template)
        }
        stored = {
            name: _describe_array(array)
            for name, array in self.arrays.items()
            if name.startswith(f"{stage}.")
        }
        for name in expected | stored:
            if stored.get(name) != expected.get(name):
                raise self.build_mismatch_error(
                    f"array '{name}' is {stored.get(name, 'missing')}, expected "
                    f"{expected.get(name, 'no such array')}"
                )
        return jax.tree.map_with_path(
            lambda path, _: jax.device_put(self.arrays[_format_array_name(stage, path)]), template
        )

    def build_mismatch_error(self, cause: str) -> InputError:
        return InputError(
            f"{self.path} does not match this run: {cause}. Restore the run's own checkpoint, or "
            "use a new --out."
        )


def save(path: Path, states: Mapping[str, State], progress: Progress) -> None:
    """Write `states`, by stage name, atomically. Each array is named by its pytree path."""
    arrays = {
        _format_array_name(stage, leaf_path): np.asarray(leaf, order="C")
        for stage, state in states.items()
        for leaf_path, leaf in jax.tree.leaves_with_path(state)
    }
    stored = {
        "format_version": FORMAT_VERSION,
        "progress": asdict(progress),
        "sha256": _compute_digest(arrays, asdict(progress)),
    }
    write_atomically(path, safetensors.numpy.save(arrays, {"leeway": json.dumps(stored)}))


def _format_array_name(stage: str, path: tuple[Any, ...]) -> str:
    return f"{stage}.{jax.tree_util.keystr(path, simple=True, separator='.')}"


def _describe_array(array: np.ndarray | jax.ShapeDtypeStruct) -> str:
    return f"{array.dtype}{list(array.shape)}"


def _compute_digest(arrays: Mapping[str, np.ndarray], progress: Mapping[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(progress).encode())
    for name in sorted(arrays):
        digest.update(name.encode())
        digest.update(arrays[name].data)
    return digest.hexdigest()
