"""Whole programs, generated as source text, give the same captured as they do eagerly.

A program has Python state, a step that reads and writes it beside its tensor code, a model with
lines of its own, and changes that are made between the calls.
"""

import textwrap

import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st
from replay_samples import batches, replaying_on

from replay.programs import compare

# Each holds a number.
PLACES = [
    "weight",
    "Config.rate",
    "config.rate",
    "table['a'][1]",
    "array[0]",
    "queue[-1]",
    "model.gain",
    "model.layer.gain",
]
SIZES = ["h.size(0)", "batch.num_nodes", "len(h)", "batch.edge_index.shape[1]", "batch.num_graphs"]
# Of `h`, the nodes' features. {number} is a place, or something worked out from a size.
TENSOR_LINES = [
    "h = h * {number}",
    "h = h + {number}",
    "h = h.tanh() if {number} > 1.5 else h.sin()",
    "h = h - h.mean(0)",
    "h = h.softmax(0)",
    "h = h / (1 + h.abs().amax())",
    "h = h * mean",
    "h = h.clone(); h[:, 0] = 0",
    "h = h + h[batch.kind == 1].sum(0) / 50",
    "h = h + global_add_pool(h, batch.batch)[batch.batch] / 50",
    "h = h.index_add(0, batch.edge_index[1], h[batch.edge_index[0]]) / 2",
    "h = model.norm(h)",
    "h = model.extra(h, batch.edge_index)",
    "h = h * (h.sum().item() > 0.3)",  # not 0, since rounding decides the sign of a centred sum
    "h = h.flip(0)",
    "total.add_(h.detach().sum())",
    "batch.kept = h.detach()",
    "model.kept = h.detach().sum(0)",
    "h = h + model.kept / 50",
]
NUMBERS = ["{place}", "{place}", "{size} / 40", "(1 + {size} % 2)", "min(1, 64 / {size})"]
EFFECTS = [
    "{place} += 0.25",
    "{place} = 2.0",
    "old = {place}; {place} = 3.0; h = h * {place}; {place} = old",
    "log.append({number})",
    "queue.append({number})",
    "h = h * next(weights)",
    "h = h * (1 + (random.random() < 0.5))",
    "model.norm.train(not model.norm.training)",
]
CHANGES = [
    "{place} = 1.75",
    "{place} += 0.5",
    "model.train(not model.training)",
    "model.layer.requires_grad_(False)",
    "optimizer.param_groups[0]['lr'] /= 2",
    "optimizer.zero_grad(set_to_none=False)",
    "mean = mean + 1",
    "mean.mul_(2)",
    "model.head.bias.data = model.head.bias.data + 1",
    "model.layer.register_forward_hook(lambda _, __, out: out / 2)",
    "queue.clear(); queue.append(0.5)",
]
ENDINGS = [
    "optimizer.zero_grad(); loss.backward(); optimizer.step(); return loss.detach()",
    "loss.backward(); optimizer.step(); optimizer.zero_grad(); return loss.item()",
    "loss.backward(); return dict(size=batch.num_nodes)",
    "return loss.detach(), h.detach()",
]
PROGRAM = """
import collections, itertools, random, numpy as np, torch
from replay_samples import copies
from torch import nn
from torch_geometric.nn import GCNConv, SAGEConv, global_add_pool, global_mean_pool

class Config:
    rate = 1.0

weight, config, table, array, log = 1.0, Config(), dict(a=[0.0, 1.0]), np.ones(2), []
queue, weights = collections.deque([1.0], 2), itertools.cycle([1.0] * 5 + [2.0])
mean, total = script.place(torch.ones(8)), script.place(torch.zeros(()))

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.extra, self.head = SAGEConv(8, 8), GCNConv(8, 8), nn.Linear(8, 2)
        self.norm, self.gain, self.layer.gain = nn.BatchNorm1d(8), 1.0, 1.0
        self.kept = script.place(torch.zeros(8))

    def forward(self, batch):
        global weight
        h = self.layer(batch.x, batch.edge_index)
{model_lines}
        return h

model = script.model = script.place(Model())
optimizer = torch.optim.{optimizer}

def step(batch):
    global weight
    h = model(batch)
{step_lines}
    scores = model.head(global_mean_pool(h, batch.batch))
    loss = nn.functional.cross_entropy(scores, batch.y)
    {ending}

{captures}
results = []
for at, batch in enumerate(script.data):
{changes}
    results.append((copies(step(batch)), batch.get("kept"), model.kept))
outcome = results, [{places}], log, [*queue], next(weights), random.random(), mean, total
"""


@st.composite
def lines(draw, templates):
    def number():
        return draw(st.sampled_from(NUMBERS)).format(
            place=place(), size=draw(st.sampled_from(SIZES))
        )

    def place():
        return draw(st.sampled_from(PLACES))

    return draw(st.sampled_from(templates)).format(place=place(), number=number())


@st.composite
def programs(draw):
    # Most programs have no effects, or few would be replayed whole.
    templates = TENSOR_LINES + (EFFECTS if draw(st.booleans()) else [])
    model_lines, step_lines = (draw(st.lists(lines(templates), max_size=3)) for _ in range(2))
    changes = draw(st.lists(st.tuples(st.integers(3, 9), lines(CHANGES)), max_size=3))
    captures = [["step"], ["model"], ["step", "model"]]
    return PROGRAM.format(
        model_lines=textwrap.indent("\n".join(model_lines), 8 * " "),
        step_lines=textwrap.indent("\n".join(step_lines), 4 * " "),
        changes="\n".join(f"    if at == {at}: {line}" for at, line in changes),
        optimizer=draw(
            st.sampled_from(
                ["SGD(model.parameters(), 2**-5)", "Adam(model.parameters(), 2**-7, eps=1e-2)"]
            )
        ),
        ending=draw(st.sampled_from(ENDINGS)),
        captures="\n".join(f"{x} = script.capture({x})" for x in draw(st.sampled_from(captures))),
        places=", ".join(PLACES),
    )


@pytest.mark.slow
def test_any_program(device):
    went = []

    @settings(max_examples=2 * settings().max_examples)
    @given(
        programs(), st.lists(st.sampled_from([8, 30, 31, 35, 52, 110]), min_size=11, max_size=11)
    )
    def check(source, sizes):
        def program(script):
            script.data, names = batches(device, sizes), {"script": script, "__name__": "program"}
            exec(compile(source, "program.py", "exec"), names)
            return names["outcome"]

        note(source)
        with replaying_on(device):
            went.append(compare(program, device).replayed())

    check()
    assert went.count("whole") > len(went) / 5
    assert went.count("parts") > len(went) / 10
