"""Decides which lines of a task file a table supports, and writes them as TOML."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tomlkit

from leeway.diagnostics.stages import are_regular_stages, find_stages
from leeway.errors import build_unknown_name_error
from leeway.readers.tables.header import strip_name
from leeway.task_template.influence import Influence, classify_influences
from leeway.task_template.modes import Mode, find_mode
from leeway.task_template.pairing import CandidateLoop, pair_loops
from leeway.task_template.performance import LoopPerformance, measure_loop
from leeway.task_template.sample import SampleColumn, TableSample, read_sample
from leeway.task_template.tags import Affinity, Role, compute_affinity

_MAX_DISTURBANCE_COUNT = 8  # The limit of identification.
_MIN_VALID_SHARE = 0.5  # Of the rows. A stricter rule over several loops is only suggested.
_MIN_MANUAL_MOVE_COUNT = 3
_MAX_GAIN_ERROR = 0.25  # Relative. Less certain settings are not quoted.
_PERIOD_REQUEST = "# period = 1  # The table has no times. Give the seconds between its rows here."
_GROUP_COMMENTS = {
    "observations": "Measured, and moved by the actions.",
    "disturbances": "Measured, and not moved by the actions.",
    "setpoints": "One that the table lacks takes a value: target = { value = 4 }",
    "actions": "Widen each to its true limits. Add a fallback if holding it in a trip is unsafe.",
}
_ROLE_GROUPS = {Role.SETPOINT: "setpoints", Role.ACTION: "actions"}
_ROLE_OBJECTIONS = {
    Role.READBACK: "It is an actuator's readback.",
    Role.MODE: "It is a mode.",
    Role.AUXILIARY: "It is a flag, a limit or a parameter.",
}


@dataclass(frozen=True)
class Template:
    text: str  # As TOML.
    loops: list[LoopPerformance]  # Oscillating loops first, then by falling relative error.
    period: float | None  # Seconds.


def build_task_template(
    sources: Sequence[Any], encoding: str | None, selection: Sequence[str]
) -> Template:
    """Infer a task file.

    Args:
        sources: Paths or data frames. Of wide tables, only the first is read.
        encoding: The codec of a text file.
        selection: If not empty, only the loops with a column named by one of these are kept.
    """
    sample = read_sample(sources, encoding)
    loops = pair_loops(sample)
    ignored: set[SampleColumn] = set()
    if selection:
        selected = [x for name in selection for x in _find_loops(loops, name)]
        ignored = {column for x in loops if x not in selected for column in x.columns}
        loops = [x for x in loops if x in selected]
    performances = [measure_loop(sample, x) for x in loops if x.action]
    performances.sort(
        key=lambda x: (not x.confirmed, not x.oscillation_period, -(x.relative_error or 0))
    )
    writer = _TemplateWriter(sample, loops, ignored, performances)
    return Template(
        "".join(f"{x}\n" for x in writer.iterate_lines(encoding)), performances, sample.period
    )


def _find_loops(loops: list[CandidateLoop], name: str) -> list[CandidateLoop]:
    """Return the loops with a column of that name, or else those with a column of that tag."""
    key = strip_name(name)
    for list_names in (lambda x: (x.name, str(x.key)), lambda x: (x.tag.stem,)):
        found = [
            loop
            for loop in loops
            if key and any(key in map(strip_name, list_names(x)) for x in loop.columns)
        ]
        if found:
            return found
    raise build_unknown_name_error("loop", name, [x.measurement.name for x in loops])


class _TemplateWriter:
    """With a confirmed loop, the task is those loops. With none, it is what the names suggest."""

    def __init__(
        self,
        sample: TableSample,
        loops: list[CandidateLoop],
        ignored: set[SampleColumn],
        performances: list[LoopPerformance],
    ) -> None:
        self._sample, self._loops = sample, loops
        self._columns = [x for x in sample.columns if x.is_numeric and x not in ignored]
        self._errors = {x.measurement: x.error for x in performances}
        self._confirmed = [x for x in loops if x.is_confirmed]
        self._rewarded = self._confirmed or [x for x in loops if x.is_tracking]

    def iterate_lines(self, encoding: str | None) -> Iterator[str]:
        sample = self._sample
        extent = f"'s first {len(sample.ends)} rows" if sample.is_truncated else ""
        yield f"# Inferred from the table{extent}. Check every line."
        yield "# What the data do not confirm is commented out, with the reason."
        keys = {"encoding": encoding, "time": sample.time, "episode": sample.episode}
        yield from [_PERIOD_REQUEST] if sample.time is None else []
        yield from (f"{key} = {_format_value(x)}" for key, x in keys.items() if x is not None)
        yield self._format_valid()
        yield from self._iterate_reward_lines()
        yield '# failure = "level > 20"'
        entries = self._classify_columns()
        for group, comment in _GROUP_COMMENTS.items():
            yield from ("", f"[{group}]  # {comment}")
            members = [(x, entries[x][1]) for x in self._columns if entries[x][0] == group]
            for column, objection in sorted(members, key=lambda x: bool(x[1])):
                yield _comment_out(_format_entry(column, group, sample.period), objection)
        for loop in sorted(self._loops, key=lambda x: not x.is_confirmed):
            if loop.action:
                yield from ("", *self._iterate_loop_lines(loop))

    def _classify_columns(self) -> dict[SampleColumn, tuple[str, str]]:
        """Return each column's group, and why it is commented out: "" if it is not."""
        entries = {
            x: (_ROLE_GROUPS.get(x.tag.role, "observations"), self._find_objection(x))
            for x in self._columns
        }
        for loop in self._loops:
            objection = "" if loop in self._rewarded else _describe_doubt(loop)
            if self._confirmed:
                entries[loop.measurement] = "observations", objection
            if loop.action and self._confirmed:
                entries[loop.action] = "actions", objection
            if loop.setpoint:
                entries[loop.setpoint] = "setpoints", objection
        if not self._confirmed:
            return entries
        paired = {column for loop in self._loops for column in loop.columns}
        others = [
            x for x in self._columns if entries[x] == ("observations", "") and x not in paired
        ]
        influences = classify_influences(
            self._sample,
            [x.measurement for x in self._confirmed],
            [x.action for x in self._confirmed if x.action],
            others,
        )
        for column, influence in influences.items():
            if any(
                compute_affinity(column.tag, x.measurement.tag) == Affinity.SAME
                for x in self._confirmed
            ):
                entries[column] = "observations", "Its loop's controller reads another sensor."
            elif influence == Influence.NONE:
                entries[column] = "observations", "It predicts no controlled measurement."
            elif influence == Influence.EXOGENOUS:
                count = sum(x == ("disturbances", "") for x in entries.values())
                is_surplus = count >= _MAX_DISTURBANCE_COUNT
                objection = f"Identification takes {count} disturbances." if is_surplus else ""
                entries[column] = "disturbances", objection
        return entries

    def _find_objection(self, column: SampleColumn) -> str:
        """Return why a column that is in no loop is commented out, or "" if it is not."""
        if not column.is_usable:
            return "It is constant." if column.is_constant else f"It {column.precision_loss}"
        if column.tag.role == Role.SETPOINT:
            return "No measurement is confirmed to track it."
        if column.tag.role == Role.ACTION and self._confirmed:
            return "No loop is confirmed for it."
        return _ROLE_OBJECTIONS.get(column.tag.role, "")

    def _iterate_reward_lines(self) -> Iterator[str]:
        if not self._rewarded:
            terms = [f"abs({_format_error(x)})" for x in self._loops if not x.is_copy]
            terms = terms or ["abs(level - target)"]
            line = f"reward = {_format_value('-' + ' - '.join(terms))}"
            yield _comment_out(line, "No measurement is confirmed to track a setpoint.")
            return
        terms = [f"abs({_format_error(x)})" for x in self._rewarded]
        if len(terms) > 1:
            yield "# Each error is divided by its mean in the log. Replace these with your costs."
            scales = [
                self._errors.get(x.measurement.name) or np.abs(x.errors).mean() or 1
                for x in self._rewarded
            ]
            terms = [f"{x} / {float(f'{y:.2g}'):g}" for x, y in zip(terms, scales, strict=True)]
        yield f"reward = {_format_value('-' + ' - '.join(terms))}"

    def _format_valid(self) -> str:
        """Return the rule that keeps the rows in automatic mode."""
        modes = {x.mode.column: x.mode for x in self._rewarded if x.mode}
        actions = [x.action for x in self._confirmed if x.action]
        if not self._confirmed:
            actions = [x for x in self._columns if x.tag.role == Role.ACTION and x.is_usable]
            found = (find_mode(self._sample.columns, x, len(actions) == 1) for x in actions)
            modes |= {x.column: x for x in found if x}
        named = [x for x in modes.values() if x.rule]
        if not named:
            return "# valid = \"mode == 'AUTO'\""
        rules = [f"({x.rule})" if len(x.literals) > 1 < len(named) else f"{x.rule}" for x in named]
        line = f"valid = {_format_value(' and '.join(rules))}"
        return _comment_out(line, self._find_valid_objection(named, actions))

    def _find_valid_objection(self, modes: list[Mode], actions: list[SampleColumn]) -> str:
        is_valid = np.all([x.is_automatic for x in modes], axis=0)
        if len(modes) > 1 and is_valid.mean() < _MIN_VALID_SHARE:
            return f"It would keep only {is_valid.mean():.0%} of the rows."
        is_manual = ~np.any([x.is_automatic for x in modes], axis=0)
        move_count = sum(np.count_nonzero(np.diff(x.values)[is_manual[1:]]) for x in actions)
        has_setpoint_moves = any(x.setpoint and not x.setpoint.is_constant for x in self._loops)
        if move_count >= _MIN_MANUAL_MOVE_COUNT and not has_setpoint_moves:
            return "No setpoint moves, so only the moves in manual mode show the plant's response."
        return ""

    def _iterate_loop_lines(self, loop: CandidateLoop) -> Iterator[str]:
        columns = {
            "measurement": loop.measurement,
            "setpoint": loop.setpoint,
            "action": loop.action,
        }
        lines = [f"{key} = {_format_value(x.name)}" for key, x in columns.items() if x]
        if not loop.is_confirmed:
            yield _comment_out("[[loops]]", _describe_doubt(loop))
            yield from (f"# {line}" for line in lines)
            return
        law = loop.law
        if law and law.is_matched and law.gain_standard_error < _MAX_GAIN_ERROR * abs(law.gain):
            yield f"# {law.describe('s' if self._sample.period else 'rows')}"
        else:
            yield "# The action responds to this error, but the log does not determine a PID law."
            yield "# Add the controller's gain and integral_time if you know them."
        yield from ("[[loops]]", *lines)


def _describe_doubt(loop: CandidateLoop) -> str:
    """Return why the data do not confirm `loop`."""
    measurement, setpoint = loop.measurement.name, loop.setpoint and loop.setpoint.name
    if loop.is_copy:
        return f"{setpoint} is a copy of {measurement}."
    if not loop.is_tracking:
        return f"{measurement} does not track {setpoint}."
    subject = f"{loop.action.name} is not" if loop.action else "No action is"
    return f"{subject} confirmed to control {measurement}."


def _format_error(loop: CandidateLoop) -> str:
    if loop.setpoint:
        return f"{loop.measurement.name} - {loop.setpoint.name}"
    assert loop.law
    # Digits down to a tenth of the error's standard deviation.
    value = round(loop.law.constant_setpoint, 1 - math.floor(math.log10(loop.errors.std())))
    return f"{loop.measurement.name} {'+' if value < 0 else '-'} {abs(value):.12g}"


def _format_entry(column: SampleColumn, group: str, period: float | None) -> str:
    keys: dict[str, Any] = {"column": column.key}
    comment = ""
    if group == "actions":
        low, high = (float(f"{x:.6g}") for x in (column.values.min(), column.values.max()))
        stages = find_stages(column.values)
        if stages and are_regular_stages(stages):
            keys["values"] = stages
            dwell = np.diff(np.flatnonzero(np.diff(column.values))).min() * (period or 1)
            if period and dwell > period:
                comment = f"  # It dwells at least {dwell:.6g} s. If it must, add min_dwell."
        elif column.tag.unit == "%" and low >= 0 and high <= 100:
            keys |= {"min": 0, "max": 100}
        else:
            keys |= {"min": low, "max": high}
    pairs = ", ".join(f"{key} = {_format_value(value)}" for key, value in keys.items())
    return f"{column.name} = {{ {pairs} }}{comment}"


def _comment_out(line: str, objection: str) -> str:
    return f"# {line}  # {objection}" if objection else line


def _format_value(value: Any) -> str:
    """Return `value` as TOML on one line, which a # can comment out."""
    if isinstance(value, list):
        return f"[{', '.join(map(_format_value, value))}]"
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 1e9
    return tomlkit.item(int(value) if is_whole else value).as_string()
