"""Hands PyG's functions the sizes that their callers leave out.

`scatter(x, index)` takes its size from `int(index.max()) + 1`, and an `int` cannot be symbolic. So
the dry run fills in the argument as the function is entered, as a debugger would. It also notes
what a few results are known to be, where the calls that made them do not show it.
"""

import inspect
import types
from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor, nn

from fused_ops import _pyg
from fused_ops._torch import capturing
from fused_ops.replay.observe.lines import module_of
from fused_ops.replay.observe.sizes import is_symbolic, stop
from fused_ops.replay.observe.tracer import Tracer
from fused_ops.replay.trace import Dim, Formula, Guard, Value, tensors_in

Variables = Mapping[str, object]
# For each function, the tensor of indices, and the argument that defaults to its largest plus 1.
_SIZED_BY_INDICES = {
    _pyg.SCATTER: ("index", "dim_size"),
    _pyg.AGGREGATION: ("index", "dim_size"),
    _pyg.MAYBE_NUM_NODES: ("edge_index", "num_nodes"),
    _pyg.TO_DENSE_BATCH: ("batch", "batch_size"),
    _pyg.TO_DENSE_ADJ: ("batch", "batch_size"),
}
_TOPK, _HEURISTIC = "nn.pool.select.topk.topk", "backend.use_segment_matmul_heuristic"
_PASS_THE_SIZE = "pass it as `size`, `dim_size`, `batch_size` or `num_nodes`"
_LEAST_RATIO = 1e-3  # whose product with 1 is not rounded to 0, even in float16


def fill_in(tracer: Tracer, frame: types.FrameType) -> None:
    """Sets the omitted sizes of a function that is about to run, if they can be measured."""
    if (name := _name_in_pyg(frame)) == _TOPK:
        tracer.entered_with = dict(frame.f_locals)
    elif name == _HEURISTIC:
        _guard_the_choice_of_kernel(tracer, frame)
    if name not in _SIZED_BY_INDICES:
        return
    (indices, size), given = _SIZED_BY_INDICES[name], dict(frame.f_locals)
    if type(index := given[indices]) is not Tensor or given.get("ptr") is not None:
        return
    with capturing.no_function_modes():
        if index.dtype not in (torch.int32, torch.int64) or not index.numel():
            return
        value, found = tracer.value_of(index), {}
        if given[size] is None:
            if (largest := tracer.recipes.largest(value)) is None:
                stop("PyG waits for the largest index, to learn a size", _PASS_THE_SIZE)
            actual = int(index.max()) + 1
            length = tracer.shapes.dims.size_after(largest, actual)
            found[size] = tracer.sizes.symbolic(length, actual)
        recipe = tracer.recipes.of(value)
        is_dense = name in (_pyg.TO_DENSE_BATCH, _pyg.TO_DENSE_ADJ)
        if is_dense and given["max_num_nodes"] is None and recipe is not None:
            actual = _largest_graph(index) or stop("`batch` is not in order", "sort the nodes")
            dim = tracer.shapes.dims.measured(_measure(recipe), actual)
            found["max_num_nodes"] = tracer.sizes.symbolic(dim, actual)
    frame.f_locals.update(found)


def note_result(tracer: Tracer, frame: types.FrameType, result: object) -> None:
    """Notes what is known of the result of a function of PyG's, whatever the data."""
    if (note := _RESULTS.get(_name_in_pyg(frame))) is not None and result is not None:
        with capturing.no_function_modes():
            note(tracer, frame.f_locals, [*map(tracer.value_of, tensors_in(result))])


def _note_offsets(tracer: Tracer, given: Variables, results: list[Value]) -> None:
    """Notes the recipe of PyG's `cumsum`, which writes its result in two parts."""
    (counts,) = map(tracer.value_of, tensors_in(given["x"]))
    recipe = tracer.recipes.of(counts)
    if recipe is not None and len(counts.shape) == 1 and counts.dtype is torch.int64:
        tracer.recipes.add_given(results[0], Formula(_offsets, (recipe,)))


def _note_dense_batch(tracer: Tracer, given: Variables, results: list[Value]) -> None:
    """Notes that the mask picks every node, unless a graph was cut short."""
    for batch in map(tracer.value_of, tensors_in(given["batch"])):
        (nodes,), width = batch.shape, results[1].shape[1]
        measure = tracer.trace.measured.get(width) if isinstance(width, Dim) else None
        if isinstance(nodes, Dim) and repr(measure) == repr(_measure(tracer.recipes.of(batch))):
            tracer.shapes.dims.note_count(results[1], nodes)


def _note_pooled_batch(tracer: Tracer, given: Variables, results: list[Value]) -> None:
    """Notes that pooling by a ratio keeps a node of every graph, and so the number of graphs."""
    if isinstance(pool := given["self"], nn.Module) and _keeps_every_graph(pool):
        (batch,) = map(tracer.value_of, tensors_in(given["batch"]))
        tracer.recipes.add_same_entries(results[-3], batch)


def _note_best_nodes(tracer: Tracer, given: Variables, results: list[Value]) -> None:
    """Notes the same for a script's own pooling layer, which takes `batch[topk(...)]`."""
    if _is_a_ratio(given) and type(batch := tracer.entered_with["batch"]) is Tensor:
        tracer.recipes.add_cover(results[0], tracer.value_of(batch))


_RESULTS = {
    "utils.functions.cumsum": _note_offsets,
    _pyg.TO_DENSE_BATCH: _note_dense_batch,
    _TOPK: _note_best_nodes,
    "nn.pool.topk_pool.forward": _note_pooled_batch,
    "nn.pool.sag_pool.forward": _note_pooled_batch,
}


def _keeps_every_graph(pool: nn.Module) -> bool:
    select, connect = pool.get_submodule("select"), pool.get_submodule("connect")
    if (type(select).__name__, type(connect).__name__) != ("SelectTopK", "FilterEdges"):
        return False
    return _is_a_ratio(vars(select))


def _is_a_ratio(options: Variables) -> bool:
    ratio = options["ratio"]
    is_plain = isinstance(ratio, (int, float)) and not is_symbolic(ratio)
    return options["min_score"] is None and is_plain and cast("float", ratio) >= _LEAST_RATIO


def _guard_the_choice_of_kernel(tracer: Tracer, frame: types.FrameType) -> None:
    """Guards what `RGCNConv` chooses, in place of the number of edges that it has just read."""
    if frame.f_back is None or _name_in_pyg(frame.f_back) != "nn.conv.rgcn_conv.forward":
        return
    if (key := tracer.last_read) is not None:
        read, choose = tracer.trace.data_guards.pop(key), frame.f_globals[frame.f_code.co_name]
        sizes = {name: frame.f_locals[name] for name in inspect.signature(choose).parameters}
        formula = Formula(choose, (*(sizes | {"max_segment_size": read.formula}).values(),))
        with capturing.no_function_modes():
            tracer.trace.add_data_guard(Guard(formula, choose(**sizes), read.line))


def _name_in_pyg(frame: types.FrameType) -> str:
    package, _, module = module_of(frame).partition(".")
    return f"{module}.{frame.f_code.co_name}" if package == "torch_geometric" else ""


def _offsets(counts: Tensor) -> Tensor:
    return nn.functional.pad(counts.cumsum(0), (1, 0))


def _measure(batch: object) -> Formula:
    return Formula(_largest_graph, (batch,))


def _largest_graph(batch: Tensor) -> int:
    """Returns the most nodes in a graph, or 0, which nothing replays, if they are out of order."""
    ids, sizes = batch.unique_consecutive(return_counts=True)
    return int(sizes.max() * (ids[1:] > ids[:-1]).all())
