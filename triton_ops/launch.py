"""Compiles and launches kernels, in a third of the host time of Triton's own launcher.

A kernel is specialised on its constants, on each tensor's dtype and 16-byte alignment, and on
whether its integers fit 32 bits; never on their values, so new shapes compile nothing.
This is the one module that uses Triton's interfaces below `triton.jit`.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar, cast

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.runtime import driver

INTERPRETED = bool(triton.knobs.runtime.interpret)
CACHED_LAUNCHES = 1024
# Half of int32's range, so that a kernel may add two of its integers without widening them.
_INT32_BOUND = 1 << 30
_MAX_PROGRAMS = (1 << 31) - 1
# Looking for these is quicker than asking whether an argument is a Tensor.
_PLAIN = frozenset((type(None), bool, int, float, tuple, torch.Size))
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


class Layout(NamedTuple):
    """All that a launch needs to know of an operand but its address."""

    dtype: torch.dtype
    aligned: bool = True  # to 16 bytes, as every new tensor is
    strides: tuple[int, ...] = ()  # of a Matrix, or other integers that follow the pointer
    tensors: int = 0  # how many, if the operand is a tuple of them


Scalars = tuple[int | float, ...]
Setting = int | str
Prepared = TypeVar("Prepared")
# The device, whether it has siblings, how to launch and to find the stream, and fixed arguments.
_Bound = tuple[int, bool, Callable[..., None], Callable[[int], int], Sequence[object], list[None]]


class Key(NamedTuple):
    """What a kernel is specialised on."""

    operands: tuple[tuple[torch.dtype, bool, int, int] | None, ...]  # layouts, with strides counted
    scalars: tuple[type, ...]
    wide: bool  # its integers have 64 bits
    settings: tuple[tuple[str, Setting], ...]


class Gpu(NamedTuple):
    multiprocessors: int
    l2_bytes: int
    # Programmatic dependent launch: a kernel may start while the one before it drains.
    overlaps_launches: bool


def start_driver() -> None:
    """Triton compiles its own bindings to the driver when they are first needed."""
    _ = driver.active.utils


@functools.cache
def describe(device: torch.device) -> Gpu:
    if INTERPRETED:
        return Gpu(multiprocessors=2, l2_bytes=1 << 10, overlaps_launches=False)
    properties = torch.cuda.get_device_properties(device)
    overlaps = properties.major >= 9
    return Gpu(properties.multi_processor_count, properties.L2_cache_size, overlaps)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def between(lowest: int, value: int, highest: int) -> int:
    return min(max(lowest, value), highest)


def layout_of(operand: Tensor | Matrix | None) -> Layout | None:
    if operand is None:
        return None
    tensor, *strides = operand if isinstance(operand, Matrix) else (operand,)
    return Layout(tensor.dtype, tensor.data_ptr() % 16 == 0, tuple(strides))


def once_per(
    key_of: Callable[..., Hashable],
) -> Callable[[Callable[..., Prepared]], Callable[..., Prepared]]:
    """Caches a function by `key_of` its arguments. It must keep none of its tensors."""

    def decorate(prepare: Callable[..., Prepared]) -> Callable[..., Prepared]:
        cache: dict[Hashable, Prepared] = {}

        @functools.wraps(prepare)
        def lookup(*args: object) -> Prepared:
            key = key_of(*args)
            prepared = cache.get(key)
            if prepared is None:
                if len(cache) >= CACHED_LAUNCHES:
                    cache.clear()
                prepared = cache[key] = prepare(*args)
            return prepared

        return lookup

    return decorate


def layout_key(*args: Tensor) -> Hashable:
    """For a function that looks only at its tensors' device, strides, dtypes and alignment. The
    sizes that it depends on must be arguments of their own."""
    return args[0].get_device(), *[
        it if type(it) in _PLAIN else (it.stride(), it.dtype, it.data_ptr() % 16) for it in args
    ]


class Launch:
    """A kernel that is ready for operands of these layouts, on one device.

    `settings` holds the kernel's CONSTANTS and, in lower case, Triton's compiler options.
    """

    def __init__(
        self, kernel: "Kernel", layouts: Sequence[Layout | None], **settings: Setting
    ) -> None:
        self.kernel, self._layouts, self._settings = kernel, layouts, settings
        self._strides = [layout and layout.strides for layout in layouts]
        self._absent: list[object] = [None] * len(layouts)
        self._present = [(n, it.strides) for n, it in enumerate(layouts) if it and not it.tensors]
        self._tuples = [n for n, it in enumerate(layouts) if it and it.tensors]
        bound = _INT32_BOUND // int(settings.get("VEC", 1))  # sizes may count vectors
        wide = any(max(strides) >= bound for strides in self._strides if strides)
        self._wide_from = -math.inf if wide else bound
        self._bound: list[_Bound | None] = [None, None]  # with 32-bit integers, and with 64

    def __call__(self, programs: int, scalars: Scalars, *tensors: object) -> None:
        """Runs on the first tensor's device and stream. An operand may be None, or a tuple."""
        if programs > _MAX_PROGRAMS:
            raise ValueError(f"the input needs {programs} GPU programs, more than one launch has")
        if INTERPRETED:
            operands = zip(tensors, self._strides, strict=False)
            plain = [(it, *strides) if strides else it for it, strides in operands]
            constants = {name: value for name, value in self._settings.items() if name.isupper()}
            self.kernel.jit[(programs,)](*plain, *scalars, **constants)
            return
        bound = self._bound[max(scalars) >= self._wide_from] or self._bind(scalars, tensors)
        device, has_siblings, run, stream_of, before, after = bound
        if has_siblings and device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self(programs, scalars, *tensors)
        addresses = self._absent.copy()
        for place, strides in self._present:
            address = tensors[place].data_ptr()  # type: ignore[attr-defined]
            addresses[place] = (address, *strides) if strides else address
        for place in self._tuples:
            addresses[place] = tuple(map(Tensor.data_ptr, tensors[place]))  # type: ignore[call-overload]
        run(programs, 1, 1, stream_of(device), *before, *addresses, *scalars, *after)

    def key(self, scalars: Scalars) -> Key:
        types = tuple(
            it and (it.dtype, it.aligned, len(it.strides), it.tensors) for it in self._layouts
        )
        wide = max(scalars) >= self._wide_from
        return Key(types, tuple(map(type, scalars)), wide, tuple(self._settings.items()))

    def _bind(self, scalars: Scalars, tensors: Sequence[object]) -> _Bound:
        """Looks up what every call needs, since Triton keeps it behind slow properties."""
        key = self.key(scalars)
        with torch.cuda.device(device := cast("Tensor", tensors[0]).get_device()):
            binary = self.kernel.binary(device, key)
        before = binary.function, binary.packed_metadata, None, None, None  # and no hooks
        after = [None] * (len(self.kernel.jit.arg_names) - len(self._layouts) - len(scalars))
        has_siblings = torch.cuda.device_count() > 1
        bound = self._bound[key.wide] = (
            device,
            has_siblings,
            binary.run.__call__,
            driver.active.get_current_stream,
            before,
            after,
        )
        return bound


class Kernel:
    """Decorates a Triton kernel whose parameters are operands, then scalars, then constants."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.jit = triton.jit(function)
        self.binaries: dict[tuple[int, Key], CompiledKernel] = {}

    def __call__(
        self,
        programs: int,
        operands: Sequence[Tensor | Matrix | None],
        scalars: Scalars,
        **settings: Setting,
    ) -> None:
        """The simple way. Where the host's time counts, keep a `Launch`."""
        tensors = [it.data if isinstance(it, Matrix) else it for it in operands]
        Launch(self, [*map(layout_of, operands)], **settings)(programs, scalars, *tensors)

    def binary(self, device: int, key: Key) -> CompiledKernel:
        binary = self.binaries.get((device, key))
        if binary is None:
            binary = self.compile(key)
            _ = binary.run  # loads it, which sets `binary.function`
            # If two threads get here, both use one: a binary is unloaded when it is dropped.
            binary = self.binaries.setdefault((device, key), binary)
        return binary

    def compile(self, key: Key, target: GPUTarget | None = None) -> CompiledKernel:
        """Compiles one specialisation, for the current GPU unless a `GPUTarget` is given."""
        operand_types, scalar_types, wide, settings = key
        integer = "i64" if wide else "i32"
        constants: dict[str, Setting | None] = {
            name: value for name, value in settings if name.isupper()
        }
        options = {name: value for name, value in settings if not name.isupper()}
        signature: dict[str, object] = dict.fromkeys(self.jit.arg_names, "constexpr")
        attributes = {}
        for place, (name, described) in enumerate(zip(signature, operand_types, strict=False)):
            if described is None:
                constants[name] = None
                continue
            dtype, aligned, integers, tensors = described
            pointer, bare = _POINTER_TYPES[dtype], not (integers or tensors)
            pointers = (pointer,) * (tensors or 1)
            signature[name] = pointer if bare else pointers + (integer,) * integers
            for at in range(len(pointers) if aligned else 0):
                attributes[(place,) if bare else (place, at)] = [["tt.divisibility", 16]]
        for name, kind in zip(list(signature)[len(operand_types) :], scalar_types, strict=False):
            signature[name] = "fp64" if kind is float else integer
        # `debug` keeps device assertions. Without contraction the bits match the CPU's.
        options |= {"debug": True, "sanitize_overflow": False, "enable_fp_fusion": False}
        return triton.compile(
            ASTSource(self.jit, signature, constants, attributes), target, options
        )
