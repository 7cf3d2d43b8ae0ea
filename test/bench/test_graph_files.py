"""The .npz files that the demo reads: each gives the clean file's graphs, or names its fault."""

import numpy as np
import pytest
import torch
from samples import ROOT

SIZES = np.array([3, 4, 2, 5, 3, 4])
BATCH, FIRST = np.arange(6).repeat(SIZES), SIZES.cumsum() - SIZES
LOCAL = np.hstack([[np.arange(size - 1), np.arange(1, size)] for size in SIZES])  # paths
EDGES, LABELS, Y = LOCAL + FIRST.repeat(SIZES - 1), np.arange(21) % 3, np.array([0, 1, 1, 0, 1, 0])
X = np.arange(42.0).reshape(21, 2)
CLEAN = {"edge_index": EDGES, "num_nodes": 21, "batch": BATCH, "y": Y, "node_label": LABELS, "x": X}
MIXED = (np.arange(21) - FIRST[BATCH]).argsort(kind="stable")  # every graph's first node, and so on


@pytest.fixture
def saved(monkeypatch, tmp_path):
    """Saves the clean file with some arrays replaced, and without those that are None."""
    monkeypatch.syspath_prepend(ROOT / "bench")

    def save(**changes):
        arrays = {name: array for name, array in (CLEAN | changes).items() if array is not None}
        np.savez(tmp_path / "a.npz", **arrays)
        return tmp_path / "a.npz"

    return save


SAME = {
    "clean": {},
    "no num_nodes": {"num_nodes": None},
    "strings and objects": {"smiles": ["C"] * 6, "notes": np.array([{}, None])},
    "a column of labels": {"y": Y[:, None].astype(float)},
    "one-hot labels": {"y": np.eye(2)[Y], "node_label": np.eye(5)[LABELS]},
    "named classes": {"y": np.array(["no", "yes"])[Y], "node_label": np.array([*"CNO"])[LABELS]},
    "signed classes": {"y": 2 * Y - 1, "node_label": LABELS[:, None] + 7},
    "rows of edges": {"edge_index": EDGES.T},
    "float edges": {"edge_index": EDGES.astype(">f4"), "batch": BATCH.astype(float)},
    "unsigned": {"edge_index": EDGES.astype(np.uint64), "batch": BATCH.astype(np.uint16)},
    "from 1": {"edge_index": EDGES + 1, "batch": BATCH[:, None] + 1},
    "counts": {"batch": None, "num_nodes": SIZES, "num_edges": SIZES - 1},
    "edges of each graph": {"edge_index": LOCAL, "num_edges": SIZES - 1},
    "the same from 1": {"edge_index": LOCAL.T + 1, "num_edges": SIZES - 1},
    "unsorted": {name: CLEAN[name][MIXED] for name in ("batch", "x", "node_label")}
    | {"edge_index": MIXED.argsort()[EDGES]},
}


@pytest.mark.parametrize("name", SAME)
def test_an_ordinary_file_gives_the_clean_files_graphs(saved, name):
    import demo
    from classifier import load_graphs

    graphs, labelled = load_graphs(str(path := saved(**SAME[name])))
    assert labelled
    assert [graph.num_nodes for graph in graphs] == SIZES.tolist()
    x, edges, y = ([graph[key] for graph in graphs] for key in ("x", "edge_index", "y"))
    assert torch.cat(x).tolist() == np.hstack([X, np.eye(3)[LABELS]]).tolist()
    assert (torch.cat(edges, 1).tolist(), torch.cat(y).tolist()) == (LOCAL.tolist(), Y.tolist())
    assert [tensor.tolist() for tensor in demo.load(path)] == [X.tolist(), EDGES.tolist()]


def test_features_alone_and_no_features(saved):
    from classifier import load_graphs

    graphs, labelled = load_graphs(str(saved(node_label=None)))
    assert (graphs[1].x.tolist(), labelled) == (X[3:7].tolist(), True)
    graphs, labelled = load_graphs(str(saved(node_label=None, x=None)))
    assert (graphs[0].x.tolist(), labelled) == ([[1, 0], [0, 1], [0, 1]], False)  # in-degrees


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": Y + 0.25}, "y holds 0.25, but it must hold classes, not regression targets"),
        ({"y": np.arange(6) * 10}, "y has 6 values for 6 graphs"),
        ({"y": Y * 0}, "y has 1 values"),
        ({"y": np.where(Y, 1, np.nan)}, "y is NaN or infinite in 3 places"),
        ({"y": np.ones((6, 2))}, "y has 2 columns, which are not one-hot"),
        ({"y": LABELS}, "y has 21 labels, but there are 6 graphs"),
        ({"y": None}, "no array named y"),
        ({"batch": None}, "no array named batch"),
        ({"batch": BATCH * 2}, "batch must number the graphs from 0 or 1"),
        ({"x": X[1:]}, "21 by num_nodes, 21 by batch, 20 by x"),
        ({"x": X.astype(str)}, "x must hold real numbers"),
        ({"x": X[:, :, None]}, "x must have the shape"),
        ({"node_label": X[:, 0] / 4}, "node_label holds 0.5"),
        ({"edge_index": None}, "no array named edge_index"),
        ({"edge_index": EDGES / 2}, "edge_index holds 0.5"),
        ({"edge_index": EDGES[0]}, r"shape \[2, E\] or \[E, 2\], not \(15,\)"),
        ({"edge_index": EDGES * 2}, r"edge_index\[0, 8\] is 22, for 21 nodes"),
        ({"edge_index": [[0, 0, 19], [1, 9, 20]]}, "edge 1 joins nodes of two graphs"),
        ({"edge_index": LOCAL}, "each graph apart; add num_edges"),
        ({"edge_index": LOCAL, "num_edges": SIZES}, "6 counts, which add up to 15"),
        ({"edge_index": np.array([EDGES, None], object)}, "cannot read edge_index"),
    ],
)
def test_a_set_that_is_wrong_or_ambiguous(saved, changes, message):
    from classifier import load_graphs

    with pytest.raises(SystemExit, match=message):
        load_graphs(str(saved(**changes)))


def test_one_graph(saved, tmp_path):
    import demo

    bare = dict.fromkeys(CLEAN)
    for arrays in ({"edge_index": EDGES.T}, {"edge_index": EDGES + 1.0, "num_nodes": [21]}):
        x, edges = demo.load(saved(**bare | arrays))
        assert (len(x), edges.tolist()) == (21, EDGES.tolist())
    with pytest.raises(SystemExit, match="may count from 0 or 1; add num_nodes"):
        demo.load(saved(**bare | {"edge_index": EDGES + 1}))
    with pytest.raises(SystemExit, match=r"edge_index\[1, 0\] is 5, for 2 nodes"):
        demo.load(saved(**bare | {"edge_index": [[0], [5]], "num_nodes": 2}))
    np.save(tmp_path / "b.npy", EDGES)
    for name in ("absent.npz", "b.npy"):
        with pytest.raises(SystemExit, match="cannot read"):
            demo.load(tmp_path / name)
