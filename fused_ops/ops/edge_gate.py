"""`edge_gate`: `out[e] = x[index[e]]`, or 0 where `gate_x[gate_index[e]] + gate_attr[e] <= 0`.

The last `summed_dims` leading dimensions are summed away. It gives the gradient of edge features.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_ops._checks import (
    TYPE_NAMES,
    check_features,
    check_index,
    check_operand,
    parse_float_type,
)
from fused_ops._library import triton_module
from fused_ops.graph import Edges
from fused_ops.ops._register import (
    Derivatives,
    register_batching,
    register_derivatives,
    register_kernels,
)
from fused_ops.ops.aggregate import Aggregate, zero_features

_op = torch.ops.fused_ops.edge_gate.default


class EdgeGate(NamedTuple):
    x: Tensor
    node_index: Tensor  # `index` in the schema; a tuple has a method of that name
    gate_x: Tensor | None
    gate_index: Tensor | None
    gate_attr: Tensor | None
    summed_dims: int
    out_type: str


def _allocate(args: EdgeGate) -> Tensor:
    x, index, gate_x, gate_index, gate_attr, summed_dims, out_type = args
    check_features("x", x)
    out_dtype = parse_float_type(out_type)
    num_edges, width = index.numel(), x.shape[-1]
    check_index("index", index, x, num_edges)
    if len({gate_x is None, gate_index is None, gate_attr is None}) > 1:
        raise ValueError("gate_x, gate_index and gate_attr go together")
    if not 0 <= summed_dims <= x.dim() - 2:
        raise ValueError("summed_dims must count leading dimensions of x")
    if gate_x is not None and gate_index is not None:
        check_features("gate_x", gate_x)
        check_index("gate_index", gate_index, x, num_edges)
        check_operand("gate_x", gate_x, x, (gate_x.shape[-2], width))
        check_operand("gate_attr", gate_attr, x, (num_edges, width))
    return x.new_empty((*x.shape[: -2 - summed_dims], num_edges, width), dtype=out_dtype)


def _launch(args: EdgeGate, out: Tensor) -> None:
    *operands, _, _ = args
    triton_module("edge_gate").edge_gate(*operands, out)


def _saved(args: EdgeGate, wanted: set[str]) -> list[str]:
    return ["node_index", "gate_x", "gate_index", "gate_attr"] if "x" in wanted else []


def _backward(args: EdgeGate, wanted: set[str], grad: Tensor) -> Derivatives:
    if "x" not in wanted:
        return {}
    x, index, gate_x, gate_index, gate_attr, summed_dims, _ = args
    *leading, num_rows, width = x.shape
    num_cols = num_rows if gate_x is None else gate_x.shape[-2]
    edge_index = torch.stack((index if gate_index is None else gate_index, index))
    edges = Edges.sort(edge_index, (num_cols, num_rows), with_ids=True)
    if grad.dim() > 2:
        grad = grad.reshape(*grad.shape[:-2], *[1] * summed_dims, *grad.shape[-2:])
        grad = grad.expand(*leading, *grad.shape[-2:])
    zeros = zero_features(grad, (*leading, num_cols, width))
    options: dict[str, Any] = {"attr": grad, "gate_x": gate_x, "gate_attr": gate_attr}
    return {"x": Aggregate(zeros, *edges, TYPE_NAMES[x.dtype], **options).run()}


def _jvp(args: EdgeGate, tangents: Derivatives) -> Tensor:
    return _op(*args._replace(x=tangents["x"] if "x" in tangents else torch.zeros_like(args.x)))


register_kernels(_op, EdgeGate, _allocate, _launch)
register_derivatives(_op, EdgeGate, _saved, _backward, _jvp)
register_batching(_op, EdgeGate, {"x": 2, "gate_x": 2, "gate_attr": 2})
