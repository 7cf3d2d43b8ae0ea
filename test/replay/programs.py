"""Runs a small program twice, captured and eagerly, and compares all that it returns."""

import random
import warnings

import numpy as np
import torch
from fallbacks import any_fallback
from replay_samples import WIDTH, assert_alike, batches, copies, state_of
from torch import nn
from torch.nn import functional
from torch_geometric.nn import SAGEConv, global_mean_pool

import fused_ops

SIZES = 30, 41, 35, 52, 28, 47, 110, 33, 150, 44, 38, 120


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.head = SAGEConv(WIDTH, WIDTH), nn.Linear(WIDTH, 2)

    def forward(self, batch):
        nodes = self.layer(batch.x, batch.edge_index).tanh()
        return self.head(global_mean_pool(nodes, batch.batch, batch.num_graphs))


class Script:
    """What most programs need: batches, a model, an optimizer, and `capture` or nothing."""

    def __init__(self, device, captures):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        self.device, self.data = device, batches(device, SIZES)
        self.model = self.place(Network())
        self.optimizer = torch.optim.SGD(self.model.parameters(), 2**-3, momentum=0.5)
        self._captures, self.captured = captures, []

    def capture(self, target):
        if self._captures:
            self.captured.append(target := fused_ops.capture(target))
        return target

    def place(self, value):
        return value.to(self.device, torch.float64)

    def loss(self, batch):
        return functional.cross_entropy(self.model(batch), batch.y)

    def update(self, loss):
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def run(self, step, between=lambda at: None):
        """Captures the step, and calls it on each batch. `between` runs before each call."""
        step, results = self.capture(step), []
        for at, batch in enumerate(self.data):
            between(at)
            results.append(copies(step(batch)))
        return results

    def replayed(self):
        """Returns "whole", "parts" or "nothing", for how the forward passes mostly went."""
        reports = [fused_ops.explain(each) for each in self.captured]
        replays = [
            (" > " in row.name, row.calls)
            for report in reports
            for row in report
            if (row.stage, row.path) == ("forward", "replayed")
        ]
        whole, parts = (sum(n for is_part, n in replays if is_part == kind) for kind in (0, 1))
        return "parts" if parts > whole else "whole" if whole else "nothing"


def compare(program, device, tolerance=1e-6):
    """Asserts that the program gives the same either way. Returns the captured run's script.

    The caller asserts what was replayed.
    """
    found = []
    for captures in (True, False):
        script = Script(device, captures)
        with warnings.catch_warnings(), any_fallback():
            warnings.filterwarnings("ignore", "fused_ops")
            found.append((script, program(script), state_of(script.model)))
    (ours, *actual), (_, *expected) = found
    assert_alike(actual, expected, tolerance)
    print(*map(fused_ops.explain, ours.captured))  # shown if the test fails
    return ours


def replays(what):
    """Turns a program into a test, which also asserts what was replayed."""

    def decorate(program):
        def test(device, replaying):
            assert compare(program, device).replayed() == what

        test.__doc__ = program.__doc__
        return test

    return decorate
