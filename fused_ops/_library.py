"""Loads the compiled operators and the optional dependencies, or says why it cannot."""

import functools
import importlib
import importlib.util
from pathlib import Path
from types import ModuleType

import torch

_OLDEST_TORCH = (2, 11)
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


def cpu_capability() -> str:
    """The instruction set of the CPU kernels: "avx512", "avx2" or "baseline".

    It is the best that the CPU has, unless FUSED_OPS_CPU_CAPABILITY names a lower one.
    """
    return torch.ops.fused_ops.cpu_capability()


cpu_capability()  # a misspelt setting fails here, not in the middle of a run


def require_package(module: str, purpose: str, requirement: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise ImportError(f"fused_ops needs {module} {purpose}: `pip install '{requirement}'`.")


@functools.cache
def triton_module(name: str) -> ModuleType:
    """The GPU launcher of an operator. Triton is imported when the first one is needed."""
    require_package("triton", "for CUDA tensors", "triton>=3.6")
    return importlib.import_module(f"triton_ops.{name}")
