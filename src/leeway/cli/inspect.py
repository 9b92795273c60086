"""The `leeway inspect` command."""

from contextlib import redirect_stdout
from dataclasses import astuple
from io import StringIO
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from leeway.cli.options import Json, Logs, SimulatorName, TaskName
from leeway.cli.output import format_value, print_json, print_table

if TYPE_CHECKING:
    from leeway.api.inspect import TaskTemplate


def inspect(
    logs: Logs,
    task: TaskName = None,
    simulator: SimulatorName = None,
    encoding: Annotated[
        str | None,
        Option(description="Encoding of a text table without a task, such as cp1250 or gbk."),
    ] = None,
    loop: Annotated[
        list[str] | None,
        Option(description="Keep only this loop in the template: a column or a tag. Repeatable."),
    ] = None,
    out: Annotated[Path | None, Option(description="Write the template to this new file.")] = None,
    json: Json = False,
) -> None:
    """Check logs and a simulator. Without --task, print a task file template for a table."""
    from leeway.api import inspect as api

    inspection = api.inspect(
        logs, task=task, simulator=simulator, encoding=encoding, loops=loop or (), out=out
    )
    if json:
        print_json(inspection)
        return
    if isinstance(inspection, api.TaskTemplate):
        _print_template(inspection)
        return
    period_text = (
        f" The sampling period is {format_value(inspection.period)} s." if inspection.period else ""
    )
    print(
        f"{inspection.transitions} transitions in {inspection.episodes} episodes: "
        f"{inspection.failures} failed, {inspection.cut_offs} ended without a failure. "
        f"Mean total reward per episode: {format_value(inspection.mean_return)}.{period_text}"
    )
    if inspection.left_out:
        print(f"{inspection.left_out} rows are excluded because they form no transition.")
    headings = ["signal", "mean", "std", "min", "max"]
    if simulator:
        headings += ["change per step", "simulator error", "corrected"]
    columns = inspection.signals + inspection.actions
    print_table(headings, [astuple(column)[: len(headings)] for column in columns])
    for finding in inspection.findings:
        print(f"\n{'Refused by train' if finding.refused else 'Note'}: {finding.message}")


def _print_template(template: TaskTemplate) -> None:
    """Print the loops and the path, or else the task with the loops as comments after it."""
    if template.path:
        _print_loops(template)
        print(f"Wrote {template.path}. Check it, then give it to `leeway inspect` with --task.")
        return
    with redirect_stdout(StringIO()) as loop_table:
        _print_loops(template)
    comments = "".join(f"\n# {line}".rstrip() for line in loop_table.getvalue().splitlines())
    print(template.starting_task + comments, end="\n" if comments else "")


def _print_loops(template: TaskTemplate) -> None:
    if not template.loops:
        return
    time_unit, travel_unit = ("s", "hour") if template.period else ("rows", "row")
    headings = ["measurement", "action", "confirmed", "active", "mean error", "relative"]
    headings += [f"oscillation ({time_unit})", f"travel per {travel_unit}"]
    rows = [
        (
            x.measurement,
            x.action,
            "yes" if x.confirmed else "no",
            f"{x.active_share:.0%}",
            x.error,
            None if x.relative_error is None else f"{x.relative_error:.2%}",
            x.oscillation_period,
            x.travel,
        )
        for x in template.loops
    ]
    print_table(headings, rows)
    if len(template.loops) > 1:
        print(f"To start with one loop, add an option such as --loop {rows[0][0]}.")
