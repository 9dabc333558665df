"""Writes the headline rows of docs/performance.md and their chart. A row that was not run stays."""

import html
import math
import re
from pathlib import Path
from statistics import median

from results import Work, machine, number

MARK = "<!-- make bench writes what lies between these marks -->"

# A row's words, the work that it shows, and the peer beside it.
ROWS = [
    ("From an exception to the last exit", "exception to.*torchrun", "stock"),
    ("From a mismatch to the named culprit", "From a mismatch", "stock"),
    ("`unhang status` of 1,024 ranks", "Status of 1024", "py-spy"),
    ("A failure's notice to 1,024 ranks", "A notice reaches 1024 ranks on loopback", None),
    ("The guard's `step`, from C", "Guard: step", None),
    ("A small DDP step under the guard", "a small DDP training step", "stock"),
    ("The C queue, one thread to one", "C queue, 1 to 1, 16 slots", "moodycamel"),
    ("The C++ ordered map, 2 workers", r"C\+\+ ordered map, 1 us items, 2 workers", "oneTBB"),
    ("Python's `Pool.map`", "Pool.map$", "ThreadPoolExecutor"),
    ("Stopping in mid-epoch", "Stop in mid-epoch", "DataLoader"),
    ("The loader's own cost, 2 threads", "Loader: cost per batch, 2 workers$", "DataLoader"),
    ("Loading JPEG files, 2 threads", "Loader: .*JPEG files, 2 workers$", "DataLoader"),
]


def cells(work: Work, peer: str | None) -> list[str]:
    unit = work.unit.replace("us", "µs").replace("/item", " an item").replace("/", " a ")
    ours = f"{number(work.ours)} {unit}"
    if peer is None:
        return [ours, "", ""]
    theirs = next(row for name, row in work.subjects.items() if name.startswith(peer))
    if theirs.get("cut_off"):
        return [ours, f"{peer} hangs", ""]
    figure = median(theirs["values"])
    return [ours, f"{peer}: {number(figure)}", f"{figure / work.ours:,.2f}x"]


def chart(bars: list[tuple[str, float]]) -> str:
    """How much faster than the peer, on a log scale."""
    origin, decade, height = 300, 190, 22 * len(bars) + 56
    shapes = ['<text x="10" y="18" font-weight="bold">Times as fast as the peer</text>']
    for power in range(3):
        x = origin + decade * power
        shapes.append(f'<path d="M{x} 26V{height - 22}" stroke="#ccc"/>')
        shapes.append(f'<text x="{x}" y="{height - 8}" text-anchor="middle">{10**power}x</text>')
    for index, (name, ratio) in enumerate(bars):
        y, length = 32 + 22 * index, decade * math.log10(ratio)
        colour = "#2b6cb0" if ratio >= 1 else "#c05621"
        shapes.append(f'<text x="10" y="{y + 12}">{html.escape(name)}</text>')
        shapes.append(f'<path d="M{origin} {y}h{length:.0f}v15H{origin}z" fill="{colour}"/>')
        shapes.append(
            f'<text x="{origin + max(length, 0) + 5:.0f}" y="{y + 12}">{number(ratio)}x</text>'
        )
    frame = f'width="760" height="{height}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {frame} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([head, f'<rect {frame} fill="white"/>', *shapes, "</svg>\n"])


def publish(works: list[Work], docs: Path) -> None:
    page = docs / "performance.md"
    before, old, after = page.read_text().split(MARK)
    lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in old.splitlines()]
    kept = {line[0]: line[1:] for line in lines if line}
    rows = []
    for words, name, peer in ROWS:
        work = next((work for work in works if re.match(name, work.name)), None)
        rows.append([words, *(cells(work, peer) if work else kept[words])])
    head = [["Work", "unhang", "The peer, in the same unit", "Times as fast"], ["---"] * 4]
    table = "\n".join(f"| {' | '.join(row)} |" for row in head + rows)
    page.write_text(f"{before}{MARK}\n{table}\n\n{machine()}\n{MARK}{after}")
    bars = [
        (row[0].replace("`", ""), float(row[3][:-1].replace(",", ""))) for row in rows if row[3]
    ]
    (docs / "performance.svg").write_text(chart(bars))
