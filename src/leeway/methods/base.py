"""The interface of a training method: its settings, its stages and its policy."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jax import Array
from pydantic import ValidationError

from leeway.data.task import Task
from leeway.errors import InputError, build_validation_error, require_known
from leeway.models.ood import SupportBounds
from leeway.simulators.base import Simulator
from leeway.sysid.analysis import LogAnalysis
from leeway.training.settings import Settings
from leeway.training.stage import Problem, Stage, State

Overrides = Mapping[str, Any]
# Maps [batch, state_size] states and [batch] dials to [batch, action_size] actions on [-1, 1].
# A method on an identified plant takes a window, in plant units. See `Problem.wrap_policy`.
Policy = Callable[[Any, Array], Array]


class DerivationInputs(NamedTuple):
    """What the defaults of a run may depend on."""

    analysis: LogAnalysis
    overrides: Overrides  # The user's values, by field name, not yet validated.
    has_simulator: bool
    preset: str = "fast"


def build_hybrid_problem(
    settings: Settings, analysis: LogAnalysis, simulator: Simulator | None
) -> Problem:
    """Return a problem with both the log and the simulator."""
    return Problem.from_log(analysis.log, simulator)


def build_offline_problem(
    settings: Settings, analysis: LogAnalysis, simulator: Simulator | None
) -> Problem:
    """Return a problem with only the log, even if there is a simulator."""
    return Problem.from_log(analysis.log, None)


@dataclass(frozen=True)
class Method:
    """A training algorithm. Its presets and derived settings are keyed by field name.

    Attributes:
        name: The value of `--method`.
        settings_class: Its defaults are the `paper` preset, which also selects float32.
        fast_overrides: The values that differ in the `fast` preset.
        build_stages: Maps the settings and the problem to the training stages.
        build_policy: Maps the last stage's final state to the policy.
        published_overrides: The published values, by the name of a built-in task.
        has_dial: Whether the policy depends on the dial.
        needs_simulator: Whether training requires a simulator.
        derive_settings: Returns the defaults that are computed from the log.
        build_problem: Maps the settings, the analysis and the simulator to training's inputs.
        get_support: Maps the last stage's final state to the bounds of the readings seen in
            training. Outside them, the controller reduces its dial.
        planning_keys: Those of `Task.planning_keys` that it implements. It refuses the others.
        revision: Increment it when the same settings no longer give the same training or the same
            policy. A run of another revision is not resumed or exported again. Changes to
            `derive_settings` or to a default, and settings listed in `runs/migrations.py`, need no
            new revision. For a method with several algorithms, a function of the stored settings.
    """

    name: str
    settings_class: type[Settings]
    fast_overrides: Overrides
    build_stages: Callable[[Any, Any], list[Stage]]
    build_policy: Callable[[State], Policy]
    published_overrides: Mapping[str, Overrides] = field(default_factory=dict)
    has_dial: bool = False
    needs_simulator: bool = False
    derive_settings: Callable[[DerivationInputs], Overrides] = lambda inputs: {}
    build_problem: Callable[[Any, LogAnalysis, Simulator | None], Problem] = build_offline_problem
    get_support: Callable[[State], SupportBounds | None] = lambda state: None
    planning_keys: frozenset[str] = frozenset()
    revision: int | Callable[[Mapping[str, Any]], int] = 1

    def get_revision(self, stored_settings: Mapping[str, Any]) -> int:
        """Return the revision of the algorithm that `stored_settings`, by alias, select."""
        return self.revision if isinstance(self.revision, int) else self.revision(stored_settings)

    def require_supported_keys(self, task: Task) -> None:
        """Raise `InputError` for the first of `task.planning_keys` that this method lacks."""
        for key, path in task.planning_keys.items():
            if key not in self.planning_keys:
                raise InputError(
                    f"{self.name} cannot honor the task key {path}. Remove it from the task."
                )

    def resolve_settings(
        self,
        preset: str,
        task: Task,
        overrides: Overrides,
        analysis: LogAnalysis | None = None,
        has_simulator: bool = False,
    ) -> Settings:
        """Return the validated settings of a run.

        In increasing precedence, the values come from the class's defaults, the task's published
        values, the preset, the log, the task's discount and `overrides`.

        Args:
            preset: "fast" or "paper".
            task: The task.
            overrides: The user's values, by documented name (alias).
            analysis: The input of `derive_settings`. None skips it.
            has_simulator: Whether the run is given a simulator.

        Raises:
            InputError: If the preset, a setting's name or a value is invalid.
        """
        presets = {"fast": self.fast_overrides, "paper": {"precision": "float32"}}
        require_known("preset", [preset], presets)
        aliases = self.settings_class.get_aliases()
        require_known(f"{self.name} setting", overrides, sorted(aliases.values()))
        # TOML and the command line have no null value, so the string "none" stands for it.
        overrides = {
            name: None if str(value).lower() == "none" else value
            for name, value in overrides.items()
        }
        defaults = {**self.published_overrides.get(task.name or "", {}), **presets[preset]}
        if analysis:
            by_field = {name: overrides[x] for name, x in aliases.items() if x in overrides}
            inputs = DerivationInputs(analysis, by_field, has_simulator, preset)
            defaults |= self.derive_settings(inputs)
        if task.discount and "discount" in aliases:
            defaults["discount"] = task.discount
        defaults = {aliases[name]: value for name, value in defaults.items()}
        try:
            default_settings, settings = map(
                self.settings_class.model_validate, [defaults, defaults | overrides]
            )
        except ValidationError as error:
            raise build_validation_error("Bad setting", error) from None
        if (
            settings.steps < default_settings.steps
            and aliases["pretrain_fraction"] not in overrides
        ):
            # Reducing `steps` shortens the pretraining stages in proportion.
            fraction = settings.steps / default_settings.steps
            return settings.model_copy(update={"pretrain_fraction": fraction})
        return settings
