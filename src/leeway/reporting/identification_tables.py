"""The tables of an identification, as text for both the terminal and the page."""

from collections.abc import Sequence

from leeway.reporting.formatting import Table
from leeway.sysid.responses import Interval, Response
from leeway.sysid.validation import PredictionError


def get_time_unit(period: float | None) -> str:
    return "s" if period else "periods"


def tabulate_responses(responses: Sequence[Response], period: float | None) -> Table:
    """Return a row for each response. An estimate that the log does not support is left out."""
    unit, rows = get_time_unit(period), []
    for response in responses:
        gain = dead_time = time_constant = ""
        if response.usable or (response.gain == 0 and response.gain_interval):
            gain = _format_estimate(response.gain, response.gain_interval)
            gain += f" per {'s' if period else 'period'}" * response.integrating
        if response.usable:
            dead_time = _format_estimate(response.dead_time, response.dead_time_interval)
            time_constant = _format_estimate(
                response.time_constant, response.time_constant_interval
            )
        status = "yes" if response.identifiable else "start only" if response.usable else "no"
        rows.append([response.input, response.output, gain, dead_time, time_constant, status])
    times = [f"dead time ({unit})", f"time constant ({unit})"]
    return ["input", "output", "gain", *times, "identifiable"], rows


def tabulate_validation(errors: Sequence[PredictionError], period: float | None) -> Table:
    """Return a row for each output and horizon, with errors relative to predicting no change."""
    rows = [
        [
            x.output,
            _format_number(x.horizon),
            _format_ratio(x.ratio),
            _format_ratio(x.setpoint_ratio),
        ]
        for x in errors
    ]
    horizon = f"horizon ({get_time_unit(period)})"
    return ["output", horizon, "all rows", "at setpoint changes"], rows


def _format_estimate(value: float | None, interval: Interval | None) -> str:
    if value is None or interval is None:
        return ""
    return "{} [{}, {}]".format(*map(_format_number, (value, *interval)))


def _format_number(value: float) -> str:
    return f"{float(f'{value:.3g}'):g}"


def _format_ratio(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}"
