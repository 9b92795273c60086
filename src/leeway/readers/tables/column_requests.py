"""The columns or tags that a task reads, including the operands of its column formulas."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from leeway.data.formula import Formula
from leeway.data.signals import Setpoint, Spellings, list_spellings
from leeway.data.task import Task
from leeway.errors import InputError
from leeway.readers.tables.header import Header
from leeway.readers.tables.storage import Role

# A name in backticks, or one with dots, such as `Flow (m3/h)` or 31TIC204.PV.
_QUOTED_OPERAND = re.compile(r"`([^`]+)`|(?<![\w.])(\w*[^\W\d]\w*(?:\.[^\W\d]\w*)+)")
_EVIDENT_FORMULA = re.compile(r"^\s*-|[*`<>=]|\s[-+/]\s|/\s*[\d.]+\s*$|\w\(")


class ColumnRequest(NamedTuple):
    owner: str  # The name in the task.
    spellings: Spellings
    role: Role
    storage: str | None = None  # The signal's key.
    is_text: bool = False  # `valid` compares it with text.
    is_precise: bool = True  # A formula reads it, so it is not cast to float32.


class ColumnFormula(NamedTuple):
    formula: Formula
    operands: dict[str, str]  # The key of each operand's request, by its name in `formula`.
    is_evident: bool  # False for a text such as FIC-101, which is more likely a name.


@dataclass(frozen=True)
class TaskColumns:
    """What a task reads from tables. A request's key is its name, unless it is an operand."""

    task: Task
    names: list[str]  # The signals, the actions, then the other columns that the task names.
    requests: dict[str, ColumnRequest]
    formulas: dict[str, ColumnFormula]  # For the names whose `column` parses as a formula.

    @classmethod
    def from_task(cls, task: Task) -> TaskColumns:
        rule, specs = task.validity_formula, task.signals | task.actions
        rule_names, text_names = (rule.names, rule.text_names) if rule else (set(), set())
        roles = (
            dict.fromkeys(task.observations, Role.OBSERVATION)
            | dict.fromkeys(task.disturbances, Role.DISTURBANCE)
            | dict.fromkeys(task.setpoints, Role.STATUS)
            | dict.fromkeys(task.actions, Role.ACTION)
        )
        requests, formulas = {}, {}
        for name, spec in specs.items():
            if name in task.clocks and spec.column is None:
                continue
            request = ColumnRequest(name, (), roles[name], spec.storage)
            requests[name] = request._replace(
                spellings=list_spellings(spec.column or name), is_precise=name in rule_names
            )
            if isinstance(spec.column, str) and (parsed := _parse_formula(spec.column)):
                formula, columns = parsed
                operands = {x: f"{name}:{column}" for x, column in columns.items()}
                requests |= {
                    operands[x]: request._replace(spellings=(columns[x],)) for x in columns
                }
                is_evident = bool(_EVIDENT_FORMULA.search(spec.column))
                formulas[name] = ColumnFormula(formula, operands, is_evident)
        others = {task.reward_column: Role.DISTURBANCE} if task.reward_column else {}
        others |= dict.fromkeys(sorted(rule_names - specs.keys() - others.keys()), Role.STATUS)
        for name, role in others.items():
            spellings = list_name_spellings(name)
            requests[name] = ColumnRequest(name, spellings, role, is_text=name in text_names)
        return cls(task, [*specs, *others], requests, formulas)

    def list_spellings(self) -> list[Spellings]:
        """Return the spellings of every column that the task may read, to find the header by."""
        task = self.task
        keys = [task.time, task.episode, *(task.long_table.columns if task.long_table else ())]
        return [
            *(request.spellings for request in self.requests.values()),
            *(list_spellings(column) for column in keys if column),
            *((name,) for column in keys for pair in split_column_pairs(column) for name in pair),
        ]

    def find_columns(self, header: Header) -> dict[str, int]:
        """Return the index of each requested column that `header` has, by key."""
        indices = {}
        for name in (x for x in self.names if x in self.requests):
            formula = self.formulas.get(name)
            # Without its punctuation, "-level" would name the column level.
            is_literal = formula is not None and formula.is_evident
            index = header.find_column(self.requests[name].spellings, is_literal)
            if index is not None:
                indices[name] = index
            elif formula:
                for key in formula.operands.values():
                    if (index := header.find_column(self.requests[key].spellings)) is not None:
                        indices[key] = index
        return indices

    def find_missing_request(self, keys: Collection[str], header: Header) -> ColumnRequest | None:
        """Return the first request that the task needs and that is not among `keys`."""
        for name in (x for x in self.names if x in self.requests and x not in keys):
            request, spec = self.requests[name], self.task.signals.get(name)
            if formula := self.formulas.get(name):
                missing = [x for x in formula.operands.values() if x not in keys]
                if not missing:
                    continue
                request = self.requests[missing[0]] if formula.is_evident else request
            has_default = isinstance(spec, Setpoint) and spec.value is not None
            if not has_default or header.has_name_prefix(request.spellings):
                return request
        return None


def list_name_spellings(name: str) -> tuple[str, ...]:
    """Return the columns that a name in `valid` may be. `tag_` lets one start with a digit."""
    return (name, match[1]) if (match := re.fullmatch(r"tag_(\d.*)", name)) else (name,)


def _parse_formula(text: str) -> tuple[Formula, dict[str, str]] | None:
    """Return a column's formula and the column of each of its names, or None for a plain name."""
    quoted: dict[str, str] = {}

    def replace_operand(match: re.Match[str]) -> str:
        quoted[name := f"_operand_{len(quoted)}"] = match[1] or match[2]
        return name

    try:
        formula = Formula(_QUOTED_OPERAND.sub(replace_operand, text))
    except InputError as error:
        if "`" in text and len(quoted):
            raise InputError(f"column = '{text}': {error}") from None
        return None
    is_name = formula.text in formula.names and "`" not in text
    if is_name or not formula.names or formula.text_names or formula.differenced_names:
        return None
    return formula, {name: quoted.get(name, name) for name in sorted(formula.names)}


def split_column_pairs(column: Spellings | str | int | None) -> list[tuple[str, str]]:
    """Return each way to read `column` as "DATE + TIME". A plus inside brackets joins nothing."""
    if not isinstance(column, str):
        return []
    separators = re.finditer(r" \+ (?![^(\[]*[)\]])", column)
    return [(column[: x.start()], column[x.end() :]) for x in separators]


def find_column_pair(header: Header, name: str, column: Spellings | str | int) -> list[int]:
    """Return the index of `column`, or the two indices of "FIRST + SECOND"."""
    if column not in header.names and (pairs := split_column_pairs(column)):
        pair = max(pairs, key=lambda pair: sum(header.find_column((x,)) is not None for x in pair))
        return [header.require_column(name, (x,)) for x in pair]
    return [header.require_column(name, list_spellings(column))]
