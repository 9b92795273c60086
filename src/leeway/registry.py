"""Imports by name: a mapping that is listed without importing its values, and a user's files."""

import sys
from collections import UserDict
from contextlib import redirect_stdout
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType

from leeway.errors import InputError


class Registry[T](UserDict[str, T | str]):
    """Maps a user-facing name to an object, which is given by its `module:attribute` path.

    Only looking up a value imports its module, so `--help` can list the names without JAX.
    """

    def __getitem__(self, key: str) -> T:
        value = self.data[key]
        return resolve_name(value) if isinstance(value, str) else value


def is_python_file(name: object) -> bool:
    return isinstance(name, str | Path) and str(name).lower().endswith(".py")


def add_import_directory(directory: Path) -> None:
    """Make the modules in `directory` importable, without shadowing an installed one."""
    if (entry := str(directory.resolve())) not in sys.path:
        sys.path.append(entry)


def import_user_file(path: Path, kind: str) -> ModuleType:
    """Run the current contents of a Python file, which may import modules from its directory.

    Args:
        path: The file.
        kind: What the file defines, such as "plant", for error messages.
    """
    if not path.is_file():
        raise InputError(f"There is no {kind} file {path}. Check the path.")
    add_import_directory(path.parent)
    # Dataclasses and Pydantic look a class's module up in `sys.modules`.
    name = f"_leeway_{kind}_{path.stem}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path.absolute())
    try:
        with redirect_stdout(sys.stderr):
            exec(compile(path.read_bytes(), module.__file__, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(
            f"The {kind} file {path} raised {type(error).__name__}: {error}. Correct it."
        ) from error
    return module
