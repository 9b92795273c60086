"""From `controller.onnx` to C99, with test vectors and a parity check. Imports no JAX."""
