"""The `leeway` command. Each subcommand imports its API function lazily, so `--help` is fast."""

import io
import os
import sys

import typer

from leeway.cli import (
    collect,
    demo,
    evaluate,
    excite,
    export,
    identify,
    inspect,
    report,
    serve,
    study,
    train,
    tune,
)
from leeway.errors import InputError, LeewayError

app = typer.Typer(
    description="Robust controllers from a plant's logs and an imperfect simulator.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    demo.demo,
    inspect.inspect,
    identify.identify,
    excite.excite,
    collect.collect,
    train.train,
    evaluate.evaluate,
    tune.tune,
    report.report,
    export.export,
    serve.serve,
    serve.plant,
    study.study,
):
    app.command()(command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # Windows uses a code page if redirected.
    try:
        # Typer expands wildcards on Windows only if it reads `sys.argv` itself, so pass None.
        exit_code = app(None if sys.argv[1:] else ["--help"], "leeway", standalone_mode=False)
        sys.stdout.flush()
        sys.exit(exit_code)
    except BrokenPipeError:
        os._exit(1)  # A normal exit would flush the closed pipe and raise again.
    except typer.TyperException as error:
        _exit_with_error(f"{error.format_message()} See --help.", exit_code=2)
    except InputError as error:
        _exit_with_error(str(error), exit_code=2)
    except LeewayError as error:
        _exit_with_error(str(error), exit_code=1)
    except MemoryError:
        _exit_with_error("Out of memory. Close other programs, or use a shorter log.", exit_code=1)
    except OSError as error:
        path_suffix = f": {error.filename}" if error.filename else ""
        _exit_with_error(
            f"{error.strerror or error}{path_suffix}. Fix that and repeat the command.", exit_code=2
        )


def _exit_with_error(message: str, exit_code: int) -> None:
    print("Error:", *message.splitlines(), file=sys.stderr)
    sys.exit(exit_code)
