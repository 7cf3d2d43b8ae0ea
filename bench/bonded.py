"""A molecule model in the shape of the Open Graph Benchmark's baseline (Hu et al., 2020)."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.data import Batch, Data
from torch_geometric.nn import MessagePassing, global_mean_pool

ATOM_KINDS, BOND_KINDS = (119, 5, 12, 12, 10, 6, 6, 2, 2), (5, 6, 2)


def with_codes(graph: Data) -> Data:
    """Returns the graph with random codes for its atoms and bonds, most of them low."""

    def codes(count: int, kinds: tuple[int, ...]) -> Tensor:
        return (torch.rand(count, len(kinds)) ** 4 * torch.tensor(kinds)).long()

    atoms, bonds = codes(graph.num_nodes, ATOM_KINDS), codes(graph.num_edges, BOND_KINDS)
    return Data(atoms, graph.edge_index, bonds, graph.y)


class Encoder(nn.ModuleList):
    def __init__(self, kinds: tuple[int, ...], width: int) -> None:
        super().__init__(nn.Embedding(count, width) for count in kinds)

    def forward(self, codes: Tensor) -> Tensor:
        first, *rest = (table(codes[:, column]) for column, table in enumerate(self))
        return sum(rest, first)


class BondLayer(MessagePassing):
    def __init__(self, width: int) -> None:
        super().__init__(aggr="add")
        self.eps, self.bonds = nn.Parameter(torch.zeros(1)), Encoder(BOND_KINDS, width)
        hidden = nn.Linear(width, 2 * width), nn.BatchNorm1d(2 * width), nn.ReLU()
        self.mlp = nn.Sequential(*hidden, nn.Linear(2 * width, width))

    def forward(self, x: Tensor, edge_index: Tensor, edge_attr: Tensor) -> Tensor:
        sums = self.propagate(edge_index, x=x, edge_attr=self.bonds(edge_attr))
        return self.mlp((1 + self.eps) * x + sums)

    def message(self, x_j: Tensor, edge_attr: Tensor) -> Tensor:
        return functional.relu(x_j + edge_attr)


class Bonded(nn.Module):
    def __init__(self, width: int, classes: int, dropout: float) -> None:
        super().__init__()
        self.atoms, self.dropout = Encoder(ATOM_KINDS, width), dropout
        self.layers = nn.ModuleList(BondLayer(width) for _ in range(5))
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for _ in self.layers)
        self.readout = nn.Linear(width, classes)

    def forward(self, batch: Batch) -> Tensor:
        x = self.atoms(batch.x)
        for layer, norm in zip(self.layers, self.norms, strict=True):
            x = functional.relu(norm(layer(x, batch.edge_index, batch.edge_attr)))
            x = functional.dropout(x, self.dropout, self.training)
        return self.readout(global_mean_pool(x, batch.batch, batch.num_graphs))
