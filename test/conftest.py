"""Seeds, hypothesis budgets, and the devices that a test runs on."""

import os

import pytest
import torch
from hypothesis import HealthCheck, settings
from samples import INTERPRETED

import fused_ops  # noqa: F401 (registers the operators)

settings.register_profile(
    "seeded",
    max_examples=int(os.environ.get("FUSED_OPS_TEST_EXAMPLES", 40)),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

if INTERPRETED:
    import interpreter  # noqa: F401


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("big") and INTERPRETED:
        pytest.skip("too large for Triton's interpreter")
