"""Trains a GIN to classify graphs, with the whole step captured."""

import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GIN, global_mean_pool

import fused_ops


def chain_or_star(label: int) -> Data:
    """Makes a graph. Put your own data set here."""
    later = torch.arange(1, int(torch.randint(10, 40, ())))
    edges = torch.stack([later, (later - 1) * label])
    return Data(torch.ones(len(later) + 1, 1), torch.cat([edges, edges.flip(0)], 1), y=label)


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
graphs = [chain_or_star(index % 2) for index in range(640)]
training = fused_ops.DataLoader(graphs[:512], batch_size=32, shuffle=True, device=device)
testing = fused_ops.DataLoader(graphs[512:], batch_size=32, device=device)
model = fused_ops.patch(GIN(1, 32, num_layers=3, out_channels=2, norm="batch_norm")).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def scores(batch: Batch) -> Tensor:
    return global_mean_pool(model(batch.x, batch.edge_index), batch.batch, batch.num_graphs)


@fused_ops.capture
def train(batch: Batch) -> Tensor:
    optimizer.zero_grad()
    loss = functional.cross_entropy(scores(batch), batch.y)
    loss.backward()
    optimizer.step()
    return loss.detach()


@fused_ops.capture
@torch.no_grad()
def count_correct(batch: Batch) -> Tensor:
    return (scores(batch).argmax(1) == batch.y).sum()


for epoch in range(5):
    model.train()
    loss = torch.stack([train(batch) for batch in training]).mean()
    model.eval()
    accuracy = sum(count_correct(batch) for batch in testing) / len(graphs[512:])
    print(f"epoch {epoch}: loss {loss:.3f}, accuracy {accuracy:.3f}")
print(fused_ops.explain(train))
