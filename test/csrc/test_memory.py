"""What the C++ operators do to the process: its heap, its pages and its threads."""

import contextlib
import ctypes
import gc
import json
import sys
import threading
from pathlib import Path

import pytest
import torch
from samples import operator_calls, random_edges, run_python, threads

import fused_ops
from fused_ops.ops.gate import NO_GATE
from fused_ops.ops.pool import pool

ops = torch.ops.fused_ops
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def soak_calls():
    """Calls that between them run every operator. Results are also differentiated."""
    x, attr, weight, eps = (
        torch.randn(shape, requires_grad=True) for shape in ((9, 4), (20, 4), (20,), (1,))
    )
    edges, square = random_edges(9, 9, 20), torch.randn(4, 4)
    batch_tables = [*map(torch.tensor, ([[0], [20]], [0, 0, 1, 1, 0, 3, 0, 0, 0], [0, 0]))]
    csr = ops.sort_edges(edges, 9, 9, False, True, False)
    gine = edges, csr, 9, False, "float32", 0.0, None, None, True
    return [
        lambda: ops.same_edges(edges, edges.int()),
        lambda: fused_ops.Graph(edges, 9),
        lambda: ops.gather_segments(edges, 1, edges[0, :1], edges.new_zeros(1), None, 5),
        lambda: ops.gather_batch(edges, [edges], *batch_tables, None),
        lambda: ops.end_watch(ops.watch_tensors([edges])),
        lambda: ops.copy_into_padded([square.clone()], [square[:2]], [edges.new_zeros(())], [2]),
        lambda: ops.gin_aggregate(x.detach(), edges),
        lambda: ops.gin_aggregate(x.detach(), edges, 0.5),
        lambda: fused_ops.col_sum(x, 2, torch.float64),
        lambda: fused_ops.gin_aggregate(x, edges, eps, edge_weight=weight),
        lambda: fused_ops.gine_aggregate(x, edges, attr),
        lambda: fused_ops.gine_aggregate(x, edges, attr, edge_weight=weight, reduce="max"),
        lambda: fused_ops.gine_aggregate(x.detach(), edges, attr),
        lambda: fused_ops.gin_aggregate(x, edges, reduce="max"),
        lambda: ops.aggregate_lookup(x.detach(), *gine, square, [edges[0] % 4]),
        lambda: ops.aggregate_lookup(x.detach(), *gine, torch.ones(30, 4), [edges[0]]),
        lambda: pool(attr, edges[0], 9, "mean"),
        lambda: fused_ops.batch_norm(x, torch.zeros(4), torch.ones(4), training=True, relu=True),
        lambda: fused_ops.batch_norm(x, torch.zeros(4), torch.ones(4)),
        lambda: fused_ops.lookup(edges.t(), [x, attr]),
        lambda: fused_ops.gin_layer(x.detach(), edges, square, square[0], square, None),
        lambda: fused_ops.gat_scores(x, edges, attr),
        lambda: ops.head_terms(x[None], x[None], x[None])[0],
        lambda: fused_ops.edge_softmax(attr, edges, 9),
        lambda: fused_ops.aggregate_heads(x.unsqueeze(-1), edges, attr),
    ]


class MallocInfo(ctypes.Structure):
    _fields_ = [
        ("before", ctypes.c_size_t * 7),
        ("in_use", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    ]


def run(call, times):
    for _ in range(times):
        result = call()
        if isinstance(result, torch.Tensor) and result.requires_grad:
            result.sum().backward()


def bytes_kept_by_each_call(times=100):
    """The least of a few rounds: a cache grows now and then, and a leak every time."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo

    def growth(call):
        gc.collect()
        before = mallinfo().in_use
        run(call, times)
        gc.collect()
        return (mallinfo().in_use - before) / times

    gc.freeze()
    return [min(growth(call) for _ in range(4)) for call in soak_calls()]


def test_the_soak_runs_every_operator():
    with operator_calls() as calls:
        for call in soak_calls():
            run(call, 1)
    with_cpu_kernel = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    assert {name.split(".")[0] for name in with_cpu_kernel if name.startswith("fused_ops::")} <= {
        f"fused_ops::{name}"
        for name in [*calls, "refresh_edges", "refresh_edges_"]  # which only a GPU runs
    }


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33")
def test_every_operator_leaves_the_heap_level():
    code = "from csrc import test_memory; print(test_memory.bytes_kept_by_each_call())"
    kept = json.loads(run_python(code, OMP_NUM_THREADS="1").stdout)
    assert max(kept) < 16, kept  # malloc's smallest block is 32


def _vast(*shape, dtype=torch.float32):
    """Takes no memory until it is copied, and then more than any address space has."""
    return torch.zeros((), dtype=dtype).expand(shape)


@pytest.mark.parametrize(
    "call",
    [
        lambda _: fused_ops.col_sum(_vast(2**58, 1), dtype=torch.float16),
        lambda none: fused_ops.gin_aggregate(_vast(1, 2**58), none, 0.0, torch.float64),
        lambda none: fused_ops.gin_aggregate(_vast(1, 2**58), none),
        lambda _: ops.row_dot(*[torch.zeros(2, 1, 1, 1).expand(2, 2**57, 1, 1)] * 2),
        lambda none: fused_ops.gin_layer(
            torch.zeros(1, 1), none, _vast(2**56, 1), None, _vast(1, 2**56), None
        ),
    ],
    ids=["cast", "cast of features", "contiguous", "reshape", "scratch"],
)
def test_a_failed_allocation_speaks_of_memory(call):
    with pytest.raises((RuntimeError, MemoryError)) as failure:
        call(random_edges(0, 0, 0))
    assert "memory" in failure.exconly().lower()


@on_linux
@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="the kernel has none"
)
@pytest.mark.parametrize(("setting", "advised"), [("", True), ("0", False)])
def test_huge_pages_can_be_switched_off(setting, advised):
    code = """
        import torch, fused_ops
        flagged = lambda: open("/proc/self/smaps").read().count(" hg")
        x, before = torch.ones(1, 2**22), flagged()
        out = fused_ops.col_sum(x)
        print(flagged() > before)
    """
    assert run_python(code, FUSED_OPS_HUGE_PAGES=setting).stdout.strip() == str(advised)


def test_every_thread_flushes_denormals_if_the_caller_does():
    x, graph = torch.full((20_000, 64), 1e-40), fused_ops.Graph(random_edges(0, 0, 0), 20_000)
    with threads(4):
        assert fused_ops.gin_aggregate(x, graph).view(torch.int32).all()  # and starts the threads
        if not torch.set_flush_denormal(True):
            pytest.skip("this CPU cannot flush")
        try:
            flushed = [fused_ops.gin_aggregate(x, graph) for _ in range(5)]
        finally:
            torch.set_flush_denormal(False)
        assert not any(tensor.view(torch.int32).any() for tensor in flushed)
        assert (x * 2).view(torch.int32).all()  # torch gets its threads back as they were


@pytest.mark.parametrize(
    "call",
    [
        lambda x, index: ops.weight_grad(x, index, index, x, None, *NO_GATE) / x.shape[1],
        lambda x, index: ops.attr_grad(x, index, index, None, *NO_GATE, 0, "float32"),
    ],
    ids=["weight_grad", "attr_grad"],
)
def test_indices_may_be_rewritten_during_a_call(call):
    x, index, done = torch.ones(50_000, 4), torch.zeros(50_000).long(), threading.Event()

    def rewrite():
        while not done.is_set():
            for value in (2**40, 7, 0):
                index[-1000:] = value

    writer = threading.Thread(target=rewrite)
    writer.start()
    try:
        for _ in range(50):
            with contextlib.suppress(IndexError):
                assert call(x, index).eq(1).all()
    finally:
        done.set()
        writer.join()
    assert call(x, index).eq(1).all()
