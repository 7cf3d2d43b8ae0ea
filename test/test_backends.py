"""The kernels where a plain run does not reach: other instruction sets, and Triton."""

import contextlib
import random
from types import SimpleNamespace

import pytest
import torch
from packaging.version import Version
from samples import CAPABILITIES, ptx_of, random_edges, route_cpu_tensors_to_triton, run_python

import fused_ops
from fused_ops.graph import followed

triton = pytest.importorskip("triton")
from triton_ops import aggregate, col_sum, launch  # noqa: E402

KERNEL_TESTS = "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", "-m"
# The test files that run in Triton's interpreter, which is slow, and their hypothesis budgets.
INTERPRETED_EXAMPLES = {
    "aggregate": 2,
    "batch_norm": 2,
    "col_sum": 2,
    "gin_layer": 4,
    "loader_gather": 8,
    "lookup": 2,
    "pool": 2,
    "reductions": 2,
    "sharing": 2,
    "sort_edges": 2,
}


@pytest.mark.skipif(
    Version(triton.__version__) < Version("3.7"), reason="older interpreters fail with new NumPy"
)
@pytest.mark.parametrize("stem", INTERPRETED_EXAMPLES)
def test_triton_kernels_in_the_interpreter(stem):
    selection = "kernel and not big and not cuda", f"test/test_{stem}.py"
    examples = str(INTERPRETED_EXAMPLES[stem])
    run_python(*KERNEL_TESTS, *selection, TRITON_INTERPRET="1", FUSED_OPS_TEST_EXAMPLES=examples)


@pytest.mark.parametrize("capability", CAPABILITIES[1:])
def test_each_lower_instruction_set(capability):
    forced = {"FUSED_OPS_CPU_CAPABILITY": capability, "FUSED_OPS_TEST_EXAMPLES": "8"}
    printed = run_python("import fused_ops; print(fused_ops.cpu_capability())", **forced).stdout
    assert printed.strip() == capability
    run_python(*KERNEL_TESTS, "kernel and not cuda", **forced)


# Only products in 16 bits take a subnormal number for zero, and only AMX asks Linux for tiles.
WHICH_PRODUCTS = """
    import ctypes, torch, fused_ops
    x, one = torch.tensor([[2.0**-130]]).bfloat16(), torch.ones(1, 1)
    out = fused_ops.gin_layer(x, torch.zeros(2, 0).long(), one, None, one, None)
    ARCH_PRCTL, GET_PERMISSIONS, TILE_DATA, granted = 158, 0x1022, 18, ctypes.c_ulong()
    ctypes.CDLL(None).syscall(ARCH_PRCTL, GET_PERMISSIONS, ctypes.byref(granted))
    print("fma" if out.item() else "amx" if granted.value >> TILE_DATA & 1 else "avx512_bf16")
"""


@pytest.mark.parametrize(
    ("products", "feature"), [("amx", "amx_bf16"), ("avx512_bf16",) * 2, ("fma", "avx512_f")]
)
def test_each_way_to_multiply_bfloat16(products, feature):
    if CAPABILITIES[0] != "avx512" or not torch.cpu.get_capabilities().get(feature):
        pytest.skip(f"needs {feature}")
    forced = {"FUSED_OPS_CPU_BFLOAT16": products}
    assert run_python(WHICH_PRODUCTS, **forced).stdout.strip() == products
    selection = "not cuda", "-k", "bfloat16 or accurate", "test/test_gin_layer.py"
    run_python(*KERNEL_TESTS, *selection, **forced)


@pytest.mark.parametrize("architecture", [80, 90])
def test_every_kernel_compiles(architecture, launches):
    x, attr = (torch.ones(rows, 64, dtype=torch.bfloat16).requires_grad_() for rows in (9, 90))
    weight, edges = torch.ones(90).requires_grad_(), random_edges(9, 9, 90)
    with route_cpu_tensors_to_triton():
        out = fused_ops.gine_aggregate(x, edges, attr)
        out = fused_ops.gin_aggregate(out, edges, edge_weight=weight)
        out.backward(out.detach())
        fused_ops.col_sum(torch.ones(9000, 3))
        for dtype in (torch.bfloat16, torch.float32):
            square = torch.ones(64, 64, dtype=dtype)
            fused_ops.gin_layer(square[:9], edges, square, square[0], square, None)
        followed(fused_ops.Graph(edges, 9).prepare_backward(), edges, in_place=True)
    names = {kernel.jit.__name__ for kernel, _ in launches}
    assert names == {
        "radix_sort",
        "sum_runs",
        "sum_pieces",
        "sum_long_rows",
        "layer_tiles",
        "_sum_chunks",
        "_row_dot",
        "_edge_gate",
    }
    for kernel, key in launches:
        ptx = ptx_of(kernel, key, architecture)
        assert "wgmma" not in ptx  # see Plan in triton_ops/gin_layer.py
        if kernel.jit.__name__ in ("sum_runs", "sum_long_rows", "layer_tiles"):
            assert "ld.global.v4.b32" in ptx


def test_a_thousand_shapes_need_few_kernels(launches):
    generator, counts = random.Random(0), []
    for _ in range(2):
        for _ in range(1000):
            elements = 2 ** generator.uniform(0, 28)
            cols = int(elements ** generator.random())
            x = torch.empty(int(elements / cols), cols, device="meta")
            col_sum.col_sum(x, generator.choice([None, None, 1000]), x.new_empty(cols))
        counts.append(len(launches))
    assert counts[1] <= 64, counts


def test_rows_of_two_to_the_31_elements_get_64_bit_offsets(launches):
    x = torch.empty(2, 2**31 + 64, dtype=torch.bfloat16, device="meta")
    csr = x.new_empty(5, dtype=torch.int32)
    aggregate.aggregate(x, csr, torch.empty_like(x), 1, 0.0, None, None, "sum")
    assert [key.wide for _, key in launches] == [True, True]


def test_what_a_launch_hands_to_the_driver(monkeypatch):
    @launch.Kernel
    def kernel(matrix, absent, several, count, BLOCK: triton.language.constexpr):
        pass

    def compile_(key):
        run = lambda *arguments: calls.append(arguments)  # noqa: E731
        return SimpleNamespace(function=64 if key.wide else 32, packed_metadata="metadata", run=run)

    calls, driver = [], SimpleNamespace(get_current_stream=lambda _: "stream")
    monkeypatch.setattr(kernel, "compile", compile_)
    monkeypatch.setattr(launch, "driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    x, y = torch.ones(2, 4), torch.ones(3)
    layouts = launch.Layout(x.dtype, strides=(8, 4, 1)), None, launch.Layout(y.dtype, tensors=2)
    ready = launch.Launch(kernel, layouts, BLOCK=4)
    for count in (5, 2**31, 6):
        ready(7, (count,), x, None, (x, y))
    operands = (x.data_ptr(), 8, 4, 1), None, (x.data_ptr(), y.data_ptr())
    assert calls == [
        (7, 1, 1, "stream", bits, "metadata", None, None, None, *operands, count, None)
        for bits, count in [(32, 5), (64, 2**31), (32, 6)]
    ]
    assert len(kernel.binaries) == 2


def test_a_misspelt_instruction_set_is_refused():
    done = run_python("import fused_ops", check=False, FUSED_OPS_CPU_CAPABILITY="sse")
    assert "must be avx512, avx2 or baseline, got 'sse'" in done.stderr
    done = run_python(WHICH_PRODUCTS, check=False, FUSED_OPS_CPU_BFLOAT16="0")
    assert "must be amx, avx512_bf16 or fma, got '0'" in done.stderr
