"""Notices when a patched layer runs the stock code, which would pass any comparison with it."""

import contextlib

import pytest
import torch

_reasons = []  # of the fallbacks that no test has expected yet, in any thread


@torch.compiler.assume_constant_result  # so that Dynamo runs it while tracing
def _note(reason):
    _reasons.append(reason)


@contextlib.contextmanager
def forbidden():
    """Fails if a layer falls back outside `expect_fallback`. Every test runs under this."""
    from fused_ops.pyg import propagate

    def record(layer, path, reason, *message, original=propagate.record):
        if path == "stock":
            _note(reason)
        original(layer, path, reason, *message)

    _reasons.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(propagate, "record", record)
        yield
    assert not _reasons, (
        f"a patched layer ran the stock code, because {_reasons[0]}; "
        "if it should, say so with fallbacks.expect_fallback"
    )


@contextlib.contextmanager
def expect_fallback(when=True):
    """A context or decorator in which a patched layer must fall back, if `when` holds."""
    earlier = len(_reasons)
    yield
    if when:
        assert _reasons[earlier:], "no patched layer ran the stock code"
        del _reasons[earlier:]
