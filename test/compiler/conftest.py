import pytest

from fused_ops.compiler import rewrite


@pytest.fixture
def any_size(monkeypatch):
    """Lets small graphs be fused."""
    monkeypatch.setattr(rewrite, "_WORTH_SORTING", {"cpu": (2, 0), "cuda": (2, 0)})
