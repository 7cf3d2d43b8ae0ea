"""The backend of `torch.compile(model, backend="fused_ops")`.

The logger "fused_ops.compiler" reports, at level INFO, what was fused and what was left alone.
"""

from pathlib import Path
from typing import Any

from torch import fx

from fused_ops._torch.inductor import compile_with_pass
from fused_ops.compiler import rewrite
from fused_ops.ops import aggregate

__all__ = ["backend"]

_SOURCES = [*sorted(map(str, Path(__file__).parent.glob("*.py"))), aggregate.__file__]


def backend(
    module: fx.GraphModule,
    example_inputs: list[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Any:
    """Inductor, with neighbour sums and column sums replaced by the fused operators."""
    return compile_with_pass(module, example_inputs, mode, options, rewrite.rewrite, _SOURCES)
