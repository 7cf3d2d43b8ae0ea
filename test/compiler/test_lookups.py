"""The backend reads edge features from embedding tables in inference on the CPU."""

import pytest
import torch
from samples import random_edges, threads
from torch import nn

from compiler.samples import E, F, N, OgbLayer, compare, compare_all, summed
from fused_ops import explain

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fresh_compiler")]


def look_up(table, codes):
    return nn.functional.embedding(codes % len(table), table)


def bond_encoder(tables, codes):
    return sum(nn.functional.embedding(codes[:, c], table) for c, table in enumerate(tables))


def with_features(make):
    return lambda x, src, dst, e, **_: summed((x[src] + make(e, src, dst)).relu(), dst) + x


LOOKUPS = {
    "one table": with_features(lambda e, a, _: look_up(e[:5], a)),
    "more rows than edges": with_features(lambda e, a, b: look_up(torch.cat([e, -e]), a * b)),
    "int32 and padding": with_features(lambda e, a, _: nn.functional.embedding(a.int(), e, 0)),
    "from zero": with_features(
        lambda e, a, b: bond_encoder(e[:13].split([5, 6, 2]), torch.stack([a % 5, b % 6, a % 2], 1))
    ),
    "from the right": with_features(
        lambda e, a, b: look_up(e[:2], a) + (look_up(e[2:5], b) + look_up(e[5:9], a + b))
    ),
    "one table twice": with_features(lambda e, a, b: look_up(t := e[:3], a) + look_up(t, b)),
    "no relu": lambda x, src, dst, e, eps, **_: (
        summed(look_up(e[:5], dst) + x[src], dst) + (1 + eps) * x
    ),
    "a narrower table": with_features(lambda e, a, _: look_up(e[:5].round().bfloat16(), a)),
    "another consumer": lambda x, src, dst, e, **_: (
        summed(x[src] + (attr := look_up(e[:5], src)), dst) * attr.amax()
    ),
}
STORED_FEATURES = {
    "large tables": with_features(lambda e, a, b: look_up(e, a) + look_up(-e, b)),
    "a constant": with_features(lambda e, a, _: look_up(e[:5], a) + 1),
    "another term": with_features(lambda e, a, _: look_up(e[:5], a) + e),
    "alpha": with_features(lambda e, a, b: look_up(e[:5], a).add(look_up(e[:3], b), alpha=2)),
    "one column": with_features(lambda e, a, b: look_up(e[:5], a) + look_up(e[:3, :1], b)),
    "one code": with_features(lambda e, a, b: look_up(e[:5], a) + look_up(e[:3], b[:1])),
    "a weight": lambda x, src, dst, e, w, **_: summed(w[:, None] * (x[src] + look_up(e, src)), dst),
}


@pytest.mark.parametrize("training", [False, True])
def test_lookups_are_taken_in_by_inference_on_the_cpu(device, any_size, training):
    # In training, the gradient of a bfloat16 table is rounded differently.
    calls = compare_all(LOOKUPS, device, training, tolerance=5e-2 if training else 1e-4)
    assert calls["aggregate_lookup"] == len(LOOKUPS) * (device == "cpu" and not training)
    assert calls["aggregate_lookup"] + calls["aggregate"] == (1 + training) * len(LOOKUPS)


@torch.no_grad()
def test_a_lookup_whose_padding_index_is_symbolic(any_size):
    def run(x, edges, table):
        attr = nn.functional.embedding(edges[0] % 7, table, padding_idx=-1)
        return torch.zeros_like(x).index_add(0, edges[1], (x[edges[0]] + attr).relu())

    calls = compare(run, torch.randn(N, F), random_edges(N, N, E), torch.randn(7, F), dynamic=True)
    assert calls["aggregate_lookup"] == 1


def test_near_misses_of_lookups_are_stored(any_size):
    calls = compare_all(STORED_FEATURES, "cpu", False)
    assert (calls["aggregate"], calls["aggregate_lookup"]) == (len(STORED_FEATURES), 0)


@pytest.mark.parametrize("options", [{}, {"freezing": True}], ids=["plain", "frozen"])
@torch.no_grad()
def test_a_bond_encoder_serves_any_size_and_refuses_bad_codes(any_size, options):
    tables = nn.ParameterList(torch.randn(size, F) for size in (5, 6, 2))

    def run(x, edges, codes):
        attr = bond_encoder(tables, codes)
        for _ in range(2):
            x = torch.zeros_like(x).index_add(0, edges[1], (x[edges[0]] + attr).relu())
        return x

    for count in (E, 200):
        codes = torch.stack([torch.randint(len(table), (count,)) for table in tables], 1)
        inputs = torch.randn(N, F), random_edges(N, N, count), codes
        calls = compare(run, *inputs, dynamic=True, options=options)
        assert calls == {"sort_edges": 1, "aggregate_lookup": 2}
    compiled = torch.compile(run, backend="fused_ops", dynamic=True, options=options)
    for bad in (6, -1):  # either would be a valid row of the joint table
        codes[3] = torch.tensor([1, bad, 0])
        with pytest.raises(IndexError, match=rf"codes\[1\]\[3\] is {bad}, outside .* \[0, 6\)"):
            compiled(*inputs)


@pytest.mark.parametrize(
    ("activation", "count", "outcome"),
    [
        (nn.Identity, (8 << 20) // F + 1, "aggregate_lookup(x, table, codes, relu, self_eps, eps)"),
        (nn.Tanh, (8 << 20) // F + 1, "its edge features would have to be written out"),
        (nn.Tanh, E, "aggregate(x, attr, relu, self_eps, eps)"),
    ],
)
@torch.no_grad()
def test_beyond_32_mb_only_looked_up_features_are_fused(any_size, activation, count, outcome):
    layer, nodes = OgbLayer(), N * count // E
    layer.bonds = nn.Sequential(layer.bonds, activation())
    inputs = torch.randn(nodes, F), random_edges(nodes, nodes, count)
    with threads(1):
        calls = compare(layer, *inputs)
        row = explain(torch.compile(layer, backend="fused_ops"), *inputs)[-1]
    assert (row.message or row.reason) == outcome
    assert set(calls) == ({"sort_edges", outcome.partition("(")[0]} if row.message else set())
