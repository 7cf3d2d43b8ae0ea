"""Plain Python values that a call reads, is given or returns."""

import dataclasses

import pytest
import torch
from replay_samples import WIDTH
from torch import nn
from torch_geometric.nn import HeteroConv, SAGEConv

import fused_ops
from replay.programs import compare, replays


@replays("whole")
def test_a_field_that_a_pattern_reads_by_position(script):
    @dataclasses.dataclass
    class Penalty:
        weight: float

    penalty = Penalty(1.0)

    def weight():
        match penalty:
            case Penalty(value):
                return value

    step = script.capture(lambda batch: batch.x.sum() * weight())
    results = [step(batch) for batch in script.data]
    penalty.weight = 2.0
    return results, [step(batch) for batch in script.data]


@replays("parts")
def test_a_property_of_one_of_torchs_modules(script):
    def step(batch):
        return script.update(script.loss(batch) * (2 if torch.backends.cudnn.benchmark else 1))

    try:
        return script.run(step, lambda at: setattr(torch.backends.cudnn, "benchmark", at > 5))
    finally:
        torch.backends.cudnn.benchmark = False


@replays("whole")
def test_a_shape_that_is_returned(script):
    step = script.capture(lambda batch: (batch.x.sum(), batch.x.shape, batch.y.shape))
    results = [step(batch) for batch in script.data]
    return results, [(nodes.numel(), graphs.numel()) for _, nodes, graphs in results]


@replays("whole")
def test_an_expanded_result(script):
    return script.run(lambda batch: batch.x.mean(0).expand(batch.num_nodes, WIDTH))


@pytest.mark.usefixtures("replaying")
@pytest.mark.parametrize(("scale", "level"), [(2**60, "whole"), (2**70, "parts")])
def test_ints_beyond_64_bits(scale, level, device):
    def program(script):
        step = script.capture(lambda batch, key: script.loss(batch).detach() * (key / scale))
        return [step(batch, (at + 1) * 2**60) for at, batch in enumerate(script.data)]

    assert compare(program, device).replayed() == level


@replays("parts")
def test_a_model_that_is_traced_after_its_epoch(script):
    model = script.place(nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(7))))

    @script.capture
    def epoch():
        sums = [model(batch.x).sum().item() for batch in script.data * 2]
        return sums, torch.jit.trace(model, script.data[0].x)(script.data[1].x)

    return epoch(), epoch(), epoch()


@replays("whole")
def test_a_batch_with_text_that_is_moved_and_cloned(script):
    for at, batch in enumerate(script.data):
        batch.smiles = ["C" * at] * batch.num_graphs
    results = script.run(lambda batch: script.update(script.loss(batch.to(script.device).clone())))
    return results, [len("".join(batch.smiles)) for batch in script.data]


@replays("whole")
def test_text_that_comes_to_hold_a_tensor(script):
    for at, batch in enumerate(script.data):
        batch.notes = ["none", torch.ones(1, requires_grad=True) if at == 8 else "none"]
    results = script.run(lambda batch: script.loss(batch.detach()).detach())
    return results, script.data[8].notes[1].requires_grad


@replays("parts")
def test_the_first_epoch_over_a_loader_that_does_not_shuffle(script):
    graphs = [graph for batch in script.data for graph in batch.to_data_list()]
    loader = fused_ops.DataLoader(graphs, batch_size=4)
    return script.capture(lambda: [script.update(script.loss(batch)) for batch in loader])()


@replays("whole")
def test_a_function_of_torch_that_a_layer_looks_up_by_name(script):
    kinds = ("atom", "bond", "atom"), ("atom", "reversed", "atom")
    layer = script.place(HeteroConv({kind: SAGEConv(WIDTH, 2) for kind in kinds}))
    return script.run(
        lambda batch: layer({"atom": batch.x}, dict.fromkeys(kinds, batch.edge_index))["atom"]
    )


@pytest.mark.parametrize("wants_gradient", [False, True])
@pytest.mark.usefixtures("replaying")
def test_results_of_a_transposed_argument_have_eager_strides(wants_gradient, device):
    def program(script):
        scale = script.model.head.bias[0].detach().requires_grad_(wants_gradient)
        both_ways = script.capture(lambda x: (x * scale, x.t() * scale))
        results = [both_ways(batch.x.t()) for batch in script.data]
        return [(turned.t().view(-1), upright.view(-1)) for turned, upright in results]

    assert compare(program, device).replayed() == "whole"
