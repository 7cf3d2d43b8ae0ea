"""Decides for each call: replay it, observe it, or fall back to replaying its parts."""

import contextlib
import dataclasses
import sys
import threading
import warnings
from collections.abc import Hashable

import torch

from fused_ops._torch import capturing
from fused_ops.replay.guard.arguments import Arguments
from fused_ops.replay.guard.history import SizeHistory
from fused_ops.replay.interception import bypassed
from fused_ops.replay.observe.lines import users_line
from fused_ops.replay.observe.observation import LEAST_WORK, Observation
from fused_ops.replay.pad.sizes import Counts
from fused_ops.replay.parts import Parts
from fused_ops.replay.record import cuda_graphs
from fused_ops.replay.tally import Tally, describe
from fused_ops.replay.trace import Function, GraphBreak
from fused_ops.replay.variant import Variant

_MOST_VARIANTS, _MOST_KEYS, _MOST_ARENAS = 8, 32, 4
# A pause in observing begins after this many impure observations (a first call often is impure), or
# this many of any kind, with no replay in between.
_MOST_IMPURE, _MOST_FRUITLESS = 2, 8
# The length of a pause, in calls. It is odd, so that a loop which alternates between two kinds of
# call is not always observed at the same kind.
_FIRST_PAUSE, _LONGEST_PAUSE = 127, 8191
# Observing or recording takes as long as many eager calls. So each costs one credit, and a replay
# earns a little back.
_MOST_CREDIT, _CREDIT_PER_REPLAY, _CREDIT_AFTER_A_PAUSE = 40, 1 / 32, 4
_ON_THE_CPU = GraphBreak("nothing is replayed on the CPU", "")
_GROWING = GraphBreak("its sizes keep growing", "use batches of similar sizes")
_OBSERVED = "it was being observed"


@dataclasses.dataclass
class _Fallback:
    """The state of a pause in observing: why it began, and how many calls it has left.

    During a pause, a call that no variant admits runs its own Python, with its parts replayed.
    """

    graph_break: GraphBreak | None = None
    reason: str = ""
    calls_left: int = 0
    next_pause: int = _FIRST_PAUSE
    impure: int = 0  # impure observations since the last replay or pause
    fruitless: int = 0  # observations of any kind since then

    def begin(self, graph_break: GraphBreak) -> None:
        """Starts a pause in observing, which is about four times as long as the last one."""
        self.graph_break = graph_break.at(users_line())
        self.reason = describe(self.graph_break) if graph_break.remedy else str(graph_break)
        self.calls_left, self.impure, self.fruitless = self.next_pause, 0, 0
        self.next_pause = min(4 * self.next_pause + 3, _LONGEST_PAUSE)

    def end(self) -> None:
        """Forgets the failures so far, since a call has been replayed."""
        self.graph_break, self.impure, self.fruitless, self.next_pause = None, 0, 0, _FIRST_PAUSE


def _for_one_call(graph_break: GraphBreak) -> _Fallback:
    """Returns a fallback that leaves the next call free to be replayed or observed."""
    fallback = _Fallback()
    fallback.begin(graph_break)
    return fallback


class Replayer:
    """Handles the calls of one captured function, model or part, and holds its variants."""

    def __init__(self, name: str = "", is_part: bool = False) -> None:
        """Makes a replayer that has seen no call.

        `is_part` is for a module inside a captured call, which the user did not capture by itself.
        Its replayer gives no warnings, and gives up if the module does too little to gain.
        """
        self.name = name
        self.variants: list[Variant] = []  # the most recently used comes first
        self.parts: Parts[Replayer] = Parts(lambda: Replayer(is_part=True))
        self.methods: dict[str, Replayer] = {}  # for a captured model's other methods
        self.calls, self.tally, self.has_warned = 0, Tally(), False
        self.has_done_work = False  # `explain` leaves out a method that has done none
        self._is_part, self._credit = is_part, float(_MOST_CREDIT)
        # True of a function that builds a model and trains it, and so has new parts at each call.
        self._builds_new_parts = False
        self._last_loop = -1  # the number of the last call that was seen to run a loop of steps
        self._fallbacks = _Fallback(), _Fallback()  # without grad mode, and with it
        self._histories: dict[Hashable, SizeHistory] = {}
        self._arenas: list[cuda_graphs.Arena] = []
        self._replaying, self._observing = threading.RLock(), threading.Lock()
        # The guard that failed last. Until one does, only a new key can make a call miss.
        self._last_miss = GraphBreak("its plain arguments keep changing", "pass tensors")

    def __call__(
        self, function: Function, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        if torch.compiler.is_compiling() or bypassed.get():
            return function(*args, **kwargs)
        self.calls += 1
        fallback = self._fallbacks[torch.is_grad_enabled()]
        if fallback.calls_left and not self.variants:
            return self._fall_back(fallback, function, args, kwargs)
        arguments = Arguments(args, kwargs)
        try:
            device = _device_for(arguments)
            modes = torch.is_inference_mode_enabled(), *capturing.settings(device)
            key = (*arguments.key, device, *modes)
            self._history(key).add(arguments.sizes)
            admitted = self._admit(key, function, arguments)
        except GraphBreak as graph_break:
            fallback = _for_one_call(graph_break)
        else:
            if admitted is not None:
                return self._replay(fallback, *admitted, function, arguments)
            if fallback.calls_left:
                return self._fall_back(fallback, function, args, kwargs)
            return self._observe(fallback, key, function, arguments, device)
        # Outside the `except`, or an error of the user's would be chained to our graph break.
        return self._fall_back(fallback, function, args, kwargs)

    def __reduce__(self) -> tuple[type["Replayer"], tuple[()]]:
        """Pickles as a new replayer, since a model's copy records for itself."""
        return Replayer, ()

    def why_nothing_is_replayed(self, fallback: _Fallback | None = None) -> GraphBreak | None:
        """Returns the graph break that matters most, or None while some part may be replayed."""
        graph_break = (fallback or self._fallbacks[torch.is_grad_enabled()]).graph_break
        if graph_break is None:
            return None
        inner = []
        for part in self.parts.modules.values():
            if part.replayer.has_warned or not (found := part.replayer.why_nothing_is_replayed()):
                return None
            inner.append(found)
        # What stops a model matters more than what stops the step around it.
        if self._is_part:
            return graph_break
        return next((each for each in inner if each.remedy), graph_break)

    def _history(self, key: Hashable) -> SizeHistory:
        """Returns the history of sizes for `key`. A new one may evict the oldest."""
        if (history := self._histories.get(key)) is None:
            kept = [*self._histories.items()][1 - _MOST_KEYS :]
            self._histories = dict([*kept, (key, history := SizeHistory())])
        return history

    def _admit(
        self, key: Hashable, function: Function, arguments: Arguments
    ) -> tuple[Variant, Counts] | None:
        """Returns the first variant whose guards hold, with the batch's sizes."""
        miss = None
        for at, variant in enumerate(variants := self.variants):
            if variant.key == key:
                if not isinstance(counts := variant.admit(function, arguments), GraphBreak):
                    if at:
                        self.variants = [variant, *variants[:at], *variants[at + 1 :]]
                    return variant, counts
                miss = miss or counts
        self._last_miss = miss or self._last_miss
        return None

    def _replay(
        self,
        fallback: _Fallback,
        variant: Variant,
        counts: Counts,
        function: Function,
        arguments: Arguments,
    ) -> object:
        """Replays the call, after recording its bucket if need be. Falls back if it cannot."""
        bucket, program = variant.bucket_for(counts), variant.program
        with self._replaying:
            if (arena := self._free_arena(program.trace.device)) is None:
                cause = "earlier calls still wait for their backward pass"
                fallback = _for_one_call(GraphBreak(cause, ""))
            elif variant.is_recorded(bucket, arena) or self._record(
                fallback, variant, bucket, arena, arguments, counts
            ):
                fallback.end()
                self._credit = min(self._credit + _CREDIT_PER_REPLAY, _MOST_CREDIT)
                for stage in variant.stages:
                    self.tally.add(stage, "replayed")
                return variant.replay(bucket, arena, arguments, counts)
        return self._fall_back(fallback, function, arguments.args, arguments.kwargs)

    def _free_arena(self, device: torch.device) -> cuda_graphs.Arena | None:
        """Returns an arena whose activations no backward pass still needs, if there can be one."""
        arenas = [arena for arena in self._arenas if arena.device == device]
        for arena in arenas:
            if arena.holder() is None:
                return arena
        if len(arenas) == _MOST_ARENAS:
            return None
        self._arenas.append(cuda_graphs.backend.arena(device))
        return self._arenas[-1]

    def _record(
        self,
        fallback: _Fallback,
        variant: Variant,
        bucket: tuple[int, ...],
        arena: cuda_graphs.Arena,
        arguments: Arguments,
        counts: Counts,
    ) -> bool:
        """Records the bucket, and tells whether that worked. If not, a pause has begun."""
        if self._credit < 1:
            if not fallback.calls_left:
                fallback.begin(_GROWING if variant.recordings else self._last_miss)
            return False
        self._credit -= 1
        try:
            variant.record(bucket, arena, arguments, counts)
        except GraphBreak as graph_break:
            self.variants = [each for each in self.variants if each is not variant]
            fallback.begin(graph_break)
            return False
        return True

    def _observe(
        self,
        fallback: _Fallback,
        key: Hashable,
        function: Function,
        arguments: Arguments,
        device: torch.device,
    ) -> object:
        """Makes the call as written and learns from it. Pauses instead if that has not paid off."""
        args, kwargs = arguments.args, arguments.kwargs
        if fallback.fruitless >= _MOST_FRUITLESS or self._credit < 1:
            fallback.begin(self._last_miss)
            self.variants = [variant for variant in self.variants if variant.replays]
            return self._fall_back(fallback, function, args, kwargs)
        if sys.gettrace() is not None:
            cause = "it cannot be observed under a debugger or a coverage tool"
            fallback = _for_one_call(GraphBreak(cause, "run it without"))
            return self._fall_back(fallback, function, args, kwargs)
        if not self._observing.acquire(blocking=False):  # another thread or an outer call has it
            self._count_eager(_OBSERVED)
            return function(*args, **kwargs)
        with contextlib.ExitStack() as stack:
            stack.callback(self._observing.release)

            def on_loop(observation: Observation) -> None:
                """Has the rest of a long call, such as an epoch, replay the parts found so far."""
                self.parts.update(observation)
                stack.enter_context(self.parts.intercepted())
                fallback.impure, self._last_loop = _MOST_IMPURE, self.calls

            self._credit, fallback.fruitless = self._credit - 1, fallback.fruitless + 1
            observation = Observation(function, arguments, device, on_loop)
            result = observation.run()
            self.parts.update(observation)
            self._learn(fallback, key, observation)
            self._count_eager(fallback.reason if fallback.calls_left else _OBSERVED)
            self._warn_if_nothing_is_replayed(fallback)
            if self._builds_new_parts and self._last_loop == self.calls:  # observe the next one too
                fallback.calls_left, self._credit = 0, self._credit + 1
        return result

    def _learn(self, fallback: _Fallback, key: Hashable, observation: Observation) -> None:
        """Makes a variant of the call if it was pure and is likely to come again."""
        self.has_done_work |= observation.work >= LEAST_WORK
        pattern = self._history(key).pattern_for(observation.arguments.sizes)
        if self._is_part and observation.work < LEAST_WORK and not observation.parts:
            fallback.begin(GraphBreak("it does too little to gain", ""))
        elif observation.graph_break is not None:
            fallback.impure += 1
            if fallback.impure >= _MOST_IMPURE or fallback.graph_break is not None:
                fallback.begin(observation.graph_break)
        elif pattern is not None:
            try:
                variant = Variant(
                    key, observation, pattern, self._replaying, self.tally.add_backward
                )
            except GraphBreak as graph_break:
                fallback.begin(graph_break.at(observation.last_line))
            else:
                self.variants = [variant, *self.variants[: _MOST_VARIANTS - 1]]

    def _fall_back(
        self,
        fallback: _Fallback,
        function: Function,
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> object:
        """Runs the call's own Python, with its parts replayed."""
        fallback.calls_left, parts = max(fallback.calls_left - 1, 0), self.parts
        if not fallback.calls_left:
            self._credit = max(self._credit, _CREDIT_AFTER_A_PAUSE)
        self._count_eager(fallback.reason)
        if not (parts.modules or parts.optimizers):
            self._warn_if_nothing_is_replayed(fallback)
            return function(*args, **kwargs)
        calls = parts.module_calls()
        with parts.intercepted():
            result = function(*args, **kwargs)
        calls = parts.module_calls() - calls
        self._credit = min(self._credit + calls * _CREDIT_PER_REPLAY, _MOST_CREDIT)
        if parts.modules and not calls and self._credit > _CREDIT_AFTER_A_PAUSE:
            fallback.calls_left = 0  # it may have moved on to another model, as for a new fold
            self._builds_new_parts = self._last_loop == self.calls - 1
        else:
            self._warn_if_nothing_is_replayed(fallback)
        return result

    def _count_eager(self, reason: str) -> None:
        self.tally.add("forward", "eager", reason)

    def _warn_if_nothing_is_replayed(self, fallback: _Fallback) -> None:
        if self._is_part or self.has_warned:
            return
        graph_break = self.why_nothing_is_replayed(fallback)
        if graph_break is not None and graph_break.remedy and graph_break.line is not None:
            self.has_warned = True
            message = f"fused_ops.capture runs this call eagerly. {describe(graph_break)}."
            warnings.warn_explicit(message, UserWarning, *graph_break.line)


def _device_for(arguments: Arguments) -> torch.device:
    """Returns the device on which the call could be replayed. Raises `GraphBreak`."""
    if (device := cuda_graphs.backend.device_for(arguments.tensors)) is None:
        raise _ON_THE_CPU.at(None)
    cuda_graphs.backend.require_usable(device)
    if (context := capturing.watching_context()) is not None:
        raise GraphBreak(f"it is called under {context}", "call it without that")
    return device
