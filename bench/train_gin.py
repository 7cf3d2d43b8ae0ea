"""Trains a GIN graph classifier by its paper's protocol, stock and patched from the same seeds."""

import argparse
import statistics
import time

import torch
from classifier import Classifier, load_graphs, train_step
from tabulate import tabulate
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader
from tqdm import tqdm

import fused_ops


def stratified_folds(graphs: list[Data], count: int) -> list[set[int]]:
    labels = torch.cat([graph.y for graph in graphs])
    shuffled = torch.randperm(len(graphs), generator=torch.Generator().manual_seed(0))
    by_class = shuffled[labels[shuffled].argsort(stable=True)].tolist()
    return [set(by_class[fold::count]) for fold in range(count)]


def train_fold(
    model: Classifier, graphs: list[Data], held_out: set[int], args: argparse.Namespace, bar: tqdm
) -> tuple[list[float], list[float]]:
    """Validation accuracy, and seconds in training steps, for each epoch."""
    training = [graph for place, graph in enumerate(graphs) if place not in held_out]
    validation = Batch.from_data_list([graphs[place] for place in held_out]).to(args.device)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01, fused=True)
    schedule = torch.optim.lr_scheduler.StepLR(optimiser, 50, 0.5)
    accuracies, seconds = [], []
    for _ in range(args.epochs):
        batches = [it.to(args.device) for it in DataLoader(training, args.batch_size, shuffle=True)]
        start = time.perf_counter()
        for batch in batches:
            loss = train_step(model.train(), optimiser, batch)
        bar.set_postfix(loss=loss.item(), refresh=False)
        seconds.append(time.perf_counter() - start)
        schedule.step()
        with torch.no_grad():
            correct = model.eval()(validation).argmax(1) == validation.y
        accuracies.append(100 * correct.float().mean().item())
        bar.update()
    return accuracies, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", help="the name of a TUDataset, which is downloaded, or an .npz file"
    )
    for name, default in (("epochs", 350), ("folds", 10), ("hidden", 32), ("batch-size", 32)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--dropout", type=float, default=0.5)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    if args.folds < 2 or min(args.epochs, args.hidden, args.batch_size) < 1:
        parser.error(
            "--folds must be at least 2, and --epochs, --hidden and --batch-size at least 1"
        )

    graphs, labelled = load_graphs(args.data)
    sizes = graphs[0].num_features, args.hidden, 1 + max(int(graph.y) for graph in graphs)
    runs: dict[str, list[tuple[list[float], list[float]]]] = {"stock": [], "patched": []}
    with tqdm(total=2 * args.folds * args.epochs, unit=" epochs") as bar:
        for fold, held_out in enumerate(stratified_folds(graphs, args.folds)):
            for name, results in runs.items():
                torch.manual_seed(fold)
                model = Classifier(*sizes, args.dropout, mean=not labelled).to(args.device)
                if name == "patched":
                    fused_ops.patch(model)
                results.append(train_fold(model, graphs, held_out, args, bar))

    rows = []
    for name, results in runs.items():
        curves = torch.tensor([accuracies for accuracies, _ in results])
        best = int(curves.mean(0).argmax())  # the paper's score: the best epoch of the mean curve
        seconds = statistics.median(each for _, times in results for each in times)
        accuracy = f"{curves[:, best].mean():.1f} ± {curves[:, best].std():.1f}"
        rows.append((name, accuracy, best + 1, f"{seconds * 1e3:.1f}"))
    print(tabulate(rows, ("model", "accuracy, %", "at epoch", "ms per epoch"), "github"))


if __name__ == "__main__":
    main()
