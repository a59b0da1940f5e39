"""Turns the records of run.py into the tables of docs/benchmarks.md, and its plot.

python benchmarks/report.py RECORDS [--write]
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

DOCS = Path(__file__).parents[1] / "docs"
MIB = 2**20
Record = dict[str, Any]


def _grouped(path: Path) -> dict[str, list[Record]]:
    """A later measurement of a way replaces an earlier one."""
    groups: dict[str, dict[Any, Record]] = {}
    for record in map(json.loads, path.read_text("utf-8").splitlines()):
        key = record.get("way"), record.get("budget_mib"), record.get("compile")
        groups.setdefault(record["workload"], {})[key] = record
    return {name: list(records.values()) for name, records in groups.items()}


def _name(record: Record) -> str:
    if "budget_mib" not in record:
        return record["way"]
    return f"**snugfit, {record['budget_mib']:,} MiB{', compiled' * record['compile']}**"


def _parts(records: list[Record]) -> tuple[Record, list[Record]]:
    ways = [each for each in records if "seconds" in each]
    ways.sort(
        key=lambda each: (
            each.get("budget_mib", 0),
            each.get("compile"),
            each["way"] != "eager",
            -each["seconds"],
        )
    )
    return next(each for each in records if "floor_seconds" in each), ways


def _table(records: list[Record]) -> str:
    about, ways = _parts(records)
    floor = about["floor_seconds"]
    lines = [
        f"{about['card']}, torch {about['torch']}. The floor is {floor * 1e3:,.1f} ms.",
        "",
        "| Way | ms | speed | × floor | MiB | first call s | error | predicted ms | predicted MiB | capped |",
        "|---|--:|--:|--:|--:|--:|--:|--:|--:|---|",
    ]
    for way in ways:
        first = way.get("first_seconds", 0) + way.get("planning_seconds", 0)
        cells = [
            _name(way),
            f"{way['seconds'] * 1e3:,.1f}",
            f"{ways[0]['seconds'] / way['seconds']:.2f}×",
            f"{way['seconds'] / floor:.1f}",
            f"{way['peak_bytes'] / MIB:,.0f}",
            f"{first:.0f}" if first else "",
            f"{way['error']:.0e}" if way["error"] else "0",
        ]
        if "budget_mib" in way:
            cells += [f"{way['planned_seconds'] * 1e3:,.0f}", f"{way['planned_bytes'] / MIB:,.0f}"]
            cells.append("runs" if way["runs_capped"] else "out of memory")
        lines.append(f"| {' | '.join(cells)} |")
    lines += [f"\n{each['way']} did not run: {each['failure']}" for each in records if "failure" in each]
    return "\n".join(lines)


def _offload_table(records: list[Record]) -> str:
    lines = ["| Way | ms a step | speed | device GiB | host GiB | start-up s |", "|---|--:|--:|--:|--:|--:|"]
    for way in (records := sorted(records, key=lambda each: -each["seconds"])):
        speed, sizes = (
            records[0]["seconds"] / way["seconds"],
            (way["device_bytes"] / 2**30, way["host_bytes"] / 2**30),
        )
        figures = f"{way['seconds'] * 1e3:,.0f} | {speed:.2f}× | {sizes[0]:.2f} | {sizes[1]:.1f}"
        lines.append(f"| {way['way']} | {figures} | {way['start_seconds']:.0f} |")
    return "\n".join(lines)


def _plot(groups: dict[str, list[Record]], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullLocator

    figure = Figure(figsize=(10, 2.9 * -(-len(groups) // 2)), layout="constrained")
    for at, records in enumerate(groups.values()):
        (about, ways), axes = _parts(records), figure.add_subplot(-(-len(groups) // 2), 2, at + 1)
        for compile, style in ((False, "o-"), (True, "*")):
            own = [(w["budget_mib"], w["seconds"] * 1e3) for w in ways if w.get("compile") is compile]
            if own:
                axes.plot(
                    *zip(*own, strict=True),
                    style,
                    color="C0",
                    ms=5 + 6 * compile,
                    label="snugfit" + ", compiled" * compile,
                )
        peers = (each for each in ways if "budget_mib" not in each)
        for number, way in enumerate(sorted(peers, key=lambda each: (each["way"] != "eager", each["way"]))):
            point = way["peak_bytes"] / MIB, way["seconds"] * 1e3
            axes.plot(*point, "sD^vP"[number % 5], color=f"C{number + 1}", label=way["way"].replace("`", ""))
        axes.axhline(about["floor_seconds"] * 1e3, color="grey", linestyle=":", label="floor")
        axes.set(xscale="log", xlabel="budget, or a peer's peak, in MiB", ylabel="ms", ylim=(0, None))
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 3)), minor_locator=NullLocator())
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.set_title(about["title"], fontsize=10)
        axes.legend(fontsize=7, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def show(path: Path, write: bool) -> None:
    """With `write`, each table replaces what lies between its workload's two markers in the page."""
    groups, page = _grouped(path), (DOCS / "benchmarks.md").read_text("utf-8")
    for name, records in groups.items():
        print(table := (_offload_table if name == "offload" else _table)(records), end="\n\n")
        before, start, rest = page.partition(f"<!-- {name} -->\n")
        if not start:
            sys.exit(f"docs/benchmarks.md has no marker for {name}.")
        page = f"{before}{start}\n{table}\n\n{rest[rest.index('<!-- end -->') :]}"
    if write:
        (DOCS / "benchmarks.md").write_text(page, "utf-8")
        names = [name for name in re.findall(r"<!-- (\S+) -->", page) if name not in ("offload", "end")]
        if missing := [name for name in names if name not in groups]:
            print(f"The plot stays as it is, as it also needs {', '.join(missing)}.")
        else:
            _plot({name: groups[name] for name in names}, DOCS / "benchmarks.svg")


if __name__ == "__main__":
    show(Path(sys.argv[1]), "--write" in sys.argv)
