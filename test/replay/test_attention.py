"""`capture` on the three attention layers."""

import pytest
import torch
import torch_geometric.nn as pyg
from attention_samples import OldGat, each_layer
from replay_samples import (
    WIDTH,
    Around,
    assert_alike,
    assert_trains_alike,
    batches,
    calls,
    no_warnings,
    replaying_on,
    state_of,
    twins,
)
from torch.nn import functional

import fused_ops
from replay.pad.cases import programs_run


@pytest.fixture(autouse=True)
def _replaying(device):
    with replaying_on(device), no_warnings():
        yield


@pytest.fixture
def replayed_names():
    """Returns the names of the calls in the program that was recorded last."""
    with programs_run() as programs:
        yield lambda: [call.name for call in programs[-1].calls]


def two_layers(kind, edge_dim=None, **options):
    def forward(self, batch):
        attr = None if edge_dim is None else batch.edge_attr[:, :edge_dim]
        x = self.first(batch.x, batch.edge_index, attr).relu()
        return pyg.global_mean_pool(self.second(x, batch.edge_index, attr), batch.batch)

    first = kind(WIDTH, 3, heads=2, edge_dim=edge_dim, **options)
    second = kind(6, 2, heads=2, concat=False, edge_dim=edge_dim, **options)
    return Around(forward, first=first, second=second)


@each_layer
@pytest.mark.parametrize("edge_dim", [None, 2, WIDTH])
def test_replays_match_stock_and_share_two_sorts(kind, edge_dim, device, replayed_names):
    ours, stock = twins(two_layers(kind, edge_dim), device)
    data = batches(device)
    data[-1].edge_index[1, :3] = data[-1].edge_index[0, :3]  # self loops, which GAT replaces
    assert_trains_alike(ours, stock, data)
    assert calls(ours, "replayed") >= len(data) - 3
    names = replayed_names()
    assert names.count("fused_ops::row_softmax") == 2
    assert edge_dim or names.count("sort_edges") == 2


@each_layer
def test_one_graph_of_a_fixed_size_is_sorted_once_each_way(kind, device, replayed_names):
    ours, stock = twins(two_layers(kind), device)
    assert_trains_alike(ours, stock, batches(device, [40]) * 4)
    assert calls(ours, "replayed") >= 1
    assert replayed_names().count("sort_edges") == 2


def test_a_hand_written_layer(device, replayed_names):
    def forward(self, batch):
        return self.layer(batch.x[:, :4], batch.edge_index)

    ours, stock = twins(Around(forward, layer=OldGat()).eval(), device)
    assert_trains_alike(ours, stock, batches(device))
    assert "fused_ops::head_sums" in replayed_names()


@each_layer
@pytest.mark.parametrize("edge_dim", [None, 2])
def test_two_runs_from_one_seed_end_with_the_same_bits(kind, edge_dim, device):
    data = batches(device, (900, 1000, 950, 980, 1200, 700), graphs=16, dtype=torch.float32)

    def train():
        torch.manual_seed(1)
        model = two_layers(kind, edge_dim, dropout=0.3).to(device)
        optimizer = torch.optim.Adam(model.parameters())

        @fused_ops.capture
        def step(batch):
            optimizer.zero_grad()
            functional.cross_entropy(model(batch), batch.y).backward()
            optimizer.step()

        for batch in data:
            step(batch)
        assert calls(step, "replayed") >= 3
        return state_of(model)

    assert_alike(train(), train(), 0)
