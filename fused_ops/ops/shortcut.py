"""`aggregate` in its commonest form, for a GPU that is waiting on the host.

On a small graph the way through the dispatcher and the general derivatives takes longer than the
kernels do. This launches the same kernels directly, and so gives the same bits. It is taken only
where `_torch.nothing_intercepts()`, and still appears in profiles.
"""

from typing import Any

import torch
from torch import Tensor

from fused_ops import _torch
from fused_ops._checks import FLOATS, TYPE_NAMES
from fused_ops._library import triton_module
from fused_ops.graph import Edges
from fused_ops.ops._register import Unsaved, accumulator
from fused_ops.ops.aggregate import Aggregate


def fits(x: Any, eps: Any) -> bool:
    return (
        _torch.is_plain_cuda(x)
        and _torch.is_plain_cuda(eps)
        and (x.dim(), eps.shape, eps.get_device()) == (2, (1,), x.get_device())
        and x.dtype in FLOATS
        and eps.dtype in FLOATS
        and x.numel() > 0
    )


def aggregate(x: Tensor, eps: Tensor, edges: Edges, dtype: torch.dtype) -> Tensor:
    """`(1 + eps) * x` plus the sums of neighbours, for operands that fit.

    The edges have been checked, and hold `csr_t` if x needs a gradient.
    """
    if (x.requires_grad or eps.requires_grad) and torch.is_grad_enabled():
        return Shortcut.apply(x, eps, edges, dtype)
    return _launch(x, eps, edges.csr, edges.edge_index, dtype)


def _launch(x: Tensor, eps: Tensor, csr: Tensor, edge_index: Tensor, dtype: torch.dtype) -> Tensor:
    with _torch.profiled("fused_ops::aggregate"):
        return triton_module("aggregate").aggregate_plainly(x, csr, edge_index.shape[1], eps, dtype)


def _eps_gradient(grad: Tensor, x: Tensor) -> Tensor:
    dots = x.new_empty(x.shape[0], dtype=accumulator(grad.dtype, x.dtype))
    total = dots.new_empty(1)
    with _torch.profiled("fused_ops::row_dot"):
        triton_module("row_dot").row_dot(grad, x, None, None, dots)
    with _torch.profiled("fused_ops::col_sum"):
        triton_module("col_sum").col_sum(dots, None, total[0])
    return total


class Shortcut(_torch.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: Tensor, edges: Edges, dtype: torch.dtype) -> Tensor:
        # What the operator saves, in its order: checkpointing may recompute by the other way.
        for_x = (edges.edge_index, eps) if x.requires_grad else (None, None)
        ctx.save_for_backward(x if eps.requires_grad else None, *for_x)
        ctx.rest = edges.csr_t, edges.transposed, x.dtype, eps.dtype
        ctx.set_materialize_grads(False)
        return _launch(x, eps, edges.csr, edges.edge_index, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        x, edge_index, eps = ctx.saved_tensors
        csr_t, transposed, x_dtype, eps_dtype = ctx.rest
        x_grad = eps_grad = None
        if (
            not torch.is_grad_enabled()
            and _torch.nothing_intercepts()
            and _torch.is_plain_cuda(grad)
            and (x is None or _torch.is_plain_cuda(x))  # a saved-tensor hook may return anything
            and (eps is None or _torch.is_plain_cuda(eps))
        ):
            if eps is not None:
                x_grad = _launch(grad, eps, csr_t, edge_index, x_dtype)
            if x is not None:
                eps_grad = _eps_gradient(grad, x).to(eps_dtype)
            return x_grad, eps_grad, None, None

        wanted = {name for name, saved in (("x", eps), ("eps", x)) if saved is not None}
        own = Unsaved(grad.shape, x_dtype) if x is None else x
        eps = Unsaved(torch.Size([1]), eps_dtype) if eps is None else eps
        edges = edge_index, None, csr_t, grad.shape[0], transposed
        arguments: Any = own, *edges, TYPE_NAMES[grad.dtype], 0.0, eps
        grads = Aggregate(*arguments).gradients(wanted, grad)
        return grads.get("x"), grads.get("eps"), None, None
