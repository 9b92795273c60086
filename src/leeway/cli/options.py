"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from leeway.plants import BASE_PLANT_NAMES, PLANTS

Logs = Annotated[
    list[Path],
    Argument(metavar="LOG", description="CSV, text, XLSX, Parquet, HDF5 or NPZ files."),
]
_BUILT_IN_TASKS = ", ".join(BASE_PLANT_NAMES)
TaskName = Annotated[
    str | None,
    Option(
        description=f"The signals and the reward: a TOML task file, or one of {_BUILT_IN_TASKS}. "
        "Default: the task stored in the log."
    ),
]
SimulatorName = Annotated[
    str | None, Option(description="A Python file, or a built-in simulator such as hopper:multi.")
]
PLANT_HELP = f"{', '.join(PLANTS)}, a Gymnasium id, module:Id, or a Python file."
SEED_HELP = "Random seed. The same seed gives the same result."
Seed = Annotated[int, Option(description=SEED_HELP)]
Json = Annotated[bool, Option("--json", description="Print one JSON object and nothing else.")]
