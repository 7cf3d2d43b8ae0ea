"""Padded against unpadded, in float64: models, functions that mix rows, and sizes."""

import textwrap
import warnings

import pytest
import torch
import torch_geometric.nn as pyg
from expecttest import assert_expected_inline
from fallbacks import expect_fallback
from hypothesis import given, settings
from hypothesis import strategies as st
from replay_samples import (
    WIDTH,
    Around,
    Bonded,
    Paper,
    assert_alike,
    assert_trains_alike,
    batches,
    calls,
    mlp,
    no_warnings,
    replaying_on,
    twins,
)
from torch import nn
from torch.nn import functional as F
from torch_geometric.utils import degree, scatter, softmax

import fused_ops


@pytest.fixture(autouse=True)
def _replaying(device):
    with replaying_on(device), no_warnings():
        yield


def pooled(network, pool, with_size):
    def forward(self, batch):
        size = [batch.num_graphs] if with_size else []
        return pool(self.network(batch.x, batch.edge_index), batch.batch, *size)

    return Around(forward, network=network(WIDTH, WIDTH, 2, 3, norm="batch_norm"))


def per_node(layer, *attributes):
    def forward(self, batch):
        return self.layer(batch.x, batch.edge_index, *[batch[name] for name in attributes])

    return Around(forward, layer=layer)


POOLS = pyg.global_add_pool, pyg.global_mean_pool, pyg.global_max_pool
MODELS = {
    "paper": Paper,
    "bonded": Bonded,
    "virtual node": lambda: Bonded(virtual=True),
    "GINE": lambda: per_node(pyg.GINEConv(mlp(), train_eps=True), "edge_attr"),
    "GINE with lin": lambda: per_node(pyg.GINEConv(mlp(), edge_dim=WIDTH), "edge_attr"),
    "SAGE max": lambda: per_node(pyg.SAGEConv(WIDTH, 3, aggr="max")),
} | {
    f"{network.__name__}, {pool.__name__}, {size}": lambda given=(network, pool, size): pooled(
        *given
    )
    for network in (pyg.GIN, pyg.GraphSAGE)
    for pool in POOLS
    for size in (True, False)
}
SIZES = st.lists(st.integers(12, 150), min_size=5, max_size=6, unique=True)


def check(model, device, sizes):
    ours, stock = twins(model, device)
    assert_trains_alike(ours, stock, batches(device, sizes))
    assert calls(ours, "replayed") >= len(sizes) - 3
    return ours


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=2)
@given(sizes=SIZES, training=st.booleans())
def test_models(name, device, sizes, training):
    check(MODELS[name]().train(training), device, sizes)


def to_nodes(edges, b):
    return scatter(edges, b.edge_index[1], 0, b.num_nodes, "mean")


def in_place(h, b):
    h = h.abs() + 1
    h.pow_(-0.5)
    h = h.clone()
    h[:, 0] = 0
    return h


def masked_in_place(h, b):
    scale = b.kind.to(h.dtype).pow(-0.5)
    scale[scale == torch.inf] = 0
    return h * scale[:, None].flip(1)


# From features for each node to the same.
STEPS = {
    "mean": lambda h, b: h - h.mean(0),
    "mean of all": lambda h, b: h / (1 + h.square().mean()),
    "sum": lambda h, b: h + h.sum(dim=0, keepdim=True) / h.size(0),
    "size": lambda h, b: h * (b.num_nodes - 1) / b.num_edges,
    "max": lambda h, b: h - h.max(0).values + h.amin(dim=(0, 1)),
    "argmax": lambda h, b: h + h[h.argmax(0)].sum(0),
    "softmax": lambda h, b: h.softmax(0) + F.log_softmax(h, dim=-1) - h.logsumexp(0),
    "norm": lambda h, b: h / h.norm() + torch.where(h > 0, h, h.sum(1, keepdim=True)),
    "dropout in place": lambda h, b: F.dropout(h.clone(), 1.0, inplace=True) + h,
    "from infinity": lambda h, b: (
        torch.full_like(h, -1e300).scatter_reduce(
            0, b.edge_index[1, :, None].expand(-1, WIDTH), h[b.edge_index[0]], "amax"
        )
        * h.exp()
    ),
    "masked in place": masked_in_place,
    "gram": lambda h, b: (h @ (h.T @ h)).tanh(),
    "attention": lambda h, b: (h @ h.t()).softmax(-1) @ h,
    "log": lambda h, b: h.square().log().clamp(min=-9) + h / b.x.norm(dim=1, keepdim=True),
    "divide by degree": lambda h, b: h / degree(b.edge_index[0], b.num_nodes, h.dtype)[:, None],
    "normalize": lambda h, b: F.normalize(h * b.x) + F.layer_norm(h, (WIDTH,)),
    "in place": in_place,
    "masked": lambda h, b: h.masked_fill(b.x == 0, -torch.inf).softmax(1),
    "batch norm": lambda h, b: F.relu(F.batch_norm(h, None, None, training=True)) + h,
    "edges": lambda h, b: to_nodes(h[b.edge_index[0]] * b.edge_attr, b),
    "index_add": lambda h, b: h.index_add(0, b.edge_index[1], h.index_select(0, b.edge_index[0])),
    "from the end": lambda h, b: h[-1 - b.kind],
    "segments": lambda h, b: softmax(h, b.batch, num_nodes=b.num_graphs),
    "graph norm": lambda h, b: h - pyg.global_mean_pool(h, b.batch)[b.batch],
    "heads": lambda h, b: h.view(h.size(0), 2, -1).transpose(1, 2).reshape(-1, WIDTH),
    "halves": lambda h, b: torch.cat(h.chunk(2, 1)[::-1], dim=1),
    "first rows": lambda h, b: h + h[:3].sum(0) + h[1],
    "one hot": lambda h, b: (
        h + F.one_hot(b.kind, WIDTH) + torch.arange(h.size(0), device=h.device)[:, None]
    ),
    "losses": lambda h, b: h + F.cross_entropy(h, b.kind) + F.mse_loss(h, b.x),
    "logits": lambda h, b: h * F.binary_cross_entropy_with_logits(h[:, 0], b.kind.to(h.dtype)),
    "our operators": lambda h, b: (
        fused_ops.gin_aggregate(h, b.edge_index, 0.5, reduce="min")
        + torch.ops.fused_ops.gin_aggregate(h, b.edge_index)
        + fused_ops.col_sum(h)
        + fused_ops.pool(h, b.batch, b.num_graphs, "max")[b.batch]
        + fused_ops.batch_norm(h, None, None, training=True)
        + fused_ops.lookup(b.atoms[:, 1:], [h[:3], h[:4]])
    ),
}


def chain(names):
    def forward(self, batch):
        h = batch.x
        for name, linear in zip(names, self.linears, strict=False):
            h = STEPS[name](linear(h), batch)
        return self.linears[-1](h)

    return Around(
        forward, linears=nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(len(names) + 1))
    )


@pytest.mark.parametrize("name", STEPS)
def test_each_function(name, device):
    check(chain([name]), device, (30, 41, 35, 90, 12))


@given(names=st.lists(st.sampled_from(list(STEPS)), min_size=2, max_size=3), sizes=SIZES)
def test_functions_in_any_order(device, names, sizes):
    ours, stock = twins(chain(names), device)
    assert_trains_alike(ours, stock, batches(device, sizes), 1e-7)
    assert calls(ours, "replayed") == len(sizes) - 2


def test_what_an_earlier_batch_left_behind_does_not_show(device):
    ours, stock = twins(Paper().eval(), device)
    assert_trains_alike(ours, stock, batches(device, (30, 41, 45)))
    (spoilt,) = batches(device, [50])
    spoilt.x.fill_(torch.nan)
    assert ours(spoilt).isnan().all()
    assert_trains_alike(ours, stock, batches(device, [40]))
    assert calls(ours, "replayed") == 3


def test_padding_reads_no_row_that_live_indices_avoid(device):
    def forward(self, b):
        scale = (torch.arange(b.num_nodes, device=b.x.device) > 0).to(b.x.dtype).reciprocal()
        return self.linear(scale[b.edge_index[0].clamp(min=1), None] * b.edge_attr).sum(0)

    check(Around(forward, linear=nn.Linear(WIDTH, 2)), device, (30, 41, 35, 90))


def test_counts_that_were_equal_may_come_apart(device):
    def forward(self, b):
        return self.linear(b.x).mean(0) + self.linear(b.edge_attr).mean(0)

    ours, stock = twins(Around(forward, linear=nn.Linear(WIDTH, 2)), device)
    data = batches(device)
    for batch in data[:3]:
        batch.edge_attr = batch.edge_attr[: batch.num_nodes]
    assert_trains_alike(ours, stock, data)
    assert calls(ours, "replayed") == 4


def test_a_result_that_is_filled_part_by_part_has_its_gradient(device):
    def forward(self, b):
        out = b.x.new_zeros(b.num_nodes, 4)
        out[:, :2] = self.linear(b.x)
        return out

    check(Around(forward, linear=nn.Linear(WIDTH, 2)), device, (30, 41, 35, 90))


def test_counts_that_do_not_start_from_zero_make_no_mean(device):
    def forward(self, b):
        counts = b.x.new_zeros(b.num_graphs)
        counts[1:].fill_(3)
        counts = counts.scatter_add(0, b.batch, b.x.new_ones(b.num_nodes)).clamp(min=1)
        sums = pyg.global_add_pool(self.linear(b.x), b.batch, b.num_graphs)
        return sums / counts.view(-1, 1).expand_as(sums)

    check(Around(forward, linear=nn.Linear(WIDTH, 2)), device, (30, 41, 35, 90))


def test_an_infinity_in_a_later_row_gives_no_nan(device):
    def forward(self, b):
        hidden = torch.arange(WIDTH, device=b.x.device) == b.kind[:, None]
        gate = (b.x.masked_fill(hidden, -torch.inf) * b.x[:, :1].abs()).sigmoid()
        near = 1 / (b.x[b.edge_index[0] // 2] - b.x[b.edge_index[1] // 2]).norm(dim=1, keepdim=True)
        return self.linear(gate).mean(0) + self.linear((near * b.edge_attr).tanh()).mean(0)

    check(Around(forward, linear=nn.Linear(WIDTH, 2)), device, (30, 41, 35, 90))


@pytest.mark.parametrize("divide", [torch.div, lambda x, n: x.clone().div_(n)])
def test_a_size_that_float16_cannot_hold(divide, device):
    mean = fused_ops.capture(lambda x: divide(x, x.size(0)))
    for rows in (70_001, 70_010, 70_020, 70_000):
        x = torch.full((rows, 1), 1000.0, dtype=torch.half, device=device)
        assert mean(x).eq(x.new_tensor(1000 / rows)).all()
    assert calls(mean, "replayed") >= 2


def test_a_copy_of_a_strided_argument_stays_a_copy(device):
    def function(x):
        return x.contiguous().relu_() + x

    captured = fused_ops.capture(function)
    for rows in (30, 41, 35, 90):
        x = torch.randn(rows, 8, device=device)[:, :4]
        assert_alike(captured(x), function(x))
    assert calls(captured, "replayed") >= 2


@expect_fallback()
def test_a_view_that_is_written_does_not_become_a_copy(device):
    def function(x):
        doubled = x * 2  # it has the strides of x
        doubled.t().contiguous().relu_()
        return doubled

    captured = fused_ops.capture(function)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fused_ops")
        for rows in (30, 41, 35, 90):
            x = torch.randn(4, rows, device=device).t()
            assert_alike(captured(x), function(x))


class Messages(pyg.MessagePassing):
    def forward(self, x, edge_index, attr):
        return self.propagate(edge_index, x=x, attr=attr)

    def message(self, x_j, attr):
        return F.relu(x_j + attr)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x, edges: self.layer(self.state, edges, x[edges[0]]),
        lambda self, x, edges: (1 + self.state[0, 0]) * x + self.layer(x, edges, x[edges[0]]),
        lambda self, x, _: F.batch_norm(x, None, None, None, self.state[0], True).relu(),
    ],
)
def test_the_backward_pass_reads_no_state_that_stock_does_not(forward, device):
    edges = torch.randint(9, (2, 30), device=device)
    model = Around(lambda self, x: forward(self, x, edges), layer=Messages())
    model.register_buffer("state", torch.randn(9, WIDTH))
    ours, stock = twins(model, device)
    for _ in range(4):
        x, seed, state = torch.randn(3, 9, WIDTH, dtype=torch.float64, device=device)
        grads = []
        for each in (ours, stock):
            out = each(leaf := x.clone().requires_grad_())
            each.state.data.copy_(state)
            grads += torch.autograd.grad(out, leaf, seed)
        assert_alike(*grads)
    assert calls(ours, "replayed") >= 2


def test_the_fused_program(device):
    variant, *_ = check(Bonded(), device, (30, 41, 35, 90))._fused_ops_replayer.variants
    names = " ".join(call.name.removeprefix("fused_ops::") for call in variant.program.calls)
    assert_expected_inline(
        textwrap.fill(names, 90),
        """\
zero_gradients is_padding fill_padding lookup_columns is_padding fill_padding
lookup_columns clone fill_padding confine spare redirect sort_edges sort_edges aggregate
fill_padding linear batch_norm linear batch_norm lookup_columns clone aggregate
fill_padding linear batch_norm linear batch_norm pool linear""",
    )
