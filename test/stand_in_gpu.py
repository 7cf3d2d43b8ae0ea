"""A stand-in for the CUDA driver, through which CPU tensors go down the C++ plans and launcher.

It receives what the driver would, and either notes the launch or runs it in Triton's interpreter.
"""

import contextlib
import ctypes
import dataclasses
import threading
from ctypes import POINTER, c_char_p, c_int, c_uint, c_void_p
from typing import NamedTuple

import numpy as np

from fused_ops import _library

COOPERATIVE, OVERLAPPING = 2, 6
TOO_LARGE, FAILED = 720, 719
_VALUE_TYPES = {"i32": ctypes.c_int32, "i64": ctypes.c_int64, "fp64": ctypes.c_double}


class Config(ctypes.Structure):
    _fields_ = [
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", POINTER(c_int)),
        ("num_attributes", c_uint),
    ]


class Launch(NamedTuple):
    line: str
    programs: int
    attribute: int | None
    values: list
    stream: int

    @property
    def name(self):
        return self.line.split()[0].partition(".")[2]


@contextlib.contextmanager
def driver(run, architecture=90, multiprocessors=132, l2_bytes=50 << 20, compiles=False):
    """Calls `run(launch)`, which may return an error's number. Kernels are built if `compiles`."""
    from triton_ops import binaries

    requests, failure, kept = [], [b"the stand-in refused"], {}
    asked = threading.local()
    attributes = {16: multiprocessors, 38: l2_bytes, 75: architecture // 10, 76: architecture % 10}

    def compile_(request, reply):
        asked.request = request.decode(), binaries.parse(request.decode())
        if compiles:
            return _library._compile(request, reply)
        threads = 32 * asked.request[1].options["num_warps"]
        reply[0] = kept.setdefault(threads, b"kernel %d 0 1\n?" % threads)
        return len(kept[threads])

    def load(to):
        requests.append(asked.request)
        return answer(to, 1 + requests.index(asked.request))

    def launch(config, function, parameters, _):
        config, (line, request) = config[0], requests[function - 1]
        kinds = [_VALUE_TYPES.get(kind, ctypes.c_uint64) for kind in request.parameters()]
        values = [kind.from_address(parameters[n]).value for n, kind in enumerate(kinds)]
        attribute = config.attributes[0] if config.num_attributes else None
        try:
            return run(Launch(line, config.grid[0], attribute, values, config.stream)) or 0
        except Exception as error:
            failure.append(repr(error).encode())
            return FAILED

    def answer(pointer, value):
        pointer[0] = value
        return 0

    def function(body, *types):
        return ctypes.CFUNCTYPE(c_int, *types)(body)

    handle, number = POINTER(c_void_p), POINTER(c_int)
    succeed = function(lambda: 0)
    functions = {
        b"cuGetErrorString": function(
            lambda _, to: answer(to, failure[-1]), c_int, POINTER(c_char_p)
        ),
        b"cuDeviceGetAttribute": function(
            lambda to, key: answer(to, attributes[key]), number, c_int
        ),
        b"cuCtxGetDevice": function(lambda to: answer(to, 0), number),
        b"cuModuleGetFunction": function(load, handle),
        b"cuLaunchKernelEx": function(launch, POINTER(Config), c_void_p, handle, handle),
        b"aoti_torch_get_current_cuda_stream": function(
            lambda _, to: answer(to, 77), c_int, handle
        ),
    }
    find = lambda name: ctypes.cast(functions.get(name, succeed), c_void_p).value  # noqa: E731
    resolver, compiler = (
        ctypes.CFUNCTYPE(c_void_p, c_char_p)(find),
        type(_library._compile)(compile_),
    )
    _library.compiled.fused_ops_set_compiler(compiler)
    _library.compiled.fused_ops_stand_in_for_gpu(resolver)
    try:
        yield
    finally:
        _library.compiled.fused_ops_stand_in_for_gpu(None)
        _library.compiled.fused_ops_set_compiler(_library._compile)


@contextlib.contextmanager
def recorded_launches(architecture=90, compiles=False):
    """Lists what would be launched on such a GPU. Nothing runs, so results hold anything."""
    launches = []
    with driver(launches.append, architecture, compiles=compiles):
        yield launches


@contextlib.contextmanager
def interpreter():
    """Runs every launch in Triton's interpreter, as a tiny GPU. Needs TRITON_INTERPRET=1."""
    _mend_the_interpreter()
    with driver(_interpret, architecture=80, multiprocessors=2, l2_bytes=1 << 10):
        yield


def _interpret(launch):
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    from triton_ops import binaries

    if launch.attribute == COOPERATIVE and launch.programs > 1:
        return TOO_LARGE  # it runs them in turn, so they could not meet at a barrier
    request, values = binaries.parse(launch.line), iter(launch.values)

    def value_of(kind):
        if kind is None or kind == "fp64":
            return kind and next(values)
        if isinstance(kind, tuple):
            return tuple(map(value_of, kind))
        dtype = tl.str_to_ty(kind.removesuffix(":16"), None)
        data = np.array([next(values)], _VALUE_TYPES.get(kind, np.uint64))
        assert not kind.endswith(":16") or data[0] % 16 == 0
        return tl.tensor(TensorHandle(data, dtype), dtype)

    request.kernel[(launch.programs,)](*map(value_of, request.arguments), **request.constants)
    return None


def _mend_the_interpreter():
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, interpreter_builder

    from triton_ops import binaries

    def compare(self, lhs, rhs, op, original=InterpreterBuilder.binary_op):
        """Triton 3.9 gives the result of a comparison the type of its operands."""
        result = original(self, lhs, rhs, op)
        return TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result

    def dot(self, a, b, *rest, original=InterpreterBuilder.create_dot):
        """It would multiply the bits of bfloat16 as integers."""
        if a.dtype.is_bf16():
            a, b = (self.cast_impl(factor, tl.float32) for factor in (a, b))
        return original(self, a, b, *rest)

    InterpreterBuilder.create_dot = dot
    InterpreterBuilder.binary_op = compare
    options = {name: binaries.OPTIONS[name] for name in ("debug", "sanitize_overflow")}
    interpreter_builder.options = dataclasses.replace(interpreter_builder.options, **options)
