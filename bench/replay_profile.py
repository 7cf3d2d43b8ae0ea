"""Where a captured step's time goes: each kernel of a replay, and the host's share."""

import argparse
import collections
import itertools
import time
from pathlib import Path

import torch
from captured import CASES, job, stepper
from classifier import load_graphs
from tabulate import tabulate

import fused_ops


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="NCI1.npz")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    args = parser.parse_args()
    molecules, _ = load_graphs(str(args.data))
    for name in args.cases:
        model, graphs, size = job(name, molecules, "cuda")
        batches = [*itertools.islice(fused_ops.DataLoader(graphs, size, True, device="cuda"), 16)]
        step, host = fused_ops.capture(stepper(model)), []
        for batch in batches * 3:
            torch.cuda.synchronize()
            start = time.perf_counter()
            step(batch)
            host.append(time.perf_counter() - start)
        with torch.profiler.profile() as profile:
            for batch in batches:
                step(batch)
            torch.cuda.synchronize()
        times = collections.defaultdict(list)
        for event in profile.events():
            if event.device_type == torch.profiler.DeviceType.CUDA:
                times[event.name[:110]].append(event.device_time / len(batches))
        rows = sorted(
            ((sum(it), len(it) / len(batches), kernel) for kernel, it in times.items()),
            reverse=True,
        )
        rows.append((sum(it[0] for it in rows), sum(it[1] for it in rows), "all kernels"))
        rows.append((1e6 * sorted(host)[len(host) // 2], 0, "the host"))
        print(f"\n{name}\n{tabulate(rows, ('µs', 'launches', ''), floatfmt='.0f')}")


if __name__ == "__main__":
    main()
