"""Lets several scripts compile side by side, and yet be timed one at a time on a quiet machine.

Each holds a shared lock on the machine while it works, and the only lock while it is timed.
"""

import contextlib
import fcntl
import os
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

_FOLDER, _MACHINE = "FUSED_OPS_BENCH_FOLDER", "FUSED_OPS_BENCH_MACHINE"


def run(command: Sequence[str], folder: Path) -> int:
    """Runs a script. It inherits its lock, so that not even its imports disturb another."""
    with open(folder / "machine", "a") as machine:
        _wait_for_the_queue(folder)
        fcntl.flock(machine, fcntl.LOCK_SH)
        environment = os.environ | {_FOLDER: str(folder), _MACHINE: str(machine.fileno())}
        return subprocess.run(command, env=environment, pass_fds=[machine.fileno()]).returncode


@contextlib.contextmanager
def alone() -> Iterator[None]:
    if _FOLDER not in os.environ:
        yield
        return
    folder, machine = Path(os.environ[_FOLDER]), int(os.environ[_MACHINE])
    with open(folder / "queue", "a") as queue:
        fcntl.flock(machine, fcntl.LOCK_UN)
        fcntl.flock(queue, fcntl.LOCK_SH)
        fcntl.flock(machine, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(machine, fcntl.LOCK_UN)
    _wait_for_the_queue(folder)
    fcntl.flock(machine, fcntl.LOCK_SH)


def _wait_for_the_queue(folder: Path) -> None:
    """Lets those who wait to be timed go first, or they would wait for each next compilation."""
    with open(folder / "queue", "a") as queue:
        fcntl.flock(queue, fcntl.LOCK_EX)


def claim(name: str) -> bool:
    """Takes this case, and tells whether no other script had taken it."""
    if _FOLDER not in os.environ:
        return True
    try:
        (Path(os.environ[_FOLDER]) / name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True
