"""A captured call leaves behind all that the eager call does."""

import collections
import contextlib
import copy
import io
import itertools
import logging
import random
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from replay.programs import compare, replays


@replays("parts")
def test_a_counter_in_a_closure(script):
    graphs = 0

    def step(batch):
        nonlocal graphs
        graphs += batch.num_graphs
        return script.update(script.loss(batch))

    return script.run(step), graphs


@replays("parts")
def test_a_meter_with_slots(script):
    class Meter:
        __slots__ = "count", "total"

        def add(self, value):
            self.count, self.total = self.count + 1, self.total + value

    meter = Meter()
    meter.count = meter.total = 0
    script.run(lambda batch: meter.add(script.update(script.loss(batch))))
    return meter.count, meter.total


@replays("parts")
def test_a_counter_on_a_class_and_on_a_function(script):
    class Stats:
        steps = 0

    def tick(seen=[]):  # noqa: B006
        seen.append(None)
        tick.calls = len(seen)

    def step(batch):
        Stats.steps += 1
        tick()
        return script.update(script.loss(batch))

    return script.run(step), Stats.steps, tick.calls


@replays("parts")
def test_a_window_that_is_already_full_of_the_same_value(script):
    """Its length stays the same, and at first so do its items."""
    window = collections.deque([0, 0, 0], maxlen=3)
    script.run(lambda batch: (window.append(batch.num_nodes // 100), script.loss(batch))[1])
    return [*window]


@replays("parts")
def test_a_set_and_a_counter_of_sizes(script):
    seen, counts = set(), collections.Counter()

    def step(batch):
        seen.add(batch.num_nodes > 100)
        counts[batch.num_graphs] += 1
        return script.update(script.loss(batch))

    return script.run(step), len(seen), dict(counts)


@replays("parts")
def test_iterators_and_generators(script):
    weights, halves = itertools.cycle([1.0, 1.0, 1.0, 1.0, 3.0]), (0.5**at for at in range(99))
    return script.run(
        lambda batch: script.update(script.loss(batch) * next(weights)) * next(halves)
    )


@replays("parts")
def test_prints_logs_and_warnings(script):
    text, logger = io.StringIO(), logging.Logger("test")
    logger.addHandler(logging.StreamHandler(text))

    def run(speak):
        script.run(lambda batch: (speak("."), script.update(script.loss(batch))))

    with contextlib.redirect_stdout(text), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run(print), run(logger.error), run(lambda text: warnings.warn(text, stacklevel=1))
    return text.getvalue().count("."), sum(str(each.message) == "." for each in caught)


@replays("parts")
def test_generators_of_random_numbers_on_the_host(script):
    for draw in (random.random, np.random.rand, np.random.default_rng(0).random):
        script.run(lambda batch, draw=draw: script.update(script.loss(batch) * (draw() < 2)))
        last = draw()
    return last, random.random(), np.random.rand()


@replays("parts")
def test_a_seed_that_is_set_inside(script):
    def step(batch):
        torch.manual_seed(3)
        return script.loss(batch) + torch.rand((), device=script.device)

    return script.run(step)


@replays("parts")
def test_a_clock(script):
    started = time.monotonic()
    step = lambda batch: (script.loss(batch), time.monotonic() - started)  # noqa: E731
    times = [elapsed for _, elapsed in script.run(step)]
    return len({*times})


@replays("parts")
def test_a_write_to_a_numpy_array(script):
    totals = np.zeros(2)

    def step(batch):
        totals[1] += 1
        return script.update(script.loss(batch))

    return script.run(step), totals


@replays("parts")
def test_a_counter_in_a_tensor_on_the_host(script):
    """On the CPU's stand-in the host is the device, so the list keeps it from being whole."""
    steps, log = torch.zeros((), device="cpu"), []
    script.run(lambda batch: (steps.add_(1), log.append(0), script.update(script.loss(batch))))
    return steps


@replays("whole")
def test_totals_in_tensors_on_the_device(script):
    total, means = script.place(torch.zeros(())), script.place(torch.zeros(8))

    def step(batch):
        total.add_(script.update(script.loss(batch)) * batch.num_graphs)
        means.lerp_(batch.x.mean(0), 0.25)

    return script.run(step), total, means


@replays("whole")
def test_a_mode_that_is_set_and_put_back(script):
    norm = script.place(nn.BatchNorm1d(8))

    def step(batch):
        norm.eval()
        frozen = norm(batch.x).sum()
        norm.train()
        return frozen + norm(batch.x).square().sum()

    return script.run(step, lambda at: norm.train(at != 7)), norm.state_dict(), norm.training


@replays("whole")
def test_an_attribute_that_is_set_to_the_same_each_time(script):
    def step(batch):
        script.phase = 1
        return script.update(script.loss(batch))

    phases = []

    def between(at):
        phases.append(vars(script).get("phase"))
        script.phase = 2 if at == 8 else 1

    return script.run(step, between), phases


@replays("parts")
def test_a_setting_of_the_optimizer_for_one_step(script):
    def step(batch):
        (group,) = script.optimizer.param_groups
        group["momentum"] = 0.25
        loss = script.update(script.loss(batch))
        group["momentum"] = 0.5
        return loss

    return script.run(step)


@replays("whole")
def test_what_a_call_writes_into_its_batch(script):
    def step(batch):
        batch.x = batch.x.relu()
        batch.scores = script.model(batch).detach()
        del batch.bonds

    script.run(step)
    return [(batch.x, batch.scores, "bonds" in batch) for batch in script.data]


@replays("whole")
def test_a_model_that_keeps_its_last_activation(script):
    class Keeping(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = script.model

        def forward(self, batch):
            self.last = self.inner(batch)
            return self.last * 2

    model, kept = script.capture(Keeping()), []
    for batch in script.data:
        script.update(model(batch).sum() + model.last.square().sum())
        kept.append(model.last.detach())
    return kept


class Caching(nn.Module):
    """Each method stores a tensor, and all but the first also depend on the one that was there."""

    def __init__(self):
        super().__init__()
        self.kept, self.rows, self.is_cached = None, 0, False

    def fresh(self, x):
        if not self.is_cached or self.kept is None:
            self.rows, self.kept = x.size(0), (x.mean(0), None)
        return x - self.kept[0]

    def previous(self, x):
        old = self.kept
        self.kept = x.mean(0)
        return x if old is None else x - old

    def in_one_line(self, x):
        self.kept = x.mean(0) + (0 if self.kept is None else self.kept)
        return x - self.kept

    def through_a_copy(self, x):
        twin = copy.copy(self)
        self.kept = x.mean(0)
        return twin.centre(x)

    def by_identity(self, x):
        is_new = self.kept is not x
        self.kept = x
        return x * is_new

    def centre(self, x):
        return x if self.kept is None else x - self.kept


@pytest.mark.usefixtures("replaying")
@pytest.mark.parametrize(
    "method", ["fresh", "previous", "in_one_line", "through_a_copy", "by_identity"]
)
def test_a_store_is_replayed_only_if_the_old_value_is_not_read(method, device):
    def program(script):
        module, states, function = Caching(), [], vars(Caching)[method]
        script.data.insert(6, script.data[5])

        def between(at):
            states.append((module.kept, module.rows))
            module.is_cached = at >= 9

        return script.run(lambda batch: function(module, batch.x), between), states

    assert (compare(program, device).replayed() == "whole") == (method == "fresh")


@replays("parts")
def test_an_exception_that_is_raised_now_and_then(script):
    failures = []

    def step(batch):
        try:
            loss = script.loss(batch)
            if batch.num_nodes > 100:
                raise OverflowError
        except OverflowError:
            failures.append(batch.num_nodes)
        else:
            script.update(loss)
        failures.append(0)

    return script.run(step), failures


@replays("parts")
def test_a_write_that_torchscript_makes(script):
    halve = torch.jit.CompilationUnit("def halve(x: Tensor):\n  x.div_(2)\n").halve
    scale = script.place(torch.ones(()))
    return script.run(lambda batch: (halve(scale), script.loss(batch).detach() * scale)[1]), scale


@replays("parts")
def test_a_finalizer_of_an_object_that_the_call_makes(script):
    ended = []

    class Timer:
        def __del__(self):
            ended.append(0)

    return script.run(lambda batch: (Timer(), script.update(script.loss(batch)))[1]), ended


@replays("parts")
def test_copies_that_are_made_inside_the_call(script):
    kept = []

    def step(batch):
        loss = script.update(script.model.forward(batch).sum())
        kept.extend(duplicate(script.model) for duplicate in (copy.copy, copy.deepcopy))
        return loss

    return script.run(step), [len(vars(each)) for each in kept]


@replays("parts")
def test_a_store_by_a_computed_name_and_a_file_that_numpy_writes(script):
    totals = np.zeros(2)

    def store(batch):
        script.model.__setattr__(f"loss_{1}", script.update(script.loss(batch)))

    with tempfile.NamedTemporaryFile() as file:
        path, sizes = Path(file.name), []

        def between(at):
            sizes.append(path.stat().st_size), path.write_text("")

        script.run(lambda batch, to=file.name: (totals.tofile(to), script.loss(batch)), between)
    return script.run(store), script.model.loss_1, sizes


@replays("parts")
def test_an_encoder_whose_fast_path_zeroes_its_padding(script):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder = script.place(nn.TransformerEncoder(layer, 2)).eval()
    padding = (torch.arange(6) >= torch.tensor([[3], [6]])).to(script.device)

    @torch.no_grad()
    def encode(batch):
        return script.model(batch), encoder(batch.x[:12].view(2, 6, 8), None, padding)

    return script.run(encode)
