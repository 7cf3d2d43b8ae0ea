"""Inductor turns `index_select` and `index_add` into indexing, where a negative index wraps."""

import operator

import torch
from torch import fx

from fused_ops._torch.inductor import assert_async

_STRICT = ("index_select", "index_add", "index_add_", torch.index_select, torch.index_add)


def refuse_negative_indices(module: fx.GraphModule) -> None:
    """Asserts, in the graph that Dynamo made, what those functions check in eager code."""
    graph, checked = module.graph, set()
    for node in list(graph.nodes):
        if node.op not in ("call_method", "call_function") or node.target not in _STRICT:
            continue
        index = node.args[2] if len(node.args) > 2 else node.kwargs["index"]
        # Each layer takes `edge_index[0]` for itself, and each check is a launch.
        key = repr(index.args) if index.target is operator.getitem else index
        if key not in checked:
            checked.add(key)
            with graph.inserting_before(node):
                valid = graph.call_method("all", (graph.call_function(operator.ge, (index, 0)),))
                graph.call_function(assert_async, (valid, "a node index is negative"))
    module.recompile()
