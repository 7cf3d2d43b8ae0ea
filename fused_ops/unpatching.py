"""`unpatch`: gives a model back the classes that it had."""

from torch import nn

from fused_ops import pyg
from fused_ops.pyg import Model
from fused_ops.replay import models


def unpatch(model: Model) -> Model:
    """Undoes `patch` and `capture`, in place."""
    was_captured = isinstance(model, nn.Module) and models.release(model)
    return model if was_captured and not pyg.is_imported() else pyg.unpatch(model)
