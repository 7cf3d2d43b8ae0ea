"""A fused update is the optimizer's own step, however the optimizer has been set up."""

import functools
import io
import types

import numpy as np
import pytest
import torch
from replay_samples import replayed_parts
from torch.optim import SGD, Adam, lr_scheduler

from replay.programs import compare, replays

at_both_levels = pytest.mark.parametrize("level", ["whole", "parts"])


def train(script, level, midway=lambda: None):
    """Runs steps that are replayed at that level, and calls `midway` before the seventh."""

    def step(batch):
        batch.x = batch.x.to(script.model.head.weight.dtype)
        loss = script.update(script.loss(batch))
        return loss if level == "whole" else loss.item()

    return script.run(step, lambda at: at == 6 and midway())


def was_fused(script):
    return any("update" in stages for stages in replayed_parts(script.captured[0]).values())


@pytest.mark.usefixtures("replaying")
@at_both_levels
@pytest.mark.parametrize(
    "make",
    [
        functools.partial(SGD, momentum=0.5, nesterov=1),
        functools.partial(SGD, nesterov=None, maximize=0),
        functools.partial(SGD, momentum=0.5, nesterov=True, foreach=True),
        functools.partial(SGD, momentum=0.5, nesterov=True, foreach=True, weight_decay=0.1),
        functools.partial(Adam, amsgrad=np.True_, maximize=0),
        lambda parameters, lr: SGD([{"params": parameters, "betas": (0.9, 0.99)}], lr),
    ],
)
def test_settings_as_a_config_gives_them(make, level, device):
    def program(script):
        script.optimizer = make(script.model.parameters(), lr=2**-6)
        return train(script, level)

    script = compare(program, device)
    assert (script.replayed(), was_fused(script)) == (level, True)


@pytest.mark.usefixtures("replaying")
@at_both_levels
def test_momentum_that_keeps_the_dtype_which_the_model_had(level, device):
    def program(script):
        script.optimizer = SGD(script.model.float().parameters(), 2**-3, 0.5, foreach=False)
        return train(script, level, script.model.double)

    assert was_fused(compare(program, device, tolerance=1e-4))


def as_a_method(optimizer, count):
    optimizer.step = types.MethodType(lambda self: (count(), SGD.step(self)), optimizer)


def under_a_scheduler(optimizer, count):
    as_a_method(optimizer, count)
    lr_scheduler.StepLR(optimizer, 3)


def over_a_scheduler(optimizer, count):
    stock = lr_scheduler.StepLR(optimizer, 3).optimizer.step
    optimizer.step = functools.wraps(stock)(lambda: (count(), stock()))


@pytest.mark.usefixtures("replaying")
@at_both_levels
@pytest.mark.parametrize("wrap", [as_a_method, under_a_scheduler, over_a_scheduler])
def test_a_step_that_is_wrapped_later(wrap, level, device):
    def program(script):
        seen = []
        return train(script, level, lambda: wrap(script.optimizer, lambda: seen.append(0))), seen

    assert was_fused(compare(program, device))


@pytest.mark.usefixtures("replaying")
@pytest.mark.parametrize(("is_first", "level"), [(True, "parts"), (False, "whole")])
def test_a_rate_that_the_step_writes_in_place(is_first, level, device):
    def program(script):
        rate = torch.tensor(2**-3, device=device)
        script.optimizer = SGD(script.model.parameters(), rate, foreach=False)

        def step(batch):
            if is_first:
                rate.mul_(0.5)
            script.update(script.loss(batch))
            rate.mul_(0.5)

        return script.run(step), rate

    assert compare(program, device).replayed() == level


@replays("whole")
def test_a_stock_optimizer_resumes_from_the_state(script):
    script.optimizer = Adam(script.model.parameters(), 2**-6)
    train(script, "whole")
    torch.save(script.optimizer.state_dict(), file := io.BytesIO())
    script.optimizer = Adam(script.model.parameters())
    script.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return [script.update(script.loss(batch)) for batch in script.data]


@pytest.mark.parametrize(("steps_last", "level"), [(False, "parts"), (True, "whole")])
@pytest.mark.usefixtures("replaying")
def test_a_schedule_that_reads_a_tensor_which_the_call_writes(steps_last, level, device):
    def program(script):
        seen = torch.ones((), device=device)
        scheduler = lr_scheduler.LambdaLR(script.optimizer, lambda _: 1 / seen.item())

        def step(batch):
            script.update(script.loss(batch))
            seen.add_(int(steps_last))
            scheduler.step()
            return None if steps_last else seen.add_(1)

        return script.run(step)

    assert compare(program, device).replayed() == level
