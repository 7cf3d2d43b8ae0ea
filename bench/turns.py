"""Lets several scripts compile side by side, and yet be timed one at a time on a quiet machine.

Each script is a process group, with its compilers. The one that is timed suspends all the others.
"""

import contextlib
import fcntl
import os
import signal
import statistics
import subprocess
import time
import timeit
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

_FOLDER = "FUSED_OPS_BENCH_FOLDER"
_IDLE_ROUND_TRIP, _LONGEST_WAIT = 3e-4, 60  # seconds


def run(command: Sequence[str], folder: Path) -> int:
    """Runs a script among the others that share this folder, and returns its exit status."""
    with _turn(folder):  # so that it does not start while another is timed
        environment = os.environ | {_FOLDER: str(folder)}
        script = subprocess.Popen(command, env=environment, start_new_session=True)
        (entry := folder / f"{script.pid}.group").touch()
    status = script.wait()
    with _turn(folder):
        entry.unlink()
        signal_others(folder, signal.SIGCONT)  # in case it died while it was timed
    return status


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Suspends the other scripts meanwhile, and lets the kernels that they launched end first."""
    if _FOLDER not in os.environ:
        yield
        return
    with _turn(folder := Path(os.environ.pop(_FOLDER))):  # a nested call then waits for nothing
        signal_others(folder, signal.SIGSTOP)
        try:
            if torch.cuda.is_initialized():
                wait_for_idle_gpu()
            yield
        finally:
            os.environ[_FOLDER] = str(folder)
            signal_others(folder, signal.SIGCONT)


def autotune_alone() -> None:
    """Has Inductor time a kernel's configurations `alone`, or it may keep a slow one."""
    in_its_turn = alone()(CachingAutotuner.autotune_to_one_config)
    CachingAutotuner.autotune_to_one_config = in_its_turn  # type: ignore[method-assign]


def wait_for_idle_gpu() -> None:
    """Returns when no other process has kernels left to run.

    Until then the GPU is shared in slices of time, and a tiny kernel waits milliseconds for one.
    """

    def round_trip() -> None:
        torch.zeros(1, device="cuda")
        torch.cuda.synchronize()

    deadline = time.monotonic() + _LONGEST_WAIT
    while statistics.median(timeit.repeat(round_trip, number=1, repeat=21)) > _IDLE_ROUND_TRIP:
        if time.monotonic() > deadline:
            raise RuntimeError("another process keeps the GPU busy, so nothing can be timed")


def signal_others(folder: Path, number: signal.Signals) -> None:
    """Sends a signal to every script of this folder but the calling one."""
    for group in {int(entry.stem) for entry in folder.glob("*.group")} - {os.getpgrp()}:
        with contextlib.suppress(ProcessLookupError):  # it has just ended
            os.killpg(group, number)


@contextlib.contextmanager
def _turn(folder: Path) -> Iterator[None]:
    with open(folder / "turn", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def claim(name: str) -> bool:
    """Takes this case, and tells whether no other script had taken it."""
    if _FOLDER not in os.environ:
        return True
    try:
        (Path(os.environ[_FOLDER]) / name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True
