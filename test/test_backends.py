"""The kernels where a plain run does not reach: other instruction sets, and Triton."""

import random

import pytest
import torch
from packaging.version import Version
from samples import CAPABILITIES, random_edges, route_cpu_tensors_to_triton, run_python

import fused_ops
from fused_ops.graph import followed

triton = pytest.importorskip("triton")
from triton.backends.compiler import GPUTarget  # noqa: E402

from triton_ops import aggregate, col_sum, gin_layer, launch, sort_edges  # noqa: E402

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


@pytest.fixture
def launches(monkeypatch):
    """Records what the CUDA kernels would launch on an H100, given CPU tensors."""
    recorded = set()

    def record(it, programs, scalars, *tensors):
        recorded.add((it.kernel, it.key(scalars)))

    monkeypatch.setattr(launch.Launch, "__call__", record)
    caches = (aggregate, "_describe"), (col_sum, "_prepare"), (gin_layer, "_describe")
    for module, cached in caches:
        monkeypatch.setattr(module, cached, getattr(module, cached).__wrapped__)
    pretend(monkeypatch, overlaps_launches=True)
    return recorded


def pretend(monkeypatch, overlaps_launches):
    gpu = launch.Gpu(132, 50 << 20, overlaps_launches)
    for module in (aggregate, col_sum, gin_layer, sort_edges):
        monkeypatch.setattr(module, "describe", lambda _: gpu)


@pytest.mark.parametrize("architecture", [80, 90])
def test_every_kernel_compiles(architecture, launches, monkeypatch):
    pretend(monkeypatch, overlaps_launches=architecture >= 90)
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
        ptx = kernel.compile(key, GPUTarget("cuda", architecture, 32)).asm["ptx"]
        assert f".target sm_{architecture}" in ptx
        assert "wgmma" not in ptx  # see Plan in triton_ops/gin_layer.py
        atomics = [line for line in ptx.splitlines() if "atom." in line or "red." in line]
        assert not [line for line in atomics if ".f32" in line or ".f64" in line or "f16" in line]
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
    assert [key[2] for _, key in launches] == [True, True]


def test_a_misspelt_instruction_set_is_refused():
    done = run_python("import fused_ops", check=False, FUSED_OPS_CPU_CAPABILITY="sse")
    assert "must be avx512, avx2 or baseline, got 'sse'" in done.stderr
    done = run_python(WHICH_PRODUCTS, check=False, FUSED_OPS_CPU_BFLOAT16="0")
    assert "must be amx, avx512_bf16 or fma, got '0'" in done.stderr
