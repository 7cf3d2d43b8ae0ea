"""The cases whose figures are published. They are few, since compiling peers is slow."""

from typing import NamedTuple


class Selection(NamedTuple):
    only: str = ""  # a regular expression for the names of the cases
    copies: int = 1  # of the script, which share out cases that are slow to compile


ON_A_GPU = {
    "as_written": Selection("128|32"),
    "captured": Selection("(128|32) epoch"),
    "step_time": Selection(),
    "model": Selection("torchbench inference"),
    "patched": Selection("GIN|SAGE|paper"),
    "layers": Selection("SAGE"),
    "attention": Selection("mid|GitHub", copies=3),
    "loader": Selection("batches"),
    "aggregate": Selection("torchbench|molecules|mid|GitHub"),
    "gine": Selection(),
    "gin_layer": Selection("(torchbench|skewed) 64"),
    "reductions": Selection(),
    "col_sum": Selection("^(4096 512|65536 1024 fp32|16777216 3 )"),
    "batch_norm": Selection("molecules|wide"),
    "lookup": Selection(),
    "compiler": Selection("GINE? mid inference|GIN mid training|torchbench", copies=2),
    "host": Selection("col_sum|Graph"),
}
ON_ONE_THREAD = {
    "as_written": Selection("paper"),
    "captured": Selection("paper"),
    "model": Selection("torchbench inference"),
    "attention": Selection("GAT.* Cora"),
    "aggregate": Selection("torchbench|Squirrel|width 3$"),
    "gine": Selection("torchbench"),
    "reductions": Selection(),
    "col_sum": Selection("^(4096 512 fp32|960 64 )"),
    "compiler": Selection("GINE torchbench inference"),
}
ON_ALL_THREADS = {
    "model": Selection("torchbench inference"),
    "layers": Selection("SAGE mean"),
    "attention": Selection("GAT.* GitHub"),
    "aggregate": Selection("torchbench|mid"),
    "gine": Selection("torchbench"),
    "col_sum": Selection("^4096 512"),
}
SUBJECTS = list(ON_A_GPU)
