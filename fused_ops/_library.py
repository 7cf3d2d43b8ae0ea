"""Loads the compiled operators and the optional dependencies, or says why it cannot."""

import functools
import importlib
import importlib.util
import subprocess
from pathlib import Path
from types import ModuleType

import torch

from fused_ops._checks import Refusal

_OLDEST_TORCH, _OLDEST_GPU = (2, 11), (7, 0)
_REINSTALL = "Build it again with `pip install --force-reinstall --no-deps .` in the source tree."


def library_path() -> str:
    """The shared library that defines the operators; a C++ program can load it without Python."""
    return str(Path(__file__).with_name("_C.abi3.so"))


def _load() -> None:
    if tuple(int(part) for part in torch.__version__.split(".")[:2]) < _OLDEST_TORCH:
        raise ImportError(
            f"fused_ops needs torch 2.11 or later, found {torch.__version__}. "
            "Upgrade with `pip install 'torch>=2.11'`."
        )
    path = library_path()
    if not Path(path).exists():
        raise ImportError(f"The compiled part of fused_ops, {path}, is missing. {_REINSTALL}")
    try:
        torch.ops.load_library(path)
    except OSError as error:
        cause = error.__cause__ or error
        raise ImportError(f"fused_ops cannot load {path}: {cause}. {_REINSTALL}") from error


_load()


@functools.cache  # torch leaks each string that an operator returns
def cpu_capability() -> str:
    """The instruction set of the CPU kernels: "avx512", "avx2" or "baseline".

    It is the best that the CPU has, unless FUSED_OPS_CPU_CAPABILITY names a lower one.
    """
    return torch.ops.fused_ops.cpu_capability()


cpu_capability()  # a misspelt setting fails here, not in the middle of a run


def require_pyg(purpose: str) -> None:
    if importlib.util.find_spec("torch_geometric") is None:
        raise ImportError(
            f"fused_ops needs torch_geometric {purpose}: `pip install 'torch_geometric>=2.5.3'`."
        )
    try:
        importlib.import_module("torch_geometric")
    except (AttributeError, ImportError) as error:
        if hasattr(torch.jit, "script"):
            raise
        raise ImportError(
            f"This torch_geometric needs torch.jit.script, which torch {torch.__version__} no "
            "longer has: `pip install 'torch<2.16'`."
        ) from error


@functools.cache
def check_gpu(index: int) -> Refusal | None:
    """Why our kernels cannot run on that CUDA device."""
    if torch.version.hip:
        return Refusal("fused_ops has no kernels for ROCm", RuntimeError)
    if (capability := torch.cuda.get_device_capability(index)) < _OLDEST_GPU:
        found = "{}.{}".format(*capability)
        return Refusal(f"Triton needs a GPU of compute capability 7.0, not {found}", RuntimeError)
    if importlib.util.find_spec("triton") is None:
        advice = "`pip install 'triton>=3.6'`"
        return Refusal(f"fused_ops needs triton for CUDA tensors: {advice}.", ImportError)
    origin = getattr(importlib.util.find_spec("triton_ops"), "origin", None)
    if origin is None or not Path(origin).with_name("aggregate_kernels.py").exists():
        advice = "hides the package of that name, which holds the GPU kernels of fused_ops"
        return Refusal(f"{origin or 'A folder triton_ops'} {advice}; rename it.", ImportError)
    try:
        triton_module("launch").start_driver()
    except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
        cause = f"Triton needs a C compiler and Python's headers when it runs, and failed: {error}"
        return Refusal(cause, RuntimeError)
    return None


@functools.cache
def triton_module(name: str) -> ModuleType:
    """The GPU launcher of an operator. Triton is imported when the first one is needed."""
    return importlib.import_module(f"triton_ops.{name}")
