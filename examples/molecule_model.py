"""Trains a molecule model in the style of the Open Graph Benchmark, with the model captured.

The loop around the model is left as it was. Some labels are missing, and a mask picks the others.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GINEConv, global_mean_pool

import fused_ops

ATOM_KINDS, BOND_KINDS, WIDTH = (8, 4), (3, 2), 64


def molecule() -> Data:
    """Makes a molecule, whose label says whether most of its bonds are of the first kind.

    Put your own data set here.
    """
    later = torch.arange(1, int(torch.randint(8, 30, ())))
    edges = torch.stack([later, (later * torch.rand(len(later))).long()])
    atoms = (torch.rand(len(later) + 1, 2) * torch.tensor(ATOM_KINDS)).long()
    bonds = (torch.rand(len(later), 2) ** (4 * torch.rand(())) * torch.tensor(BOND_KINDS)).long()
    label = (bonds[:, 0] == 0).float().mean().round() if torch.rand(()) < 0.9 else torch.nan
    both_ways = torch.cat([edges, edges.flip(0)], 1)
    return Data(atoms, both_ways, bonds.repeat(2, 1), torch.tensor([[label]]))


class Encoder(nn.ModuleList):
    def __init__(self, kinds: tuple[int, ...]) -> None:
        super().__init__(nn.Embedding(count, WIDTH) for count in kinds)

    def forward(self, codes: Tensor) -> Tensor:
        first, *rest = (table(codes[:, column]) for column, table in enumerate(self))
        return sum(rest, first)


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        hidden = nn.Linear(WIDTH, 2 * WIDTH), nn.BatchNorm1d(2 * WIDTH), nn.ReLU()
        self.conv = GINEConv(nn.Sequential(*hidden, nn.Linear(2 * WIDTH, WIDTH)), train_eps=True)
        self.bonds, self.norm = Encoder(BOND_KINDS), nn.BatchNorm1d(WIDTH)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = self.norm(self.conv(x, batch.edge_index, self.bonds(batch.edge_attr)))
        return functional.dropout(x.relu(), 0.1, self.training)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.atoms, self.readout = Encoder(ATOM_KINDS), nn.Linear(WIDTH, 1)
        self.layers = nn.ModuleList(Layer() for _ in range(3))

    def forward(self, batch: Batch) -> Tensor:
        x = self.atoms(batch.x)
        for layer in self.layers:
            x = layer(x, batch)
        return self.readout(global_mean_pool(x, batch.batch, batch.num_graphs))


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
loader = fused_ops.DataLoader([molecule() for _ in range(512)], 32, shuffle=True, device=device)
model = fused_ops.capture(Model().to(device))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.003, fused=True)

for epoch in range(5):
    hits = []
    for batch in loader:
        optimizer.zero_grad()
        is_labelled = ~batch.y.isnan()
        scores, labels = model(batch)[is_labelled], batch.y[is_labelled]
        functional.binary_cross_entropy_with_logits(scores, labels).backward()
        optimizer.step()
        hits.append((scores > 0) == labels)
    print(f"epoch {epoch}: accuracy {torch.cat(hits).float().mean():.3f}")
print(fused_ops.explain(model, batch))
