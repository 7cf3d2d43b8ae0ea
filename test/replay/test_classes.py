"""A patched or captured model has a class of ours, which its code and torch must not notice."""

import abc
import copy
import pickle

import pytest
import torch
from fallbacks import any_fallback
from replay_samples import WIDTH, assert_alike, batches, calls
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch_geometric.nn import SAGEConv

import fused_ops
from replay.programs import Network, replays

CONVERSIONS = [
    (fused_ops.capture, Network, ()),
    (fused_ops.capture, SAGEConv, (2, 2)),
    (fused_ops.patch, SAGEConv, (2, 2)),
]


@replays("parts")
def test_a_counter_on_the_type_of_self(script):
    class Counting(Network, abc.ABC):
        calls = 0

        def forward(self, batch):
            type(self).calls += 1
            return super().forward(batch)

    script.model = script.capture(script.place(Counting()))
    return [script.update(script.loss(batch)) for batch in script.data], Counting.calls


@pytest.mark.parametrize("convert", [fused_ops.patch, fused_ops.capture])
def test_a_counter_on_the_type_of_a_layer(convert):
    class Counting(SAGEConv):
        calls = 0

        def forward(self, x, edge_index):
            type(self).calls += 1
            return super().forward(x, edge_index)

    layer, batch = convert(Counting(WIDTH, 2).double()), batches("cpu")[0]
    layer(batch.x, batch.edge_index)
    assert Counting.calls == 1
    Counting.calls = 10
    assert layer.calls == 10


@pytest.mark.parametrize(("convert", "kind", "given"), CONVERSIONS)
def test_a_registry_of_subclasses(convert, kind, given):
    registry = {}

    class Registered(kind):
        def __init_subclass__(cls, name):
            registry[name] = cls

    class Small(Registered, name="small"):
        pass

    convert(Small(*given))
    assert registry == {"small": Small}


@pytest.mark.parametrize(("convert", "kind", "given"), CONVERSIONS)
def test_the_type_pickles_and_a_method_equals_itself(convert, kind, given):
    model = convert(kind(*given))
    assert pickle.loads(pickle.dumps(type(model))) is kind
    assert model.forward == model.forward


def remove_the_norm(model):
    parametrize.remove_parametrizations(model, "weight")


@pytest.mark.usefixtures("replaying")
@pytest.mark.parametrize(
    ("convert", "change"),
    [
        (parametrizations.weight_norm, remove_the_norm),
        (torch.fx.symbolic_trace, lambda model: model.recompile()),
    ],
)
def test_a_model_whose_class_torch_changes(convert, change, device):
    linear = nn.Linear(WIDTH, 2).to(device, torch.float64)
    change(stock := convert(copy.deepcopy(linear)))  # on a GPU, `weight_norm` rounds the weight
    change(ours := fused_ops.capture(convert(copy.deepcopy(linear))))
    for batch in batches(device):
        assert_alike(ours(batch.x), stock(batch.x))
    assert calls(ours, "replayed") == 5


@pytest.mark.usefixtures("replaying")
def test_a_lazy_module_stays_captured_when_it_takes_its_final_class(device):
    ours = fused_ops.capture(nn.LazyLinear(2, device=device, dtype=torch.float64))
    for batch in batches(device):
        assert_alike(ours(batch.x), nn.functional.linear(batch.x, ours.weight, ours.bias))
    assert calls(ours, "replayed") == 5
    assert type(fused_ops.unpatch(ours)) is nn.Linear


@pytest.mark.usefixtures("replaying")
def test_a_traced_model(device):
    data, stock = batches(device), nn.Linear(WIDTH, 2).to(device, torch.float64)
    ours = fused_ops.capture(torch.jit.trace(stock, data[0].x))
    with any_fallback(), pytest.warns(UserWarning, match="a ScriptMethod"):
        assert_alike([ours(batch.x) for batch in data], [stock(batch.x) for batch in data])
