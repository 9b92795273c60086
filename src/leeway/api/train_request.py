"""Resolves a `train` command against the run that its directory may already hold."""

from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from leeway.errors import build_validation_error
from leeway.files import StrPath
from leeway.methods.base import Method, Overrides
from leeway.plants.registry import load_simulator
from leeway.runs.directory import RunDirectory, RunRecord
from leeway.runs.identity import require_same_overrides, require_same_values
from leeway.simulators.base import StepFunction
from leeway.sysid.analysis import LogAnalysis
from leeway.training import jax_config
from leeway.training.settings import Settings
from leeway.training.stage import Problem, Stage


@dataclass(frozen=True)
class TrainingRequest:
    method: Method
    settings: Settings
    problem: Problem
    stages: list[Stage]  # Empty for a run of another method revision, which cannot be trained.
    record: RunRecord  # Saved for a new run, and compared with that of a stored one.
    notes: list[str]


def build_request(
    directory: RunDirectory,
    method: Method,
    preset: str,
    seed: int,
    overrides: Overrides,
    analysis: LogAnalysis,
    simulator: StrPath | StepFunction | None,
) -> TrainingRequest:
    """Resolve the settings, and build the stages. Writes nothing.

    A stored run keeps its stored settings, whatever this release's defaults and derivation give.

    Args:
        directory: The run directory, which need not exist.
        method: The requested method.
        preset: `fast` or `paper`.
        seed: The training seed.
        overrides: The settings that the command gives explicitly.
        analysis: Of the log as read, before the method chooses a history.
        simulator: As `train` takes it.
    """
    log = analysis.log
    command: dict[str, Any] = {"method": method.name, "preset": preset, "seed": seed}
    if stored := directory.read_record():
        require_same_values(directory.path, dict(stored), command)
        # Another revision may have had settings that this one lacks.
        removed_names = stored.settings.keys() - method.settings_class.get_aliases().values()
        overrides = {name: x for name, x in overrides.items() if name not in removed_names}
    settings, notes = (
        method.resolve_settings(preset, log.task, overrides, analysis, simulator is not None),
        [],
    )
    configured = settings.model_dump(mode="json")
    if stored:
        require_same_overrides(directory.path, stored, configured, overrides.keys())
    loaded_simulator = None if simulator is None else load_simulator(simulator, log.task)

    if stored and stored.method_revision != method.get_revision(stored.settings):
        names = stored.settings.keys() & Settings.get_aliases().values()
        settings = Settings.model_validate({name: stored.settings[name] for name in names})
        if "history" in stored.settings:
            log = log.with_history(stored.settings["history"])
        problem, stages = Problem.from_log(log, loaded_simulator if stored.simulator else None), []
        revision, values = stored.method_revision, stored.settings
    else:
        if stored:
            settings = _restore_settings(directory, settings, stored)
            notes = _describe_changed_defaults(settings.model_dump(mode="json"), configured)
        problem = method.build_problem(settings, analysis, loaded_simulator)
        stages = method.build_stages(settings, problem)
        values = settings.model_dump(mode="json")
        revision = method.get_revision(values)

    record = RunRecord(
        **command,
        method_revision=revision,
        task=problem.log.task.model_dump(mode="json", exclude_defaults=True),
        data={"transitions": len(problem.log), "sha256": problem.log.digest()},
        simulator=problem.simulator.compute_fingerprint(problem.log) if problem.simulator else None,
        settings=stored.settings if stored else values,
        overrides={name: value for name, value in values.items() if name in overrides},
        precision=jax_config.choose_precision(settings.precision),
        **jax_config.describe_machine(),
    )
    return TrainingRequest(method, settings, problem, stages, record, notes)


def _restore_settings(directory: RunDirectory, configured: Settings, stored: RunRecord) -> Settings:
    try:
        validated = configured.model_validate(stored.settings, by_name=False)
    except ValidationError as error:
        raise build_validation_error(f"{directory.record} has a bad setting", error) from None
    # Validation turns an integer default into a float, which could change the compiled update.
    changes = {name: value for name, value in validated if value != getattr(configured, name)}
    return configured.model_copy(update=changes)


def _describe_changed_defaults(stored: dict[str, Any], configured: dict[str, Any]) -> list[str]:
    changes = [
        f"{name} = {value} (now {configured[name]})"
        for name, value in stored.items()
        if value != configured[name] and name != "shortening"  # Which follows from `steps`.
    ]
    if not changes:
        return []
    return [
        f"The run keeps its stored settings: {', '.join(changes)}. Use a new --out to train with "
        "the current ones."
    ]
