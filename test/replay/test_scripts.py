"""Training scripts in the styles that people write: they equal eager, and their parts replay."""

import copy

import pytest
import torch
from replay_samples import WIDTH, calls, molecule, replayed_parts
from torch import nn
from torch.nn import functional
from torch_geometric import nn as pyg
from torch_geometric.data import InMemoryDataset
from torch_geometric.loader import DataLoader
from torch_geometric.transforms import AddSelfLoops

import fused_ops
from replay.programs import compare

pytestmark = pytest.mark.usefixtures("replaying")
BOTH, ALL = ["forward", "backward"], ["forward", "backward", "update"]


class Net(nn.Module):
    def __init__(self, layer=pyg.GCNConv):
        super().__init__()
        self.first, self.second, self.head = layer(WIDTH, 6), layer(6, 6), nn.Linear(6, 2)

    def encode(self, x, edge_index):
        return self.second(self.first(x, edge_index).relu(), edge_index)

    def forward(self, data):
        return self.head(pyg.global_mean_pool(self.encode(data.x, data.edge_index), data.batch))


def parts_of(style, device, model=Net, optimizer=torch.optim.Adam, **options):
    """Runs `style(script)`, which returns a step and then what it leaves, on every batch."""

    def program(script):
        script.model = script.place(model())
        script.optimizer = optimizer(script.model.parameters(), 2**-7, **{"eps": 1e-3} | options)
        step, *left = style(script)
        return script.run(step), left

    (captured,) = compare(program, device).captured
    return {name.partition(" > ")[2]: stages for name, stages in replayed_parts(captured).items()}


@pytest.mark.parametrize("layer", [pyg.GCNConv, pyg.GATConv, pyg.SAGEConv, pyg.TransformerConv])
def test_a_guard_a_mask_and_a_list_of_losses(layer, device):
    def style(script):
        model, optimizer, losses = script.model, script.optimizer, []

        def step(batch):
            batch = batch.to(device)
            if batch.x.shape[0] == 1 or batch.batch[-1] == 0:
                return
            scores = model(batch)
            optimizer.zero_grad()
            labelled = batch.y == batch.y
            loss = functional.cross_entropy(scores[labelled], batch.y[labelled])
            loss.backward()
            optimizer.step()
            losses.append(loss.item())

        return step, losses

    assert parts_of(style, device, lambda: Net(layer)) == {"Net": BOTH, "Adam": ["update"]}


def test_the_same_with_nothing_read_on_the_host_is_replayed_whole(device):
    def style(script):
        def step(batch):
            batch = batch.to(device)
            if batch.batch[-1] == 0:
                return None
            scores, labelled = script.model(batch), batch.y == batch.y
            return script.update(functional.cross_entropy(scores[labelled], batch.y[labelled]))

        return (step,)

    assert parts_of(style, device) == {"": ALL}


def test_a_float_of_the_loss_with_clipping_and_a_one_cycle_schedule(device):
    def style(script):
        scheduler = torch.optim.lr_scheduler.OneCycleLR(script.optimizer, 0.01, total_steps=20)

        def step(batch):
            script.model.train(), script.optimizer.zero_grad()
            (loss := script.loss(batch)).backward()
            nn.utils.clip_grad_norm_(script.model.parameters(), 0.1)
            script.optimizer.step(), scheduler.step()
            return float(loss.detach()) * batch.num_graphs

        return (step,)

    parts = parts_of(style, device, optimizer=torch.optim.AdamW)
    assert parts == {"Net": BOTH, "AdamW": ["update"]}


def test_a_grad_scaler(device):
    def style(script):
        scaler = torch.amp.GradScaler(device, growth_interval=3)

        def step(batch):
            script.optimizer.zero_grad()
            spoiled = script.loss(batch) * (torch.inf if batch.num_nodes == 110 else 1)
            scaler.scale(spoiled).backward()
            scaler.step(script.optimizer), scaler.update()
            return scaler.get_scale()

        return (step,)

    assert parts_of(style, device) == {"Net": BOTH, "Adam": ["update"]}


def test_an_optimizer_that_has_no_fused_update(device):
    style = lambda script: (lambda batch: script.update(script.loss(batch)),)  # noqa: E731
    assert parts_of(style, device, optimizer=torch.optim.RMSprop) == {"Net": BOTH}


def test_a_model_that_is_entered_through_encode(device):
    def style(script):
        def step(batch):
            nodes = script.model.encode(batch.x, batch.edge_index)
            source, target = batch.edge_index
            return script.update((nodes[source] * nodes[target]).sum(1).sigmoid().mean()).item()

        return (step,)

    assert parts_of(style, device) == {"Net.encode": BOTH, "Adam": ["update"]}


def test_a_captured_model_that_is_entered_through_encode(device):
    def program(script):
        script.model = model = script.capture(script.place(pyg.GAE(Net())))
        model.encoder.forward = model.encoder.encode
        outs = (model.encode(batch.x, batch.edge_index) for batch in script.data)
        return [(out.square().sum().backward(), out.detach()) for out in outs]

    assert replayed_parts(*compare(program, device).captured) == {"(model).encode": BOTH}


def test_a_model_with_one_line_that_cannot_be_replayed(device):
    class Logging(Net):
        def forward(self, data):
            nodes = self.first(data.x, data.edge_index)
            self.largest = nodes.max().item()
            return self.head(pyg.global_mean_pool(self.second(nodes, data.edge_index), data.batch))

    style = lambda script: (lambda batch: script.update(script.loss(batch)),)  # noqa: E731
    expected = {"Logging > first": BOTH, "Logging > second": BOTH, "Adam": ["update"]}
    assert parts_of(style, device, Logging) == expected


def test_layers_that_write_to_the_batch(device):
    class Writing(Net):
        def forward(self, data):
            data.x = self.encode(data.x, data.edge_index)
            data.graph_feature = self.head(pyg.global_add_pool(data.x, data.batch))
            return data

    def style(script):
        def step(batch):
            assert script.model(batch) is batch
            loss = functional.cross_entropy(batch.graph_feature, batch.y) + batch.x.mean()
            return script.update(loss).item(), batch.x

        return (step,)

    assert parts_of(style, device, Writing) == {"Writing": BOTH, "Adam": ["update"]}


def test_a_batch_class_of_the_scripts_own(device):
    class Molecules:
        def __init__(self, batch):
            self.x, self.edge_index, self.batch = batch.x, batch.edge_index, batch.batch
            self.y, self.smiles = batch.y, ["C" * batch.num_nodes]

    def style(script):
        script.data = [*map(Molecules, script.data)]
        return (lambda batch: script.update(script.loss(batch)),)

    assert parts_of(style, device) == {"": ALL}


def test_one_graph_with_a_mask_and_no_arguments(device):
    def program(script):
        data, model = script.data[6], script.place(Net())
        optimizer = torch.optim.Adam(model.parameters(), 2**-7, eps=1e-3, weight_decay=5e-4)
        data.train_mask = torch.arange(data.num_nodes, device=device) % 3 == 0

        @script.capture
        def train():
            model.train(), optimizer.zero_grad()
            out = model.encode(data.x, data.edge_index)
            loss = functional.cross_entropy(out[data.train_mask], data.kind[data.train_mask])
            loss.backward(), optimizer.step()
            return float(loss.detach())

        @script.capture
        @torch.no_grad()
        def evaluate():
            model.eval()
            guesses = model.encode(data.x, data.edge_index).argmax(1)
            return int((guesses == data.kind)[~data.train_mask].sum())

        return [(train(), evaluate()) for _ in range(8)]

    train, evaluate = map(replayed_parts, compare(program, device).captured)
    assert train == {"train > Net.encode": BOTH, "train > Adam": ["update"]}
    assert evaluate == {"evaluate > Net.encode": ["forward"]}


@pytest.mark.parametrize("transform", [None, AddSelfLoops()])
def test_a_function_that_runs_a_whole_epoch(transform, device):
    def program(script):
        dataset, model = InMemoryDataset(transform=transform), script.place(Net())
        graphs = [molecule(5 + at % 9, torch.float64) for at in range(50)]
        dataset.data, dataset.slices = dataset.collate(graphs)
        make = fused_ops.DataLoader if script.capture(len) is not len else DataLoader
        loader, script.captured = make(dataset, 4, shuffle=True), []
        optimizer = torch.optim.Adam(model.parameters(), 2**-7, eps=1e-3)

        @script.capture
        def train():
            total = 0
            for data in loader:
                data = data.to(device)
                optimizer.zero_grad()
                loss = functional.cross_entropy(model(data), data.y)
                loss.backward(), optimizer.step()
                total += loss.item() * data.num_graphs
            return total / len(loader.dataset)

        return [train() for _ in range(3)]

    (train,) = compare(program, device).captured
    assert replayed_parts(train) == {"train > Net": BOTH, "train > Adam": ["update"]}
    rows = fused_ops.explain(train)
    assert sum(row.calls for row in rows if row[::2][:2] == ("train > Net", "replayed")) > 2 * 28


def test_a_new_model_for_each_fold(device):
    def program(script):
        @script.capture
        def step(model, optimizer, batch):
            optimizer.zero_grad()
            (loss := functional.cross_entropy(model(batch), batch.y)).backward()
            optimizer.step()
            return loss.item()

        for _ in range(14):
            model = copy.deepcopy(script.model)
            optimizer = torch.optim.SGD(model.parameters(), 2**-4)
            losses = [step(model, optimizer, batch) for batch in script.data[:6] * 2]
        return losses

    (step,) = compare(program, device).captured
    *_, last_fold = step.replayer.parts.modules.values()
    assert calls(last_fold, "replayed") >= 7


def test_a_function_that_builds_its_own_model(device):
    def program(script):
        @script.capture
        def run():
            script.model = script.place(Net())
            script.optimizer = torch.optim.SGD(script.model.parameters(), 2**-4)
            return [script.update(script.loss(batch)).item() for batch in script.data]

        return [run() for _ in range(4)]

    script = compare(program, device)
    *_, last = script.captured[0].replayer.parts.modules.values()
    assert last.owner is script.model
    assert calls(last, "replayed") == 7
