"""Redraws docs/results/ and the README's headline figures from the JSON in bench/results/."""

import json
import re
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from published import SUBJECTS
from tables import RESULTS, Record, Row, as_markdown, fingerprint, speedup
from tabulate import tabulate

ROOT = RESULTS.parent.parent
PAGES = ROOT / "docs" / "results"
SHORT_NAMES = {
    "h100": "H100",
    "amx-1": "Xeon, 1 thread",
    "amx-16": "Xeon, 16 threads",
}
Machine = dict[str, Record]  # by script


class Headline(NamedTuple):
    label: str
    table: str
    case: str = ""  # a regular expression for the rows that count
    ours: str = "ours"


AS_WRITTEN, WRITTEN_FOR_US = "An epoch as written", "An epoch with a step written for us"
HEADLINES = [
    Headline("An epoch of the GIN paper's model: a script as written", AS_WRITTEN, "paper"),
    Headline("The same, with a step written for us", WRITTEN_FOR_US, "paper"),
    Headline("An epoch of an OGB-style model: a script as written", AS_WRITTEN, "bonded"),
    Headline("The same, with a step written for us", WRITTEN_FOR_US, "bonded.*32"),
    Headline("An epoch of GCN or GAT: a script as written", AS_WRITTEN, "GCN|GAT"),
    Headline("Eager training at small sizes, patched", "Patched training, eager"),
    Headline("TorchBench's GIN, patched", "GIN inference", "torchbench"),
    Headline("TorchBench's GIN, captured", "GIN inference", "torchbench", "ours, captured"),
    Headline("Training GraphSAGE on a large graph", "Other layers in training"),
    Headline("Training attention layers on a large graph", "Attention in training", "mid|GitHub"),
    Headline("`gin_aggregate`, sort included", "Aggregation from a raw edge_index"),
    Headline("`gin_aggregate` with a `Graph`", "Aggregation with a Graph"),
    Headline("`gine_aggregate`, forward and backward", "GINE"),
    Headline("`col_sum`", "Column sums"),
    Headline("`batch_norm` with a ReLU", "Batch norm and ReLU"),
    Headline("`lookup`", "Table lookups"),
]


def rows_of(machine: Machine, title: str) -> list[Row]:
    tables = (record["tables"].get(title) for record in machine.values())
    return [row for table in tables if table for row in table["rows"]]


def draw_step(name: str, rows: list[Row], hardware: str) -> None:
    figure = Figure((9, 3.4), layout="constrained")
    axes, labels = (
        figure.subplots(),
        [str(row["case"]["code"]).replace(", ", ",\n") for row in rows],
    )
    ends = [0.0] * len(rows)

    def milliseconds(part: str) -> list[float]:
        return [1e3 * row["results"].get(part, {"seconds": 0})["seconds"] for row in rows]

    for part in ("loader", "forward", "backward", "optimizer", "replay"):
        bars = axes.barh(labels, milliseconds(part), 0.6, ends, label=part)
        ends = [end + more for end, more in zip(ends, milliseconds(part), strict=True)]
    axes.bar_label(bars, [f"{end:.1f}" for end in ends], padding=4)
    axes.barh(labels, milliseconds("GPU busy"), 0.14, color="black", label="GPU busy")
    axes.set(xlabel="ms of the host", title=f"A step on 128 molecules: {hardware}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=6, frameon=False)
    figure.savefig(PAGES / f"{name}-step.png")


def write_page(name: str, machine: Machine) -> None:
    first = next(iter(machine.values()))
    code = source_of(first)
    parts = [
        f"# {first['hardware']}",
        f"`make bench` wrote this page, with torch {first['torch']} and the source whose "
        f"fingerprint is `{code}`. [Benchmarks](../benchmarks.md) explains the cases, the peers "
        "and the columns. A speed-up in bold is a case that we lose.",
    ]
    for subject, record in machine.items():
        for title, table in record["tables"].items():
            parts += [f"## {title}", f"{as_markdown(table)} From `bench/{subject}.py`."]
            if subject == "step_time":
                draw_step(name, table["rows"], first["hardware"])
                parts.append(f"![The same as a chart]({name}-step.png)")
    (PAGES / f"{name}.md").write_text("\n\n".join(parts) + "\n")


def write_headline(machines: dict[str, Machine]) -> None:
    def cell(machine: Machine, line: Headline) -> str:
        rows = [
            row for row in rows_of(machine, line.table) if re.search(line.case, str(row["case"]))
        ]
        ratios = [ratio for row in rows if (ratio := speedup(row, line.ours))]
        lowest = f" ({min(ratios):.2f})" if len(ratios) > 1 else ""
        return f"{statistics.geometric_mean(ratios):.2f}{lowest}" if ratios else ""

    links = [
        f"[{SHORT_NAMES.get(machine, machine)}](docs/results/{machine}.md)" for machine in machines
    ]
    lines = [
        [line.label, *(cell(machine, line) for machine in machines.values())] for line in HEADLINES
    ]
    table = tabulate(
        [line for line in lines if any(line[1:])], ["", *links], "github", disable_numparse=True
    )
    readme, between = ROOT / "README.md", r"(?s)(?<=<!-- headline -->\n).*(?=<!-- /headline -->)"
    readme.write_text(re.sub(between, lambda _: f"{table}\n", readme.read_text()))


def source_of(record: Record) -> str:
    """Returns the fingerprint of the code that a script's results are of."""
    return next(iter(record["tables"].values()))["rows"][0]["code"]


def read_machine(folder: Path) -> Machine:
    """Reads the results of one version of the code: this one, or else the commonest."""
    paths = (folder / f"{subject}.json" for subject in SUBJECTS)
    saved = {path.stem: json.loads(path.read_text()) for path in paths if path.exists()}
    sources = {subject: source_of(record) for subject, record in saved.items()}
    code = fingerprint() if fingerprint() in sources.values() else statistics.mode(sources.values())
    if older := [subject for subject in saved if sources[subject] != fingerprint()]:
        print(f"Not of this code on {folder.name}: {', '.join(older)}", file=sys.stderr)
    return {subject: record for subject, record in saved.items() if sources[subject] == code}


def main() -> None:
    # GPUs go first. A CPU's name ends in its number of threads.
    folders = sorted(RESULTS.glob("*/"), key=lambda folder: ("-" in folder.name, folder.name))
    machines = {folder.name: read_machine(folder) for folder in folders if any(folder.iterdir())}
    PAGES.mkdir(parents=True, exist_ok=True)
    for name, machine in machines.items():
        write_page(name, machine)
    write_headline(machines)


if __name__ == "__main__":
    main()
