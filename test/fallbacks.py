"""Notices a fallback, which would pass any comparison with stock code.

A patched layer falls back to the stock code, and something captured to running its own Python.
"""

import contextlib

import pytest
import torch

_reasons = []  # of the fallbacks that no test has expected yet, in any thread


@torch.compiler.assume_constant_result  # so that Dynamo runs it while tracing
def _note(reason):
    _reasons.append(reason)


@contextlib.contextmanager
def forbidden():
    """Fails if anything falls back outside `expect_fallback`. Every test runs under this."""
    from fused_ops.pyg import layers, propagate
    from fused_ops.replay import replayer
    from fused_ops.replay.guard import trusted

    def record(layer, path, reason, *message, original=propagate.record):
        if path == "stock":
            _note(reason)
        original(layer, path, reason, *message)

    def count_eager(self, reason, original=replayer.Replayer._count_eager):
        if not self._is_part and reason not in (replayer._OBSERVED, str(replayer._ON_THE_CPU)):
            _note(reason)
        original(self, reason)

    _reasons.clear()
    trusted.CONSTANT_FUNCTIONS.add(record.__code__)  # or `capture` would take it for the user's
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(propagate, "record", record)
        patch.setattr(layers, "record", record)
        patch.setattr(replayer.Replayer, "_count_eager", count_eager)
        yield
    assert not _reasons, (
        f"there was a fallback, because {_reasons[0]}; "
        "if it should, say so with fallbacks.expect_fallback"
    )


@contextlib.contextmanager
def expect_fallback(when=True):
    """A context or decorator in which something must fall back, if `when` holds."""
    earlier = len(_reasons)
    yield
    if when:
        assert _reasons[earlier:], "nothing fell back"
        del _reasons[earlier:]


@contextlib.contextmanager
def any_fallback():
    """A context for a test that asserts for itself which ways the calls went."""
    earlier = len(_reasons)
    yield
    del _reasons[earlier:]
