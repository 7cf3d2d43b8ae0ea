"""Batch norm and its ReLU."""

import torch
from torch import Tensor


def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    relu: bool = False,
) -> Tensor:
    wide, rows = x.double(), len(x)
    if training:
        mean = wide.sum(0) / max(rows, 1)
        variance = (wide - mean).square().sum(0) / max(rows, 1)
        if rows and running_mean is not None and running_var is not None:
            unbiased = variance * rows / (rows - 1)
            with torch.no_grad():
                for running, value in ((running_mean, mean), (running_var, unbiased)):
                    running.copy_((1 - momentum) * running.double() + momentum * value)
    else:
        assert running_mean is not None
        assert running_var is not None
        mean, variance = running_mean.double(), running_var.double()
    out = (wide - mean) / (variance + eps).sqrt()
    if weight is not None:
        out = out * weight.double()
    if bias is not None:
        out = out + bias.double()
    return (out.relu() if relu else out).to(x.dtype)
