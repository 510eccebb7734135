#!/usr/bin/env python3
"""Draw each workload's speed-up on its fastest peer, from what bench/run printed.

bench/run > times.txt
bench/chart.py times.txt > docs/performance.svg
"""

from __future__ import annotations

import argparse
import math
import statistics
from dataclasses import dataclass
from html import escape
from pathlib import Path

PEERS = {
    "eager": "PyTorch eager",
    "inductor": "AOTInductor",
    "autotuned": "AOTInductor",
    "ort": "ONNX Runtime",
    "openvino": "OpenVINO",
    "xla": "XLA",
}
WIDTH, LEFT, RIGHT, TOP, ROW_HEIGHT = 760, 170, 150, 56, 20
AHEAD, BEHIND, INK, FAINT = "#2f6fde", "#d1495b", "#24292f", "#6e7781"


@dataclass
class Row:
    workload: str
    peer: str
    speedup: float


def read_rows(text: str) -> list[Row]:
    """The rows of the table that have a speed-up, the greatest first."""
    columns: list[str] = []
    rows = []
    for cells in map(str.split, text.splitlines()):
        if cells[:1] == ["microseconds"]:
            columns = cells
        named = dict(zip(columns, cells, strict=False))
        if len(cells) - len(columns) in (0, 1) and named.get("speed-up", "").endswith("x"):
            times = {peer: float(named[peer]) for peer in PEERS if named.get(peer, "-") != "-"}
            rows.append(Row(cells[0], PEERS[min(times, key=times.__getitem__)], float(named["speed-up"][:-1])))
    return sorted(rows, key=lambda row: -row.speedup)


def label(x: float, y: float, content: str, anchor: str = "start", colour: str = INK, size: int = 12) -> str:
    style = f'text-anchor="{anchor}" fill="{colour}" font-size="{size}"'
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(content)}</text>'


def draw(rows: list[Row]) -> str:
    """Bars that start at 1x on a logarithmic axis, so that twice as fast and half as fast are equally long."""
    low = min(0, math.floor(math.log2(rows[-1].speedup)))
    high = max(1, math.ceil(math.log2(rows[0].speedup)))
    bottom = TOP + ROW_HEIGHT * len(rows)

    def place(speedup: float) -> float:
        return LEFT + (WIDTH - LEFT - RIGHT) * (math.log2(speedup) - low) / (high - low)

    mean = statistics.geometric_mean(row.speedup for row in rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 30}" font-family="sans-serif">',
        '<rect width="100%" height="100%" fill="white"/>',
        label(LEFT, 22, "Speed-up on the fastest peer", size=16),
        label(LEFT, 42, f"Geometric mean {mean:.2f}x over {len(rows)} workloads", colour=FAINT),
    ]
    for tick in (2.0**power for power in range(low, high + 1)):
        parts.append(f'<path d="M{place(tick):.1f} {TOP}V{bottom}" stroke="{INK if tick == 1 else "#d8dee4"}"/>')
        parts.append(label(place(tick), bottom + 16, f"{tick:g}x", "middle", FAINT))
    for index, row in enumerate(rows):
        y = TOP + ROW_HEIGHT * index
        start, end = sorted((place(1), place(row.speedup)))
        colour = AHEAD if row.speedup >= 1 else BEHIND
        parts.append(f'<rect x="{start:.1f}" y="{y + 3}" width="{end - start:.1f}" height="14" fill="{colour}"/>')
        parts.append(label(LEFT - 8, y + 14, row.workload, "end"))
        parts.append(label(end + 6, y + 14, f"{row.speedup:.2f}x"))
        parts.append(label(end + 50, y + 14, row.peer, colour=FAINT))
    return "\n".join([*parts, "</svg>"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("times", type=Path)
    rows = read_rows(parser.parse_args().times.read_text())
    if not rows:
        parser.error("the file has no row with a speed-up")
    print(draw(rows))


if __name__ == "__main__":
    main()
