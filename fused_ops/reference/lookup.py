"""The sum of table rows."""

from collections.abc import Sequence

import torch
from torch import Tensor


def lookup(codes: Tensor, tables: Sequence[Tensor]) -> Tensor:
    rows = [table.double()[codes[:, c].long()] for c, table in enumerate(tables)]
    return torch.stack(rows).sum(0).to(tables[0].dtype)
