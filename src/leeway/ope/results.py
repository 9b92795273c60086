"""The results of off-policy evaluation, from which `verdict` decides.

In the array shapes, `models` is the number of validation models.
"""

from typing import NamedTuple

import numpy as np

DIALS = np.linspace(0, 1, 11).round(1)  # The dials that are evaluated.


class DialRollouts(NamedTuple):
    """Rollouts of every dial under the logged operating conditions.

    Attributes:
        rewards: [dials, models, starts], the mean reward per period.
        disagreement: [dials, models, starts], the mean cubed ensemble disagreement per period.
        failures: [dials, models, starts], the probability of a failure.
        clipped: [dials, models, starts], the probability that the model clips an observation.
        clone_deficits: [starts], the logged mean reward from each start minus that of dial 0.
        logged_failures: [starts], whether the log fails within one rollout length of each start.
        extremes: [2, dials, models * starts, observations + 1], as in `Trajectory`.
    """

    rewards: np.ndarray
    disagreement: np.ndarray
    failures: np.ndarray
    clipped: np.ndarray
    clone_deficits: np.ndarray
    logged_failures: np.ndarray
    extremes: np.ndarray


class LoadTests(NamedTuple):
    """Rollouts that last far beyond the horizon, under sustained changes of an unmeasured load.

    Attributes:
        period_count: The length of each rollout.
        rewards: [dials, models, starts], the mean reward over the second half of each load.
        failures: [dials, models, starts], the probability of a failure.
        extremes: As in `DialRollouts`.
    """

    period_count: int
    rewards: np.ndarray
    failures: np.ndarray
    extremes: np.ndarray


class ValidationRollouts(NamedTuple):
    """Predictions of the held-out segments from their first rows. Rewards are means per period.

    Attributes:
        logged_rewards: [segments].
        replayed_rewards: [models, segments], predicted under the logged actions.
        clone_rewards: [models, segments], predicted under dial 0.
        logged_observations: [periods, observations], of the segment that varies most.
        predicted_observations: [periods, models, observations], of that segment.
    """

    logged_rewards: np.ndarray
    replayed_rewards: np.ndarray
    clone_rewards: np.ndarray
    logged_observations: np.ndarray
    predicted_observations: np.ndarray

    @property
    def period_count(self) -> int:
        return len(self.logged_observations)


class Transitions(NamedTuple):
    """Rollouts on an identified plant. Each array has shape [rollouts, periods, ...]."""

    rows: np.ndarray  # Indices into the replayed log.
    previous_readings: np.ndarray
    readings: np.ndarray
    applied: np.ndarray
    actions: np.ndarray
    next_readings: np.ndarray


class OPEResult(NamedTuple):
    dial_rollouts: DialRollouts
    validation: ValidationRollouts
    load_tests: LoadTests
    corrected_actions: list[str]  # The names of the actions that depend on the dial.
    effective_horizon: int  # Periods: the horizon, or the episode length if that is shorter.
    is_replay: bool = False  # On an identified plant, which has no held-out segments.
    unconfirmed_actions: tuple[str, ...] = ()  # Those whose PID at dial 0 does not match the log.
    contradicted_actions: tuple[str, ...] = ()  # Those whose stated loop the log contradicts.
    law_differences: tuple[
        str, ...
    ] = ()  # Sentences on how dial 0 departs from the logged actions.
    attenuated_actions: tuple[str, ...] = ()  # Those whose behavior clone reacts too weakly.
    ignored_observations: tuple[int, ...] = ()  # Indices of those that only follow the log.
    transitions: Transitions | None = None  # On the estimated plant, ordered by dial and start.
    violation_rates: np.ndarray | None = None  # [dials, constraints], if the task has any.
