"""Trains a GIN graph classifier by its paper's protocol, stock and captured from the same seeds."""

import argparse
import functools
import time
from collections.abc import Callable, Iterator

import torch
from classifier import Classifier, load_graphs, train_step
from tabulate import tabulate
from torch import Tensor
from torch_geometric.data import Batch, Data
from tqdm import tqdm

import fused_ops

RUNS = "stock", "captured"


def stratified_folds(graphs: list[Data], count: int) -> list[set[int]]:
    labels = torch.cat([graph.y for graph in graphs])
    shuffled = torch.randperm(len(graphs), generator=torch.Generator().manual_seed(0))
    by_class = shuffled[labels[shuffled].argsort(stable=True)].tolist()
    return [set(by_class[fold::count]) for fold in range(count)]


def train_fold(
    model: Classifier, graphs: list[Data], held_out: set[int], args: argparse.Namespace, run: str
) -> Iterator[tuple[float, float]]:
    """Validation accuracy, and seconds of training, for each epoch. All runs use our loader."""
    training = [graph for place, graph in enumerate(graphs) if place not in held_out]
    loader = fused_ops.DataLoader(training, args.batch_size, shuffle=True, device=args.device)
    validation = Batch.from_data_list([graphs[place] for place in held_out]).to(args.device)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01, fused=True)
    schedule = torch.optim.lr_scheduler.StepLR(optimiser, 50, 0.5)
    step: Callable[[Batch], Tensor] = functools.partial(train_step, model, optimiser)
    if run == "captured":
        step = fused_ops.capture(step)
        fused_ops.capture(model)
    for _ in range(args.epochs):
        model.train()
        start = time.perf_counter()
        torch.stack([step(batch).detach() for batch in loader]).tolist()  # waits for the device
        seconds = time.perf_counter() - start
        schedule.step()
        with torch.no_grad():
            correct = model.eval()(validation).argmax(1) == validation.y
        yield 100 * correct.float().mean().item(), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", help="the name of a TUDataset, which is downloaded, or an .npz file"
    )
    for name, default in (("epochs", 350), ("folds", 10), ("hidden", 32), ("batch-size", 32)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--dropout", type=float, default=0.5)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS)
    args = parser.parse_args()
    if args.folds < 2 or min(args.epochs, args.hidden, args.batch_size) < 1:
        parser.error(
            "--folds must be at least 2, and --epochs, --hidden and --batch-size at least 1"
        )

    graphs, labelled = load_graphs(args.data)
    sizes = graphs[0].num_features, args.hidden, 1 + max(int(graph.y) for graph in graphs)
    curves: dict[str, list[list[tuple[float, float]]]] = {run: [] for run in args.runs}
    with tqdm(total=len(curves) * args.folds * args.epochs, unit=" epochs", disable=None) as bar:
        for fold, held_out in enumerate(stratified_folds(graphs, args.folds)):
            for run, folds in curves.items():
                torch.manual_seed(fold)
                model = Classifier(*sizes, args.dropout, mean=not labelled).to(args.device)
                folds.append([])
                for epoch in train_fold(model, graphs, held_out, args, run):
                    folds[-1].append(epoch)
                    bar.update()

    rows = []
    for run, folds in curves.items():
        accuracies, seconds = torch.tensor(folds).unbind(2)
        best = int(accuracies.mean(0).argmax())  # the paper's score: the mean curve's best epoch
        accuracy = f"{accuracies[:, best].mean():.1f} ± {accuracies[:, best].std():.1f}"
        times = f"{seconds.median() * 1e3:.1f}", f"{seconds.sum():.1f}"
        rows.append((run, accuracy, best + 1, *times))
    headers = "model", "accuracy, %", "at epoch", "ms per epoch", "seconds in all"
    print(tabulate(rows, headers, "github"))


if __name__ == "__main__":
    main()
