"""The dials that a search may propose or choose under the run's verdict."""

from dataclasses import dataclass, replace

from leeway.runs.assessment import Verdict
from leeway.tuning.strategy import Forecast

# Fraction of the logged reward. The verdict prints gains to 0.1%, so a smaller loss prints as 0.
_LOSS_TOLERANCE = 5e-4
_OVERRIDE_HINT = "To try other dials anyway, add --override-verdict."


@dataclass(frozen=True)
class VerdictLimits:
    """Dial 0 is always allowed, and so is the range `min_positive_dial` to `max_dial`.

    Attributes:
        min_positive_dial: Above 0 only if a dial below the recommended one is expected to lose.
        max_dial: The highest allowed dial.
        advised_against: The verdict is `worse` or not to deploy, so no trial is proposed.
        explanation: Sentences on the limits, and on the controller in service. May be empty.
        forecast: The estimated curve, if it has a gain and the verdict is not overridden.
    """

    min_positive_dial: float = 0.0
    max_dial: float = 1.0
    advised_against: bool = False
    explanation: str = ""
    forecast: Forecast | None = None

    def allows(self, dial: float) -> bool:
        return dial == 0 or self.min_positive_dial <= dial <= self.max_dial


def derive_limits(verdict: Verdict | None, is_overridden: bool) -> VerdictLimits:
    """Return the limits of `verdict`. If `is_overridden`, only a warning remains of them."""
    if verdict is None:
        return VerdictLimits()
    if objection := _describe_objection(verdict):
        if is_overridden:
            return VerdictLimits(explanation=f"{objection} This search overrides it.")
        explanation = f"{objection} Retrain on a better log. {_OVERRIDE_HINT}"
        return VerdictLimits(max_dial=0.0, advised_against=True, explanation=explanation)
    limits = VerdictLimits()
    if not is_overridden:
        limits = replace(_derive_dial_range(verdict), forecast=_derive_forecast(verdict))
    return replace(limits, explanation=f"{_describe_service(verdict)} {limits.explanation}".strip())


def _describe_service(verdict: Verdict) -> str:
    """Return a warning unless the run beats the controller in service, or there is none."""
    if verdict.in_service is None or verdict.in_service.word == "better":
        return ""
    if verdict.in_service.word == "worse":
        advice = "estimates this run to be worse than that one, so keep that one"
    else:
        advice = "cannot tell the two apart, so replace that one only if its own saving is smaller"
    return f"Trials compare with dial 0, not with the controller in service. The verdict {advice}."


def _derive_forecast(verdict: Verdict) -> Forecast | None:
    gains = tuple(gain.estimate for gain in verdict.gains)
    if max(gains, default=0) <= _LOSS_TOLERANCE:
        return None
    recommended = (verdict.recommended_dial or 0.0) if verdict.word == "better" else 0.0
    return Forecast(tuple(gain.dial for gain in verdict.gains), gains, recommended)


def _describe_objection(verdict: Verdict) -> str | None:
    if verdict.recommended_dial is None:
        summary = "The verdict is not to deploy this controller at any dial."
    elif verdict.word == "worse":
        summary = "The verdict is that this controller is worse than the logged policy."
    else:
        return None
    return " ".join([summary, *verdict.reasons[:1]])


def _derive_dial_range(verdict: Verdict) -> VerdictLimits:
    """Return the range around the recommended dial that is safe and not expected to lose."""
    recommended = verdict.recommended_dial or 0.0
    dials = [gain.dial for gain in verdict.gains]
    losing = [gain.dial for gain in verdict.gains if gain.estimate < -_LOSS_TOLERANCE]
    min_dial, max_dial, causes = 0.0, 1.0, []
    if below := [dial for dial in losing if 0 < dial < recommended]:
        min_dial = min(dial for dial in [*dials, recommended] if dial > max(below))
        causes.append(f"between 0 and {min_dial:g}, where it expects a loss")
    if above := [dial for dial in losing if dial > recommended]:
        max_dial = max(dial for dial in [*dials, recommended] if dial < min(above))
    if verdict.max_safe_dial is not None and verdict.max_safe_dial < max_dial:
        max_dial = verdict.max_safe_dial
        causes.append(f"above {max_dial:g}, which may drift, fail or leave the logged range")
    elif above:
        causes.append(f"above {max_dial:g}, because it expects a loss at {min(above):g}")
    if not causes:
        return VerdictLimits()
    explanation = f"The verdict excludes dials {', and '.join(causes)}. {_OVERRIDE_HINT}"
    return VerdictLimits(min_dial, max_dial, explanation=explanation)
