"""The schema of a study file. Field names are TOML keys, and `Job.key` hashes them."""

import math
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from leeway.data.toml import read_toml
from leeway.errors import InputError, build_unknown_name_error, require_known
from leeway.plants.registry import find_sweep
from leeway.plants.robots import ROBOTS
from leeway.registry import is_python_file
from leeway.runs.document import StrictModel

MAX_JOBS = 10_000

RowCount = Annotated[int, Field(ge=1, le=10_000_000)]
EpisodeCount = Annotated[int, Field(ge=1, le=100_000)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
# A list that is not empty, with its duplicates removed.
_DISTINCT = Field(min_length=1), AfterValidator(lambda x: [*{repr(y): y for y in x}.values()])
Seeds = Annotated[list[Seed], *_DISTINCT]
# A file's path, and a parameter with its values, keep their case.
Name = Annotated[
    str, AfterValidator(lambda x: x if is_python_file(x) or "=" in x else x.strip().lower())
]
# A return on the nominal plant, returns by sweep, or pairs of a dial and its return.
PublishedResult = float | dict[Name, float] | list[tuple[Fraction, float]]


class LogPart(StrictModel):
    """The arguments of `collect` for one part of a regenerated log."""

    rows: RowCount
    epsilon: Fraction = 0
    noise: Fraction = 0


class LogSource(StrictModel):
    """A log's file, or the behavior policy and arguments that regenerate it."""

    plant: str
    policy: str | None = None  # The behavior policy.
    rows: RowCount | None = None
    epsilon: Fraction = 0
    noise: Fraction = 0
    seed: Seed = 0
    further: list[LogPart] = Field(default_factory=list)  # Each part uses the next seed.
    relogged: bool = False  # The entry's controller collects a new log at dial 1, and retrains.
    file: str | None = None  # If it exists, its first `rows` replace the regenerated log.

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if not (self.file or self.is_regenerable):
            raise ValueError("give a file, or a policy and rows")
        if self.file and (self.further or self.relogged):
            raise ValueError("further and relogged need a regenerated log; remove file")
        return self

    @property
    def is_regenerable(self) -> bool:
        return bool(self.policy and self.rows)


class ScoringConfig(StrictModel):
    """The definition of an episode's return. See `Scoring`."""

    discount: Annotated[float, Field(gt=0, le=1)] = 1
    steps: RowCount | None = None


class EvaluationProtocol(StrictModel):
    """The episodes in which a policy is evaluated."""

    episodes: EpisodeCount = 10  # On the nominal plant.
    dial_episodes: EpisodeCount | None = None  # Replaces `episodes` at a curve's dials above 0.
    sweeps: dict[Name, EpisodeCount] = Field(default_factory=dict)  # At each point of the sweep.
    # The number of checkpoints of each training, from which the best on the nominal plant is
    # selected. RFQI's code has 500, of 10 episodes each.
    snapshots: Annotated[int, Field(ge=1, le=1000)] = 1
    snapshot_episodes: EpisodeCount = 10
    scoring: ScoringConfig | None = None  # Replaces the plant's own, except in `tune`.


class DatasetConfig(LogSource, EvaluationProtocol):
    """A `[data.NAME]` table."""

    simulator: str | None = None  # The default for entries that set none.
    groups: list[str] = Field(default_factory=list)  # Each group is also summarized separately.
    published: dict[str, PublishedResult] = Field(default_factory=dict)  # By label.

    @model_validator(mode="after")
    def _check_sweeps(self) -> Self:
        for sweep in self.sweeps:
            find_sweep(self.plant, sweep)
        for published_result in self.published.values():
            if isinstance(published_result, dict):
                require_known("measured sweep", published_result, ["nominal", *self.sweeps])
        return self


class SearchConfig(StrictModel):
    """The dial searches to simulate on a measured curve."""

    episodes: list[Annotated[int, Field(ge=1, le=1000)]] = Field(min_length=1)  # Per trial.
    repeats: Annotated[int, Field(ge=1, le=1000)] = 20
    strategies: list[str] = Field(default_factory=list)  # Empty selects all.


class AnalysisConfig(StrictModel):
    """The analyses that a job runs in addition to its `EvaluationProtocol`."""

    # The trial budget of the search that selects the dial for the evaluation.
    tune: Annotated[int, Field(ge=1, le=100)] | None = None
    dials: Annotated[list[Fraction], AfterValidator(lambda x: sorted({*x}))] = Field(
        default_factory=list, max_length=101
    )
    distance: bool = False  # At each of `dials`, the distance from the action at dial 0.
    searches: SearchConfig | None = None  # On the curve through `dials`.
    verdict: bool = False  # Compare the verdict with the true improvement on the plant.
    metrics: list[str] = Field(default_factory=list)  # Columns of `metrics.csv`.

    @model_validator(mode="after")
    def _check_curve(self) -> Self:
        if self.searches and not {0, 1} <= {*self.dials}:
            raise ValueError(f"searches need a curve, but dials is {self.dials}; include 0 and 1")
        return self


class EntryConfig(AnalysisConfig):
    """An `[entries.NAME]` table."""

    method: Name | None = None  # None selects the behavior policy.
    preset: Name = "fast"
    simulator: str | Literal[False] | None = None
    settings: dict[str, Any] = Field(default_factory=dict)
    vary: dict[str, Annotated[list[Any], *_DISTINCT]] = Field(default_factory=dict)
    data: list[str] = Field(default_factory=lambda: ["*"], min_length=1)  # Names or patterns.
    seeds: Seeds | None = None
    rows: RowCount | None = None  # Overrides the data set's `rows`.

    @model_validator(mode="after")
    def _check_method(self) -> Self:
        if not self.method and (keys := self.model_fields_set - {"data"}):
            raise ValueError(f"{min(keys)} needs a method; set method, or remove {min(keys)}")
        return self


class Study(StrictModel):
    """A study file."""

    title: str = ""
    seeds: Seeds = Field(default_factory=lambda: [0])
    data: dict[str, DatasetConfig] = Field(default_factory=dict)
    entries: dict[str, EntryConfig] = Field(default_factory=dict)
    tests: dict[str, list[str]] = Field(default_factory=dict)  # Each entry's baseline entries.
    relative_to: list[str] = Field(default_factory=list)  # Entries, or published results.
    portraits: list[Name] = Field(default_factory=list)  # Robots to draw beside their simulators.

    @classmethod
    def load(cls, path: Path) -> Self:
        if not path.is_file():
            raise InputError(f"There is no study file {path}. Check the path.")
        return read_toml(path, cls)

    @model_validator(mode="before")
    @classmethod
    def _merge_common_keys(cls, content: dict[str, Any]) -> dict[str, Any]:
        common, data = content.get("common", {}), content.get("data", {})
        if not all(isinstance(x, dict) for x in (common, data)):
            raise ValueError("common and data must be tables")
        data = {name: common | x if isinstance(x, dict) else x for name, x in data.items()}
        return {key: x for key, x in content.items() if key != "common"} | {"data": data}

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if not (self.portraits or (self.data and self.entries)):
            raise ValueError("give at least one [data.NAME] and one [entries.NAME]")
        run_count = sum(math.prod(map(len, self.build_grid_axes(x))) for x in self.entries.values())
        if run_count > MAX_JOBS:
            raise ValueError(
                f"the study has {run_count:,} runs; split it into files of at most {MAX_JOBS:,}"
            )
        unvaried = [name for name, entry in self.entries.items() if not entry.vary]
        published = [*dict.fromkeys(name for x in self.data.values() for name in x.published)]
        if conflicts := {*published} & self.entries.keys():
            raise ValueError(
                f"'{min(conflicts)}' names both an entry and a published result; rename one"
            )
        tested = [*self.tests, *(name for baselines in self.tests.values() for name in baselines)]
        require_known("entry without vary", tested, unvaried)
        require_known("entry without vary", self.relative_to, unvaried + published)
        robots = [name for name, robot in ROBOTS.items() if robot.simulator_radii]
        require_known("robot with simulators", self.portraits, robots)
        return self

    def build_grid_axes(self, entry: EntryConfig) -> list[list[Any]]:
        """Return the data set names, the seeds, and the values of each setting in `entry.vary`."""
        selected = set()
        for pattern in entry.data:
            matches = {pattern} & self.data.keys()
            matches = matches or {name for name in self.data if fnmatchcase(name, pattern)}
            if not matches:
                raise build_unknown_name_error("data", pattern, self.data)
            selected |= matches
        seeds = (entry.seeds or self.seeds) if entry.method else [0]
        return [[name for name in self.data if name in selected], seeds, *entry.vary.values()]
