"""Compiles and launches kernels, in a third of the host time of Triton's own launcher.

A kernel is specialised on its constants, on each tensor's dtype and 16-byte alignment, and on
whether its integers fit 32 bits; never on their values, so new shapes compile nothing.
This is the one module that uses Triton's interfaces below `triton.jit`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import triton
from torch import Tensor
from triton.compiler import ASTSource
from triton.runtime import driver

INTERPRETED = bool(triton.knobs.runtime.interpret)
# Half of int32's range, so that a kernel may add two of its integers without widening them.
_INT32_BOUND = 1 << 30
_MAX_PROGRAMS = (1 << 31) - 1
_CACHED_LAYOUTS = 1024
_PLAIN = frozenset((type(None), bool, int, float, tuple))  # asking for a Tensor is slower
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


Operands = tuple[Tensor | Matrix | None, ...]
Key = tuple[Any, ...]  # what a kernel is specialised on
Prepared = TypeVar("Prepared")


class Gpu(NamedTuple):
    multiprocessors: int
    l2_bytes: int
    # Programmatic dependent launch: a kernel may start while the one before it drains.
    overlaps_launches: bool


@functools.cache
def describe(device: torch.device) -> Gpu:
    if INTERPRETED:
        return Gpu(multiprocessors=2, l2_bytes=1 << 10, overlaps_launches=False)
    properties = torch.cuda.get_device_properties(device)
    overlaps = properties.major >= 9 and not torch.version.hip
    return Gpu(properties.multi_processor_count, properties.L2_cache_size, overlaps)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def between(lowest: int, value: int, highest: int) -> int:
    return min(max(lowest, value), highest)


def once_per_layout(prepare: Callable[..., Prepared]) -> Callable[..., Prepared]:
    """Caches a function that looks at no more of its tensors than their layouts, and keeps none."""
    cache: dict[tuple[Any, ...], Prepared] = {}

    @functools.wraps(prepare)
    def lookup(*args: Any) -> Prepared:
        layouts = [
            it if type(it) in _PLAIN else (it.shape, it.stride(), it.dtype, it.data_ptr() % 16)
            for it in args
        ]
        key = (args[0].get_device(), *layouts)
        prepared = cache.get(key)
        if prepared is None:
            if len(cache) >= _CACHED_LAYOUTS:
                cache.clear()
            prepared = cache[key] = prepare(*args)
        return prepared

    return lookup


class Launch:
    """A kernel with all of its arguments but the addresses of its tensors."""

    def __init__(
        self,
        kernel: "Kernel",
        key: Key,
        programs: int,
        strides: list[Any],
        scalars: tuple[Any, ...],
    ) -> None:
        self.kernel, self.key, self.programs = kernel, key, programs
        self.strides, self.scalars = strides, scalars
        self._bound: tuple[Any, ...] | None = None

    def __call__(self, *tensors: Any) -> None:
        """Runs on the current stream of the first tensor's device."""
        operands = zip(tensors, self.strides, strict=False)
        if INTERPRETED:
            plain = [(it, *strides) if strides else it for it, strides in operands]
            constants = {name: value for name, value in self.key[3:] if name.isupper()}
            self.kernel.jit[(self.programs,)](*plain, *self.scalars, **constants)
            return
        device = tensors[0].get_device()
        if device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self(*tensors)
        run, stream_of, before, after = self._bound or self._bind(device)
        addresses = [
            None if it is None else (it.data_ptr(), *strides) if strides else it.data_ptr()
            for it, strides in operands
        ]
        run(self.programs, 1, 1, stream_of(device), *before, *addresses, *after)

    def _bind(self, device: int) -> tuple[Any, ...]:
        """Looks up what every call needs, since Triton keeps it behind slow properties."""
        binary = self.kernel.binary(device, self.key)
        constants = len(self.kernel.jit.arg_names) - len(self.strides) - len(self.scalars)
        before = binary.function, binary.packed_metadata, None, None, None  # and no hooks
        after = *self.scalars, *[None] * constants
        self._bound = binary.run, driver.active.get_current_stream, before, after
        return self._bound


class Kernel:
    """Decorates a Triton kernel whose parameters are operands, then scalars, then constants."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.jit = triton.jit(function)
        self.binaries: dict[tuple[int, Key], Any] = {}

    def __call__(
        self, programs: int, operands: Operands, scalars: tuple[int | float, ...], **settings: Any
    ) -> None:
        tensors = [it.data if isinstance(it, Matrix) else it for it in operands]
        self.prepare(programs, operands, scalars, **settings)(*tensors)

    def prepare(
        self, programs: int, operands: Operands, scalars: tuple[int | float, ...], **settings: Any
    ) -> Launch:
        """`settings` holds the kernel's CONSTANTS and, in lower case, Triton's compiler options."""
        if programs > _MAX_PROGRAMS:
            raise ValueError(f"the input needs {programs} GPU programs, more than one launch has")
        types: list[Any] = []
        all_strides = []
        largest = max(scalars)
        for operand in operands:
            strides = operand[1:] if isinstance(operand, Matrix) else ()
            tensor = operand.data if isinstance(operand, Matrix) else operand
            largest = max((largest, *strides))
            all_strides.append(strides)
            types.append(
                None if tensor is None else (tensor.dtype, tensor.data_ptr() % 16 == 0, not strides)
            )
        wide = largest * settings.get("VEC", 1) >= _INT32_BOUND  # sizes may count vectors
        key = (tuple(types), tuple(map(type, scalars)), wide, *settings.items())
        return Launch(self, key, programs, all_strides, scalars)

    def binary(self, device: int, key: Key) -> Any:
        binary = self.binaries.get((device, key))
        if binary is None:
            binary = self.compile(key)
            _ = binary.run  # loads it, which sets `binary.function`
            # If two threads get here, both use one: a binary is unloaded when it is dropped.
            binary = self.binaries.setdefault((device, key), binary)
        return binary

    def compile(self, key: Key, target: Any = None) -> Any:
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
        return triton.compile(
            ASTSource(self.jit, signature, constants, attributes), target, options
        )
