"""Pins the behaviour of torch's private interfaces, as fused_ops._torch relies on it."""

import gc
import warnings
from traceback import walk_stack

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from fused_ops import _torch
from fused_ops._torch import capturing, dispatcher, nn_modules, optimizers, tracers


def observed(probe):
    """`probe(x)` in each way of running a function."""
    seen, x = {}, torch.ones(2, requires_grad=True)

    def note(name):
        def function(x):
            seen[name] = bool(probe(x))
            return x.sum()

        return function

    note("eager")(x)
    torch.func.grad(note("grad"))(x)
    torch.vmap(note("vmap"))(x)
    make_fx(note("traced"), tracing_mode="fake")(x)
    selective = lambda: create_selective_checkpoint_contexts([])  # noqa: E731
    checkpoint(note("selective"), x, use_reentrant=False, context_fn=selective)
    with forward_ad.dual_level():
        note("dual")(forward_ad.make_dual(x, x.detach()))
    with torch.no_grad():
        note("no_grad")(x)
    return {name for name, value in seen.items() if value}


def test_ways_of_running():
    assert observed(lambda _: tracers.runs_plainly()) == {"eager", "dual", "no_grad"}
    assert observed(lambda _: tracers.transforms_active()) == {"grad", "vmap"}
    assert observed(lambda _: tracers.may_carry_tangent()) == {"grad", "vmap", "dual"}
    assert observed(lambda x: dispatcher.has_tangent([x, None, 1])) == {"grad", "vmap", "dual"}
    assert observed(lambda _: tracers.is_watched()) == {"traced", "selective"}
    recorded = observed(lambda x: dispatcher.records_gradient([None, x]))
    assert {"eager", "grad"} <= recorded
    assert "no_grad" not in recorded


def test_below_autograd_records_nothing(device):
    x, sin = torch.ones(2, device=device, requires_grad=True), torch.ops.aten.sin.default
    keys = torch._C._dispatch_keys(x).remove(torch._C.DispatchKey.ADInplaceOrView)
    route = dispatcher.route_of(keys)
    assert route[1:] == (False, True)
    assert not dispatcher.redispatch(sin, route._replace(is_direct=False), [x]).requires_grad
    assert not dispatcher.call_kernel(sin, [x]).requires_grad
    assert torch.equal(dispatcher.redispatch(sin, route, [x.detach()]), x.sin())


def test_schemas_are_read():
    assert dispatcher.argument_names(torch.ops.aten.cat.default) == ("tensors", "dim")
    assert dispatcher.tensor_arguments(torch.ops.aten.clamp.Tensor)[::2] == [
        (0, "self"),
        (2, "max"),
    ]
    assert dispatcher.ends_in_a_list(torch.ops.aten.hstack.default)
    assert not dispatcher.ends_in_a_list(torch.ops.aten.cat.default)
    assert dispatcher.records_gradient([[torch.ones(1, requires_grad=True)]])


def test_part_is_getattr():
    norm = nn.BatchNorm1d(1, affine=False)
    norm.child = nn.ReLU()
    for name in ("weight", "running_mean", "child", "eps"):
        assert nn_modules.part(norm, name) is getattr(norm, name)


def test_version_follows_writes_through_views():
    x = torch.ones(2, 2)
    before = _torch.version(x)
    x[0].zero_()
    assert _torch.version(x) > before
    with torch.inference_mode():
        assert _torch.version(torch.ones(1)) is None


def test_every_kind_of_hook_is_seen():
    """Including any that a new torch adds, since they are found by name."""
    module, shared = nn.ReLU(), nn.modules.module
    own = [
        name for name in dir(module) if name.startswith("register_") and "state_dict" not in name
    ]
    adders = [getattr(module, name) for name in own if name.endswith("hook")]
    names = [name for name in dir(shared) if name.startswith("register_module_")]
    adders += [getattr(shared, name) for name in names if "registration" not in name]
    assert len(adders) >= 10
    for add in adders:
        module._is_full_backward_hook = shared._global_is_full_backward_hook = None
        with add(lambda *_: None):
            assert nn_modules.has_own_hooks(module, nn.ReLU) != nn_modules.has_global_hooks(), add
        assert not nn_modules.has_own_hooks(module, nn.ReLU)
        assert not nn_modules.has_global_hooks()
    shared._global_is_full_backward_hook = None


def test_class_of_sees_through_export():
    seen = []

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = self.second = nn.ReLU()  # sharing makes export use stand-ins

        def forward(self, x):
            seen.append((type(self.first) is nn.ReLU, nn_modules.class_of(self.first)))
            assert _torch.is_ordinary(x)
            return self.second(x)

    torch.export.export(Model(), (torch.ones(2),), strict=False)
    assert seen == [(False, nn.ReLU)]


def test_only_export_is_exporting():
    class Probe(nn.Module):
        def forward(self, x):
            return x + int(tracers.is_exporting())

    x = torch.zeros(1)
    assert Probe()(x) == torch.compile(Probe(), backend="eager", fullgraph=True)(x) == 0
    for strict in (False, True):
        assert torch.export.export(Probe(), (x,), strict=strict).module()(x) == 1


def test_children_keeps_repeats():
    relu = nn.ReLU()
    assert nn_modules.children(nn.Sequential(relu, relu)) == [relu, relu]


def test_current_stream(device):
    stream = _torch.current_stream(torch.ones(1, device=device))
    assert (stream is None) == (device == "cpu")
    if stream is not None:
        with torch.cuda.stream(torch.cuda.Stream()):
            assert _torch.current_stream(torch.ones(1, device=device)) != stream
        torch.cuda._sleep(10**8)
        assert not _torch.record_event(stream).query()


def test_what_capture_asks_of_functions_and_tensors():
    x, norm = torch.ones(2, 2, requires_grad=True), torch.ops.fused_ops.batch_norm
    assert capturing.operator_name(norm) == capturing.operator_name(norm.default)
    assert (capturing.operator_name(norm), capturing.operator_name(torch.add)) == (
        "fused_ops::batch_norm",
        None,
    )
    assert capturing.written_arguments(norm, range(10), {}) == [4, 5, 6]
    assert (capturing.is_alias(x, x[1]), capturing.is_alias(x, x + 1)) == (True, False)
    assert not capturing.any_has_hooks([x])
    for register in (x.register_hook, x.register_post_accumulate_grad_hook):
        with register(print):
            assert capturing.any_has_hooks([x])


def test_a_dicts_version_changes_with_every_write():
    """The loop is long enough for Python to specialise the stores, which must count too."""

    class Holder:
        pass

    holder, plain, scope = Holder(), {}, {}
    exec("def store(value):\n    global name\n    name = value", scope)

    def set_attribute(value):
        holder.name = value

    writes = {
        "attribute": (vars(holder), set_attribute),
        "class": (gc.get_referents(vars(Holder))[0], lambda value: setattr(Holder, "name", value)),
        "global": (scope, scope["store"]),
        "item": (plain, lambda value: plain.update(name=value)),
        "removal": (plain, lambda _: plain.pop("name") if plain else plain.setdefault("name")),
    }
    for kind, (mapping, write) in writes.items():
        versions = set()
        for value in range(3000):
            write(value)
            versions.update(capturing.dict_version(mapping) for _ in range(2))
        assert len(versions) == 3000, kind


def test_layouts_notice_all_but_the_values_and_their_address():
    changes = {
        "values": lambda x: setattr(x, "data", torch.zeros(3, 3)),
        "shape": lambda x: setattr(x, "data", x.data[:2]),
        "strides": lambda x: setattr(x, "data", x.data.t()),
        "dtype": lambda x: setattr(x, "data", x.data.double()),
        "requires_grad": lambda x: x.requires_grad_(False),
    }
    for kind, change in changes.items():
        layouts = capturing.Layouts(tensors := [torch.ones(1), nn.Parameter(torch.ones(3, 3))])
        change(tensors[1])
        assert layouts.match(tensors) == (kind == "values"), kind
    assert not layouts.match(tensors[:1])


def test_reinterpreting_memory():
    flat = torch.arange(6.0)
    part = capturing.reinterpret(flat, (2, 2), (1, 2), 1)
    assert (part.tolist(), capturing.is_alias(part, flat)) == ([[1, 3], [2, 4]], True)


def test_the_way_into_a_module():
    module, frames = nn.Identity(), []
    module.register_forward_hook(lambda *_: frames.extend(f.f_code for f, _ in walk_stack(None)))
    assert getattr(module, capturing.UNWRAPPED_MODULE_CALL)(1) == module(1) == 1
    assert frames.count(capturing.MODULE_CALL_CODE) == 1
    vars(module)[capturing.MODULE_CALL] = lambda x: -x
    assert module(1) == -1
    read = capturing.module_attributes(nn.Linear(1, 1), is_users=False)
    assert {"_parameters", "_forward_hooks", "training", "in_features"} <= {*read}


def test_what_a_backward_pass_knows_of_itself():
    x, seen = torch.ones(1, requires_grad=True), []
    y = x * 2
    y.register_hook(
        lambda _: seen.append((capturing.retains_graph(), capturing.reaches_all_leaves()))
    )
    torch.autograd.grad(y + 1, x, retain_graph=True), (y + 1).backward()
    assert seen == [(True, False), (False, True)]


def test_what_capture_asks_of_its_surroundings(fresh_compiler):
    cpu, frames = torch.device("cpu"), []
    assert capturing.watching_context() is None
    with torch.autograd.graph.save_on_cpu():
        assert "saved tensors" in capturing.watching_context()
    x = torch.ones(1, requires_grad=True)
    checkpoint(lambda x: frames.append(capturing.watching_context()) or x, x, use_reentrant=True)
    assert "checkpoint" in frames.pop()

    plain = capturing.settings(cpu)
    torch.set_float32_matmul_precision("high")
    lowered = capturing.settings(cpu)
    torch.set_float32_matmul_precision("highest")
    assert lowered != capturing.settings(cpu)
    with torch.autocast("cpu"):
        assert capturing.settings(cpu)[:2] == (True, torch.bfloat16) != plain[:2]

    def backend(graph, _):
        frames.extend(frame for frame, _ in walk_stack(None))
        return graph

    torch.compile(lambda x: x + 1, backend=backend)(x)
    assert any(map(capturing.enters_compiled_code, frames))


def test_the_hooks_and_the_step_of_an_optimizer():
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for register in (
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        register_optimizer_step_post_hook,
    ):
        assert not optimizers.has_step_hooks(optimizer)
        with register(lambda *_: None):
            assert optimizers.has_step_hooks(optimizer)
    assert optimizers.has_stock_step(optimizer)
    optimizers.mark_stepped(optimizer)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scheduler.step()
    optimizer.step = lambda: None
    assert not optimizers.has_stock_step(optimizer)
