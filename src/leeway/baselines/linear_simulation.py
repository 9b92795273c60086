"""The closed loop of a linear law and an identified plant over a whole log, in one FFT.

The simulation is a counterfactual replay: it solves for the deviations from the logged signals, so
the logged setpoints, loads and noise act as they did. It takes about a millisecond, which makes a
search over tuning parameters cheap.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from leeway.baselines.linear_law import LinearLaw, LoopSignals
from leeway.data.log import Log
from leeway.data.window import Window
from leeway.sysid.segments import ZTransform
from leeway.sysid.transfer_function import evaluate_transfer_function


class Leak(NamedTuple):
    """Adds to each move `rates` times the previous row's P control less the applied action.

    That is how a blend with a loop without integral action differs from its velocity form. The
    logged actions are taken to be that P control.
    """

    rates: np.ndarray  # [actions], per period.
    gains: np.ndarray  # [outputs, actions], of the P control.


@dataclass(frozen=True)
class LinearSimulation:
    """Runs linear laws on several plants.

    Attributes:
        log: The rows to replay, with any added sensor noise.
        plants: [plants, outputs, actions, 5], transfer functions.
        loads: [plants, actions, rows], added to the linearized actions.
    """

    log: Log
    plants: np.ndarray
    loads: np.ndarray

    def filter_log(self, signals: LoopSignals, law: LinearLaw, log: Log) -> np.ndarray:
        """Return [rows, results], `law` on each window of `log`: this one, or a result of `run`."""
        spectra, _ = self._filter_log(signals, law, log)
        return self._transform.inverse(spectra).T[:-1]

    def run(
        self, signals: LoopSignals, law: LinearLaw, plant_count: int, leak: Leak | None = None
    ) -> list[Log | None]:
        """Return the log that `law` would have written on each of the first plants.

        The actions are not limited. An unstable loop gives None.
        """
        log, transform, output_count = self.log, self._transform, signals.output_count
        backshift, action_count = transform.backshift, log.actions.shape[1]
        moves, gains = self._filter_log(signals, law, log)
        linearize = signals.action_characteristic.apply
        # The law's moves on the logged signals, less the logged moves, drive the deviations.
        forcing = moves - transform.forward((linearize(log.actions) - linearize(log.applied)).T)
        difference = 1 - backshift
        feedback = law.error_gains.T[..., None] - difference * gains[:, :output_count]
        recursion = np.eye(action_count)[..., None] - backshift * gains[:, -action_count:]
        recursion = difference * recursion
        if leak:
            feedback = feedback + (leak.rates * leak.gains).T[..., None] * backshift
            recursion += np.diag(leak.rates)[..., None] * backshift
        open_loop = np.concatenate([recursion, forcing[:, None]], axis=1)

        def run_plant(responses: np.ndarray, load_effects: np.ndarray) -> Log | None:
            system = open_loop.copy()
            system[:, -1] -= (feedback * load_effects).sum(axis=1)
            for output, row in enumerate(responses):
                system[:, :-1] += feedback[:, output, None] * row
            actions, determinant = _solve_by_elimination(system)
            # The Nyquist criterion: no open-loop pole lies outside the contour.
            phase_change = np.angle(determinant[1:] * determinant[:-1].conj()).sum()
            if abs(phase_change) > np.pi / 2 or determinant[0].real <= 0:
                return None
            outputs = (responses * actions).sum(axis=1) + load_effects
            return self._build_log(
                signals, transform.inverse(outputs).T, transform.inverse(actions).T
            )

        return [
            *map(
                run_plant,
                self._responses[:plant_count],
                self._load_effects[:plant_count],
                strict=True,
            )
        ]

    def _filter_log(
        self, signals: LoopSignals, law: LinearLaw, log: Log
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the z-transforms of `filter_log`, and of the gains [results, channels, ...]."""
        forward, output_count = self._transform.forward, signals.output_count
        channels = signals(Window(log.readings, log.applied)).T
        increments = np.diff(channels, prepend=channels[:, :1]) * self._is_continued
        errors = channels[output_count : 2 * output_count] - channels[:output_count]
        gains = forward(law.increment_gains.T)
        spectra = (gains * forward(increments)).sum(axis=1)
        return spectra + forward(law.error_gains.T @ errors), gains

    def _build_log(self, signals: LoopSignals, outputs: np.ndarray, actions: np.ndarray) -> Log:
        """Return the log with deviations of the outputs and the actions, each [rows + 1, n]."""
        log, shift_actions = self.log, signals.action_characteristic.shift
        readings = signals.shift_outputs(log.readings, outputs[:-1])
        next_readings = signals.shift_outputs(log.next_readings, outputs[1:])
        applied = shift_actions(log.applied, np.insert(actions[:-2], 0, 0, axis=0))
        actions = shift_actions(log.actions, actions[:-1])
        window = Window.from_transition(log.previous_readings, readings, applied)
        transition = window, actions, next_readings
        with np.errstate(all="ignore"):
            rewards = log.task.compute_rewards(*transition)
            failures = log.task.detect_failures(*transition)
        return replace(
            log,
            readings=readings,
            next_readings=next_readings,
            actions=actions,
            applied=applied,
            rewards=np.where(np.isfinite(rewards), rewards, log.rewards.min()),
            failures=failures,
        )

    @cached_property
    def _is_continued(self) -> np.ndarray:
        return self.log.episode_steps > 0

    @cached_property
    def _load_effects(self) -> np.ndarray:
        return (self._responses * self._transform.forward(self.loads)[:, None]).sum(axis=2)

    @cached_property
    def _transform(self) -> ZTransform:
        return ZTransform(len(self.log) + 1)

    @cached_property
    def _responses(self) -> np.ndarray:
        return evaluate_transfer_function(self.plants, self._transform)


def _solve_by_elimination(system: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Solve many small systems by Gauss-Jordan elimination, which is faster than LAPACK's calls.

    Args:
        system: [n, n + 1, frequencies], with the right-hand side last. It is overwritten.

    Returns:
        The solutions, [n, frequencies], and the determinants, [frequencies].
    """
    determinant = np.ones(system.shape[-1], complex)
    for index, pivot_row in enumerate(system):
        determinant *= pivot_row[index]
        pivot_row[index + 1 :] *= 1 / pivot_row[index]
        for row in (*system[:index], *system[index + 1 :]):
            row[index + 1 :] -= row[index] * pivot_row[index + 1 :]
    return system[:, -1], determinant
