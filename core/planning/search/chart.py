"""Draws the trade-off between speed for one user and throughput for one GPU, as text and as an SVG."""

import math
from collections.abc import Iterator, Mapping, Sequence

from core.planning.search.search import Point

Frontiers = Mapping[str, Sequence[Point]]

_ACROSS, _UP = "tokens a second for one user", "output tokens a second for one GPU"
_COLUMNS, _ROWS, _MARKS = 48, 12, "*o+x#"
_WIDTH, _HEIGHT, _LEFT, _TOP, _RIGHT, _BOTTOM = 720, 440, 70, 40, 600, 385
_FONT = 'font-family="sans-serif" font-size="13"'
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00")


def as_text(frontiers: Frontiers) -> Iterator[str]:
    """Yield the lines of the chart in ASCII. Where two marks fall together, the earlier GPU's is shown."""
    across, up = (ticks[-1] for ticks in _axes(frontiers))
    grid = [[" "] * (_COLUMNS + 1) for _ in range(_ROWS + 1)]
    for mark, points in reversed(list(zip(_MARKS, frontiers.values(), strict=False))):
        for x, y in points:
            grid[round(y / up * _ROWS)][round(x / across * _COLUMNS)] = mark
    yield f"  {_UP}"
    for row in range(_ROWS, -1, -1):
        label = _label(up * row / _ROWS) if row % (_ROWS // 2) == 0 else ""
        yield f"  {label:>8} |{''.join(grid[row])}".rstrip()
    yield f"{'+':>12}{'-' * (_COLUMNS + 1)}"
    yield f"{0:>13}{_label(across / 2):>{_COLUMNS // 2}}{_label(across):>{_COLUMNS // 2}}"
    yield f"{_ACROSS:>{_COLUMNS + 13}}"
    yield "  " + "   ".join(f"{mark} {gpu}" for mark, gpu in zip(_MARKS, frontiers, strict=False))


def as_svg(frontiers: Frontiers) -> str:
    """Return the chart as an SVG document."""
    across, up = _axes(frontiers)

    def x_of(value: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * value / across[-1], 1)

    def y_of(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * value / up[-1], 1)

    def text(x: float, y: float, words: str, anchor: str, colour: str = "#222") -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{words}</text>'

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" {_FONT}>',
        f"<title>Estimated {_UP}, against {_ACROSS}</title>",
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>',
        text(_LEFT, _TOP - 16, f"Estimated {_UP}", "start"),
        text(_RIGHT, _BOTTOM + 40, _ACROSS, "end"),
    ]
    for tick in across:
        parts.append(f'<path d="M{x_of(tick)} {_TOP}V{_BOTTOM}" stroke="#ddd"/>')
        parts.append(text(x_of(tick), _BOTTOM + 18, _label(tick), "middle"))
    for tick in up:
        parts.append(f'<path d="M{_LEFT} {y_of(tick)}H{_RIGHT}" stroke="#ddd"/>')
        parts.append(text(_LEFT - 8, y_of(tick) + 4, _label(tick), "end"))
    for index, (colour, (gpu, points)) in enumerate(zip(_COLOURS, frontiers.items(), strict=False)):
        path = " ".join(f"{x_of(x)},{y_of(y)}" for x, y in points)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts += [f'<circle cx="{x_of(x)}" cy="{y_of(y)}" r="2.5" fill="{colour}"/>' for x, y in points]
        parts.append(text(_RIGHT + 16, _TOP + 12 + 20 * index, gpu, "start", colour))
    return "\n".join([*parts, "</svg>\n"])


def _axes(frontiers: Frontiers) -> tuple[list[float], list[float]]:
    points = [point for each in frontiers.values() for point in each]
    return _ticks(max(x for x, _ in points)), _ticks(max(y for _, y in points))


def _ticks(largest: float) -> list[float]:
    """Return round numbers from 0 to at least `largest`, in at most six steps."""
    power = 10.0 ** math.floor(math.log10(largest / 6))
    step = next(power * each for each in (1, 2, 5, 10) if 6 * power * each >= largest)
    return [step * index for index in range(math.ceil(largest / step) + 1)]


def _label(value: float) -> str:
    return f"{value:,g}"
