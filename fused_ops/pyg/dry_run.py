"""Runs a model for `explain`, and leaves no trace of it."""

import contextlib
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
import torch
from torch import nn
from torch_geometric.nn import MessagePassing

from fused_ops._torch import nn_modules
from fused_ops.pyg.layers import Patched
from fused_ops.pyg.report import Calls, Finding, Outcome, Report, recording

Value = TypeVar("Value")
# The compiler's stance is the whole process's, and two runs would restore each other's buffers.
_one_at_a_time = threading.RLock()


def explain(model: nn.Module, run: Callable[[], object]) -> Report:
    with _one_at_a_time:
        # Compiled code records nothing.
        with _undone(model), torch.compiler.set_stance("force_eager"), recording() as calls:
            run()
        rows = [row for name, module in model.named_modules() for row in _rows(name, module, calls)]
        backend = sys.modules.get("fused_ops.compiler")
        if backend is not None and any(map(nn_modules.is_compiled, model.modules())):
            with _undone(model), backend.reporting() as decisions:
                run()
            for name, operator, reason in decisions:
                path = "left to Inductor" if reason else "fused by the backend"
                rows.append(_row(name, "", "(compiled graph)", Outcome(path, reason, operator)))
    return Report(rows)


@contextlib.contextmanager
def _undone(model: nn.Module) -> Iterator[None]:
    """Has the model work on copies of its buffers, and restores its attributes and generators."""
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        copies: dict[int, torch.Tensor] = {}
        for module in model.modules():
            tensors = *module.parameters(recurse=False), *module.buffers(recurse=False)
            if any(map(nn.parameter.is_lazy, tensors)):  # its first call must complete it
                continue
            stack.callback(_restore, vars(module), vars(module).copy())
            buffers = nn_modules.buffers(module)
            stack.callback(_restore, buffers, buffers.copy())
            for name, buffer in buffers.items():
                buffers[name] = (
                    buffer if buffer is None else copies.setdefault(id(buffer), buffer.clone())
                )
        yield


def _restore(now: dict[str, Value], before: dict[str, Value]) -> None:
    for name in now.keys() - before.keys():
        del now[name]
    now.update(before)


def _rows(name: str, module: nn.Module, calls: Calls) -> list[Finding]:
    if not isinstance(module, MessagePassing):
        return []
    if id(module) in calls.outcomes:
        outcomes = list(dict.fromkeys(calls.outcomes[id(module)]))
    elif id(module) in calls.excuses:
        outcomes = [Outcome("stock", calls.excuses[id(module)])]
    elif isinstance(module, Patched):
        outcomes = [Outcome("not called")]
    else:
        outcomes = [Outcome("stock", "it is not patched")]
    kind = module.stock_class if isinstance(module, Patched) else type(module)
    qualified = f"{kind.__module__}.{kind.__qualname__}"
    return [
        _row(name or "(model)", type(module).__name__, qualified, outcome) for outcome in outcomes
    ]


def _row(name: str, layer: str, qualified_layer: str, outcome: Outcome) -> Finding:
    return Finding(name, layer, outcome.path, outcome.reason, qualified_layer, outcome.message)
