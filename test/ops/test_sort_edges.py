import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import edge_lists, one_of, random_edges, threads

pytestmark = pytest.mark.kernel
sort_edges = torch.ops.fused_ops.sort_edges


def expected_csr(edges, num_rows, transposed, with_ids):
    cols, rows = edges.flip(0) if transposed else edges
    rows, ids = rows.sort(stable=True)
    rowptr = torch.searchsorted(rows.contiguous(), torch.arange(num_rows + 1).to(rows))
    return torch.cat([rowptr, rows[::64], cols[ids], ids if with_ids else ids[:0]]).int()


@given(st.data(), one_of(300, 0, 1, 5, 70000, interpreted_up_to=300), st.booleans(), st.booleans())
def test_is_a_stable_sort(device, data, num_rows, transposed, with_ids):
    edges = data.draw(edge_lists(*((num_rows, 11) if transposed else (11, num_rows)), device))
    csr = sort_edges(edges, num_rows, 11, transposed, with_ids, False)
    assert torch.equal(csr, expected_csr(edges, num_rows, transposed, with_ids))

    in_order = edges[:, edges[int(not transposed)].argsort()]
    csr = sort_edges(in_order, num_rows, 11, transposed, with_ids, True)
    assert torch.equal(csr, expected_csr(in_order, num_rows, transposed, with_ids))


# A GPU's tiles, and the rows that it sorts in one pass, change at powers of two.
@pytest.mark.parametrize(
    ("num_rows", "num_edges"),
    [
        (700, 9000),
        (2**14, 512),
        (2**14 + 1, 600),
        (129, 2**14),
        *(
            pytest.param(*sizes, marks=pytest.mark.big)
            for sizes in [(2**15, 2**16 - 1), (2**16, 2**16), (2**16 + 1, 300_000), (128, 2**20)]
        ),
    ],
)
def test_several_tiles_and_passes(device, num_rows, num_edges):
    edges = random_edges(9, num_rows, num_edges, device)
    edges[1, :3], edges[1, 3:6] = num_rows - 1, 0
    csr = sort_edges(edges, num_rows, 9, False, True, False)
    assert torch.equal(csr, expected_csr(edges, num_rows, False, True))


@pytest.mark.big
@pytest.mark.parametrize("num_rows", [1, 100, 50_000, 9_000_000])
@pytest.mark.parametrize("skew", [1, 8, 1000])
@pytest.mark.parametrize("with_ids", [False, True])
def test_large_graphs_on_any_threads(device, num_rows, skew, with_ids):
    edges = (torch.rand(2, 600_001, device=device).double() ** skew * num_rows).long()
    expected = expected_csr(edges, num_rows, False, with_ids)
    in_order = edges[:, edges[1].argsort(stable=True)]
    for count in (1, 2, 5):
        with threads(count):
            assert torch.equal(sort_edges(edges, num_rows, num_rows, 0, with_ids, 0), expected)
            adopted = sort_edges(in_order, num_rows, num_rows, 0, 0, 1)
            assert torch.equal(adopted, expected[: len(adopted)])


@pytest.mark.big
@pytest.mark.parametrize(("num_edges", "count"), [(200_000, 1), (600_000, 1), (200_000, 5)])
def test_edges_that_another_thread_refills_still_give_a_sound_csr(num_edges, count):
    nodes, done = 10_000, threading.Event()
    fillings = [random_edges(nodes, limit, num_edges) for limit in (nodes, 3, 300)]
    edges = fillings[0].clone()

    def refill():
        while not done.is_set():
            for filling in fillings:
                edges.numpy()[:] = filling.numpy()

    writer = threading.Thread(target=refill)
    writer.start()
    try:
        with threads(count):
            for _ in range(8):
                csr = sort_edges(edges, nodes, nodes, False, True, False)
                assert csr[: nodes + 1].diff().min() >= 0
                assert csr[-num_edges:].bincount(minlength=num_edges).eq(1).all()
            snapshot, csr = torch.ops.fused_ops.snapshot_edges(edges, nodes, nodes, True, False)
    finally:
        done.set()
        writer.join()
    assert torch.equal(csr, expected_csr(snapshot, nodes, False, True))
