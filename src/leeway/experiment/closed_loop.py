"""How the plant under its existing controller responds to offsets, on an ensemble of plants."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from leeway.experiment.channels import Channel
from leeway.experiment.spectra import GRID, evaluate_controller
from leeway.experiment.spectral_fit import sample_plausible_plants
from leeway.sysid.analysis import LogAnalysis
from leeway.sysid.segments import ZTransform
from leeway.sysid.transfer_function import NO_RESPONSE, evaluate_transfer_function

# All chosen empirically.
_SAMPLE_COUNT = 16
_MIN_STABLE_COUNT = 4
# How far a loop whose plant is unknown moves another loop's measurement, relative to its own. Both
# are in units of their mean errors.
_COUPLING = 0.4
_MAX_SPECTRAL_MISFIT = 0.35  # Beyond this, a linear loop with random loads does not explain a log.


class Deviations(NamedTuple):
    """What a test adds to the signals of ordinary operation."""

    observations: np.ndarray  # [samples, observations, periods]
    actions: np.ndarray  # [samples, actions, periods]
    offsets: np.ndarray  # [channels, periods]


@dataclass(frozen=True, eq=False)
class ClosedLoopEnsemble:
    """Plants that the log cannot rule out, under the recovered controller.

    A loop without a plant here is assumed to track its setpoint exactly. An offset of its action
    counts as the change of the setpoint that would move the action as far.

    Attributes:
        analysis: Of the log.
        channels: One for each action.
        plants: [samples, observations, actions, 5].
        is_identified: [actions], whether its responses are sampled from the identified model.
        is_trusted: [actions], whether the plants and the controller explain the log.
    """

    analysis: LogAnalysis
    channels: list[Channel]
    plants: np.ndarray
    is_identified: np.ndarray
    is_trusted: np.ndarray

    @classmethod
    def from_analysis(cls, analysis: LogAnalysis, channels: list[Channel]) -> Self:
        """Use the identified responses where they are usable, and the error spectra elsewhere."""
        is_usable = analysis.plant.is_action_usable
        for is_identified in (is_usable, np.zeros_like(is_usable)):
            ensemble = cls._sample_plants(analysis, channels, is_identified)
            if len(ensemble.plants) >= _MIN_STABLE_COUNT:
                return ensemble
        plants = np.tile(NO_RESPONSE, (1, *ensemble.plants.shape[1:-1], 1))
        return cls(analysis, channels, plants, *np.zeros((2, len(channels)), bool))

    @classmethod
    def _sample_plants(
        cls, analysis: LogAnalysis, channels: list[Channel], is_identified: np.ndarray
    ) -> Self:
        task, model = analysis.log.task, analysis.plant
        get_index = [*task.observations].index
        plants = np.tile(NO_RESPONSE, (_SAMPLE_COUNT, len(task.observations), len(channels), 1))
        is_trusted = analysis.control_law.is_usable
        for index, channel in enumerate(channels):
            if is_identified[index] and (channel.loop or not channel.is_setpoint):
                rows = [*map(get_index, model.outputs)]
                plants[:, rows, index] = model.samples[:_SAMPLE_COUNT, :, index]
            elif channel.loop and is_trusted[index]:
                fit = sample_plausible_plants(
                    channel.loop, task.period or 1, channel.spectrum, _SAMPLE_COUNT
                )
                is_trusted[index] = fit.misfit < _MAX_SPECTRAL_MISFIT
                if is_trusted[index]:
                    plants[:, get_index(channel.loop.measurement), index] = fit.plants
        ensemble = cls(analysis, channels, plants, is_identified, is_trusted)
        return cls(analysis, channels, plants[ensemble._is_stable], is_identified, is_trusted)

    @cached_property
    def has_model(self) -> np.ndarray:
        """[actions], whether the plants have a response to each."""
        return self.plants[..., :2].any(axis=(0, 1, 3))

    def get_output_index(self, index: int) -> int:
        """Return the observation that the action at `index` controls."""
        return [*self.analysis.log.task.observations].index(str(self.channels[index].measurement))

    def compute_frequency_responses(self, index: int) -> tuple[np.ndarray, ...]:
        """Return three responses of one loop with the others open, each [samples, frequencies].

        They are the plant's, the loop gain, and the measurement's response to the offset.
        """
        output = self.get_output_index(index)
        plants = evaluate_transfer_function(self.plants[:, output, index], GRID)
        feedback, injection = self._evaluate_controllers(GRID)
        loop_gains = plants * feedback[:, index, output]
        return plants, loop_gains, plants * injection[:, index] / (1 + loop_gains)

    def simulate_offsets(self, offsets: np.ndarray) -> Deviations:
        """Return the response to `offsets`, [channels, periods], from rest."""
        transform, responses = self._get_responses(offsets.shape[1])
        deviations = np.zeros_like(responses[0])
        for index in np.flatnonzero(offsets.any(axis=1)):
            deviations += responses[index] * transform.forward(offsets[index])
        observations, actions = np.split(transform.inverse(deviations), [self.plants.shape[1]], 1)
        return Deviations(observations, actions, offsets)

    def _get_responses(self, length: int) -> tuple[ZTransform, np.ndarray]:
        """Return a transform, and [channels, samples, observations + actions, frequencies]."""
        if length not in self._responses:
            transform = ZTransform(length)
            plants, return_differences, injection = self._evaluate_loops(transform)
            actions = np.linalg.inv(return_differences) * injection[:, None]
            responses = np.concatenate([plants @ actions, actions], axis=2).transpose(3, 0, 2, 1)
            self._responses[length] = transform, self._add_unmodeled(responses.copy())
        return self._responses[length]

    @cached_property
    def _responses(self) -> dict[int, tuple[ZTransform, np.ndarray]]:
        return {}

    def _add_unmodeled(self, responses: np.ndarray) -> np.ndarray:
        """Add the tracking of the loops without a plant, and the unidentified interactions."""
        loops = {
            index: (self.get_output_index(index), channel.mean_error)
            for index, channel in enumerate(self.channels)
            if channel.measurement
        }
        for index, (output, error) in loops.items():
            if not self.has_model[index]:
                channel = self.channels[index]
                gain = channel.loop.gain if channel.loop else 0
                responses[index, :, output] = 1 if channel.is_setpoint else 1 / gain
                if channel.is_setpoint:  # Only the proportional term's step is known.
                    responses[index, :, self.plants.shape[1] + index] = gain
            if not (self.has_model[index] and self.is_identified[index]):
                for other_output, other_error in loops.values():
                    if other_output != output:
                        scale = _COUPLING * other_error / error
                        responses[index, :, other_output] += scale * responses[index, :, output]
        return responses

    @cached_property
    def _is_stable(self) -> np.ndarray:
        """[samples], by the Nyquist criterion. No open-loop pole lies outside the contour."""
        determinants = np.linalg.det(self._evaluate_loops(ZTransform(4096))[1])
        phase_changes = np.angle(determinants[:, 1:] * determinants[:, :-1].conj()).sum(axis=1)
        return (abs(phase_changes) < np.pi / 2) & (determinants[:, 0].real > 0)

    def _evaluate_loops(self, transform: ZTransform) -> tuple[np.ndarray, ...]:
        """Return G and I + C G, both [samples, frequencies, ...], and the offsets' injection."""
        plants = np.moveaxis(evaluate_transfer_function(self.plants, transform), -1, 1)
        feedback, injection = self._evaluate_controllers(transform)
        return plants, np.eye(len(self.channels)) + feedback @ plants, injection

    def _evaluate_controllers(self, transform: ZTransform) -> tuple[np.ndarray, np.ndarray]:
        """Return C, [frequencies, actions, observations], and each offset's gain to its action."""
        task, frequency_count = self.analysis.log.task, len(transform.backshift)
        feedback = np.zeros((frequency_count, len(self.channels), len(task.observations)), complex)
        injection = np.zeros(feedback.shape[:2], complex)
        for index, channel in enumerate(self.channels):
            injection[:, index] = not channel.is_setpoint
            if channel.loop and self.has_model[index]:
                response, reference = evaluate_controller(channel.loop, task.period or 1, transform)
                feedback[:, index, self.get_output_index(index)] = response
                injection[:, index] += channel.is_setpoint * reference
        return feedback, injection
