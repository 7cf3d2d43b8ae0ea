"""The C++ launcher and the binaries that it asks for, with a stand-in for the driver."""

import random
import re
import subprocess
import textwrap
import threading

import pytest
import torch
from expecttest import assert_expected_inline
from samples import ROOT, random_edges, run_python
from stand_in_gpu import COOPERATIVE, OVERLAPPING, TOO_LARGE, driver, recorded_launches

import fused_ops
from fused_ops.graph import refreshed

triton = pytest.importorskip("triton")
from triton_ops import binaries  # noqa: E402

ops = torch.ops.fused_ops
# The most shared memory that a program can have, in KB.
SHARED_MEMORY = {80: 163, 86: 99, 89: 99, 90: 227, 120: 99}


def aggregations():
    x, attr = (torch.ones(rows, 64, dtype=torch.bfloat16).requires_grad_() for rows in (9, 90))
    weight, edges = torch.ones(90).requires_grad_(), random_edges(9, 9, 90)
    graph = refreshed(fused_ops.Graph(edges, 9).prepare_backward(), edges, in_place=True)
    refreshed(graph, edges, in_place=False)
    out = fused_ops.gine_aggregate(x, graph, attr, edge_weight=weight, reduce="min")
    out.backward(out.detach())
    fused_ops.gin_aggregate(torch.ones(9, 64), graph)
    for features in (x, x.detach()):
        out = fused_ops.gine_aggregate(features, graph, attr)
        out.backward(out.detach())


def sorts():
    for count in (20_000, 70_000):
        edges = random_edges(9, 9, count)
        refreshed(fused_ops.Graph(edges, 9).prepare_backward(), edges, in_place=True)
    fused_ops.Graph(random_edges(9, 9, 2**21), 9)  # which torch sorts


def layers():
    edges = random_edges(9, 9, 90)
    csr = ops.sort_edges(edges, 9, 9, False, False, False)
    for dtype in ("bfloat16", "float32"):
        square = torch.ones(64, 64, dtype=getattr(torch, dtype))
        linears = [square, square[0], None, None] * 2
        ops.gin_layer(
            square[:9], edges, csr, 9, False, dtype, 0.0, None, None, False, *linears, True
        )


def columns():
    for dtype in (torch.bfloat16, torch.float32):
        tables = [torch.ones(size, 64, dtype=dtype, requires_grad=True) for size in (119, 2)]
        out = fused_ops.lookup(torch.zeros(1000, 2).long(), tables)
        if dtype == torch.float32:
            out = fused_ops.batch_norm(out, *torch.ones(4, 64), training=True, relu=True)
        out.backward(out.detach())


def batches():
    x, batch = torch.ones(300_000, 8).requires_grad_(), torch.zeros(300_000).long()
    out, _ = ops.pool(x, batch, 6, "max", batch[:1])
    out.backward(out.detach())
    ops.gather_segments(batch, 0, batch[:2], batch[:2], batch[:2], 5)
    ops.copy_into_padded([batch], [batch[:9]], [batch[0]], [9])
    ops.gather_batch(batch, [], *map(torch.tensor, ([[0], [2]], [1, 0, 0, 0], [0])), None)


def attention():
    graph = fused_ops.Graph(random_edges(9, 9, 90), 9)
    x, att = (torch.ones(rows, 4, 32, requires_grad=True) for rows in (9, 1))
    scores = fused_ops.gatv2_scores(x.bfloat16(), graph, att) + fused_ops.dot_scores(x, x, graph)
    fused_ops.edge_softmax(scores, graph).backward(scores.detach())
    sum(ops.head_terms(x, att, att)).sum().backward()


WORKLOADS = aggregations, sorts, attention, layers, columns, batches


def test_the_workloads_launch_every_kernel():
    with recorded_launches() as launches:
        for workload in WORKLOADS:
            workload()
    plans = "".join(path.read_text() for path in ROOT.glob("csrc/gpu/*.cpp"))
    modules = "|".join(path.stem for path in ROOT.glob("triton_ops/*.py"))
    named = set(re.findall(rf'"((?:{modules})\.\w\w+)"', plans))
    assert {launch.line.split()[0] for launch in launches} == named


def spilled_bytes(compiled, architecture, folder):
    (source := folder / "kernel.ptx").write_text(compiled.asm["ptx"])
    target = re.search(r"\.target (\w+)", compiled.asm["ptx"])[1]
    ptxas = triton.backends.nvidia.compiler.get_ptxas(architecture).path
    command = ptxas, "-v", f"--gpu-name={target}", "--fmad=false", source, "-o", folder / "cubin"
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("architecture", SHARED_MEMORY)
@pytest.mark.slow
def test_every_kernel_fits_every_supported_gpu(architecture, workload, tmp_path):
    with recorded_launches(architecture, compiles=True) as launches:
        workload()
    spills = {}
    for line, name in {launch.line: launch.name for launch in launches}.items():
        compiled = binaries.compile_request(binaries.parse(line))
        ptx = compiled.asm["ptx"]
        assert f".target sm_{architecture}" in ptx
        assert compiled.metadata.shared <= SHARED_MEMORY[architecture] << 10, line
        assert not re.search(r"(atom|red)\..*f(16|32|64)", ptx), line  # whose order would vary
        assert name != "layer_tiles" or "wgmma" not in ptx  # see Plan in csrc/gpu/gin_layer.cpp
        assert "VEC=" not in line or re.search(r"(ld|st)\.global\S*\.v[24]", ptx), line
        # With Triton 3.6, the sort spills two registers however many it is given.
        allowed = 8 if name == "radix_sort" and triton.__version__.startswith("3.6") else 0
        if (spilled := spilled_bytes(compiled, architecture, tmp_path)) > allowed:
            spills[line] = spilled
    assert not spills


def test_what_a_launch_hands_to_the_driver():
    x = torch.ones(40, 512)
    with recorded_launches() as launches:
        out = fused_ops.col_sum(x)
    (launch,) = launches
    assert_expected_inline(
        textwrap.fill(launch.line, 80),
        """\
col_sum.sum_chunks VEC=4 ( *fp32:16 i i i ) ( *fp32:16 i i i ) i i i i i i
DENSE_AXIS=1 ROWS=4 COLS=128 DEPTH=8 DOUBLE=False RELEASE=False OVERLAP=True
num_warps=4 maxnreg=64 bits=32 sm=90""",
    )
    source, result = [x.data_ptr(), 0, 128, 1], [out.data_ptr(), 0, 0, 1]
    assert launch[1:] == (4, OVERLAPPING, [*source, *result, 40, 40, 512, 1, 0, 0], 77)


def test_only_a_gpu_that_can_is_asked_to_overlap_launches():
    with recorded_launches(89) as launches:
        fused_ops.col_sum(torch.ones(40, 512))
    assert launches[0].attribute is None
    assert "OVERLAP=False" in launches[0].line


def test_a_thousand_shapes_need_few_kernels():
    generator, memory = random.Random(0), torch.empty(2**28)
    with recorded_launches() as launches:
        for _ in range(2000):
            elements = 2 ** generator.uniform(0, 28)
            cols = int(elements ** generator.random())
            x = memory.as_strided((int(elements / cols), cols), (cols, 1))
            fused_ops.col_sum(x, generator.choice([None, None, 1000]))
    assert len({launch.line for launch in launches}) <= 64


def test_offsets_of_two_to_the_31_get_64_bit_integers():
    x = torch.empty(2**31 + 64, dtype=torch.uint8)
    with recorded_launches(compiles=True) as launches:
        for size in (5, len(x)):
            ops.gather_segments(x[:size], 0, *torch.zeros(2, 1).long(), None, 5)
    assert ["bits=64" in launch.line for launch in launches] == [False, True]
    assert len(x) in launches[1].values


def test_the_sort_fits_itself_to_a_part_of_the_gpu():
    tried = []

    def run(launch):
        assert launch.attribute == COOPERATIVE
        tried.append(launch.programs)
        return TOO_LARGE if launch.programs > 300 else 0

    with driver(run):
        for _ in range(2):
            ops.sort_edges(random_edges(9, 9, 9000), 900_000, 9, False, False, False)
    assert tried == [528, 264, 264]


def test_threads_may_ask_for_a_kernel_at_once():
    with recorded_launches() as launches:
        workers = [
            threading.Thread(target=fused_ops.col_sum, args=[torch.ones(9, 9)]) for _ in range(8)
        ]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
    assert len(launches) == 8
    assert len({launch.line for launch in launches}) == 1


def test_failures_keep_their_class_and_cause():
    x = torch.ones(9, 9)
    with driver(lambda _: 1 / 0), pytest.raises(RuntimeError, match="CUDA error: ZeroDivision"):
        fused_ops.col_sum(x)
    with recorded_launches(75, compiles=True), pytest.raises(RuntimeError, match=r"8\.0, .* 7\.5"):
        fused_ops.col_sum(x)
    for call in (fused_ops.col_sum, ops.col_sum):
        with recorded_launches(), pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
            call(x[:1, :1].expand(2, 2**50))


@pytest.mark.parametrize(
    ("old", "new", "changes", "cause"),
    [
        ("\n)\n", ",\n\t.param .u64 more\n)\n", {}, "takes other parameters than we pass"),
        (".param .u32", ".param .u64", {}, "takes other parameters than we pass"),
        (".reqntid ", ".reqntid 1", {}, "wants another arrangement of threads"),
        ("", "", {"global_scratch_size": 128}, "wants scratch memory"),
    ],
)
def test_a_binary_that_we_cannot_launch_is_refused(old, new, changes, cause, monkeypatch):
    def compile_otherwise(request, original=binaries.compile_request):
        compiled = original(request)
        compiled.asm["ptx"] = compiled.asm["ptx"].replace(old, new, 1)
        compiled.metadata = compiled.metadata._replace(**changes)
        return compiled

    monkeypatch.setattr(binaries, "compile_request", compile_otherwise)
    with recorded_launches(compiles=True) as launches, pytest.raises(RuntimeError, match=cause):
        fused_ops.col_sum(torch.ones(40, 512))
    assert not launches


# Loads a saved library with none of our Python, and gives it a driver that counts launches.
WITHOUT_THE_PACKAGE = """
    import ctypes, sys, torch
    torch.ops.load_library({library!r})
    def attribute(to, key):
        to[0] = {{16: 132, 38: 50 << 20, 75: 9, 76: 0}}[key]
        return 0
    status = lambda body, *types: ctypes.CFUNCTYPE(ctypes.c_int, *types)(body)
    succeed, functions = status(lambda: 0), {{
        b"cuDeviceGetAttribute": status(attribute, ctypes.POINTER(ctypes.c_int), ctypes.c_int),
        b"cuModuleLoadData": status(lambda _, elf: print(elf[1:4]) or 0, *[ctypes.c_char_p] * 2),
        b"cuLaunchKernelEx": status(lambda: print("launched") or 0),
    }}
    find = lambda name: ctypes.cast(functions.get(name, succeed), ctypes.c_void_p).value
    resolver = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(find)
    ctypes.CDLL({library!r}).fused_ops_stand_in_for_gpu(resolver)
    torch.ops.fused_ops.col_sum(torch.ones(40, 512))
    assert "triton" not in sys.modules
    torch.ops.fused_ops.col_sum(torch.ones(40, 512, dtype=torch.int16))
"""


def test_saved_kernels_serve_a_process_that_cannot_compile(tmp_path):
    with recorded_launches(compiles=True):
        for rows in (9000, 40):
            fused_ops.col_sum(torch.ones(rows, 512))
    library = fused_ops.save_kernels(tmp_path / "new folder")
    done = run_python(WITHOUT_THE_PACKAGE.format(library=library), check=False)
    assert done.stdout.split() == ["b'ELF'", "launched"]
    assert re.search(r"kernels does not hold it\. .* col_sum.sum_chunks .*\*i16", done.stderr)

    kernels = tmp_path / "new folder/libfused_ops.so.kernels"
    kernels.write_bytes(kernels.read_bytes()[:1000])
    assert (
        "is damaged" in run_python(WITHOUT_THE_PACKAGE.format(library=library), check=False).stderr
    )
