"""Time and memory per edge, sort included, as a graph grows tenfold and as it becomes a star."""

from functools import partial

import torch
import workloads
from harness import Benchmark

from fused_ops import gin_aggregate


def main(bench: Benchmark) -> None:
    nodes, edges, width = workloads.SYNTHETIC["mid"]
    factors = {"mid": 1, "3 x mid": 3, "10 x mid": 10, "star": 1, "reversed star": 1}
    for name in bench.cases(factors):
        x, edge_index = workloads.uniform(
            nodes * factors[name], edges * factors[name], width, bench.device
        )
        if name.endswith("star"):
            edge_index[int(name == "star")] = 0
        contenders = {"ours": partial(gin_aggregate, x, edge_index)}
        exact, count = workloads.exact_aggregate(x, edge_index), edge_index.shape[1]
        for labels, _ in bench.settings(["fp32"]):
            row = bench.compare(
                "Scaling", {"graph": name} | labels, contenders, exact, 1e-6, replays=1
            )
            ours = row["results"]["ours"]
            row["notes"]["ns per edge"] = f"{ours['seconds'] / count * 1e9:.3g}"
            if ours["memory"] is not None:
                row["notes"]["bytes per edge, with the result"] = f"{ours['memory'] / count:.1f}"


if __name__ == "__main__":
    with Benchmark(__doc__) as benchmark, torch.no_grad():
        main(benchmark)
