"""A training step, patched and stock, on a new batch of NCI1 molecules each time."""

import copy
import random
from collections.abc import Callable

import torch
from bonded import Bonded, with_codes
from classifier import Classifier, load_graphs, train_step
from harness import Benchmark, Contender, rotating
from torch import Tensor, nn
from torch_geometric.data import Batch
from torch_geometric.nn import GCN, GraphSAGE, global_add_pool

import fused_ops


class Pooled(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: Batch) -> Tensor:
        scores = self.network(batch.x, batch.edge_index)
        return global_add_pool(scores, batch.batch, batch.num_graphs)


# By the number of features. Without dropout, every step's loss can be checked.
MODELS: dict[str, Callable[[int], nn.Module]] = {
    "paper 128": lambda features: Classifier(features, 64, 2, dropout=0.0, mean=False),
    "bonded 32": lambda _: Bonded(300, 2, dropout=0.0),
    "SAGE 128": lambda features: Pooled(GraphSAGE(features, 64, 3, 2)),
    "GCN 128": lambda features: Pooled(GCN(features, 64, 3, 2)),
}


def stepper(model: nn.Module, batches: list[Batch]) -> Contender:
    # With a rate of zero the work is the same, and the loss stays as it is.
    optimiser = torch.optim.Adam(model.parameters(), lr=0.0, fused=True)
    return rotating(lambda batch: train_step(model, optimiser, batch), batches)


def main(bench: Benchmark) -> None:
    folder = bench.options.graphs
    if folder is None or not (folder / "NCI1.npz").exists():
        print("Skipped: this needs --graphs with NCI1.npz.")
        return
    molecules, _ = load_graphs(str(folder / "NCI1.npz"))
    for name in bench.cases(MODELS):
        kind, size = name.split()
        graphs = random.Random(0).sample(molecules, int(size))
        graphs = [*map(with_codes, graphs)] if kind == "bonded" else graphs
        # The same molecules in another order are a new graph with the same loss.
        orders = (random.sample(graphs, len(graphs)) for _ in range(8))
        batches = [Batch.from_data_list(it).to(bench.device) for it in orders]
        model = MODELS[name](graphs[0].num_features).to(bench.device)
        wide = batches[0].clone().apply(lambda it: it.double() if it.is_floating_point() else it)
        exact = nn.functional.cross_entropy(copy.deepcopy(model).double()(wide), wide.y).detach()
        steps = {
            "ours": stepper(fused_ops.patch(copy.deepcopy(model)), batches),
            "eager": stepper(model, batches),
        }
        for labels, _ in bench.settings(["fp32"]):
            case = {"model": kind, "graphs": size} | labels
            bench.compare("A training step on NCI1", case, steps, exact, 1e-4)


if __name__ == "__main__":
    with Benchmark(__doc__) as benchmark:
        main(benchmark)
