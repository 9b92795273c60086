"""Exports a trained policy, with its safety guards, as an ONNX file."""
