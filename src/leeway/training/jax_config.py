"""JAX configuration: numerical defaults, the compilation cache and hardware detection."""

import platform
import time
from collections.abc import Callable, Generator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import scipy.linalg  # noqa: F401 (JAX solves with its BLAS, which must be loaded to be limited)
from jax._src import compilation_cache
from platformdirs import user_cache_path
from threadpoolctl import ThreadpoolController

_CACHE_TTL_SECONDS = 14 * 86_400
_LIBRARIES = ("leeway-rl", "jax", "jaxlib", "equinox", "optax", "numpy", "onnx", "onnxruntime")
_read_cache_entry = compilation_cache.get_executable_and_time


@contextmanager
def use_default_numerics(thread_pools: ThreadpoolController | None = None) -> Generator[None]:
    """Select float32, the Threefry PRNG and one BLAS thread, whatever the caller has configured.

    Args:
        thread_pools: A controller of the loaded BLAS libraries. None creates one.
    """
    with (
        jax.enable_x64(False),
        jax.default_prng_impl("threefry2x32"),
        # By default a GPU keeps three digits of each factor, and the terms of a linear fit cancel.
        jax.default_matmul_precision("float32"),
        # BLAS threads spin-wait, so a small solve takes 50 times as long if one core is busy.
        (thread_pools or ThreadpoolController()).limit(limits=1, user_api="blas"),
    ):
        yield


def bind_thread_context(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` to run with `use_default_numerics` and the calling thread's default device.

    A new thread inherits neither.
    """
    # Enumerate the libraries on this thread: doing so during another thread's import can deadlock.
    thread_pools, device = ThreadpoolController(), jax.config.values["jax_default_device"]

    def run_in_context(*arguments: Any) -> Any:
        with use_default_numerics(thread_pools), jax.default_device(device):
            return function(*arguments)

    return run_in_context


def enable_compilation_cache() -> None:
    """Enable JAX's persistent compilation cache, by default in the user's cache directory."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        directory, expiry_time = user_cache_path("leeway") / "jax", time.time() - _CACHE_TTL_SECONDS
        jax.config.update("jax_compilation_cache_dir", str(directory))
        for entry in directory.glob("*-cache"):
            with suppress(OSError):  # Another process may delete the entry first.
                if entry.stat().st_mtime < expiry_time:
                    entry.unlink()
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.get_executable_and_time = _read_or_evict_cache_entry  # ty: ignore[invalid-assignment]


def _read_or_evict_cache_entry(cache_key: str, *args: Any, **kwargs: Any) -> tuple[Any, int | None]:
    """Treat an unreadable entry as a cache miss, and delete it.

    JAX writes entries non-atomically and never overwrites one, so an entry that a kill or a full
    disk truncated would otherwise cause a warning and a compilation in every later process. JAX
    has no public hook for this.
    """
    try:
        return _read_cache_entry(cache_key, *args, **kwargs)
    except Exception:  # Decompression and deserialization errors share no narrower base class.
        with suppress(OSError):
            Path(jax.config.values["jax_compilation_cache_dir"], f"{cache_key}-cache").unlink()
        return None, None


def choose_precision(setting: str) -> str:
    """Resolve "auto" to bfloat16 on a CPU with native support, and to float32 elsewhere.

    Without native support, bfloat16 is slower.
    """
    if setting != "auto":
        return setting
    bfloat16_flags = {"avx512_bf16", "amx_bf16"} & set(_read_cpu_info().get("flags", "").split())
    return "bfloat16" if bfloat16_flags and jax.default_backend() == "cpu" else "float32"


def describe_machine() -> dict[str, Any]:
    return {
        "processor": _read_cpu_info().get("model name", platform.processor() or platform.machine()),
        "device": jax.devices()[0].device_kind,
        "versions": {"python": platform.python_version()} | {x: version(x) for x in _LIBRARIES},
    }


def _read_cpu_info() -> dict[str, str]:
    """Return the fields of /proc/cpuinfo, or an empty dictionary outside Linux."""
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    return {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
