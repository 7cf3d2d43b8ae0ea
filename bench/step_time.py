"""Where the time of a step on 128 molecules goes, from the loader to the optimizer, on a GPU."""

import collections
import copy
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext

import torch
import turns
from captured import job, require_replays, stepper
from classifier import load_graphs
from harness import Benchmark
from tables import Result
from torch import nn
from torch.nn import functional
from torch_geometric.data import Batch
from torch_geometric.loader import DataLoader as StockLoader

import fused_ops

Parts = Callable[[Batch], Iterator[str]]  # yields the name of each part of a step as it ends
_STEPS = 24


def in_parts(model: nn.Module) -> Parts:
    optimiser = torch.optim.Adam(model.parameters(), lr=0.0, fused=True)

    def step(batch: Batch) -> Iterator[str]:
        loss = functional.cross_entropy(model(batch), batch.y)
        yield "forward"
        loss.backward()
        yield "backward"
        optimiser.step()
        optimiser.zero_grad()
        yield "optimizer"

    return step


def whole(step: Callable[[Batch], object]) -> Parts:
    def replay(batch: Batch) -> Iterator[str]:
        step(batch)
        yield "replay"

    return replay


def host_times(step: Parts, loader: StockLoader) -> dict[str, float]:
    times, start = collections.defaultdict(list), time.perf_counter()
    for batch in itertools.islice(loader, _STEPS):
        on_device = batch if batch.x.is_cuda else batch.to("cuda")
        for part in itertools.chain(["loader"], step(on_device)):
            times[part].append((now := time.perf_counter()) - start)
            start = now
    torch.cuda.synchronize()
    return {part: statistics.median(each) for part, each in times.items()}


def kernel_times(step: Parts, loader: StockLoader) -> list[float]:
    with torch.profiler.profile() as profile:
        host_times(step, loader)
    on_device = (
        event for event in profile.events() if event.device_type == torch.profiler.DeviceType.CUDA
    )
    return [event.device_time / 1e6 / _STEPS for event in on_device if not event.is_user_annotation]


def main(bench: Benchmark) -> None:
    folder = bench.options.graphs
    if bench.device != "cuda" or folder is None or not (folder / "NCI1.npz").exists():
        print("Skipped: this needs a GPU, and --graphs with NCI1.npz.")
        return
    for _ in bench.cases(["paper 128"]):
        model, graphs, size = job("paper 128", load_graphs(str(folder / "NCI1.npz"))[0], "cuda")
        ours, step = (
            fused_ops.DataLoader(graphs, size, device="cuda"),
            fused_ops.capture(stepper(model)),
        )
        alone = fused_ops.capture(copy.deepcopy(model))
        one_thread = functools.partial(torch.autograd.set_multithreading_enabled, False)
        ways: dict[str, tuple[Parts, StockLoader, Callable[[], AbstractContextManager]]] = {
            "stock": (in_parts(model), StockLoader(graphs, size), nullcontext),
            "captured model": (in_parts(alone), ours, nullcontext),
            "captured model, autograd on one thread": (in_parts(alone), ours, one_thread),
            "captured step": (whole(step), ours, nullcontext),
        }
        for parts, loader, _ in ways.values():
            host_times(parts, loader)
        with turns.alone():
            host = {}
            for name, (parts, loader, context) in ways.items():
                with context():
                    host[name] = host_times(parts, loader)
            for name, (parts, loader, _) in ways.items():
                kernels = kernel_times(parts, loader)
                results = {part: Result(seconds=seconds) for part, seconds in host[name].items()}
                results["GPU busy"] = {"seconds": sum(kernels)}
                row = bench.add("Where a step's time goes", {"code": name}, results)
                row["notes"]["kernels"] = str(round(len(kernels) / _STEPS))
        require_replays(step)
        require_replays(alone)


if __name__ == "__main__":
    with Benchmark(__doc__) as benchmark:
        main(benchmark)
