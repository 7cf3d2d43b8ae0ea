"""The backend of `torch.compile(model, backend="fused_ops")`.

`explain` reports what was fused and what was left alone. So does the logger "fused_ops.compiler",
at level INFO, when a graph is compiled.
"""

import contextlib
import contextvars
import logging
from collections.abc import Callable, Iterator

from torch import fx

from fused_ops._torch.inductor import Inputs, compile_with_pass
from fused_ops.compiler import rewrite
from fused_ops.compiler.negative_indices import refuse_negative_indices
from fused_ops.compiler.rewrite import Decision

__all__ = ["backend"]

_log = logging.getLogger(__name__)
_report: contextvars.ContextVar[list[Decision] | None] = contextvars.ContextVar(
    "report", default=None
)


def backend(
    module: fx.GraphModule,
    example_inputs: Inputs,
    *,
    mode: str | None = None,
    options: dict[str, object] | None = None,
) -> Callable[..., object]:
    """Compiles with Inductor, after fusing neighbour sums and column sums into our operators."""
    decisions: list[Decision] = []
    refuse_negative_indices(module)
    compiled = compile_with_pass(
        module,
        example_inputs,
        mode,
        options,
        lambda graph: decisions.extend(rewrite.rewrite(graph)),
    )
    for name, operator, reason in decisions:
        _log.info("left %s alone: %s" if reason else "fused %s as %s", name, reason or operator)

    def run(*inputs: object) -> object:
        if (report := _report.get()) is not None:
            report += decisions
        return compiled(*inputs)

    return run


@contextlib.contextmanager
def reporting() -> Iterator[list[Decision]]:
    """Collects the decisions behind each graph of ours that runs."""
    decisions: list[Decision] = []
    token = _report.set(decisions)
    try:
        yield decisions
    finally:
        _report.reset(token)
