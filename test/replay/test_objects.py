"""What `capture` returns can be dropped, copied, pickled, compiled and distributed."""

import copy
import functools
import gc
import io
import pickle
import weakref

import pytest
import torch
import torch_geometric.nn as pyg
from replay_samples import (
    WIDTH,
    Paper,
    assert_alike,
    assert_trains_alike,
    batches,
    calls,
    state_of,
    twins,
)
from torch import nn

import fused_ops


@pytest.mark.cuda
def test_dropping_one_model_frees_its_memory_and_spares_another():
    data, (kept, stock) = batches("cuda"), twins(Paper(width=64), "cuda")
    held = []
    for _ in range(4):
        assert_trains_alike(*twins(Paper(width=64), "cuda"), data)
        gc.collect(), torch.cuda.empty_cache()
        assert_trains_alike(kept, stock, data)
        held.append(torch.cuda.memory_reserved())
    assert held[-1] <= held[1]


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.usefixtures("replaying")
@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_captured_for_itself(duplicate, device):
    ours, stock = twins(Paper(), device)
    assert_trains_alike(ours, stock, batches(device))
    twin, before = duplicate(ours), copy.deepcopy(state_of(ours))
    twin.zero_grad(), stock.zero_grad()
    assert_trains_alike(twin, stock, batches(device))
    assert_alike(state_of(ours), before, 0)
    assert (calls(twin, "replayed"), repr(twin)) == (5, repr(stock))
    assert type(twin) is type(ours)


@pytest.mark.usefixtures("replaying")
@pytest.mark.parametrize(
    "make", [Paper, lambda: pyg.SAGEConv(WIDTH, 2), lambda: pyg.GINConv(nn.Linear(WIDTH, 2))]
)
def test_unpatch_and_pickle(make, device):
    ours, stock = twins(make(), device)
    given = [
        (batch,) if make is Paper else (batch.x, batch.edge_index) for batch in batches(device)
    ]
    for model in (ours, pickle.loads(pickle.dumps(ours))):
        for inputs in given:
            assert_alike(model(*inputs), stock(*inputs))
        assert calls(model, "replayed") == 5
        replayer = weakref.ref(model._fused_ops_replayer)
        assert fused_ops.unpatch(model) is model
        assert [*map(type, model.modules())] == [*map(type, stock.modules())]
        gc.collect()
        assert replayer() is None


def test_a_captured_model_still_compiles_exports_and_scripts(fresh_compiler):
    ours, stock = twins(pyg.GIN(WIDTH, WIDTH, 2), "cpu")
    given = (batch := batches("cpu")[0]).x, batch.edge_index
    for model in (
        torch.compile(ours, backend="aot_eager", fullgraph=True),
        torch.export.export(ours, given).module(),
        torch.jit.script(ours),
    ):
        assert_alike(model(*given), stock(*given))


@fused_ops.capture
def doubled(x):
    """Twice."""
    return 2 * x


def test_a_captured_function_keeps_its_name_and_pickles():
    assert (doubled.__name__, doubled.__doc__) == ("doubled", "Twice.")
    assert pickle.loads(pickle.dumps(doubled)) is doubled is fused_ops.capture(doubled)
    assert pickle.loads(pickle.dumps(fused_ops.capture(functools.partial(max, 2))))(1) == 2
    with pytest.raises(TypeError, match=r"a torch\.nn\.Module or a function, got 3"):
        fused_ops.capture(3)
