"""Draws the ratios in performance.md's first table, so that the two cannot disagree."""

import math
from collections.abc import Iterator
from html import escape

_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9")  # Okabe and Ito's, for colour-blind readers.
_LEFT, _TOP, _WIDTH, _BAR, _GAP = 290, 62, 440, 14, 16

Ratios = dict[str, dict[str, float]]


def read_ratios(page: str) -> Ratios:
    """By checkpoint and workload."""
    table = page[page.index("| Checkpoint |") :].split("\n\n")[0]
    header, _, *rows = ([cell.strip(" *") for cell in line.split("|")[1:-1]] for line in table.splitlines())
    ratios, checkpoint = {}, ""
    for row in rows:
        checkpoint = row[0] or checkpoint
        if row[1] == "ratio":
            ratios[checkpoint] = {name: float(cell) for name, cell in zip(header[2:], row[2:], strict=True) if cell}
    return ratios


def draw(ratios: Ratios) -> Iterator[str]:
    colours = dict(zip(next(iter(ratios.values())), _COLOURS, strict=True))
    most = math.ceil(max(ratio for each in ratios.values() for ratio in each.values()))
    bottom, unit = _TOP + sum(len(each) * _BAR + _GAP for each in ratios.values()), _WIDTH / most
    size = f'width="{_LEFT + _WIDTH + 40}" height="{bottom + 26}"'
    yield f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="#222">'
    yield f'<rect {size} fill="white"/>'
    yield _text(_LEFT, 20, "Throughput of core over SGLang's", 'font-size="14" font-weight="bold"')
    for index, (workload, colour) in enumerate(colours.items()):
        yield _bar(_LEFT + 85 * index, 32, _BAR - 2, colour) + _text(_LEFT + 85 * index + _BAR + 2, 42, workload)
    for tick in range(most + 1):
        x, colour = _LEFT + tick * unit, "#222" if tick == 1 else "#ddd"
        yield f'<path d="M{x:.0f} {_TOP - 6}V{bottom}" stroke="{colour}"/>'
        yield _text(x, bottom + 16, "SGLang" if tick == 1 else f"{tick} x", 'text-anchor="middle"')
    y = _TOP
    for checkpoint, workloads in ratios.items():
        yield _text(_LEFT - 10, y + len(workloads) * _BAR / 2 + 3, checkpoint, 'text-anchor="end"')
        for workload, ratio in workloads.items():
            end = _LEFT + ratio * unit
            yield _bar(_LEFT, y, end - _LEFT, colours[workload]) + _text(end + 4, y + 10, f"{ratio:.2f}")
            y += _BAR
        y += _GAP
    yield "</svg>"


def _bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{_BAR - 2}" fill="{colour}"/>'


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(text)}</text>'
