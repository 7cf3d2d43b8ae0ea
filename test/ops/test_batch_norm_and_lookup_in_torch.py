"""batch_norm and lookup under torch's transforms and tracers, their errors, and their GPU code."""

import copy
from functools import partial

import pytest
import torch
from expecttest import assert_expected_inline
from samples import operator_calls, run_python
from torch import func, nn

from fused_ops.ops.batch_norm import batch_norm
from fused_ops.ops.lookup import lookup
from fused_ops.reference.batch_norm import batch_norm as reference_batch_norm
from fused_ops.reference.lookup import lookup as reference_lookup

OPS = torch.ops.fused_ops
NAMES = "batch_norm", "batch_norm_eval", "batch_norm_backward", "lookup", "lookup_backward"
CODES = torch.tensor([[0, 1], [2, 1], [2, 0], [1, 1], [2, 1]])


def doubles(*shapes, device="cpu"):
    return tuple(
        torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
        for shape in shapes
    )


def test_schemas():
    assert_expected_inline(
        "\n".join(str(getattr(OPS, name).default._schema) for name in NAMES),
        """\
fused_ops::batch_norm(Tensor x, Tensor? weight, Tensor? bias, Tensor? live_rows, Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor(c!)? num_batches_tracked, float momentum, float eps, bool relu) -> (Tensor, Tensor)
fused_ops::batch_norm_eval(Tensor x, Tensor? weight, Tensor? bias, Tensor? live_rows, Tensor running_mean, Tensor running_var, float eps, bool relu) -> (Tensor, Tensor)
fused_ops::batch_norm_backward(Tensor grad, Tensor x, Tensor? weight, Tensor? bias, Tensor? live_rows, Tensor statistics, bool training, bool relu) -> (Tensor, Tensor, Tensor)
fused_ops::lookup(Tensor codes, Tensor[] tables) -> Tensor
fused_ops::lookup_backward(Tensor grad, Tensor codes, SymInt[] sizes) -> Tensor""",  # noqa: E501
    )


@pytest.mark.parametrize("name", NAMES)
def test_opcheck(name, device):
    grad, x, weight, bias, table = doubles((5, 3), (3, 5), 3, 3, (3, 2), device=device)
    x, table = (tensor.detach().T.requires_grad_() for tensor in (x, table))
    running = torch.rand(2, 3, dtype=torch.float64, device=device)
    (mean, var), (live, batches) = map(torch.clone, running), map(torch.tensor, (4, 0))
    first, codes = (x, weight, bias, live.to(device)), CODES.to(device)
    arguments = {
        "batch_norm": (*first, mean, var, batches.to(device), 0.1, 1e-5, True),
        "batch_norm_eval": (*first, mean, var, 1e-5, True),
        "batch_norm_backward": (grad, *first, running, True, True),
        "lookup": (codes, [x, table]),
        "lookup_backward": (grad, codes, [3, 2]),
    }
    torch.library.opcheck(getattr(OPS, name).default, arguments[name])


def assert_differentiable(function, inputs):
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("plain", [True, False])
def test_batch_norms_derivatives(training, plain, device):
    mean, var = torch.rand(2, 2, dtype=torch.float64, device=device) + 0.5
    live_rows = None if plain else torch.tensor(4, device=device)

    def function(x, weight=None, bias=None):
        if training:
            return OPS.batch_norm(x, weight, bias, live_rows, None, None, None, 0, 0.1, not plain)[
                0
            ]
        return OPS.batch_norm_eval(x, weight, bias, live_rows, mean, var, 0.1, not plain)[0]

    assert_differentiable(function, doubles((5, 2), 2, 2, device=device)[: 1 if plain else 3])


def test_padding_stays_out_of_second_derivatives(device):
    x, weight = doubles((4, 2), 2, device=device)
    padded = torch.cat((x, x.new_full((2, 2), torch.nan)))
    results = []
    for rows, live_rows in ((x, None), (padded, torch.tensor(4, device=device))):
        out, _ = OPS.batch_norm(rows, weight, None, live_rows, None, None, None, 0, 0.1, True)
        (grad,) = torch.autograd.grad(out.square().sum(), rows, create_graph=True)
        results.append(torch.autograd.grad(grad.sin().sum(), (x, weight)))
    torch.testing.assert_close(*results)


def test_lookups_derivatives(device):
    tables = doubles((3, 2), (2, 2), device=device)
    assert_differentiable(lambda *tables: lookup(CODES.to(device), tables).square(), tables)


TRANSFORMS = {
    "grad": func.grad,
    "jacfwd": func.jacfwd,
    "hessian": func.hessian,
    "third derivatives": lambda f: func.jacfwd(func.jacrev(func.grad(f))),
    "vmap of grad": lambda f: lambda x: func.vmap(func.grad(f))(torch.stack((x, x.cos()))),
    "grad of vmap": lambda f: func.grad(lambda x: func.vmap(f)(torch.stack((x, x.cos()))).sum()),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name, device):
    table, other = (tensor.detach() for tensor in doubles((3, 2), (2, 2), device=device))

    def loss(embed, normalize):
        def function(table):
            x = embed(CODES.to(device), [table, other])
            x = normalize(x, None, None, table[0], table[1], True, eps=0.1, relu=True)
            return normalize(x, other[0], other[1].abs(), table[2]).sin().sum()

        return TRANSFORMS[name](function)(table)

    with operator_calls() as calls:
        actual = loss(lookup, batch_norm)
    assert {"lookup", "batch_norm", "batch_norm_eval"} <= calls.keys()
    torch.testing.assert_close(actual, loss(reference_lookup, reference_batch_norm))


@pytest.mark.parametrize("tables_too", [False, True])
def test_vmap_over_codes(tables_too, device):
    codes = torch.stack((CODES, CODES.flip(0)), 2).to(device)
    tables = doubles((3, 4), (2, 2, 4) if tables_too else (2, 4), device=device)
    dims = 2, (None, 1 if tables_too else None)
    actual, exact = (
        func.vmap(function, dims)(codes, tables) for function in (lookup, reference_lookup)
    )
    torch.testing.assert_close(actual, exact)


def test_vmap_updates_each_samples_running_statistics(device):
    x = torch.randn(2, 6, 3, device=device)
    mean, var = torch.zeros(2, 3, 2, device=device)
    train = lambda x, mean, var: batch_norm(x, mean, var, training=True, momentum=1)  # noqa: E731
    func.vmap(train, (0, 1, 1))(x, mean, var)
    torch.testing.assert_close((var.T, mean.T), torch.var_mean(x, 1))
    with pytest.raises(ValueError, match="updates running_mean, so it must be batched"):
        func.vmap(train, (0, None, None))(x, mean[:, 0], var[:, 0])


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.tables = nn.ParameterList(torch.randn(size, 4) for size in (3, 2))
        self.norm = nn.BatchNorm1d(4)

    def forward(self, codes):
        x, it = lookup(codes, self.tables), self.norm
        for _ in range(2):  # so that the second call must see what the first wrote
            x = x + batch_norm(
                x, it.running_mean, it.running_var, it.weight, it.bias, self.training, relu=True
            )
        return x


def assert_trains_alike(traced, model, eager, device):
    for codes in (CODES.to(device), CODES.repeat(3, 1)[:11].to(device)):
        with operator_calls() as calls:
            out = traced(codes)
            out.square().sum().backward()
        assert {"lookup", "lookup_backward", "batch_norm_backward"} <= calls.keys()
        expected = eager(codes)
        expected.square().sum().backward()
        torch.testing.assert_close(out, expected)
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    torch.testing.assert_close(
        *([parameter.grad for parameter in m.parameters()] for m in (model, eager))
    )


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(("training", "backend"), [(True, "inductor"), (False, "aot_eager")])
def test_compile(training, backend, device):
    model, eager = (Encoder().to(device).train(training) for _ in range(2))
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    assert_trains_alike(compiled, model, eager, device)


@pytest.mark.parametrize("training", [True, False])
def test_export_knows_which_buffers_are_written(training, device):
    model, eager = (Encoder().to(device).train(training) for _ in range(2))
    shapes = ({0: torch.export.Dim("rows")},)
    program = torch.export.export(model, (CODES.to(device),), dynamic_shapes=shapes)
    functional = program.run_decompositions()
    written = set(functional.graph_signature.buffers_to_mutate.values())
    assert written == ({"norm.running_mean", "norm.running_var"} if training else set())
    with torch.no_grad():
        module, codes = functional.module(), CODES.repeat(2, 1).to(device)
        torch.testing.assert_close(module(codes), eager(codes))
    torch.testing.assert_close(module.state_dict(), eager.state_dict())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("training", [True, False])
def test_torchscript_traces_plain_operators_and_fx_keeps_ours(training):
    model, codes = Encoder().train(training), CODES.repeat(2, 1)
    scripted = torch.jit.trace(model, CODES, check_trace=False)
    assert "fused_ops::" not in str(scripted.inlined_graph)
    eager = copy.deepcopy(model)
    torch.testing.assert_close(scripted(codes), eager(codes))
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    targets = [node.target for node in torch.fx.symbolic_trace(model).graph.nodes]
    assert (targets.count(lookup), targets.count(batch_norm)) == (1, 2)


def test_checkpointing(device):
    model, eager = (Encoder().to(device).eval() for _ in range(2))
    checkpointed = partial(torch.utils.checkpoint.checkpoint, model, use_reentrant=False)
    assert_trains_alike(checkpointed, model, eager, device)


def messages(calls):
    lines = []
    for call in calls:
        with pytest.raises((ValueError, IndexError, TypeError)) as caught:
            call()
        lines.append(f"{caught.typename}: {caught.value}")
    return "\n".join(lines)


def test_bad_arguments(device):
    x, v, codes = torch.ones(5, 3, device=device), torch.ones(3, device=device), CODES.to(device)
    calls = [
        lambda: batch_norm(x[None], v, v),
        lambda: batch_norm(x.long(), v, v),
        lambda: batch_norm(x[:1], None, None, training=True),
        lambda: batch_norm(x, None, None),
        lambda: batch_norm(x, v, None, training=True),
        lambda: batch_norm(x, v, v, v[:2]),
        lambda: batch_norm(x, v, v, v, v.half()),
        lambda: batch_norm(x, v, v[:1].expand(3), training=True),
        lambda: batch_norm(x, v, v, training=True, momentum=None),
        lambda: batch_norm(x, v, v, eps=-1),
        lambda: batch_norm(x, v.clone().requires_grad_(), v),
        lambda: OPS.batch_norm_eval(x, None, None, v, v, v, 0.1, False),
        lambda: lookup(codes.float(), [x, x]),
        lambda: lookup(codes, []),
        lambda: lookup(codes, [x]),
        lambda: lookup(codes, [x, v]),
        lambda: lookup(codes, [x, x[:, :2]]),
        lambda: lookup(codes, [x, x.half()]),
    ]
    reasons = [line.split(", got")[0] for line in messages(calls).splitlines()]
    assert_expected_inline(
        "\n".join(reasons),
        """\
ValueError: x must have shape [N, F]
ValueError: x must be float64, float32, bfloat16 or float16
ValueError: x must have more than one row in training
ValueError: running_mean and running_var are needed unless training
ValueError: running_mean and running_var go together
ValueError: weight must have shape [3]
ValueError: bias must be float32 or have the dtype of x
ValueError: running_mean and running_var are written, so they must not be broadcast
TypeError: momentum must be a number; for a plain average pass 1 / batches seen
ValueError: eps must not be negative
ValueError: batch_norm has no derivative for running_mean or running_var
ValueError: live_rows must be int64 or int32
ValueError: codes must be int64 or int32
ValueError: tables must hold at least one table
ValueError: codes must have shape [N, C], with a column for each table
ValueError: tables[1] must be a matrix
ValueError: tables[1] must have the width of tables[0]
ValueError: tables[1] must have the dtype of tables[0]""",
    )


def test_bad_values_on_the_cpu():
    x, (mean, var) = torch.ones(5, 3), torch.ones(2, 3)
    calls = [
        lambda: lookup(CODES, [x, x[:1]]),
        lambda: lookup(-CODES, [x, x]),
        lambda: OPS.lookup_backward(x, CODES, [2, 2]),
        *(
            lambda count=count: OPS.batch_norm(
                x, None, None, count, mean, var, None, 0.1, 0.1, False
            )
            for count in torch.tensor([1, 6, -1])
        ),
    ]
    assert_expected_inline(
        messages(calls),
        """\
IndexError: codes[0, 1] is 1, outside the range [0, 1) of tables[1]
IndexError: codes[0, 1] is -1, outside the range [0, 5) of tables[1]
IndexError: codes[1, 0] is 2, outside the range [0, 2) of tables[0]
ValueError: x must have more than one row in training
ValueError: live_rows must be in [0, 5], got 6
ValueError: live_rows must be in [0, 5], got -1""",
    )
    assert var.tolist() == [1, 1, 1]


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("lookup(one.expand(2, 1) * 2, [x])", "a code is not a row of its table"),
        ("batch_norm_eval(x, None, None, one * 3, x[0], x[1], 0.1, False)", "live_rows must be"),
        ("batch_norm(x, None, None, one, None, None, None, 0.1, 0.1, False)", "more than one row"),
    ],
)
def test_bad_values_on_a_gpu(call, message):
    code = f"""
        import torch, fused_ops.ops.batch_norm, fused_ops.ops.lookup
        x, one = torch.ones(2, 4).cuda(), torch.tensor(1).cuda()
        torch.ops.fused_ops.{call}
        torch.cuda.synchronize()
    """
    done = run_python(code, check=False)
    assert done.returncode
    assert message in done.stdout + done.stderr
