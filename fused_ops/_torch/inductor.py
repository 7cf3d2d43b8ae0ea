"""The private interfaces of Inductor, apart from the others because they are slow to import."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._inductor.config
from torch import fx
from torch._guards import detect_fake_mode
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.pattern_matcher import MULTIPLE, CallFunction, Ignored, KeywordArg, Match

__all__ = ["Ignored", "KeywordArg"]

# Sees the functional ATen graph: the forward pass in inference, both passes in training.
_HOOK = "joint_custom_pre_pass"


class _Pass(CustomGraphPass):
    def __init__(self, rewrite: Callable[[fx.Graph], None], key: Any, theirs: Any) -> None:
        self.rewrite, self.key = rewrite, key
        self.theirs = theirs if isinstance(theirs, (list, tuple)) else [theirs] if theirs else []

    def __call__(self, graph: fx.Graph) -> None:
        for earlier in self.theirs:
            earlier(graph)
        self.rewrite(graph)

    def uuid(self) -> Any:
        """Part of the cache's key. None turns it off, as a pass with no key of its own must."""
        keys = [it.uuid() if isinstance(it, CustomGraphPass) else None for it in self.theirs]
        return None if None in keys else (self.key, *keys)


def compile_with_pass(
    module: fx.GraphModule,
    inputs: Any,
    mode: str | None,
    options: dict[str, Any] | None,
    rewrite: Callable[[fx.Graph], None],
    files: Sequence[str],
) -> Any:
    """Inductor, with `rewrite`, whose source is in `files`, after any pass of the caller's."""
    settings = dict(torch._inductor.list_mode_options(mode)) if mode else {}
    settings |= {name.replace("-", "_"): value for name, value in (options or {}).items()}
    theirs = settings.get(_HOOK, getattr(torch._inductor.config, _HOOK))
    # `rewrite` looks at the sizes of this call, which dynamic shapes keep out of the cache's key.
    indices = [it for it in inputs if isinstance(it, torch.Tensor) and not it.is_floating_point()]
    magnitudes = [(size_hint(it.numel()) or 0).bit_length() for it in indices]
    key = get_hash_for_files((*files, __file__)), *magnitudes
    settings[_HOOK] = _Pass(rewrite, key, theirs)
    return torch._inductor.compile(module, inputs, settings)


def call(targets: Any, *args: Any, **kwargs: Any) -> CallFunction:
    """A pattern for a call whose result may have any number of users."""
    return CallFunction(targets, *args, _users=MULTIPLE, **kwargs)


def match(pattern: CallFunction, node: Any) -> dict[str, Any] | None:
    """The values of the pattern's KeywordArgs. Keywords that it does not name are not compared."""
    found = pattern.match(node) if isinstance(node, fx.Node) else None
    return found.kwargs if isinstance(found, Match) else None


def insert_call(before: fx.Node, target: Any, *args: Any) -> fx.Node:
    """A new node, with the fake value and the provenance that later passes expect."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args)
    kept = ("stack_trace", "partitioner_tag", "recompute", "ac_graph_id", "custom")
    node.meta = {key: before.meta[key] for key in kept if key in before.meta}
    mode = detect_fake_mode([before.meta["val"]])
    assert mode is not None
    with mode:
        node.meta["val"] = target(*fx.map_arg(args, lambda argument: argument.meta["val"]))
    return node


def size_hint(size: int | torch.SymInt) -> int | None:
    """The size in the call that is being compiled, unless it depends on data. Adds no guard."""
    return size if isinstance(size, int) else size.node.hint
