"""What PID and MPC tuning share: the replayed rows, the plants to be robust to, and the search."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

import numpy as np

from leeway.baselines.linear_law import LinearLaw, LoopSignals
from leeway.baselines.linear_simulation import Leak, LinearSimulation
from leeway.baselines.objective import TrackingObjective
from leeway.baselines.plant_changes import (
    NOMINAL_PLANT_COUNT,
    PLANT_CHANGES,
    PLANT_WEIGHTS,
    add_structural_errors,
    change_plants,
)
from leeway.data.log import Log
from leeway.sysid.analysis import LogAnalysis
from leeway.sysid.disturbance_model import compute_disturbances, estimate_white_noise
from leeway.sysid.least_squares import compute_stds
from leeway.sysid.plant_model import PlantModel
from leeway.sysid.segments import Segments

# All chosen empirically.
_MAX_REPLAY_ROWS = 10_200
# A load's size: a fraction of the action's range, within bounds in its logged standard deviations.
_LOAD_FRACTION, _LOAD_STD_RANGE, _LOAD_PERIODS = 0.05, (0.3, 1.5), 600
_LOAD_SPREAD = 1.2  # Of the logarithm of a sampled load, so that a few are far larger.
# Penalties, in units of `TuningProblem.reward_scale`.
_FAILURE_WEIGHT = 1000  # On the fraction of the rows in which the failure rule holds.
_SATURATION_WEIGHT = 0.3  # The linear simulation does not apply the action limits.
_PEAK_FRACTION = 0.05
_EXCURSION_WEIGHT, _FREE_EXCURSION = 2, 0.05
_COST_RANGE = 1e-3, 20  # An unstable loop has the highest.
_MIN_GAIN = 1e-3  # Relative. A smaller improvement does not move the search.


@dataclass(frozen=True, eq=False)
class TuningProblem:
    """An identified plant, and the simulation in which controllers for it are scored.

    Attributes:
        analysis: Of the log.
        model: The plant.
        robustness: Scales the changes of the plant.
        is_replayed: [rows], the rows to which the replay is restricted, if any.
    """

    analysis: LogAnalysis
    model: PlantModel
    robustness: float = 1
    is_replayed: np.ndarray | None = field(default=None, kw_only=True)

    @cached_property
    def objective(self) -> TrackingObjective:
        return TrackingObjective.from_log(self.analysis.log, self.model.outputs)

    @cached_property
    def signals(self) -> LoopSignals:
        return LoopSignals.from_model(self.analysis.log.task, self.model, self.objective.targets)

    @cached_property
    def added_noise_std(self) -> np.ndarray:
        """[outputs], the live sensors' noise that the historian's compression has removed."""
        analysis = self.analysis
        segments = Segments.from_log(analysis.log)
        assert segments is not None
        logged = estimate_white_noise(
            segments, compute_disturbances(analysis.log, segments, analysis.plant)
        )
        live = analysis.control_law.sensor_noise_std[self._output_columns]
        return np.sqrt(np.fmax(live**2 - logged**2, 0))

    @cached_property
    def replay(self) -> Log:
        """The most recent rows of the log, in float64, as the live sensors would have read them."""
        log = self.analysis.log
        if self.is_replayed is not None:
            log = log.filter_rows(self.is_replayed)
        log = log.filter_rows(np.arange(len(log)) >= len(log) - _MAX_REPLAY_ROWS)
        noise = np.zeros((len(log) + 1, log.readings.shape[1]))
        noise[:, self._output_columns] = np.random.default_rng(0).normal(
            0, self.added_noise_std, (len(noise), len(self.model.outputs))
        )
        return replace(
            log,
            readings=log.readings + noise[:-1],
            next_readings=log.next_readings + noise[1:],
            actions=log.actions.astype(float),
            applied=log.applied.astype(float),
        )

    @cached_property
    def simulation(self) -> LinearSimulation:
        plants = self.plant_samples[: len(PLANT_CHANGES)]
        plants = change_plants(plants, self.robustness * PLANT_CHANGES[:, None])
        levels = np.random.default_rng(0).normal(size=(len(self.load_stds), len(self.replay)))
        steps = self.load_stds[:, None] * levels[:, np.arange(len(self.replay)) // _LOAD_PERIODS]
        return LinearSimulation(
            self.replay, plants, PLANT_CHANGES.any(axis=1)[:, None, None] * steps
        )

    @cached_property
    def load_stds(self) -> np.ndarray:
        """[actions], of the load steps on a changed plant. The log may have none of its own."""
        stds = self.model.action_characteristic.apply(self.replay.actions).std(axis=0)
        task = self.replay.task
        return self.robustness * np.clip(
            _LOAD_FRACTION * (task.high - task.low), *np.outer(_LOAD_STD_RANGE, stds)
        )

    def sample_plants(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return plants like those of `score`, [count, outputs, actions, 5], and their loads."""
        rng, plants = np.random.default_rng(0), self.plant_samples[:count]
        changes = rng.choice(PLANT_CHANGES, count, p=PLANT_WEIGHTS)[:, None]
        scales = self.robustness * rng.uniform(0.5, 1.3, (count, plants.shape[2], 1))
        sizes = rng.normal(size=scales.shape[:2]) * rng.lognormal(0, _LOAD_SPREAD, (count, 1))
        loads = changes.any(axis=2) * self.load_stds * sizes
        return change_plants(plants, changes * scales), loads

    @property
    def plant_samples(self) -> np.ndarray:
        """[samples, outputs, actions, 5]. The responses to a kept loop are not sampled."""
        is_usable = self.analysis.is_action_tunable
        samples, estimates = (
            x[..., : len(is_usable), :] for x in (self.model.samples, self.model.parameters)
        )
        return add_structural_errors(np.where(is_usable[:, None], samples, estimates))

    @cached_property
    def reward_scale(self) -> float:
        """The mean shortfall of the logged rewards from the best one."""
        rewards = self.replay.rewards.astype(float)
        return float((rewards.max() - rewards).mean()) or 1

    def score(self, signals: LoopSignals, law: LinearLaw) -> float:
        """Return the negated geometric mean of the costs on the plants, where the log's is 1."""
        costs = np.full(len(PLANT_WEIGHTS), np.inf)
        for index, log in enumerate(self.simulation.run(signals, law, len(costs))):
            if log is not None:
                costs[index] = self._compute_cost(log)
                costs[index] += _FAILURE_WEIGHT * log.failures.mean()
                costs[index] += _SATURATION_WEIGHT * self._measure_saturation(log)
                if index < NOMINAL_PLANT_COUNT:
                    costs[index] += _EXCURSION_WEIGHT * self._measure_excursion(log)
        return -float(np.exp(PLANT_WEIGHTS @ np.log(costs.clip(*_COST_RANGE))))

    def predict_costs(
        self, signals: LoopSignals, law: LinearLaw, leak: Leak | None = None
    ) -> np.ndarray:
        """Return [plants], the costs without penalties. That of an unstable loop is infinite."""
        logs = self.simulation.run(signals, law, len(PLANT_CHANGES), leak)
        return np.array([self._compute_cost(log) if log else np.inf for log in logs])

    def predict_reward(self, signals: LoopSignals, law: LinearLaw) -> float:
        """Return the mean reward on the unchanged plants, or -inf if one is unstable."""
        logs = self.simulation.run(signals, law, NOMINAL_PLANT_COUNT)
        return float(np.mean([log.mean_reward if log else -np.inf for log in logs]))

    def predict_range(
        self, signals: LoopSignals, law: LinearLaw, includes_changes: bool = False
    ) -> np.ndarray:
        """Return [2, signals], the extremes of the readings in the log and under `law`.

        They lie at most one logged range beyond it.
        """
        count = len(PLANT_CHANGES) if includes_changes else NOMINAL_PLANT_COUNT
        logs, (low, high) = (
            self.simulation.run(signals, law, count),
            self.analysis.log.reading_range,
        )
        ranges = np.concatenate([(low, high), *(log.reading_range for log in logs if log)])
        return np.stack([ranges.min(axis=0), ranges.max(axis=0)]).clip(
            2 * low - high, 2 * high - low
        )

    def _compute_cost(self, log: Log) -> float:
        return (self.replay.rewards.max() - log.mean_reward) / self.reward_scale

    def _measure_saturation(self, log: Log) -> float:
        """Return the mean excess over the actions' limits, plus a part of the peak excess.

        The first is in logged standard deviations, and the second in ranges.
        """
        excess = abs(log.actions - log.task.clip_action(log.actions, log.applied))
        peak = (excess.max(axis=0) / (log.task.high - log.task.low)).max()
        return float((excess.mean(axis=0) / self._action_stds).mean() + _PEAK_FRACTION * peak)

    def _measure_excursion(self, log: Log) -> float:
        """Return by what fraction of its range an output with no stated limit leaves the log."""
        task, (low, high) = log.task, self.replay.reading_range
        columns = [
            i
            for i in self._output_columns
            if [*task.signals][i] not in task.failure_names and high[i] > low[i]
        ]
        if task.extrapolate or not columns:
            return 0
        excess = [
            max(low[i] - log.readings[:, i].min(), log.readings[:, i].max() - high[i])
            for i in columns
        ]
        return max((excess / (high - low)[columns]).max() - _FREE_EXCURSION, 0)

    @cached_property
    def _action_stds(self) -> np.ndarray:
        return compute_stds(self.replay.actions)

    @property
    def _output_columns(self) -> list[int]:
        return [[*self.analysis.log.task.observations].index(name) for name in self.model.outputs]


def maximize(
    function: Callable[[np.ndarray], float],
    starts: np.ndarray,
    directions: np.ndarray,
    step_sizes: tuple[float, ...],
) -> tuple[np.ndarray, float]:
    """Return the best point that a pattern search finds, and its value.

    Args:
        function: Of a point, [parameters]. It may be -inf, but not at every start.
        starts: [starts, parameters]. The search begins at the best.
        directions: [directions, parameters]. Each is followed for as long as it improves.
        step_sizes: The multiples of the directions, one for each pass over them.
    """
    evaluate = cache(lambda *point: function(np.array(point)))
    point = max(starts, key=lambda start: evaluate(*start.round(9)))
    value = evaluate(*point.round(9))
    for step_size in step_sizes:
        for direction in directions:
            for step in (step_size * direction, -step_size * direction):
                initial_value = value
                while (candidate := evaluate(*(point + step).round(9))) > value + _MIN_GAIN * abs(
                    value
                ):
                    point, value = point + step, candidate
                if value > initial_value:
                    break
    return point, value
