"""Runs every benchmark on every device at hand, passing its other options on to each."""

import argparse
import subprocess
import sys
from pathlib import Path

import torch

SUBJECTS = [
    "aggregate",
    "sort_edges",
    "scaling",
    "gine",
    "reductions",
    "col_sum",
    "batch_norm",
    "lookup",
    "host",
    "model",
    "gin_layer",
    "layers",
    "train_step",
    "loader",
    "compiler",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--subjects", nargs="+", choices=SUBJECTS, default=SUBJECTS)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: each")
    args, options = parser.parse_known_args()
    at_hand = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    for device in [args.device] if args.device else at_hand:
        for subject in args.subjects:
            print(f"\n== {subject} on {device}", flush=True)
            script = Path(__file__).with_name(f"{subject}.py")
            subprocess.run([sys.executable, script, "--device", device, *options], check=True)


if __name__ == "__main__":
    main()
