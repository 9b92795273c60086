"""The registry of training methods. Importing it does not import JAX."""

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from leeway.errors import InputError, build_unknown_name_error
from leeway.registry import Registry, import_user_file, is_python_file

if TYPE_CHECKING:
    from leeway.files import StrPath
    from leeway.methods.base import Method

ENTRY_POINT_GROUP = "leeway.methods"

METHODS: Registry[Method] = Registry(
    {
        "leeway": "leeway.methods.leeway.method:LEEWAY",
        "pid": "leeway.methods.pid:PID",
        "mpc": "leeway.methods.mpc:MPC",
        "hydro": "leeway.methods.hydro:HYDRO",
        "lion": "leeway.methods.lion.method:LION",
        "rfqi": "leeway.methods.rfqi:RFQI",
        "pql": "leeway.methods.pql:PQL",
        "cql": "leeway.methods.cql:CQL",
        "iql": "leeway.methods.iql:IQL",
        "td3bc": "leeway.methods.td3bc:TD3BC",
        "rebrac": "leeway.methods.rebrac:REBRAC",
        "h2o": "leeway.methods.h2o:H2O",
        "par": "leeway.methods.par:PAR",
        "vgdf": "leeway.methods.vgdf:VGDF",
        "bc": "leeway.methods.bc:BC",
    }
)


def find_method(source: StrPath | Method) -> Method:
    """Return a built-in method, or one from outside the package.

    Args:
        source: A `Method`, a Python file that defines `METHOD`, or a name, ignoring case. The name
            is built in, or that of an installed entry point in `ENTRY_POINT_GROUP`.
    """
    if not isinstance(source, str | PathLike):
        return _validate_external_method(source, "method")
    if is_python_file(source):
        module = import_user_file(Path(source), "method")
        return _validate_external_method(getattr(module, "METHOD", None), f"METHOD in {source}")
    if (name := str(source).lower()) in METHODS:
        return METHODS[name]
    from importlib.metadata import entry_points  # Slow to import, and `--help` does not need it.

    installed = {point.name.lower(): point for point in entry_points(group=ENTRY_POINT_GROUP)}
    if name not in installed:
        known = [*METHODS, *installed, "a Python file"]
        raise build_unknown_name_error("method", str(source), known)
    return _validate_external_method(installed[name].load(), installed[name].value)


def _validate_external_method(method: object, origin: str) -> Method:
    from leeway.methods.base import Method  # Imports JAX.

    if not isinstance(method, Method):
        raise InputError(f"{origin} is {method!r}. Give a leeway.methods.base.Method.")
    # A stored run is identified, and migrated, by its method's name.
    if method.name in METHODS and method is not METHODS[method.name]:
        raise InputError(f"{origin} has the built-in name '{method.name}'. Give it another name.")
    return method
