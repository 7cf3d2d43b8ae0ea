"""Compiles the kernel that a launch asks for, and checks that the launcher can run it.

A request is the line that csrc/gpu/launch.cpp writes: the kernel, the type of each argument, and
the settings. `-` is an absent argument, `i` an integer of `bits` bits, and `:16` an alignment:

    col_sum.sum_chunks ( *fp32:16 i i i ) - i fp64 VEC=4 DOUBLE=False num_warps=8 bits=32 sm=90

This is the one module that uses Triton's interfaces below `triton.jit`.
"""

import importlib
import re
from collections.abc import Iterator
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

Setting = bool | int | str
Argument = str | tuple[str, ...] | None
_WARP = 32
_SCRATCH_POINTERS = 2  # which Triton appends to every kernel's parameters
# `debug` keeps device assertions. Without contraction the bits match the CPU's.
OPTIONS = {"debug": True, "sanitize_overflow": False, "enable_fp_fusion": False}


class Request(NamedTuple):
    kernel: triton.JITFunction
    arguments: list[Argument]
    constants: dict[str, Setting]
    options: dict[str, Setting]
    architecture: int

    def parameters(self) -> list[str]:
        """Returns the type of each value that a launch passes."""
        return [kind for argument in self.arguments for kind in _members(argument)]


def parse(line: str) -> Request:
    name, *words = line.split()
    module, function = name.split(".")
    pairs = (word.split("=") for word in words if "=" in word)
    settings = {key: _read_setting(value) for key, value in pairs}
    integer, architecture = f"i{settings.pop('bits')}", int(settings.pop("sm"))
    types = (integer if word == "i" else word for word in words if "=" not in word)
    return Request(
        getattr(importlib.import_module(f"triton_ops.{module}"), function),
        list(_read_arguments(types)),
        {key: value for key, value in settings.items() if key.isupper()},
        {key: value for key, value in settings.items() if not key.isupper()},
        architecture,
    )


def _read_setting(text: str) -> Setting:
    if text in ("True", "False"):
        return text == "True"
    return text if text[0].isalpha() else int(text)


def _read_arguments(words: Iterator[str]) -> Iterator[Argument]:
    for word in words:
        if word == "(":
            yield tuple(iter(words.__next__, ")"))
        else:
            yield None if word == "-" else word


def _members(argument: Argument) -> tuple[str, ...]:
    return (argument,) if isinstance(argument, str) else argument or ()


def compile_request(request: Request) -> CompiledKernel:
    """Needs no GPU, no driver and no C compiler."""
    names = [name for name in request.kernel.arg_names if name not in request.constants]
    signature: dict[str, Argument] = dict.fromkeys(request.kernel.arg_names, "constexpr")
    constants: dict[str, Setting | None] = dict(request.constants)
    attributes = {}
    for place, (name, argument) in enumerate(zip(names, request.arguments, strict=True)):
        if argument is None:
            constants[name] = None
            continue
        is_tuple, members = isinstance(argument, tuple), _members(argument)
        types = tuple(kind.removesuffix(":16") for kind in members)
        signature[name] = types if is_tuple else types[0]
        for member, kind in enumerate(members):
            if kind.endswith(":16"):
                attributes[(place, member) if is_tuple else (place,)] = [["tt.divisibility", 16]]
    source = ASTSource(request.kernel, signature, constants, attributes)
    target = GPUTarget("cuda", request.architecture, _WARP)
    return triton.compile(source, target, request.options | OPTIONS)


def build(line: str) -> bytes:
    """Returns the binary for a request, as csrc/gpu/binaries.cpp reads it."""
    request = parse(line)
    compiled = compile_request(request)
    metadata, image = compiled.metadata, compiled.asm["cubin"]
    threads = _WARP * metadata.num_warps
    if mismatch := _why_not_launchable(request, compiled, threads):
        raise RuntimeError(
            f"its binary {mismatch}, so it cannot be launched. "
            "Triton 3.6 to 3.9 are known to work: `pip install 'triton<3.10'`."
        )
    return f"{metadata.name} {threads} {metadata.shared} {len(image)}\n".encode() + image


def _why_not_launchable(request: Request, compiled: CompiledKernel, threads: int) -> str | None:
    """Compares what the launcher will do with what the binary itself declares."""
    metadata = compiled.metadata
    entry = re.search(rf"\.entry {metadata.name}\((.*?)\)(.*?)\{{", compiled.asm["ptx"], re.DOTALL)
    if entry is None:
        return "has no entry of its name"
    declared = [re.findall(r"\.param \.[a-z](\d+)", each) for each in entry[1].split(",")]
    passed = [["32" if kind == "i32" else "64"] for kind in request.parameters()]
    if declared != passed + [["64"]] * _SCRATCH_POINTERS:
        return "takes other parameters than we pass"
    if any(size for name, size in metadata._asdict().items() if name.endswith("scratch_size")):
        return "wants scratch memory"
    if metadata.num_ctas != 1 or not re.search(rf"\.reqntid {threads}(, 1, 1)?\s*\n", entry[2]):
        return "wants another arrangement of threads"
    return None
