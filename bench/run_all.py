"""Measures the published cases on every device at hand. Other options go to each script."""

import argparse
import os
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import turns
from published import ON_A_GPU, ON_ALL_THREADS, ON_ONE_THREAD, SUBJECTS
from tables import RESULTS


def commands(subjects: list[str], device: str | None) -> list[list[str]]:
    """Returns a script and its options for each process that is to run."""
    setups = {"--device=cuda": ON_A_GPU} if torch.cuda.is_available() and device != "cpu" else {}
    if device != "cuda":
        setups |= {f"--threads={torch.get_num_threads()}": ON_ALL_THREADS}
        setups |= {"--threads=1": ON_ONE_THREAD}
    return [
        [str(Path(__file__).with_name(f"{subject}.py")), setup, f"--only={only}"]
        for setup, selections in setups.items()
        for subject, (only, copies) in selections.items()
        if subject in subjects
        for _ in range(copies)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--subjects", nargs="+", choices=SUBJECTS, default=SUBJECTS)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: each")
    parser.add_argument(
        "--jobs",
        type=int,
        default=torch.get_num_threads(),
        help="scripts that compile side by side",
    )
    args, options = parser.parse_known_args()
    if args.jobs < 1:
        parser.error("--jobs must be at least 1")
    if not (scripts := commands(args.subjects, args.device)):
        parser.error("those subjects have no published case on the devices at hand")
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the scripts fill the cores already

    def run(script: list[str]) -> int:
        return turns.run([sys.executable, *script, f"--out={RESULTS}", *options], Path(folder))

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(args.jobs) as pool:
        try:
            codes = list(pool.map(run, scripts))
        finally:  # an interrupt does not reach the scripts, and some may be suspended
            turns.signal_others(Path(folder), signal.SIGKILL)
    if failed := {" ".join(script) for script, code in zip(scripts, codes, strict=True) if code}:
        raise SystemExit("\n".join(["These failed:", *sorted(failed)]))


if __name__ == "__main__":
    main()
