"""`leeway.export`: translates a controller into C."""

import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import onnx

from leeway.c_export.graph import translate_graph
from leeway.c_export.parity import Parity, check_parity, find_compiler
from leeway.c_export.sources import MARKER, get_state_size, render_sources
from leeway.c_export.vectors import generate_vectors
from leeway.errors import InputError, require_known
from leeway.files import StrPath, write_atomically
from leeway.runs.assessment import Assessment, format_recommendation
from leeway.runs.directory import RunDirectory
from leeway.runtime.controller import STATUSES, Controller

FORMATS = ("c",)


@dataclass(frozen=True)
class Export:
    """The result of `export`.

    Attributes:
        files: The header, the source, the test vectors and the test program.
        state_size: The number of floats in `state`.
        stack_bytes: The stack that one call's intermediate results take.
        vector_counts: The number of test vectors with each expected status.
        parity: The result of the parity check, or None if it did not run.
        notes: What to know before deploying the files.
    """

    files: list[Path]
    state_size: int
    stack_bytes: int
    vector_counts: dict[str, int]
    parity: Parity | None
    notes: list[str]


def export(
    run: StrPath, *, out: StrPath, format: str = "c", prefix: str = "leeway", check: bool = True
) -> Export:
    """Write a controller and its guards as C99, with a header, test vectors and a test program.

    Args:
        run: A run directory, or a `controller.onnx` file.
        out: The output directory. An earlier export with the same `prefix` is replaced.
        format: The output format. Only "c" exists.
        prefix: Starts the name of each file, function and macro.
        check: Whether to compile the C and compare it with ONNX Runtime before writing it.
    """
    require_known("format", [format], FORMATS)
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", prefix):
        raise InputError(
            f"prefix={prefix!r} is not a C identifier. Use an ASCII letter, then letters, digits "
            "and underscores."
        )
    output_directory, directory = Path(out), RunDirectory(Path(run))
    if output_directory.exists() and not output_directory.is_dir():
        raise InputError(f"out={os.fspath(out)!r} is a file. Give a directory.")
    onnx_path = directory.controller if directory.path.is_dir() else directory.path
    controller = Controller(onnx_path)
    assessment = Assessment.read(directory.assessment) if directory.assessment.is_file() else None
    compiler = find_compiler() if check else None

    graph = translate_graph(onnx.load_model_from_string(onnx_path.read_bytes()))
    vectors = generate_vectors(controller, _find_signal_ranges(controller, assessment))
    sources = render_sources(controller, graph, vectors, prefix)
    files = {output_directory / name: content.encode() for name, content in sources.items()}
    for path in files:
        if path.exists() and not path.read_bytes().startswith(MARKER.encode()):
            raise InputError(f"{path} is not from an earlier export. Move it, or change --out.")
    parity = check_parity(sources, compiler) if compiler else None
    for path, content in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)

    counts = Counter(STATUSES[vector.status] for vector in vectors)
    notes = _list_notes(controller, assessment)
    if not counts["ok"]:
        notes.append(
            "No test vector has the status ok, so they test little but the guards. Export the run "
            "directory, whose report gives the logged ranges."
        )
    if check and not compiler:
        notes.append("No C compiler was found, so parity is unchecked. Install one, or set CC.")
    vector_counts: dict[str, int] = {status: counts[status] for status in STATUSES}
    return Export(
        list(files), get_state_size(controller), graph.stack_bytes, vector_counts, parity, notes
    )


def _find_signal_ranges(
    controller: Controller, assessment: Assessment | None
) -> dict[str, tuple[float, float]]:
    """Return each signal's logged range. For an older file, that of the report's excerpt."""
    ranges = dict.fromkeys(controller.signals, (-1.0, 1.0))
    for trace in assessment.readings if assessment else ():
        ranges[trace.name] = min(trace.logged), max(trace.logged)
    return ranges | controller.metadata.get("logged_ranges", {})


def _list_notes(controller: Controller, assessment: Assessment | None) -> list[str]:
    notes = []
    if controller.metadata["format_version"] == 1:
        notes.append(
            "This controller has format version 1, with no latch and no jump or freeze check. To "
            "add them, repeat its train command and export again."
        )
    if assessment and (verdict := assessment.verdict):
        advice = format_recommendation(verdict.recommended_dial)
        notes.append(
            f"The verdict is '{verdict.word}', which the C code does not enforce. {advice}"
        )
    return notes
