"""Translates a controller's ONNX graph into one static C function, with emx-onnx-cgen."""

import math
import re
from dataclasses import dataclass

import onnx
from emx_onnx_cgen.compiler import Compiler, CompilerOptions
from emx_onnx_cgen.errors import CompilerError

from leeway.errors import LeewayError

FUNCTION_NAME = "run_graph"
_TYPE_BYTES = {"bool": 1, "float": 4, "int32_t": 4, "int64_t": 8, "double": 8}
_TEMPORARY = re.compile(r"^    (\w+) tmp\w+((?:\[\d+\])+);$", re.M)
_REWRITES = (
    # Internal linkage, so that several controllers link into one program.
    (r"^extern const .*;\n", ""),
    (r"^const EMX_UNUSED ", "static const EMX_UNUSED "),
    (rf"^void {FUNCTION_NAME}\(", f"static void {FUNCTION_NAME}("),
    (rf"^_Bool {FUNCTION_NAME}_load\((?:.*\n)+?}}\n", ""),
    # ONNX Runtime propagates NaN through Min, Max, Clip and Relu, and the guards rely on that to
    # detect a non-finite action. `fminf` and `fmaxf` discard it. `controller.c` defines these two.
    (r"\bf(min|max)f\(", r"propagating_\1("),
    (r"(ref_scalar_f32_relu\(float a\) \{\n    return ).*;", r"\1propagating_max(a, 0.0f);"),
)


@dataclass(frozen=True)
class CGraph:
    source: str
    parameters: list[str]  # The graph's inputs and then its outputs, in the function's order.
    stack_bytes: int  # The total size of the intermediate tensors.


def translate_graph(model: onnx.ModelProto) -> CGraph:
    """Return the C function that runs `model` on a batch of one row. Modifies `model`."""
    graph = model.graph
    ports = [*graph.input, *graph.output]
    for port in ports:
        port.type.tensor_type.shape.dim[0].dim_value = 1
    input_names = {port.name for port in graph.input}
    for default in [tensor for tensor in graph.initializer if tensor.name in input_names]:
        graph.initializer.remove(default)  # It would make an optional input a constant.
    # The generator copies metadata into comments, and the metadata contains user text.
    del model.metadata_props[:], graph.value_info[:]
    # Thresholds of 0 disable static temporaries, which are not reentrant, and external weights.
    options = CompilerOptions(
        model_name=FUNCTION_NAME, large_temp_threshold_bytes=0, large_weight_threshold=0
    )
    try:
        source = Compiler(options).compile(model)
    except CompilerError as error:
        raise LeewayError(
            f"emx-onnx-cgen cannot translate this controller: {error}. Run controller.onnx with "
            "ONNX Runtime instead, and please report this."
        ) from error
    for pattern, replacement in _REWRITES:
        source = re.sub(pattern, replacement, source, flags=re.M)
    stack_bytes = sum(
        _TYPE_BYTES[c_type] * math.prod(map(int, re.findall(r"\d+", dimensions)))
        for c_type, dimensions in _TEMPORARY.findall(source)
    )
    return CGraph(source, [port.name for port in ports], stack_bytes)
