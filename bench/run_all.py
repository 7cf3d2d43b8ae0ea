"""Runs every benchmark on every device at hand, passing its other options on to each."""

import argparse
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import turns

SUBJECTS = [
    "as_written",
    "captured",
    "step_time",
    "model",
    "patched",
    "layers",
    "attention",
    "loader",
    "aggregate",
    "gine",
    "gin_layer",
    "reductions",
    "col_sum",
    "batch_norm",
    "lookup",
    "compiler",
    "host",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--subjects", nargs="+", choices=SUBJECTS, default=SUBJECTS)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: each")
    parser.add_argument("--jobs", type=int, default=1, help="scripts that compile side by side")
    parser.add_argument("--copies", type=int, default=1, help="of each script, to share its cases")
    args, options = parser.parse_known_args()
    if min(args.jobs, args.copies) < 1:
        parser.error("--jobs and --copies must be at least 1")
    at_hand = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    runs = [
        (subject, device)
        for device in ([args.device] if args.device else at_hand)
        for subject in args.subjects
        for _ in range(args.copies)
    ]

    def run(subject: str, device: str) -> int:
        script = str(Path(__file__).with_name(f"{subject}.py"))
        return turns.run([sys.executable, script, "--device", device, *options], Path(folder))

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(args.jobs) as pool:
        codes = list(pool.map(run, *zip(*runs, strict=True)))
    if failed := {" on ".join(failure) for failure, code in zip(runs, codes, strict=True) if code}:
        raise SystemExit(f"failed: {', '.join(sorted(failed))}")


if __name__ == "__main__":
    main()
