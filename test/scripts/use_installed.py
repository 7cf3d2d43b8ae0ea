"""Uses an installed fused_ops, from outside the checkout."""

import importlib.metadata
import sys

import torch

import fused_ops

assert fused_ops.library_path().startswith(sys.prefix)
files = [str(path) for path in importlib.metadata.files("fused_ops")]
assert "fused_ops/py.typed" in files
assert not [path for path in files if path.startswith(("test", "bench", "csrc"))]
assert "fused_ops" in torch.compiler.list_backends()

x, edges = torch.tensor([[1.0], [10.0], [100.0]]), torch.tensor([[0, 1, 1, 2], [1, 2, 2, 2]])
assert torch.ops.fused_ops.gin_aggregate(x, edges).flatten().tolist() == [1, 11, 220]
assert torch.ops.fused_ops.col_sum(x).item() == 111

if "--without-extras" in sys.argv:
    try:
        fused_ops.patch(torch.nn.Identity())
    except ImportError as error:
        advice = str(error)
    assert "pip install 'torch_geometric" in advice
    assert fused_ops.unpatch(fused_ops.capture(torch.nn.Identity()))(x) is x
else:
    from torch_geometric.nn import GIN

    model = GIN(1, 8, 2)
    expected = model(x, edges)
    torch.testing.assert_close(fused_ops.patch(model)(x, edges), expected)
    assert {row.path for row in fused_ops.explain(model, x, edges)} == {"fused aggregation"}
    from torch_geometric.data import Data

    model = fused_ops.capture(model)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    @fused_ops.capture
    def step(batch):
        optimizer.zero_grad()
        (loss := model(batch.x, batch.edge_index).square().mean()).backward()
        optimizer.step()
        return loss.detach()

    losses = [step(batch) for batch in fused_ops.DataLoader([Data(x, edges)] * 40, batch_size=4)]
    assert losses[-1] < losses[0]
print("works on torch", torch.__version__)
