"""Trains a GIN graph classifier by its paper's protocol, stock and ours from the same seeds."""

import argparse
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from classifier import Classifier, load_graphs, train_step
from tabulate import tabulate
from torch import Tensor
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader as StockLoader
from tqdm import trange

import fused_ops

# PyG as it comes; the stock model, fed by our loader; and that with a captured step.
RUNS = "stock", "loader", "captured"


class Settings(NamedTuple):
    epochs: int = 350
    hidden: int = 32
    batch_size: int = 32
    dropout: float = 0.5
    device: str = "cpu"
    seconds: float = math.inf  # for each run, which then stops short of `epochs`
    runs: Sequence[str] = ("stock", "captured")


def stratified_folds(graphs: list[Data], count: int) -> list[set[int]]:
    labels = torch.cat([graph.y for graph in graphs])
    shuffled = torch.randperm(len(graphs), generator=torch.Generator().manual_seed(0))
    by_class = shuffled[labels[shuffled].argsort(stable=True)].tolist()
    return [set(by_class[fold::count]) for fold in range(count)]


def train_fold(
    model: Classifier, graphs: list[Data], held_out: set[int], settings: Settings, run: str
) -> Iterator[tuple[float, float]]:
    """Returns each epoch's validation accuracy and seconds of training, packing included."""
    device, start = settings.device, time.perf_counter()
    training = [graph for place, graph in enumerate(graphs) if place not in held_out]
    make = StockLoader if run == "stock" else functools.partial(fused_ops.DataLoader, device=device)
    order = torch.Generator().manual_seed(min(held_out))
    loader = make(training, settings.batch_size, shuffle=True, generator=order)
    validation = Batch.from_data_list([graphs[place] for place in held_out]).to(device)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01, fused=True)
    schedule = torch.optim.lr_scheduler.StepLR(optimiser, 50, 0.5)
    step: Callable[[Batch], Tensor] = functools.partial(train_step, model, optimiser)
    if run == "captured":
        step = fused_ops.capture(step)
        fused_ops.capture(model)
    while True:
        model.train()
        batches = (batch.to(device) for batch in loader) if run == "stock" else loader
        torch.stack([step(batch).detach() for batch in batches]).tolist()  # waits for the device
        seconds = time.perf_counter() - start
        schedule.step()
        with torch.no_grad():
            correct = model.eval()(validation).argmax(1) == validation.y
        yield 100 * correct.float().mean().item(), seconds
        start = time.perf_counter()


def train_folds(
    graphs: list[Data], labelled: bool, folds: list[set[int]], settings: Settings, run: str
) -> Tensor:
    """Trains all folds together, so that time may run out at any epoch.

    The result is [epochs, folds, 2].
    """
    sizes = graphs[0].num_features, settings.hidden, 1 + max(int(graph.y) for graph in graphs)
    torch.manual_seed(0)
    models = [Classifier(*sizes, settings.dropout, not labelled).to(settings.device) for _ in folds]
    trainings = [
        train_fold(network, graphs, held_out, settings, run)
        for network, held_out in zip(models, folds, strict=True)
    ]
    epochs, deadline = [], time.perf_counter() + settings.seconds
    for _ in trange(settings.epochs, desc=run, unit=" epochs"):
        epochs.append([*map(next, trainings)])
        if time.perf_counter() > deadline:
            break
    return torch.tensor(epochs)


def compare(graphs: list[Data], labelled: bool, folds: list[set[int]], settings: Settings) -> str:
    """Tabulates accuracy and time, after as many epochs as all runs had and after any more."""
    runs = {run: train_folds(graphs, labelled, folds, settings, run) for run in settings.runs}
    rows = []
    for run, epochs in runs.items():
        for count in sorted({min(map(len, runs.values())), len(epochs)}):
            accuracies, seconds = epochs[:count].unbind(2)
            best = accuracies[accuracies.mean(1).argmax()]  # the paper's score
            accuracy = f"{best.mean():.1f}" + (f" ± {best.std():.1f}" if len(best) > 1 else "")
            times = f"{seconds.median() * 1e3:.1f}", f"{seconds.sum():.1f}"
            rows.append((run, count, accuracy, *times))
    headers = "code", "epochs", "accuracy, %", "ms an epoch", "seconds in all"
    return tabulate(rows, headers, "github", disable_numparse=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="an .npz file, or the name of a TUDataset to download")
    parser.add_argument("--folds", type=int, default=10)
    for name, default in Settings._field_defaults.items():
        how = {"nargs": "+", "choices": RUNS} if name == "runs" else {"type": type(default)}
        parser.add_argument(f"--{name.replace('_', '-')}", default=default, **how)
    options = vars(parser.parse_args())
    source, folds, settings = options.pop("data"), options.pop("folds"), Settings(**options)
    if folds < 2 or min(settings.epochs, settings.hidden, settings.batch_size) < 1:
        parser.error(
            "--folds must be at least 2, and --epochs, --hidden and --batch-size at least 1"
        )
    graphs, labelled = load_graphs(source)
    print(compare(graphs, labelled, stratified_folds(graphs, folds), settings))


if __name__ == "__main__":
    main()
