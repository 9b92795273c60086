"""The report's tables and sentences that compare controllers on the identified plant."""

import ast
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from leeway.data.reward_terms import extract_limit_condition, parse_expression
from leeway.data.task import Task
from leeway.reporting.decision import find_dial_index
from leeway.reporting.formatting import (
    Table,
    append_unit,
    choose_time_unit,
    format_number,
    format_percent,
    get_unit,
)
from leeway.runs.assessment import Verdict
from leeway.runs.comparison import Comparison, Margin, Performance

_BASELINE_LABELS = {"pid": "Retuned PID", "mpc": "MPC"}
_METHOD_LABELS = _BASELINE_LABELS | {"leeway": "Leeway"}
_SECONDS_PER_HOUR = 3600
_NOTABLE_RATIO = 1.1  # A figure that is worse by this factor is named among the risks.
_NOTABLE_RATE = 0.001  # The same for an increase in a fraction of the time.


class _Quantity(NamedTuple):
    """How the mean of a reward term is shown."""

    label: str
    unit: str | None = None
    scale: float = 1  # From the mean per period to `unit`.


@dataclass(frozen=True)
class ComparisonView:
    """A comparison, seen from one dial.

    Attributes:
        comparison: The stored results.
        task: Of the run.
        method: The name of the run's method.
        verdict: Of the run. It has the constraints' violation rates.
        chosen_dial: That of the decision. If it is 0, the dial with the best estimate is shown.
    """

    comparison: Comparison
    task: Task
    method: str
    verdict: Verdict
    chosen_dial: float

    @cached_property
    def dial_index(self) -> int:
        """The index of the lowest simulated dial that is at least the chosen one."""
        dials, performances = self.comparison.dials, self.comparison.performances
        if self.chosen_dial:
            return next(i for i, dial in enumerate(dials) if dial >= self.chosen_dial)
        return max(range(1, len(dials)), key=lambda i: performances[i].mean_reward)

    @property
    def dial(self) -> float:
        return self.comparison.dials[self.dial_index]

    @property
    def label(self) -> str:
        return (
            f"{_METHOD_LABELS.get(self.method, self.method)}, dial\N{NO-BREAK SPACE}{self.dial:g}"
        )

    @property
    def existing(self) -> Performance:
        return self.comparison.performances[0]

    @property
    def trained(self) -> Performance:
        return self.comparison.performances[self.dial_index]

    def _format_saving(self, performance: Performance) -> str:
        saving = performance.mean_reward - self.existing.mean_reward
        return format_percent(saving / self.comparison.reward_scale)

    def tabulate_controllers(self) -> Table:
        """Return a column for each controller, and a row for each figure."""
        performances = [*self._performances.values()]
        rows = [["Saving", "", *map(self._format_saving, performances[1:])]]
        for name in self.existing.error_bounds:
            label = f"Error of {name}, 95% of the time"
            cells = [f"±{format_number(x.error_bounds[name])}" for x in performances]
            rows.append([append_unit(label, get_unit(name, self.task)), *cells])
        for constraint in self.verdict.constraints:
            rates = [x.constraint_rates[constraint.name] for x in performances[1:-1]]
            rates = constraint.rates[0], *rates, constraint.rates[self._verdict_index]
            label = (
                f"Time off specification: {constraint.name} ({constraint.rule}), "
                f"{constraint.max_violation_rate:.2%} permitted"
            )
            rows.append([label, *(format_percent(rate, ".2%") for rate in rates)])
        for condition in self.existing.violation_rates:
            cells = [format_percent(x.violation_rates[condition], ".2%") for x in performances]
            rows.append([self._describe_condition(condition), *cells])
        for name in self.existing.travel:
            label, unit, scale = self._describe_travel(name)
            cells = [format_number(scale * x.travel[name]) for x in performances]
            rows.append([append_unit(label, unit), *cells])
        return ["Estimate", *self._performances], rows

    def tabulate_terms(self) -> Table:
        """Return a row for each term of the reward, with its part of the saving, and the total."""
        rows = []
        for formula, saving in self._term_savings.items():
            label, unit, scale = self._describe_term(formula)
            means = (scale * x.term_means[formula] for x in (self.existing, self.trained))
            rows.append(
                [append_unit(label, unit), *map(format_number, means), format_percent(saving)]
            )
        rows.append(["Total", "", "", self._format_saving(self.trained)])
        return ["Estimate", "Existing", self.label, "Saving"], rows

    def tabulate_margins(self) -> Table | None:
        """Return a row for each controller, or None if no margin is known."""
        if not any(x.margins for x in self._performances.values()):
            return None
        rows = [
            [
                label,
                _format_margin(x.margins.gain, _format_factor),
                _format_margin(x.margins.dead_time, self._format_dead_time),
            ]
            if x.margins
            else [label, "does not settle", "does not settle"]
            for label, x in self._performances.items()
        ]
        return ["Estimate", "Plant gain", "Added dead time"], rows

    def describe_largest_saving(self) -> str:
        """Return a sentence on the term that contributes most, in its own unit."""
        savings = self._term_savings
        if sum(savings.values()) <= 0:
            return ""
        formula = max(savings, key=savings.__getitem__)
        label, unit, scale = self._describe_term(formula)
        old, new = (scale * x.term_means[formula] for x in (self.existing, self.trained))
        return (
            f"The largest part is the {label[0].lower()}{label[1:]}, from {format_number(old)} to "
            f"{format_number(new)}{f' {unit}' if unit else ''}."
        )

    def describe_pid_alternative(self) -> str:
        """Return a sentence on how much of the saving the retuned PID would give."""
        pid, baseline = self.comparison.baselines.get("pid"), self.existing.mean_reward
        if pid is None or self.trained.mean_reward <= baseline:
            return ""
        if unmet := [
            x.name
            for x in self.verdict.constraints
            if x.rates[self._verdict_index] <= x.max_violation_rate < pid.constraint_rates[x.name]
        ]:
            return f"Retuning the existing PID instead is not estimated to meet {', '.join(unmet)}."
        share = (pid.mean_reward - baseline) / (self.trained.mean_reward - baseline)
        amount = "none" if share <= 0 else f"{share:.0%}" if share < 1 else "all"
        return f"Retuning the existing PID instead is estimated to give {amount} of that saving."

    def describe_missing_baselines(self) -> str:
        """Return a sentence on why the table has no retuned PID or MPC, if either is missing."""
        if self.method != "leeway":
            return "Only the default method's report has a retuned PID and an MPC beside it."
        if [*self.comparison.baselines] != ["mpc"] or not self.task.planning_keys:
            return ""
        if names := ", ".join(self.task.discrete_actions):
            return (
                f"There is no retuned PID, because a PID does not drive a staged action: {names}."
            )
        return (
            "There is no retuned PID, because the saving comes from a new operating point, which "
            "retuning does not move."
        )

    def list_risks(self) -> list[str]:
        """Return sentences on the margins, and on each figure that is worse than at dial 0."""
        old, new = self.existing, self.trained
        risks = [self._describe_margins()] if self.tabulate_margins() else []
        increases = [
            f"{name} by {format_percent(new.travel[name] / travel - 1, ',.0%')}"
            for name, travel in old.travel.items()
            if new.travel[name] > _NOTABLE_RATIO * travel > 0
        ]
        for name, (low, high) in old.ranges.items():
            excess = max(low - new.ranges[name][0], new.ranges[name][1] - high)
            if excess > (_NOTABLE_RATIO - 1) * (high - low):
                unit = get_unit(name, self.task)
                risks.append(
                    f"It runs nearer to the limits: {name} is estimated to range from "
                    f"{_format_range(new.ranges[name], unit)}, where it now ranges from "
                    f"{_format_range((low, high), unit)}. Check that this is acceptable."
                )
        if increases:
            risks.append(f"Actuator travel is estimated to rise: {', '.join(increases)}.")
        for condition, rate in old.violation_rates.items():
            if new.violation_rates[condition] > _NOTABLE_RATIO * rate + _NOTABLE_RATE:
                risks.append(
                    f"The time with {condition} is estimated to rise from {rate:.2%} to "
                    f"{new.violation_rates[condition]:.2%}."
                )
        risks += [
            f"The constraint {x.name} is estimated to be violated {rate:.2%} of the time, and "
            f"{x.max_violation_rate:.2%} is permitted."
            for x in self.verdict.constraints
            if (rate := x.rates[self._verdict_index]) > x.max_violation_rate
        ]
        return risks

    @property
    def _rate_unit(self) -> tuple[str, float]:
        """The unit of a rate, and the factor from a rate per period to it."""
        period = self.task.period
        return ("per hour", _SECONDS_PER_HOUR / period) if period else ("per period", 1)

    @property
    def _verdict_index(self) -> int:
        return find_dial_index(self.verdict, self.dial)

    @property
    def _performances(self) -> dict[str, Performance]:
        baselines = {_BASELINE_LABELS[name]: x for name, x in self.comparison.baselines.items()}
        return {"Existing": self.existing, **baselines, self.label: self.trained}

    @cached_property
    def _term_savings(self) -> dict[str, float]:
        old, new = self.existing.term_means, self.trained.term_means
        return {
            formula: weight * (new[formula] - old[formula]) / self.comparison.reward_scale
            for formula, weight in self.comparison.term_weights.items()
        }

    def _describe_margins(self) -> str:
        old, new = self.existing.margins, self.trained.margins
        if new is None:
            existing = "does" if old else "does not either"
            return (
                "In simulation the loop does not settle after a load step. With the existing "
                f"controller it {existing}."
            )
        effect, outcome = "oscillate", "settles"
        if self.task.discrete_actions:
            effect, outcome = "leave its limits or cost more", "works"
        if new.gain.passed == 1 or new.dead_time.passed == 0:
            return f"A small change of the plant's gain or dead time may make the loop {effect}."
        sentence = (
            f"If the plant changes, the loop may {effect}. In simulation it still {outcome} with "
            f"{_format_factor(new.gain.passed)} the plant's gain, or with "
            f"{self._format_dead_time(new.dead_time.passed)} more dead time"
        )
        if old is None:
            return f"{sentence}."
        return (
            f"{sentence} (the existing controller: {_format_factor(old.gain.passed)} and "
            f"{self._format_dead_time(old.dead_time.passed)})."
        )

    def _format_dead_time(self, periods: float) -> str:
        """Format `periods` in the one unit of all margins."""
        margins = [x.margins.dead_time for x in self._performances.values() if x.margins]
        unit, scale = choose_time_unit(max(x.failed or x.passed for x in margins), self.task)
        return f"{format_number(periods * scale, 2)} {unit}"

    def _describe_condition(self, condition: str) -> str:
        kind = "in failure" if condition == self.task.failure else "off specification"
        return f"Time {kind}: {condition}"

    def _describe_travel(self, name: str) -> _Quantity:
        time_unit, scale = self._rate_unit
        unit = f"{get_unit(name, self.task) or ''} {time_unit}".strip()
        return _Quantity(f"Travel of {name}", unit, scale)

    def _describe_term(self, formula: str) -> _Quantity:
        task, term = self.task, parse_expression(formula)
        match term:
            case ast.Name(name):
                return _Quantity(f"Mean of {name}", get_unit(name, task))
            case ast.Call(ast.Name("abs"), [ast.Call(ast.Name("change"), [ast.Name(name)])]):
                return self._describe_travel(name)
            case ast.Call(ast.Name("abs"), [error]) if name := self._find_tracked_name(error):
                return _Quantity(f"Mean error of {name}", get_unit(name, task))
            case ast.BinOp(error, ast.Pow(), ast.Constant(2)) if name := self._find_tracked_name(
                error
            ):
                unit = get_unit(name, task)
                return _Quantity(f"Mean squared error of {name}", unit and f"{unit} squared")
            case ast.Call(ast.Name("max"), _) if condition := extract_limit_condition(term):
                match parse_expression(condition):
                    case ast.Compare(ast.Name(name), [operator], [limit]):
                        side = "below" if isinstance(operator, ast.Lt) else "above"
                        label = f"Mean excursion of {name} {side} {ast.unparse(limit)}"
                        return _Quantity(label, get_unit(name, task))
        # Any other term has no known unit, and is shown with its weight, in that of the reward.
        weight, (time_unit, scale) = self.comparison.term_weights[formula], self._rate_unit
        label = f"{'Cost of' if weight < 0 else 'Reward from'} {formula}"
        return _Quantity(label, time_unit, abs(weight) * scale)

    def _find_tracked_name(self, error: ast.expr) -> str | None:
        """Return the observation, if `error` is its difference from a setpoint or a constant."""
        match error:
            case ast.BinOp(left, ast.Sub(), right):
                for value, target in ((left, right), (right, left)):
                    is_target = isinstance(target, ast.Constant) or (
                        isinstance(target, ast.Name) and target.id in self.task.setpoints
                    )
                    if is_target and ast.unparse(value) in self.task.observations:
                        return ast.unparse(value)
        return None


def _format_range(bounds: tuple[float, float], unit: str | None) -> str:
    """Format `bounds` to two significant digits of their distance."""
    low, high = bounds
    decimals = max(1 - math.floor(math.log10(high - low)), 0) if high > low else 2
    return f"{low:z,.{decimals}f} to {high:z,.{decimals}f} {unit or ''}".strip().replace("-", "−")


def _format_factor(factor: float) -> str:
    return f"{factor:g}×"


def _format_margin(margin: Margin, format_change: Callable[[float], str]) -> str:
    if margin.failed is None:
        return f"at least {format_change(margin.passed)}"
    return f"{format_change(margin.passed)}, not {format_change(margin.failed)}"
