"""Builds and runs an export's test program with this machine's C compiler."""

import json
import os
import shlex
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from leeway.c_export.sources import ACTION_TOLERANCE
from leeway.errors import InputError, LeewayError

COMPILER_FLAGS = "-std=c99", "-Wall", "-Werror"


@dataclass(frozen=True)
class Parity:
    """The agreement of the compiled C with ONNX Runtime. Every status is equal."""

    compiler: str
    max_action_error: float  # A fraction of an action's range.


def find_compiler() -> list[str] | None:
    """Return the command in the environment variable CC, or else a compiler on the path."""
    if command := shlex.split(os.environ.get("CC", ""), posix=os.name == "posix"):
        if not shutil.which(command[0]):
            raise InputError(f"CC={command[0]} is not a program. Correct it, or unset it.")
        return command
    return next(([name] for name in ("cc", "gcc", "clang") if shutil.which(name)), None)


def check_parity(sources: Mapping[str, str], compiler: list[str]) -> Parity:
    """Compile `sources`, by relative path, and run the test vectors. Raise on any mismatch."""
    with TemporaryDirectory() as directory:
        for name, content in sources.items():
            (path := Path(directory, name)).parent.mkdir(exist_ok=True)
            path.write_text(content, "utf-8")
        program = Path(directory, "parity.exe")
        units = [name for name in sources if name.endswith(".c")]
        build = _run([*compiler, *COMPILER_FLAGS, *units, "-lm", "-o", str(program)], directory)
        if build.returncode:
            lines = build.stderr.splitlines()
            cause = next((line for line in lines if "error" in line), f"code {build.returncode}")
            raise LeewayError(
                f"{compiler[0]} could not build the export, so it was not written: {cause}. Set CC "
                "to GCC or Clang, or skip the parity check with --no-check."
            )
        try:
            test = _run([str(program)], directory)
        except OSError as error:
            raise InputError(
                f"The test program from {compiler[0]} does not run here: {error.strerror}. For a "
                "cross compiler, pass --no-check and run the test on the target."
            ) from None
    if test.returncode:
        cause = test.stdout.partition("\n")[0] or f"exit code {test.returncode}"
        raise LeewayError(
            f"The C export differs from ONNX Runtime in a status, or by over {ACTION_TOLERANCE:g} "
            f"of an action's range, so it was not written: {cause}. Please report this."
        )
    return Parity(shlex.join(compiler), json.loads(test.stdout)["max_action_error"])


def _run(command: list[str], directory: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, cwd=directory, capture_output=True, errors="replace", text=True)
