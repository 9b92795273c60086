"""Checks that refuse a dial whatever its improvement: failure, drift, or an unlogged range."""

from collections.abc import Iterator

import numpy as np

from leeway.data.log import Log
from leeway.ope.results import DIALS, LoadTests, OPEResult
from leeway.sysid.log_statistics import compute_reward_scale

# The thresholds were chosen empirically.
# The permitted excursion beyond a signal's logged range, as a fraction of that range: in nominal
# operation, and in the load tests, whose transients are meant to be larger than the logged ones.
_NOMINAL_MARGIN, _LOADED_MARGIN = 0.02, 0.25
# A replay includes the very events that set the logged extremes, so any overshoot there exceeds
# them.
_REPLAY_MARGIN = 0.1
_EXTREME_QUANTILE = 0.9  # Over the rollouts' extremes, so that no single model error decides.
_FAILURE_MARGIN = 0.02  # Fraction of the load tests. A single added failure exceeds it.
_FAILURE_STANDARD_ERRORS = 2  # Added to that margin where dial 0 fails too.
_MAX_LOSS_UNDER_LOAD = 0.1  # Fraction of the reward scale, which a constant term does not inflate.
_MAX_NAMED_SIGNALS = 3


def find_lowest_unsafe_dial(
    result: OPEResult, log: Log, allows_loss: bool = False
) -> tuple[int, str] | None:
    """Return the index in `DIALS` of the lowest unsafe dial and the reason, or None if none is.

    Args:
        result: The controller's rollouts.
        log: The training log.
        allows_loss: Whether a lower reward than dial 0's may be the cost of a constraint.
    """
    for index in range(1, len(DIALS)):
        for fault in _find_faults(result, log, index, allows_loss):
            return index, f"Dials from {DIALS[index]:g} up are refused: {fault}"
    return None


def _find_faults(result: OPEResult, log: Log, index: int, allows_loss: bool) -> Iterator[str]:
    """Yield a description of each check that `DIALS[index]` fails."""
    load_tests = result.load_tests
    condition = f"over {load_tests.period_count} simulated periods with sustained load changes"
    baseline_rate, failure_rate = load_tests.failures[[0, index]].mean(axis=(1, 2))
    variance = 2 * baseline_rate * (1 - baseline_rate) / load_tests.failures[0].size
    if failure_rate > baseline_rate + _FAILURE_MARGIN + _FAILURE_STANDARD_ERRORS * variance**0.5:
        yield (
            f"{condition}, the plant fails in {failure_rate:.0%} of the runs, against "
            f"{baseline_rate:.0%} at dial 0."
        )
    loss = _compute_loss_under_load(load_tests, log, index)
    if loss > _MAX_LOSS_UNDER_LOAD and not allows_loss:
        yield (
            f"{condition}, the plant drifts, and its reward ends below that of dial 0 by "
            f"{loss:.0%} of the reward's typical magnitude."
        )
    remedy = (
        "The plant may have a limit that the log never reached. State each limit in the task's "
        "failure rule or, if there is none, set extrapolate = true, and repeat the train command."
    )
    margin = _REPLAY_MARGIN if result.is_replay else _NOMINAL_MARGIN
    if excursions := _describe_excursions(result.dial_rollouts.extremes, log, index, margin):
        yield f"{excursions}. {remedy}"
    if excursions := _describe_excursions(load_tests.extremes, log, index, _LOADED_MARGIN):
        yield f"{condition}, {excursions}. {remedy}"


def _compute_loss_under_load(load_tests: LoadTests, log: Log, index: int) -> float:
    """Return the loss of `DIALS[index]` against dial 0 in the load tests, in reward scales.

    Each model's loss is normalized separately, so a model that diverges at every dial does not
    mask the loss in the others.
    """
    baseline, rewards = load_tests.rewards[[0, index]].mean(axis=2)
    magnitudes = compute_reward_scale(log) + np.abs(baseline - log.mean_reward)
    return float(((baseline - rewards) / magnitudes).mean())


def _describe_excursions(extremes: np.ndarray, log: Log, index: int, margin: float) -> str:
    """Name the signals that leave both their logged range and that of dial 0.

    Dial 0's range counts too, because a totalizer or a position leaves the logged range under any
    controller.

    Args:
        extremes: [2, dials, rollouts, observations + 1], minima and maxima. The reward comes last.
        log: The training log.
        index: The dial's index in `DIALS`.
        margin: The permitted excursion, as a fraction of the logged range.
    """
    task, observation_count = log.task, len(log.task.observations)
    if task.extrapolate:
        return ""
    names = [*task.observations, "the reward"]
    is_checked = [
        name not in task.failure_names | task.constraint_names for name in task.observations
    ]
    is_checked.append(task.reward_column is not None)
    logged = np.array(log.reading_range)[:, :observation_count]
    logged = np.column_stack([logged, [log.rewards.min(), log.rewards.max()]])
    ranges = np.ptp(logged, axis=0)
    signs = np.array([[-1], [1]])  # Negating the minima makes every excursion positive.
    baseline, reached = (
        np.quantile(signs[..., None] * extremes[:, dial_index], _EXTREME_QUANTILE, axis=1)
        for dial_index in (0, index)
    )
    excess = (reached - np.maximum(signs * logged, baseline)) / np.where(ranges > 0, ranges, np.inf)
    sides, excess = excess.argmax(axis=0), excess.max(axis=0) * is_checked
    return "; ".join(
        f"{names[i]} would reach {(signs * reached)[sides[i], i]:.4g}, outside its logged range of "
        f"{logged[0, i]:.4g} to {logged[1, i]:.4g}"
        for i in np.argsort(-excess)[:_MAX_NAMED_SIGNALS]
        if excess[i] > margin
    )
