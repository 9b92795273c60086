"""The guards' limits on each measurement, for the report."""

import math

from leeway.data.log import Log
from leeway.exporting.validation_limits import UNLIMITED, derive_validation_limits
from leeway.runs.comparison import SensorLimits


def list_sensor_limits(log: Log) -> list[SensorLimits]:
    """Return the limits of the observations and disturbances of a controller trained on `log`."""
    limits, (minima, maxima) = derive_validation_limits(log), log.reading_range
    return [
        SensorLimits(
            name=name,
            logged_range=(float(minima[i]), float(maxima[i])),
            valid_range=(float(limits.low[i]), float(limits.high[i])),
            max_jump=float(limits.max_jump[i]) if limits.max_jump[i] < UNLIMITED else None,
            freeze_rows=math.ceil(rows) if (rows := limits.freeze_rows[i]) < UNLIMITED else None,
        )
        for i, name in enumerate([*log.task.observations, *log.task.disturbances])
    ]
