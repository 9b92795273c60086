"""Data-quality checks of a log. Each finding states a problem and its remedy."""

from leeway.data.log import Log
from leeway.diagnostics import feedback, operation, reading, signals, stages
from leeway.diagnostics.finding import Finding
from leeway.diagnostics.finding import FindingKind as FindingKind
from leeway.errors import InputError
from leeway.sysid.analysis import LogAnalysis

_CHECKS = (
    signals.report_row_defects,
    reading.report_faults,
    reading.report_unmatched_texts,
    reading.report_storage,
    reading.report_clipped_demands,
    signals.detect_stuck_sensors,
    signals.detect_outliers,
    signals.detect_resampling,
    signals.detect_limit_violations,
    signals.detect_reversed_reward,
    signals.detect_copied_setpoints,
    signals.detect_skewed_reward,
    signals.detect_rare_moves,
    stages.detect_staged_actions,
)


def diagnose_log(analysis: LogAnalysis) -> list[Finding]:
    """Run every check on the log. The findings that make `train` refuse the log come first."""
    findings = [*diagnose_signals(analysis.log), *feedback.detect_feedback_problems(analysis)]
    return _sort_findings([*findings, *operation.report_later_controller(analysis)])


def diagnose_signals(log: Log) -> list[Finding]:
    """Run the checks that need no model of the plant or its controller. Refusals come first."""
    return _sort_findings([finding for check in _CHECKS for finding in check(log)])


def _sort_findings(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: not finding.refused)


def require_no_refusal(findings: list[Finding]) -> list[Finding]:
    """Return `findings` unchanged.

    Raises:
        InputError: With the message of the first finding that would invalidate a result.
    """
    if refusals := [finding for finding in findings if finding.refused]:
        raise InputError(refusals[0].message)
    return findings
