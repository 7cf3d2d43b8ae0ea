"""Seeds, hypothesis budgets, and the devices that a test runs on."""

import dataclasses
import importlib
import inspect
import os
import pkgutil
import re
import sys

import fallbacks
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings
from samples import INTERPRETED, route_cpu_tensors_to_triton

from fused_ops.graph import sharing

settings.register_profile(
    "seeded",
    max_examples=int(os.environ.get("FUSED_OPS_TEST_EXAMPLES", 25)),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=INTERPRETED)
def _interpreter():
    """Sends CPU tensors down the GPU's path, through Triton's interpreter."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, interpreter_builder

    def sort(values):  # the interpreter takes seconds to step through Triton's sorting network
        return tl.tensor(
            TensorHandle(np.sort(values.handle.data), values.handle.dtype), values.type
        )

    def compare(self, lhs, rhs, op, original=InterpreterBuilder.binary_op):
        """Triton 3.9 gives the result of a comparison the type of its operands."""
        result = original(self, lhs, rhs, op)
        return TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result

    def dot(self, a, b, *rest, original=InterpreterBuilder.create_dot):
        """It would multiply the bits of bfloat16 as integers."""
        if a.dtype.is_bf16():
            a, b = (self.cast_impl(it, tl.float32) for it in (a, b))
        return original(self, a, b, *rest)

    InterpreterBuilder.create_dot = dot
    tl.sort, InterpreterBuilder.binary_op = sort, compare
    options = {"debug": True, "sanitize_overflow": False}  # as launch.py compiles
    interpreter_builder.options = dataclasses.replace(interpreter_builder.options, **options)
    sharing._compares_on_host = lambda _: False
    with route_cpu_tensors_to_triton():
        yield


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def replaying(device):
    from replay_samples import replaying_on  # imports PyG, which not every torch can

    with replaying_on(device):
        yield


@pytest.fixture
def architecture():
    return 90


@pytest.fixture
def launches(monkeypatch, architecture):
    """The kernels and keys that would be launched on such a GPU. None of them runs."""
    pytest.importorskip("triton")
    import triton_ops
    from triton_ops.launch import Gpu, Launch

    recorded, gpu = set(), Gpu(132, 50 << 20, overlaps_launches=architecture >= 90)

    def record(it, programs, scalars, *tensors):
        recorded.add((it.kernel, it.key(scalars)))

    monkeypatch.setattr(Launch, "__call__", record)
    for found in pkgutil.iter_modules(triton_ops.__path__, "triton_ops."):
        module = importlib.import_module(found.name)
        for name, value in [*vars(module).items()]:
            if name == "describe":
                monkeypatch.setattr(module, name, lambda _: gpu)
            elif name.startswith(("_describe", "_prepare")):  # their caches would keep this GPU
                monkeypatch.setattr(module, name, inspect.unwrap(value))
    return recorded


# Torch 2.16 dropped TorchScript, and PyG 2.8 cannot be imported without it.
if not hasattr(torch.jit, "script"):

    def _needs_torchscript(report):
        text = str(report.longrepr) if report.failed else ""
        if re.search(
            r"torch.jit' has no attribute|needs torch.jit.script|_geometric.*partially", text
        ):
            report.outcome, report.longrepr = "skipped", (report.fspath, 0, "needs TorchScript")
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report():
        return _needs_torchscript((yield))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport():
        return _needs_torchscript((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A patched layer that runs the stock code fails its test, unless the test expects that."""
    if "torch_geometric.nn" not in sys.modules or item.path.name.startswith("test_capture"):
        return (yield)
    with fallbacks.forbidden():
        return (yield)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("big") and INTERPRETED:
        pytest.skip("too large for Triton's interpreter")
