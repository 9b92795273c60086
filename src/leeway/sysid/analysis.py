"""The one analysis of a log, which the diagnostics, the methods and the verdict share."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from leeway.data.discrete import find_discrete_actions
from leeway.data.log import Log
from leeway.data.reward_terms import find_priced_actions
from leeway.sysid.characteristic import transform_log
from leeway.sysid.control_law import ControlLaw
from leeway.sysid.control_law.original import OriginalController, find_original_controller
from leeway.sysid.excitation import Excitation
from leeway.sysid.excited_rows import mark_excited_rows
from leeway.sysid.identification import identify_plant
from leeway.sysid.nonlinearity import find_characteristics
from leeway.sysid.plant_model import PlantModel
from leeway.sysid.relevance import find_irrelevant_observations
from leeway.sysid.segments import MIN_SEGMENT_LENGTH, Segments
from leeway.sysid.transfer_function import DELAY

# All chosen empirically, for the time that an identification takes.
MAX_LOOP_COUNT = 8
_MAX_AUXILIARY_OUTPUT_COUNT = 3
_CHARACTERISTIC_ITERATIONS = 2


@dataclass(frozen=True, eq=False)
class LogAnalysis:
    """Each result is computed on first use, and then kept."""

    log: Log
    _results: dict[Callable, Any] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def original_controller(self) -> OriginalController:
        return find_original_controller(self.log)

    @property
    def control_law(self) -> ControlLaw:
        return self.original_controller.law

    @cached_property
    def is_original(self) -> np.ndarray:
        """[rows], false where a later controller than the original one was in charge."""
        if self.log.dials is None and self.log.source_indices is None:
            return np.ones(len(self.log), bool)
        return self.original_controller.dials == 0

    @cached_property
    def original_log(self) -> Log:
        return self.log.filter_rows(self.is_original)

    @cached_property
    def excited_log(self) -> Log:
        """The rows from which the plant is identified."""
        return self.log.filter_rows(mark_excited_rows(self.log, self.control_law))

    @cached_property
    def excitation(self) -> Excitation:
        return Excitation.from_log(self.log)

    @cached_property
    def irrelevant_observations(self) -> tuple[int, ...]:
        return find_irrelevant_observations(self.log)

    @cached_property
    def controlled_outputs(self) -> list[str]:
        """The observations that the reward, the failure rule or a loop reads, or all of a few."""
        task = self.log.task
        if len(task.observations) <= _MAX_AUXILIARY_OUTPUT_COUNT:
            return [*task.observations]
        names = task.objective_names | task.failure_names
        names |= {loop.measurement for loop in self.control_law.loops if loop}
        return [name for name in task.observations if name in names]

    @cached_property
    def plant(self) -> PlantModel:
        """The linear model of `controlled_outputs`."""
        return self.identify(self.excited_log, self.controlled_outputs)

    @cached_property
    def best_plant(self) -> PlantModel:
        """`plant`, or a model with static nonlinearities if the log shows any."""
        model, outputs = self.plant, self.plant.outputs
        log, law = self.excited_log, self.control_law
        # Under feedback alone, a transformed log leaves residuals that pass for a test signal.
        has_moves = np.ptp(log.readings[:, log.task.measurement_count :], axis=0).any()
        if law.is_automatic.all() and not (has_moves or model.is_action_usable.any()):
            return model
        for _ in range(_CHARACTERISTIC_ITERATIONS * model.parameters[..., :DELAY].any()):
            if (characteristics := find_characteristics(log, model)) is None:
                break
            of_outputs, of_actions = characteristics
            refit = self.identify(transform_log(log, outputs, *characteristics), outputs)
            if (refit.is_action_usable < model.is_action_usable).any():
                break
            model = replace(
                refit, output_characteristic=of_outputs, action_characteristic=of_actions
            )
        return model

    @cached_property
    def structural_obstacle(self) -> str | None:
        """Why the task is not one for transfer function models, with the remedy. None if it is."""
        task = self.log.task
        if task.reward_column or not task.objective_names & task.observations.keys():
            return "the reward must be a formula of the observations. State it, or use leeway."
        if any(spec.next for spec in task.observations.values()):
            return "an observation has a next formula. Remove it, or use leeway."
        counts = len(task.actions), len(self.controlled_outputs)
        if max(counts) > MAX_LOOP_COUNT:
            return (
                f"it has {counts[0]} actions and {counts[1]} controlled observations, and the "
                f"limit is {MAX_LOOP_COUNT} of each. Split the task, or use leeway."
            )
        if len(task.disturbances) > MAX_LOOP_COUNT:
            return (
                f"it has {len(task.disturbances)} disturbances, and the limit is {MAX_LOOP_COUNT}. "
                "Keep those that matter, or use leeway."
            )
        if Segments.from_log(self.log) is None:
            return f"no episode has {MIN_SEGMENT_LENGTH} rows. Record a longer log without gaps."
        return None

    @cached_property
    def is_action_usable(self) -> np.ndarray:
        """[actions], whether the log shows its effect well enough to design a controller."""
        task, outputs = self.log.task, self.controlled_outputs
        is_read = np.isin(outputs, [*task.objective_names, *task.failure_names])
        measurements = [loop.measurement if loop else "" for loop in self.control_law.loops]
        is_paired = np.array(outputs)[:, None] == measurements
        # An action must show its effect on its loop's measurement, which it must still control.
        is_relevant = np.where(is_paired.any(axis=0), is_paired, is_read[:, None])

        def find_usable(model: PlantModel) -> np.ndarray:
            return (model.is_usable[:, : len(measurements)] & is_relevant).any(axis=0)

        is_usable = find_usable(self.plant)
        return is_usable if is_usable.all() else find_usable(self.best_plant)

    @cached_property
    def is_action_tunable(self) -> np.ndarray:
        """[actions], whether it is usable, and not in a loop that the reward would abandon.

        The planner can bound an abandoned loop's measurement. So it also takes such an action if
        that affects the objective, and has a price or is the only means to do so.
        """
        task, loops = self.log.task, self.control_law.loops
        names = task.objective_names
        is_kept = np.array([x is not None and x.measurement not in names for x in loops])
        is_tunable = self.is_action_usable & ~is_kept
        if not (task.planning_keys and is_kept.any()):
            return is_tunable
        is_needed = np.isin([*task.actions], find_priced_actions(task)) | ~is_tunable.any()
        is_effective = self.plant.is_usable[np.isin(self.plant.outputs, [*names]), : len(loops)]
        return is_tunable | (is_needed & is_effective.any(axis=0))

    def compute_once[Result](self, function: Callable[[LogAnalysis], Result]) -> Result:
        """Return `function(self)`, and keep it. For the results that higher layers define."""
        if function not in self._results:
            self._results[function] = function(self)
        return self._results[function]

    def identify(self, log: Log, outputs: list[str]) -> PlantModel:
        """Identify `outputs` from `log`, which is this log, a part of it or a transform of it."""
        signs = np.zeros((len(outputs), len(log.task.actions)))
        for index, loop in enumerate(self.control_law.loops):
            if loop and loop.measurement in outputs:
                signs[outputs.index(loop.measurement), index] = np.sign(loop.gain)
        # A discrete action's switching is nonlinear feedback, and excites the plant like dither.
        has_dither = self.control_law.has_dither | find_discrete_actions(log.task)
        return identify_plant(log, outputs, [*log.task.disturbances], signs, has_dither)
