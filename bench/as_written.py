"""An epoch of a training script that was not written for us, with our loader and `capture`."""

import copy
import warnings
from collections.abc import Callable

import torch
from captured import exact_losses, job, require_replays
from classifier import load_graphs
from harness import Benchmark
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader as StockLoader

import fused_ops

Step = Callable[[Batch], None]
CASES = "paper 128", "bonded 32", "GCN 128", "GAT 128"


def loop_body(model: nn.Module, losses: list[float], device: str) -> Step:
    """Returns a step in the style of the Open Graph Benchmark's examples.

    With a rate of zero the work is the same, and each batch's loss can be checked.
    """
    model = copy.deepcopy(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.0)

    def step(batch: Batch) -> None:
        batch = batch.to(device)
        if batch.x.shape[0] == 1 or batch.batch[-1] == 0:
            return
        scores = model(batch)
        optimizer.zero_grad()
        labelled = batch.y == batch.y
        loss = functional.cross_entropy(scores[labelled], batch.y[labelled])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    return step


def epoch(step: Step, loader: StockLoader, losses: list[float]) -> Callable[[], Tensor]:
    def run() -> Tensor:
        losses.clear()
        loader.generator.manual_seed(0)
        for batch in loader:
            step(batch)
        return torch.tensor(losses)

    return run


def time_epochs(
    bench: Benchmark, case: dict[str, object], model: nn.Module, graphs: list[Data], size: int
) -> None:
    device, losses = bench.device, list[float]()
    ours = fused_ops.DataLoader(graphs, size, True, generator=torch.Generator(), device=device)
    stock = StockLoader(graphs, size, True, generator=torch.Generator())
    step = fused_ops.capture(loop_body(model, losses, device))
    epochs = {
        "ours": epoch(step, ours, losses),
        "eager": epoch(loop_body(model, losses, device), stock, losses),
    }
    ours.generator.manual_seed(0)
    bench.compare("An epoch as written", case, epochs, exact_losses(model, ours).cpu(), 1e-4)
    if device == "cuda":
        require_replays(step, f"step > {type(model).__name__}")


def time_no_gain(bench: Benchmark, graphs: list[Data]) -> None:
    """Times a call in which nothing can be replayed, for what `capture` costs there."""
    batch = Batch.from_data_list(graphs[:128]).to(bench.device)
    weight = torch.randn(batch.num_features, 64, device=bench.device, requires_grad=True)

    def step(batch: Batch) -> Tensor:
        loss = (batch.x @ weight).relu()[batch.edge_index[0]].square().mean()
        return torch.autograd.grad(loss / max(loss.item(), 1.0), weight)[0]

    captured = fused_ops.capture(step)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fused_ops.capture runs this call eagerly")
        calls = {"ours": lambda: captured(batch), "eager": lambda: step(batch)}
        bench.compare(
            "A call that gains nothing", {"graphs": 128}, calls, step(batch).double(), 1e-4
        )


def main(bench: Benchmark) -> None:
    folder = bench.options.graphs
    if folder is None or not (folder / "NCI1.npz").exists():
        print("Skipped: this needs --graphs with NCI1.npz.")
        return
    molecules, _ = load_graphs(str(folder / "NCI1.npz"))
    for name in bench.cases([*CASES, "no gain"]):
        if name == "no gain":
            time_no_gain(bench, molecules)
            continue
        model, graphs, size = job(name, molecules, bench.device)
        case = {"model": name.split()[0], "graphs": size}
        time_epochs(bench, case, model, graphs, size)


if __name__ == "__main__":
    with Benchmark(__doc__) as benchmark:
        main(benchmark)
