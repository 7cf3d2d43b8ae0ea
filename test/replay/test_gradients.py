"""Aliases and gradients come out of a captured call as they do out of the eager one."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch_geometric.nn import GCNConv, SAGEConv

from replay.programs import Network, compare, replays


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, grad: -grad)


class Embedding(Network):
    """Returns its nodes, and scores that are computed from them."""

    def forward(self, batch):
        nodes = self.layer(batch.x, batch.edge_index).tanh()
        return nodes, self.head(nodes).square().mean(0)


def train_with(script, kind, loss):
    """Trains a captured model of that kind, with `loss(model, batch)`, which may return more."""
    script.model = script.capture(script.place(kind()))
    script.optimizer, found = torch.optim.SGD(script.model.parameters(), 2**-3), []
    for batch in script.data:
        value, *rest = loss(script.model, batch)
        found.append((script.update(value), [each() for each in rest]))
    return found


@replays("whole")
def test_the_gradient_of_a_result_from_which_another_was_computed(script):
    def loss(model, batch):
        nodes, scores = model(batch)
        nodes.retain_grad()
        return scores.sum() + nodes.mean(), lambda: nodes.grad

    return train_with(script, Embedding, loss)


@replays("whole")
def test_a_hook_that_changes_such_a_gradient(script):
    def loss(model, batch):
        nodes, scores = model(batch)
        nodes.register_hook(torch.neg)
        return (scores.sum(),)

    return train_with(script, Embedding, loss)


@replays("whole")
def test_saliency_between_two_results(script):
    def loss(model, batch):
        nodes, scores = model(batch)
        (saliency,) = torch.autograd.grad(scores[0], nodes, retain_graph=True)
        return scores.sum(), lambda: saliency

    return train_with(script, Embedding, loss)


@pytest.mark.usefixtures("replaying")
@pytest.mark.parametrize("views", [2, 3, 6])
def test_several_forward_passes_with_a_buffer_written_between_them(views, device):
    class Noisy(Network):
        def __init__(self):
            super().__init__()
            self.register_buffer("shift", torch.zeros(2))

        def forward(self, batch):
            return (super().forward(batch) + self.shift).tanh()

    def loss(model, batch):
        outs = [(model.shift.fill_(view), model(batch))[1] for view in range(views)]
        return (torch.stack(outs).var(0).sum(),)

    assert compare(lambda script: train_with(script, Noisy, loss), device).replayed() == "whole"


@replays("whole")
def test_a_result_that_is_written_in_place(script):
    return train_with(script, Network, lambda model, batch: (model(batch).add_(1).relu_().sum(),))


@replays("whole")
def test_a_gradient_penalty(script):
    def loss(model, batch):
        batch.x.requires_grad_()
        out = model(batch).sum()
        (slope,) = torch.autograd.grad(out, batch.x, create_graph=True)
        return out + slope.square().sum(), lambda: batch.x.grad

    return train_with(script, Network, loss)


@replays("parts")
def test_forces_from_an_argument_that_the_call_marks(script):
    def step(batch):
        batch.x.requires_grad_()
        script.update(script.loss(batch))

    script.run(step)
    return [batch.x.grad for batch in script.data]


@replays("whole")
def test_results_that_are_an_argument_a_parameter_or_views_of_each_other(script):
    def function(batch):
        doubled = batch.x * 2
        return batch.x, batch.x[:, 1], script.model.head.bias, doubled, doubled.t(), doubled

    function, found = script.capture(function), []
    for batch in script.data:
        x, column, bias, doubled, transposed, again = function(batch)
        column.zero_(), transposed[0].zero_()
        found.append((x is batch.x, bias is script.model.head.bias, again is doubled, x, doubled))
    return found


@replays("whole")
def test_a_copy_or_a_view_by_the_strides_of_an_argument(script):
    function = script.capture(lambda x: (x + 0, x.contiguous().clone().relu_() + x))
    return [function(batch.x[:, :: 1 + at // 6]) for at, batch in enumerate(script.data)]


@replays("nothing")
def test_two_arguments_that_come_to_share_memory(script):
    function = script.capture(lambda a, b: a.mul_(2) + b)
    return [function(b.x, b.x.view_as(b.x) if b.num_nodes > 100 else b.x + 1) for b in script.data]


@replays("whole")
def test_an_argument_that_comes_to_share_memory_with_state(script):
    total = script.place(torch.ones(8))
    function = script.capture(lambda row: total.add_(1).clone() * row)
    return [function(total[:] if at > 6 else torch.ones_like(total)) for at in range(12)]


@replays("whole")
def test_gradients_that_are_kept_from_step_to_step(script):
    kept = []
    step = lambda batch: script.update(script.loss(batch))  # noqa: E731
    script.run(step, lambda at: kept.append(script.model.head.weight.grad))
    return kept


@replays("parts")
def test_a_custom_function(script):
    def step(batch):
        return script.update(functional.cross_entropy(Reversal.apply(script.model(batch)), batch.y))

    return script.run(step)


@replays("parts")
def test_a_custom_function_by_its_bound_apply(script):
    reverse = Reversal.apply
    return script.run(lambda batch: script.update(reverse(script.model(batch)).square().sum()))


@pytest.mark.usefixtures("replaying")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("captures_the_layer", [False, True])
def test_a_checkpoint(reentrant, captures_the_layer, device):
    def program(script):
        layer = script.place(SAGEConv(2, 2))
        layer = script.capture(layer) if captures_the_layer else layer
        pairs = torch.arange(4, device=device).repeat(2, 1)

        def step(batch):
            out = checkpoint(layer, script.model(batch), pairs, use_reentrant=reentrant)
            return script.update(out.square().mean())

        return script.run(step), layer.lin_l.weight.grad

    assert compare(program, device).replayed() == "parts"


@replays("whole")
def test_lazy_layers(script):
    class Lazy(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.head = GCNConv(-1, 4), nn.LazyLinear(2)

        def forward(self, batch):
            return self.head(self.layer(batch.x, batch.edge_index))

    return train_with(script, Lazy, lambda model, batch: (model(batch).square().mean(),))


@replays("whole")
def test_an_initialiser_inside_the_call(script):
    return script.run(lambda batch: batch.x @ nn.init.eye_(batch.x.new_empty(8, 8)))


@replays("parts")
def test_a_module_that_is_made_inside_the_call(script):
    def step(batch):
        probe = script.place(nn.Linear(2, 1))
        return script.update(probe(script.model(batch)).sum())

    return script.run(step)


@replays("whole")
def test_a_loss_that_is_made_inside_the_call(script):
    torch.compile(torch.sin, backend="eager")(torch.ones(1))  # which patches `Module.__init__`
    return script.run(lambda b: script.update(nn.CrossEntropyLoss()(script.model(b), b.y)))


class Pair(nn.Module):
    """Its two results have graphs of their own. The second may be a probe of the first."""

    def __init__(self, probes):
        super().__init__()
        self.first, self.second = Network(), nn.Linear(2, 2) if probes else Network()

    def forward(self, batch):
        out = self.first(batch)
        return out, self.second(batch if type(self.second) is Network else out.detach())


@pytest.mark.usefixtures("replaying")
@pytest.mark.parametrize("probes", [False, True])
@pytest.mark.parametrize("retains", [False, True])
def test_two_results_with_a_backward_pass_and_an_update_each(probes, retains, device):
    def program(script):
        script.model = model = script.capture(script.place(Pair(probes)))
        optimizers = [torch.optim.SGD(part.parameters(), 2**-3) for part in model.children()]
        for batch in script.data:
            for out, optimizer in zip(model(batch), optimizers, strict=True):
                optimizer.zero_grad()
                functional.cross_entropy(out, batch.y).backward(retain_graph=retains)
                optimizer.step()

    assert compare(program, device).replayed() == "parts"


@replays("whole")
def test_a_head_that_detaches_its_argument_spares_that_graph(script):
    head = script.capture(lambda out: out.detach() @ script.model.head.weight)
    for batch in script.data:
        head(out := script.model(batch)).sum().backward()
        script.update(out.square().sum())


@replays("whole")
def test_a_teacher_that_moves_before_a_second_backward_pass(script):
    teacher = script.place(Network()).requires_grad_(False)
    difference = script.capture(lambda batch: script.model(batch) - teacher(batch))
    for batch in script.data:
        loss = difference(batch).square().sum()
        torch._foreach_mul_([*teacher.parameters()], 0.5)
        loss.backward(retain_graph=True)
        script.update(loss)


@replays("whole")
def test_a_weight_that_each_forward_pass_clamps_through_data(script):
    clamped = script.capture(
        lambda batch: (script.model.head.weight.data.clamp_(-0.2, 0.2), script.model(batch))[1]
    )
    return [script.update((clamped(batch) * clamped(batch)).sum()) for batch in script.data]


@replays("whole")
def test_a_vectorised_jacobian(script):
    model = script.capture(script.place(nn.Sequential(nn.Linear(8, 2), nn.Tanh())))
    jacobian = torch.autograd.functional.jacobian
    return [jacobian(model, batch.x[:3], vectorize=True) for batch in script.data]


@replays("parts")
def test_gradients_that_lie_in_one_flat_buffer(script):
    parameters = [*script.model.parameters()]
    flat = script.place(torch.zeros(sum(sizes := [each.numel() for each in parameters])))
    for parameter, part in zip(parameters, flat.split(sizes), strict=True):
        parameter.grad = part.view_as(parameter)

    def step(batch):
        flat.zero_(), script.loss(batch).backward(), flat.clamp_(-0.01, 0.01)
        script.optimizer.step()

    return script.run(step)


@replays("parts")
def test_gradients_that_are_returned_and_then_clipped(script):
    @script.capture
    def gradients(batch):
        script.optimizer.zero_grad(), script.loss(batch).backward()
        return [parameter.grad for parameter in script.model.parameters()]

    for batch in script.data:
        [grad.clamp_(-0.01, 0.01) for grad in gradients(batch)], script.optimizer.step()


@replays("parts")
def test_results_that_hold_more_than_their_values(script):
    def with_an_attribute(batch):
        (out := script.model(batch)).penalty = 2.0
        return out

    def with_a_leaf(batch):
        offset = batch.x.new_zeros(2).requires_grad_()
        return (script.model(batch) + offset).square(), offset

    def with_one_list_twice(batch):
        return [outs := [script.model(batch)], outs]

    functions = map(script.capture, (with_an_attribute, with_a_leaf, with_one_list_twice))
    (first, second, third), found = functions, []
    for batch in script.data:
        (out, offset), (outs, again) = second(batch), third(batch)
        out.sum().backward()
        found.append((first(batch).penalty, offset.grad, outs is again))
    return found


@replays("parts")
def test_a_step_that_returns_features_whose_graph_is_still_whole(script):
    @script.capture
    def probe(batch):
        nodes = script.model.layer(batch.x, batch.edge_index).tanh()
        script.model.head(nodes.detach()).square().mean().backward()
        return nodes

    return [script.update(probe(batch).square().mean()) for batch in script.data]


@replays("whole")
def test_a_loss_after_its_backward_pass(script):
    step = script.capture(lambda batch: (loss := script.loss(batch), script.update(loss))[0])
    losses = [step(batch).mul_(2) for batch in script.data]
    with pytest.raises(RuntimeError, match="a second time"):
        losses[-1].backward()
    return losses, [loss.requires_grad for loss in losses]


@replays("whole")
def test_a_second_backward_pass_after_a_write_that_autograd_does_not_see(script):
    script.capture(script.model)
    for batch in script.data:
        (loss := script.loss(batch)).backward(retain_graph=True)
        script.model.head.weight.data.mul_(0.75), script.model.layer.lin_r.weight.data.add_(0.1)
        script.update(loss)


@replays("parts")
def test_one_gradient_that_is_given_to_two_parameters(script):
    twin = nn.Parameter(script.model.head.bias.detach().clone())

    def step(batch):
        script.update(script.loss(batch))
        twin.grad = script.model.head.bias.grad

    return script.run(step), twin.grad is script.model.head.bias.grad


@replays("parts")
def test_a_hook_on_the_node_that_accumulates_a_gradient(script):
    node, seen = torch.autograd.graph.get_gradient_edge(script.model.head.bias).node, []
    node.register_hook(lambda *_: seen.append(0))
    return script.run(lambda batch: script.update(script.loss(batch))), seen


@replays("parts")
def test_a_parameter_that_the_optimizer_lists_twice(script):
    with pytest.warns(UserWarning, match="duplicate parameters"):
        script.optimizer = torch.optim.Adam(
            [*script.model.parameters(), script.model.head.bias], foreach=False
        )
    return script.run(lambda batch: script.update(script.loss(batch)))
