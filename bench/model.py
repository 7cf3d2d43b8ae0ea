"""PyG's three-layer GIN, patched and run eagerly from a raw edge_index, beside the stock model."""

import copy
from collections.abc import Callable
from functools import cache, partial
from typing import cast

import torch
import workloads
from harness import Benchmark, Contender, Output, rotating
from torch import Tensor, nn
from torch_geometric.nn import GIN, GINConv

import fused_ops

Edges = Tensor | fused_ops.Graph
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2e-2}


def stepper(
    model: nn.Module, x: Tensor, dtype: torch.dtype, training: bool
) -> Callable[[Edges], Output]:
    """Returns a step that gives the output in inference, and the gradients in training."""
    parameters = list(model.parameters())

    def step(edge_index: Edges) -> Output:
        autocast = torch.autocast(x.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)
        with torch.set_grad_enabled(training), autocast:
            out = model(x, edge_index)
        return torch.autograd.grad(out, parameters, out.detach()) if training else out

    return step


def timed(
    model: nn.Module, x: Tensor, edges: Tensor, dtype: torch.dtype, training: bool
) -> Contender:
    # A patched model keeps its last sort. Two orders in turn make it sort at every call.
    return rotating(stepper(model, x, dtype, training), [edges, edges.flip(1)])


def exact_step(model: nn.Module, x: Tensor, edges: Tensor, training: bool) -> Output:
    return stepper(copy.deepcopy(model).double(), x.double(), torch.float64, training)(edges)


def compile_module(
    model: nn.Module, mode: str | None = None, backend: str = "inductor"
) -> nn.Module:
    return cast("nn.Module", torch.compile(model, dynamic=False, mode=mode, backend=backend))


def contenders(
    model: nn.Module, x: Tensor, edges: Tensor, dtype: torch.dtype, training: bool
) -> dict[str, Contender]:
    def stepping(wrap: Callable[..., nn.Module]) -> Contender:
        return timed(wrap(copy.deepcopy(model)), x, edges, dtype, training)

    def compiled(mode: str) -> Contender:
        step = stepping(partial(compile_module, mode=mode))

        @cache
        def compile_frozen() -> None:
            with torch._inductor.config.patch(freezing=not training):
                step()

        def frozen_step() -> Output:
            compile_frozen()
            return step()

        return frozen_step

    steps = {"ours": stepping(fused_ops.patch), "eager": stepping(lambda stock: stock)}
    steps["compiled"] = compiled("default")
    if x.is_cuda:
        steps["reduce-overhead"] = compiled("reduce-overhead")
    return steps


def captured(
    model: nn.Module, x: Tensor, edges: Tensor, dtype: torch.dtype, training: bool
) -> dict[str, Contender]:
    """Returns the captured model on a GPU, past the calls that are observed."""
    if not x.is_cuda:
        return {}
    model = fused_ops.capture(copy.deepcopy(model))
    step = timed(model, x, edges, dtype, training)
    for _ in range(3):
        step()
    if "replayed" not in [row.path for row in fused_ops.explain(model, x, edges)]:
        raise AssertionError(f"it was not replayed: {fused_ops.explain(model, x, edges)}")
    return {"ours, captured": step}


def main(bench: Benchmark) -> None:
    graphs = ["torchbench", "molecules", *(["mid"] if bench.device == "cuda" else [])]
    for name in bench.cases(
        f"{graph} {mode}" for mode in ("inference", "training") for graph in graphs
    ):
        graph, mode = name.split()
        training = mode == "training"
        x, edges = workloads.load(graph, bench.device, bench.options.graphs)
        x = x[:, :64].contiguous() if graph == "molecules" else x
        model = GIN(x.shape[1], x.shape[1], num_layers=3).to(bench.device).train(training)
        exact = exact_step(model, x, edges, training)
        for labels, dtype in bench.dtypes(["fp32"] if training and x.is_cpu else ["fp32", "bf16"]):
            steps = contenders(model, x, edges, dtype, training)
            if not bench.options.no_peers:  # which compare.py also runs on a release without it
                steps |= captured(model, x, edges, dtype, training)
            patched, prepared = (
                fused_ops.patch(copy.deepcopy(model)),
                fused_ops.Graph(edges, len(x)),
            )
            steps["ours, Graph"] = partial(stepper(patched, x, dtype, training), prepared)
            tolerance = TOLERANCE[dtype] * (5 if training else 1)
            row = bench.compare(f"GIN {mode}", {"graph": graph} | labels, steps, exact, tolerance)
            errors = [
                row["results"][name]["error"]
                for name in ("ours", "eager")
                if name in row["results"]
            ]
            row["notes"]["error, ours / eager"] = " / ".join(f"{error:.1e}" for error in errors)

    for mode in ("inference", "training", "training eps too"):
        for _ in bench.cases([f"tiny {mode}"]):
            tiny_layer(bench, mode)


def tiny_layer(bench: Benchmark, mode: str) -> None:
    x, edges = workloads.uniform(30, 64, 64, bench.device)
    mlp = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))
    layer = GINConv(mlp, train_eps="eps" in mode).to(x.device)
    layers = {"ours": fused_ops.patch(copy.deepcopy(layer)), "eager": layer}
    if x.is_cuda:
        layers["reduce-overhead"] = compile_module(copy.deepcopy(layer), "reduce-overhead")
    training = mode != "inference"
    exact = exact_step(layer, x, edges, training)
    for graph, turns in (("the same", [edges]), ("a new one", [edges, edges.flip(1)])):
        steps = {
            name: rotating(stepper(module, x, x.dtype, training), turns)
            for name, module in layers.items()
        }
        case = {"mode": mode, "edge_index": graph}
        bench.compare("One layer on 30 nodes", case, steps, exact, 1e-5)


if __name__ == "__main__":
    with Benchmark(__doc__) as benchmark:
        main(benchmark)
