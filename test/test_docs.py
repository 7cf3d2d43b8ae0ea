"""Runs the manual's examples.

On each page the `python` blocks run as one program, and then the `bash` blocks. A block whose
first line is a comment that names a file is saved as that file instead. Other blocks are not run.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from samples import ROOT, run_python

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def run_page(name, folder):
    scripts = {"python": "", "bash": ""}
    for language, code in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", PAGES[name].read_text()):
        if file := re.match(r"(?:#|//) (\w+\.\w+)\n", code):
            (folder / file[1]).write_text(code)
        elif language in scripts:
            scripts[language] += code
    assert any(scripts.values())
    printed = run_python(scripts["python"], cwd=folder).stdout
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    command = ["bash", "-ec", scripts["bash"]]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return printed, done.stdout


@pytest.mark.parametrize("name", [name for name in PAGES if "```python" in PAGES[name].read_text()])
@pytest.mark.slow
def test_examples(name, tmp_path):
    printed, served = run_page(name, tmp_path)
    if name == "compiling.md":
        sums = [float(re.search(r"sum (\S+)", text)[1]) for text in (printed, served)]
        assert sums[1] == pytest.approx(sums[0], abs=0.011)
        linked = subprocess.check_output(["ldd", tmp_path / "serve", ROOT / "fused_ops/_C.abi3.so"])
        assert not re.search(rb"lib(torch_)?python", linked)


SAVE_FOR_A_GPU = """
    import torch, fused_ops
    from torch.export import Dim
    from torch_geometric.nn import GIN

    stock = GIN(32, 32, num_layers=3).cuda().eval().requires_grad_(False)
    served = torch.ones(3, 32).cuda(), torch.tensor([[0, 1], [1, 2]]).cuda()
    print(f"sum {stock(*served).sum():.2f}")
    example = torch.randn(99, 32).cuda(), torch.randint(99, (2, 800)).cuda()
    shapes = {0: Dim("nodes")}, {1: Dim("edges")}
    program = torch.export.export(fused_ops.patch(stock), example, dynamic_shapes=shapes)
    assert "gin_layer" in str(program.graph)
    quick = {"aot_inductor.precompile_headers": False, "cpp.vec_isa_ok": True}
    torch._inductor.aoti_compile_and_package(
        program.run_decompositions(), package_path="gin.pt2", inductor_configs=quick
    )
    torch._inductor.aoti_load_package("gin.pt2")(*served)
    print(fused_ops.save_kernels("kernels"))
"""


@pytest.mark.cuda
@pytest.mark.slow
def test_the_server_runs_on_a_gpu_without_python(tmp_path):
    page = PAGES["compiling.md"].read_text()
    (tmp_path / "serve.cpp").write_text(re.search(r"(?s)```cpp\n(.*?)```", page)[1])
    build = ["bash", "-ec", re.search(r"(?ms)^c\+\+ .*?-ldl", page)[0]]
    with subprocess.Popen(build, cwd=tmp_path, env=os.environ | {"torch": torch.__path__[0]}):
        *_, expected, library = run_python(SAVE_FOR_A_GPU, cwd=tmp_path).stdout.splitlines()
    served = subprocess.check_output(["./serve", library, "gin.pt2"], cwd=tmp_path, text=True)
    assert float(served.split()[-1]) == pytest.approx(float(expected.split()[-1]), abs=0.011)
    linked = subprocess.check_output(["ldd", "serve", library], cwd=tmp_path)
    assert not re.search(rb"lib(torch_)?python", linked)


@pytest.mark.parametrize("script", ["graph_classifier.py", "molecule_model.py"])
def test_the_example_scripts_learn(script):
    printed = run_python("-W", "error:fused_ops", ROOT / "examples" / script).stdout
    assert float(re.findall(r"accuracy (\S+)", printed)[-1]) > 0.85
    path = r"replayed +backward, 7\d" if torch.cuda.is_available() else "eager +forward, 80"
    assert re.search(f"{path} calls", printed)


def test_links_lead_somewhere():
    pages = [*PAGES.values(), *ROOT.glob("docs/results/*.md")]
    links = [
        (page, to) for page in pages for to in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    ]
    assert links
    assert not [(page.name, to) for page, to in links if not (page.parent / to).exists()]
