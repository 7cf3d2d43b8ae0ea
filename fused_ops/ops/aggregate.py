"""The reductions over neighbours behind GIN, GINE and their derivatives; see `neighbours`."""

from collections.abc import Collection

import torch
from torch import Tensor

from fused_ops._checks import TYPE_NAMES, parse_float_type
from fused_ops.graph import Graph, sorted_edges
from fused_ops.ops.edge_grads import AttrGrad
from fused_ops.ops.gate import GATE_DIMS, NO_GATE, Gate
from fused_ops.ops.message import PLAIN, Message, SelfTerm
from fused_ops.ops.neighbours import Neighbours, gated_sum
from fused_ops.ops.operator import Derivatives, accumulator
from fused_ops.ops.register import register
from fused_ops.ops.scatter import count_ties, scatter
from fused_ops.ops.sort_edges import degrees
from fused_ops.ops.terms import EXTREMES, Nodes

_ops = torch.ops.fused_ops


def reduce_neighbours(
    nodes: Nodes, graph: Graph, message: Message, reduction: str, dtype: torch.dtype
) -> Tensor:
    """Reduces each node's messages, and adds its self term. The terms have been checked."""
    leading, (weight, attr, relu) = leading_arguments(nodes, graph, dtype), message
    if reduction not in EXTREMES:
        mean = reduction == "mean"
        return Aggregate.call(*leading, mean, weight, attr, relu, None, None, False)  # type: ignore[return-value]
    # A trace is checked against one without gradients, and must not differ from it.
    with_ties = (
        torch.is_grad_enabled()
        and not torch.jit.is_tracing()
        and any(tensor is not None and tensor.requires_grad for tensor in (nodes.x, weight, attr))
    )
    return AggregateExtreme.call(*leading, weight, attr, relu, reduction == "min", with_ties)[0]


def leading_arguments(nodes: Nodes, graph: Graph, dtype: torch.dtype) -> tuple[object, ...]:
    """Returns the arguments that every aggregation's schema starts with; see `Neighbours`."""
    x, (_, num_rows), x_dst, eps = nodes
    edge_index, csr, csr_t = sorted_edges(graph, x.requires_grad and torch.is_grad_enabled())
    self_eps = eps_tensor = None
    if x_dst is not None:
        is_tensor = type(eps) is not float and isinstance(eps, Tensor)
        self_eps, eps_tensor = (0.0, eps) if is_tensor else (float(eps), None)
    out_type, x_dst = TYPE_NAMES[dtype], None if x_dst is x else x_dst
    return x, edge_index, csr, csr_t, num_rows, False, out_type, self_eps, eps_tensor, x_dst


@register(_ops.aggregate.default)
class Aggregate(Neighbours):
    """The sum or the mean. Its gate can only be a ReLU's."""

    mean: bool = False
    weight: Tensor | None = None
    attr: Tensor | None = None
    relu: bool = False
    gate_x: Tensor | None = None
    gate_attr: Tensor | None = None
    gate_by_row: bool = False

    def message(self) -> Message:
        if self.weight is None and self.attr is None and not self.relu:
            return PLAIN
        return Message(self.weight, self.attr, self.relu)

    def gate(self) -> Gate:
        if self.gate_x is None:
            return NO_GATE
        return Gate(self.gate_x, self.gate_attr, None, True, None, self.gate_by_row)

    def allocate(self) -> Tensor:
        return self.allocate_out()

    def decompose(self) -> Tensor:
        messages, (rows, cols) = self.plain_messages(), self.rows_and_cols()
        if self.gate_x is not None and self.gate_attr is not None:
            gate = self.gate_x.index_select(-2, rows if self.gate_by_row else cols) + self.gate_attr
            messages = messages.masked_fill(gate <= 0, 0)
        reduction = "mean" if self.mean else "sum"
        return self.plain_result(scatter(messages, rows, self.num_rows, reduction))

    def backward(self, wanted: set[str], grad: Tensor, *_: Tensor | None) -> Derivatives:
        """Returns the wanted gradients.

        A sum with no gate is its own adjoint, which spares most layers the general rule.
        """
        is_linear = not self.relu and self.gate_x is None and self.x_dst is None
        if len(wanted) > 1 or "x" not in wanted or self.csr_t is None or not is_linear:
            return super().backward(wanted, grad)
        x, x_dst = self.x, grad if self.mean and self.self_eps is not None else None
        edges = self.edge_index, self.csr_t, None, x.shape[-2], not self.transposed
        shared = grad / self._counts() if self.mean else grad
        leading = shared, *edges, TYPE_NAMES[x.dtype], self.self_eps, self.eps, x_dst
        return {"x": self.call(*leading, False, self.weight, None, False, None, None, False)}  # type: ignore[dict-item]

    def saved_to_linearise(self, wanted: set[str]) -> Collection[str]:
        gate = ["x", "attr"] if self.relu else ["gate_x", "gate_attr"]
        return [*gate, "csr"] if self.mean else gate

    def linearised(self) -> tuple[Gate, Tensor | None]:
        gate = Gate(self.x, self.attr, None, True) if self.relu else self.gate()
        return gate if gate is NO_GATE else gate.detach(), self._counts() if self.mean else None

    def _counts(self) -> Tensor:
        counts = degrees(self.csr, self.num_rows).clamp(min=1).unsqueeze(-1)
        if self.out_type in ("float32", "float64") and self.x.dtype is not torch.float64:
            return counts  # a division by them is exact enough as it is
        return counts.to(accumulator(parse_float_type(self.out_type), self.x.dtype))

    def jvp(self, tangents: Derivatives) -> Tensor:
        return self.out_tangent(tangents)


@register(_ops.aggregate_extreme.default)
class AggregateExtreme(Neighbours):
    """The max or the min. Also returns it without the self term, and how many edges reach it.

    Those two have the accumulator's type, and no columns unless `with_ties`.
    """

    weight: Tensor | None = None
    attr: Tensor | None = None
    relu: bool = False
    smallest: bool = False
    with_ties: bool = False

    result_names = "out", "best", "ties"
    constant_results = "best", "ties"

    def message(self) -> Message:
        return Message(self.weight, self.attr, self.relu)

    def allocate(self) -> tuple[Tensor, Tensor, Tensor]:
        out, operands = self.allocate_out(), (self.x, self.x_dst, self.weight, self.attr)
        dtype = accumulator(out.dtype, *[each.dtype for each in operands if each is not None])
        size = out.shape if self.with_ties else (*out.shape[:-1], 0)
        return out, out.new_empty(size=size, dtype=dtype), out.new_empty(size=size, dtype=dtype)

    def decompose(self) -> tuple[Tensor, Tensor, Tensor]:
        messages, rows = self.plain_messages(), self.rows_and_cols()[0]
        best = scatter(messages, rows, self.num_rows, "min" if self.smallest else "max")
        if not self.with_ties:
            return self.plain_result(best), best[..., :0], best[..., :0]
        return self.plain_result(best), best, count_ties(messages, rows, best)

    def saved_to_linearise(self, wanted: set[str]) -> Collection[str]:
        return "x", "attr", "weight", *(("best", "ties") if self.with_ties else ("csr",))

    def linearised(self) -> tuple[Gate, Tensor | None]:
        best, ties = self.results["best"], self.results["ties"]
        x, attr, weight, *_ = gate = Gate(self.x, self.attr, self.weight, self.relu).detach()
        if not self.with_ties:  # the caller could not foresee a derivative, as in forward mode
            again = self.replace(x=x, attr=attr, weight=weight, self_eps=None, eps=None, x_dst=None)
            _, best, ties = again.replace(
                out_type=TYPE_NAMES[best.dtype], with_ties=True
            ).dispatch()
        return gate._replace(best=best), ties

    def jvp(self, tangents: Derivatives) -> tuple[Tensor, None, None]:
        return self.out_tangent(tangents), None, None


@register(_ops.aggregate_winners.default)
class AggregateWinners(Neighbours):
    """The sum through the gate of a max or min, which is the derivative of that."""

    weight: Tensor | None = None
    attr: Tensor | None = None
    gate_x: Tensor | None = None
    gate_attr: Tensor | None = None
    gate_weight: Tensor | None = None
    gate_relu: bool = False
    gate_best: Tensor | None = None
    gate_by_row: bool = False

    def message(self) -> Message:
        return Message(self.weight, self.attr)

    def gate(self) -> Gate:
        return Gate.of(self)

    def allocate(self) -> Tensor:
        return self.allocate_out()

    def saved_to_linearise(self, wanted: set[str]) -> Collection[str]:
        return GATE_DIMS

    def linearised(self) -> tuple[Gate, Tensor | None]:
        return self.gate().detach(), None

    def jvp(self, tangents: Derivatives) -> Tensor:
        return self.out_tangent(tangents)


@register(_ops.aggregate_with_messages.default)
class AggregateWithMessages(Neighbours):
    """A sum through a gate, and each edge's term of it. A GPU makes both in one read of the gate.

    Along reversed edges these are the gradients of the node features and of the edge features.
    """

    weight: Tensor | None = None
    gate_x: Tensor | None = None
    gate_attr: Tensor | None = None
    gate_weight: Tensor | None = None
    gate_relu: bool = False
    gate_best: Tensor | None = None
    gate_by_row: bool = False
    messages_type: str = ""

    result_names = "out", "messages"

    def decompose(self) -> tuple[Tensor, Tensor]:
        gate, (rows, cols) = Gate.of(self), self.rows_and_cols()
        self_term = SelfTerm(self.self_eps, self.eps, self.x_dst)
        dtype, message = parse_float_type(self.out_type), Message(self.weight)
        terms = AttrGrad(self.x, cols, rows, self.weight, *gate.reversed(), 0, self.messages_type)
        return gated_sum(self.x, self.edges(), dtype, message, gate, self_term), terms.run()
