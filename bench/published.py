"""The cases whose figures are published. They are few, so that all are refreshed in minutes."""

from typing import NamedTuple


class Selection(NamedTuple):
    only: str = ""  # a regular expression for the names of the cases
    copies: int = 1  # of the script, which share out cases that are slow to compile


ON_A_GPU = {
    "as_written": Selection(copies=2),
    "captured": Selection("epoch"),
    "step_time": Selection(),
    "model": Selection("torchbench inference"),
    "patched": Selection(),
    "layers": Selection(),
    "attention": Selection("mid|GitHub", copies=3),
    "loader": Selection("batches|packing"),
    "aggregate": Selection("torchbench|molecules|mid|skewed|GitHub", copies=5),
    "gine": Selection(copies=3),
    "gin_layer": Selection(" 64$"),
    "reductions": Selection(),
    "col_sum": Selection("^(4096 512|65536 1024 fp32|16777216 3 |3800 64 )", copies=2),
    "batch_norm": Selection(),
    "lookup": Selection(),
    "compiler": Selection("GINE? mid inference|GIN mid training|torchbench", copies=4),
    "host": Selection(),
}
ON_ONE_THREAD = {
    "as_written": Selection("paper"),
    "captured": Selection("paper"),
    "model": Selection("torchbench inference"),
    "attention": Selection("Cora"),
    "aggregate": Selection("torchbench|molecules|GitHub|Squirrel|width (3|300)$", copies=3),
    "gine": Selection("torchbench"),
    "gin_layer": Selection("^64$"),
    "reductions": Selection(),
    "col_sum": Selection("^(4096 512|65536 1024 bf16|960 64 |3800 300 )"),
    "batch_norm": Selection("molecules"),
    "lookup": Selection(),
    "compiler": Selection("GINE? torchbench inference"),
}
ON_ALL_THREADS = {
    "model": Selection("torchbench inference"),
    "layers": Selection(),
    "attention": Selection("GitHub"),
    "aggregate": Selection("torchbench|GitHub|mid", copies=2),
    "gine": Selection("torchbench"),
    "col_sum": Selection("^(4096 512|65536 1024 bf16)"),
}
SUBJECTS = list(ON_A_GPU)
