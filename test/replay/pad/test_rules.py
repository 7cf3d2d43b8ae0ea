"""Every rule for padding, against the eager call, with infinities and NaN in rows and padding."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from replay_samples import calls, no_warnings, replaying_on
from torch.utils import _pytree as pytree

import fused_ops
from fused_ops.replay.pad.rules import RULES
from fused_ops.replay.trace import Dim, evaluate
from replay.pad import cases, cases_of_operators, cases_of_rows
from replay.pad.cases import STEPS, Operands, operands, programs_run

TABLES = cases.CASES, cases_of_operators.CASES, cases_of_rows.CASES
CASES = {name: [case for table in TABLES for case in table.get(name, ())] for name in sorted(RULES)}
SIZES = (9, 20), (13, 17), (11, 26), (7, 15)  # of nodes and edges
# Which float operand, where in it (most often the first row), and what goes there.
SPECIALS = st.lists(
    st.tuples(
        st.sampled_from([0, 0, 0, 1, 2, 3, 4]),
        st.integers(0, 3) | st.integers(0, 99),
        st.sampled_from([math.inf, -math.inf, math.nan, 0.0]),
    ),
    min_size=1,
    max_size=3,
)


@pytest.fixture(autouse=True)
def _replaying(device):
    with replaying_on(device), no_warnings():
        yield


def with_gradients(results, sources, seeds):
    """Returns the results, and then the gradients of the float sources."""
    pairs = [pair for pair in zip(results, seeds, strict=True) if pair[0].requires_grad]
    sources = [x for x in sources if x.requires_grad]
    if not pairs:
        return results
    outputs, seeds = zip(*pairs, strict=True)
    return [*results, *torch.autograd.grad(outputs, sources, seeds, materialize_grads=True)]


def with_junk(tensor, shape):
    """Pads `tensor` with what would do most harm."""
    junk = math.nan if tensor.is_floating_point() else True if tensor.dtype is torch.bool else 10**9
    padded = tensor.new_full(shape, junk)
    padded[tuple(map(slice, tensor.shape))] = tensor
    return padded


def run_with_junk(program, sources, seeds):
    """Runs the program itself, so that its inputs and its gradients can have junk for padding."""
    given, counts = {}, {}
    for value, source in zip(program.trace.inputs, sources, strict=True):
        sizes = [*zip(value.shape, source.shape, strict=True)]
        counts |= {size: count for size, count in sizes if isinstance(size, Dim)}
        shape = [count + 5 if isinstance(size, Dim) else count for size, count in sizes]
        given[value] = with_junk(source, shape)
    inputs = dict(zip(program.trace.inputs, sources, strict=True))
    for dim, recipe in program.trace.measured.items():
        counts[dim] = evaluate(recipe, (counts | inputs).get)
    for dim, value in program.counts.items():
        given[value] = torch.tensor(counts[dim], device=value.device)
    capacities = {dim: counts[dim] + 5 for dim in program.dims}
    padded = program.run(program.prepare(capacities) | given, capacities)
    junk_seeds = [with_junk(seed, x.shape) for x, seed in zip(padded, seeds, strict=True)]
    found = with_gradients(padded, sources, junk_seeds)
    live = [x[tuple(map(slice, seed.shape))] for x, seed in zip(padded, seeds, strict=True)]
    return [*live, *found[len(live) :]]


def leaves(tensors, rule):
    return [x.detach().requires_grad_(x.is_floating_point() and rule not in STEPS) for x in tensors]


def check(case, device, rule):
    """Checks each result of `case` by itself, since they may depend on different arguments."""
    results = pytree.tree_leaves(case(Operands(*leaves(operands(*SIZES[0], device), rule))))
    used = [check_result(case, place, device, rule) for place in range(len(results))]
    assert rule in set().union(*used)


def check_result(case, place, device, rule):
    """Checks a replay, and its program on junk, against the eager call. Returns the rules used."""

    def function(*tensors):
        # A view of an argument would be made outside the recording.
        return [pytree.tree_leaves(case(Operands(*tensors)))[place].clone()]

    captured, used = fused_ops.capture(function), set()

    def spy(name):
        def pad(padder, call, pad=RULES[name].pad):
            used.add(name)
            pad(padder, call)

        return RULES[name]._replace(pad=pad)

    with (
        mock.patch.dict(RULES, {name: spy(name) for name in sorted(RULES)}),
        programs_run() as programs,
    ):
        for sizes in SIZES[:-1]:
            captured(*leaves(operands(*sizes, device), rule))
    program = programs[-1]

    def compare(specials):
        torch.manual_seed(0)
        tensors = operands(*SIZES[-1], device)
        for operand, place, special in specials:
            tensors[operand].view(-1)[place % tensors[operand].numel()] = special
        results = function(*(sources := leaves(tensors, rule)))
        seeds = [torch.randn(x.shape, device=device).to(x.dtype) for x in results]
        expected = with_gradients(results, sources, seeds)
        replays = calls(captured, "replayed")
        replayed = with_gradients(captured(*(sources := leaves(tensors, rule))), sources, seeds)
        assert calls(captured, "replayed") == replays + 1
        torch.testing.assert_close(replayed, expected, equal_nan=True)
        on_junk = run_with_junk(program, leaves(tensors, rule), seeds)
        torch.testing.assert_close(on_junk, expected, equal_nan=True)

    compare([])
    settings(max_examples=8)(given(SPECIALS)(compare))()
    return used


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "number"), [(name, at) for name, cases in CASES.items() for at in range(len(cases))]
)
def test_rule(name, number, device):
    check(CASES[name][number], device, name)


def test_every_rule_has_a_case():
    assert {name for table in TABLES for name in table} == RULES.keys()
