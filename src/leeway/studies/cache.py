"""A content-addressed cache of the logs, runs and evaluations that a study's jobs need.

File locks ensure that each artifact is built once for all jobs that share a work directory.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from filelock import FileLock

from leeway.api.tune import tune
from leeway.data.log import Log
from leeway.data.window import Window
from leeway.errors import InputError
from leeway.evaluation.collection import collect_log
from leeway.evaluation.steady_state import compute_max_offset
from leeway.evaluation.sweeps import Evaluation, run_sweep
from leeway.methods import find_method
from leeway.plants.base import Plant, Scoring
from leeway.plants.policies import build_mean_policy, load_policy
from leeway.plants.registry import load_plant
from leeway.readers import d4rl
from leeway.readers.archives import write_archive
from leeway.readers.reading import read_log
from leeway.runs.directory import RunDirectory, RunRecord
from leeway.runs.document import VersionedDocument
from leeway.studies.config import LogPart
from leeway.studies.jobs import (
    Job,
    compute_digest,
    hash_contents,
    identify_script,
    resolve_path,
    resolve_script,
)
from leeway.sysid.analysis import LogAnalysis

if TYPE_CHECKING:
    from leeway.methods.base import Method

_EVALUATION_SEED = 1  # Tuning samples its own seeds.
_SELECTION_SEED = 2  # Selecting on the evaluation's own episodes would bias its returns upward.


class PolicyRef(NamedTuple):
    """A reference to a behavior policy or a trained controller.

    Attributes:
        source: The name or path to pass to `load_policy`.
        key: The policy's identity in cache keys: its name, or a digest of its contents.
        dial: The dial at which a controller runs.
        epsilon: The fraction of random actions. An evaluation replaces them by their mean.
    """

    source: str | Path
    key: str
    dial: float = 0
    epsilon: float = 0


class CachedEvaluation(VersionedDocument):
    remedy = "delete it"

    evaluation: Evaluation
    distance: float | None = None  # Mean Euclidean distance from the action at dial 0.
    offset: float | None = None  # Maximum steady-state offset, on a process plant.


class TrainingTime(VersionedDocument):
    remedy = "delete it"

    seconds: float | None = None


@dataclass(frozen=True)
class ArtifactCache:
    """The artifacts of one job, each built on first use.

    Attributes:
        job: The job.
        study_directory: The study file's directory, against which the job's paths are resolved.
        work_directory: The root of the cache.
    """

    job: Job
    study_directory: Path
    work_directory: Path

    @cached_property
    def plant(self) -> Plant:
        return load_plant(resolve_script(self.job.source.plant, self.study_directory))

    @cached_property
    def behavior_policy(self) -> PolicyRef:
        """The policy that generated the log. A D4RL file contains its policy's weights."""
        source = self.job.source
        if source.relogged:
            original_source = source.model_copy(update={"relogged": False})
            original_job = self.job.model_copy(update={"source": original_source})
            original = ArtifactCache(original_job, self.study_directory, self.work_directory)
            return original.controller._replace(dial=1, epsilon=source.epsilon)
        name = str(source.policy or source.file)
        if name not in self.job.input_files:
            return PolicyRef(name, name, 0, source.epsilon)
        path = resolve_path(name, self.study_directory)
        return PolicyRef(path, hash_contents(path), 0, source.epsilon)

    @cached_property
    def log(self) -> Log:
        source = self.job.source
        if self.job.real:
            log = read_log(resolve_path(str(source.file), self.study_directory), self.plant.task)
            if len(log) < (source.rows or 0):
                raise InputError(
                    f"rows is {source.rows}, but {source.file} has only {len(log)} rows. "
                    "Reduce rows."
                )
            return log.filter_rows(np.arange(len(log)) < (source.rows or len(log)))
        parts = [LogPart(**source.model_dump(include={*LogPart.model_fields})), *source.further]
        return read_log([self._collect_part(part, source.seed + i) for i, part in enumerate(parts)])

    @cached_property
    def controller(self) -> PolicyRef:
        run = self.train_controller(with_verdict=False)
        return PolicyRef(run.path, hash_contents(run.controller))

    @property
    def training_seconds(self) -> float | None:
        """The CPU time of the training. None unless a single job ran all of it."""
        return TrainingTime.read_or_default(self._run_path.with_suffix(".json")).seconds

    def train_controller(self, with_verdict: bool) -> RunDirectory:
        """Train or resume the job's run. `with_verdict` adds the off-policy evaluation."""
        from leeway.api.train import train  # Evaluating the behavior policy needs no JAX.

        training, run_path = self.job.training, self._run_path
        simulator: Path | str | None = None
        if training.simulator_script:
            simulator = resolve_path(training.simulator_script, self.study_directory)
        elif training.simulator:
            simulator = self.job.qualify_simulator_name(self.plant.name)

        def record_first_update(stage: str, completed: int, total: int) -> None:
            first_updates.setdefault(stage, completed)

        run_path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(run_path.with_suffix(".lock")):
            first_updates, start_time = dict[str, int](), time.process_time()
            train(
                self.log,
                out=run_path,
                method=self._method,
                preset=training.preset,
                settings=training.settings,
                simulator=simulator,
                seed=self.job.seed,
                report=with_verdict,
                snapshots=self.job.protocol.snapshots,
                shared=self.work_directory / "ensembles",
                on_progress=record_first_update,
            )
            if len(first_updates) > 1 and not any(first_updates.values()) and not with_verdict:
                seconds = time.process_time() - start_time  # Concurrent jobs barely affect it.
                TrainingTime(seconds=round(seconds)).save(run_path.with_suffix(".json"))
        return RunDirectory(run_path)

    def evaluate_snapshots(self, dial: float) -> dict[int, tuple[PolicyRef, float]]:
        """Return each checkpoint with its nominal return, by update count. The last is final."""
        run = RunDirectory(Path(self.controller.source))
        paths = run.list_snapshots() | {
            RunRecord.read(run.record).settings["steps"]: run.controller
        }
        curve, episodes = {}, self.job.protocol.snapshot_episodes
        for update, path in paths.items():
            policy = PolicyRef(path, hash_contents(path), dial)
            cached = self.evaluate_policy(policy, None, episodes, seed=_SELECTION_SEED)
            curve[update] = policy, cached.evaluation.mean_return
        return curve

    def tune_dial(self, budget: int) -> float:
        """Return the dial that the autopilot selects in `budget` trials on the nominal plant.

        The searches in one run directory are independent, but the lock serializes them.
        """
        with FileLock(self._run_path.with_suffix(".lock")):
            # The published protocol tunes over the whole dial range, regardless of the verdict.
            plant = resolve_script(self.job.source.plant, self.study_directory)
            return tune(self._run_path, plant=plant, budget=budget, override_verdict=True).dial

    def evaluate_policy(
        self,
        policy_ref: PolicyRef,
        sweep: str | None,
        episodes: int,
        with_distance: bool = False,
        seed: int = _EVALUATION_SEED,
    ) -> CachedEvaluation:
        """Evaluate a policy's mean action on the plant, or read the cached evaluation.

        Args:
            policy_ref: The policy and its dial.
            sweep: The sweep's name, or None for the nominal plant.
            episodes: The number of episodes at each point of the sweep.
            with_distance: Also compute the Euclidean distance from the action at dial 0,
                averaged over the visited states.
            seed: The seed of the episodes.
        """

        scoring = self.job.protocol.scoring

        def write_evaluation(path: Path) -> None:
            plant, distances = self.plant, []
            if scoring:
                plant = replace(plant, scoring=Scoring(scoring.discount, scoring.steps))
            policy, history = load_policy(policy_ref.source, plant, policy_ref.dial, seed)
            policy = build_mean_policy(policy, policy_ref.epsilon, plant.task)
            baseline_policy = load_policy(policy_ref.source, plant, 0)[0] if with_distance else None

            def compute_actions(window: Window, rng: np.random.Generator | None) -> np.ndarray:
                actions = policy(window, rng)
                if baseline_policy:
                    distances.append(np.linalg.norm(actions - baseline_policy(window, rng), axis=1))
                return actions

            CachedEvaluation(
                evaluation=run_sweep(plant, compute_actions, history, sweep, episodes, seed),
                distance=float(np.concatenate(distances).mean()) if with_distance else None,
                offset=compute_max_offset(plant, policy, history, sweep, seed),
            ).save(path)

        policy_id = policy_ref.key, float(policy_ref.dial), float(policy_ref.epsilon)
        seed_id = "" if seed == _EVALUATION_SEED else seed
        evaluation_id = self._plant_id, *policy_id, sweep, episodes, with_distance
        key = compute_digest(evaluation_id, seed_id, scoring or "")
        return CachedEvaluation.read(self._get_or_create(f"episodes/{key}.json", write_evaluation))

    @cached_property
    def _plant_id(self) -> str:
        return identify_script(self.job.source.plant, self.study_directory)

    @cached_property
    def _method(self) -> Method:
        return find_method(resolve_script(str(self.job.training.method), self.study_directory))

    @cached_property
    def _run_path(self) -> Path:
        """The run directory. Entries whose settings resolve to the same values share it."""
        training, method = self.job.training, self._method
        settings = method.resolve_settings(
            training.preset,
            self.plant.task,
            training.settings,
            LogAnalysis(self.log),
            training.simulator is not None,
        )
        method_id, simulator_id = (
            name and identify_script(name, self.study_directory)
            for name in (training.method, training.simulator)
        )
        training_id = method_id, training.preset, settings, simulator_id, self.job.seed
        snapshot_count = self.job.protocol.snapshots
        snapshots_id = f"{snapshot_count} snapshots" if snapshot_count > 1 else ""
        revision = method.get_revision(settings.model_dump(mode="json"))
        key = compute_digest(self.log.digest(), training_id, revision, snapshots_id)
        return self.work_directory / "runs" / key

    def _collect_part(self, part: LogPart, seed: int) -> Path:
        """Return the path of one part of the log, which the behavior policy generates."""

        def write_log(path: Path) -> None:
            policy, history = load_policy(
                self.behavior_policy.source, self.plant, self.behavior_policy.dial
            )
            log = collect_log(
                self.plant, policy, history, part.rows, part.epsilon, part.noise, seed
            )
            write_archive(path, d4rl.to_arrays(log))

        key = compute_digest((self._plant_id, self.behavior_policy.key, part.model_dump(), seed))
        return self._get_or_create(f"logs/{key}.npz", write_log)

    def _get_or_create(self, relative_path: str, create_file: Callable[[Path], None]) -> Path:
        path = self.work_directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                create_file(path)
        return path
