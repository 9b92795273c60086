"""The previews of a replay: the logged future values, with a forecast's errors."""

import numpy as np
from scipy.signal import lfilter

from leeway.data.log import Log
from leeway.data.preview import get_logged_previews, get_preview_layout
from leeway.data.signals import MAX_VALUE_COUNT
from leeway.sysid.plant_model import PlantModel
from leeway.sysid.transfer_function import DELAY

# A forecast's error at each lead, relative to that of holding the present value. An assumption.
FORECAST_ERROR_RATIO = 0.3
# Of a signal's range. A schedule's typical step is larger, and a rounded measurement's is smaller.
_MIN_SCHEDULE_STEP = 0.15


def sample_previews(log: Log, model: PlantModel, seed: int) -> np.ndarray:
    """Return [rows, preview size].

    Errors are added to the disturbances that act on the plant. A setpoint, a price and a schedule
    of a few values are exact.
    """
    task, rng = log.task, np.random.default_rng(seed)
    previews = get_logged_previews(log, np.arange(len(log))).astype(float)
    columns, leads = get_preview_layout(task)
    for name, count in task.previews.items():
        column = [*task.signals].index(name)
        present, is_entry = log.readings[:, column, None], columns == column
        if (
            name not in model.inputs
            or not model.parameters[:, model.inputs.index(name), :DELAY].any()
            or _is_schedule(present[:, 0])
        ):
            continue
        sizes = np.sqrt(np.square(previews[:, is_entry] - present).mean(axis=0))
        decay = np.exp(-1 / count)  # An error persists for about as long as it is foreseen.
        errors = lfilter([np.sqrt(1 - decay**2)], [1, -decay], rng.normal(size=len(log) + count))
        rows = np.arange(len(log))[:, None] + leads[is_entry]
        previews[:, is_entry] += FORECAST_ERROR_RATIO * sizes * errors[rows]
    return previews


def _is_schedule(values: np.ndarray) -> bool:
    """Return whether `values`, [rows], step between a few levels."""
    steps = abs(np.diff(values))
    return len(np.unique(values)) <= MAX_VALUE_COUNT and bool(
        not steps.any() or np.median(steps[steps > 0]) >= _MIN_SCHEDULE_STEP * np.ptp(values)
    )
