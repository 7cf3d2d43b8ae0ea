"""Redraws docs/results/ and the README's headline figures from the JSON in bench/results/."""

import json
import re
import statistics
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter
from run_all import SUBJECTS
from tables import RESULTS, as_markdown, speedup
from tabulate import tabulate

ROOT = RESULTS.parent.parent
PAGES = ROOT / "docs" / "results"
# A table's title, and what the README calls it.
HEADLINES = {
    "GIN inference": "Patched GIN, inference",
    "GIN training": "Patched GIN, training",
    "Aggregation from a raw edge_index": "Aggregation, sort included",
    "Aggregation with a Graph": "Aggregation with a Graph",
    "GINE": "GINE, forward and backward",
    "Column sums": "Column sums",
    "Other layers in training": "Patched GraphSAGE and GCN, training",
    "A training step on NCI1": "Patched step on molecules",
    "Batch norm and ReLU": "Batch norm and ReLU",
    "Table lookups": "Table lookups",
    "A batch of 128": "The loader",
}
Machine = dict[str, Any]  # each script's record


def rows_of(machine: Machine, title: str) -> list[dict[str, Any]]:
    tables = (record["tables"].get(title) for record in machine.values())
    return [row for table in tables if table for row in table["rows"]]


def speedups(machine: Machine, title: str) -> list[float]:
    return [ratio for row in rows_of(machine, title) if (ratio := speedup(row))]


def hardware(machine: Machine) -> str:
    return next(iter(machine.values()))["hardware"]


def draw_column_sums(name: str, machine: Machine) -> None:
    rows = rows_of(machine, "Column sums")
    most = max(row["case"].get("threads", 0) for row in rows)
    rows = [row for row in rows if row["case"].get("threads", 0) == most]
    rates = {
        contender: [row["bytes"] / row["results"][contender]["seconds"] / 1e9 for row in rows]
        for contender in rows[0]["results"]
    }
    figure = Figure((10, 4.4), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(rates.keys() - {"limit"})
    if limits := rates.pop("limit", None):
        edges = [place - 0.5 for place in range(len(rows) + 1)]
        axes.stairs(limits, edges, baseline=None, color="black", label="one flat read")
    else:
        axes.axhline(max(map(max, rates.values())), color="black", label="fastest read seen")
    for number, (contender, values) in enumerate(rates.items()):
        places = [place - 0.4 + (number + 0.5) * width for place in range(len(rows))]
        axes.bar(places, values, width, label="fused_ops" if contender == "ours" else contender)
    labels = [
        f"{row['case']['shape']}\n{row['case']['dtype']}".replace(" ", "\n", 1) for row in rows
    ]
    axes.set_xticks(range(len(rows)), labels, fontsize=8)
    threads = f", {most} threads" if most else ""
    axes.set(ylabel="GB/s", title=f"Column sums: {hardware(machine)}{threads}")
    figure.legend(loc="outside lower center", ncols=6, frameon=False)
    figure.savefig(PAGES / f"{name}-col_sum.png")


def draw_speedups(machines: dict[str, Machine]) -> None:
    figure = Figure((9, 6.5), layout="constrained")
    axes = figure.subplots()
    for number, machine in enumerate(machines.values()):
        offset = 0.7 * ((number + 0.5) / len(machines) - 0.5)
        points = [
            (ratio, place + offset)
            for place, title in enumerate(HEADLINES)
            for ratio in speedups(machine, title)
        ]
        ratios, places = [it[0] for it in points], [it[1] for it in points]
        axes.scatter(ratios, places, 26, alpha=0.65, linewidths=0, label=hardware(machine))
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    ticks = [0.5, 1, 2, 5, 10, 20, 50]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_yticks(range(len(HEADLINES)), HEADLINES.values())
    axes.set(xlabel="Speed-up over the fastest peer; a dot for each case")
    axes.invert_yaxis()
    axes.grid(axis="x", alpha=0.3)
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=9)
    figure.savefig(PAGES / "speedups.png")


def write_page(name: str, machine: Machine) -> None:
    parts = [
        f"# {hardware(machine)}",
        "`make bench` writes this page. [Benchmarks](../benchmarks.md) explains the cases, the "
        "peers and the columns. A speed-up in bold is a case that we lose.",
    ]
    for subject, record in machine.items():
        for title, table in record["tables"].items():
            source = f"From `bench/{subject}.py`, with torch {record['torch']}."
            parts += [f"## {title}", f"{as_markdown(table)} {source}"]
            if title == "Column sums":
                draw_column_sums(name, machine)
                parts.append(f"![GB/s of each contender on each shape]({name}-col_sum.png)")
    (PAGES / f"{name}.md").write_text("\n\n".join(parts) + "\n")


def write_headline(machines: dict[str, Machine]) -> None:
    def cell(ratios: list[float]) -> str:
        return f"{statistics.geometric_mean(ratios):.2f} ({min(ratios):.2f})" if ratios else ""

    links = [f"[{hardware(it)}](docs/results/{name}.md)" for name, it in machines.items()]
    lines = [
        [label, *(cell(speedups(machine, title)) for machine in machines.values())]
        for title, label in HEADLINES.items()
    ]
    table, readme = tabulate(lines, ["", *links], "github"), ROOT / "README.md"
    between = r"(?s)(?<=<!-- headline -->\n).*(?=<!-- /headline -->)"
    readme.write_text(re.sub(between, lambda _: f"{table}\n", readme.read_text()))


def main() -> None:
    machines = {
        folder.name: {
            subject: json.loads(path.read_text())
            for subject in SUBJECTS
            if (path := folder / f"{subject}.json").exists()
        }
        for folder in sorted(RESULTS.glob("*/"))
    }
    PAGES.mkdir(parents=True, exist_ok=True)
    for name, machine in machines.items():
        write_page(name, machine)
    draw_speedups(machines)
    write_headline(machines)


if __name__ == "__main__":
    main()
