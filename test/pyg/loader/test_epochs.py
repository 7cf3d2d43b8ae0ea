"""`DataLoader` as a torch loader: samplers, the random stream, trainers, and the GPU."""

import copy
import inspect
import io
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
import torch_geometric.loader
from samples import run_python
from torch.utils import data

from fused_ops.pyg.loader import DataLoader, pack
from pyg.loader.samples import InMemory, assert_same, assert_same_epoch, molecules, packed

COUNT = 11


class Eager:
    """A batch sampler that draws as soon as it is started."""

    def __iter__(self):
        return iter(torch.randperm(COUNT).split(4))


class Lazy:
    """One that draws for each batch, and so between the draws of the training loop."""

    def __iter__(self):
        return (torch.randint(-COUNT, COUNT, (3,)).numpy() for _ in range(6))


OPTIONS = {
    "in order": lambda: {"batch_size": 4},
    "shuffled": lambda: {"batch_size": 4, "shuffle": True, "drop_last": True},
    "generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(3)},
    "weighted": lambda: {"batch_size": 4, "sampler": data.WeightedRandomSampler([1] * COUNT, 20)},
    "distributed": lambda: {
        "batch_size": 2,
        "sampler": data.DistributedSampler(range(COUNT), 2, 1),
    },
    "eager": lambda: {"batch_sampler": Eager()},
    "lazy": lambda: {"batch_sampler": Lazy()},
}
WORKERS = {
    "none": {},
    "one": {"num_workers": 1},
    "persistent": {"num_workers": 1, "persistent_workers": True, "prefetch_factor": 3},
}


@pytest.mark.parametrize(
    ("options", "workers"),
    [(option, "none") for option in OPTIONS]
    + [
        (option, workers)
        for option in ("shuffled", "eager", "lazy")
        for workers in ("one", "persistent")
    ],
)
def test_the_random_stream_is_that_of_pygs_loader(options, workers):
    graphs, runs = molecules(COUNT), []
    for make in (packed, torch_geometric.loader.DataLoader):
        torch.manual_seed(5)
        loader, seen = make(graphs, **OPTIONS[options](), **WORKERS[workers]), []
        for epoch in range(3):
            if options == "distributed":
                loader.sampler.set_epoch(epoch)
            batches = iter(loader)
            seen.append(torch.rand(()))
            for batch in batches:
                seen += batch, torch.rand(())
                if epoch == 1:
                    break
        runs.append([seen, torch.get_rng_state()])
    assert_same(*runs)


def test_packed_data_starts_no_worker():
    loader = packed(molecules(COUNT), batch_size=4, num_workers=1, worker_init_fn=pytest.fail)
    before = torch.multiprocessing.active_children()
    batches = iter(loader)
    assert len(batches) == len(loader) == 3
    assert next(batches).num_graphs == 4
    assert {*torch.multiprocessing.active_children()} <= {*before}


@pytest.mark.parametrize(
    ("indices", "error", "message"),
    [
        ([COUNT], IndexError, "index 11 is out of bounds"),
        ([-COUNT - 1], IndexError, "index -12 is out of bounds"),
        ([0.5], TypeError, "cannot be interpreted as an integer"),
        ([], ValueError, "batch_sampler gave an empty batch"),
    ],
)
def test_a_bad_index_is_an_error(indices, error, message, device):
    with pytest.raises(error, match=message):
        list(packed(molecules(COUNT), batch_sampler=[indices], device=device))


def test_a_trainer_can_make_it_again_with_another_sampler(device):
    """As Lightning does: from the attributes that are named like arguments."""
    options = {"follow_batch": ["x"], "exclude_keys": ["y"], "device": device}
    loader = packed(molecules(COUNT), batch_size=2, shuffle=True, **options)
    assert isinstance(loader, data.DataLoader)
    names = {
        name
        for kind in (DataLoader, data.DataLoader)
        for name in inspect.signature(kind).parameters
    }
    arguments = {name: value for name, value in vars(loader).items() if name in names}
    again = type(loader)(**arguments | {"sampler": [4, 2, 7], "batch_sampler": None})
    assert again.why_not_packed is None
    assert [(len(batch), "y" in batch, batch.x_batch.device.type) for batch in again] == [
        (2, False, device),
        (1, False, device),
    ]


def rebuilt_by_hand(loader):
    parts = {name: getattr(loader, name) for name in ("batch_sampler", "collate_fn")}
    return data.DataLoader(loader.dataset, **parts)


def rebuilt_by_accelerate(loader):
    accelerate = pytest.importorskip("accelerate")
    return accelerate.Accelerator(cpu=True, device_placement=False).prepare(loader)


@pytest.mark.parametrize("rebuild", [rebuilt_by_hand, rebuilt_by_accelerate])
def test_a_plain_loader_made_of_its_parts_keeps_the_device_and_says_what_it_loses(rebuild):
    plain = rebuild(packed(molecules(COUNT), batch_size=4, follow_batch=["x"], device="meta"))
    with pytest.warns(UserWarning, match="is not packed.* Leave the loader out of") as caught:
        batches = [*plain, *plain]
    assert len(caught) == 1
    assert [(len(batch), batch.x_batch.is_meta) for batch in batches] == [
        (size, True) for size in (4, 4, 3) * 2
    ]


def test_copies_and_pickles_pack_again(device):
    loader = packed(molecules(COUNT), batch_size=4, shuffle=True, device=device)
    pickled = pickle.dumps(loader, protocol=0)
    assert b"cfused_ops\nDataLoader\n" in pickled
    for twin in (pickle.loads(pickled), copy.deepcopy(loader)):
        assert_same_epoch(twin)
        assert twin.packed_on == loader.packed_on


def test_a_split_packs_only_its_own_graphs_and_fills_no_cache():
    dataset = InMemory(molecules(COUNT))
    dataset[0]  # starts the cache, which splits share
    loader = packed(data.Subset(dataset[2:8], [0, 3]), batch_size=2)
    assert len(loader._packer.pack) == 2
    assert sum(graph is not None for graph in dataset._data_list) == 1


def test_a_batch_touches_nothing_as_long_as_the_data_set():
    loader = packed(molecules(10) * 300, batch_sampler=[[5, 2999]])
    list(loader)
    batches = iter(loader)
    tracemalloc.start()
    list(batches)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < np.zeros(3000).nbytes


@pytest.mark.parametrize("is_slow", [False, True])
@pytest.mark.parametrize("is_terminal", [False, True])
def test_only_slow_packing_shows_progress_and_only_on_a_terminal(is_slow, is_terminal, monkeypatch):
    monkeypatch.setattr(pack, "_QUIET_SECONDS", 0 if is_slow else 600)
    monkeypatch.setattr("sys.stderr", output := io.StringIO())
    output.isatty = lambda: is_terminal
    packed(molecules(COUNT))
    assert "11/11" in output.getvalue() if is_slow and is_terminal else not output.getvalue()


def test_importing_the_loader_imports_no_optional_package():
    run_python("""
        import sys
        from fused_ops.pyg.loader import DataLoader
        assert not {"torch_geometric", "triton"} & {*sys.modules}
    """)


@pytest.mark.cuda
@pytest.mark.parametrize("fits", [True, False])
def test_it_never_waits_for_the_gpu(fits, monkeypatch):
    if not fits:
        monkeypatch.setattr(pack, "_DEVICE_SHARE", 0)
    graphs = molecules(200)
    options = {"batch_size": 8, "follow_batch": ["edge_index"], "pin_memory": True}
    loader = packed(graphs, device="cuda", **options)
    assert loader.packed_on.type == ("cuda" if fits else "cpu")
    expected = [batch.cuda() for batch in torch_geometric.loader.DataLoader(graphs, **options)]
    list(loader)  # compiles, and fills the allocators' caches
    torch.cuda._sleep(1 << 30)  # so that all batches are staged before the first is copied
    torch.cuda.set_sync_debug_mode("error")
    try:
        batches = list(loader)
        assert [batch.num_graphs for batch in batches] == [8] * 25
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(batches, expected)


@pytest.mark.cuda
def test_a_batch_takes_one_copy_and_one_kernel():
    batches = iter(packed(molecules(COUNT), batch_size=4, follow_batch=["x"], device="cuda"))
    next(batches)
    torch.cuda.synchronize()
    with torch.profiler.profile() as profile:
        next(batches)
        torch.cuda.synchronize()
    on_gpu = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    assert on_gpu == ["Memcpy HtoD (Pinned -> Device)", "copy_pieces"]


@pytest.mark.cuda
def test_large_tensors_are_pinned_for_a_script_that_moves_its_batches():
    graphs = [graph.update({"x": torch.randn(9, 1024)}) for graph in molecules(COUNT)]
    loader = packed(graphs, batch_size=4)
    torch.cuda.init()
    assert {(batch.x.is_pinned(), batch.y.is_pinned()) for batch in loader} == {(True, False)}
    assert_same_epoch(loader)


@pytest.mark.cuda
def test_pin_memory_pins_batches_that_stay_on_the_host():
    loader = packed(molecules(COUNT), batch_size=4, pin_memory=True)
    assert all(value.is_pinned() for batch in loader for _, value in batch)
    assert_same_epoch(loader)
