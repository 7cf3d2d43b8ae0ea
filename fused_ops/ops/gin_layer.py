"""`gin_layer`: aggregation and a two-layer MLP in one pass over the rows, on the CPU.

With a derivative to record, or on a GPU, it is `aggregate` followed by torch's own operators.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fused_ops import _torch
from fused_ops._checks import check_floats
from fused_ops._library import cpu_capability
from fused_ops.graph import Graph
from fused_ops.ops._register import accumulator, library, register_autograd_kernel
from fused_ops.ops.aggregate import Aggregate, check_aggregate
from fused_ops.ops.gin_aggregate import (
    Features,
    Size,
    check_nodes,
    is_mean,
    result_dtype,
    sorted_edges,
)

_op = torch.ops.fused_ops.gin_layer.default
ONLY_ON_THE_CPU = "the whole layer fuses only on the CPU"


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
    nodes = check_nodes(x, graph, eps, size)
    for name, norm in (("norm1", norm1), ("norm2", norm2)):
        if norm is not None and not (isinstance(norm, (tuple, list)) and len(norm) == 2):
            raise ValueError(f"{name} must be a pair (scale, shift)")
    first, second = Linear(weight1, bias1, *norm1 or ()), Linear(weight2, bias2, *norm2 or ())
    check_linears(nodes.x, first, second)
    dtype, mean = result_dtype(out_dtype, nodes.x, nodes.x_dst), is_mean(reduce)
    aggregation = nodes.aggregation(sorted_edges(graph, nodes, with_ids=False), dtype, mean)
    if why_not_one_pass(aggregation, first, second) is None:
        return one_pass(aggregation, first, second, final_relu)
    return _compose(aggregation, first, second, final_relu)


def check_linears(x: Tensor, first: Linear, second: Linear) -> None:
    width = x.shape[-1]
    for number, linear in enumerate((first, second), 1):
        check_floats(f"weight{number}", linear.weight, x.device)
        if linear.weight.dim() != 2 or linear.weight.shape[1] != width:
            shape = list(linear.weight.shape)
            raise ValueError(f"weight{number} must have shape [out, {width}], got {shape}")
        width = linear.weight.shape[0]
        if (linear.scale is None) != (linear.shift is None):
            raise ValueError(f"norm{number} must be a pair (scale, shift)")
        for name, vector in (("bias", linear.bias), ("norm", linear.scale), ("norm", linear.shift)):
            if vector is None:
                continue
            check_floats(f"{name}{number}", vector, x.device)
            if vector.dim() != 1 or vector.shape[0] != width:
                shape = list(vector.shape)
                raise ValueError(f"{name}{number} must have shape [{width}], got {shape}")


def _tensors(a: Aggregate, first: Linear, second: Linear) -> list[Tensor]:
    return [tensor for tensor in (a.x, a.x_dst, *first, *second) if tensor is not None]


def _mixes_float64(a: Aggregate, tensors: list[Tensor]) -> bool:
    if a.out_dtype == torch.float64:
        return a.x.dtype != torch.float64
    return torch.float64 in [tensor.dtype for tensor in tensors]


def why_not_one_pass(a: Aggregate, first: Linear, second: Linear) -> str | None:
    tensors = _tensors(a, first, second)
    if not a.x.is_cpu:
        return ONLY_ON_THE_CPU
    if _torch.transforms_active() or (
        torch.is_grad_enabled()
        and any(it is not None and it.requires_grad for it in (a.eps, *tensors))
    ):
        return "a derivative is needed"
    if not all(map(_torch.is_ordinary, tensors)):
        return "an operand is of a tensor subclass"
    if _mixes_float64(a, tensors):
        return "float64 is mixed with other dtypes"
    if _torch_multiplies_faster(a, first, second):
        return "torch's matrix product is faster at this size"
    return None


def _torch_multiplies_faster(a: Aggregate, first: Linear, second: Linear) -> bool:
    """By the measurements of bench/gin_layer.py."""
    widest = _WIDEST_LAYERS.get(a.out_dtype)
    # Unlike ours, the bits of torch's product may depend on the number of threads.
    if widest is None or torch.are_deterministic_algorithms_enabled():
        return False
    products = first.weight.numel() + second.weight.numel()
    if products > 2 * widest**2:
        return True
    # Packing the weights takes many rows to repay. A traced graph must serve any number of them.
    return not torch.compiler.is_compiling() and products > max(2 * 128**2, 256 * a.num_rows)


def one_pass(a: Aggregate, first: Linear, second: Linear, final_relu: bool) -> Tensor:
    graph = a.edge_index, a.csr, a.num_rows, a.transposed
    own = a.self_eps, a.eps, a.x_dst
    return _call(a.x, *graph, a.out_type, *own, a.mean, *first, *second, final_relu)


def _unpack(
    x: Tensor, edge_index: Tensor, csr: Tensor, *rest: Any
) -> tuple[Aggregate, Linear, Linear, bool]:
    """The inverse of `one_pass`."""
    aggregation = Aggregate(x, edge_index, csr, None, *rest[:7])
    return aggregation, Linear(*rest[7:11]), Linear(*rest[11:15]), rest[15]


def _compose(a: Aggregate, first: Linear, second: Linear, final_relu: bool) -> Tensor:
    out, dtype = a.run(), a.out_dtype
    for (weight, bias, scale, shift), relu in ((first, True), (second, final_relu)):
        with torch.autocast("cuda" if out.is_cuda else "cpu", enabled=False):
            out = functional.linear(out, weight.to(dtype), None if bias is None else bias.to(dtype))
        if scale is not None and shift is not None:
            exact = accumulator(dtype)
            out = (out.to(exact) * scale.to(exact) + shift.to(exact)).to(dtype)
        if relu:
            out = out.relu()
    return out


def _allocate(*values: Any) -> Tensor:
    a, first, second, _ = _unpack(*values)
    check_aggregate(a)
    check_linears(a.x, first, second)
    if _mixes_float64(a, _tensors(a, first, second)):
        raise ValueError("x, the parameters and out_dtype must all be float64, or none")
    return a.x.new_empty((*a.x.shape[:-2], a.num_rows, second.weight.shape[0]), dtype=a.out_dtype)


def _differentiable(keys: _torch.Keys | None, *values: Any) -> Tensor:
    if _torch.records_gradient(values) or (
        _torch.may_carry_tangent(keys) and _torch.has_tangent(values)
    ):
        return _compose(*_unpack(*values))
    return _torch.below_autograd(_op, keys, values)


library.impl(_op, _allocate, "Meta")
library.impl(_op, lambda *values: _compose(*_unpack(*values)), "CUDA")
_call = register_autograd_kernel(_op, _differentiable)
