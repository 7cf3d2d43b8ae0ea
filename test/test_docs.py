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


@pytest.mark.parametrize("name", [it for it in PAGES if "```python" in PAGES[it].read_text()])
def test_examples(name, tmp_path):
    printed, served = run_page(name, tmp_path)
    if name == "compiling.md":
        sums = [float(re.search(r"sum (\S+)", text)[1]) for text in (printed, served)]
        assert sums[1] == pytest.approx(sums[0], abs=0.011)
        linked = subprocess.check_output(["ldd", tmp_path / "serve", ROOT / "fused_ops/_C.abi3.so"])
        assert not re.search(rb"lib(torch_)?python", linked)


@pytest.mark.parametrize("script", ["graph_classifier.py", "molecule_model.py"])
def test_the_example_scripts_learn(script):
    printed = run_python("-W", "error:fused_ops", ROOT / "examples" / script).stdout
    assert float(re.findall(r"accuracy (\S+)", printed)[-1]) > 0.85
    assert re.search(r"replayed +7\d calls" if torch.cuda.is_available() else "80 calls", printed)


def test_links_lead_somewhere():
    pages = [*PAGES.values(), *ROOT.glob("docs/results/*.md")]
    links = [
        (page, to) for page in pages for to in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    ]
    assert links
    assert not [(page.name, to) for page, to in links if not (page.parent / to).exists()]
