"""The private interfaces of Inductor, apart from the others because they are slow to import."""

from collections.abc import Callable, Hashable, Sequence

import torch
import torch._functorch.config
import torch._inductor.config
from torch import fx
from torch._guards import detect_fake_mode
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.pattern_matcher import MULTIPLE, CallFunction, Ignored, KeywordArg, Match
from torch.fx.node import Argument

from fused_ops._torch import Overload

__all__ = ["Ignored", "KeywordArg"]

Pattern = CallFunction
Inputs = list[torch.Tensor | int | torch.SymInt | None]
Rewrite = Callable[[fx.Graph], None]

# Sees the functional ATen graph: the forward pass in inference, both passes in training.
_HOOK = "joint_custom_pre_pass"


class _Pass(CustomGraphPass):
    def __init__(self, rewrite: Rewrite, theirs: Rewrite | Sequence[Rewrite] | None) -> None:
        self.rewrite = rewrite
        self.theirs = theirs if isinstance(theirs, Sequence) else [theirs] if theirs else []

    def __call__(self, graph: fx.Graph) -> None:
        for earlier in self.theirs:
            earlier(graph)
        self.rewrite(graph)

    def uuid(self) -> Hashable:
        """Returns this pass's part of the cache's key.

        None turns the cache off, as a pass with no key of its own must.
        """
        keys = [
            other.uuid() if isinstance(other, CustomGraphPass) else None for other in self.theirs
        ]
        return None if None in keys else ("fused_ops", *keys)


def compile_with_pass(
    module: fx.GraphModule,
    inputs: Inputs,
    mode: str | None,
    options: dict[str, object] | None,
    rewrite: Rewrite,
) -> Callable[..., object]:
    """Compiles with Inductor, and runs `rewrite` after any pass of the caller's."""
    settings = dict(torch._inductor.list_mode_options(mode)) if mode else {}
    settings |= {name.replace("-", "_"): value for name, value in (options or {}).items()}
    settings[_HOOK] = _Pass(rewrite, settings.get(_HOOK, getattr(torch._inductor.config, _HOOK)))
    # That cache would skip `rewrite`, which looks at sizes that are not in its key, and reports.
    # Inductor's own cache of kernels is asked after the rewrite, and stays in use.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        return torch._inductor.compile(module, inputs, settings)


def uses_cuda_graphs() -> bool:
    """Tells whether the graph that is being compiled is to be replayed, as by "reduce-overhead"."""
    return torch._inductor.config.triton.cudagraphs


assert_async = torch._assert_async


def call(target: Overload, *args: object) -> Pattern:
    """Returns a pattern for a call whose result may have any number of users."""
    return CallFunction(target, *args, _users=MULTIPLE)


def match(pattern: Pattern, node: Argument) -> dict[str, fx.Node] | None:
    """Returns the pattern's KeywordArgs, which are nodes or constants.

    Other keywords are not compared.
    """
    found = pattern.match(node) if isinstance(node, fx.Node) else None
    return found.kwargs if isinstance(found, Match) else None


def insert_call(before: fx.Node, target: Callable[..., object], *args: Argument) -> fx.Node:
    """Inserts a node, with the fake value and the provenance that later passes expect."""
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
    """Returns the size in the call that is being compiled, unless it depends on data.

    It adds no guard.
    """
    return size if isinstance(size, int) else size.node.hint
