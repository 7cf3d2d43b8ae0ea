"""`gin_layer`: aggregation and a two-layer MLP in one pass over the rows.

With a derivative to record, or wide weights, it is `aggregate` followed by torch's own operators.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fused_ops import _torch
from fused_ops._checks import Refusal, check_floats, parse_float_type, require
from fused_ops._library import cpu_capability
from fused_ops._torch import tracers
from fused_ops.graph import Graph
from fused_ops.ops.aggregate import Aggregate, aggregation, leading_arguments
from fused_ops.ops.operator import Operator, accumulator
from fused_ops.ops.register import register
from fused_ops.ops.terms import (
    PLAIN,
    Features,
    Nodes,
    Size,
    as_graph,
    require_nodes,
    require_reduction,
    result_dtype,
)
from fused_ops.ops.traceable import traceable

IN_TRAINING = "as usual when a gradient is needed"
TORCH_IS_FASTER = "torch's matrix product is faster at this size"
_FIRST, _SECOND = ("weight1", "bias1", "norm1"), ("weight2", "bias2", "norm2")


def _widest_layers() -> dict[torch.dtype, int]:
    """For each dtype in which torch has a fast product, the hidden size up to which ours wins."""
    cpu = torch.cpu.get_capabilities()
    widest = dict.fromkeys((torch.float32, torch.float64), 256 if cpu.get("avx512_f") else 512)
    for dtype, name in ((torch.bfloat16, "bf16"), (torch.float16, "fp16")):
        if any(cpu.get(feature) for feature in (name, f"amx_{name}", f"avx512_{name}")):
            widest[dtype] = 128  # it multiplies in 16 bits, and we in 32
    if cpu.get("avx512_bf16") and cpu_capability() == "avx512":
        widest[torch.bfloat16] = 256  # in 16 bits, as it does
    return widest


_WIDEST_ON_THE_CPU = _widest_layers()
WIDEST_ON_A_GPU = 64  # kWidestLayer in csrc/gpu/plans.h


class Linear(NamedTuple):
    """`(x @ weight.T + bias) * scale + shift`."""

    weight: Tensor
    bias: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None


class Mlp(NamedTuple):
    """With a ReLU between the two."""

    first: Linear
    second: Linear
    final_relu: bool


@traceable
def gin_layer(
    x: Features,
    graph: Tensor | Graph,
    weight1: Tensor,
    bias1: Tensor | None,
    weight2: Tensor,
    bias2: Tensor | None,
    eps: float | Tensor = 0.0,
    out_dtype: torch.dtype | None = None,
    *,
    norm1: tuple[Tensor, Tensor] | None = None,
    norm2: tuple[Tensor, Tensor] | None = None,
    final_relu: bool = False,
    reduce: str = "sum",
    size: Size = None,
) -> Tensor:
    """`linear2(relu(linear1(gin_aggregate(x, graph, eps))))`.

    The aggregate, the weights, the biases and each step's output are rounded to `out_dtype`, as
    autocast would round them; products are added in float32 (float64 for float64).

    Args:
        weight1, bias1: `[H, F]` and `[H]` or None.
        weight2, bias2: `[O, H]` and `[O]` or None.
        norm1, norm2: `(scale, shift)` to apply after that Linear: a batch norm in eval mode.
        final_relu: whether a ReLU follows the second Linear too.

    The rest is as in `gin_aggregate`.
    """
    nodes, reduction = require_nodes(x, graph, eps, size), require_reduction(reduce)
    if reduction not in ("sum", "mean"):
        raise ValueError(f"reduce must be 'sum' or 'mean' in gin_layer, got {reduce!r}")
    for name, norm in (("norm1", norm1), ("norm2", norm2)):
        if norm is not None and not (isinstance(norm, (tuple, list)) and len(norm) == 2):
            raise ValueError(f"{name} must be a pair (scale, shift)")
    mlp = Mlp(
        Linear(weight1, bias1, *norm1 or ()), Linear(weight2, bias2, *norm2 or ()), final_relu
    )
    require(check_mlp(nodes.x, mlp))
    dtype, graph = result_dtype(out_dtype, x), as_graph(graph, nodes, PLAIN)
    if why_not_one_pass(nodes, mlp, dtype):
        return _in_parts(aggregation(nodes, graph, PLAIN, reduction, dtype), mlp)
    return one_pass(nodes, graph, reduction, dtype, mlp)


def check_mlp(x: Tensor, mlp: Mlp) -> Refusal | None:
    width, device = x.shape[-1], x.device
    for names, (weight, bias, scale, shift) in ((_FIRST, mlp.first), (_SECOND, mlp.second)):
        weight_name, bias_name, norm_name = names
        if refusal := check_floats(weight_name, weight, device):
            return refusal
        shape = weight.shape
        if len(shape) != 2 or shape[1] != width:
            return Refusal(f"{weight_name} must have shape [out, {width}], got {list(shape)}")
        width = shape[0]
        if (scale is None) != (shift is None):
            return Refusal(f"{norm_name} must be a pair (scale, shift)")
        for name, vector in ((bias_name, bias), (norm_name, scale), (norm_name, shift)):
            if vector is None:
                continue
            if refusal := check_floats(name, vector, device):
                return refusal
            if vector.shape != (width,):
                return Refusal(f"{name} must have shape [{width}], got {list(vector.shape)}")
    return None


def why_not_one_pass(nodes: Nodes, mlp: Mlp, dtype: torch.dtype) -> str | None:
    x, (eps, x_dst), (first, second, _) = nodes.x, nodes.self_term or (None, None), mlp
    tensors = [it for it in (x, x_dst, *first, *second) if it is not None]
    if (
        tracers.transforms_active()
        or torch.jit.is_tracing()
        or (
            torch.is_grad_enabled()
            and any(isinstance(it, Tensor) and it.requires_grad for it in (eps, *tensors))
        )
    ):
        return IN_TRAINING
    if not all(map(_torch.is_ordinary, tensors)):
        return "an operand is of a tensor subclass"
    if _mixes_float64(dtype, x, tensors):
        return "float64 is mixed with other dtypes"
    if x.is_cpu:
        wins = _wins_on_the_cpu(first.weight, second.weight, dtype, nodes.size[1])
    else:
        wins = _wins_on_a_gpu(first.weight, second.weight, dtype)
    return None if wins else TORCH_IS_FASTER


def one_pass(nodes: Nodes, graph: Graph, reduction: str, dtype: torch.dtype, mlp: Mlp) -> Tensor:
    leading, (first, second, final_relu) = leading_arguments(nodes, graph, dtype), mlp
    sums = *leading[:3], *leading[4:], reduction == "mean"  # all but `csr_t`
    tf32 = dtype is torch.float32 and _torch.allows_tf32()
    return GinLayer(*sums, *first, *second, final_relu, tf32).run()


def _in_parts(sums: Aggregate, mlp: Mlp) -> Tensor:
    out = sums.run()
    dtype = out.dtype
    for (weight, bias, scale, shift), relu in ((mlp.first, True), (mlp.second, mlp.final_relu)):
        with torch.autocast("cuda" if out.is_cuda else "cpu", enabled=False):
            out = functional.linear(out, weight.to(dtype), None if bias is None else bias.to(dtype))
        if scale is not None and shift is not None:
            exact = accumulator(dtype)
            out = (out.to(exact) * scale.to(exact) + shift.to(exact)).to(dtype)
        if relu:
            out = out.relu()
    return out


def _mixes_float64(dtype: torch.dtype, x: Tensor, operands: Iterable[Tensor | None]) -> bool:
    if dtype is torch.float64:
        return x.dtype is not torch.float64
    return torch.float64 in [it.dtype for it in operands if it is not None]


def _wins_on_the_cpu(first: Tensor, second: Tensor, dtype: torch.dtype, num_rows: int) -> bool:
    """Over torch's products with these weights, by the measurements of bench/gin_layer.py."""
    widest = _WIDEST_ON_THE_CPU.get(dtype)
    # Unlike ours, the bits of torch's product may depend on the number of threads.
    if widest is None or torch.are_deterministic_algorithms_enabled():
        return True
    products = first.numel() + second.numel()
    if products > 2 * widest**2:
        return False
    # Packing the weights takes many rows to repay. A traced graph must serve any number of them.
    return torch.compiler.is_compiling() or products <= max(2 * 128**2, 256 * num_rows)


def _wins_on_a_gpu(first: Tensor, second: Tensor, dtype: torch.dtype) -> bool:
    hidden, width = first.shape
    return dtype is not torch.float64 and max(width, hidden, second.shape[0]) <= WIDEST_ON_A_GPU


@register(torch.ops.fused_ops.gin_layer.default)
class GinLayer(Operator):
    x: Tensor
    edge_index: Tensor
    csr: Tensor
    num_rows: int
    transposed: bool
    out_type: str
    self_eps: float | None
    eps: Tensor | None
    x_dst: Tensor | None
    mean: bool
    weight1: Tensor
    bias1: Tensor | None
    scale1: Tensor | None
    shift1: Tensor | None
    weight2: Tensor
    bias2: Tensor | None
    scale2: Tensor | None
    shift2: Tensor | None
    final_relu: bool
    tf32: bool = False  # on a GPU, float32 factors may be rounded to it

    def allocate(self) -> Tensor:
        shape = *self.x.shape[:-2], self.num_rows, self.weight2.shape[0]
        return self.x.new_empty(shape, dtype=parse_float_type(self.out_type))

    def decompose(self) -> Tensor:
        return _in_parts(*self._parts())

    def flops(self) -> int:
        rows = self.x.shape[:-2].numel() * self.num_rows
        return 2 * rows * (self.weight1.numel() + self.weight2.numel())

    def _parts(self) -> tuple[Aggregate, Mlp]:
        edges = self.edge_index, self.csr, None, self.num_rows, self.transposed
        rest = self.out_type, self.self_eps, self.eps, self.x_dst, self.mean
        first = Linear(self.weight1, self.bias1, self.scale1, self.shift1)
        second = Linear(self.weight2, self.bias2, self.scale2, self.shift2)
        return Aggregate(self.x, *edges, *rest), Mlp(first, second, self.final_relu)
