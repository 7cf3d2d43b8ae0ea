"""Whole training steps, and the loops around a captured model."""

import copy
import functools
import gc
import threading

import pytest
import torch
from replay_samples import (
    WIDTH,
    Around,
    Bonded,
    Paper,
    assert_alike,
    assert_trains_alike,
    batches,
    calls,
    no_warnings,
    replaying_on,
    state_of,
    twins,
)
from torch import nn, optim
from torch.nn import functional
from torch_geometric.data import HeteroData
from torch_geometric.nn import GIN, GINConv, SAGEConv, global_add_pool

import fused_ops

SIZES = 30, 41, 35, 52, 28, 47, 33, 150, 36
RATE = 2**-7  # a replay's rate is a float32
OPTIMIZERS = {
    "Adam": functools.partial(optim.Adam, lr=RATE, eps=1e-3),
    "fused AdamW": functools.partial(optim.AdamW, lr=RATE, eps=1e-3, amsgrad=True, fused=True),
    "SGD": functools.partial(optim.SGD, lr=RATE),
    "SGD with momentum": functools.partial(optim.SGD, lr=RATE, momentum=0.5, weight_decay=0.1),
}


@pytest.fixture(autouse=True)
def _replaying(request):
    device = request.getfixturevalue("device") if "device" in request.fixturenames else "cuda"
    with replaying_on(device), no_warnings():
        yield


class Trainer:
    def __init__(self, model, optimizer="Adam", autocast=False):
        self.model, self.autocast = model, autocast
        first, *rest = model.parameters()
        self.optimizer = OPTIMIZERS[optimizer](
            [{"params": [first], "lr": 2 * RATE}, {"params": rest}]
        )
        self.scheduler = optim.lr_scheduler.StepLR(self.optimizer, 3, 0.5)

    def loss(self, batch):
        with torch.autocast(batch.x.device.type, torch.bfloat16, self.autocast):
            return functional.cross_entropy(self.model(batch), batch.y)

    def step(self, batch):
        self.optimizer.zero_grad()
        loss = self.loss(batch)
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        self.optimizer.step()
        return loss.detach()

    def scheduled_step(self, batch):
        loss = self.step(batch)
        self.scheduler.step()
        return {"loss": loss, "nodes": batch.num_nodes}


def trainers(model, device, dtype=torch.float64, **options):
    model = model.to(device, dtype)
    return Trainer(copy.deepcopy(model), **options), Trainer(model, **options)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("model", [Paper, Bonded])
def test_a_step_with_clipping_and_a_scheduler(model, optimizer, device):
    ours, stock = trainers(model(), device, optimizer=optimizer)
    step, kept = fused_ops.capture(ours.step), []
    for batch in batches(device, SIZES):
        results = step(batch), stock.step(batch)
        grads = [
            [parameter.grad for parameter in each.model.parameters()] for each in (ours, stock)
        ]
        kept.append([*zip(results, grads, strict=True)])
        ours.scheduler.step(), stock.scheduler.step()
        assert_alike(state_of(ours.model), state_of(stock.model), 1e-6)
    for actual, expected in kept:
        assert_alike(actual, expected, 1e-6)
    assert calls(step, "replayed") == len(SIZES) - 2
    saved = [trainer.optimizer.state_dict() for trainer in (ours, stock)]
    assert saved[0]["param_groups"] == saved[1]["param_groups"]
    torch.testing.assert_close(saved[0]["state"], saved[1]["state"], check_device=False)
    assert all(type(module).__module__ != "fused_ops.pyg.layers" for module in ours.model.modules())


def test_a_scheduler_inside_the_step(device):
    ours, stock = trainers(Paper(), device)
    step = fused_ops.capture(ours.scheduled_step)
    for batch in batches(device, SIZES):
        result = step(batch)
        assert_alike(result, stock.scheduled_step(batch), 1e-6)
        assert type(result["nodes"]) is int
    assert ours.scheduler.get_last_lr() == stock.scheduler.get_last_lr() != [2 * RATE, RATE]
    assert calls(step, "replayed") == len(SIZES) - 2


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("autocast", [True, False])
@pytest.mark.parametrize("model", [Paper, Bonded])
def test_in_float32_and_under_autocast(model, autocast, whole, device):
    ours, stock = trainers(model(), device, torch.float32, optimizer="SGD", autocast=autocast)
    captured = fused_ops.capture(ours.step if whole else ours.model)
    for batch in batches(device, SIZES, dtype=torch.float32):
        loss = (captured if whole else ours.step)(batch)
        assert_alike(loss, stock.step(batch), 3e-2 if autocast else 1e-4)
    assert calls(captured, "replayed") >= len(SIZES) - 3


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("model", [Paper, Bonded])
def test_two_runs_from_one_seed_end_with_the_same_bits(model, whole, device):
    data = batches(device, (900, 1000, 950, 980, 1200, 700), graphs=16, dtype=torch.float32)
    ends = []
    for _ in range(2):
        torch.manual_seed(1)
        trainer = Trainer(model(dropout=0.5).to(device))
        captured = fused_ops.capture(trainer.step if whole else trainer.model)
        for batch in data:
            (captured if whole else trainer.step)(batch)
        assert calls(captured, "replayed") >= 3
        ends.append(state_of(trainer.model))
    assert_alike(*ends, 0)


def test_replays_draw_new_dropout_masks(device):
    model, _ = twins(Around(lambda self, b: functional.dropout(b.x, 0.5)), device)
    (batch,) = batches(device, [40])
    *_, one, another = (model(batch) != 0 for _ in range(4))
    assert calls(model, "replayed") == 2
    assert 0.3 < (one != another).double().mean() < 0.7


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_accumulate_across_steps(set_to_none, device):
    ours, stock = trainers(Paper(), device)
    backward = fused_ops.capture(lambda batch: ours.loss(batch).backward())
    for at, batch in enumerate(batches(device, SIZES * 2)):
        before = ours.model.readouts[0].weight.grad
        backward(batch), stock.loss(batch).backward()
        assert before is None or before is ours.model.readouts[0].weight.grad
        assert_alike(state_of(ours.model), state_of(stock.model), 1e-7)
        for each in (ours, stock) if at % 3 == 2 else ():
            each.optimizer.step(), each.optimizer.zero_grad(set_to_none)
    assert calls(backward, "replayed") >= 2 * len(SIZES) - 4


def test_training_and_testing_in_turn_with_a_short_last_batch(device):
    ours, stock = twins(Bonded(virtual=True), device)
    for epoch in range(4):
        data = batches(device, (40 + epoch, 50 - epoch)) + batches(device, [20 + epoch], graphs=3)
        before = calls(ours, "replayed") if epoch else 0
        assert_trains_alike(ours.train(), stock.train(), data)
        with torch.inference_mode():
            assert_trains_alike(ours.eval(), stock.eval(), data)
    assert calls(ours, "replayed") - before == 6


@pytest.mark.parametrize("sorted_once", [True, False])
def test_inference_on_one_graph(sorted_once, device):
    ours, stock = twins(GIN(WIDTH, WIDTH, 3).eval(), device, torch.float32)
    edges = batches(device)[0].edge_index
    graph = fused_ops.Graph(edges, 30) if sorted_once else edges
    with torch.no_grad():
        inputs = [torch.randn(30, WIDTH, device=device) for _ in range(5)]
        assert_alike([ours(x, graph) for x in inputs], [stock(x, edges) for x in inputs], 1e-5)
    assert calls(ours, "replayed") == 3


def test_arguments_of_every_kind(device):
    layer = fused_ops.patch(SAGEConv((WIDTH, WIDTH), 2).to(device, torch.float64))

    def function(pair, graphs, *, data, scale):
        inner = layer(pair[0], graphs["own"]).sum(0) * scale
        outer = layer((data["a"].x, data["b"].x), data["a", "b"].edge_index)
        return inner, outer / data["c"].num_nodes, pair[1]

    captured = fused_ops.capture(function)
    for at, batch in enumerate(batches(device)):
        data, nodes = HeteroData(), batch.num_nodes
        data["a"].x, data["b"].x, data["c"].num_nodes = batch.x, batch.x[: nodes // 2] + 1, 7 + at
        data["a", "to", "b"].edge_index = batch.edge_index // torch.tensor(
            [[1], [3]], device=device
        )
        data.names = [str(at)]
        given = (batch.x, "text"), {"own": fused_ops.Graph(batch.edge_index, nodes)}
        actual, expected = (
            version(*given, data=data, scale=2.0) for version in (captured, function)
        )
        assert_alike(actual[:2], expected[:2])
        assert actual[2] == "text"
    assert calls(captured, "replayed") == 5


@pytest.mark.parametrize("used", [0, 1])
def test_gradients_of_arguments_and_of_some_results(used, device):
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.head = GINConv(nn.Linear(WIDTH, WIDTH)), nn.Linear(WIDTH, 2)

        def forward(self, x, edge_index, batch):
            h = self.layer(x, edge_index)
            return h, self.head(global_add_pool(h, batch)), h.argmax(1), (h * 0).sqrt()

    ours, stock = twins(Heads(), device)
    for batch in batches(device):
        found = []
        for model in (ours, stock):
            model.zero_grad()
            x = batch.x.clone().requires_grad_()
            outs = model(x * 2, batch.edge_index, batch.batch)
            outs[used].square().sum().backward()
            found.append((outs, x.grad, state_of(model)))
        assert_alike(*found)
    assert calls(ours, "replayed") == 5


def test_adversarial_steps_and_a_critic_that_is_frozen_meanwhile(device):
    def step(trainer, batch):
        critic, noisy = trainer.model.readouts, copy.copy(batch)
        trainer.optimizer.zero_grad()
        noise = torch.zeros_like(batch.x).requires_grad_()
        critic.requires_grad_(False)
        noisy.x = batch.x + noise
        trainer.loss(noisy).backward()
        critic.requires_grad_(True)
        noisy.x = batch.x + noise.grad
        trainer.loss(noisy).backward()
        trainer.optimizer.step()

    (ours, stock), captured = trainers(Paper(), device), fused_ops.capture(step)
    for batch in batches(device):
        captured(ours, batch), step(stock, batch)
    assert_alike(state_of(ours.model), state_of(stock.model), 1e-6)
    assert calls(captured, "replayed") == 5


def warmed_up(device, model=None):
    ours, stock = twins(model or Paper(), device)
    assert_trains_alike(ours, stock, batches(device)[:3])
    assert calls(ours, "replayed") == 1
    return ours, stock


@pytest.mark.parametrize("how", ["two forwards", "retained", "second derivative"])
def test_backward_passes_of_every_kind(how, device):
    def train(model):
        loss = model(first).square().sum()
        if how == "two forwards":
            loss = loss * model(second).square().sum()
        elif how == "retained":
            loss.backward(retain_graph=True)
        else:
            (grad,) = torch.autograd.grad(loss, model.layers[0].nn[0].weight, create_graph=True)
            loss = grad.square().sum()
        loss.backward()

    ours, stock = warmed_up(device)
    first, second = batches(device, (33, 44))
    train(ours), train(stock)
    assert_alike(state_of(ours), state_of(stock), 1e-6)
    assert calls(ours, "eager", "backward") == (0 if how == "two forwards" else 1)


def test_a_repeated_forward_pass_draws_the_same_masks(device):
    model = Around(
        lambda self, b: functional.dropout(b.x * self.w, 0.5), w=nn.Parameter(torch.ones(WIDTH))
    )
    ours, _ = twins(model, device)
    *_, out = (ours(batch) for batch in batches(device)[:4])
    out.sum().backward(retain_graph=True), out.sum().backward()
    assert_alike(ours.w.grad, 2 * out.sum(0))
    assert calls(ours, "eager", "backward") == 1


def test_a_parameter_that_is_written_before_the_backward_pass_is_an_error(device):
    ours, _ = warmed_up(device)
    out = ours(batches(device)[0])
    with torch.no_grad():
        ours.readouts[1].weight.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_recordings_are_bounded(device):
    ours, stock = twins(Paper(), device)
    sizes = [int(20 * 1.5**power) for power in range(12)]
    assert_trains_alike(ours, stock, batches(device, sizes + sizes[:3]), 1e-8)
    (variant,) = ours._fused_ops_replayer.variants
    assert calls(ours, "replayed") == 13
    assert len(variant.recordings) == 6


def test_a_captured_model_inside_a_captured_step(device):
    ours, stock = trainers(Paper(), device)
    fused_ops.capture(ours.model)
    step = fused_ops.capture(ours.step)
    for batch in batches(device):
        assert_alike(step(batch), stock.step(batch), 1e-6)
    assert calls(step, "replayed") == 5


@pytest.mark.cuda
def test_a_replay_is_one_graph_and_no_python():
    ours, _ = trainers(Bonded(), "cuda", torch.float32)
    step = fused_ops.capture(ours.step)
    *first, last = batches("cuda", dtype=torch.float32)
    for batch in first:
        step(batch)
    with torch.profiler.profile() as profile:
        step(last)
    names = [event.name for event in profile.events()]
    assert names.count("cudaGraphLaunch") == 1
    eager = [name for name in names if name.startswith(("fused_ops::", "aten::addmm", "cuLaunch"))]
    assert eager == ["fused_ops::copy_into_padded", "cuLaunchKernelEx"]


@pytest.mark.cuda
def test_other_streams_and_threads():
    ours, stock = twins(Paper().eval(), "cuda")
    data, found = batches("cuda", SIZES * 2), {}

    @torch.no_grad()
    def serve(part):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            found.update((at, ours(data[at])) for at in part)
        stream.synchronize()

    torch.cuda.synchronize()
    serve(range(len(SIZES)))
    workers = [threading.Thread(target=serve, args=[range(at, len(data), 3)]) for at in range(3)]
    [worker.start() for worker in workers], [worker.join() for worker in workers]
    assert_alike([found[at] for at in range(len(data))], [stock(batch) for batch in data])
    assert calls(ours, "replayed") == 3 * len(SIZES) - 2


@pytest.mark.cuda
@pytest.mark.parametrize("whole_step", [True, False])
def test_a_long_run_of_replays_leaves_memory_level(whole_step):
    data, trainer = batches("cuda"), Trainer(Paper(dropout=0.5).to("cuda", torch.float64))
    captured = fused_ops.capture(trainer.step if whole_step else trainer.model)
    step = captured if whole_step else trainer.step

    def held_after(epochs):
        for batch in data * epochs:
            step(batch.clone())
        gc.collect()
        on_gpu = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
        return on_gpu, len(gc.get_objects()), calls(captured, "replayed")

    (gpu, objects, replays), (gpu_later, objects_later, replays_later) = map(held_after, (10, 300))
    assert replays_later - replays == 300 * len(data)
    assert gpu_later == gpu
    assert objects_later - objects < 300  # fewer than one an epoch
