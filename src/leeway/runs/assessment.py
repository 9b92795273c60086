"""The schema of `assessment.json`: log statistics and off-policy evaluation results.

It holds all that a report needs, so that one can be regenerated without the log.
"""

from typing import Literal

from leeway.runs.comparison import Comparison, SensorLimits
from leeway.runs.document import StrictModel, VersionedDocument

VerdictLabel = Literal["better", "worse", "cannot tell"]
# Ends each reason of a `better` verdict that says why dial 0 is not a controller to fall back on.
FALLBACK_ADVICE = "Provide another fallback for unfamiliar measurements."


class ImprovementEstimate(StrictModel):
    """The improvement over the behavior policy, as a fraction of the magnitude of its reward."""

    dial: float
    estimate: float
    low: float
    high: float


class ViolationEstimate(StrictModel):
    """The fractions of the periods in which one of the task's constraints is violated."""

    name: str
    rule: str
    max_violation_rate: float
    logged_rate: float
    rates: list[float]  # Estimated, at the dials of `Verdict.gains`.


class ServiceComparison(StrictModel):
    """The recommended dial's improvement over the controller in service, on the latter's rows."""

    word: VerdictLabel
    dial: float | None  # Of the controller in service. None if its log has no dial column.
    rows: int
    estimate: float
    low: float
    high: float


class Verdict(StrictModel):
    word: VerdictLabel
    recommended_dial: float | None  # None: do not deploy.
    reasons: list[str]
    gains: list[ImprovementEstimate]
    # The highest dial below the first that drifts, fails or leaves the logged range in the
    # validation models. None if no dial does.
    max_safe_dial: float | None = None
    in_service: ServiceComparison | None = None
    constraints: tuple[ViolationEstimate, ...] = ()


def format_recommendation(recommended_dial: float | None) -> str:
    if recommended_dial is None:
        return "Do not deploy this controller."
    return f"Start at dial {recommended_dial:g}."


class Trace(StrictModel):
    """One signal over consecutive rows."""

    name: str
    logged: list[float]
    others: dict[str, list[float]]  # By label.


class Predictor(StrictModel):
    """An identified plant as a one-step predictor. See `sysid/predictor.py` and `PlantModel`."""

    outputs: list[str]
    inputs: list[str]
    parameters: list[list[list[float]]]  # [outputs, inputs, 5]
    # The fields of a `Characteristic`.
    output_characteristic: list[list[list[float]] | list[float]]
    action_characteristic: list[list[list[float]] | list[float]]
    whitening: list[list[float]]  # [outputs, 1 + lags]
    error_variances: list[float]  # [outputs], on the training log.
    has_usable_response: list[bool]  # [outputs], whether the log determined an action's effect.


class Assessment(VersionedDocument):
    remedy = "delete it and repeat the train command"

    transitions: int
    episodes: int
    failures: int
    left_out: int
    mean_reward: float
    findings: list[str]
    readings: list[Trace]  # An excerpt of the log.
    actions: list[Trace]  # The logged and the controller's actions, on the same rows.
    predictions: list[Trace]  # Of the validation models, on a held-out segment.
    verdict: Verdict | None  # None for a method without a dial.
    controller_sha256: str | None = None  # Of the assessed controller. Format version 1 lacks it.
    controller: tuple[str, ...] = ()  # Lines that say what it is, such as the settings of a PID.
    is_replay: bool = False  # The verdict and `predictions` are of an identified plant.
    settling_periods: int | None = None  # Of the plant. `tune` takes it as a trial's washout.
    predictor: Predictor | None = None  # With which `serve` notices a change of the plant.
    comparison: Comparison | None = None  # On an identified plant, if any dial acts.
    sensor_limits: tuple[SensorLimits, ...] = ()
