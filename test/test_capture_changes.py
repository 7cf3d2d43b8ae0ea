"""A replay is never stale, and what cannot be replayed is still right."""

import argparse
import copy
import functools
import gc
import inspect
import io
import math
import operator
import pickle
import random
import re
import textwrap
import warnings
import weakref

import pytest
import torch
import torch_geometric.nn as pyg
from expecttest import assert_expected_inline
from replay_samples import (
    WIDTH,
    Around,
    Paper,
    assert_alike,
    assert_trains_alike,
    batches,
    calls,
    no_warnings,
    replaying_on,
    state_of,
    twins,
)
from samples import ROOT, run_python
from torch import nn, optim
from torch.nn import functional

import fused_ops


@pytest.fixture
def _replaying(device):
    with replaying_on(device):
        yield


replaying = pytest.mark.usefixtures("_replaying")


class Scaled(Paper):
    def __init__(self):
        super().__init__()
        self.scale, self.options, self.factors = 1.0, argparse.Namespace(shift=0.0), [1.0]

    def forward(self, batch):
        return super().forward(batch) * self.scale * self.factors[0] + self.options.shift


def new_storage(model):
    weight = model.readouts[0].weight
    weight.data = weight.data * 2


CHANGES = {
    "one part's mode": lambda it: it.layers[0].nn[1].eval(),
    "an attribute": lambda it: setattr(it, "scale", 3.0),
    "a part's attribute": lambda it: setattr(it.layers[1].nn[1], "momentum", 0.5),
    "a setting": lambda it: setattr(it.options, "shift", 2.0),
    "a list": lambda it: it.factors.insert(0, 5.0),
    "a part": lambda it: it.layers[0].nn.__setitem__(2, nn.Tanh()),
    "a parameter": lambda it: setattr(
        it.readouts[0], "bias", nn.Parameter(it.readouts[1].bias + 1)
    ),
    "storage": new_storage,
    "a frozen layer": lambda it: it.layers[0].requires_grad_(False),
    "values": lambda it: it.load_state_dict({k: v * 2 for k, v in it.state_dict().items()}),
}


@replaying
@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_model_is_recorded_again(name, device):
    ours, stock = twins(Scaled(), device)
    with no_warnings():
        assert_trains_alike(ours, stock, batches(device)[:4])
        CHANGES[name](ours), CHANGES[name](stock)
        assert_trains_alike(ours, stock, batches(device)[:4])
    assert calls(ours, "replayed") == {"values": 6, "storage": 5}.get(name, 4)


@replaying
def test_a_hook_is_called_every_time_until_it_is_removed(device):
    ours, stock = twins(Paper(), device)
    assert_trains_alike(ours, stock, batches(device)[:3])
    seen = []
    handle = ours.layers[0].register_forward_hook(lambda *_: seen.append(1))
    with pytest.warns(UserWarning, match="a GINConv has a hook"):
        assert_trains_alike(ours, stock, batches(device))
    handle.remove()
    assert_trains_alike(ours, stock, batches(device)[:1])
    assert (len(seen), calls(ours, "replayed")) == (7, 2)


@replaying
def test_grad_mode_and_autocast(device):
    ours, _ = twins(Paper(), device, torch.float32)
    for batch in batches(device, dtype=torch.float32)[:4]:
        assert ours(batch).requires_grad
        with torch.no_grad():
            assert not ours(batch).requires_grad
        with torch.autocast(device, torch.bfloat16):
            assert ours(batch).dtype is torch.bfloat16
    assert calls(ours, "replayed") == 6


weight_of_loss = 1.0


@replaying
@pytest.mark.parametrize("change", ["betas", "checkpoint", "new fold", "global", "group"])
def test_a_changed_step_is_recorded_again(change, device, monkeypatch):
    def train(wrap):
        torch.manual_seed(0)
        monkeypatch.setitem(globals(), "weight_of_loss", 1.0)
        model = Paper().to(device, torch.float64)
        optimizer = optim.Adam(model.layers.parameters(), 2**-7, eps=1e-3)

        @wrap
        def step(batch):
            model.zero_grad()
            (weight_of_loss * functional.cross_entropy(model(batch), batch.y)).backward()
            optimizer.step()

        for at, batch in enumerate(data):
            step(batch)
            if at == 1:
                saved = copy.deepcopy(optimizer.state_dict())
            elif at == 4 and change == "betas":
                optimizer.param_groups[0]["betas"] = 0.5, 0.9
            elif at == 4 and change == "checkpoint":
                optimizer.load_state_dict(saved)
            elif at == 4 and change == "global":
                globals()["weight_of_loss"] = 9.0
            elif at == 4 and change == "group":
                optimizer.add_param_group({"params": model.readouts.parameters()})
            elif at == 4:
                model = Paper().to(device, torch.float64)
                optimizer = optim.Adam(model.parameters(), 2**-7, eps=1e-3)
        return step, state_of(model)

    data = batches(device, range(30, 40))
    with no_warnings():
        (step, actual), (_, expected) = train(fused_ops.capture), train(lambda it: it)
    assert_alike(actual, expected, 1e-6)
    assert calls(step, "replayed") >= 4


@replaying
def test_a_branch_on_a_size_is_followed(device):
    def forward(self, b):
        return self.linear(b.x) * (2 if b.x.size(0) > 45 else 3 if b.num_nodes % 2 else 4)

    ours, stock = twins(Around(forward, linear=nn.Linear(WIDTH, 2)), device)
    assert_trains_alike(ours, stock, batches(device, (30, 32, 34, 50, 52, 54, 31, 33, 35, 36)))
    assert calls(ours, "replayed") == 4


@replaying
@pytest.mark.parametrize(
    "function",
    [
        *(operator.pos, operator.invert, round, math.ceil, math.floor, math.trunc),
        *(lambda n: n << 1, lambda n: n ^ 1, lambda n: pow(n, 2, 9973), lambda n: n.bit_length()),
    ],
)
def test_a_branch_follows_each_operation_of_an_int(function, device):
    least = abs(function(64))
    scaled = fused_ops.capture(lambda x: x * (2 if abs(function(x.size(0))) >= least else 3))
    for rows in (30, 34, 38, 90):
        assert_alike(scaled(x := torch.randn(rows, device=device)), x * (2 if rows == 90 else 3))
    assert calls(scaled, "replayed") == 1


@replaying
def test_parameters_may_be_returned_without_gradients(device):
    def forward(self, b):
        return self.linear(b.x), self.linear.weight, self.linear.bias

    ours, stock = twins(Around(forward, linear=nn.Linear(WIDTH, 2)), device)
    with torch.no_grad():
        for batch in batches(device):
            assert_alike(ours(batch), stock(batch))
    assert calls(ours, "replayed") == 5


@replaying
def test_an_argument_that_was_reached_in_two_ways(device):
    first, second = batches(device, (30, 30))
    twice = fused_ops.capture(lambda a, b: a.x - 2 * b.x)
    also_named = fused_ops.capture(lambda a: a.x - 2 * first.x)
    for _ in range(3):
        assert_alike([twice(first, first), also_named(first)], [-first.x] * 2)
    assert_alike([twice(second, first), also_named(second)], [second.x - 2 * first.x] * 2)
    assert calls(twice, "replayed") == calls(also_named, "replayed") == 1


@replaying
def test_a_heterogeneous_model(device):
    kind = "a", "to", "a"
    ours, stock = twins(pyg.to_hetero(pyg.GraphSAGE(WIDTH, 2, 2), (["a"], [kind])), device)
    given = [({"a": it.x}, {kind: it.edge_index}) for it in batches(device)]
    assert_alike([ours(*it) for it in given], [stock(*it) for it in given])
    assert calls(ours, "replayed") == 5
    assert_alike(copy.deepcopy(ours)(*given[0]), stock(*given[0]))


def counts_to_four(state, model, optimizer, batch):
    model(batch).sum().backward()
    state.count += 1
    if state.count % 4 == 0:
        optimizer.step(), optimizer.zero_grad()


def sets_the_rate(state, model, optimizer, batch):
    optimizer.param_groups[0]["lr"] = state.rate
    optimizer.zero_grad(), model(batch).sum().backward(), optimizer.step()


def keeps_a_total(state, model, optimizer, batch):
    state.total = state.total + model(batch).sum().detach()


def leaves_eval_mode(state, model, optimizer, batch):
    model.eval()(batch)


def clears_gradients(state, model, optimizer, batch):
    optimizer.zero_grad()
    return model(batch).sum()


def reads_a_data_object(state, model, optimizer, batch):
    return model(state.data).sum()


@replaying
@pytest.mark.filterwarnings("ignore:fused_ops")
@pytest.mark.parametrize(
    "step",
    [
        counts_to_four,
        sets_the_rate,
        keeps_a_total,
        leaves_eval_mode,
        clears_gradients,
        reads_a_data_object,
    ],
)
def test_python_that_matters_is_not_skipped(step, device):
    def train(wrap):
        torch.manual_seed(0)
        model, seen = Paper().to(device, torch.float64), []
        optimizer = optim.SGD(model.parameters(), 2**-12)
        state = argparse.Namespace(count=0, data=data[0].clone())
        call = wrap(functools.partial(step, state, model, optimizer))
        for at, batch in enumerate(data):
            state.rate, state.total = 2.0 ** -(12 + at // 4 % 2), 0
            if at == 6:
                state.data.x = -state.data.x
            model.train()
            if (loss := call(batch)) is not None:
                loss.backward()
            seen.append((loss, state.total, model.training))
        return seen, state_of(model)

    data = batches(device, range(30, 44))
    assert_alike(train(fused_ops.capture), train(lambda it: it), 1e-7)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: 2 * grad)


def counting(self, h, b):
    self.count = getattr(self, "count", 0) + 1
    return h if self.count < 6 else -h


def rewriting(self, h, b):
    b.extra = h
    return h


def writing(self, h, b):
    return h + b.kind.mul_(1)[:, None]


OBSTACLES = {
    "mixes rows whose number varies": lambda self, h, b: h.cumsum(0),
    "`std` mixes rows": lambda self, h, b: pyg.LayerNorm(WIDTH, affine=False)(h),
    "`flip` mixes rows": lambda self, h, b: h.flip(1, 0),
    "`embedding` counts from": lambda self, h, b: functional.embedding(b.kind, h, padding_idx=-1),
    "`roll` has no rule": lambda self, h, b: h.roll(1, 0),
    "`repeat` mixes rows": lambda self, h, b: h[b.edge_index[0]] + self.linear(b.half).repeat(2, 1),
    "`Around.draws` keeps changing": lambda self, h, b: h * (self.draws.random() < 2),
    "waits to learn how many": lambda self, h, b: h[b.kind == 1],
    "`item` waits for a result": lambda self, h, b: h / h.sum().item(),
    "`bool` waits for a result": lambda self, h, b: h if h.sum() > 0 else -h,
    "`tolist` takes a tensor out": lambda self, h, b: h * len(b.y.tolist()),
    "becomes a plain number": lambda self, h, b: h * (len(h) > 40),
    "differs from one call to the next": lambda self, h, b: h * math.log(b.num_nodes),
    "`mul` differs": lambda self, h, b: h * (1.0 / h.size(0)),
    "reads a number that differs": lambda self, h, b: h * int(b.edge_index.max()),
    "is not that of any argument": lambda self, h, b: torch.cat([h, h]),
    "counts from the end": lambda self, h, b: h[-1],
    "custom autograd Function": lambda self, h, b: Doubled.apply(h),
    "random numbers on the host": lambda self, h, b: h * (random.random() < 2),
    "`Around.count` keeps changing": counting,
    "changes its arguments": rewriting,
    "writes to an argument": writing,
    "the batch's `name` keeps changing": lambda self, h, b: h * isinstance(b.name, str),
    "how many entries": lambda self, h, b: self.gcn(h, b.edge_index),
}


@replaying
@pytest.mark.parametrize("cause", OBSTACLES)
def test_anything_else_is_right_with_one_warning(cause, device):
    def forward(self, batch):
        return OBSTACLES[cause](self, self.linear(batch.x), batch)

    parts = {"linear": nn.Linear(WIDTH, WIDTH), "gcn": pyg.GCNConv(WIDTH, 2)}
    ours, stock = twins(Around(forward, **parts, draws=random.Random(0)), device)
    data = batches(device, range(30, 60, 2))
    for at, batch in enumerate(data):
        batch.name, batch.half = "x" * at, batch.edge_attr[::2]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_trains_alike(ours, stock, data)
    (warning,) = (it for it in caught if "fused_ops" in str(it.message))
    assert cause in str(warning.message)
    assert calls(ours, "replayed") == 0
    (row,) = (
        it for it in fused_ops.explain(ours, data[0]) if it.reason.startswith(warning.filename)
    )
    assert row.path == "eager"
    assert row.reason in str(warning.message)


@replaying
def test_the_warning_gives_the_line_and_the_remedy(device):
    @fused_ops.capture
    def labelled_sum(batch):
        return batch.x[batch.kind == 1].sum()

    line = inspect.currentframe().f_lineno - 2
    with pytest.warns(UserWarning, match="runs this call eagerly") as caught:
        [labelled_sum(it) for it in batches(device)]
    assert [(it.filename, it.lineno) for it in caught] == [(__file__, line)]
    (row,) = fused_ops.explain(labelled_sum)
    assert (row.name, row.path, row.calls) == ("labelled_sum", "eager", 7)
    text = str(caught[0].message).replace(f"{__file__}:{line}", "FILE:LINE")
    assert_expected_inline(
        textwrap.fill(text, 90),
        """\
fused_ops.capture runs this call eagerly. FILE:LINE: `getitem` waits to learn how many
entries it picks; use `torch.where(mask, a, b)`, or capture the model alone.""",
    )


@replaying
@pytest.mark.parametrize(
    "cause", ["RMSprop", "is given an argument", "has a hook", "keeps changing"]
)
def test_steps_that_run_eagerly(cause, device):
    def train(wrap):
        torch.manual_seed(0)
        model, losses = Paper().to(device, torch.float64), []
        optimizer = (optim.RMSprop if cause == "RMSprop" else optim.Adam)(
            model.parameters(), eps=1e-3
        )
        if cause == "has a hook":
            model.readouts[0].weight.register_hook(torch.neg)

        @wrap
        def step(batch):
            optimizer.zero_grad()
            (loss := functional.cross_entropy(model(batch), batch.y)).backward()
            optimizer.step(*[lambda: loss] * (cause == "is given an argument"))
            if cause == "keeps changing":
                losses.append(loss.detach())

        [step(it) for it in data]
        return state_of(model), losses

    data = batches(device, range(30, 42))
    with pytest.warns(UserWarning, match=cause):
        actual = train(fused_ops.capture)
    assert_alike(actual, train(lambda it: it), 1e-6)


@replaying
def test_one_row_in_training_is_still_an_error(device):
    ours, _ = twins(Around(lambda self, b: self.norm(b.x), norm=nn.BatchNorm1d(WIDTH)), device)
    [ours(it) for it in batches(device)]
    one = batches(device)[0]
    one.x = one.x[:1]
    with pytest.raises(ValueError, match="more than 1 value"):
        ours(one)
    assert calls(ours, "replayed") == 5


BAD_INDICES = {
    "edge_index": "lambda self, b: self.layer(b.x, b.edge_index)",
    "kind": "lambda self, b: b.x[b.kind]",
    "batch": "lambda self, b: global_add_pool(b.x, b.batch, b.num_graphs)",
}


@pytest.mark.parametrize("name", BAD_INDICES)
def test_an_index_that_points_into_the_padding_is_an_error(name, device):
    """In a process of its own, since on a GPU the error is an assertion that ends CUDA."""
    script = f"""
from replay_samples import *
with replaying_on({device!r}):
    model, _ = twins(Around({BAD_INDICES[name]}, layer=GINConv(nn.Identity())), {device!r})
    *good, bad = batches({device!r})
    [model(it) for it in good]
    print(calls(model, "replayed"), flush=True)
    bad[{name!r}][..., -1] = bad.num_nodes
    model(bad).sum().item()
"""
    done = run_python(script, check=False, cwd=ROOT / "test")
    assert done.stdout.startswith("4\n")
    error = "device-side assert" if device == "cuda" else "Error: .*(out of|valid range|indices)"
    assert re.search(error, done.stderr)


@pytest.mark.cuda
def test_a_failed_recording_changes_nothing():
    def train(wrap):
        torch.manual_seed(0)
        model = Paper(dropout=0.5).to("cuda", torch.float64)
        optimizer = optim.Adam(model.parameters(), eps=1e-3)

        @wrap
        def step(batch):
            optimizer.zero_grad()
            scores = model(batch)
            twice = batch.y.repeat_interleave(torch.full_like(batch.y, 2))  # waits for the device
            functional.cross_entropy(scores, twice[::2]).backward()
            optimizer.step()

        [step(it) for it in data]
        return state_of(model), torch.rand(3, device="cuda")

    data = batches("cuda")
    with pytest.warns(UserWarning, match="`repeat_interleave` could not be recorded"):
        actual = train(fused_ops.capture)
    assert_alike(actual, train(lambda it: it), 1e-6)
    ours, stock = twins(Paper(), "cuda")
    assert_trains_alike(ours, stock, data)
    assert calls(ours, "replayed") == 5
    torch.cuda.empty_cache()


@pytest.mark.cuda
def test_a_batch_on_the_host():
    model = Paper().to("cuda", torch.float64)
    step = fused_ops.capture(lambda batch: model(batch.to("cuda")))
    with pytest.warns(UserWarning, match="move or edit the batch before the call"):
        assert all(step(it).is_cuda for it in batches("cpu"))
    with no_warnings():
        assert_trains_alike(*twins(Paper(), "cpu"), batches("cpu"))
        [step(it) for it in batches("cuda")]
    assert calls(step, "replayed") == 5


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


def test_on_a_cpu_nothing_is_replayed():
    ours, stock = twins(Paper(), "cpu")
    with no_warnings():
        assert_trains_alike(ours, stock, batches("cpu"))
    *layers, row = fused_ops.explain(ours, batches("cpu")[0])
    assert {it.path for it in layers} == {"fused aggregation"}
    assert (row.path, row.reason, row.calls) == ("eager", "nothing is replayed on the CPU", 7)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@replaying
@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_captured_for_itself(duplicate, device):
    ours, stock = twins(Paper(), device)
    assert_trains_alike(ours, stock, batches(device))
    twin, before = duplicate(ours), copy.deepcopy(state_of(ours))
    twin.zero_grad(), stock.zero_grad()
    assert_trains_alike(twin, stock, batches(device))
    assert_alike(state_of(ours), before, 0)
    assert (calls(twin, "replayed"), repr(twin)) == (5, repr(stock))


@replaying
@pytest.mark.parametrize(
    "make", [Paper, lambda: pyg.SAGEConv(WIDTH, 2), lambda: pyg.GINConv(nn.Linear(WIDTH, 2))]
)
def test_unpatch_and_pickle(make, device):
    ours, stock = twins(make(), device)
    given = [(it,) if make is Paper else (it.x, it.edge_index) for it in batches(device)]
    for model in (ours, pickle.loads(pickle.dumps(ours))):
        assert_alike([model(*it) for it in given], [stock(*it) for it in given])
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


def test_two_ranks(device, tmp_path):
    (tmp_path / "ranks.py").write_text(f"""
from replay_samples import *
from torch import distributed

def train(rank):
    distributed.init_process_group("gloo", "file://{tmp_path}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    ours, stock = twins(Paper(), {device!r})
    torch.manual_seed(rank)
    with replaying_on({device!r}), no_warnings():
        shared = map(nn.parallel.DistributedDataParallel, (ours, stock))
        assert_trains_alike(*shared, batches({device!r}, range(30 + rank, 90, 9)))
    assert calls(ours, "replayed") == 5
    distributed.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(train, nprocs=2)
    print("done")
""")
    command = f"import runpy; runpy.run_path({str(tmp_path / 'ranks.py')!r}, run_name='__main__')"
    assert run_python(command, cwd=ROOT / "test", GLOO_SOCKET_IFNAME="lo").stdout == "done\n"
