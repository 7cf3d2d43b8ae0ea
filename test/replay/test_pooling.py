"""Pooling and readouts that scripts write for themselves, and the remedies where they break."""

import pytest
import torch
import torch_geometric.nn as pyg
from fallbacks import any_fallback
from replay_samples import WIDTH, assert_trains_alike, calls, molecule, twins
from torch_geometric import utils
from torch_geometric.data import Batch
from torch_geometric.nn.pool.select.topk import topk

import fused_ops
from replay.test_layers import GRAPHS, batches, check, linear, model_of

pytestmark = [
    pytest.mark.usefixtures("replaying"),
    pytest.mark.filterwarnings("ignore:fused_ops.capture runs this call eagerly"),
]


def batch_of(sizes, device):
    return Batch.from_data_list([molecule(atoms, torch.float64) for atoms in sizes]).to(device)


def run(forward, data, device, **parts):
    """Compares with eager, and returns the captured model."""
    ours, stock = twins(model_of(forward, **parts), device)
    with any_fallback():
        assert_trains_alike(ours, stock, data)
    return ours


def reasons(model):
    return " ".join(row.reason for row in fused_ops.explain(model))


def by_score(self, h, b):
    batch, readout = b.batch, 0
    for _ in range(3):
        scores = self.score(h).squeeze()
        best = topk(scores, 0.5, batch)
        h, batch = h[best] * scores[best, None].tanh(), batch[best]
        readout = readout + pyg.global_max_pool(h, batch)
    return readout


def test_a_layer_of_ones_own_around_topk(device):
    check(by_score, device, score=linear(1))


def test_a_squeeze_of_the_one_node_that_is_left_is_not_replayed(device):
    def forward(self, h, b):
        best = topk(h[:, 0], 0.5, b.batch)
        return pyg.global_add_pool(h[best], b.batch[best]) * h[best, :1].squeeze().dim()

    data = batches(device)
    data[-1] = batch_of([2], device)
    data[-1].batch += 3
    data[-1].ptr, data[-1].y = data[0].ptr, data[0].y
    assert calls(run(forward, data, device), "replayed") == len(GRAPHS) - 3


def test_indices_that_are_written_may_miss_a_graph(device):
    def forward(self, h, b):
        best = topk(h[:, 0], 0.5, b.batch).clamp_(max=8)
        return pyg.global_add_pool(h[best], b.batch[best])

    assert not calls(run(forward, batches(device), device), "replayed")


def with_first_nodes(self, h, b):
    starts = (b.batch.diff() > 0).nonzero().flatten() + 1
    first, pooled = h[torch.cat([starts.new_zeros(1), starts])], pyg.global_add_pool(h, b.batch)
    return torch.cat([first, first * pooled, pooled], 1)


def with_sizes_of_graphs(self, h, b):
    numbers, sizes = b.batch.unique(return_counts=True)
    return pyg.global_add_pool(h, b.batch) / (sizes + numbers)[:, None]


READOUTS = {
    "first nodes": with_first_nodes,
    "sizes of graphs": with_sizes_of_graphs,
    "a count of graphs": lambda _, h, b: utils.scatter(h, b.batch, 0, len(b.batch.unique())),
    "a loop over graphs": lambda _, h, b: torch.stack(
        [h[b.batch == graph].sum(0) for graph in b.batch.unique_consecutive()]
    ),
    "memory": lambda self, h, b: self.memory(h, b.batch)[0],
}


@pytest.mark.parametrize("name", READOUTS)
def test_a_readout(name, device):
    check(READOUTS[name], device, memory=pyg.MemPooling(WIDTH, 3, heads=2, num_clusters=2))


@pytest.mark.parametrize(
    "forward",
    [
        lambda _, h, b: h.sum() * b.batch.unique(),
        lambda _, h, b: h.sum() * b.batch.unique(return_counts=True)[1],
        lambda _, h, b: h[1:][b.batch.diff() == 1][:, :1] + h[:3],
    ],
)
def test_a_batch_that_skips_a_graph_is_not_replayed(forward, device):
    data = batches(device)
    data[-1].batch[data[-1].batch >= 2] = 3
    assert calls(run(forward, data, device), "replayed") == len(GRAPHS) - 3


def test_the_inverse_of_unique_is_not_taken_for_its_counts(device):
    def forward(self, h, b):
        return h * torch.unique(b.batch, True, True)[1][:, None]

    assert not calls(run(forward, batches(device), device), "replayed")


def test_a_number_of_graphs_just_below_the_size_of_the_largest(device):
    def forward(self, h, b):
        dense, _ = utils.to_dense_batch(h, b.batch)
        return (utils.to_dense_adj(b.edge_index, b.batch).to(h) @ dense).sum(1)

    data = [batch_of((3, 4, 5, size), device) for size in (5, 6, 7, 4, 9)]
    assert calls(run(forward, data, device), "replayed") == len(data) - 2


def above_a_score(self, h, b, size=None):
    h, _, _, batch, *_ = self.pool(h, b.edge_index, batch=b.batch)
    return pyg.global_add_pool(h, batch, size)


REMEDIES = {
    "pass it as `size`": (above_a_score, lambda self, h, b: above_a_score(self, h, b, 4)),
    "index or reduce all the rows at once": (
        lambda _, h, b: sum(row for row in h),
        lambda _, h, b: h.sum(0),
    ),
    "it branches on a result; decide with `torch.where`": (
        lambda _, h, b: h * 2 if h.sum() > 0 else -h,
        lambda _, h, b: torch.where(h.sum() > 0, h * 2, -h),
    ),
    "`unbatch` in torch_geometric.utils._unbatch waits for a result; use another": (
        lambda _, h, b: torch.stack([rows.sum(0) for rows in utils.unbatch(h, b.batch)]),
        lambda _, h, b: pyg.global_add_pool(h, b.batch),
    ),
}


@pytest.mark.parametrize("remedy", REMEDIES)
def test_a_remedy_is_given_and_works(remedy, device):
    before, after = REMEDIES[remedy]
    pools = [pyg.TopKPooling(WIDTH, min_score=0.1) for _ in range(2)]
    assert remedy in reasons(run(before, batches(device), device, pool=pools[0]))
    check(after, device, pool=pools[1])
