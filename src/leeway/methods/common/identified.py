"""What the methods on an identified plant share: their problem, and the dial's blend.

Their policies act on windows in plant units, and dial 0 is the existing controller.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Annotated, Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import Field, field_validator

from leeway.baselines.linear_law import LinearLaw, LoopSignals
from leeway.baselines.mpc import MPCTuner
from leeway.baselines.ramp import calibrate_ramp
from leeway.baselines.thermostat import Thermostat, fit_thermostats
from leeway.baselines.tuning import TuningProblem
from leeway.data.window import Window
from leeway.errors import InputError
from leeway.models.ood import SupportBounds
from leeway.sysid.analysis import LogAnalysis
from leeway.sysid.characteristic import Characteristic
from leeway.sysid.control_law import ControlLaw, PIDCoefficients, PIDForm
from leeway.training.settings import Count, Settings
from leeway.training.stage import Problem, Stage, State, WindowPolicy

# Logged ranges by which the support of a linear plant extends on each side. A gain that varies too
# little over the log to be detected stays near the changes that the tuning covers.
_LINEAR_PLANT_MARGIN = 0.4


class ClassicalSettings(Settings):
    steps: Count = 1
    robustness: Annotated[float, Field(ge=0, le=5)] = 1  # Scales the changes of the plant.

    @field_validator("steps")
    @classmethod
    def _check_steps(cls, steps: int) -> int:
        if steps != 1:
            raise InputError(f"this method has no updates to count, so omit steps = {steps}")
        return steps


@dataclass(frozen=True)
class IdentifiedProblem(Problem):
    tuning: TuningProblem

    @property
    def fallback_rows(self) -> int:
        return self.tuning.analysis.control_law.history

    @property
    def has_velocity_form(self) -> bool:
        return True

    @property
    def tuner(self) -> MPCTuner | None:
        """That of the linear MPC from which training starts, which the report compares with."""
        return None

    def build_dataset(self) -> Any:
        return None

    def wrap_policy(self, policy: Callable[[Any, Array], Array]) -> WindowPolicy:
        return policy

    def describe_controller(self) -> list[str]:
        analysis, lines = self.tuning.analysis, self.tuning.analysis.control_law.describe()
        for index, fit in analysis.compute_once(fit_thermostats).items():
            name = [*self.log.task.actions][index]
            lines = [x for x in lines if not x.startswith((f"{name}:", f"{name} "))]
            lines.append(fit.description)
        return [f"Dial 0: {line}" for line in lines]


class PIDPolicy(eqx.Module):
    """A `ControlLaw` as a pytree, and the thermostats that replace its loops, by action index."""

    coefficients: PIDCoefficients
    form: PIDForm = eqx.field(static=True)
    thermostats: dict[int, Thermostat] = eqx.field(default_factory=dict)

    @classmethod
    def from_law(cls, law: ControlLaw) -> Self:
        return cls(law.coefficients, law.form)

    @classmethod
    def from_analysis(cls, analysis: LogAnalysis) -> Self:
        """Return the existing controller."""
        law, fits = analysis.control_law, analysis.compute_once(fit_thermostats)
        return cls(law.coefficients, law.form, {index: fit.law for index, fit in fits.items()})

    def __call__(self, window: Window, xp: ModuleType = jnp) -> Any:
        action = self.form.compute_action(self.coefficients, window, xp)
        for index, thermostat in self.thermostats.items():
            is_switched = np.arange(action.shape[1]) == index
            action = xp.where(is_switched, thermostat.compute_demand(window, index, xp), action)
        return action


def _compute_support(tuning: TuningProblem, reached: np.ndarray) -> np.ndarray:
    """Return [2, signals], the bounds of the readings within which the dial has its full effect."""
    log, model, support = tuning.analysis.log, tuning.model, reached.copy()
    if model.output_characteristic.is_identity and model.action_characteristic.is_identity:
        support += np.outer([-1, 1], _LINEAR_PLANT_MARGIN * np.ptp(log.reading_range, axis=0))
    # The plant does not read a setpoint, so any value that its measurement may take is supported.
    for loop in tuning.analysis.control_law.loops:
        if loop and loop.setpoint in log.task.setpoints:
            columns = [[*log.task.signals].index(x) for x in (loop.setpoint, loop.measurement)]
            support[:, columns[0]] = support[0, columns].min(), support[1, columns].max()
    return support


class DialBlend(eqx.Module):
    """Moves the action from the existing controller's toward a new one's as the dial rises.

    Attributes:
        existing: Dial 0.
        ramp: Maps the dial to the weight of the new controller.
        is_redesigned: [actions], 0 for an action that stays the existing controller's.
        support: The readings that the log or the new controller's simulation reached, with a
            margin.
    """

    existing: PIDPolicy
    ramp: Characteristic
    is_redesigned: Array
    support: SupportBounds

    @classmethod
    def calibrate(cls, problem: IdentifiedProblem, signals: LoopSignals, law: LinearLaw) -> Self:
        """Build the blend for a new controller whose moves are, or are near, those of `law`."""
        reached = problem.tuning.predict_range(signals, law, includes_changes=True)
        return cls.from_range(problem, reached, calibrate_ramp(problem.tuning, signals, law))

    @classmethod
    def from_range(
        cls, problem: IdentifiedProblem, reached: np.ndarray, ramp: Characteristic
    ) -> Self:
        """Build the blend for a new controller whose readings lie in `reached`, [2, signals]."""
        analysis = problem.tuning.analysis
        support = problem.normalizer.normalize_readings(_compute_support(problem.tuning, reached))
        is_redesigned = jnp.asarray(analysis.is_action_tunable)
        return cls(PIDPolicy.from_analysis(analysis), ramp, is_redesigned, SupportBounds(*support))

    def __call__(self, window: Window, dial: Array, new_action: Array) -> Array:
        action = self.existing(window)
        new_action = self.existing.form.task.clip_action(new_action, window.applied[:, -1], jnp)
        weight = self.ramp.apply(dial[:, None], jnp) * self.is_redesigned
        # At dial 0 the new action may be NaN, from a faulty row that dial 0 does not read.
        return jnp.where(weight > 0, action + weight * (new_action - action), action)


def require_identified_plant(analysis: LogAnalysis, method: str) -> None:
    """Raise `InputError` with the remedy unless the log supports a classical design."""
    obstacle = analysis.structural_obstacle
    if not obstacle and not analysis.is_action_usable.any():
        obstacle = (
            f"it does not show the effect of {', '.join(analysis.log.task.actions)}. Plan a test "
            "with `leeway excite`, or state gain, dead_time and either time_constant or "
            "integrating under [[responses]]."
        )
    if not obstacle and not analysis.is_action_tunable.any():
        obstacle = "no loop's measurement is in the reward. Add its error to it, or use leeway."
    if obstacle:
        raise InputError(f"{method} cannot be designed from this log: {obstacle}")


def build_design_stage(design: Callable[[], State]) -> Stage:
    """Return a stage whose state is the result of `design`, a pytree of NumPy arrays."""
    return Stage(
        "design",
        1,
        lambda stage_states, data, key: convert_to_float32(design()),
        lambda state, data, key: (state, {}),
    )


def convert_to_float32[Tree](tree: Tree) -> Tree:
    return jax.tree.map(lambda array: jnp.asarray(array, jnp.float32), tree)
