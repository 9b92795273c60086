"""Takes a response from the task's `[[responses]]` where the log has too little excitation.

Under feedback alone, the fit shrinks a response's initial slope toward 0, whatever gain is stated,
and a controller that is tuned for that slope is unstable. So the statement must be complete.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from leeway.sysid.identifiability import OutputModel
from leeway.sysid.prediction_error import OutputFit, OutputProblem, ResponseConstraint
from leeway.sysid.structure_search import fit_output
from leeway.sysid.transfer_function import build_first_order_model, evaluate_transfer_function

_GAIN_STD_COUNT = 2  # From the middle of a stated interval to its ends.
_TIME_CONSTANT_STD = 0.15  # Of the logarithm of a stated time constant. An assumption.


def assess_with_stated_responses(
    problem: OutputProblem,
    fit: OutputFit,
    assess: Callable[[OutputProblem, OutputFit], OutputModel],
) -> OutputModel:
    """Return `assess(problem, fit)`, with each unexcited and completely stated response as stated.

    The other responses are then fitted again, to the output less the stated ones.
    """
    model = assess(problem, fit)
    stated = {
        index: known
        for index, known in enumerate(problem.constraints)
        if _is_complete(known) and not (model.is_excited[index] and model.is_usable[index])
    }
    if not stated:
        return model
    indices, constraints = [*stated], [*problem.constraints]
    parameters = np.array([_build_parameters(known, 0, 0) for known in stated.values()])
    responses = evaluate_transfer_function(parameters, problem.segments.transform)
    output = problem.output - (responses[:, None] * problem.inputs[indices]).sum(axis=0)
    for index in indices:
        constraints[index] = ResponseConstraint(sign=0)
    problem = replace(problem, output=output, constraints=constraints)
    model, rng = assess(problem, fit_output(problem)), np.random.default_rng(0)
    model.parameters[indices] = parameters
    model.is_identifiable[indices] = model.is_usable[indices] = True
    for index, known in stated.items():
        errors = rng.normal(size=(len(model.samples) // 2, 2))
        errors = np.stack([errors, -errors], axis=1).reshape(-1, 2)  # Antithetic pairs.
        model.samples[:, index] = [_build_parameters(known, *x) for x in errors]
    return model


def _is_complete(known: ResponseConstraint) -> bool:
    has_slope = known.is_integrating or np.isfinite(known.time_constant)
    return bool(known.sign and has_slope and np.isfinite([known.gain_std, known.delay]).all())


def _build_parameters(known: ResponseConstraint, gain_error: float, lag_error: float) -> np.ndarray:
    """Return [5], the stated model with errors in standard deviations."""
    return build_first_order_model(
        known.gain_mean + known.gain_std * np.clip(gain_error, -_GAIN_STD_COUNT, _GAIN_STD_COUNT),
        known.delay,
        np.nan_to_num(known.time_constant) * np.exp(_TIME_CONSTANT_STD * lag_error),
        bool(known.is_integrating),
    )
