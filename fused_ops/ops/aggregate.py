"""`aggregate`: the one loop behind GIN, GINE and all of their derivatives.

    out[i] = (1 + self_eps + eps) * x_dst[i]
             + sum or mean, over edges e = (j -> i), of weight[e] * gate(e) * relu(x[j] + attr[e])

Absent operands drop out. Without `self_eps` there is no self term; without `x_dst`, x is its own.
gate(e) is 0 where `gate_x[i if gate_by_row else j] + gate_attr[e] <= 0`: the ReLU's derivative.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_ops._checks import (
    TYPE_NAMES,
    check_edge_index,
    check_eps,
    check_features,
    check_limit,
    check_operand,
    check_tensor,
    parse_float_type,
)
from fused_ops._library import triton_module
from fused_ops.graph import Edges
from fused_ops.ops._register import (
    Derivatives,
    accumulator,
    register_batching,
    register_derivatives,
    register_kernels,
)
from fused_ops.ops.sort_edges import check_csr, degrees

_ops = torch.ops.fused_ops
_op = _ops.aggregate.default


class Aggregate(NamedTuple):
    x: Tensor
    edge_index: Tensor
    csr: Tensor
    csr_t: Tensor | None
    num_rows: int
    transposed: bool
    out_type: str
    self_eps: float | None = None
    eps: Tensor | None = None
    x_dst: Tensor | None = None
    mean: bool = False
    weight: Tensor | None = None
    attr: Tensor | None = None
    relu: bool = False
    gate_x: Tensor | None = None
    gate_attr: Tensor | None = None
    gate_by_row: bool = False

    @property
    def out_dtype(self) -> torch.dtype:
        return parse_float_type(self.out_type)

    def run(self) -> Tensor:
        return _call(*self)

    def gradients(self, wanted: set[str], grad: Tensor) -> Derivatives:
        return _backward(self, wanted, grad)


def _needs_ids(a: Aggregate) -> bool:
    return a.weight is not None or a.attr is not None or a.gate_attr is not None


def check_aggregate(a: Aggregate) -> None:
    x = a.x
    check_features("x", x)
    check_edge_index(a.edge_index, x.device)
    check_tensor("csr", a.csr, x.device)
    (num_cols, width), num_edges = x.shape[-2:], a.edge_index.shape[1]
    check_limit(a.num_rows, "nodes")
    check_limit(num_cols, "nodes")
    check_limit(num_edges, "edges")
    check_csr(a.csr, a.num_rows, num_cols, num_edges, _needs_ids(a))
    if a.self_eps is None:
        if a.eps is not None or a.x_dst is not None:
            raise ValueError("eps and x_dst need self_eps")
    elif a.x_dst is None and a.num_rows != num_cols:
        raise ValueError("x must have one row per target to be its own x_dst")
    if a.eps is not None:
        check_eps(a.eps, x)
    if a.weight is not None and (a.attr is not None or a.gate_attr is not None):
        raise ValueError("weight cannot be combined with edge features")
    if a.relu and (a.attr is None or a.gate_attr is not None):
        raise ValueError("relu needs attr and no gate")
    if (a.gate_x is None) != (a.gate_attr is None):
        raise ValueError("gate_x and gate_attr go together")
    check_operand("x_dst", a.x_dst, x, (a.num_rows, width))
    if not _needs_ids(a):
        return
    check_operand("weight", a.weight, x, (num_edges,))
    check_operand("attr", a.attr, x, (num_edges, width))
    check_operand("gate_attr", a.gate_attr, x, (num_edges, width))
    check_operand("gate_x", a.gate_x, x, (a.num_rows if a.gate_by_row else num_cols, width))


def _allocate(a: Aggregate) -> Tensor:
    check_aggregate(a)
    *leading, _, width = a.x.shape
    # By keyword: torch first tries a positional tuple as an integer, which doubles the time.
    return a.x.new_empty(size=(*leading, a.num_rows, width), dtype=a.out_dtype)


def _launch(a: Aggregate, out: Tensor) -> None:
    x, edge_index, csr, _, _, _, _, *options = a
    triton_module("aggregate").aggregate(x, csr, out, edge_index.shape[1], *options)


def _gate(a: Aggregate) -> dict[str, Any]:
    """The gate that derivatives pass through. Its own derivative is zero."""
    x, attr, by_row = (a.x, a.attr, False) if a.relu else (a.gate_x, a.gate_attr, a.gate_by_row)
    if x is None or attr is None:
        return {"gate_x": None, "gate_attr": None, "gate_by_row": False}
    return {"gate_x": x.detach(), "gate_attr": attr.detach(), "gate_by_row": by_row}


def _own(a: Aggregate) -> Tensor:
    return a.x if a.x_dst is None else a.x_dst


def zero_features(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Node features for an aggregation of edge features alone: one row of zeros, broadcast."""
    return like.new_zeros(shape[-1]).expand(shape)


def _saved(a: Aggregate, wanted: set[str]) -> list[str]:
    names = []
    if wanted & {"x", "attr", "weight"}:
        names += ["edge_index", "csr"] if a.mean else ["edge_index"]
    if wanted & {"x", "attr"}:
        names += ["x", "attr"] if a.relu else ["gate_x", "gate_attr"]
    if "x" in wanted:
        names += ["csr_t", "weight"]
    if "x_dst" in wanted or ("x" in wanted and a.x_dst is None):
        names.append("eps")
    if "weight" in wanted or ("eps" in wanted and a.x_dst is None):
        names.append("x")
    if "eps" in wanted:
        names.append("x_dst")
    return names


def _backward(a: Aggregate, wanted: set[str], grad: Tensor) -> Derivatives:
    grads = {}
    exact = accumulator(grad.dtype, a.x.dtype)
    if "eps" in wanted and a.eps is not None:
        dots = _ops.row_dot(grad, _own(a), None, None)
        grads["eps"] = _ops.col_sum(dots.reshape(-1)).reshape(a.eps.shape).to(a.eps.dtype)
    if "x_dst" in wanted and a.x_dst is not None:
        scale = grad.new_ones((), dtype=exact) + (a.self_eps or 0.0)
        if a.eps is not None:
            scale = scale + a.eps.reshape(()).to(exact)
        grads["x_dst"] = (grad.to(exact) * scale).to(a.x_dst.dtype)
    if not wanted & {"x", "attr", "weight"}:
        return grads

    shared = grad  # what each edge into a row receives
    if a.mean:
        shared = grad / degrees(a.csr, a.num_rows).clamp(min=1).to(exact).unsqueeze(-1)
    if "x" in wanted:
        grads["x"] = _transposed(a, shared, grad).run()
    if wanted & {"attr", "weight"}:
        rows, cols = a.edge_index[0 if a.transposed else 1], a.edge_index[1 if a.transposed else 0]
    if "weight" in wanted and a.weight is not None:
        dots = _ops.row_dot(shared, a.x, rows, cols)
        if dots.dim() > len(a.weight.shape):
            dots = _ops.col_sum(dots.reshape(math.prod(dots.shape[:-1]), dots.shape[-1]))
        grads["weight"] = dots.to(a.weight.dtype)
    if "attr" in wanted and a.attr is not None:
        gate_x, gate_attr, by_row = _gate(a).values()
        gate_index = None if gate_x is None else rows if by_row else cols
        summed_dims = grad.dim() - len(a.attr.shape)
        grads["attr"] = _ops.edge_gate(
            shared, rows, gate_x, gate_index, gate_attr, summed_dims, TYPE_NAMES[a.attr.dtype]
        )
    return grads


def _transposed(a: Aggregate, shared: Tensor, grad: Tensor) -> Aggregate:
    """The gradient of x is the same aggregation along the reversed edges, self term and all."""
    num_cols = a.x.shape[-2]
    if a.csr_t is not None:
        edges = Edges(a.edge_index, a.csr_t, None, num_cols, not a.transposed)
    else:
        size = (a.num_rows, num_cols) if a.transposed else (num_cols, a.num_rows)
        edges = Edges.sort(a.edge_index, size, not a.transposed, _needs_ids(a))
    gate_x, gate_attr, by_row = _gate(a).values()
    gate = gate_x, gate_attr, gate_x is not None and not by_row
    own: Any = None, None, None
    if a.self_eps is not None and a.x_dst is None:
        own = a.self_eps, a.eps, grad if a.mean else None
    options: Any = *own, False, a.weight, None, False, *gate
    return Aggregate(shared, *edges, TYPE_NAMES[a.x.dtype], *options)


def _jvp(a: Aggregate, tangents: Derivatives) -> Tensor:
    no_self: dict[str, Any] = {"self_eps": None, "eps": None, "x_dst": None}
    exact = a._replace(out_type=TYPE_NAMES[accumulator(a.out_dtype, a.x.dtype)])
    linear = exact._replace(
        x=tangents["x"] if "x" in tangents else zero_features(a.x, a.x.shape),
        x_dst=tangents.get("x_dst"),
        attr=tangents.get("attr"),
        relu=False,
        **_gate(a),
    )
    if a.x_dst is not None and "x_dst" not in tangents:
        linear = linear._replace(**no_self)
    total = linear.run()
    if "weight" in tangents:
        total = total + exact._replace(weight=tangents["weight"], **no_self).run()
    if "eps" in tangents:
        total = total + tangents["eps"].reshape(()).to(total.dtype) * _own(a).to(total.dtype)
    return total.to(a.out_dtype)


register_kernels(_op, Aggregate, _allocate, _launch)
_call = register_derivatives(_op, Aggregate, _saved, _backward, _jvp)
register_batching(
    _op, Aggregate, {"x": 2, "x_dst": 2, "weight": 1, "attr": 2, "gate_x": 2, "gate_attr": 2}
)
