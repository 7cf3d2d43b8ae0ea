"""Times this checkout beside another, built one, with these scripts and without the peers.

The two take turns, and each row keeps its best time. It runs the published cases, unless
`--only` names others. Other options go to the scripts.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from tables import figure
from tabulate import tabulate

BENCH = Path(__file__).parent


def run(checkout: Path, subjects: list[str], options: list[str]) -> dict[str, float]:
    """Seconds, by the name of the row."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, str(BENCH / "run_all.py"), "--subjects", *subjects]
        path = os.pathsep.join([str(checkout.resolve()), os.environ.get("PYTHONPATH", "")])
        subprocess.run(
            [*command, "--no-peers", "--out", out, *options],
            env=os.environ | {"PYTHONPATH": path},
            stdout=subprocess.DEVNULL,
            check=True,
        )
        return {
            f"{title}: {' '.join(map(str, row['case'].values()))}; {name}": result["seconds"]
            for file in sorted(Path(out).glob("*/*.json"))
            for title, table in json.loads(file.read_text())["tables"].items()
            for row in table["rows"]
            for name, result in row["results"].items()
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("other", type=Path, help="the root of the other checkout")
    parser.add_argument("--subjects", nargs="+", required=True, help="scripts that both can run")
    parser.add_argument("--rounds", type=int, default=3)
    args, options = parser.parse_known_args()
    if not (args.other / "fused_ops" / "_C.abi3.so").exists():
        parser.error(f"{args.other} holds no built fused_ops")
    best: dict[str, list[float]] = defaultdict(lambda: [math.inf, math.inf])
    for _ in range(args.rounds):
        for side, checkout in enumerate((args.other, BENCH.parent)):
            for name, seconds in run(checkout, args.subjects, options).items():
                best[name][side] = min(best[name][side], seconds)
    rows = [
        (name, figure(other * 1e6), figure(ours * 1e6), f"{ours / other:.2f}")
        for name, (other, ours) in best.items()
    ]
    print(tabulate(rows, ("row", "other, µs", "this, µs", "this / other"), disable_numparse=True))


if __name__ == "__main__":
    main()
