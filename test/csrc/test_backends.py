"""The kernels where a plain run does not reach: other instruction sets, and Triton."""

import pytest
import torch
from packaging.version import Version
from samples import CAPABILITIES, run_python

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.slow

KERNEL_TESTS = "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", "-m"
# The test files that run in Triton's interpreter, which is slow, and their hypothesis budgets.
INTERPRETED_EXAMPLES = {
    "ops/test_aggregate.py": 2,
    "ops/test_attention.py": 1,
    "ops/test_batch_norm.py": 2,
    "ops/test_col_sum.py": 2,
    "ops/test_gin_layer.py": 4,
    "ops/test_gather_batch.py": 3,
    "ops/test_gather_segments.py": 8,
    "ops/test_lookup.py": 2,
    "ops/test_pool.py": 2,
    "ops/test_reductions.py": 2,
    "graph/test_sharing.py": 2,
    "ops/test_sort_edges.py": 2,
}


@pytest.mark.skipif(
    Version(triton.__version__) < Version("3.7"), reason="older interpreters fail with new NumPy"
)
@pytest.mark.parametrize("file", INTERPRETED_EXAMPLES)
def test_triton_kernels_in_the_interpreter(file):
    selection = "kernel and not big and not cuda", f"test/{file}"
    examples = str(INTERPRETED_EXAMPLES[file])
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
    selection = "not cuda", "-k", "bfloat16 or accurate", "test/ops/test_gin_layer.py"
    run_python(*KERNEL_TESTS, *selection, **forced)


def test_a_misspelt_instruction_set_is_refused():
    done = run_python("import fused_ops", check=False, FUSED_OPS_CPU_CAPABILITY="sse")
    assert "must be avx512, avx2 or baseline, got 'sse'" in done.stderr
    done = run_python(WHICH_PRODUCTS, check=False, FUSED_OPS_CPU_BFLOAT16="0")
    assert "must be amx, avx512_bf16 or fma, got '0'" in done.stderr
