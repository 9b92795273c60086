"""Findings from reading a log: fault values, unmatched texts, resampling and clipping."""

from collections.abc import Iterator

from leeway.data.log import Log, SignalStorage
from leeway.diagnostics.finding import Finding, FindingKind

# An observation is too coarse if it has a new sample in under this fraction of the rows, which is
# a compression factor of 3, and its typical step is over this many standard deviations. With a
# factor of 20 it is too coarse at any step. The three are chosen empirically.
_MIN_FRESH_FRACTION, _MAX_RELATIVE_STEP, _MIN_FRESH_FRACTION_AT_ANY_STEP = 1 / 3, 0.5, 0.05


def report_faults(log: Log) -> Iterator[Finding]:
    """Report the rows that the reader excluded for a fault code or an out-of-range value."""
    for (name, cause, value), row_count in log.faults.items():
        if cause == "range":
            problem = "is outside its stated min and max"
            remedy = "If the instrument can read such values, widen that range."
        else:
            problem = "is text such as OFF" if value is None else f"holds the fault code {value:g}"
            remedy = (
                f"If {value or 0:g} is a real value there, add real_values = "
                f"{{ {name} = [{value or 0:.10g}] }} to the task."
            )
        message = f"{name} {problem} on {row_count} rows, which are excluded. {remedy}"
        yield Finding(FindingKind.FAULT_VALUE, name, message)


def report_unmatched_texts(log: Log) -> Iterator[Finding]:
    """Report each text in the task's `valid` rule that its column never contains."""
    rule = log.task.validity_formula
    for (name, label), text in (rule.text_comparisons if rule else {}).items():
        if name in log.labels and label not in log.labels[name]:
            examples = ", ".join(f"'{x[:40]}'" for x in sorted(log.labels[name]))
            contents = (
                f"It contains values such as {examples}" if examples else "The column is empty"
            )
            yield Finding(
                FindingKind.UNMATCHED_TEXT,
                name,
                f"No cell of {name} is '{text}', which the valid rule tests for. {contents}. "
                "Check the spelling and the task's encoding.",
            )


def report_storage(log: Log) -> Iterator[Finding]:
    """Report how each resampled column was stored and read, and compression that is too coarse."""
    groups: dict[tuple, list[SignalStorage]] = {}
    for part in log.storage:
        groups.setdefault((part.name, part.label, part.interval), []).append(part)
    for parts in groups.values():
        name, label, interval = parts[0].name, parts[0].label, parts[0].interval
        sample_count, bad_count, row_count, fresh_count, missing_count = (
            sum(getattr(part, f"{field}_count") for part in parts)
            for field in ("sample", "bad", "row", "fresh", "missing")
        )
        fresh_fraction = fresh_count / max(row_count - missing_count, 1)
        if interval is None:
            method = "is stored on change, and each value is held until the next"
        else:
            method = f"is sampled every {interval:g} s, and is not held across an outage"
        message = (
            f"{name} ({label}) {method}. Samples: {sample_count}"
            f"{f', {bad_count} of them bad' if bad_count else ''}. Of {row_count} rows, "
            f"{fresh_count} ({fresh_count / max(row_count, 1):.0%}) take a new sample"
            f"{f' and {missing_count} have no value' if missing_count else ''}."
        )
        yield Finding(FindingKind.STORAGE, name, message)
        step = max(part.relative_step for part in parts)
        min_fraction = (
            _MIN_FRESH_FRACTION if step > _MAX_RELATIVE_STEP else _MIN_FRESH_FRACTION_AT_ANY_STEP
        )
        if name in log.task.observations and interval is None and fresh_fraction < min_fraction:
            yield Finding(
                FindingKind.COARSE_COMPRESSION,
                name,
                f"{name} is compressed too coarsely to learn from: only {fresh_fraction:.0%} of "
                f"the rows have a new value, and a typical step is {step:.2g} standard deviations. "
                "Record it with a smaller deadband, or give the task a longer period.",
            )


def report_clipped_demands(log: Log) -> Iterator[Finding]:
    """Report the actions that the reader clipped to their limits."""
    for name, row_count in log.clipped.items():
        spec = log.task.actions[name]
        message = f"{name} is clipped to {spec.min:g} to {spec.max:g} on {row_count} rows"
        if not spec.clip:
            message += (
                ", because the plant responds as if the log held the demand before clipping. If "
                f"it does not, add clip = false to {name}"
            )
        yield Finding(FindingKind.CLIPPED_DEMAND, name, f"{message}.")
