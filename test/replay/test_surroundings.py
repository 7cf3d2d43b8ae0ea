"""Observing a call is safe beside other threads, under Ctrl-C, and under a debugger."""

import gc
import itertools
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from fallbacks import any_fallback, expect_fallback
from replay_samples import assert_alike, calls, copies, no_warnings, state_of
from torch_geometric.nn import SAGEConv

from fused_ops._torch import tracers
from fused_ops.replay.observe.modes import sorted_form
from fused_ops.replay.record.cuda_graphs import _recording_stream
from replay.programs import Script

pytestmark = pytest.mark.usefixtures("replaying")


def process_state(script):
    """Returns all that observing or intercepting a call changes for a while."""
    holders = *script.model.modules(), script.optimizer
    return {
        "trace function": sys.gettrace(),
        "modes": tracers.function_modes(),
        "collector": (gc.isenabled(), [*gc.callbacks]),
        "autograd": (torch.is_grad_enabled(), torch.autograd.is_multithreading_enabled()),
        "compiler": torch._dynamo.eval_frame._stance.stance,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "classes": [*map(type, holders)],
        "attributes": [sorted(vars(holder)) for holder in holders],
        "batches": [[*map(type, batch.to_dict().values())] for batch in script.data],
    }


class Interrupter:
    """Raises `KeyboardInterrupt` at the nth call of a function, as a signal's handler would."""

    def __init__(self, count):
        self.count, self.calls = count, itertools.count()

    def __call__(self, frame, event, _):
        is_watched = frame.f_code.co_name in ("forward", "call", "_run_call", "add_line")
        if event == "call" and is_watched and next(self.calls) == self.count:
            raise KeyboardInterrupt


@pytest.mark.parametrize("logs", [False, True])
@any_fallback()
def test_ctrl_c_at_any_moment_leaves_nothing_changed(logs, device):
    for count in itertools.count():
        script, log = Script(device, True), []

        def step(batch, script=script, log=log):
            loss = script.update(script.loss(batch))
            return log.append(loss) if logs else loss

        step(script.data[0])
        before, captured = process_state(script), script.capture(step)
        sys.setprofile(Interrupter(int(2.2**count)))
        try:
            for batch in script.data[:6]:
                captured(batch)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        assert process_state(script) == before
        for batch in script.data[:7]:
            captured(batch)
        assert script.replayed() == ("parts" if logs else "whole")
    assert count > 6


def test_another_thread_sees_nothing_of_an_observation(device):
    script, seen = Script(device, True), []
    layer = script.place(SAGEConv(8, 8))

    def look():
        batch = script.data[0]
        seen.append(
            (sys.gettrace(), tracers.function_modes(), type(batch.x), type(batch.num_nodes))
        )
        assert_alike(layer(batch.x, batch.edge_index), expected)

    def interject(frame, event, _):
        if event == "call" and frame.f_code is type(script.model).forward.__code__:
            (thread := threading.Thread(target=look)).start()
            thread.join()

    expected = layer(script.data[0].x, script.data[0].edge_index)
    step = script.capture(lambda batch: layer(batch.x, batch.edge_index).sum() + script.loss(batch))
    sys.setprofile(interject)
    try:
        for batch in script.data[:4]:
            step(batch)
    finally:
        sys.setprofile(None)
    assert seen == [(None, [], torch.Tensor, int)] * 3  # two calls and a dry run
    assert calls(step, "replayed") == 2


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("frequent_switches")
def test_threads_that_share_a_captured_model_from_its_first_call(device):
    script = Script(device, True)
    with torch.no_grad():
        expected = [*map(script.model, script.data)]
    model, together = script.capture(script.model), threading.Barrier(3)

    @torch.no_grad()
    def serve(_):
        together.wait()
        return [*map(model, script.data)]

    with ThreadPoolExecutor(3) as pool:
        assert_alike([*pool.map(serve, range(3))], [expected] * 3)
        so_far = calls(model, "replayed")  # may be 0: while one observes, the others run eagerly
        assert_alike([*pool.map(serve, range(3))], [expected] * 3)
    assert calls(model, "replayed") - so_far == 3 * len(script.data)


@expect_fallback()
def test_a_debugger_sees_every_line_and_keeps_its_trace_function(device):
    script, entered = Script(device, True), []

    def debugger(frame, event, _):
        entered.append(frame.f_code is Script.loss.__code__)

    step = script.capture(lambda batch: script.update(script.loss(batch)))
    sys.settrace(debugger)
    try:
        with pytest.warns(UserWarning, match="under a debugger"):
            [step(batch) for batch in script.data]
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(None)
    assert sum(entered) == len(script.data)
    [step(batch) for batch in script.data]
    assert script.replayed() == "whole"


def test_an_error_in_the_users_code_is_raised_once_as_it_is(device):
    script, before = Script(device, True), []

    def step(batch):
        if batch.num_nodes > 100:
            raise LookupError("too large")
        return script.update(script.loss(batch))

    step = script.capture(step)
    with no_warnings():
        for batch in script.data:
            if batch.num_nodes <= 100:
                step(batch)
                continue
            before = copies(state_of(script.model))
            with pytest.raises(LookupError, match="too large"):
                step(batch)
            assert_alike(state_of(script.model), before, 0)
    assert calls(step, "replayed") == 7


@any_fallback()
@pytest.mark.filterwarnings("ignore:fused_ops")
@pytest.mark.parametrize(
    ("compiles", "logs", "replayed"),
    [("module", False, "whole"), ("module", True, "parts"), ("function", False, "nothing")],
)
def test_compiled_code_inside_a_captured_step(compiles, logs, replayed, device, fresh_compiler):
    ours, stock = Script(device, True), Script(device, False)
    target = ours.model if compiles == "module" else ours.model.forward
    compiled = torch.compile(target, backend="aot_eager", dynamic=True)
    before = dict(vars(compiled))

    @ours.capture
    def step(batch):
        loss = ours.update(compiled(batch).square().sum())
        return torch.tensor(loss.item(), dtype=loss.dtype, device=device) if logs else loss

    for batch in ours.data[:7]:
        assert_alike(step(batch), stock.update(stock.model(batch).square().sum()), 1e-6)
    assert (ours.replayed(), vars(compiled)) == (replayed, before)


@pytest.mark.parametrize("name", ["index_select", "index_add_", "scatter_add_"])
def test_the_sorted_forms_that_keep_observed_calls_repeatable(name, device):
    index, found = torch.tensor([2, 0, 2], device=device), []
    for run in (sorted_form, lambda function, args: function(*args)):
        x = torch.arange(6.0, device=device).view(3, 2).requires_grad_()
        rest = {"index_select": [index], "index_add_": [index, x * x]}
        args = rest.get(name, [index[:, None].expand(3, 2), x * x])
        out = run(getattr(torch.Tensor, name), [x + 1, 0, *args])
        found.append((out, torch.autograd.grad(out.square().sum(), x)))
    assert_alike(*found, 0)


@pytest.mark.cuda
def test_the_stream_that_records_is_none_of_torchs():
    pooled = {torch.cuda.Stream(priority=-at % 2).cuda_stream for at in range(256)}
    assert _recording_stream(torch.device("cuda", 0)).cuda_stream not in pooled


@any_fallback()
def test_a_process_that_is_forked_during_a_call_is_not_observed(device):
    script, statuses = Script(device, True), []

    def step(batch):
        if (child := os.fork()) == 0:
            try:
                os._exit(sys.gettrace() is not None or bool(tracers.function_modes()))
            finally:
                os._exit(2)  # or the child would go on to run the other tests
        statuses.append(os.waitpid(child, 0)[1])
        return script.loss(batch)

    script.capture(step)(script.data[0])
    assert statuses == [0]


def test_parameters_can_be_swapped_after_a_recording(device):
    script = Script(device, True)
    script.run(lambda batch: script.loss(batch).detach())
    bias = script.model.head.bias
    torch.utils.swap_tensors(bias, torch.nn.Parameter(torch.ones_like(bias)))
    assert_alike(script.captured[0](script.data[0]), script.loss(script.data[0]))
