"""The benchmarks' own machinery. Nothing here judges a time."""

import itertools
import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from samples import ROOT, run_python, threads

BIASES = "Column sums for the gradients of biases"


@pytest.fixture
def harness(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    import harness

    monkeypatch.setattr(harness, "_steady_allocator", lambda: None)
    return harness


@pytest.mark.parametrize(("name", "factor"), [("ours", 1.01), ("ours", torch.nan), ("peer", 2)])
def test_a_wrong_output_is_not_timed(harness, name, factor):
    exact = torch.ones(9, dtype=torch.float64)
    with pytest.raises(AssertionError, match=f"{name} is off by"):
        harness.measure({name: lambda: exact * factor}, exact, 1e-3, "cpu", 0)


def test_each_contender_is_timed_after_each_other_one(harness, monkeypatch):
    exact, names, timed = torch.ones(1), ("ours", "eager", "compiled"), []
    contenders = {name: lambda name=name: timed.append(name) or exact for name in names}
    monkeypatch.setattr(harness, "_SAMPLE_SECONDS", 1e-12)  # one call to a sample
    harness.measure(contenders, exact, 0, "cpu", 60)
    assert set(itertools.pairwise(timed)) >= set(itertools.permutations(names, 2))


def test_a_peer_is_compiled_afresh_for_each_thread_count(harness, monkeypatch):
    tags = {}
    for count in ("1", "2"):
        monkeypatch.setattr("sys.argv", ["script", "--threads", count])
        with threads(1), torch.compiler.config.patch(cache_key_tag=""):
            harness.Benchmark(None)
            tags[torch.get_num_threads()] = torch.compiler.config.cache_key_tag
    assert tags[1] != tags[2]


def test_a_script_prints_a_table_and_saves_it(tmp_path):
    options = "--only", "^960 32 ", "--seconds", "0", "--threads", "1", "--out", tmp_path
    printed = run_python(ROOT / "bench/col_sum.py", *options).stdout
    (saved,) = tmp_path.glob("*/col_sum.json")
    (row,) = json.loads(saved.read_text())["tables"][BIASES]["rows"]
    assert row["results"].keys() == {"ours", "torch.sum", "limit"}
    assert "| 960 " in printed


@pytest.mark.parametrize("options", [[], ["--no-peers"], ["--without", "peer"]])
def test_only_a_row_with_all_its_peers_is_published(harness, monkeypatch, tmp_path, options):
    monkeypatch.setattr(harness, "RESULTS", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["script", "--out", ".", *options])
    with torch.compiler.config.patch(cache_key_tag=""), harness.Benchmark(None) as bench:
        for name in bench.cases(["a case"]):
            bench.add("Times", {"case": name}, {"ours": {"seconds": 1.0, "spread": 0.0}})
    assert len([*tmp_path.glob("*/script.json")]) == (not options)


@pytest.mark.slow
def test_scripts_share_their_cases_and_resume(tmp_path):
    def rows(only):
        options = "--only", only, "--seconds", "0", "--threads", "1", "--out", tmp_path, "--resume"
        sharing = "--subjects", "col_sum", "--device", "cpu"
        printed = run_python(ROOT / "bench/run_all.py", *sharing, *options).stdout
        (saved,) = tmp_path.glob("*/col_sum.json")
        return json.loads(saved.read_text())["tables"][BIASES]["rows"], printed

    (first,), _ = rows("^3800 32 ")
    (added, kept), printed = rows("^(960|3800) 32 ")
    assert (added["name"], kept) == ("960 32 fp32", first)
    assert (printed.count("| 960 "), printed.count("| 3800 ")) == (1, 0)


TICKING = """
import time
while True:
    print(file=open({log!r}, "a"), flush=True)
    time.sleep(0.01)
"""
TIMED = """
import os, pathlib, sys, time
sys.path.insert(0, {bench!r})
import turns
log = pathlib.Path({log!r})
while not log.exists():
    time.sleep(0.01)
with turns.alone(), turns.alone():
    time.sleep(0.3)
    ticks = log.stat().st_size
    time.sleep(0.3)
    os._exit(log.stat().st_size - ticks)  # as if it had crashed
"""


def test_other_scripts_are_suspended_while_one_is_timed_and_go_on_if_it_dies(harness, tmp_path):
    import turns

    def run(code):
        code = code.format(log=str(log), bench=str(ROOT / "bench"))
        return turns.run([sys.executable, "-c", code], tmp_path)

    log = tmp_path / "ticks"
    with ThreadPoolExecutor(1) as pool:
        pool.submit(run, TICKING)
        try:
            assert run(TIMED) == 0
            ticks, deadline = log.stat().st_size, time.monotonic() + 30
            while log.stat().st_size == ticks:
                assert time.monotonic() < deadline
                time.sleep(0.01)
        finally:
            turns.signal_others(tmp_path, signal.SIGKILL)


def test_a_turn_waits_for_the_gpu_once_the_others_are_suspended(harness, monkeypatch, tmp_path):
    import turns

    events = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(turns, "signal_others", lambda _, number: events.append(number))
    monkeypatch.setattr(turns, "wait_for_idle_gpu", lambda: events.append("waited"))
    monkeypatch.setenv("FUSED_OPS_BENCH_FOLDER", str(tmp_path))
    with turns.alone():
        events.append("timed")
    assert events == [signal.SIGSTOP, "waited", "timed", signal.SIGCONT]


@pytest.mark.cuda
def test_inductor_tunes_its_kernels_alone(harness, monkeypatch, tmp_path):
    import turns

    tuner, sent = turns.CachingAutotuner, []
    monkeypatch.setattr(tuner, "autotune_to_one_config", tuner.autotune_to_one_config)
    monkeypatch.setattr(turns, "signal_others", lambda _, number: sent.append(number))
    monkeypatch.setattr(turns, "wait_for_idle_gpu", lambda: None)
    monkeypatch.setenv("FUSED_OPS_BENCH_FOLDER", str(tmp_path))
    turns.autotune_alone()
    uncached = {"autotune_local_cache": False, "fx_graph_cache": False}
    torch.compile(lambda x: x.sin() + 1, options=uncached)(torch.ones(1 << 20, device="cuda"))
    assert sent == [signal.SIGSTOP, signal.SIGCONT]


QUEUEING = """
import torch
x = torch.ones(8192, 8192, device="cuda")
for _ in range(100):
    x @ x
print(torch.cuda.current_stream().query(), flush=True)
input()
print(torch.cuda.current_stream().query())
"""


@pytest.mark.cuda
def test_timing_waits_for_the_kernels_of_another_process(harness, monkeypatch):
    import turns

    monkeypatch.setattr(turns, "_LONGEST_WAIT", 600)  # other tests may be using the GPU
    torch.zeros(1, device="cuda")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", QUEUEING], **pipes) as other:
        done_before = other.stdout.readline()
        turns.wait_for_idle_gpu()
        done_after, _ = other.communicate("\n")
    assert (done_before, done_after) == ("False\n", "True\n")


def test_results_are_whole_while_other_scripts_save_theirs(harness, tmp_path):
    import tables

    def save(place):
        row = {"name": str(place), "place": place, "code": tables.fingerprint()}
        tables.add_rows(path, {"tables": {"Times": {"rows": [row]}}}, str(place))
        assert str(place) in tables.measured(path)

    path = tmp_path / "machine/script.json"
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(save, range(300)))
    assert len(tables.measured(path)) == 300


def test_results_of_other_code_are_dropped(harness, tmp_path):
    import tables

    path = tmp_path / "machine/script.json"
    for name, code in (("old", "0" * 8), ("new", tables.fingerprint())):
        row = {"name": name, "place": 0, "code": code}
        tables.add_rows(path, {"tables": {name: {"rows": [row]}}}, name)
    assert json.loads(path.read_text())["tables"].keys() == {"new"}


def test_training_learns_stock_and_captured(tmp_path):
    """Forty graphs of three nodes: triangles in one class, and paths in the other."""
    ring, y = np.array([[0, 1, 1, 2, 2, 0], [1, 0, 2, 1, 0, 2]]), np.arange(40) % 2
    edges = np.hstack([ring[:, : 4 + 2 * label] + 3 * place for place, label in enumerate(y)])
    np.savez(tmp_path / "a.npz", edge_index=edges, num_nodes=120, batch=np.arange(120) // 3, y=y)
    options = "--epochs", "30", "--folds", "2", "--dropout", "0"
    printed = run_python(ROOT / "bench/train_gin.py", tmp_path / "a.npz", *options).stdout
    assert printed.count("100.0 ± 0.0") == 2
