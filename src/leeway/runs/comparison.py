"""The parts of `assessment.json` that only the report reads. Times are in periods."""

from collections.abc import Iterable
from typing import Literal

from pydantic import Field

from leeway.runs.document import StrictModel

BaselineName = Literal["pid", "mpc"]
ResponseStatus = Literal["identifiable", "start only", "not identifiable", "no significant effect"]


class Margin(StrictModel):
    """The tested changes of the plant between which the loop stops settling."""

    passed: float  # The largest at which, and below which, it settles.
    failed: float | None  # The next. None if it settles at every tested change.


class Margins(StrictModel):
    gain: Margin  # A factor on every response to an action.
    dead_time: Margin  # Periods that are added to every such response.


class Performance(StrictModel):
    """One controller's results on the identified plant."""

    mean_reward: float
    term_means: dict[str, float]  # By the keys of `Comparison.term_weights`.
    travel: dict[str, float]  # By action: the mean absolute move per period.
    error_bounds: dict[str, float]  # By observation: the 95th percentile of its absolute error.
    violation_rates: dict[str, float]  # By the condition of a soft limit or of a failure.
    margins: Margins | None = None  # None if untested, or if the unchanged loop does not settle.
    # By observation in a constraint: its 1st and its 99th percentile.
    ranges: dict[str, tuple[float, float]] = Field(default_factory=dict)
    # Of a baseline, by the constraint's name. The verdict has those of the dials.
    constraint_rates: dict[str, float] = Field(default_factory=dict)


class Scenario(StrictModel):
    """Closed-loop trajectories, by signal or action."""

    stride: int  # Periods between two values.
    start_time: str | None = None  # Of a logged scenario, as the log gives it.
    exogenous: dict[str, list[float]]  # Setpoints and disturbances.
    runs: list[dict[str, list[float]]]  # For each of `Comparison.dials`.
    limits: dict[str, list[list[float]]] = Field(default_factory=dict)  # Those that vary.


class ResponseCurve(StrictModel):
    """An output's response to a unit step of an input, and its 95% band."""

    input: str
    output: str
    status: ResponseStatus
    periods: list[int]
    estimate: list[float]
    low: list[float]
    high: list[float]


class Comparison(StrictModel):
    """The existing controller, the trained one and the classical baselines, on one replay."""

    reward_scale: float  # The denominator of the verdict's percentages.
    term_weights: dict[str, float]  # Of the reward, by formula.
    dials: list[float]  # Ascending. The first is 0, the existing controller.
    performances: list[Performance]  # For each of `dials`.
    baselines: dict[BaselineName, Performance]
    pid_settings: list[str]  # Of the retuned PID, one line for each loop.
    upset: Scenario | None
    setpoint_step: Scenario | None
    responses: list[ResponseCurve]  # By output, and then by input.


class SensorLimits(StrictModel):
    """The guards' limits on one measurement, in its unit. None disables a check."""

    name: str
    logged_range: tuple[float, float]
    valid_range: tuple[float, float]
    max_jump: float | None  # Per period, while the actions are near their medians.
    freeze_rows: int | None


def round_series(values: Iterable[float]) -> list[float]:
    """Round to the precision of float32, which shortens the file."""
    return [float(f"{value:.7g}") for value in values]
