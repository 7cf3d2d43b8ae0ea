"""Saving and laying out the tables that the harness records."""

import fcntl
import functools
import hashlib
import json
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import TextIO, TypedDict

from tabulate import tabulate

RESULTS = Path(__file__).parent / "results"
Case = Mapping[str, object]  # the cells that begin a row


class Result(TypedDict, total=False):
    seconds: float
    spread: float
    error: float | None
    memory: int | None


class Label(TypedDict):
    name: str  # by which the case is selected
    place: int
    code: str  # a `fingerprint`


class Row(Label):
    case: Case
    results: dict[str, Result]
    notes: dict[str, str]


class Table(TypedDict):
    clock: str
    rows: list[Row]


class Record(TypedDict):
    """One script's file."""

    hardware: str
    torch: str
    tables: dict[str, Table]


@functools.cache
def fingerprint() -> str:
    """Returns a hash of the package's source, which tells what code a result is of."""
    root, digest = Path(__file__).parent.parent, hashlib.sha256()
    for pattern in ("fused_ops/**/*.py", "triton_ops/*.py", "csrc/**/*.cpp", "csrc/**/*.h"):
        for path in sorted(root.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:8]


def _read_tables(file: TextIO) -> dict[str, Table]:
    file.seek(0)
    return json.loads(file.read() or "{}").get("tables", {})


def measured(path: Path) -> set[str]:
    """Returns the cases that have a result for this very code."""
    if not path.exists():
        return set()
    with open(path) as file:
        fcntl.flock(file, fcntl.LOCK_SH)  # another script may be saving
        tables = _read_tables(file).values()
    return {
        row["name"] for table in tables for row in table["rows"] if row["code"] == fingerprint()
    }


def add_rows(path: Path, record: Record, name: str) -> None:
    """Replaces the rows of the case `name`, and drops those that other code gave.

    Figures keep four digits, and a row has a line.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        saved: dict[str, Table] = {}
        for title, table in _read_tables(file).items():
            rows = [row for row in table["rows"] if row["code"] == fingerprint()]
            if rows := [row for row in rows if row["name"] != name]:
                saved[title] = table | {"rows": rows}
        for title, table in record["tables"].items():
            rows = saved[title]["rows"] if title in saved else []
            rows += [row for row in table["rows"] if row["name"] == name]
            saved[title] = table | {"rows": sorted(rows, key=lambda row: row["place"])}
        text = json.dumps(record | {"tables": saved})
        rounded = json.loads(text, parse_float=lambda number: float(f"{float(number):.4g}"))
        file.truncate(0)
        file.write(json.dumps(rounded).replace('{"case"', '\n{"case"') + "\n")


def speedup(row: Row, ours: str = "ours") -> float | None:
    """Returns the fastest peer's time over ours."""
    times = {name: result["seconds"] for name, result in row["results"].items()}
    peers = [
        time for name, time in times.items() if name != "limit" and not name.startswith("ours")
    ]
    return min(peers) / times[ours] if peers and ours in times else None


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def as_markdown(table: Table) -> str:
    rows = table["rows"]
    fastest = min(result["seconds"] for row in rows for result in row["results"].values())
    unit, scale = ("µs", 1e6) if fastest < 1e-4 or table["clock"] == "device" else ("ms", 1e3)
    lines = []
    for row in rows:
        results, ratio = row["results"], speedup(row)
        line = {**row["case"]}
        line |= {name: figure(result["seconds"] * scale) for name, result in results.items()}
        if ratio is not None:
            line["speed-up"] = f"{ratio:.2f}" if ratio >= 0.995 else f"**{ratio:.2f}**"
        if "ours" in results:
            line["spread"] = f"{results['ours']['spread']:.0%}"
        lines.append(line | row["notes"])
    columns = list(dict.fromkeys(name for line in lines for name in line))
    columns.sort(key=lambda name: (name not in rows[0]["case"], name in rows[0]["notes"]))
    cells = [[line.get(name, "") for name in columns] for line in lines]
    text = tabulate(cells, columns, "github", disable_numparse=True)

    summary = f"{table['clock'].capitalize()} time in {unit}."
    if ratios := [ratio for row in rows if (ratio := speedup(row)) is not None]:
        mean = statistics.geometric_mean(ratios)
        summary += (
            f" Speed-up over the fastest peer: geometric mean {mean:.2f}, lowest {min(ratios):.2f}."
        )
    return f"{text}\n\n{summary}"
