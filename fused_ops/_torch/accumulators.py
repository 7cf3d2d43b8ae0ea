"""Finds hooks on the nodes of autograd that add to the parameters' gradients."""

import weakref
from collections.abc import Sequence, Sized

import torch
from torch import Tensor

_use_count = Tensor._use_count  # type: ignore[attr-defined]


class Accumulators:
    """A node lives only while someone holds it, and it holds its parameter in turn.

    So the nodes are looked up, which is slow, only when the holders of a parameter have changed.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = [each for each in parameters if each.requires_grad]
        self._use_counts: list[int] = []
        self._hooks: list[weakref.ref[Sized]] = []  # the dicts of the living nodes

    def have_hooks(self) -> bool:
        use_counts = [*map(_use_count, self._parameters)]
        hooks = [reference() for reference in self._hooks]
        if use_counts != self._use_counts or None in hooks:
            found = [each for parameter in self._parameters for each in _hooks_of(parameter)]
            self._use_counts, self._hooks = (
                use_counts,
                [each for each in found if each() is not None],
            )
            hooks = [reference() for reference in self._hooks]
        return any(hooks)


def _hooks_of(parameter: Tensor) -> list[weakref.ref[Sized]]:
    """Returns the node's two dicts of hooks, which only the handle of a new hook leads to."""
    with torch.inference_mode(False):
        node = torch.autograd.graph.get_gradient_edge(parameter).node
    handles = node.register_prehook(lambda *_: None), node.register_hook(lambda *_: None)
    for handle in handles:
        handle.remove()
    return [handle.hooks_dict_ref for handle in handles]
