"""What the tests of the backend share: sizes, a layer, and a comparison with eager code."""

import torch
import torch_geometric.nn as pyg
from samples import operator_calls, random_edges
from torch import nn

N, E, F = 12, 40, 6


def summed(messages, dst):
    return messages.new_zeros(N, messages.shape[1]).index_add(0, dst, messages)


class OgbLayer(pyg.MessagePassing):
    def __init__(self):
        super().__init__(aggr="add")
        self.eps, self.bonds = nn.Parameter(torch.zeros(1)), nn.Embedding(4, F)
        self.mlp = nn.Linear(F, F)

    def forward(self, x, edge_index):
        attr = self.bonds(edge_index.sum(0) % 4)
        return self.mlp((1 + self.eps) * x + self.propagate(edge_index, x=x, edge_attr=attr))

    def message(self, x_j, edge_attr):
        return (x_j + edge_attr).relu()


def compare(function, *inputs, parameters=(), tolerance=1e-4, **options):
    """Checks values and gradients, and returns the operators that forward and backward ran."""
    leaves = [
        leaf for leaf in (*inputs, *parameters) if torch.is_tensor(leaf) and leaf.requires_grad
    ]
    compiled = torch.compile(function, backend="fused_ops", **options)

    def results(function):
        out = function(*inputs)
        if not out.requires_grad:
            return [out]
        return out, torch.autograd.grad(out.sin().sum(), leaves, materialize_grads=True)

    torch.testing.assert_close(results(compiled), results(function), rtol=tolerance, atol=tolerance)
    with operator_calls() as calls:
        results(compiled)
    return calls


def compare_all(table, device, training, **options):
    """One compilation serves a whole table: each entry gets its own operands."""

    def operands():
        shapes = {"x": (N, F), "e": (E, F), "w": (E,), "eps": (1,)}
        floats = {
            n: torch.randn(s, device=device, requires_grad=training) for n, s in shapes.items()
        }
        return floats | dict(
            zip(("src", "dst"), random_edges(N, N, E, device).clone(), strict=True)
        )

    given = {name: operands() for name in table}
    return compare(
        lambda: torch.cat([table[name](**given[name]).float().flatten() for name in table]),
        parameters=[tensor for each in given.values() for tensor in each.values()],
        fullgraph=True,
        **options,
    )
