"""Decides for each call: replay it, record it, observe it, or leave it to run as it is."""

import collections
import contextvars
import copy
import sys
import warnings
from collections.abc import Hashable
from typing import NamedTuple

import torch

from fused_ops._torch import capturing, tracers
from fused_ops.replay.guard.arguments import Arguments
from fused_ops.replay.guard.variant import Variant, keeps_changing
from fused_ops.replay.guard.watch import Watch
from fused_ops.replay.observe.observation import Observation
from fused_ops.replay.observe.observer import users_line
from fused_ops.replay.observe.varying import difference
from fused_ops.replay.pad.program import Sizes
from fused_ops.replay.record import cuda_graphs
from fused_ops.replay.trace import Function, GraphBreak, Trace

bypassed = contextvars.ContextVar("bypassed", default=False)
_MOST_VARIANTS, _MOST_NOTES, _MOST_TRACES = 8, 16, 6
# After so many observations that lead nowhere, only that many in each period of calls are made.
_PATIENCE, _PERIOD = 8, 512
# Observing or recording costs as much as many eager calls, so only replays earn the right to more.
_CREDIT, _EARNED = 64, 1 / 128
_ON_THE_CPU = GraphBreak("nothing is replayed on the CPU", "")


class _Note(NamedTuple):
    """Observed calls that did the same, or what stood in their way."""

    key: Hashable
    watch: Watch
    traces: list[Trace]
    obstacle: GraphBreak | None


class Replayer:
    def __init__(self) -> None:
        self.variants: list[tuple[Hashable, Variant]] = []  # the last used is first
        self.replays, self.eager_calls = 0, collections.Counter[str]()
        self._notes: collections.deque[_Note] = collections.deque(maxlen=_MOST_NOTES)
        self._arenas: dict[torch.device, cuda_graphs.Arena] = {}
        self._fruitless, self._credit = 0, float(_CREDIT)
        cause = "its plain arguments, or the number of graphs, keep changing"
        self._miss = GraphBreak(cause, "pass tensors, and batches of one number of graphs")

    def __call__(
        self, function: Function, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        if torch.compiler.is_compiling() or tracers.is_observed() or bypassed.get():
            return function(*args, **kwargs)
        arguments = Arguments(args, kwargs)
        device = cuda_graphs.device_for(arguments.tensors)
        if device is None:
            self._give_way(_ON_THE_CPU)
            return function(*args, **kwargs)
        key = (*arguments.key, device, *capturing.settings(device))
        try:
            cuda_graphs.require_usable(device)
            if (interloper := capturing.interloper()) is not None:
                raise GraphBreak(f"it is called under {interloper}", "call it without that")
            miss = None
            for at, (its_key, variant) in enumerate(self.variants):
                if its_key == key:
                    if not isinstance(counts := variant.admit(arguments), GraphBreak):
                        self.variants.insert(0, self.variants.pop(at))
                        return self._replay(key, variant, arguments, counts)
                    miss = miss or counts
            notes = self._notes_for(key, miss)
        except GraphBreak as obstacle:
            self._give_way(obstacle)
        else:
            return self._observe(function, arguments, key, device, notes)
        return function(*args, **kwargs)

    def __reduce__(self) -> tuple[type["Replayer"], tuple[()]]:
        """A model's copy records for itself."""
        return Replayer, ()

    def _replay(
        self, key: Hashable, variant: Variant, arguments: Arguments, counts: Sizes
    ) -> object:
        bucket, device = variant.bucket_for(counts), variant.program.trace.device
        if bucket not in variant.recordings:
            self._notes_about(key)  # raises if a recording has failed before
            self._spend(GraphBreak("its sizes keep growing", "use batches of similar sizes"))
            if device not in self._arenas:
                self._arenas[device] = cuda_graphs.Arena(device)
            try:
                variant.record(bucket, self._arenas[device])
            except GraphBreak as obstacle:
                # A copy has no traceback, which would keep the recording's memory.
                self._notes.appendleft(_Note(key, variant.watch, [], copy.copy(obstacle)))
                raise
        self.replays, self._fruitless = self.replays + 1, 0
        self._credit = min(self._credit + _EARNED, _CREDIT)
        return variant.replay(bucket, arguments, counts)

    def _notes_about(self, key: Hashable) -> tuple[list[_Note], str | None]:
        """Those that still hold, and why the newest other does not. Raises a known obstacle."""
        notes, outdated = [], None
        for note in self._notes:
            if note.key == key:
                if (changed := note.watch.change()) is not None:
                    outdated = outdated or changed
                elif note.obstacle is not None:
                    raise copy.copy(note.obstacle)
                else:
                    notes.append(note)
        return notes, outdated

    def _notes_for(self, key: Hashable, miss: GraphBreak | None) -> list[_Note]:
        """Those that the call may be compared with. Raises unless it is worth observing."""
        notes, changed = self._notes_about(key)
        if sys.getprofile() is not None:
            raise GraphBreak("it cannot be observed under a profiler", "start that later")
        self._fruitless += 1
        if (self._fruitless - 1) % _PERIOD >= _PATIENCE:
            raise copy.copy(self._miss)
        self._spend(self._miss)
        if changed is not None and not notes:
            miss = keeps_changing(f"`{changed}`")
        self._miss = miss or self._miss
        return notes

    def _spend(self, otherwise: GraphBreak) -> None:
        if self._credit < 1:
            raise copy.copy(otherwise)
        self._credit -= 1

    def _observe(
        self,
        function: Function,
        arguments: Arguments,
        key: Hashable,
        device: torch.device,
        notes: list[_Note],
    ) -> object:
        observation = Observation(function, arguments, device)
        traces, obstacle = [observation.trace], observation.obstacle
        if all(it.device != device for it in observation.trace.values):
            obstacle = _ON_THE_CPU
        for note in notes if obstacle is None else ():
            if (unlike := difference(note.traces[-1], observation.trace)) is None:
                traces = [*note.traces[1 - _MOST_TRACES :], observation.trace]
                self._notes.remove(note)
                break
            if note is notes[0]:
                self._miss = unlike
        if len(traces) > 1:
            try:
                self.variants.insert(0, (key, Variant(observation, traces)))
            except GraphBreak as found:
                obstacle = copy.copy(found)
            else:
                del self.variants[_MOST_VARIANTS:]
        self._notes.appendleft(_Note(key, observation.watch, [] if obstacle else traces, obstacle))
        if obstacle is None:
            self.eager_calls["it was being observed"] += 1
        else:
            self._give_way(obstacle)
        return observation.result

    def _give_way(self, obstacle: GraphBreak) -> None:
        cause, remedy = obstacle.args
        if not remedy:  # nor is there anything to warn of
            self.eager_calls[cause] += 1
            return
        file, number = obstacle.line or users_line()
        self.eager_calls[reason := f"{file}:{number}: {obstacle}"] += 1
        if self.eager_calls[reason] == 1:
            message = f"fused_ops.capture runs this call eagerly. {reason}."
            warnings.warn_explicit(message, UserWarning, file, number)
