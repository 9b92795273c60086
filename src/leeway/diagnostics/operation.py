"""Reports the rows that a later controller than the original one wrote."""

from collections.abc import Iterator

import numpy as np

from leeway.diagnostics.finding import Finding, FindingKind
from leeway.sysid.analysis import LogAnalysis


def report_later_controller(analysis: LogAnalysis) -> Iterator[Finding]:
    """Yield a finding if dial 0 may not be the controller that the user expects."""
    log = analysis.log
    if log.dials is None and log.source_indices is None:
        return
    dials = analysis.original_controller.dials
    if row_count := int(np.isnan(dials).sum()):
        message = (
            f"{row_count} rows are from logs that follow another control law than the oldest log. "
            "They count as the controller in service, and dial 0 is the oldest log's controller. "
            "If the later one is to be dial 0, omit the earlier logs."
        )
        yield Finding(FindingKind.LATER_CONTROLLER, None, message)
    elif log.dials is not None and not dials.any():
        message = (
            "Leeway was in charge in nearly every row, so dial 0 would imitate it and not the "
            "original controller. Add the log from which the run in service was trained."
        )
        yield Finding(FindingKind.LATER_CONTROLLER, None, message)
