"""Closed-loop identification: a `PlantModel` from a log, one output at a time."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from leeway.data.log import Log
from leeway.data.task import Task
from leeway.sysid.characteristic import Characteristic
from leeway.sysid.identifiability import assess_fit
from leeway.sysid.innovations import Innovations, compute_innovations
from leeway.sysid.plant_model import PlantModel, select_signals
from leeway.sysid.prediction_error import (
    OutputProblem,
    ResponseConstraint,
    orthonormalize,
)
from leeway.sysid.segments import Segments, build_lag_basis, compute_increments
from leeway.sysid.spikes import remove_spikes
from leeway.sysid.stated_responses import assess_with_stated_responses
from leeway.sysid.stiction import Stiction, estimate_stiction, simulate_stiction
from leeway.sysid.structure_search import (
    compute_response_energies,
    fit_nonparametric_arx,
    fit_output,
)
from leeway.sysid.transfer_function import (
    B0,
    B1,
    NO_RESPONSE,
)
from leeway.sysid.uncertainty import SAMPLE_COUNT

# All chosen empirically.
_MIN_ROW_COUNT = 100
_MAX_DELAY, _MAX_LAG = 250, 400  # Periods.
_MAX_LAG_PER_ROW = 1 / 20
_MAX_LAG_PER_SEGMENT_ROW = 1 / 3
_COARSE_RATIO = 2  # Of the lags of the other outputs.
_FREE_MOVE_LAGS = 2
_STATED_GAIN_STD = 0.02  # Relative, for a gain that is stated as one number.


class _Signals(NamedTuple):
    """The z-transforms of the standardized signals, each [signals, segments, frequencies]."""

    segments: Segments
    outputs: np.ndarray  # Of the increments, like the next.
    inputs: np.ndarray
    innovations: Innovations


def identify_plant(
    log: Log,
    outputs: list[str],
    disturbances: list[str],
    feedback_signs: np.ndarray,
    has_dither: np.ndarray,
) -> PlantModel:
    """Identify the responses of `outputs` to every action and to `disturbances`.

    Args:
        log: The log.
        outputs: Names of observations.
        disturbances: Names of disturbances.
        feedback_signs: [outputs, actions], the sign that a gain must have for the logged
            controller to be negative feedback, or 0 where no loop pairs the two.
        has_dither: [actions], whether a test signal was added to the controller's output.
    """
    task, inputs = log.task, [*log.task.actions, *disturbances]
    shape = len(outputs), len(inputs)
    identities = [Characteristic.build_identity(len(x)) for x in (outputs, task.actions)]
    segments = Segments.from_log(log)
    stiction = Stiction(np.zeros(len(task.actions)), np.ones(len(task.actions)))
    if segments is None or segments.row_count < _MIN_ROW_COUNT or not outputs:
        parameters = np.tile(NO_RESPONSE, (*shape, 1))
        samples, is_known = np.tile(parameters, (SAMPLE_COUNT, 1, 1, 1)), np.zeros(shape, bool)
        return PlantModel(
            outputs,
            inputs,
            parameters,
            samples,
            is_known,
            is_known,
            np.ones(shape[0]),
            stiction,
            *identities,
        )

    def gather_standardized(names: list[str]) -> tuple[np.ndarray, np.ndarray]:
        sequences = segments.gather(select_signals(log, names))
        sequences -= sequences.mean(axis=(1, 2), keepdims=True)
        stds = sequences.std(axis=(1, 2))
        stds = np.where(stds > 0, stds, 1)
        return sequences / stds[:, None, None], stds

    (y, output_stds), (u, input_stds), (r, _) = map(
        gather_standardized, (outputs, inputs, [*task.setpoints])
    )
    action_count, forward = len(task.actions), segments.transform.forward
    for measurement in (*y, *u[action_count:]):
        measurement[:] = remove_spikes(measurement)
    exogenous = np.concatenate([u[action_count:], r])
    innovations = compute_innovations(segments, y, u[:action_count], exogenous)
    spectra = (forward(compute_increments(x)) for x in (y, u))
    signals = _Signals(segments, *spectra, innovations)
    gain_units = output_stds[:, None] / input_stds
    problems = [
        _build_problem(signals, index, _build_constraints(task, name, inputs, gain_units[index]))
        for index, name in enumerate(outputs)
    ]
    fits = [fit_output(problem) for problem in problems]
    ranges = (task.high - task.low) / input_stds[:action_count]
    for action in range(action_count):
        energies = [compute_response_energies(*x)[action] for x in zip(problems, fits, strict=True)]
        index = np.argmax(energies)
        if energies[index] > 0:
            band, slip_ratio = estimate_stiction(
                problems[index], fits[index], action, u[action], ranges[action]
            )
            stiction.bands[action], stiction.slip_ratios[action] = band, slip_ratio
            u[action] = simulate_stiction(u[action], band * float(ranges[action]), slip_ratio)
    if stiction.bands.any():
        problems = [replace(x, inputs=forward(compute_increments(u))) for x in problems]
        fits = [fit_output(*x) for x in zip(problems, fits, strict=True)]

    moves = innovations.large_moves + innovations.small_moves * has_dither[:, None, None]
    instruments = forward(np.concatenate([compute_increments(r), moves]))
    assess = partial(assess_fit, exogenous=instruments, has_feedback=innovations.has_feedback)
    rows = [
        assess_with_stated_responses(problem, fit, partial(assess, feedback_signs=signs))
        for problem, fit, signs in zip(problems, fits, feedback_signs, strict=True)
    ]
    parameters, samples, is_identifiable, is_usable, residual_stds, _ = map(
        np.array, zip(*rows, strict=True)
    )
    samples = samples.swapaxes(0, 1)
    for array in (parameters, samples):
        array[..., [B0, B1]] *= gain_units[..., None]
    return PlantModel(
        outputs,
        inputs,
        parameters,
        samples,
        is_identifiable,
        is_usable,
        residual_stds * output_stds,
        stiction,
        *identities,
    )


def _build_problem(
    signals: _Signals, index: int, constraints: list[ResponseConstraint]
) -> OutputProblem:
    """Return one output's data, with the other signals' innovations as nuisance regressors."""
    segments, innovations = signals.segments, signals.innovations
    forward, has_feedback = segments.transform.forward, innovations.has_feedback
    max_lag = min(
        _MAX_LAG,
        _MAX_LAG_PER_ROW * segments.row_count,
        _MAX_LAG_PER_SEGMENT_ROW * segments.transform.length,
    )
    lag_basis = forward(build_lag_basis(int(max_lag)))

    def build_lags(spectra: np.ndarray, basis: np.ndarray) -> np.ndarray:
        return segments.invert(basis[:, None] * spectra[:, None]).reshape(-1, segments.row_count)

    other_outputs = forward(np.delete(innovations.outputs, index, axis=0))
    output_lags = build_lags(other_outputs, forward(build_lag_basis(int(max_lag), _COARSE_RATIO)))
    direct_problem = OutputProblem(
        segments,
        signals.outputs[index],
        signals.inputs,
        lag_basis,
        orthonormalize(output_lags),
        constraints,
        int(min(_MAX_DELAY, max_lag)),
    )

    def add_nuisance(basis: np.ndarray) -> OutputProblem:
        nuisance = np.vstack([output_lags, build_lags(small_moves, basis)])
        return replace(direct_problem, nuisance=orthonormalize(nuisance))

    # A second sample of the measurement would be filtered as the logged one is, by the
    # disturbance's predictor. A freer filter would also absorb the plant's response.
    small_moves = forward(innovations.small_moves[has_feedback])
    whitening = fit_nonparametric_arx(add_nuisance(lag_basis)).whitening
    predictor = 1 - (1 - segments.transform.backshift) * whitening
    return add_nuisance(np.vstack([lag_basis[:_FREE_MOVE_LAGS], predictor]))


def _build_constraints(
    task: Task, output: str, inputs: list[str], gain_units: np.ndarray
) -> list[ResponseConstraint]:
    """Convert the task's `[[responses]]` of one output to standardized signals and periods."""
    period = task.period or 1
    constraints = [ResponseConstraint(0 if name in task.clocks else None) for name in inputs]
    for prior in task.responses:
        if prior.output != output or prior.input not in inputs:
            continue
        index = inputs.index(prior.input)
        known = ResponseConstraint(prior.known_sign, is_integrating=prior.integrating)
        if prior.dead_time is not None:
            known = known._replace(delay=prior.dead_time / period)
        if prior.time_constant is not None:
            known = known._replace(
                time_constant=prior.time_constant / period, is_integrating=bool(prior.integrating)
            )
        if prior.gain is not None and prior.known_sign != 0:
            unit = gain_units[index] / (period if prior.integrating else 1)
            low, high = np.array(prior.gain) / unit
            std = max((high - low) / 4, _STATED_GAIN_STD * abs(high + low) / 2)
            is_integrating = bool(prior.integrating)  # The gain's unit depends on it.
            known = known._replace(
                gain_mean=(low + high) / 2, gain_std=std, is_integrating=is_integrating
            )
        constraints[index] = known
    return constraints
