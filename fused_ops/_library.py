"""Loads the compiled operators, hands them their GPU kernels, and says what is missing."""

import ctypes
import functools
import importlib
import importlib.util
import os
import shutil
from pathlib import Path

import torch

from fused_ops._checks import Refusal

_OLDEST_TORCH, _OLDEST_GPU = (2, 11), (8, 0)
_REINSTALL = "Build it again with `pip install --force-reinstall --no-deps .` in the source tree."


def library_path() -> str:
    """Returns the path of the operators' library, which a C++ program can load without Python."""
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
    """Returns the instruction set of the CPU kernels: "avx512", "avx2" or "baseline".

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
    """Returns why our kernels cannot run on that CUDA device, or None."""
    if torch.version.hip:
        return Refusal("fused_ops has no kernels for ROCm", RuntimeError)
    major, minor = torch.cuda.get_device_capability(index)
    reason = _why_not_compile(10 * major + minor)
    return None if reason is None else Refusal(reason, RuntimeError)


def _why_not_compile(architecture: int) -> str | None:
    if (capability := divmod(architecture, 10)) < _OLDEST_GPU:
        found = "{}.{}".format(*capability)
        return f"fused_ops needs a GPU of compute capability 8.0, as Triton does, not {found}"
    if importlib.util.find_spec("triton") is None:
        return "fused_ops needs triton for CUDA tensors: `pip install 'triton>=3.6'`."
    origin = getattr(importlib.util.find_spec("triton_ops"), "origin", None)
    if origin is None or not Path(origin).with_name("binaries.py").exists():
        return (
            "fused_ops keeps its GPU kernels in the package triton_ops, which "
            f"{origin or 'a folder of that name'} hides; rename that."
        )
    return None


# C++ reads a reply after the callback has returned, so both kinds are kept.
_binaries: dict[bytes, bytes] = {}  # by request
_failures: dict[bytes, bytes] = {}


@ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.POINTER(ctypes.c_char_p))
def _compile(request: bytes, reply: "ctypes._Pointer[ctypes.c_char_p]") -> int:
    """Answers csrc/gpu/binaries.cpp. Triton is imported when the first kernel is needed."""
    line = request.decode()
    reason = _why_not_compile(int(line.rpartition("=")[2]))
    if reason is None:
        try:
            binary = importlib.import_module("triton_ops.binaries").build(line)
            reply[0] = _binaries.setdefault(request, binary)
            return len(_binaries[request])
        except BaseException as error:  # no exception can pass through C
            cause = f"{type(error).__name__}: {error}"
            reason = f"fused_ops cannot compile {line.split()[0]} with this Triton. {cause}"
    reply[0] = _failures.setdefault(reason.encode(), reason.encode())
    return -1


compiled = ctypes.CDLL(library_path())
compiled.fused_ops_set_compiler(_compile)


def save_kernels(folder: str | os.PathLike[str]) -> str:
    """Writes what a process without Python needs to run the operators on a GPU.

    That is a copy of the library, and beside it each kernel that this process has compiled.

    Returns:
        The path of the copy, for that process to load in place of `library_path()`.
    """
    if not _binaries:
        raise RuntimeError("no GPU kernel has been compiled yet; first run the model on a GPU")
    Path(folder).mkdir(parents=True, exist_ok=True)
    library = Path(folder, "libfused_ops.so").absolute()
    library.unlink(missing_ok=True)  # a process that has the old one loaded keeps it whole
    shutil.copy(library_path(), library)
    records = [request + b"\n" + binary for request, binary in [*_binaries.items()]]
    Path(f"{library}.kernels").write_bytes(b"".join(records))
    return str(library)
