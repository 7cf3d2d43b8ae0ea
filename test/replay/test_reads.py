"""A replay notices a change to anything that the call reads, and to any use of a size."""

import collections
import dataclasses
import enum
import importlib
import logging
import math
import os
import sys
import types
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from replay.programs import compare, replays


class Phase(enum.Enum):
    WARM_UP, MAIN = 1, 3


@dataclasses.dataclass
class Options:
    weight: float = 1.0
    unit: str = "eV"

    @property
    def doubled(self):
        return 2 * self.weight


class Attributes(dict):
    def __getattr__(self, name):
        return self[name]


class Slotted:
    __slots__ = ("weight",)


def read_and_write(kind):
    """Returns a function that reads a weight from that kind of place, and one that writes it."""
    options, base = Options(), type("Base", (), {"weight": 1.0})
    child, array, module = type("Child", (base,), {})(), np.ones((2, 2)), types.ModuleType("config")
    deep, ordered = {"a": [(Attributes(b=options),)]}, collections.OrderedDict(a=1.0, b=3.0)
    slotted, flags, raw, host = Slotted(), set(), bytearray(1), torch.ones((), device="cpu")
    named, weight = {"a": 1.0}, 1.0
    slotted.weight, module.weight, options.phase = 1.0, 1.0, Phase(1)

    def late(name):
        if name != "anything":
            raise AttributeError(name)
        return weight

    sys.modules["config"], module.__getattr__ = module, late

    def default(weight=1.0):
        return weight

    def rebind():
        nonlocal weight
        weight = 3.0

    def setter(owner, name="weight", value=3.0):
        return lambda: setattr(owner, name, value)

    return {
        "a closure": (lambda: weight, rebind),
        "a property": (lambda: options.doubled, setter(options)),
        "a base class": (lambda: child.weight, setter(base)),
        "a class that comes to hide its base": (lambda: child.weight, setter(type(child))),
        "an instance that comes to hide its class": (lambda: child.weight, setter(child)),
        "a new __dict__": (lambda: options.weight, setter(options, "__dict__", {"weight": 3.0})),
        "another class": (lambda: child.weight, setter(child, "__class__", Options)),
        "nested containers": (lambda: deep["a"][0][0].b.weight, setter(options)),
        "a slot": (lambda: slotted.weight, setter(slotted)),
        "a module": (lambda: module.weight, setter(module)),
        "a late attribute": (lambda: getattr(options, "late", 1.0), setter(options, "late")),
        "a function's late attribute": (
            lambda: getattr(default, "late", 1),
            setter(default, "late"),
        ),
        "a tensor's late attribute": (lambda: getattr(host, "late", 1), setter(host, "late")),
        "a module by its name": (lambda: importlib.import_module("config").weight, setter(module)),
        "a module's __getattr__": (lambda: module.anything, rebind),
        "a computed name": (lambda: getattr(options, "wei" + "ght"[:3]), setter(options)),
        "vars": (lambda: sum(vars(module).get(k, 0) for k in ["weight"]), setter(module)),
        "an enum": (lambda: options.phase.value, setter(options, "phase", Phase.MAIN)),
        "a default": (lambda: default(), setter(default, "__defaults__", (3.0,))),
        "a method": (
            lambda: options.doubled,
            setter(options, "__class__", type("O", (), {"doubled": 3.0})),
        ),
        "a view of an array": (lambda: float(array[1:].sum()), lambda: array.T[0].fill(3)),
        "a set": (lambda: 1 + ("late" in flags), lambda: flags.add("late")),
        "an order": (lambda: next(iter(ordered.values())), lambda: ordered.move_to_end("a")),
        "a renamed key": (lambda: named.get("a", 3.0), lambda: named.update(b=named.pop("a"))),
        "an equal value": (lambda: 1 + isinstance(options.weight, int), setter(options, value=1)),
        "a format": (lambda: len("{0.unit}".format(options)), setter(options, "unit", "kcal")),  # noqa: UP030, UP032
        "bytes": (lambda: 1 + raw[0], lambda: raw.__setitem__(0, 2)),
        "a host tensor": (lambda: float(host), lambda: host.numpy().fill(3)),
        "the environment": (
            lambda: len(os.environ.get("WEIGHT", ".")),
            lambda: os.environ.update(WEIGHT="..."),
        ),
        "sys.argv": (lambda: len(sys.argv), lambda: sys.argv.append("")),
        "a global": (lambda: globals().get("late", 1.0), lambda: globals().update(late=3.0)),
    }[kind]


KINDS = {
    "whole": """
        a closure, a property, a base class, a class that comes to hide its base,
        an instance that comes to hide its class, a new __dict__, another class, nested containers,
        a slot, a module, a late attribute, the environment, an enum, a default, a method,
        a view of an array, a set, an order, a renamed key, an equal value, sys.argv, a format,
        a function's late attribute, a tensor's late attribute, a module's __getattr__
    """,
    "parts": "bytes, a computed name, vars, a global, a module by its name",
}


@pytest.mark.usefixtures("replaying")
@pytest.mark.parametrize(
    ("kind", "replayed"),
    [(kind.strip(), replayed) for replayed, kinds in KINDS.items() for kind in kinds.split(",")]
    + [("a host tensor", None)],
)
def test_a_weight_that_changes_in(kind, replayed, device):
    def program(script):
        read, write = read_and_write(kind)
        with mock.patch.dict(os.environ), mock.patch.dict(globals()), mock.patch("sys.argv", [""]):
            step = lambda batch: script.update(script.loss(batch) * read())  # noqa: E731
            results = script.run(step, lambda at: at == 6 and write())
        del sys.modules["config"]
        return results

    found = compare(program, device).replayed()
    assert found == replayed if replayed else found != "nothing"


def hooks(script):
    model, optimizer, modules = script.model, script.optimizer, nn.modules.module
    halve = lambda _, __, out: out / 2  # noqa: E731
    return {
        "forward": lambda: model.head.register_forward_hook(halve),
        "every module": lambda: modules.register_module_forward_hook(halve),
        "backward": lambda: model.head.register_full_backward_pre_hook(lambda _, g: (-g[0],)),
        "message": lambda: model.layer.register_message_forward_hook(halve),
        "tensor": lambda: model.head.weight.register_hook(torch.neg),
        "accumulated": lambda: model.head.bias.register_post_accumulate_grad_hook(
            lambda bias: bias.grad.neg_() is None or None
        ),
        "step": lambda: optimizer.register_step_pre_hook(lambda *_: model.head.zero_grad()),
    }


@pytest.mark.usefixtures("replaying")
@pytest.mark.parametrize(
    "kind", ["forward", "every module", "backward", "message", "tensor", "accumulated", "step"]
)
def test_a_hook_that_comes_and_goes(kind, device):
    def program(script):
        handles = []

        def between(at):
            if at == 5:
                handles.append(hooks(script)[kind]())
            elif at == 9:
                handles.pop().remove()

        return script.run(lambda batch: script.update(script.loss(batch)), between)

    assert compare(program, device).replayed() == "whole"


@replays("whole")
def test_a_function_of_torch_that_is_replaced(script):
    def between(at):
        if at == 6:
            patch.start()

    patch = mock.patch.object(functional, "cross_entropy", functional.nll_loss)
    try:
        return script.run(lambda batch: script.update(script.loss(batch)), between)
    finally:
        patch.stop()


@replays("whole")
def test_a_rate_that_the_step_reads(script):
    (group,) = script.optimizer.param_groups

    def step(batch):
        return script.update(script.loss(batch) * script.optimizer.param_groups[0]["lr"])

    return script.run(step, lambda at: group.update(lr=2.0 ** -(1 + at // 6)))


@replays("whole")
def test_state_that_is_reset_in_the_optimizer(script):
    def between(at):
        states = script.optimizer.state
        if at == 4:
            states[script.model.head.bias]["momentum_buffer"] = torch.zeros_like(
                script.model.head.bias
            )
        elif at == 8:
            states.clear()

    return script.run(lambda batch: script.update(script.loss(batch)), between)


@replays("whole")
def test_a_weight_that_is_transposed_where_it_lies(script):
    weight = script.place(torch.randn(8, 8))
    return script.run(lambda batch: batch.x @ weight, lambda at: at == 6 and weight.t_())


SIZE_USES = {
    "a float on the left": lambda n: 2.0 if 80.0 < n else 1.0,  # noqa: SIM300
    "a quotient": lambda n: min(1.0, 64.0 / n),
    "a power": lambda n: n**-0.5,
    "a range": lambda n: len(range(0, n, 64)),
    "a logarithm": lambda n: math.ceil(math.log(n, 100)),
    "a string": lambda n: len(f"{n}"),
    "a key": lambda n: {110: 2.0}.get(n, 1.0),
    "a member": lambda n: 1 + (n in [110, 120]),
    "an index": lambda n: (1.0, 2.0)[n // 100],
    "a repeat": lambda n: len([0] * (n // 100)),
    "NumPy": lambda n: float(np.sqrt(n) > 10),
    "an array": lambda n: int(np.array([n])[0] > 100),
    "a shape's product": lambda n: 1 + (torch.Size([n, 2]).numel() > 200),
    "a sort": lambda n: sorted([n, 100])[1] // 100,
    "a rounded number": lambda n: round(n / 130),
    "a shape": lambda n: torch.ones(n // 100 + 1).sum().item(),
}


@pytest.mark.slow
@pytest.mark.usefixtures("replaying")
@pytest.mark.parametrize("use", SIZE_USES)
@pytest.mark.parametrize(
    "size", [lambda b: b.num_nodes, lambda b: len(b.x), lambda b: b.x.shape[0]]
)
def test_a_use_of_a_size_that_first_gives_one_outcome(use, size, device):
    def program(script):
        return script.run(lambda b: script.update(script.loss(b) * SIZE_USES[use](size(b))))

    assert compare(program, device).replayed() != "nothing"


@replays("parts")
def test_an_error_that_only_small_batches_raise(script):
    def step(batch):
        try:
            largest = batch.x.sum(1).topk(60).values.mean()
        except RuntimeError:
            largest = 1
        return script.update(script.loss(batch) * largest)

    return script.run(step)


@replays("whole")
def test_the_index_of_the_loop_as_an_argument(script):
    step = script.capture(lambda at, batch: script.update(script.loss(batch) * (at % 2 + 1)))
    return [step(at, batch) for at, batch in enumerate(script.data)]


@replays("whole")
def test_counts_that_are_equal_at_first(script):
    first, data = script.data[0], script.data
    script.data = [first, first.clone(), first.clone(), *data]
    return script.run(lambda batch: script.update(script.loss(batch)))


@replays("whole")
def test_len_of_a_tensor_and_type(script):
    def step(batch):
        if not len(batch.x) == len(batch.batch) > len(script.model.layer.lin_l.bias):
            raise ValueError
        rows = batch.x.new_ones(len(batch.x)).sum() if type(batch.x) is torch.Tensor else 0
        return script.update(script.loss(batch) * rows / len(batch.x))

    return script.run(step), "len" in globals()


@replays("parts")
def test_a_branch_within_a_line_on_the_type_of_a_size(script):
    return script.run(
        lambda b: script.update(script.loss(b) * (2 if type(b.num_nodes) is int else 1))
    )


@replays("whole")
def test_an_attribute_of_a_batch_that_is_compared_by_identity(script):
    for at, batch in enumerate(script.data):
        batch.phase = Phase.WARM_UP if at < 6 else Phase.MAIN
    return script.run(lambda b: script.update(script.loss(b) * (2 if b.phase is Phase.MAIN else 1)))


@replays("parts")
def test_the_rate_and_the_state_after_a_step(script):
    scheduler = torch.optim.lr_scheduler.StepLR(script.optimizer, 7, 0.5)

    def rate(batch):
        script.update(script.loss(batch)), scheduler.step()
        return scheduler.get_last_lr()

    def momentum(batch):
        script.update(script.loss(batch))
        return script.optimizer.state[script.model.head.bias]["momentum_buffer"][0].item()

    return script.run(rate), script.run(momentum)


@replays("whole")
def test_layers_by_computed_names_beside_a_logger_and_a_file(script):
    class Numbered(nn.Module):
        def __init__(self, log):
            super().__init__()
            self.stage0, self.gain0 = script.model, 1.0
            self.logger, self.settings = logging.getLogger(), {"log": log, "shift": 1}

        def forward(self, batch):
            for at in range(1):
                out = getattr(self, f"stage{at}")(batch) * getattr(self, f"gain{at}")
            return out * getattr(self, f"late{at}", 1) + self.settings["shift"]

    changes = {5: "gain0", 8: "late0"}
    with open(os.devnull, "w") as log:
        model = Numbered(log)
        return script.run(model, lambda at: at in changes and setattr(model, changes[at], 3.0))


@replays("nothing")
def test_arguments_that_are_hard_to_take_apart(script):
    function = script.capture(lambda table, self: sum(table.values()) + self.unbind()[0].sum())
    keys, nested = [*script.model.parameters()], torch.nested.nested_tensor
    return [function({keys[at % 2]: b.x}, self=nested([b.x])) for at, b in enumerate(script.data)]
