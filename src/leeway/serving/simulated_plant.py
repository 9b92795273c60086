"""A built-in plant with the logic that a PLC needs for `serve`: its own loop, and a watchdog."""

import math
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from leeway.data.window import Window
from leeway.errors import InputError
from leeway.plants.base import EpisodeWindow, Plant, Policy, PreviewEnv
from leeway.plants.registry import load_plant

ARMING_COUNT = 2  # Consecutive periods with a new count, after which the watchdog is satisfied.
MAX_MISSED_COUNT = 1  # Consecutive periods without one that it tolerates.
_OWN_POLICY_NAMES = ("pi", "pid", "mediocre")
_HISTORY = 6  # Rows. The most that one of those policies reads.
_FIELD_EPISODE_PERIODS = 200_000  # A field plant draws its loads in advance, and then restarts.


@dataclass
class Watchdog:
    """Is alive while a heartbeat counts."""

    is_alive: bool = False
    _last_count: int = 0
    _beat_count: int = 0
    _missed_count: int = 0

    def check_heartbeat(self, count: int, is_enabled: bool) -> bool:
        """Call once a period. Return `is_alive`."""
        has_counted, self._last_count = count != self._last_count, count
        self._beat_count = self._beat_count + 1 if has_counted and is_enabled else 0
        self._missed_count = 0 if has_counted else self._missed_count + 1
        if not is_enabled or self._missed_count > MAX_MISSED_COUNT:
            self.is_alive = False
        elif self._beat_count >= ARMING_COUNT:
            self.is_alive = True
        return self.is_alive


@dataclass
class Commands:
    """What a client may write. Demands are by action, and offsets by setpoint or action."""

    enable: bool = True
    heartbeat: int = 0  # Guards the demands.
    test_heartbeat: int = 0  # Guards the offsets.
    demands: dict[str, float] = field(default_factory=dict)
    offsets: dict[str, float] = field(default_factory=dict)


class SimulatedPlant:
    """One endless episode. A robot that falls starts another.

    Attributes:
        commands: Read at each `advance`.
        values: Each signal, and each action's readback. A setpoint includes its offset.
        previews: The future values of each previewed signal, if the plant knows them.
        is_remote: The last period ran on the demands.
        has_offsets: The offsets were added in the last period.
        reward: Of the last period, against the setpoints without their offsets.
    """

    def __init__(
        self, plant: str | Plant, seed: int = 0, sweep: str | None = None, sweep_value: float = 0
    ) -> None:
        self._plant = plant = _load_long_running_plant(plant) if isinstance(plant, str) else plant
        self.task, self.period = plant.task, plant.task.period or 1.0
        self._policy = next(
            (plant.policies[x] for x in _OWN_POLICY_NAMES if x in plant.policies), None
        )
        self._rng = np.random.default_rng(seed)
        self._watchdog, self._test_watchdog = Watchdog(), Watchdog()
        self._resting_action = np.clip(plant.resting_action, self.task.low, self.task.high)
        self.commands = Commands(
            demands=dict(zip(self.task.actions, self._resting_action.tolist(), strict=True)),
            offsets=dict.fromkeys([*self.task.setpoints, *self.task.actions], 0.0),
        )
        self.is_remote, self.reward = False, 0.0
        self.change_plant(sweep, sweep_value)

    def change_plant(self, sweep: str | None, value: float) -> None:
        """Start from the resting point, on the plant at `value` of `sweep`."""
        values = self._plant.get_sweep_values(sweep)
        if not min(values) <= value <= max(values):
            raise InputError(
                f"The value of the sweep {sweep} must be from {min(values):g} to {max(values):g}, "
                f"not {value:g}."
            )
        self._sweep, self._step_count = (sweep, value), 0
        self._env = self._plant.reset(sweep, np.array([value], float), self._rng)
        self._policy_states: dict[Policy, np.ndarray] = {}
        action = self._resting_action[None]
        self._window = Window.from_initial_row(self._env.first_readings, action, _HISTORY)
        self._action_offsets = np.zeros_like(action)
        self._scan(self._env.first_readings, action, has_offsets=False)

    def advance(self) -> None:
        """Run one period, on the demands if the watchdog is alive and else on the own loop."""
        commands, task = self.commands, self.task
        demands = np.array([[commands.demands[name] for name in task.actions]])
        is_enabled = commands.enable and bool(np.isfinite(demands).all())
        self.is_remote = self._watchdog.check_heartbeat(commands.heartbeat, is_enabled)
        is_enabled = commands.enable and math.isfinite(sum(commands.offsets.values()))
        has_offsets = self._test_watchdog.check_heartbeat(commands.test_heartbeat, is_enabled)
        action = np.clip(demands, task.low, task.high) if self.is_remote else self._own_action
        outcome = self._env.step(np.zeros(1, int), action)
        self.reward, self._step_count = float(outcome.rewards[0]), self._step_count + 1
        is_field_plant = self._plant.name.startswith("field:")
        if (is_field_plant and self._step_count == _FIELD_EPISODE_PERIODS) or (
            self._policy is None and np.any(outcome.failures | outcome.truncations)
        ):
            self.change_plant(*self._sweep)
        else:
            self._scan(outcome.readings, action, has_offsets)

    def _scan(self, readings: np.ndarray, applied: np.ndarray, has_offsets: bool) -> None:
        """Run the own loop on `readings`, [1, signals]. It tracks `applied`, [1, actions]."""
        task, self.has_offsets = self.task, has_offsets
        names = [*task.signals, *task.actions]
        offsets = np.array(
            [[self.commands.offsets.get(name, 0) if has_offsets else 0 for name in names]]
        )
        signal_offsets, action_offsets = np.hsplit(offsets, [len(task.signals)])
        readings = readings + signal_offsets
        self._window = self._window.append_row(readings, applied - self._action_offsets)
        preview = None
        if task.previews and isinstance(self._env, PreviewEnv):
            preview = self._env.get_preview(np.zeros(1, int))
        futures = iter([] if preview is None else preview[0].tolist())
        self.previews = {name: [*islice(futures, count)] for name, count in task.previews.items()}
        window = EpisodeWindow.from_window(self._window, self._policy_states, preview)
        action = self._policy(window, None) if self._policy else self._resting_action
        self._action_offsets = action_offsets
        self._own_action = np.clip(action + action_offsets, task.low, task.high)
        readbacks = applied if self.is_remote else self._own_action
        self.values = dict(zip(names, [*readings[0].tolist(), *readbacks[0].tolist()], strict=True))


def _load_long_running_plant(name: str) -> Plant:
    plant = load_plant(name)
    if not plant.name.startswith("field:"):
        return plant
    from leeway.plants.field import generate_case  # Imports SciPy, which is slow.

    _, family, seed = plant.name.split(":")
    return replace(generate_case(family, int(seed)), episode_length=_FIELD_EPISODE_PERIODS).plant
