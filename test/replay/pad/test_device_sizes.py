"""Sizes that only the device knows: self loops, masks in a loss, and pooling by score."""

import textwrap
import warnings

import pytest
import torch
import torch_geometric.nn as pyg
from expecttest import assert_expected_inline
from fallbacks import any_fallback, expect_fallback
from replay_samples import (
    WIDTH,
    Around,
    assert_alike,
    assert_trains_alike,
    batches,
    calls,
    no_warnings,
    replaying_on,
    twins,
)
from torch import nn
from torch.nn import functional as F
from torch_geometric import utils

import fused_ops
from replay.pad.cases import programs_run

SIZES = 30, 41, 35, 90, 12


@pytest.fixture(autouse=True)
def _replaying(device):
    with replaying_on(device), no_warnings():
        yield


def with_loops(data):
    """Gives a few nodes of each batch a self loop, and its edges weights."""
    for batch in data:
        loops = torch.arange(3, device=batch.x.device)
        batch.edge_index[:, 2:8:2] = loops
        batch.weight = batch.edge_attr[:, 0].abs()
    return data


def check(forward, device, data=None, **parts):
    ours, stock = twins(Around(forward, linear=nn.Linear(WIDTH, WIDTH), **parts), device)
    data = with_loops(data or batches(device, SIZES))
    assert_trains_alike(ours, stock, data)
    assert calls(ours, "replayed") >= len(data) - 2


def plain(self, b):
    return self.layer(self.linear(b.x), b.edge_index)


def weighted(self, b):
    return self.layer(self.linear(b.x), b.edge_index, b.weight)


def with_learned_weights(self, b):
    return self.layer(b.x, b.edge_index, self.linear(b.edge_attr)[:, 0].sigmoid())


LAYERS = {
    "GCNConv": (plain, lambda: pyg.GCNConv(WIDTH, 3)),
    "GCNConv, weights": (weighted, lambda: pyg.GCNConv(WIDTH, 3, improved=True)),
    "GCNConv, learned weights": (with_learned_weights, lambda: pyg.GCNConv(WIDTH, 3)),
    "GCN": (plain, lambda: pyg.GCN(WIDTH, WIDTH, 3, 2, norm="batch_norm")),
    "ChebConv": (plain, lambda: pyg.ChebConv(WIDTH, 3, 3)),
    "APPNP": (plain, lambda: pyg.APPNP(3, 0.1)),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("is_fixed", [False, True], ids=["batches", "one graph"])
def test_layers_with_self_loops(name, is_fixed, device):
    forward, layer = LAYERS[name]
    data = batches(device, [30] * 5 if is_fixed else SIZES)
    check(forward, device, data, layer=layer())


@pytest.mark.parametrize(
    "function", [utils.add_self_loops, utils.add_remaining_self_loops, utils.remove_self_loops]
)
def test_self_loops_keep_their_order(function, device):
    def forward(self, b):
        sizes = {} if function is utils.remove_self_loops else {"num_nodes": b.num_nodes}
        edges, features = function(b.edge_index, self.linear(b.edge_attr), **sizes)
        places = torch.arange(edges.size(1), device=edges.device)
        return utils.scatter(features * places[:, None] + b.x[edges[0]], edges[1], 0, b.num_nodes)

    check(forward, device)


def of_many_tasks(h, b):
    """The Open Graph Benchmark marks a missing label with NaN."""
    labels = b.x.sigmoid().masked_fill(b.x > 1, torch.nan)
    labelled = labels == labels
    return F.binary_cross_entropy_with_logits(h[labelled], labels[labelled])


LOSSES = {
    "nodes": lambda h, b: F.cross_entropy(h[b.atoms[:, 0] > 2], b.kind[b.atoms[:, 0] > 2]),
    "graphs": lambda h, b: F.cross_entropy(
        pyg.global_mean_pool(h, b.batch, b.num_graphs)[b.y == b.y], b.y[b.y == b.y]
    ),
    "many tasks": of_many_tasks,
    "none": lambda h, b: F.mse_loss(h[b.kind > 1], b.x[b.kind > 1], reduction="sum"),
    "two classes": lambda h, b: h[b.kind == 0].sum(0) - h[b.kind == 1].logsumexp(0).exp(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_mask_in_a_loss(name, device):
    check(lambda self, b: LOSSES[name](self.linear(b.x), b), device)


@pytest.mark.parametrize("pool", [pyg.TopKPooling, pyg.SAGPooling])
def test_pooling_by_score(pool, device):
    def forward(self, b):
        x, edges, _, batch, *_ = self.pool(self.linear(b.x), b.edge_index, batch=b.batch)
        return pyg.global_max_pool(self.layer(x, edges), batch, b.num_graphs)

    check(forward, device, pool=pool(WIDTH, 0.5), layer=pyg.GCNConv(WIDTH, 3))


def test_a_dense_batch_of_a_given_size(device):
    def forward(self, b):
        return utils.to_dense_batch(self.linear(b.x), b.batch, 0.5, 10, b.num_graphs)[0]

    check(forward, device)


def test_a_mask_that_was_written_picks_other_rows(device):
    def forward(self, b):
        h, mask = self.linear(b.x), b.kind > 0
        before = b.x[mask].mean(0)
        mask[:3].logical_not_()
        return before + h[mask].mean(0)

    check(forward, device)


def test_an_index_past_the_picked_rows_is_an_error():
    captured = fused_ops.capture(lambda x, index: x[x[:, 0] > 0][index] * 2)
    with replaying_on("cpu"):
        for rows in (30, 41, 35):
            captured(torch.rand(rows, 2) + 1, torch.tensor([0, 5]))
        with pytest.raises(Exception, match=r"out of (bounds|range)"):
            captured(torch.arange(-30.0, 5).view(-1, 1).repeat(1, 2), torch.tensor([0, 5]))


@pytest.mark.parametrize(
    ("function", "picked", "message"),
    [
        (lambda rows: F.batch_norm(rows, None, None, training=True).sum(), 1, "more than one row"),
        (lambda rows: rows.amax(0), 0, "`amax` needs at least 1 rows"),
        (lambda rows: rows[2] * 2, 2, "`getitem` needs at least 3 rows"),
    ],
)
def test_too_few_rows_are_an_error(function, picked, message):
    """Only on the CPU: a GPU does not recover from a failed assertion."""
    captured = fused_ops.capture(lambda x: function(x[x[:, 0] > 0]))
    with replaying_on("cpu"):
        for rows in (30, 41, 35):
            captured(torch.rand(rows, 2) + 1)
        assert calls(captured, "replayed")
        x = -torch.ones(33, 2)
        x[:picked] = 1
        with pytest.raises(Exception, match=message):
            captured(x)


@pytest.mark.parametrize(
    "function",
    [lambda rows: rows[:2].sum(0), lambda rows: rows[:, :1].squeeze().unsqueeze(-1).sum(0)],
)
@expect_fallback()
def test_what_changes_its_meaning_with_few_rows_is_not_replayed(function, device):
    def whole(x):
        return function(x[x[:, 0] > 0])

    captured = fused_ops.capture(whole)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fused_ops")
        for picked in (9, 8, 7, 6, 1):
            x = -torch.rand(30 + picked, 2, device=device)
            x[:picked] *= -1
            assert_alike(captured(x), whole(x))
    assert not calls(captured, "replayed")


def test_a_gradient_that_is_given_is_made_anew_in_each_replay(device):
    def step(x):
        weight.grad = None
        (weight + x.sum()).backward(torch.ones(1, 1, device=x.device)[0])
        return weight.grad.mul_(2).clone()

    weight, captured = torch.zeros(1, device=device, requires_grad=True), fused_ops.capture(step)
    assert [captured(torch.ones(rows, device=device)).item() for rows in SIZES] == [2] * len(SIZES)
    assert calls(captured, "replayed") >= 2


def test_a_slice_that_comes_to_reach_past_the_rows_is_cut_short(device):
    def function(x, edges):
        return x[: edges.size(0) // 2].sum(0)

    captured = fused_ops.capture(function)
    with any_fallback(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fused_ops")
        for sizes in (30, 20), (41, 30), (35, 44), (33, 70):
            x, edges = (torch.randn(rows, 2, device=device).double() for rows in sizes)
            assert_alike(captured(x, edges), function(x, edges))
    assert calls(captured, "replayed") == 1


@pytest.mark.parametrize("equal", ["calls", "nodes and edges"])
def test_sizes_that_are_equal_at_first(equal, device):
    data = batches(device, (30, 30, 41, 35, 52, 28, 47) if equal == "calls" else range(30, 51, 3))
    for batch in data[:3] if equal != "calls" else ():
        batch.edge_index = batch.edge_index[:, : batch.num_nodes].contiguous()
    ours, stock = twins(Around(plain, linear=nn.Linear(WIDTH, 4), layer=pyg.GCNConv(4, 3)), device)
    assert_trains_alike(ours, stock, data[:-2])
    replays = calls(ours, "replayed")
    assert_trains_alike(ours, stock, data[-2:])
    assert calls(ours, "replayed") == replays + 2


def test_a_mask_of_one_fixed_graph(device):
    (graph,) = batches(device, [40])
    graph.train_mask = graph.atoms[:, 0] > 2

    def forward(self, _):
        scores = self.layer(graph.x, graph.edge_index)
        return F.cross_entropy(scores[graph.train_mask], graph.kind[graph.train_mask])

    ours, stock = twins(Around(forward, layer=pyg.GCNConv(WIDTH, 2)), device)
    for _ in range(5):
        assert_trains_alike(ours, stock, [None])
        graph.train_mask[:20].logical_not_()
    assert calls(ours, "replayed") == calls(ours, "replayed", "backward") >= 3


def test_the_layers_of_a_gcn_share_one_normalisation(device):
    with programs_run() as programs:
        check(plain, device, layer=pyg.GCN(WIDTH, WIDTH, 3, 2))
    names = " ".join(call.name.removeprefix("fused_ops::") for call in programs[-1].calls)
    assert_expected_inline(
        textwrap.fill(names, 90),
        """\
is_padding fill_padding linear getitem getitem ne is_padding fill_padding running_totals
last true_positions select cat joined_positions index_select new_zeros confine spare total
is_padding redirect select reshape expand scatter_add pow eq masked_fill select getitem
mul getitem mul fill_padding linear view reshape fill_padding sort_edges sort_edges
aggregate expand add relu fill_padding linear aggregate expand add relu fill_padding
linear mask_gradient aggregate expand mask_gradient add""",
    )
