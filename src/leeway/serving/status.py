"""What the service reports about a controller. Every field converts to JSON."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from leeway.runtime.controller import Status
from leeway.serving.config import Mode
from leeway.tuning.strategy import Suggestion

# Only `active` writes to the plant.
State = Literal[
    "active",
    "shadow",
    "disabled",  # The plant's `enable` is false.
    "waiting",  # For enough consecutive sound periods to take over.
    "paused",  # The operator, or the failure rule, has stopped the plan.
    "finished",  # The plan has ended, or the trials have ruled out every dial.
    "tripped",  # A sensor has failed, the failure rule holds, or there is a lockout.
    "overrun",  # The period ended before its outputs were written.
    "disconnected",
    "error",  # A node is missing, a write was refused, or the controller cannot run.
]
FAULT_STATES: tuple[State, ...] = ("tripped", "overrun", "disconnected", "error")
DialSource = Literal["operator", "config", "trial", "tuned", "recommended", "default"]


class Row(NamedTuple):
    """One period, as recorded. A faulty reading is NaN.

    Attributes:
        time: Seconds since 1970.
        readings: The task's signals, and then each action's readback.
        outputs: The demands or the offsets, written only if `state` is `active`. None if there are
            none.
    """

    time: float
    readings: list[float]
    outputs: list[float] | None
    dial: float | None
    state: State
    status: Status | None


@dataclass(frozen=True)
class TrendPoint:
    """One period, by name. A faulty reading is None."""

    time: float  # Seconds since 1970.
    readings: dict[str, float | None]  # The signals, and each action's readback.
    outputs: dict[str, float]  # Demands or offsets. In the state `shadow`, what would be written.
    dial: float | None
    state: State


@dataclass(frozen=True)
class ShadowComparison:
    """One action, over the periods in which the plant's own loop was in charge. In plant units."""

    action: str
    periods: int
    rms_difference: float  # Between the controller's action and the plant's.
    max_difference: float
    rms_plant_move: float  # Per period.
    rms_controller_move: float


@dataclass(frozen=True)
class MonitorStatus:
    """Figures over the recent periods. Each is None until there are enough of them."""

    prediction_error_ratio: float | None  # The model's error, over its error on the training log.
    response_change: float | None  # The plant's response to the actions over the model's, minus 1.
    cost: float | None  # The negated mean reward, with Leeway in charge.
    baseline_cost: float | None  # The same with the plant's loop in charge, or else in the log.
    unfamiliar_share: float | None
    retrain: bool
    reasons: list[str]  # Why to retrain.


@dataclass(frozen=True)
class Progress:
    """Of a plan, or of the present trial, in periods."""

    completed: int
    total: int


@dataclass(frozen=True)
class ControllerStatus:
    """A snapshot of one controller."""

    name: str
    mode: Mode
    state: State
    detail: str  # Why it is in that state. May be empty.
    alarms: list[str]  # Sentences that need an operator's attention. Empty if all is well.
    period: float
    time: float | None  # Of the last period that was read.
    enabled: bool
    periods: int  # Read since the service started.
    taken_over: bool  # An operator has taken over from the autopilot, or paused the plan.
    done: bool  # The plan or the trials have ended.
    progress: Progress | None = None
    suggestion: Suggestion | None = None  # The present trial's dial, or the search's choice.
    # The rest is None without a run, and the dials are None for a method that has no dial.
    controller_status: Status | None = None
    dial: float | None = None
    dial_source: DialSource | None = None
    min_dial: float | None = None  # `set_dial` takes 0, and `min_dial` to `max_dial`.
    max_dial: float | None = None
    verdict: str | None = None
    shadow: list[ShadowComparison] | None = None
    monitor: MonitorStatus | None = None
