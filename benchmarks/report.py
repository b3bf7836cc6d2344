"""Write the results into docs/benchmarks.md, and draw the README's chart, docs/benchmark.png."""

import argparse
import re
from pathlib import Path
from typing import Any

from benchmarks import results
from benchmarks.harness import ROOT, Result

START, END = "<!-- results start -->", "<!-- results end -->"
#: Groups that are not named here come between these and the long table of shapes.
FIRST = ("peers", "clicks", "columns", "large")


def tables(records: dict[str, Any]) -> str:
    def order(key: str) -> tuple[Any, ...]:
        group = key.partition(":")[0]
        rank = FIRST.index(group) if group in FIRST else len(FIRST) + (group == "shapes")
        return rank, group, "capped" in key, records[key].get("place", 0)

    groups: dict[str, list[str]] = {}
    for key in sorted(records, key=order):
        groups.setdefault(key.partition(":")[0], []).append(key)
    machines = dict.fromkeys(r["machine"] for r in records.values() if "machine" in r)
    lines = [f"Measured on {machine}\n" for machine in machines]
    for group, keys in groups.items():
        title = next((records[key]["title"] for key in keys if "title" in records[key]), group)
        lines += [f"### {title}\n", f"`python -m benchmarks {group}`\n"]
        rows = [results.HEADINGS, ("---", "---:", "---:", "---", "---:", "---", "---")]
        rows += [cells for key in keys for cells in results.rows(key, records[key])]
        width = len(rows[0]) if any(cells[-1] for cells in rows[2:]) else -2  # no targets
        for cells in rows:
            shown = [re.sub(r"^(missed|failed)$", r"**\1**", cell) for cell in cells[:width]]
            lines.append(f"| {' | '.join(cell.replace('|', '/') for cell in shown)} |")
        lines.append("")
    return "\n".join(lines)


def write_page(page: Path, text: str) -> None:
    """Replace what stands between the markers. A page without them gets them at its end."""
    before, _, rest = (page.read_text() if page.exists() else "# Benchmarks\n\n").partition(START)
    page.write_text(f"{before}{START}\n\n{text}\n{END}{rest.partition(END)[2] or chr(10)}")


def draw(file: Path, peers: list[Result], machine: str) -> None:
    from matplotlib.figure import Figure

    ours = {f"rowdeal, {result.what}": result.ours for result in peers}
    bars = ours | {result.against.replace("`", ""): result.baseline for result in peers}
    names = sorted(bars, key=bars.__getitem__)
    figure = Figure(figsize=(9, 1.1 + 0.33 * len(bars)), dpi=150, layout="constrained")
    axes = figure.subplots()
    colours = ["#1f6fd6" if name in ours else "#b4bcc6" for name in names]
    drawn = axes.barh(names, [bars[name] / 1e6 for name in names], 0.7, color=colours)
    axes.bar_label(drawn, [results.digits(bars[name] / 1e6) for name in names], padding=4)
    for label in axes.get_yticklabels():
        label.set_fontweight("bold" if label.get_text() in ours else "normal")
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.tick_params(length=0, labelbottom=False)
    axes.margins(x=0.08, y=0.02)
    figure.suptitle("Shuffled batches into PyTorch, million rows a second", fontweight="bold")
    setting = f"10 M rows of 21 columns, batches of 4,096; {machine.partition(', ')[0]}"
    figure.supxlabel(setting, fontsize=9, color="#555555")
    figure.savefig(file)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("--json", type=Path, default=results.default_file(), metavar="FILE")
    parser.add_argument("--docs", type=Path, default=ROOT / "docs", metavar="FOLDER")
    options = parser.parse_args()
    records = results.load(options.json)
    if not records:
        parser.error(f"{options.json} holds no results: run python -m benchmarks first")
    if options.docs.resolve() == ROOT / "docs" and any(r["scale"] != 1 for r in records.values()):
        parser.error(f"{options.json} holds results at another scale: choose a folder with --docs")
    options.docs.mkdir(parents=True, exist_ok=True)
    write_page(options.docs / "benchmarks.md", tables(records))
    peers = [r for key, r in records.items() if key.startswith("peers:") and r["results"]]
    if peers:
        found = [Result(**fields) for record in peers for fields in record["results"]]
        draw(options.docs / "benchmark.png", found, peers[0]["machine"])


if __name__ == "__main__":
    main()
