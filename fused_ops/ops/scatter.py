"""The reductions by torch's own operators, which is what tracers and ONNX are given."""

import torch
from torch import Tensor


def scatter(terms: Tensor, rows: Tensor, num_rows: int, reduction: str) -> Tensor:
    """Reduces `terms[..., e, :]` into row `rows[e]`."""
    index = rows.long().unsqueeze(-1).expand_as(terms)
    zeros = terms.new_zeros((*terms.shape[:-2], num_rows, terms.shape[-1]))
    if reduction == "sum":
        return zeros.scatter_add(-2, index, terms)
    counts = scatter(torch.ones_like(terms[..., :1]), rows, num_rows, "sum")
    if reduction == "mean":
        return zeros.scatter_add(-2, index, terms) / counts.clamp(min=1)
    start = zeros + (-torch.inf if reduction == "max" else torch.inf)
    return start.scatter_reduce(-2, index, terms, f"a{reduction}").masked_fill(counts == 0, 0)


def count_ties(terms: Tensor, rows: Tensor, best: Tensor) -> Tensor:
    """Counts the terms that reach each max or min, and gives 1 where there are none."""
    tied = (terms == best.index_select(-2, rows.long())) | terms.isnan()
    return scatter(tied.to(best.dtype), rows, best.shape[-2], "sum").clamp(min=1)
