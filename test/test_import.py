"""What importing the package costs, needs, and says when something is missing."""

import ast
import shutil

import pytest
from samples import ROOT, run_python

# A module may import from its own layer and from those before it.
LAYERS = [
    ["triton_ops"],
    ["fused_ops._checks", "fused_ops._library", "fused_ops._torch"],
    ["fused_ops.graph"],
    ["fused_ops.ops"],
    ["fused_ops.compiler", "fused_ops.pyg", "fused_ops.reference"],
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def layer_of(name):
    return next((n for n, layer in enumerate(LAYERS) if name.startswith(tuple(layer))), None)


def test_imports_run_one_way():
    paths = [*ROOT.glob("fused_ops/**/*.py"), *ROOT.glob("triton_ops/*.py")]
    paths.remove(ROOT / "fused_ops/__init__.py")
    for path in paths:
        module = ".".join(path.relative_to(ROOT).parts)
        for name in imports(path):
            assert (layer_of(name) or 0) <= layer_of(module), (module, name)
            for package, owner in (
                ("torch_geometric", "fused_ops.pyg"),
                ("triton.", "triton_ops"),
                ("torch._", "fused_ops._torch"),
            ):
                assert not name.startswith(package) or module.startswith(owner), (module, name)


def test_import_loads_nothing_heavy():
    run_python(
        """
        import sys, torch
        before = set(sys.modules)
        import fused_ops
        assert not torch.cuda.is_initialized()
        fused_ops.gin_aggregate(torch.ones(2, 2), torch.tensor([[0], [1]]))
        heavy = "triton", "torch_geometric", "sympy", "torch._dynamo", "torch.distributed.tensor"
        loaded = [it for it in set(sys.modules) - before if it.startswith(heavy)]
        assert not loaded, loaded
        """
    )


@pytest.mark.parametrize(
    ("library", "setup", "message"),
    [
        (None, "", "is missing. Build it again with `pip install"),
        ("not a library" * 99, "", "invalid ELF header. Build it again with `pip install"),
        (None, "torch.__version__ = '2.9.1'", "needs torch 2.11 or later, found 2.9.1. Upgrade"),
    ],
    ids=["missing", "damaged", "old torch"],
)
def test_a_broken_installation_says_how_to_mend_it(tmp_path, library, setup, message):
    copy = tmp_path / "fused_ops"
    shutil.copytree(ROOT / "fused_ops", copy, ignore=shutil.ignore_patterns("*.so"))
    if library:
        (copy / "_C.abi3.so").write_text(library)
    done = run_python(f"import torch\n{setup}\nimport fused_ops", check=False, cwd=tmp_path)
    assert done.stderr.splitlines()[-1].startswith("ImportError")
    assert message in done.stderr
