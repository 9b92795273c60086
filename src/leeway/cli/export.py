"""The `leeway export` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from leeway.cli.options import Json
from leeway.cli.output import print_json


def export(
    run: Annotated[Path, Argument(metavar="RUN", description="A run, or its controller.onnx.")],
    out: Annotated[Path, Option(description="The output directory.")],
    format: Annotated[str, Option(description="The output format: c.")] = "c",
    prefix: Annotated[
        str, Option(description="Starts each C name, so that several controllers can be linked.")
    ] = "leeway",
    check: Annotated[
        bool, Option(description="Compile the C and compare it with ONNX Runtime.")
    ] = True,
    json: Json = False,
) -> None:
    """Write a controller and its guards as C99, with a header and test vectors."""
    from leeway.api import export as api

    result = api.export(run, out=out, format=format, prefix=prefix, check=check)
    if json:
        print_json(result)
        return
    print("Wrote", *result.files, sep="\n  ")
    print(f"The state is {result.state_size} floats.", end=" ")
    print(f"A call takes about {result.stack_bytes / 1000:.1f} kB of stack.")
    counts = ", ".join(f"{count} {name}" for name, count in result.vector_counts.items() if count)
    print(f"Test vectors: {counts}.")
    if parity := result.parity:
        print(
            f"Built with {parity.compiler}, it gives ONNX Runtime's statuses, and its actions "
            f"within {parity.max_action_error:.1g} of their range."
        )
    for note in result.notes:
        print(f"Note: {note}")
    print(f"Next, build and run {result.files[-1]} with the target's compiler.")
