"""A patched layer's `propagate`: PyG's own, run on a twin whose gather and `aggregate` are ours."""

from collections.abc import Callable
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import is_sparse

from fused_ops._checks import Refusal
from fused_ops._torch import tracers
from fused_ops.graph import Graph
from fused_ops.pyg.lazy import Step, Tape
from fused_ops.pyg.plan import check_x, read_plan, read_reduction, stock_edges
from fused_ops.pyg.report import record


class _Gather(NamedTuple):
    x: Tensor
    sources: Tensor


def propagate(
    layer: MessagePassing,
    stock: Callable[..., Tensor],
    /,
    edge_index: Tensor | Graph,
    *args: object,
    **kwargs: object,
) -> Tensor:
    """`stock` is the method that the layer would have if it were not patched."""
    given = edge_index
    if isinstance(given, (Graph, list)):
        edge_index, kwargs["size"] = stock_edges(given, kwargs.get("size"))  # type: ignore[arg-type]
    reduction = _read_layer(layer, edge_index)
    if isinstance(reduction, Refusal):
        record(layer, "stock", reduction.reason)
        return stock(edge_index, *args, **kwargs)
    tapes: list[Tape] = []

    def message(**arguments: object) -> Step | Tensor:
        name = next((name for name, value in arguments.items() if type(value) is _Gather), None)
        if name is None:
            record(layer, "stock", "it gathers no tensor")
            return layer.message(**arguments)
        gather = cast("_Gather", arguments[name])
        if refusal := check_x(layer, gather.x):
            record(layer, "stock", refusal.reason)
            return layer.message(**arguments | {name: layer._index_select(*gather)})
        tapes.append(tape := Tape(*gather))
        return tape.play(lambda x_j: layer.message(**arguments | {name: x_j}))

    def aggregate(
        messages: Step | Tensor, index: Tensor, ptr: Tensor | None, dim_size: int
    ) -> Tensor:
        if isinstance(messages, Step):
            x = tapes[0].x
            plan = read_plan(layer, reduction, (x, None), given, (x.shape[-2], dim_size))
            if not isinstance(plan, Refusal):
                record(layer, "fused aggregation", "", reduction, messages.message)
                return plan.reduce(layer, messages.message, messages.dtype)
            record(layer, "stock", plan.reason)
            messages = messages.compute(reuse=False)
        elif tapes:
            record(layer, "stock", "its message is of another form")
        return layer.aggregate(messages, index, ptr, dim_size)

    twin = object.__new__(type(layer).stock_class)
    own = {"_index_select": _Gather, "message": message, "aggregate": aggregate}
    own |= {"update": layer.update, "message_and_aggregate": layer.message_and_aggregate}
    twin.__dict__.update(layer.__dict__, **own)
    return type(layer).propagate(twin, edge_index, *args, **kwargs)


def _read_layer(layer: MessagePassing, edges: object) -> str | Refusal:
    if not tracers.runs_plainly() or tracers.may_carry_tangent():
        return Refusal("it is being compiled, traced or transformed")
    reduction = read_reduction(layer)
    if isinstance(reduction, Refusal):
        return reduction
    gathered = [name for name in layer._user_args if name.endswith(("_i", "_j"))]
    if len(gathered) != 1 or gathered[0].endswith("_i"):
        return Refusal(f"its message takes {', '.join(sorted(gathered)) or 'no x_j'}")
    if gathered[0] in layer._fused_user_args:
        return Refusal(f"its update takes {gathered[0]}")
    if type(edges) is not Tensor or edges.layout is not torch.strided:
        multiplies = layer.fuse and getattr(layer, "SUPPORTS_FUSED_EDGE_INDEX", False)  # since 2.6
        if is_sparse(edges) or (multiplies and getattr(edges, "is_sorted_by_col", False)):
            return Refusal("PyG takes these edges as a sparse matrix")
    return reduction
