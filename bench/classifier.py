"""The graph classifier of Xu et al. (2019), "How Powerful are Graph Neural Networks?"."""

from collections.abc import Callable
from pathlib import Path

import torch
from graph_files import read_set
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.data import Batch, Data
from torch_geometric.datasets import TUDataset
from torch_geometric.nn import GINConv, global_add_pool, global_mean_pool
from torch_geometric.utils import degree


class Classifier(nn.Module):
    """GIN-0: four layers, and a linear read-out of the input and of each of them."""

    def __init__(
        self, features: int, hidden: int, classes: int, dropout: float, mean: bool
    ) -> None:
        super().__init__()
        widths = [features, hidden, hidden, hidden, hidden]
        self.layers = nn.ModuleList(
            GINConv(
                nn.Sequential(
                    *(nn.Linear(width, hidden), nn.BatchNorm1d(hidden), nn.ReLU()),
                    *(nn.Linear(hidden, hidden), nn.BatchNorm1d(hidden), nn.ReLU()),
                )
            )
            for width in widths[:-1]
        )
        self.readouts = nn.ModuleList(nn.Linear(width, classes) for width in widths)
        self.dropout, self.pool = nn.Dropout(dropout), global_mean_pool if mean else global_add_pool

    def forward(self, batch: Batch) -> Tensor:
        states = [batch.x]
        for layer in self.layers:
            states.append(layer(states[-1], batch.edge_index))
        scores = [
            self.dropout(readout(self.pool(state, batch.batch, batch.num_graphs)))
            for state, readout in zip(states, self.readouts, strict=True)
        ]
        return sum(scores[1:], scores[0])


def train_step(
    model: Callable[[Batch], Tensor], optimiser: torch.optim.Optimizer, batch: Batch
) -> Tensor:
    optimiser.zero_grad()
    loss = functional.cross_entropy(model(batch), batch.y)
    loss.backward()
    optimiser.step()
    return loss


def synthetic_molecules(count: int = 4110, elements: int = 37) -> list[Data]:
    """Trees of 10 to 50 atoms. In one class most bonds join an odd element to an even one."""
    graphs = []
    for atoms in torch.randint(10, 51, (count,)).tolist():
        later, label = torch.arange(1, atoms), torch.randint(2, (1,))
        bonds = torch.stack([later, (later * torch.rand(atoms - 1)).long()])
        parities, flips = [int(torch.randint(2, ()))], torch.rand(atoms - 1) < 0.3 + 0.4 * label
        for parent, flip in zip(bonds[1].tolist(), flips.tolist(), strict=True):
            parities.append(parities[parent] ^ flip)
        kinds = 2 * torch.randint(elements // 2, (atoms,)) + torch.tensor(parities)
        x = functional.one_hot(kinds, elements).float()
        graphs.append(Data(x, torch.cat([bonds, bonds.flip(0)], 1), y=label))
    return graphs


def load_graphs(source: str) -> tuple[list[Data], bool]:
    """Loads an .npz file or a TUDataset. Also tells whether its nodes have features or labels.

    Labels are one-hot, after any features. With neither, the features are one-hot degrees, or a
    constant where those would be huge.
    """
    if source.endswith(".npz"):
        edge_index, batch, y, features, labels = read_set(Path(source))
    else:
        whole = Batch.from_data_list(list(TUDataset("data", source)))
        edge_index, batch, y, features = whole.edge_index, whole.batch, whole.y, None
        labels = None if whole.x is None else whole.x.argmax(1)
    given = [] if features is None else [features]
    given += [] if labels is None else [_one_hot(labels)]
    if given:
        x = torch.cat(given, 1)
    else:
        degrees = degree(edge_index[1], len(batch))
        x = _one_hot(degrees) if len(degrees.unique()) < 200 else torch.ones(len(batch), 1)

    owners, sizes = batch[edge_index[0]], batch.bincount()
    local = (edge_index - (sizes.cumsum(0) - sizes)[owners])[:, owners.argsort(stable=True)]
    parts = (
        x.split(sizes.tolist()),
        local.split(owners.bincount(minlength=len(sizes)).tolist(), 1),
        y.unique(return_inverse=True)[1].split(1),
    )
    return [Data(x, edges, y=y) for x, edges, y in zip(*parts, strict=True)], bool(given)


def _one_hot(values: Tensor) -> Tensor:
    return functional.one_hot(values.unique(return_inverse=True)[1]).float()
