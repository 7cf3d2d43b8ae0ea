"""Which of a program's results send gradients to which of its sources, and to each other."""

import itertools
from collections.abc import Collection

from fused_ops.replay.pad.program import Program
from fused_ops.replay.trace import GraphBreak, Value


class Dependencies:
    """It knows the results that want a gradient, by their places among the program's."""

    def __init__(self, program: Program) -> None:
        """Raises `GraphBreak`."""
        ancestors: dict[int, set[int]] = {}  # by memory
        for call in program.trace.calls:
            memories = {value.memory for value in call.operands() if value.requires_grad}
            found = memories.union(*(ancestors.get(each, ()) for each in memories))
            for value in (*call.results, *call.writes):
                if value.requires_grad:
                    ancestors.setdefault(value.memory, set()).update(found)
        results = {at: each.memory for at, each in enumerate(program.results) if each.requires_grad}
        reached = {at: ancestors.get(memory, set()) for at, memory in results.items()}

        def count(source: Value) -> int:
            return sum(source.requires_grad and source.memory in each for each in reached.values())

        # Autograd would go on into the argument's own graph, and free it, from any result.
        if any(0 < count(value) < len(results) for value in program.inputs):
            cause = "only some of its results depend on an argument that wants a gradient"
            raise GraphBreak(cause, "compute those in a call of their own")
        self.sources = [value for value in (*program.inputs, *program.state) if count(value)]
        # Autograd runs their hooks from any result, even one that sends them nothing.
        self.partly_used = [
            tensor for value, tensor in program.state.items() if 0 < count(value) < len(results)
        ]
        self._upstream = {
            at: [other for other in results if other != at and results[other] in reached[at]]
            for at in results
        }

    def chained(self) -> dict[int, list[int]]:
        """Returns the upstream results of each one that has some or is one, the earliest first."""
        upstream = self._upstream
        involved = {at for at in upstream if upstream[at]}.union(*upstream.values())
        return {at: upstream[at] for at in sorted(involved, key=lambda at: len(upstream[at]))}

    def are_separable(self) -> bool:
        """Tells whether two results may each have a backward pass, with no graph retained."""
        return any(itertools.starmap(self._are_apart, itertools.combinations(self._upstream, 2)))

    def leave_a_graph(self, spent: Collection[int]) -> bool:
        """Tells whether another result may have a backward pass after these have had theirs."""
        others = self._upstream.keys() - spent
        return any(all(self._are_apart(other, at) for at in spent) for other in others)

    def _are_apart(self, one: int, another: int) -> bool:
        return one not in self._upstream[another] and another not in self._upstream[one]
