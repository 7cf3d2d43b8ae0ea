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
from fused_ops.ops.aggregate import leading_arguments, reduce_neighbours
from fused_ops.ops.inference import InferenceSum
from fused_ops.ops.message import PLAIN
from fused_ops.ops.operator import accumulator
from fused_ops.ops.register import register
from fused_ops.ops.terms import (
    Features,
    GraphSize,
    Nodes,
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
    """Returns the hidden size up to which ours wins, for each dtype that torch multiplies fast."""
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
    size: GraphSize = None,
) -> Tensor:
    """Computes `linear2(relu(linear1(gin_aggregate(x, graph, eps))))`.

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
    if why_not_one_pass(nodes, mlp, dtype) or loses_on_the_cpu(nodes, mlp, dtype):
        return _apply_mlp(reduce_neighbours(nodes, graph, PLAIN, reduction, dtype), mlp)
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
    """Says why the fused kernel does not apply, whatever the number of nodes."""
    x, first, second = nodes.x, mlp.first, mlp.second
    tensors = [tensor for tensor in (x, nodes.x_dst, *first, *second) if tensor is not None]
    inputs = tensors if nodes.x_dst is None else (nodes.eps, *tensors)
    if (
        tracers.transforms_active()
        or torch.jit.is_tracing()
        or (
            torch.is_grad_enabled()
            and any(isinstance(value, Tensor) and value.requires_grad for value in inputs)
        )
    ):
        return IN_TRAINING
    if not all(map(_torch.is_ordinary, tensors)):
        return "an operand is of a tensor subclass"
    if _mixes_float64(dtype, x, tensors):
        return "float64 is mixed with other dtypes"
    widest = max(*first.weight.shape, second.weight.shape[0]) if not x.is_cpu else 0
    fits = x.is_cpu or (dtype is not torch.float64 and widest <= WIDEST_ON_A_GPU)
    return None if fits else TORCH_IS_FASTER


def loses_on_the_cpu(nodes: Nodes, mlp: Mlp, dtype: torch.dtype) -> bool:
    """Tells whether torch's products are faster, by the measurements of bench/gin_layer.py."""
    widest = _WIDEST_ON_THE_CPU.get(dtype) if nodes.x.is_cpu else None
    # Unlike ours, the bits of torch's product may depend on the number of threads.
    if widest is None or torch.are_deterministic_algorithms_enabled():
        return False
    products = mlp.first.weight.numel() + mlp.second.weight.numel()
    if products > 2 * widest**2:
        return True
    # Packing the weights takes many rows to repay. A traced graph must serve any number of them.
    return not torch.compiler.is_compiling() and products > max(2 * 128**2, 256 * nodes.size[1])


def one_pass(nodes: Nodes, graph: Graph, reduction: str, dtype: torch.dtype, mlp: Mlp) -> Tensor:
    x, edge_index, csr, _csr_t, *rest = leading_arguments(nodes, graph, dtype)
    mean, (first, second, final_relu) = reduction == "mean", mlp
    tf32 = dtype is torch.float32 and _torch.allows_tf32()
    return GinLayer.call(x, edge_index, csr, *rest, mean, *first, *second, final_relu, tf32)  # type: ignore[return-value]


def _apply_mlp(out: Tensor, mlp: Mlp) -> Tensor:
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


def _mixes_float64(dtype: torch.dtype, x: Tensor, operands: Iterable[Tensor]) -> bool:
    if dtype is torch.float64:
        return x.dtype is not torch.float64
    return torch.float64 in [operand.dtype for operand in operands]


@register(torch.ops.fused_ops.gin_layer.default)
class GinLayer(InferenceSum):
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
        first = Linear(self.weight1, self.bias1, self.scale1, self.shift1)
        second = Linear(self.weight2, self.bias2, self.scale2, self.shift2)
        return _apply_mlp(self.as_aggregate(self.mean).run(), Mlp(first, second, self.final_relu))

    def flops(self) -> int:
        rows = self.x.shape[:-2].numel() * self.num_rows
        return 2 * rows * (self.weight1.numel() + self.weight2.numel())
