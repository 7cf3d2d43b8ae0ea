"""Records work into CUDA graphs. Recording runs no kernel, so a failure has changed nothing."""

import contextlib
import ctypes
import dataclasses
import functools
import gc
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

from fused_ops import _torch
from fused_ops._library import check_gpu
from fused_ops._torch import capturing
from fused_ops.replay.trace import GraphBreak

Made = TypeVar("Made")
_one_at_a_time = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Recorded(Generic[Made]):
    replay: Callable[[], None]
    made: Made  # what the work returned, which each replay overwrites


class Arena:
    """A memory pool that several CUDA graphs share, so only one of them may be in use at a time."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # Returns the forward pass whose activations are here and await a backward pass, or None.
        self.holder: Callable[[], object] = no_holder
        self._stream: _torch.Stream | None = None  # of the last replay
        self._pool: capturing.PoolHandle | None = None
        self._keeper: torch.cuda.CUDAGraph | None = None  # a pool ends with its last graph

    def enter(self) -> None:
        """Orders a replay on the current stream after the last one."""
        stream = _torch.stream_on(self.device)
        if self._stream is not None and self._stream != stream:
            torch.cuda.current_stream(self.device).wait_event(_torch.record_event(self._stream))
        self._stream = stream

    def record(self, work: Callable[[], Made], written: Sequence[Tensor]) -> Recorded[Made]:
        """Records the work without doing it. `written` has the tensors that it may write."""
        with _one_at_a_time, _gc_paused(), _on_recording_stream(self.device):
            pool = self._pool = self._pool or torch.cuda.graph_pool_handle()
            self._keeper = self._keeper or _empty_graph(pool)
            graph = torch.cuda.CUDAGraph()
            try:
                with _capturing(graph, pool):
                    made = work()
            except BaseException:
                self._pool = self._keeper = None
                raise
            finally:
                # A failed capture leaves the random generator in capture mode, and a complete one
                # takes it out. Resetting this empty graph also makes cuBLAS forget this stream's
                # workspace, which lies in our pool.
                _empty_graph(torch.cuda.graph_pool_handle()).reset()
        return Recorded(graph.replay, made)


class Backend:
    """All that `capture` asks of CUDA. The tests put one for the CPU in the place of `backend`."""

    arena: Callable[[torch.device], Arena] = Arena

    def device_for(self, tensors: Iterable[Tensor]) -> torch.device | None:
        """Returns the GPU on which a call may run.

        If no argument is on a GPU, the call may still use one: to move its batch there, say.
        """
        for tensor in tensors:
            if tensor.is_cuda:
                return tensor.device
        if not torch.cuda.is_initialized():
            return None
        return torch.device("cuda", torch.cuda.current_device())

    def require_usable(self, device: torch.device) -> None:
        if (refusal := check_gpu(device.index)) is not None:
            raise GraphBreak(
                refusal.reason.rstrip("."), "use another GPU, or mend the installation"
            )
        if torch.cuda.is_current_stream_capturing():
            raise GraphBreak("it is called while a CUDA graph is recorded", "use one or the other")

    def generator(self, device: torch.device) -> torch.Generator:
        return torch.cuda.default_generators[device.index]


backend = Backend()


def no_holder() -> None:
    return None


@functools.cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    """Returns a stream of our own, whose cuBLAS workspace nobody else's graph can be using.

    `torch.cuda.Stream()` hands out the same 32 streams in turn.
    """
    handle, non_blocking = ctypes.c_void_p(), 1
    with torch.cuda.device(device):
        torch.cuda.current_stream().synchronize()  # makes the device's context current
        driver = ctypes.CDLL("libcuda.so.1")
        if status := driver.cuStreamCreate(ctypes.byref(handle), non_blocking):
            raise RuntimeError(f"CUDA made no stream (error {status})")
    assert handle.value is not None
    return torch.cuda.ExternalStream(handle.value, device)


@contextlib.contextmanager
def _on_recording_stream(device: torch.device) -> Iterator[None]:
    """Switches to the stream that records, after all work so far.

    The start of a capture writes the generator's state, which a replay in flight may read.
    """
    own, side = torch.cuda.current_stream(device), _recording_stream(device)
    side.wait_stream(own)
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        own.wait_stream(side)


@contextlib.contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: capturing.PoolHandle) -> Iterator[None]:
    """Records into `graph` what is launched meanwhile.

    The capture is relaxed, so that Triton may load a kernel, and a loader's thread may pin memory.
    """
    graph.capture_begin(pool, capture_error_mode="relaxed")
    try:
        torch.zeros(1, device="cuda")  # torch warns of a graph with no kernel
        yield
    except BaseException:
        try:
            graph.capture_end()
        except RuntimeError:
            capturing.abandon_pool(torch.cuda.current_device(), pool)
        raise
    graph.capture_end()


def _empty_graph(pool: capturing.PoolHandle) -> torch.cuda.CUDAGraph:
    with _capturing(graph := torch.cuda.CUDAGraph(), pool):
        return graph


@contextlib.contextmanager
def _gc_paused() -> Iterator[None]:
    """Pauses the garbage collector, since destroying an old graph would end a capture."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
