"""Robust controllers from a plant's logs and an imperfect simulator."""

import os
import sys
import warnings

import lazy_loader


def _disable_onnxruntime_telemetry() -> None:
    """Runs before any Leeway module can load ONNX Runtime. Child processes inherit the variable.

    ONNX Runtime reads the variable once, when it initializes. Its API suppresses only later events.
    """
    was_disabled = os.environ.get("ORT_DISABLE_TELEMETRY") == "1"
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if not was_disabled and (onnxruntime := sys.modules.get("onnxruntime")):
        onnxruntime.disable_telemetry_events()
        warnings.warn(
            "onnxruntime was imported before leeway, so it may send its initialization event to "
            "Microsoft. Import leeway first, or set ORT_DISABLE_TELEMETRY=1.",
            stacklevel=3,
        )


_disable_onnxruntime_telemetry()

# `__init__.pyi` lists the API. It loads lazily, so a deployed controller does not import JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
