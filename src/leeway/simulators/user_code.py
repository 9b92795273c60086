"""Isolation of a user's simulator, which may print, draw random numbers, raise or hang."""

import os
import random
import sys
import traceback
from collections.abc import Generator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import numpy as np

from leeway.errors import InputError
from leeway.simulators.timeout import CallTimeout, enforce_timeout

_TIMEOUT_VARIABLE = "LEEWAY_SIMULATOR_SECONDS"
_DEFAULT_TIMEOUT = 60  # Seconds, as docs/reference/simulators.md states.
_TIMEOUT_FACTOR = 10  # Times the expected duration of a call, which is added to the timeout.


@contextmanager
def guard_user_code(
    name: str, seed: int, hint: str = "", expected_seconds: float = 0, kind: str = "simulator"
) -> Generator[None]:
    """Run a block of user code reproducibly and with a timeout.

    The global random generators are seeded and later restored, standard output is redirected to
    standard error, and any exception or timeout becomes an `InputError`.

    Args:
        name: The simulator's name or file name, for error messages.
        seed: The seed of `numpy.random` and `random`.
        hint: Text to append to the message if the block raises an exception.
        expected_seconds: The expected duration. The timeout is `_TIMEOUT_FACTOR` times this,
            plus `LEEWAY_SIMULATOR_SECONDS` (60 by default).
        kind: What the code is, for error messages.
    """
    numpy_state, python_state = np.random.get_state(), random.getstate()
    timeout = _read_timeout() + _TIMEOUT_FACTOR * expected_seconds
    np.random.seed(seed)
    random.seed(seed)
    try:
        with (
            redirect_stdout(sys.stderr),
            np.errstate(all="ignore"),
            enforce_timeout(timeout, f"The {kind} {name}"),
        ):
            yield
    except CallTimeout as error:
        raise InputError(
            f"The {kind} {name} gave no answer in {timeout:.0f} s"
            f"{_format_line_number(error, name)}. Correct it or, if it is only slow, set "
            f"{_TIMEOUT_VARIABLE} to a longer timeout in seconds."
        ) from None
    except (Exception, SystemExit) as error:
        raise InputError(
            f"The {kind} {name} raised {type(error).__name__}"
            f"{_format_line_number(error, name)}: {error}. Correct it; step(state, action) "
            f"receives dicts of arrays of equal length.{hint}"
        ) from error
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


def _read_timeout() -> float:
    text = os.environ.get(_TIMEOUT_VARIABLE, "").strip() or str(_DEFAULT_TIMEOUT)
    if not (text.isdecimal() and int(text)):
        raise InputError(f"{_TIMEOUT_VARIABLE} is '{text}'. Set it to a whole number of seconds.")
    return int(text)


def _format_line_number(error: BaseException, name: str) -> str:
    """Return " at line N" for the innermost traceback frame in the file `name`, or ""."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [f" at line {frame.lineno}" for frame in frames if Path(frame.filename).name == name]
    return "".join(lines[-1:])
