"""`gin_layer`: aggregation and a two-layer MLP in one pass over the rows, on the CPU.

With a derivative to record, or on a GPU, it is `aggregate` followed by torch's own operators.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fused_ops import _torch
from fused_ops._checks import Refusal, check_floats, parse_float_type, require
from fused_ops._library import cpu_capability
from fused_ops.graph import Graph
from fused_ops.ops.aggregate import Aggregate, aggregation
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

ONLY_ON_THE_CPU, IN_TRAINING = "as usual on a GPU", "as usual when a gradient is needed"


def _widest_layers() -> dict[torch.dtype, int]:
    """For each dtype in which torch has a fast product, the hidden size up to which ours wins."""
    cpu = torch.cpu.get_capabilities()
    widest = dict.fromkeys((torch.float32, torch.float64), 256 if cpu.get("avx512_f") else 512)
    for dtype, name in ((torch.bfloat16, "bf16"), (torch.float16, "fp16")):
        if any(cpu.get(feature) for feature in (name, f"amx_{name}", f"avx512_{name}")):
            widest[dtype] = 128  # it multiplies in 16 bits, and we in 32
    if cpu.get("amx_bf16") and cpu_capability() == "avx512":
        widest[torch.bfloat16] = 256  # on tiles, as it does
    return widest


_WIDEST_LAYERS = _widest_layers()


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
    message, dtype = PLAIN, result_dtype(out_dtype, x)
    sums = aggregation(nodes, as_graph(graph, nodes, message), message, reduction, dtype)
    return _in_parts(sums, mlp) if why_not_one_pass(nodes, mlp, dtype) else one_pass(sums, mlp)


def check_mlp(x: Tensor, mlp: Mlp) -> Refusal | None:
    width, device = x.shape[-1], x.device
    for number, (weight, bias, scale, shift) in (("1", mlp.first), ("2", mlp.second)):
        if refusal := check_floats("weight" + number, weight, device):
            return refusal
        if weight.dim() != 2 or weight.shape[1] != width:
            return Refusal(
                f"weight{number} must have shape [out, {width}], got {list(weight.shape)}"
            )
        width = weight.shape[0]
        if (scale is None) != (shift is None):
            return Refusal(f"norm{number} must be a pair (scale, shift)")
        for name, vector in (("bias", bias), ("norm", scale), ("norm", shift)):
            if vector is None:
                continue
            if refusal := check_floats(name + number, vector, device):
                return refusal
            if vector.dim() != 1 or vector.shape[0] != width:
                return Refusal(
                    f"{name}{number} must have shape [{width}], got {list(vector.shape)}"
                )
    return None


def why_not_one_pass(nodes: Nodes, mlp: Mlp, dtype: torch.dtype) -> str | None:
    if not nodes.x.is_cpu:
        return ONLY_ON_THE_CPU
    eps, x_dst = nodes.self_term or (None, None)
    tensors = _tensors(nodes.x, x_dst, mlp)
    if (
        _torch.transforms_active()
        or torch.jit.is_tracing()
        or (
            torch.is_grad_enabled()
            and any(isinstance(it, Tensor) and it.requires_grad for it in (eps, *tensors))
        )
    ):
        return IN_TRAINING
    if not all(map(_torch.is_ordinary, tensors)):
        return "an operand is of a tensor subclass"
    if _mixes_float64(dtype, tensors):
        return "float64 is mixed with other dtypes"
    if _torch_multiplies_faster(nodes.size[1], mlp, dtype):
        return "torch's matrix product is faster at this size"
    return None


def one_pass(sums: Aggregate, mlp: Mlp) -> Tensor:
    edges = sums.edge_index, sums.csr, sums.num_rows, sums.transposed
    rest = sums.out_type, sums.self_eps, sums.eps, sums.x_dst, sums.mean
    values = sums.x, *edges, *rest, *mlp.first, *mlp.second, mlp.final_relu
    return GinLayer(*values).run()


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


def _tensors(x: Tensor, x_dst: Tensor | None, mlp: Mlp) -> list[Tensor]:
    return [it for it in (x, x_dst, *mlp.first, *mlp.second) if it is not None]


def _mixes_float64(dtype: torch.dtype, tensors: list[Tensor]) -> bool:
    if dtype == torch.float64:
        return tensors[0].dtype != torch.float64
    return torch.float64 in [tensor.dtype for tensor in tensors]


def _torch_multiplies_faster(num_rows: int, mlp: Mlp, dtype: torch.dtype) -> bool:
    """By the measurements of bench/gin_layer.py."""
    widest = _WIDEST_LAYERS.get(dtype)
    # Unlike ours, the bits of torch's product may depend on the number of threads.
    if widest is None or torch.are_deterministic_algorithms_enabled():
        return False
    products = mlp.first.weight.numel() + mlp.second.weight.numel()
    if products > 2 * widest**2:
        return True
    # Packing the weights takes many rows to repay. A traced graph must serve any number of them.
    return not torch.compiler.is_compiling() and products > max(2 * 128**2, 256 * num_rows)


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

    def allocate(self) -> Tensor:
        sums, mlp = self._parts()
        require(sums.check() or check_mlp(self.x, mlp))
        dtype = parse_float_type(self.out_type)
        if _mixes_float64(dtype, _tensors(self.x, self.x_dst, mlp)):
            raise ValueError("x, the parameters and out_dtype must all be float64, or none")
        size = *self.x.shape[:-2], self.num_rows, self.weight2.shape[0]
        return self.x.new_empty(size, dtype=dtype)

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
