"""Compiles and launches kernels, in a third of the host time of Triton's own launcher.

A kernel is specialised on its constants, on each tensor's dtype and 16-byte alignment, and on
whether its integers fit 32 bits; never on their values, so new shapes compile nothing.
This is the one module that uses Triton's interfaces below `triton.jit`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.compiler import ASTSource
from triton.runtime import driver

INTERPRETED = bool(triton.knobs.runtime.interpret)
# Half of int32's range, so that a kernel may add two of its integers without widening them.
_INT32_BOUND = 1 << 30
_MAX_PROGRAMS = (1 << 31) - 1
_POINTER_TYPES = {
    torch.float64: "*fp64",
    torch.float32: "*fp32",
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.int64: "*i64",
    torch.int32: "*i32",
    torch.int16: "*i16",
    torch.int8: "*i8",
    torch.uint8: "*u8",
}


class Matrix(NamedTuple):
    """A [batch, rows, cols] operand; kernels get it as a tuple. See tiles.py for the strides."""

    data: Tensor
    batch_stride: int
    row_stride: int
    col_stride: int


class Gpu(NamedTuple):
    multiprocessors: int
    # Programmatic dependent launch: a kernel may start while the one before it drains.
    overlaps_launches: bool


@functools.cache
def describe(device: torch.device) -> Gpu:
    if INTERPRETED:
        return Gpu(multiprocessors=2, overlaps_launches=False)
    properties = torch.cuda.get_device_properties(device)
    return Gpu(properties.multi_processor_count, properties.major >= 9 and not torch.version.hip)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


class Kernel:
    """Decorates a Triton kernel whose parameters are operands, then scalars, then constants."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.jit = triton.jit(function)
        self.compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(
        self,
        programs: int,
        operands: tuple[Tensor | Matrix | None, ...],
        scalars: tuple[int | float, ...],
        **settings: Any,
    ) -> None:
        """Runs on the current stream of the first operand's device.

        `settings` holds the kernel's CONSTANTS and, in lower case, Triton's compiler options.
        """
        if programs > _MAX_PROGRAMS:
            raise ValueError(f"the input needs {programs} GPU programs, more than one launch has")
        arguments: list[Any] = []
        types: list[Any] = []
        largest = max(scalars)
        for operand in operands:
            if operand is None:
                arguments.append(None)
                types.append(None)
                continue
            if isinstance(operand, Matrix):
                tensor, batch_stride, row_stride, col_stride = operand
                address = tensor.data_ptr()
                arguments.append((address, batch_stride, row_stride, col_stride))
                largest = max(largest, batch_stride, row_stride, col_stride)
            else:
                tensor, address = operand, operand.data_ptr()
                arguments.append(address)
            types.append((tensor.dtype, address % 16 == 0, tensor is operand))
        arguments += scalars
        key = (tuple(types), tuple(map(type, scalars)), largest >= _INT32_BOUND, *settings.items())
        self._run(key, programs, operands, arguments)

    def _run(
        self, key: tuple[Any, ...], programs: int, operands: tuple[Any, ...], arguments: list[Any]
    ) -> None:
        if INTERPRETED:
            plain = [tuple(each) if isinstance(each, Matrix) else each for each in operands]
            constants = {name: value for name, value in key[3:] if name.isupper()}
            self.jit[(programs,)](*plain, *arguments[len(operands) :], **constants)
            return
        first = operands[0]
        device = (first.data if isinstance(first, Matrix) else first).get_device()
        if device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self._run(key, programs, operands, arguments)
        kernel = self.compiled.get((device, key))
        if kernel is None:
            kernel = self.compiled[device, key] = self.compile(key)
        arguments += [None] * (len(self.jit.params) - len(arguments))  # the constants' places
        stream = driver.active.get_current_stream(device)
        no_hooks = None, None, None
        kernel.run(
            programs, 1, 1, stream, kernel.function, kernel.packed_metadata, *no_hooks, *arguments
        )

    def compile(self, key: tuple[Any, ...], target: Any = None) -> Any:
        """Compiles one specialisation, for the current GPU unless a `GPUTarget` is given."""
        operand_types, scalar_types, wide, *settings = key
        integer = "i64" if wide else "i32"
        constants = {name: value for name, value in settings if name.isupper()}
        options = {name: value for name, value in settings if not name.isupper()}
        signature: dict[str, Any] = dict.fromkeys(self.jit.arg_names, "constexpr")
        attributes = {}
        for place, (name, described) in enumerate(zip(signature, operand_types, strict=False)):
            if described is None:
                constants[name] = None
                continue
            dtype, aligned, bare = described
            pointer = _POINTER_TYPES[dtype]
            signature[name] = pointer if bare else (pointer, integer, integer, integer)
            if aligned:
                attributes[(place,) if bare else (place, 0)] = [["tt.divisibility", 16]]
        for name, kind in zip(list(signature)[len(operand_types) :], scalar_types, strict=False):
            signature[name] = "fp64" if kind is float else integer
        # `debug` keeps device assertions. Without contraction the bits match the CPU's.
        options |= {"debug": True, "sanitize_overflow": False, "enable_fp_fusion": False}
        kernel = triton.compile(
            ASTSource(self.jit, signature, constants, attributes), target, options
        )
        if target is None:
            _ = kernel.run  # loads the binary, which sets `kernel.function`
        return kernel
