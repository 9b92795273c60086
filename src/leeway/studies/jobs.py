"""Expands a study file into jobs, and computes the digests that identify them and their inputs."""

import hashlib
import os
import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from leeway.errors import InputError, build_validation_error
from leeway.registry import is_python_file
from leeway.runs.document import StrictModel
from leeway.studies.config import (
    AnalysisConfig,
    DatasetConfig,
    EntryConfig,
    EvaluationProtocol,
    LogSource,
    Study,
)

InputFiles = tuple[str, ...]  # Paths as written in the study file.


class TrainingConfig(StrictModel):
    method: str | None = None  # None selects the behavior policy.
    preset: str = "fast"
    simulator: str | None = None  # One of the plant's variants, or a Python file.
    settings: dict[str, Any] = Field(default_factory=dict)

    @property
    def simulator_script(self) -> str | None:
        return self.simulator if is_python_file(self.simulator) else None


class Job(StrictModel):
    """Everything that determines one result, except the contents of its input files.

    It contains nothing machine-specific, so its `key` is the same on every machine.
    """

    source: LogSource
    real: bool  # The log is read from `source.file`, and not regenerated.
    training: TrainingConfig
    seed: int
    protocol: EvaluationProtocol
    measures: AnalysisConfig

    @property
    def key(self) -> str:
        """The job's digest. It omits defaults, so a new optional field does not change it."""
        return compute_digest(self.model_dump_json(exclude_defaults=True))

    @property
    def input_files(self) -> InputFiles:
        """The files that the job reads. A policy with no suffix and no directory is built in."""
        log, policy = self.source.file if self.real else None, self.source.policy
        if policy and Path(policy).stem == policy:
            policy = None
        scripts = filter(
            is_python_file, (self.training.simulator, self.training.method, self.source.plant)
        )
        return tuple(name for name in (log, policy, *scripts) if name)

    def qualify_simulator_name(self, plant_name: str) -> str:
        """Return a built-in simulator's full name: `hopper:multi` for `multi` or `hopper:multi`."""
        name = str(self.training.simulator)
        return name if ":" in name else f"{plant_name}:{name}"


class PlannedRun(StrictModel):
    """A job, with its position in the study's grid."""

    data: str
    entry: str
    variant: dict[str, Any]  # The values of the entry's varied settings.
    job: Job

    @property
    def label(self) -> str:
        """The entry's name and varied settings. It also seeds the bootstrap."""
        return " ".join([self.entry, *(f"{key}={value}" for key, value in self.variant.items())])

    @property
    def labels(self) -> list[str]:
        """`label`, and that of the selected checkpoint if the job selects one."""
        has_selection = self.job.training.method and self.job.protocol.snapshots > 1
        return [self.label, f"{self.label}, selected"] if has_selection else [self.label]

    @property
    def name(self) -> str:
        return f"{self.data}: {self.label}, seed {self.job.seed}"


def plan_runs(study: Study, study_directory: Path) -> Iterator[PlannedRun]:
    """Yield one run for each point of each entry's grid. Paths start at `study_directory`."""
    for name, entry in study.entries.items():
        for dataset, seed, *values in product(*study.build_grid_axes(entry)):
            variant = dict(zip(entry.vary, values, strict=True))
            if study.data[dataset].relogged and not entry.method:
                raise InputError(
                    f"Data set '{dataset}' is relogged, which needs a method. Exclude it from the "
                    f"entry '{name}'."
                )
            try:
                job = _build_job(study.data[dataset], entry, variant, seed, study_directory)
            except ValidationError as error:
                raise build_validation_error(f"Entry '{name}'", error) from None
            yield PlannedRun(data=dataset, entry=name, variant=variant, job=job)


def _build_job(
    dataset: DatasetConfig,
    entry: EntryConfig,
    variant: dict[str, Any],
    seed: int,
    study_directory: Path,
) -> Job:
    settings = entry.settings | variant
    rows = settings.pop("rows", entry.rows or dataset.rows)
    simulator = dataset.simulator if entry.simulator is None and entry.method else entry.simulator
    sweeps = dict(sorted(dataset.sweeps.items()))
    return Job(
        source=_extract_fields(dataset, LogSource, rows=rows),
        real=bool(
            dataset.file
            and (not dataset.is_regenerable or resolve_path(dataset.file, study_directory).exists())
        ),
        training=TrainingConfig(
            method=entry.method,
            preset=entry.preset,
            simulator=simulator or None,
            settings=dict(sorted(settings.items())),
        ),
        seed=seed,
        protocol=_extract_fields(dataset, EvaluationProtocol, sweeps=sweeps),
        measures=_extract_fields(entry, AnalysisConfig),
    )


def _extract_fields[Model: BaseModel](
    source: BaseModel, model_type: type[Model], **overrides: Any
) -> Model:
    """Build a `model_type` from the fields that it shares with `source`, and `overrides`."""
    return model_type(**source.model_dump(include={*model_type.model_fields}) | overrides)


def resolve_path(path: str, study_directory: Path) -> Path:
    """Expand `~` and environment variables in `path`, and resolve it against `study_directory`."""
    expanded = os.path.expanduser(os.path.expandvars(path))  # noqa: PTH111 (it never raises)
    return study_directory / expanded


def resolve_script(name: str, study_directory: Path) -> str:
    """Return the full path of a Python file, and any other `name` unchanged."""
    return str(resolve_path(name, study_directory)) if is_python_file(name) else name


def identify_script(name: str, study_directory: Path) -> str:
    """Return a digest of a Python file's contents, and any other `name` unchanged."""
    return hash_contents(resolve_path(name, study_directory)) if is_python_file(name) else name


def compute_digest(*parts: object) -> str:
    """Return the first 12 hexadecimal digits of the SHA-256 of `parts`, joined as strings."""
    return hashlib.sha256("".join(map(str, parts)).encode()).hexdigest()[:12]


def hash_contents(path: Path) -> str:
    """Return a digest of a file, a directory, or a script with its local imports. "" if missing."""
    digests, files = [], sorted(path.rglob("*")) if path.is_dir() else [path]
    if (path / "controller.onnx").is_file():  # Evaluating a run changes its other files.
        files = [path / "controller.onnx"]
    if is_python_file(path) and path.is_file():
        files = _find_script_files(path)
    for file in files:
        if file.is_file():
            with file.open("rb") as stream:
                digests.append(hashlib.file_digest(stream, "sha256").hexdigest())
    return compute_digest(*digests) if digests else ""


def _find_script_files(script: Path) -> list[Path]:
    """Return `script` and its transitive imports that are in the same directory."""
    files, directory = [script], script.parent
    for file in files:  # A breadth-first search: the loop appends to `files`.
        for identifier in sorted({*re.findall(r"\w+", _read_import_lines(file))}):
            matches = [
                *directory.glob(f"{identifier}.py"),
                *sorted(directory.glob(f"{identifier}/**/*.py")),
            ]
            files += [match for match in matches if match not in files]
    return files


def _read_import_lines(file: Path) -> str:
    lines = file.read_text("utf-8", "replace").splitlines()
    return " ".join(line for line in lines if "import" in line)
