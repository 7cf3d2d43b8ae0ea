"""Seeds, hypothesis budgets, and the devices that a test runs on."""

import os
import re
import sys

import fallbacks
import pytest
import torch
from hypothesis import HealthCheck, settings
from samples import INTERPRETED
from stand_in_gpu import interpreter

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
    sharing._compares_on_host = lambda _: False
    with interpreter():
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
    if "torch_geometric.nn" not in sys.modules:
        return (yield)
    with fallbacks.forbidden():
        return (yield)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("big") and INTERPRETED:
        pytest.skip("too large for Triton's interpreter")
