"""The hooks of a parameter run as often as in eager code."""

import pytest
import torch
from replay_samples import Around, calls
from torch import Tensor

from replay.programs import Network, compare

pytestmark = pytest.mark.usefixtures("replaying")


@pytest.mark.parametrize("register", ["register_hook", "register_prehook"])
@pytest.mark.parametrize("held_from", [0, 6])
def test_a_later_hook_on_the_node_that_accumulates_a_gradient(register, held_from, device):
    def program(script):
        nodes, handles, seen = [], [], []

        def between(at):
            if at == held_from:
                nodes.append(torch.autograd.graph.get_gradient_edge(script.model.head.bias).node)
            if at == 6:
                handles.append(getattr(nodes[0], register)(lambda *_: seen.append(0)))
            if at == 9:
                handles[0].remove()

        return script.run(lambda batch: script.update(script.loss(batch)), between), seen

    assert calls(compare(program, device).captured[0], "replayed") >= 3


@pytest.mark.parametrize(
    "register", [Tensor.register_hook, Tensor.register_post_accumulate_grad_hook]
)
def test_a_hook_in_a_head_that_the_loss_leaves_out(register, device):
    def both(self, batch):
        return self.used(batch), self.spare(batch)

    def program(script):
        model = script.capture(Around(both, used=script.model, spare=script.place(Network())))
        seen = []
        for at, batch in enumerate(script.data):
            if at == 6:
                register(model.spare.head.bias, lambda _: seen.append(0))
            script.update(model(batch)[0].square().mean())
        return seen

    assert calls(compare(program, device).captured[0], "replayed") >= 3
