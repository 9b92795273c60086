"""The `leeway tune` command."""

import sys
from collections.abc import Sequence
from datetime import timedelta
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from leeway.cli.options import PLANT_HELP, SEED_HELP, Json
from leeway.cli.output import format_with_error, print_json, print_table
from leeway.errors import InputError
from leeway.tuning import STRATEGIES

if TYPE_CHECKING:
    from leeway.tuning.schedule import Schedule
    from leeway.tuning.strategy import Trial

_STRATEGY_HELP = f"One of {', '.join(STRATEGIES)}. Default: autopilot."


def tune(
    run: Annotated[Path, Argument(metavar="RUN", description="The run directory.")],
    strategy: Annotated[str | None, Option(description=_STRATEGY_HELP)] = None,
    budget: Annotated[
        int | None,
        Option(description="Maximum number of trials. Default: 10 for autopilot, otherwise 50."),
    ] = None,
    max_dial: Annotated[float | None, Option(description="Upper limit on the dial.")] = None,
    seed: Annotated[int | None, Option(description=SEED_HELP)] = None,
    override_verdict: Annotated[
        bool | None,
        Option(
            "--override-verdict/--no-override-verdict",
            description="Also try dials that the verdict excludes. Stored with the search.",
        ),
    ] = None,
    plant: Annotated[
        str | None, Option(description=f"Run all trials on a simulated plant: {PLANT_HELP}")
    ] = None,
    episodes: Annotated[int, Option(description="Number of episodes per trial on --plant.")] = 10,
    ask: Annotated[
        bool, Option("--ask", description="Print the dial to try next, and its schedule.")
    ] = False,
    tell: Annotated[
        str | None,
        Option(
            metavar="RETURN_OR_LOG",
            description="Record a trial from its score (higher is better) or its log file.",
        ),
    ] = None,
    task: Annotated[
        str | None,
        Option(description="Task for the log given to --tell. Default: the training task."),
    ] = None,
    dial: Annotated[
        float | None,
        Option(description="With --tell, the dial that was run. With --stop, the dial to hold."),
    ] = None,
    failed: Annotated[
        bool, Option("--failed", description="The plant failed in this trial.")
    ] = False,
    undo: Annotated[bool, Option("--undo", description="Remove the last recorded trial.")] = False,
    stop: Annotated[bool, Option("--stop", description="End the search.")] = False,
    resume: Annotated[bool, Option("--resume", description="Continue an ended search.")] = False,
    json: Json = False,
) -> None:
    """Find the best dial by trials, on a simulated plant or one at a time on a real one."""
    from leeway.api import tune as api
    from leeway.tuning.ask_tell import describe_violations

    result = api.tune(
        run,
        strategy=strategy,
        budget=budget,
        max_dial=max_dial,
        seed=seed,
        override_verdict=override_verdict,
        plant=plant,
        episodes=episodes,
        ask=ask,
        tell=None if tell is None else _parse_score_or_path(tell),
        task=task,
        dial=dial,
        failed=failed,
        undo=undo,
        stop=stop,
        resume=resume,
        on_trial=_print_trial,
    )
    for finding in result.findings:
        print(f"Note: {finding.message}", file=sys.stderr)
    if json:
        print_json(result)
    if result.advised_against and (ask or plant is not None):
        raise InputError(result.reason)
    if json:
        return
    if result.history and not (ask or plant):
        _print_history(result.history)
    if result.unsafe or result.advised_against:
        print(result.reason)
    elif result.done:
        print(f"Run dial {result.dial:g}. {result.reason}")
    elif result.schedule:
        print(f"Try dial {result.dial:g}. {result.reason}")
        _print_schedule(result.schedule)
    else:
        details = [result.saving.describe()] if result.saving else []
        details += describe_violations(result.history, result.dial)
        print(
            f"The best dial so far is {result.dial:g}.", *details, "Use --ask for the next trial."
        )


def _print_history(trials: Sequence[Trial]) -> None:
    columns: dict[str, list] = {
        "dial": [trial.dial for trial in trials],
        "score": [trial.score for trial in trials],
    }
    if any(trial.is_paired for trial in trials):
        columns["against dial 0"] = [
            None if t.improvement is None else format_with_error(t.improvement, t.error)
            for t in trials
        ]
        columns["pairs"] = [trial.pairs for trial in trials]
    for name in dict.fromkeys(x.constraint for trial in trials for x in trial.violations):
        rates = ({(x.constraint, x.dial): f"{x.rate:.1%}" for x in t.violations} for t in trials)
        columns[f"{name} violated"] = [
            by_key.get((name, trial.dial)) for by_key, trial in zip(rates, trials, strict=True)
        ]
    columns["failed"] = ["yes" if trial.failed else "" for trial in trials]
    print_table([*columns], zip(*columns.values(), strict=True))


def _print_schedule(schedule: Schedule) -> None:
    def format_rows(row_count: int) -> str:
        if schedule.duration is None:
            return f"{row_count} periods"
        seconds = schedule.duration * row_count / schedule.rows
        return str(timedelta(seconds=round(seconds))) if seconds >= 60 else f"{seconds:.3g} s"

    if not any(schedule.dials):
        print(f"Run it for {format_rows(schedule.rows)}, or give --tell a recent log of the plant.")
        return
    print(
        f"Alternate it with dial 0 for {format_rows(schedule.rows)}, as below. Log the dial in a "
        "column named dial, and give that log to --tell."
    )
    changes = [
        (format_rows(index * schedule.block_rows), dial)
        for index, (previous, dial) in enumerate(pairwise([None, *schedule.dials, 0.0]))
        if dial != previous
    ]
    print_table(["from", "dial"], changes)


def _print_trial(trial: Trial) -> None:
    outcome = format_with_error(trial.score, trial.error) + (", and failed" if trial.failed else "")
    outcome += "".join(f", violating {x.constraint} in {x.rate:.1%}" for x in trial.violations)
    print(f"Dial {trial.dial:g} scored {outcome}. {trial.reason}", file=sys.stderr, flush=True)


def _parse_score_or_path(text: str) -> float | Path:
    try:
        return float(text.replace("−", "-"))
    except ValueError:
        if not Path(text).is_file():
            raise InputError(
                f"--tell '{text}' is neither a number nor an existing log file. Write a score "
                "like -1234.5, or check the path."
            ) from None
        return Path(text)
