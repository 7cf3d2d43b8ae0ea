"""What importing the package costs, needs, and says when something is missing."""

import ast
import graphlib
import shutil
import sys

import pytest
import torch
from expecttest import assert_expected_inline
from samples import ROOT, run_python

from fused_ops import _library

# A module may import from its own layer and from those before it.
LAYERS = [
    ["triton_ops", "fused_ops._subclasses"],
    ["fused_ops._checks", "fused_ops._library", "fused_ops._pyg", "fused_ops._torch"],
    ["fused_ops.graph"],
    ["fused_ops.ops"],
    ["fused_ops.compiler", "fused_ops.pyg", "fused_ops.reference"],
    ["fused_ops.replay"],
    ["fused_ops.explaining", "fused_ops.unpatching"],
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
                ("torch_geometric", ("fused_ops.pyg", "fused_ops._pyg")),
                ("triton.", "triton_ops"),
                ("torch._", "fused_ops._torch"),
            ):
                assert not name.startswith(package) or module.startswith(owner), (module, name)


def test_no_modules_import_each_other_in_a_circle():
    paths = [*ROOT.glob("fused_ops/**/*.py"), *ROOT.glob("triton_ops/*.py")]
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in paths}
    modules = {name.removesuffix(".__init__"): path for name, path in modules.items()}
    needs = {
        module: {name if name in modules else name.rpartition(".")[0] for name in imports(path)}
        - {module}
        for module, path in modules.items()
    }
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) > len(modules)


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


@pytest.fixture
def check_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    return lambda: _library.check_gpu.__wrapped__(0)


def test_a_gpu_that_we_cannot_use_is_named(check_gpu, monkeypatch):
    assert check_gpu() is None
    monkeypatch.setitem(sys.modules, "triton", None)
    reasons = [check_gpu().reason]
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    reasons.append(check_gpu().reason)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert_expected_inline(
        "\n".join([*reasons, check_gpu().reason]),
        """\
fused_ops needs triton for CUDA tensors: `pip install 'triton>=3.6'`.
fused_ops needs a GPU of compute capability 8.0, as Triton does, not 7.5
fused_ops has no kernels for ROCm""",
    )


def test_a_module_that_hides_ours_is_named(check_gpu, monkeypatch, tmp_path):
    (tmp_path / "triton_ops.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "triton_ops", raising=False)
    assert f"which {tmp_path}/triton_ops.py hides" in check_gpu().reason


def test_a_torch_too_new_for_pyg_says_what_to_install():
    code = "import torch, fused_ops; vars(torch.jit).pop('script', 0); fused_ops.DataLoader([])"
    assert run_python(code, check=False).stderr.endswith("`pip install 'torch<2.16'`.\n")
