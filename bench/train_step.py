"""A training step of the graph classifier, on a new batch of 128 NCI1 molecules each time."""

import copy
import random

import torch
from classifier import Classifier, load_graphs, train_step
from harness import Benchmark, Contender, rotating
from torch import Tensor
from torch_geometric.data import Batch

import fused_ops


def stepper(model: Classifier, batches: list[Batch]) -> Contender:
    # With a rate of zero the work is the same, and every step's loss can be checked.
    optimiser = torch.optim.Adam(model.parameters(), lr=0.0, fused=True)
    return rotating(lambda batch: train_step(model, optimiser, batch), batches)


def main(bench: Benchmark) -> None:
    folder = bench.options.graphs
    if folder is None or not (folder / "NCI1.npz").exists():
        print("Skipped: this needs --graphs with NCI1.npz.")
        return
    graphs = random.Random(0).sample(load_graphs(str(folder / "NCI1.npz"))[0], 128)
    # The same molecules in another order are a new graph with the same loss.
    batches = [Batch.from_data_list(random.sample(graphs, 128)).to(bench.device) for _ in range(8)]
    model = Classifier(graphs[0].num_features, 64, 2, dropout=0.0, mean=False).to(bench.device)
    wide = batches[0].clone().apply(Tensor.double, "x")
    exact = torch.nn.functional.cross_entropy(copy.deepcopy(model).double()(wide), wide.y).detach()
    steps = {
        "ours": stepper(fused_ops.patch(copy.deepcopy(model)), batches),
        "eager": stepper(model, batches),
    }
    for labels, _ in bench.settings(["fp32"]):
        bench.compare("A training step on NCI1", labels, steps, exact, 1e-4)


if __name__ == "__main__":
    with Benchmark(__doc__) as benchmark:
        main(benchmark)
