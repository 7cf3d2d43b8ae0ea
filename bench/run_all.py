"""Runs every benchmark on every device at hand, passing its own options on to each."""

import subprocess
import sys
from pathlib import Path

import torch

SUBJECTS = [
    "aggregate",
    "sort_edges",
    "scaling",
    "gine",
    "col_sum",
    "model",
    "gin_layer",
    "train_step",
    "loader",
    "compiler",
]


def main() -> None:
    for device in ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]:
        for subject in SUBJECTS:
            print(f"\n== {subject} on {device}", flush=True)
            script = Path(__file__).with_name(f"{subject}.py")
            subprocess.run([sys.executable, script, "--device", device, *sys.argv[1:]], check=True)


if __name__ == "__main__":
    main()
