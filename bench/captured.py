"""Training on NCI1 with `capture`: a step, a model in an unchanged loop, and a whole epoch."""

import copy
import functools
import gc
import itertools
import time
from collections.abc import Callable, Iterable

import torch
import turns
from bonded import Bonded, with_codes
from classifier import Classifier, load_graphs, train_step
from harness import Benchmark
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader as StockLoader
from torch_geometric.nn import GAT, GCN, global_mean_pool

import fused_ops

Step = Callable[[Batch], Tensor]
CASES = "paper 128", "bonded 32", "bonded 256"
_BATCHES = 16  # in each timed round, all different
_NETWORKS = {"GCN": GCN, "GAT": functools.partial(GAT, heads=4)}


class MeanPooled(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: Batch) -> Tensor:
        return global_mean_pool(self.network(batch.x, batch.edge_index), batch.batch)


def job(name: str, molecules: list[Data], device: str) -> tuple[nn.Module, list[Data], int]:
    """Returns the model, its graphs and the size of its batches."""
    kind, size = name.split()
    if kind == "bonded":
        return Bonded(300, 2, dropout=0.0).to(device), [*map(with_codes, molecules)], int(size)
    if kind in _NETWORKS:
        network = _NETWORKS[kind](molecules[0].num_features, 64, 3, 2)
        return MeanPooled(network).to(device), molecules, int(size)
    model = Classifier(molecules[0].num_features, 64, 2, dropout=0.0, mean=False)
    return model.to(device), molecules, int(size)


def stepper(model: nn.Module, wrap: Callable[..., Step] = lambda unwrapped: unwrapped) -> Step:
    """Returns a training step on a copy of the model.

    With a rate of zero the work is the same, and each batch's loss can be checked.
    """
    model = copy.deepcopy(model)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.0, fused=True)
    return functools.partial(train_step, wrap(model), optimiser)


def over(step: Step, batches: Callable[[], Iterable[Batch]]) -> Callable[[], Tensor]:
    return lambda: torch.stack([step(batch).detach() for batch in batches()])


def first_calls(make: Callable[[], Step], batches: list[Batch]) -> tuple[float, int]:
    """Returns the seconds and the peak bytes of a new model's first round."""
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()  # so that each is counted with its own
    torch.cuda.reset_peak_memory_stats()
    before, start = torch.cuda.memory_allocated(), time.perf_counter()
    over(make(), batches.__iter__)().tolist()
    return time.perf_counter() - start, torch.cuda.max_memory_allocated() - before


def exact_losses(model: nn.Module, batches: Iterable[Batch]) -> Tensor:
    wide = copy.deepcopy(model).double()
    cast = (
        batch.clone().apply(lambda x: x.double() if x.is_floating_point() else x)
        for batch in batches
    )
    return torch.stack([functional.cross_entropy(wide(batch), batch.y).detach() for batch in cast])


def require_replays(captured: Callable[..., object], name: str = "") -> None:
    """Fails unless both passes were mostly replayed: of the whole, or of the part of that name."""
    report = fused_ops.explain(captured)
    rows = [row for row in report if row.name == (name or report[0].name)]
    eager = sum(row.calls for row in rows if row.path == "eager")
    for stage in ("forward", "backward"):
        if (
            sum(row.calls for row in rows if (row.stage, row.path) == (stage, "replayed"))
            <= 9 * eager
        ):
            raise AssertionError(f"it was not replayed:\n{report}")


def time_steps(
    bench: Benchmark, case: dict[str, object], model: nn.Module, batches: list[Batch]
) -> None:
    step, alone = fused_ops.capture(stepper(model)), stepper(model, fused_ops.capture)
    steps = {"ours": step, "ours, model": alone, "eager": stepper(model)}
    steps["compiled"] = stepper(model, functools.partial(torch.compile, dynamic=True))
    # It records a graph for each shape. These batches come round again; an epoch's never do.
    overhead = functools.partial(torch.compile, dynamic=True, mode="reduce-overhead")
    steps["reduce-overhead"] = stepper(model, overhead)
    rounds = {name: over(stepping, batches.__iter__) for name, stepping in steps.items()}
    row = bench.compare(
        "A captured step", case, rounds, exact_losses(model, batches), 1e-4, per=len(batches)
    )
    require_replays(step)
    require_replays(alone.args[0])  # type: ignore[attr-defined]

    makers = (
        lambda: stepper(model),
        lambda: fused_ops.capture(stepper(model)),
        lambda: stepper(model, fused_ops.capture),
    )
    with turns.alone():
        costs = [first_calls(maker, batches) for maker in makers]
    (seconds, memory), *ours = costs
    row["notes"]["seconds to record"] = ", ".join(f"{taken - seconds:.1f}" for taken, _ in ours)
    row["notes"]["memory / eager"] = ", ".join(f"{peak / memory:.2f}" for _, peak in ours)


def time_epochs(
    bench: Benchmark, case: dict[str, object], model: nn.Module, graphs: list[Data], size: int
) -> None:
    def epoch(loader: StockLoader) -> Iterable[Batch]:
        loader.generator.manual_seed(0)
        return (
            loader
            if isinstance(loader, fused_ops.DataLoader)
            else (batch.to(bench.device) for batch in loader)
        )

    ours = fused_ops.DataLoader(
        graphs, size, True, generator=torch.Generator(), device=bench.device
    )
    stock = StockLoader(graphs, size, True, generator=torch.Generator())
    # On a CPU nothing is replayed, and what helps the step is `patch`.
    step = fused_ops.capture(stepper(model, fused_ops.patch))
    epochs = {
        "ours": over(step, functools.partial(epoch, ours)),
        "eager": over(stepper(model), functools.partial(epoch, stock)),
    }
    if bench.device == "cuda":
        epochs["ours"]()  # the short last batch is observed in two epochs
    bench.compare(
        "An epoch with a step written for us", case, epochs, exact_losses(model, epoch(ours)), 1e-4
    )
    if bench.device == "cuda":
        require_replays(step)


def main(bench: Benchmark) -> None:
    folder = bench.options.graphs
    if folder is None or not (folder / "NCI1.npz").exists():
        print("Skipped: this needs --graphs with NCI1.npz.")
        return
    molecules, _ = load_graphs(str(folder / "NCI1.npz"))
    kinds = ["step", "epoch"] if bench.device == "cuda" else ["epoch"]
    for name in bench.cases(f"{case} {kind}" for kind in kinds for case in CASES):
        job_name, _, kind = name.rpartition(" ")
        model, graphs, size = job(job_name, molecules, bench.device)
        case = {"model": name.split()[0], "graphs": size}
        if kind == "epoch":
            time_epochs(bench, case, model, graphs, size)
            continue
        loader = fused_ops.DataLoader(graphs, size, True, device=bench.device)
        time_steps(bench, case, model, [*itertools.islice(loader, _BATCHES)])


if __name__ == "__main__":
    with Benchmark(__doc__) as benchmark:
        main(benchmark)
