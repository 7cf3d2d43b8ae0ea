"""Molecules, models and helpers for the tests of `capture`."""

import contextlib
import copy
import warnings
from unittest import mock

import torch
from torch import nn
from torch.nn import functional
from torch.utils import _pytree as pytree
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GINConv, MessagePassing, global_add_pool, global_mean_pool

import fused_ops
from fused_ops.replay.record import cuda_graphs

WIDTH, ATOMS, BONDS = 8, (7, 3, 4), (3, 2)


class ArenaOnTheCpu(cuda_graphs.Arena):
    """Stands in for CUDA graphs: a replay does the work again, into the same buffers."""

    def enter(self):
        pass

    def record(self, work, written):
        def buffers(made):
            parts = pytree.tree_leaves(made)
            return [t for part in parts for t in getattr(part, "flats", [part])]

        def replay():
            keys = torch._C.DispatchKeySet(torch._C.DispatchKey.BackendSelect)
            keys = keys.add(torch._C.DispatchKey.ADInplaceOrView)
            none = torch._C._dispatch_tls_local_exclude_set()
            none = none.remove(torch._C.DispatchKey.AutogradFunctionality)
            none = none.remove(torch._C.DispatchKey.ADInplaceOrView)
            with (
                torch.inference_mode(False),
                torch._C._ForceDispatchKeyGuard(keys, none),
                torch.autograd._unsafe_preserve_version_counter(versioned),
            ):
                for old, new in zip(buffers(made), buffers(work()), strict=True):
                    once = tuple(slice(None if step else 1) for step in old.stride())  # if expanded
                    old.data[once].copy_(new.detach()[once])

        # A real recording runs no kernel, and a real replay changes no version.
        versioned = tuple(tensor for tensor in written if not tensor.is_inference())
        before = [tensor.detach().clone() for tensor in written]
        try:
            with torch.random.fork_rng([]):
                made = work()
        finally:
            for tensor, old in zip(written, before, strict=True):
                if 0 not in tensor.stride():  # or else it is expanded, and cannot be written
                    tensor.data.copy_(old)
        return cuda_graphs.Recorded(replay, made)


class BackendOnTheCpu(cuda_graphs.Backend):
    arena = ArenaOnTheCpu

    def device_for(self, tensors):
        return torch.device("cpu")

    def require_usable(self, device):
        pass

    def generator(self, device):
        return torch.default_generator


def replaying_on(device):
    """Returns a context in which `capture` replays on that device."""
    backend = BackendOnTheCpu() if device == "cpu" else cuda_graphs.backend
    return mock.patch.object(cuda_graphs, "backend", backend)


def calls(captured, path, stage="forward"):
    """Counts the calls that went that way as a whole."""
    replayer = getattr(captured, "replayer", None) or vars(captured)["_fused_ops_replayer"]
    return sum(count for key, count in replayer.tally.items() if key[:2] == (stage, path))


def replayed_parts(captured):
    """Returns the stages of each part that were ever replayed or fused, by the part's name."""
    found = {}
    for row in fused_ops.explain(captured):
        if row.path in ("replayed", "fused"):
            found.setdefault(row.name, []).append(row.stage)
    return found


@contextlib.contextmanager
def no_warnings():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fused_ops")
        yield


def molecule(atoms, dtype):
    later = torch.arange(1, atoms)
    bonds = torch.stack([later, (later * torch.rand(atoms - 1)).long()])
    edges = torch.cat([bonds, bonds.flip(0)], 1)
    return Data(
        x=torch.randn(atoms, WIDTH, dtype=dtype),
        edge_index=edges,
        edge_attr=torch.randn(edges.shape[1], WIDTH, dtype=dtype),
        atoms=(torch.rand(atoms, len(ATOMS)) * torch.tensor(ATOMS)).long(),
        bonds=(torch.rand(edges.shape[1], len(BONDS)) * torch.tensor(BONDS)).long(),
        y=torch.randint(2, (1,)),
        kind=torch.randint(2, (atoms,)),
    )


def batch_of(nodes, device, graphs=4, dtype=torch.float64):
    sizes = [nodes // graphs + (at < nodes % graphs) for at in range(graphs)]
    return Batch.from_data_list([molecule(atoms, dtype) for atoms in sizes]).to(device)


def batches(device, sizes=(30, 41, 35, 52, 28, 47, 33), **options):
    return [batch_of(nodes, device, **options) for nodes in sizes]


class Paper(nn.Module):
    def __init__(self, dropout=0.0, width=WIDTH):
        super().__init__()

        def block(before):
            return nn.Linear(before, width), nn.BatchNorm1d(width), nn.ReLU()

        widths = WIDTH, width, width
        self.layers = nn.ModuleList(
            GINConv(nn.Sequential(*block(before), *block(width))) for before in widths[:-1]
        )
        self.readouts = nn.ModuleList(nn.Linear(before, 2) for before in widths)
        self.dropout = nn.Dropout(dropout)

    def forward(self, batch):
        states = [batch.x]
        for layer in self.layers:
            states.append(layer(states[-1], batch.edge_index))
        pooled = (global_add_pool(state, batch.batch, batch.num_graphs) for state in states)
        return sum(
            self.dropout(out(features)) for out, features in zip(self.readouts, pooled, strict=True)
        )


class Encoder(nn.ModuleList):
    def __init__(self, kinds):
        super().__init__(nn.Embedding(kind, WIDTH) for kind in kinds)

    def forward(self, codes):
        total = 0
        for column in range(codes.shape[1]):
            total += self[column](codes[:, column])
        return total


def mlp():
    hidden = nn.Linear(WIDTH, 2 * WIDTH), nn.BatchNorm1d(2 * WIDTH), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(2 * WIDTH, WIDTH))


class BondLayer(MessagePassing):
    def __init__(self):
        super().__init__(aggr="add")
        self.eps, self.bonds, self.mlp = nn.Parameter(torch.zeros(1)), Encoder(BONDS), mlp()

    def forward(self, x, edge_index, codes):
        bonds = self.bonds(codes)
        return self.mlp((1 + self.eps) * x + self.propagate(edge_index, x=x, edge_attr=bonds))

    def message(self, x_j, edge_attr):
        return functional.relu(x_j + edge_attr)


class Bonded(nn.Module):
    """In the shape of the Open Graph Benchmark's models, with or without their virtual node."""

    def __init__(self, dropout=0.0, virtual=False):
        super().__init__()
        self.atoms, self.dropout, self.readout = Encoder(ATOMS), dropout, nn.Linear(WIDTH, 2)
        self.layers = nn.ModuleList(BondLayer() for _ in range(2))
        self.norms = nn.ModuleList(nn.BatchNorm1d(WIDTH) for _ in self.layers)
        self.virtual, self.update = (nn.Embedding(1, WIDTH), mlp()) if virtual else (None, None)

    def forward(self, data):
        x, edge_index, batch = self.atoms(data.atoms), data.edge_index, data.batch
        if self.virtual is not None:
            zeros = torch.zeros(batch[-1].item() + 1).to(edge_index.dtype).to(edge_index.device)
            virtual = self.virtual(zeros)
        for layer, norm in zip(self.layers, self.norms, strict=True):
            if self.virtual is not None:
                x = x + virtual[batch]
                virtual = self.update(global_add_pool(x, batch) + virtual)
            x = functional.relu(norm(layer(x, edge_index, data.bonds)))
            x = functional.dropout(x, self.dropout, self.training)
        return self.readout(global_mean_pool(x, batch))


class Around(nn.Module):
    """`function(self, batch)`, with these parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, batch):
        return self.function(self, batch)


def twins(model, device, dtype=torch.float64):
    """A captured model and a stock one."""
    model = model.to(device, dtype)
    return fused_ops.capture(copy.deepcopy(model)), model


def copies(tree):
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), tree)


def state_of(model):
    return model.state_dict() | {
        f"{name}.grad": parameter.grad for name, parameter in model.named_parameters()
    }


def assert_alike(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_trains_alike(ours, stock, data, tolerance=1e-9):
    """Results, gradients and running statistics, with gradients left to accumulate."""
    for batch in data:
        outs = [model(batch) for model in (ours, stock)]
        assert_alike(*outs, tolerance)
        if outs[1].requires_grad:
            seed = torch.randn_like(outs[1])
            for out in outs:
                out.backward(seed)
        assert_alike(state_of(ours), state_of(stock), tolerance)
