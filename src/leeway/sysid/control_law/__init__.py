"""Recovers the PID controller that produced a log, and evaluates it on a window."""

from leeway.sysid.control_law.estimation import estimate_control_law
from leeway.sysid.control_law.law import ControlLaw, PIDLoop
from leeway.sysid.control_law.pid import PIDCoefficients, PIDForm, PIDParameters

__all__ = [
    "ControlLaw",
    "PIDCoefficients",
    "PIDForm",
    "PIDLoop",
    "PIDParameters",
    "estimate_control_law",
]
