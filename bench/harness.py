"""Times contenders against each other: interleaved, with outputs checked, to a table and JSON."""

import argparse
import ctypes
import itertools
import math
import os
import platform
import random
import re
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
import turns
from tables import (
    RESULTS,
    Case,
    Label,
    Record,
    Result,
    Row,
    Table,
    add_rows,
    as_markdown,
    fingerprint,
    measured,
)
from torch import Tensor
from tqdm import tqdm

import fused_ops

Output = Tensor | Sequence[Tensor]
Contender = Callable[[], Output]
Input = TypeVar("Input")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_SAMPLE_SECONDS = 0.01  # shorter calls are repeated to fill this
_MIN_ROUNDS, _MAX_ROUNDS = 3, 31
_MUCH_MEMORY = 1 << 30  # bytes
_WRONG = 0.2  # peers that add in bfloat16 are this far off; more is another function


class Options(NamedTuple):
    device: str
    threads: int
    graphs: Path | None
    only: str
    seconds: float
    out: Path | None
    no_peers: bool
    without: list[str]
    resume: bool


def parse_options(description: str | None) -> Options:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="of torch")
    parser.add_argument("--graphs", type=Path, help="a folder of real graphs as .npz files")
    parser.add_argument("--only", default="", help="a regular expression for the cases to run")
    parser.add_argument("--seconds", type=float, default=0.5, help="to spend on timing each case")
    parser.add_argument("--out", type=Path, help="a folder in which to save the results")
    parser.add_argument("--no-peers", action="store_true", help="time ours alone")
    parser.add_argument("--without", nargs="+", default=[], help="peers to leave out, by name")
    parser.add_argument(
        "--resume", action="store_true", help="skip what this code has a result for"
    )
    options = Options(**vars(parser.parse_args()))
    if options.graphs and not options.graphs.is_dir():
        parser.error(f"--graphs: {options.graphs} is not a folder")
    return options


def hardware(device: str, threads: int) -> tuple[str, str]:
    """Returns a name for files, and a description."""
    if device == "cuda":
        name = torch.cuda.get_device_name()
        return re.sub(r"\W+", "-", name.removeprefix("NVIDIA ").lower()).split("-")[0], name
    info = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    model = re.search(r"model name\s*: (.*)", info)
    has_amx = "amx_bf16" in info and os.environ.get("FUSED_OPS_CPU_BFLOAT16", "amx") == "amx"
    instructions = "amx" if has_amx else fused_ops.cpu_capability()
    description = f"{model[1] if model else 'CPU'} with {instructions.upper()}"
    return f"{instructions}-{threads}", f"{description}, {threads} thread{'s' * (threads > 1)}"


def relative_error(result: Output, exact: Output) -> float:
    if not isinstance(result, Tensor) or not isinstance(exact, Tensor):
        return max(map(relative_error, result, exact), key=lambda error: (math.isnan(error), error))
    return ((result.detach().double() - exact).norm() / exact.norm()).item()


def rotating(function: Callable[[Input], Output], inputs: Sequence[Input]) -> Contender:
    """Calls `function` on each of `inputs` in turn. They must all give the same result."""
    cycle = itertools.cycle(inputs)
    return lambda: function(next(cycle))


def _wall_timer(contender: Contender, device: str) -> Callable[[], float]:
    def timed(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            contender()
        if device == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    calls = math.ceil(_SAMPLE_SECONDS / timed(1))
    return lambda: timed(calls)


def _replay_timer(contender: Contender, calls: int) -> Callable[[], float]:
    """Returns a timer of the device alone: a CUDA graph of several calls leaves the host out."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for _ in range(calls):
        contender()
    graph.capture_end()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def timed() -> float:
        graph.replay()  # keeps the GPU busy while the timed one is launched
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / calls

    return timed


def _with_peak_memory(contender: Contender, device: str) -> tuple[Output, int | None]:
    """Returns the result, and the most bytes that were held at once beyond the inputs."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return contender(), torch.cuda.max_memory_allocated() - before

    def resident(field: str) -> int:
        return int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) * 1024

    try:  # the resident set, since torch's own count misses what C++ code allocates
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before = resident("VmHWM:")
    except (OSError, AttributeError, IndexError):
        return contender(), None
    return contender(), max(resident("VmHWM:") - before, 0)


def _steady_allocator() -> None:
    """Fixes the thresholds of glibc's allocator.

    glibc adapts two thresholds as it goes, so that page faults fall on a contender by luck.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)  # the most that it adapts to
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)


def measure(
    contenders: Mapping[str, Contender],
    exact: Output,
    tolerance: float,
    device: str,
    seconds: float,
    replays: int = 0,
) -> dict[str, Result]:
    """Returns each contender's median seconds, spread, error against `exact`, and peak memory.

    Those whose names begin with "ours" must be within `tolerance`. "limit" computes nothing.
    With `replays`, the time is the device's, over that many calls.
    """
    _steady_allocator()
    torch.cuda.empty_cache()  # other scripts may be sharing the GPU
    results: dict[str, Result] = {}
    for name, contender in contenders.items():
        for _ in range(2 if device == "cuda" else 1):
            contender()  # compiles, and then records any CUDA graph
        output, memory = _with_peak_memory(contender, device)
        error = None if name == "limit" else relative_error(output, exact)
        if error is not None and not error <= (tolerance if name.startswith("ours") else _WRONG):
            raise AssertionError(f"{name} is off by {error:.3g}")
        del output
        if (memory or 0) > _MUCH_MEMORY:
            torch.cuda.empty_cache()
        results[name] = {"error": error, "memory": memory}

    if device == "cuda":
        torch.cuda.synchronize()
    if replays:
        torch.cuda.empty_cache()  # which a CUDA graph cannot draw on
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    with turns.alone():
        timers = {
            name: _replay_timer(contender, replays) if replays else _wall_timer(contender, device)
            for name, contender in contenders.items()
        }
        deadline, order = time.perf_counter() + seconds, random.Random(0)
        for finished in range(_MAX_ROUNDS):
            if finished >= _MIN_ROUNDS and time.perf_counter() > deadline:
                break
            # In a fixed order, the same one would always find the cache as another had left it.
            for name in order.sample([*timers], len(timers)):
                samples[name].append(timers[name]())
        timers.clear()  # with their CUDA graphs, before the next script needs the memory
        torch.cuda.empty_cache()
    for name, times in samples.items():
        low, median, high = statistics.quantiles(times, n=4, method="inclusive")
        results[name] |= {"seconds": median, "spread": (high - low) / median}
    return results


def _start_afresh() -> None:
    torch.compiler.reset()
    torch.cuda.empty_cache()  # other scripts may be sharing the GPU


class Benchmark:
    """The tables of one script, which are printed at the end. `--out` saves each case too."""

    def __init__(self, description: str | None) -> None:
        self.options = parse_options(description)
        self.device = self.options.device
        self._tables: dict[str, Table] = {}
        self._place, self._label = 0, Label(name="", place=0, code="")
        threads, out = self.options.threads, self.options.out
        self._subject = Path(sys.argv[0]).stem
        self._machine, self._hardware = hardware(self.device, threads)
        self._file = out and out / self._machine / f"{self._subject}.json"
        lacks_peers = self.options.no_peers or self.options.without
        if out and lacks_peers and out.resolve() == RESULTS.resolve():
            self._file = None  # a published row has all its peers
        torch.set_num_threads(threads)
        # Inductor compiles for the thread count, which torch 2.11 leaves out of its cache keys.
        torch.compiler.config.cache_key_tag = f"{threads} threads"
        self._progress = tqdm(unit=" cases", disable=None)
        warnings.filterwarnings("ignore", "Sparse (CSR|invariant)")
        torch.manual_seed(0)
        if self.device == "cuda":
            torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
            turns.autotune_alone()

    def __enter__(self) -> "Benchmark":
        return self

    def cases(self, names: Iterable[str]) -> Iterator[str]:
        options = self.options
        done = measured(self._file) if self._file and options.resume else set()
        for name in names:
            self._place += 1
            if not re.search(options.only, name) or name in done:
                continue
            if not turns.claim(f"{self._subject} {self._machine} {name}"):
                continue
            self._label = {"name": name, "place": self._place, "code": fingerprint()}
            _start_afresh()
            yield name
            if self._file:
                record = Record(
                    hardware=self._hardware, torch=torch.__version__, tables=self._tables
                )
                add_rows(self._file, record, name)

    def dtypes(
        self, names: Iterable[str] = DTYPES
    ) -> Iterator[tuple[dict[str, object], torch.dtype]]:
        """Yields each dtype with its label."""
        for name in names:
            _start_afresh()
            yield {"dtype": name}, DTYPES[name]

    def compare(
        self,
        title: str,
        case: Case,
        contenders: Mapping[str, Contender],
        exact: Output,
        tolerance: float,
        replays: int = 0,
        per: int = 1,
    ) -> Row:
        """Adds a row to the table `title`, and returns it.

        `replays` applies on a GPU. Times are divided by `per`, the jobs that one call does.
        """
        self._progress.set_postfix(case)
        if self.options.no_peers:
            contenders = {
                name: call for name, call in contenders.items() if name.startswith("ours")
            }
        contenders = {
            name: call for name, call in contenders.items() if name not in self.options.without
        }
        replays = replays if self.device == "cuda" else 0
        results = measure(contenders, exact, tolerance, self.device, self.options.seconds, replays)
        for result in results.values():
            result["seconds"] /= per
        return self.add(title, case, results, "device" if replays else "wall")

    def add(self, title: str, case: Case, results: dict[str, Result], clock: str = "wall") -> Row:
        row: Row = {"case": case, "results": results, "notes": {}, **self._label}
        self._tables.setdefault(title, {"clock": clock, "rows": []})["rows"].append(row)
        self._progress.update()
        return row

    def __exit__(self, *_: object) -> None:
        self._progress.close()
        for title, table in self._tables.items():
            print(f"\n{title}\n\n{as_markdown(table)}")
