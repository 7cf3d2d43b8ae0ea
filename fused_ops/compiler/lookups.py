"""Recognising edge features that are looked up in embedding tables, and joining those tables."""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch.fx import Node

from fused_ops._checks import INDICES
from fused_ops.compiler.nodes import aten, is_tensor, len_of, origin, value
from fused_ops.compiler.patterns import operands_of

# A joint table is computed at each call, and should stay in L2.
_MOST_JOINT_ROWS = 512


class Lookup(NamedTuple):
    table: Node
    codes: Node


def find_lookups(attr: Node) -> list[Lookup]:
    """Returns the lookups of which `attr` is the sum, if one table can serve for them all."""
    lookups = _terms(attr, attr)
    sizes = [len_of(lookup.table) for lookup in lookups]
    is_small = all(isinstance(size, int) for size in sizes) and math.prod(sizes) <= _MOST_JOINT_ROWS
    return lookups if len(lookups) == 1 or is_small else []


def joint_table(lookups: list[Lookup], insert: Callable[..., Node]) -> Node:
    """Adds the nodes that sum every choice of one row from each table, as [K_1, ..., K_C, F]."""
    joint = lookups[0].table
    for table, _ in lookups[1:]:
        joint = insert(aten.add.Tensor, insert(aten.unsqueeze.default, joint, -2), table)
    return joint


def _terms(node: Node, total: Node) -> list[Lookup]:
    """Returns the terms of a sum, if each is a lookup with the shape and dtype of `total`."""
    node, like = origin(node), value(total)
    if not is_tensor(node, like.shape, [like.dtype]):
        return []
    if node.target is aten.embedding.default:
        table, codes, *_ = node.all_input_nodes  # padding_idx may be a node too
        is_usable = is_tensor(codes, like.shape[:1], INDICES) and value(codes).device == like.device
        return [Lookup(table, codes)] if is_usable else []
    addends = next(operands_of("add", node), ())
    # A sum may start from 0.
    parts = [_terms(term, total) for term in addends if isinstance(term, Node) or term != 0]
    return [lookup for part in parts for lookup in part] if all(parts) else []
