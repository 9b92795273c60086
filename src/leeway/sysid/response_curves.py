"""The step responses of a model with their bands, sampled for a plot."""

import numpy as np

from leeway.runs.comparison import ResponseCurve, ResponseStatus, round_series
from leeway.sysid.plant_model import INTERVAL_QUANTILES, PlantModel
from leeway.sysid.responses import estimate_settling_times, find_significant_responses
from leeway.sysid.transfer_function import A0, compute_step_response

_SAMPLE_COUNT = 100  # Of the models behind a band.
_LENGTH_RANGE = 10, 4000  # Periods.
_INTEGRATOR_LENGTH_FACTOR = 3  # Shows the ramp after its slope has settled.


def compute_response_curves(model: PlantModel, point_count: int) -> list[ResponseCurve]:
    """Return the curves by output and then by input, each of at most `point_count` points."""
    results, is_significant = [], find_significant_responses(model)
    lengths = estimate_settling_times(model.parameters)
    lengths *= np.where(model.parameters[..., A0] == 0, _INTEGRATOR_LENGTH_FACTOR, 1)
    for row, output in enumerate(model.outputs):
        is_scaling = model.is_usable[row] if model.is_usable[row].any() else is_significant[row]
        length = int(np.clip(lengths[row, is_scaling].max(initial=0), *_LENGTH_RANGE)) + 1
        for column, name in enumerate(model.inputs):
            status: ResponseStatus = "no significant effect"
            periods, curves = np.array([0, length - 1]), np.zeros((2, 2))
            if is_significant[row, column]:
                periods = np.unique(np.linspace(0, length - 1, point_count).round().astype(int))
                parameters = np.vstack(
                    [model.parameters[row, column], model.samples[:_SAMPLE_COUNT, row, column]]
                )
                curves = np.nan_to_num(compute_step_response(parameters, length)[:, periods])
                status = "start only" if model.is_usable[row, column] else "not identifiable"
                if model.is_identifiable[row, column]:
                    status = "identifiable"
            low, high = np.quantile(curves[1:], INTERVAL_QUANTILES, axis=0)
            results.append(
                ResponseCurve(
                    input=name,
                    output=output,
                    status=status,
                    periods=periods.tolist(),
                    estimate=round_series(curves[0]),
                    low=round_series(low),
                    high=round_series(high),
                )
            )
    return results
