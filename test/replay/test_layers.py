"""PyG's layers, and models in the styles of public code, are replayed in both passes."""

import math

import numpy as np
import pytest
import torch
import torch_geometric.nn as pyg
from fallbacks import any_fallback
from replay_samples import (
    WIDTH,
    Around,
    assert_trains_alike,
    calls,
    mlp,
    molecule,
    no_warnings,
    twins,
)
from torch import nn
from torch.nn import functional as F
from torch_geometric import utils
from torch_geometric.data import Batch, HeteroData
from torch_geometric.nn import aggr

pytestmark = pytest.mark.usefixtures("replaying")
GRAPHS = (5, 12, 7, 6), (9, 4, 17, 11), (8, 8, 6, 13), (40, 3, 21, 9), (4, 5, 6, 3)


def batches(device):
    graphs = ([molecule(atoms, torch.float64) for atoms in sizes] for sizes in GRAPHS)
    return [Batch.from_data_list(batch).to(device) for batch in graphs]


def model_of(forward, **parts):
    """Returns a model that is `forward(self, h, batch)`, where `h` needs a gradient."""
    return Around(lambda s, b: forward(s, s.linear(b.x), b), linear=linear(), **parts)


def check(forward, device, **parts):
    ours, stock = twins(model_of(forward, **parts), device)
    with no_warnings(), any_fallback():  # a patched layer may still run its own `message`
        assert_trains_alike(ours, stock, batches(device), 1e-7)
    assert calls(ours, "replayed") == calls(ours, "replayed", "backward") == len(GRAPHS) - 2


def linear(out=WIDTH):
    return nn.Linear(WIDTH, out)


ALONG_EDGES = {
    "ARMA": lambda: pyg.ARMAConv(WIDTH, 3, 2, 2),
    "EdgeConv": lambda: pyg.EdgeConv(nn.Linear(2 * WIDTH, 3)),
    "FiLM": lambda: pyg.FiLMConv(WIDTH, 3),
    "GAT": lambda: pyg.GAT(WIDTH, WIDTH, 2, 3, heads=2),
    "GATv2": lambda: pyg.GATv2Conv(WIDTH, 3, 2),
    "GEN": lambda: pyg.GENConv(WIDTH, WIDTH, learn_t=True, msg_norm=True, norm="layer"),
    "GatedGraph": lambda: pyg.GatedGraphConv(WIDTH + 2, 2),
    "Graph": lambda: pyg.GraphConv(WIDTH, 3),
    "JumpingKnowledge": lambda: pyg.GIN(WIDTH, WIDTH, 2, jk="lstm"),
    "MF": lambda: pyg.MFConv(WIDTH, 3, 3),
    "PNA": lambda: pyg.PNAConv(
        WIDTH, WIDTH, ["mean", "max", "std"], ["attenuation"], torch.tensor([0, 5, 3, 2])
    ),
    "ResGatedGraph": lambda: pyg.ResGatedGraphConv(WIDTH, 3),
    "SAGE": lambda: pyg.SAGEConv(WIDTH, 3, normalize=True, project=True),
    "SG": lambda: pyg.SGConv(WIDTH, 3, 2),
    "TAG": lambda: pyg.TAGConv(WIDTH, 3),
    "Transformer": lambda: pyg.TransformerConv(WIDTH, 3, 2, beta=True),
}
WITH_BONDS = {
    "CG": lambda: pyg.CGConv(WIDTH, WIDTH, batch_norm=True),
    "GAT": lambda: pyg.GATConv(WIDTH, 3, edge_dim=WIDTH),
    "GMM": lambda: pyg.GMMConv(WIDTH, 3, WIDTH, 2),
    "NN": lambda: pyg.NNConv(WIDTH, 3, linear(3 * WIDTH), aggr="mean"),
}
BY_GRAPH = {
    "attention": lambda: aggr.AttentionalAggregation(linear(1)),
    "GraphNorm": lambda: pyg.GraphNorm(WIDTH),
    "InstanceNorm": lambda: pyg.InstanceNorm(WIDTH, affine=True),
    "LayerNorm": lambda: pyg.LayerNorm(WIDTH),
    "PairNorm": pyg.PairNorm,
    "Set2Set": lambda: pyg.Set2Set(WIDTH, 2),
    "set transformer": lambda: aggr.GraphMultisetTransformer(WIDTH, 3, heads=2),
    "sort": lambda: aggr.SortAggregation(4),
}


@pytest.mark.parametrize("name", ALONG_EDGES)
def test_a_layer(name, device):
    check(lambda self, h, b: self.layer(h, b.edge_index), device, layer=ALONG_EDGES[name]())


@pytest.mark.parametrize("name", WITH_BONDS)
def test_a_layer_with_features_of_edges(name, device):
    layer = WITH_BONDS[name]()
    check(lambda self, h, b: self.layer(h, b.edge_index, b.edge_attr), device, layer=layer)


@pytest.mark.parametrize("name", BY_GRAPH)
def test_a_norm_or_a_readout(name, device):
    check(lambda self, h, b: self.layer(h, b.batch), device, layer=BY_GRAPH[name]())


@pytest.mark.parametrize("kind", [pyg.RGCNConv, pyg.FastRGCNConv])
def test_types_of_edges(kind, device):
    layer = kind(WIDTH, 3, 3)
    check(lambda self, h, b: self.layer(h, b.edge_index, b.bonds[:, 0]), device, layer=layer)


def test_types_of_edges_in_one_fixed_graph(device):
    def forward(self, h, b):
        return self.layer(h, b.edge_index, b.bonds[:, 0])

    ours, stock = twins(model_of(forward, layer=pyg.RGCNConv(WIDTH, 3, 3, num_bases=2)), device)
    assert_trains_alike(ours, stock, batches(device)[:1] * 6)
    assert calls(ours, "replayed") == calls(ours, "replayed", "backward") >= 3


def test_attention_within_each_graph(device):
    layer = pyg.GPSConv(WIDTH, pyg.GINConv(linear()), heads=2)
    check(lambda self, h, b: self.layer(h, b.edge_index, b.batch), device, layer=layer)


def test_a_gru_over_nodes(device):
    def forward(self, h, b):
        state = h[None]
        for _ in range(2):
            out, state = self.gru(self.layer(state[0], b.edge_index)[None], state)
        return out.squeeze(0)

    check(forward, device, gru=nn.GRU(WIDTH, WIDTH), layer=pyg.GraphConv(WIDTH, WIDTH))


@pytest.mark.parametrize("pool", [pyg.TopKPooling, pyg.SAGPooling])
def test_pooling_by_score_twice_with_no_number_of_graphs(pool, device):
    def forward(self, h, b):
        edges, batch, readouts = b.edge_index, b.batch, []
        for _ in range(2):
            h, edges, _, batch, *_ = self.pool(self.layer(h, edges).tanh(), edges, batch=batch)
            readouts += pyg.global_max_pool(h, batch), pyg.global_mean_pool(h, batch)
        return torch.cat(readouts, 1)

    check(forward, device, pool=pool(WIDTH, 0.6), layer=pyg.GraphConv(WIDTH, WIDTH))


@pytest.mark.parametrize("pool", [pyg.dense_diff_pool, pyg.dense_mincut_pool])
def test_pooling_of_dense_graphs(pool, device):
    def forward(self, h, b):
        (h, mask), adj = utils.to_dense_batch(h, b.batch), utils.to_dense_adj(b.edge_index, b.batch)
        adj = adj.to(h.dtype)
        h, adj, *penalties = pool(h, adj, self.assign(h, adj, mask), mask)
        return self.layer(h, adj).mean(1) + sum(penalties)

    check(forward, device, layer=pyg.DenseSAGEConv(WIDTH, 2), assign=pyg.DenseGCNConv(WIDTH, 3))


def with_a_bond_for_each_loop(self, h, b):
    """As in pre-training on molecules, which makes those bonds on the host."""
    loops = torch.zeros(h.size(0), WIDTH)
    loops[:, 0] = 4
    bonds = torch.cat([b.edge_attr, loops.to(h.device).to(h.dtype)])
    (sources, targets), _ = utils.add_self_loops(b.edge_index, num_nodes=h.size(0))
    messages = h[sources] + bonds
    return utils.scatter(messages * utils.softmax(messages, sources), targets)


def in_several_runs(self, h, b, runs=3):
    """As in DropGNN, which lays copies of the batch side by side."""
    shifts = torch.arange(runs, device=h.device).repeat_interleave(b.edge_index.size(1))
    edges = b.edge_index.repeat(1, runs) + shifts * (b.edge_index.max() + 1)
    copies = h.expand(runs, -1, -1) * self.linear.bias[:runs, None, None]
    return self.layer(copies.view(-1, WIDTH), edges).view(runs, -1, WIDTH).mean(0)


def nodes_against_graphs(self, h, b):
    own = torch.zeros((h.shape[0], b.num_graphs)).to(h)
    own[torch.arange(h.shape[0]), b.batch] = 1.0
    scores = h @ pyg.global_add_pool(h, b.batch).t()
    return (math.log(2) - F.softplus(-scores * own)).sum() / (h.shape[0] * (b.num_graphs - 1))


def graphs_against_graphs(self, h, b):
    scores = (pooled := pyg.global_mean_pool(h, b.batch)) @ pooled.T
    return scores[range(b.num_graphs), range(b.num_graphs)] - scores.logsumexp(1)


def with_a_number_on_the_host(self, h, b):
    scale = torch.tensor(1.0)
    for _ in range(2):
        h = (h + scale).sin()
        scale += 1
    return h[:, torch.tensor([1, 0])]


def through_a_new_batch(self, h, b):
    inner = Batch(x=h, edge_index=b.edge_index)
    return self.layer(inner.x, inner.edge_index)


def through_an_encoder(self, h, b):
    dense, mask = utils.to_dense_batch(h, b.batch)
    return h + self.encoder(dense, src_key_padding_mask=~mask)[mask]


STYLES = {
    "a bond for each loop": with_a_bond_for_each_loop,
    "several runs": in_several_runs,
    "nodes against graphs": nodes_against_graphs,
    "graphs against graphs": graphs_against_graphs,
    "a number on the host": with_a_number_on_the_host,
    "a new batch": through_a_new_batch,
    "an encoder": through_an_encoder,
    "a scatter to graphs": lambda _, h, b: utils.scatter(h, b.batch, reduce="mean"),
    "degrees with no size": lambda _, h, b: h / utils.degree(b.edge_index[0])[:, None],
    "loops with no size": lambda s, h, b: s.layer(h, utils.add_self_loops(b.edge_index)[0]),
    "the last node's number": lambda _, h, b: h.new_ones(b.edge_index.max().item() + 1, 1) * h,
    "sizes of graphs": lambda _, h, b: h[b.ptr[:-1]].repeat_interleave(b.ptr.diff(), 0) + h,
    "a dense result": lambda _, h, b: utils.to_dense_batch(h, b.batch)[0],
    "a masked result": lambda _, h, b: h[b.kind == 1],
    "no dropped edge": lambda s, h, b: s.layer(h, utils.dropout_edge(b.edge_index, 1e-12)[0]),
    "a subgraph": lambda s, h, b: s.layer(h, utils.subgraph(b.atoms[:, 0] > 0, b.edge_index)[0]),
}


@pytest.mark.parametrize("name", STYLES)
def test_a_style(name, device):
    encoder = nn.TransformerEncoderLayer(WIDTH, 2, 12, dropout=0, batch_first=True)
    check(STYLES[name], device, layer=pyg.GINConv(mlp()), encoder=encoder)


def test_a_size_that_was_the_number_of_nodes_may_fall_below_it(device):
    def forward(self, h, b):
        return utils.scatter(h[b.edge_index[0]], b.edge_index[1])

    ours, stock = twins(model_of(forward), device)
    data = batches(device) + batches(device)
    for lonely, batch in enumerate(data[4:], 1):
        batch.edge_index = batch.edge_index.clamp(max=batch.num_nodes - lonely - 1)
    assert_trains_alike(ours, stock, data)
    assert calls(ours, "replayed") == len(data) - 3


def test_a_dense_batch_of_nodes_out_of_order_is_not_replayed(device):
    def forward(self, h, b):
        dense, mask = utils.to_dense_batch(h, b.batch)
        return dense[mask].sum(0)

    ours, stock = twins(model_of(forward), device)
    data = batches(device)
    data[-1].batch[3:5] = data[-1].batch[3:5].flip(0)
    with any_fallback():
        assert_trains_alike(ours, stock, data)
    assert calls(ours, "replayed") == len(data) - 3


def test_a_cast_to_a_type_of_tensor(device):
    kind = torch.cuda.DoubleTensor if device == "cuda" else torch.DoubleTensor
    check(lambda _, h, b: h * b.kind.type(kind)[:, None], device)


def test_a_product_of_a_size_and_a_number_of_numpys(device):
    def forward(self, h, b):
        return h / (scale := np.sqrt(2) * h.size(0)), scale

    ours, stock = twins(model_of(forward), device)
    with torch.no_grad():
        for batch in batches(device):
            (out, scale), expected = ours(batch), stock(batch)
            torch.testing.assert_close((out, scale), expected)
            assert type(scale) is np.float64
    assert calls(ours, "replayed") == len(GRAPHS) - 2


def test_a_ufunc_that_calls_python_is_not_taken_for_a_constant(device):
    options = {"scale": 1.0}
    scaled = np.frompyfunc(lambda number: number * options["scale"], 1, 1)
    ours, stock = twins(model_of(lambda _, h, b: h * scaled(1.0)), device)
    with any_fallback():
        with pytest.warns(UserWarning, match="ufunc"):
            assert_trains_alike(ours, stock, batches(device))
        options["scale"] = 2.0
        assert_trains_alike(ours, stock, batches(device))


def test_several_types_of_nodes(device):
    def with_kinds(atoms):
        graph, typed = molecule(atoms, torch.float64), HeteroData()
        typed["atom"].x, typed["kind"].x = graph.x, graph.x[:2]
        typed["atom", "bonds", "atom"].edge_index = graph.edge_index
        typed["kind", "of", "atom"].edge_index = torch.stack([graph.kind, torch.arange(atoms)])
        return typed

    def forward(self, b):
        atoms = self.layer(b.x_dict, b.edge_index_dict)["atom"]
        return pyg.global_mean_pool(atoms, b["atom"].batch)

    data = [Batch.from_data_list([*map(with_kinds, sizes)]).to(device) for sizes in GRAPHS]
    layers = {relation: pyg.SAGEConv(WIDTH, 3) for relation in data[0].edge_types}
    with pytest.warns(UserWarning, match="do not get updated"):
        layer = pyg.HeteroConv(layers)
    ours, stock = twins(Around(forward, layer=layer), device)
    with any_fallback():
        assert_trains_alike(ours, stock, data)
    assert calls(ours, "replayed") == calls(ours, "replayed", "backward") == len(GRAPHS) - 2
