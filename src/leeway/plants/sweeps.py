"""Parameter sweeps: a plant's own by name, or the user's values as `NAME=V1,V2,...`."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from leeway.errors import InputError, require_known

type SweepSource = str | Mapping[str, Iterable[float]]


@dataclass(frozen=True)
class Sweep:
    """A parameter sweep: a family of perturbed plants, one per value."""

    description: str
    values: tuple[float, ...]
    # Whether the plant is valid beyond `values`. A delay line, for one, has a fixed length.
    allows_extrapolation: ClassVar[bool] = False


def format_sweep(source: SweepSource | None) -> str | None:
    """Return `{"mass": [1, 2]}` as "mass=1,2". A string or None is returned unchanged."""
    if source is None or isinstance(source, str):
        return source
    try:
        ((name, values),) = source.items()
        return f"{name}={','.join(repr(float(value)).removesuffix('.0') for value in values)}"
    except AttributeError, TypeError, ValueError:
        raise InputError(
            f"sweep is {source!r}. Give a name, or one parameter with its values, such as "
            "{'mass': [1, 2]}."
        ) from None


def get_parameter_name(sweep: str | None) -> str | None:
    """Return `sweep` without its values."""
    return sweep and sweep.partition("=")[0].strip()


def resolve_sweep(text: str, plant_name: str, known: Mapping[str, Sweep] | None) -> Sweep:
    """Return the sweep that `text` selects.

    Args:
        text: `NAME`, or `NAME=V1,V2,...`.
        plant_name: For error messages.
        known: The plant's own sweeps. None if it takes any parameter, which then needs values.
    """
    name, values = get_parameter_name(text) or "", _parse_values(text)
    if known is None:
        if not (values and name.isidentifier()):
            raise InputError(
                f"{plant_name} has no sweep '{text}'. Give a parameter and its values, such as "
                "mass=1,2,3."
            )
        return Sweep(name, values)
    require_known(f"{plant_name} sweep", [name], known)
    sweep = known[name]
    low, high = min(sweep.values), max(sweep.values)
    if not (sweep.allows_extrapolation or all(low <= value <= high for value in values)):
        raise InputError(
            f"The sweep '{text}' leaves the range of {plant_name}'s {name}. Give values from "
            f"{low:g} to {high:g}."
        )
    return replace(sweep, values=values or sweep.values)


def _parse_values(text: str) -> tuple[float, ...]:
    _, separator, listed = text.partition("=")
    try:
        values = tuple(map(float, listed.split(","))) if separator else ()
    except ValueError:
        values = (math.nan,)
    if not all(map(math.isfinite, values)):
        raise InputError(f"The sweep '{text}' needs finite numbers after =, separated by commas.")
    return values
