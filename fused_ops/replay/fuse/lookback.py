"""What a pattern may ask about the calls before the one that it looks at."""

import collections
from collections.abc import Iterator

from fused_ops import _torch
from fused_ops.replay.trace import Call, Trace, Value, values_in


class Lookback:
    """Goes through the calls of a trace, and collects in `calls` those that are to be made."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.calls = trace, list[Call]()
        self._uses = collections.Counter(values_in(_torch.pytree.tree_leaves(trace.result)))
        self._uses.update(value for call in trace.calls for value in call.operands())
        self._writes = collections.defaultdict[int, list[int]](list)  # when, for each memory
        for at, call in enumerate(trace.calls):
            for value in call.writes:
                self._writes[value.memory].append(at)
        self._made: dict[Value, tuple[int, Call]] = {}
        self._now = 0
        names = [call.name for call in trace.calls]
        passes = [at for at, name in enumerate(names) if name in ("backward", "autograd.grad")]
        self._last_backward = max(passes) if "backward" in names else None

    def __iter__(self) -> Iterator[Call]:
        for at, call in enumerate(self.trace.calls):
            self._now = at
            yield call

    def keep(self, call: Call) -> None:
        """Adds a call in the place of the current one."""
        self.calls.append(call)
        self._made.update(dict.fromkeys(call.results, (self._now, call)))

    def absorb(self, earlier: Call) -> None:
        """Drops an earlier call, whose work a later one takes on."""
        self.calls = [call for call in self.calls if call is not earlier]

    def replace(self, earlier: Call, call: Call) -> None:
        """Puts `call` in the place of an earlier one."""
        self.calls = [call if kept is earlier else kept for kept in self.calls]

    def maker(self, value: object, *names: str, alone: bool = True) -> Call | None:
        """Returns the call that made `value`, if it could as well be made now.

        `alone` asks that `value` has only one use.
        """
        if not isinstance(value, Value) or value not in self._made:
            return None
        since, call = self._made[value]
        if (
            call.name not in names
            or "out" in call.kwargs
            or value is not call.results[0]
            or call.modes != self.trace.calls[self._now].modes
            or (alone and self._uses[value] != 1)
        ):
            return None
        memories = {x.memory for x in (value, *call.operands())}
        is_stale = any(since < at < self._now for memory in memories for at in self._writes[memory])
        return None if is_stale else call

    def is_fresh_from(self, value: object, name: str) -> bool:
        """Tells whether such a call made `value` for its one user, who may have written it."""
        if not isinstance(value, Value) or value not in self._made:
            return False
        return self._made[value][1].name == name and self._uses[value] == 1

    def is_safe_to_save(self, value: Value) -> bool:
        """Tells whether `value` stays as it is until the last backward pass that may read it."""
        if self._last_backward is None:  # the caller runs that pass, and may write state before it
            is_state = any(value.memory == held.memory for held in self.trace.state)
            return not is_state and max(self._writes[value.memory], default=-1) < self._now
        return not any(self._now <= at < self._last_backward for at in self._writes[value.memory])
