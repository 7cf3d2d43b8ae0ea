"""Facts about the nodes of a functional ATen graph. None of them adds a guard on a size."""

from collections.abc import Hashable, Sequence
from typing import TypeGuard, cast

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import Argument

from fused_ops._checks import FLOATS, INDICES

Shape = Sequence[int | torch.SymInt | None]
aten = torch.ops.aten
CAST = torch.ops.prims.convert_element_type.default
_RESHAPES = (aten.view.default, aten.reshape.default, aten.unsqueeze.default)
_SAME_IF_SAME_SHAPE = (
    *_RESHAPES,
    aten.expand.default,
    aten.slice.Tensor,
    aten.clone.default,
    aten.alias.default,
    aten.detach.default,
)


def value(node: Argument) -> Tensor:
    """Returns what a node holds, which is mostly a fake tensor, or else the argument itself."""
    return cast("Tensor", node.meta.get("val") if isinstance(node, Node) else node)


def len_of(node: Node) -> int | torch.SymInt:
    return value(node).shape[0]


def is_tensor(
    node: Argument, shape: Shape, dtypes: Sequence[torch.dtype] = FLOATS
) -> TypeGuard[Node]:
    """Tells whether it surely has `shape`, where None stands for any size, and one of `dtypes`."""
    tensor = value(node)
    return (
        isinstance(tensor, Tensor)
        and tensor.layout == torch.strided
        and tensor.dtype in dtypes
        and tensor.dim() == len(shape)
        and all(
            wanted is None or statically_known_true(size == wanted)
            for size, wanted in zip(tensor.shape, shape, strict=True)
        )
    )


def is_row_major(node: Node) -> bool:
    """Tells whether a newly made matrix is row-major.

    The operators' results are, and a view could tell the difference.
    """
    return statically_known_true(value(node).stride(-1) == 1)


def origin(node: Node) -> Node:
    """Looks through copies and views that change nothing."""
    while isinstance(node, Node) and node.target in _SAME_IF_SAME_SHAPE:
        if not is_tensor(node.args[0], value(node).shape, [value(node).dtype]):
            break
        node = node.args[0]
    return node


def broadcast_index(node: Node, shape: Shape) -> Node | None:
    """Returns the index vector of which `node`, of `shape` [E, F], holds a copy in each column."""
    node = origin(node)
    if not is_tensor(node, shape, INDICES) or node.target not in (
        aten.expand.default,
        aten.repeat.default,
    ):
        return None
    column = origin(node.all_input_nodes[0])
    if not is_tensor(column, (shape[0], 1), INDICES) or column.target not in _RESHAPES:
        return None
    return column.args[0] if is_tensor(column.args[0], shape[:1], INDICES) else None


class Identities:
    """Numbers nodes so that two with one number surely hold the same values.

    Each layer of a model takes `edge_index[0]` for itself; this is how they come to share a sort.
    """

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._numbers: dict[Node, int] = {}
        seen: dict[Hashable, int] = {}
        for node in nodes:
            if origin(node) is node:
                self._numbers[node] = seen.setdefault(self._recipe(node), len(seen))

    def __getitem__(self, node: Node) -> Hashable:
        return self._numbers.get(origin(node), node)

    def _recipe(self, node: Node) -> Hashable:
        if isinstance(value(node), torch.SymInt):
            return str(value(node))
        repeatable = (
            getattr(node.target, "namespace", None) in ("aten", "prims")
            and torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ())
            and is_tensor(node, [None] * getattr(value(node), "ndim", 0), INDICES)
            and "empty" not in str(node.target)
        )
        if not repeatable:
            return node
        arguments = torch.fx.map_arg((node.args, node.kwargs), lambda operand: f"%{self[operand]}")
        return node.target, repr(arguments)
