"""Threads, DataLoader workers, and two ranks of torch.distributed."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from samples import dyadic, operator_calls, random_edges, run_python, threads
from torch.utils.data import DataLoader

import fused_ops
from fused_ops import Graph, col_sum, gin_aggregate, reference

NODES = 3000


def results(x, edges):
    """Large enough to use the thread pool."""
    leaf = x.detach().requires_grad_()
    out = gin_aggregate(leaf, edges)
    return out.detach(), col_sum(x), *torch.autograd.grad(out, leaf, x)


def in_a_worker(batch):
    ((x, edges, backward),) = batch
    theirs = results(x, edges) if backward else (gin_aggregate(x, edges), col_sum(x))
    return theirs, Graph(edges, NODES).prepare_backward()


def inputs():
    return torch.randn(NODES, 64), (torch.rand(2, 150_000) ** 4 * NODES).long()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_give_the_same_bits_after_a_call_in_the_parent(method):
    x, edges = inputs()
    # Torch refuses a backward pass after a fork once autograd has started its threads for a GPU.
    backward = method == "spawn" or not torch.cuda.is_available()
    with threads(4):
        expected = results(x, edges)
        options = {"num_workers": 2, "multiprocessing_context": method, "timeout": 120}
        batches = list(DataLoader([(x, edges, backward)] * 2, collate_fn=in_a_worker, **options))
    assert len(batches) == 2
    for theirs, graph in batches:
        torch.testing.assert_close(tuple(theirs), expected[: 2 + backward], rtol=0, atol=0)
        torch.testing.assert_close(results(x, graph), expected, rtol=0, atol=0)


def test_eight_threads_give_the_same_bits(device):
    x, edges = (tensor.to(device) for tensor in inputs())
    expected, graph = results(x, edges), Graph(edges, NODES)
    with ThreadPoolExecutor(8) as pool:
        theirs = list(pool.map(results, [x] * 32, [edges, graph] * 16))
    torch.testing.assert_close(theirs, [expected] * 32, rtol=0, atol=0)


def check_ddp(rank):
    from torch_geometric.nn import GIN

    stock = GIN(4, 8, 2, train_eps=True)
    batches = [(torch.randn(9 + extra, 4), random_edges(9, 9, 30)) for extra in range(2)]
    model = torch.nn.parallel.DistributedDataParallel(fused_ops.patch(copy.deepcopy(stock)))
    with operator_calls() as calls:
        model(batches[rank][0], Graph(batches[rank][1], 9 + rank)).sum().backward()
    assert calls["aggregate"] == 3
    (sum(stock(*batch).sum() for batch in batches) / 2).backward()
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=1e-4)


def check_sharding():
    from torch.distributed.tensor import Partial, Shard, distribute_tensor, init_device_mesh
    from torch.distributed.tensor.debug import CommDebugMode

    mesh = init_device_mesh("cpu", (2,))

    def check(function, placement, *tensors, dim=1):
        """`function(namespace, *shards)` needs no communication, and is right."""
        leaves = [tensor.clone().requires_grad_() for tensor in tensors]
        shards = [
            distribute_tensor(tensor, mesh, [Shard(dim)]).requires_grad_() for tensor in tensors
        ]
        with CommDebugMode() as communication:
            out = function(fused_ops, *shards)
        assert (out.placements, communication.get_total_counts()) == ((placement,), 0)
        out, expected = out.full_tensor(), function(reference, *leaves)
        grads = [grad.full_tensor() for grad in torch.autograd.grad(out.square().sum(), shards)]
        wanted = torch.autograd.grad(expected.square().sum(), leaves)
        torch.testing.assert_close((out, grads), (expected, list(wanted)))

    x, attr, edges = dyadic(9, 5), dyadic(30, 5), random_edges(9, 9, 30)
    check(lambda m, x: m.col_sum(x), Partial(), x, dim=0)
    check(lambda m, x: m.col_sum(x), Shard(0), x)
    check(lambda m, x: m.gin_aggregate(x, edges, 0.5), Shard(1), x)
    check(lambda m, x: m.gin_aggregate(x, Graph(edges, 9), reduce="mean"), Shard(1), x)
    check(lambda m, x, attr: m.gine_aggregate(x, edges, attr), Shard(1), x, attr)
    heads, weights = dyadic(9, 2, 3), dyadic(30, 2)
    check(lambda m, x, att: m.gatv2_scores(x, edges, att), Shard(1), heads, heads[:1])
    check(lambda m, x: m.edge_softmax(m.dot_scores(x, x, edges), edges, 9), Shard(1), heads)
    check(lambda m, x, w: m.aggregate_heads(x, edges, w), Shard(1), heads, weights)

    shards, replicated = distribute_tensor(x, mesh, [Shard(1)]), distribute_tensor(edges, mesh)
    expected = gin_aggregate(x, edges)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            direct = torch.ops.fused_ops.gin_aggregate(shards, replicated, 0.0)
            for out in (direct, gin_aggregate(shards, edges), gin_aggregate(shards, replicated)):
                assert torch.equal(out.full_tensor(), expected)
            assert torch.equal(torch.ops.fused_ops.col_sum(shards).full_tensor(), x.sum(0))

    rows = distribute_tensor(x, mesh, [Shard(0)])  # these must be moved, and are
    assert torch.equal(gin_aggregate(rows, edges).full_tensor(), expected)

    eps, weight = torch.tensor(0.5, requires_grad=True), dyadic(30).requires_grad_()
    outs = [
        m.gin_aggregate(features, edges, eps, edge_weight=weight)
        for m, features in ((fused_ops, shards), (reference, x))
    ]
    torch.testing.assert_close(
        *(
            torch.autograd.grad(out.square().sum(), (eps, weight))
            for out in (outs[0].full_tensor(), outs[1])
        )
    )


def rank_main(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    check_ddp(rank)
    check_sharding()
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.slow
def test_ddp_and_dtensor_on_two_ranks(tmp_path):
    def rank(number):
        store = str(tmp_path / "store")
        code = f"from test_processes import rank_main; rank_main({number}, {store!r})"
        return run_python(code, check=False, GLOO_SOCKET_IFNAME="lo")

    with ThreadPoolExecutor(2) as pool:
        ranks = list(pool.map(rank, range(2)))
    assert [rank.returncode for rank in ranks] == [0, 0], "\n".join(
        rank.stderr[-4000:] for rank in ranks
    )
