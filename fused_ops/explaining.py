"""`explain`: reports what ran fused or replayed, and why the rest did not."""

from collections.abc import Callable, Iterator

from torch import nn

from fused_ops import pyg
from fused_ops.pyg.report import Finding, Report
from fused_ops.replay import CapturedFunction, models
from fused_ops.replay.interception import CALL, bypassed
from fused_ops.replay.replayer import Replayer
from fused_ops.replay.tally import Outcome, Tally

_STAGES, _PATHS = ("forward", "backward", "update"), ("replayed", "fused", "eager", "not called")


def explain(model: Callable[..., object], *inputs: object, **keywords: object) -> Report:
    """Runs `model`, and reports for each message-passing layer which code ran, and why.

    The model's buffers and attributes, and the random streams, are left as they were. For what is
    captured it also reports how the calls so far have gone, part by part. A captured function is
    not run, and nor is a captured model that is given no inputs.
    """
    function = getattr(model, "__func__", model)
    if isinstance(function, CapturedFunction):
        owner = getattr(function.__wrapped__, "__self__", None)
        return Report(_findings(function.replayer.name, function.replayer, owner, set()))
    findings: list[Finding] = []
    seen: set[Replayer] = set()
    for name, module in model.named_modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, models.Captured):
            findings += _findings(name or "(model)", models.replayer_of(module), module, seen)
    if findings and not (pyg.is_imported() and (inputs or keywords)):
        return Report(findings)
    token = bypassed.set(True)
    try:
        return Report([*pyg.explain(model, *inputs, **keywords), *findings])  # type: ignore[arg-type]
    finally:
        bypassed.reset(token)


def _findings(
    name: str, replayer: Replayer, owner: object, seen: set[Replayer]
) -> Iterator[Finding]:
    """Yields those of a replayer, and then those of its parts."""
    if replayer in seen:
        return
    seen.add(replayer)
    methods = {method: each for method, each in replayer.methods.items() if each.has_done_work}
    if replayer.tally or not methods:
        buckets = (bucket for variant in replayer.variants for bucket in variant.recordings)
        sizes = ", ".join(" x ".join(map(str, bucket)) for bucket in buckets if bucket)
        yield from _of_tally(name, replayer.tally, sizes and f"padded to {sizes}")
    for method, each in methods.items():
        yield from _findings(f"{name}.{method}", each, owner, seen)
    paths = (
        {id(part): path for path, part in owner.named_modules()}
        if isinstance(owner, nn.Module)
        else {}
    )
    for part in replayer.parts.modules.values():
        if part.replayer.calls:
            path = paths.get(id(part.owner))
            label = f"{name} > {part.name}" if path is None else f"{name} > {path or 'self'}"
            label += "" if part.method == CALL else f".{part.method}"
            yield from _findings(label, part.replayer, part.owner, seen)
    for stepped in replayer.parts.optimizers.values():
        if stepped.tally:
            yield from _of_tally(f"{name} > {type(stepped.optimizer).__name__}", stepped.tally, "")


def _of_tally(name: str, tally: Tally, padding: str) -> Iterator[Finding]:
    outcomes = sorted(tally, key=lambda each: (_STAGES.index(each.stage), _PATHS.index(each.path)))
    for outcome in outcomes or [Outcome("forward", "not called")]:
        stage, path, reason = outcome
        calls = tally[outcome]
        reason = padding if (stage, path) == ("forward", "replayed") else reason
        message = f"{stage}, {calls} call{'s' * (calls != 1)}"
        yield Finding(name, "capture", path, reason, "fused_ops.capture", message, stage, calls)
