"""A drawing as text or as a PNG. Both are made locally, with the nodes in rows from the start down."""

from collections.abc import Sequence
from io import BytesIO
from math import atan2, cos, sin
from typing import Any, TypeAlias

from treadle.errors import import_extra

Edge: TypeAlias = tuple[str, str, str | None, bool]
Point: TypeAlias = tuple[float, float]

_ROW, _GAP, _HALF_HEIGHT, _BEND = 110, 40, 18, 70


def _rows(nodes: Sequence[str], edges: Sequence[Edge]) -> list[list[str]]:
    """Each node is one row below the first that leads to it. The last node, the end, has a row of its own."""
    rows, left = [[nodes[0]]], dict.fromkeys(nodes[1:-1])
    while left:
        reached = {target for source, target, *_ in edges if source in rows[-1]}
        rows.append([name for name in left if name in reached] or [next(iter(left))])
        for name in rows[-1]:
            del left[name]
    return [*rows, [nodes[-1]]]


def as_text(nodes: Sequence[str], edges: Sequence[Edge]) -> str:
    """A box for each node, with its edges under it. Conditional ones are dotted."""
    lines = []
    for name in (name for row in _rows(nodes, edges) for name in row):
        rule = f"+{'-' * (len(_printable(name)) + 2)}+"
        lines += [rule, f"| {_printable(name)} |", rule]
        for source, target, label, is_conditional in edges:
            if source == name:
                note = f" ({_printable(label)})" if label else ""
                lines.append(f"  {'+..>' if is_conditional else '+-->'} {_printable(target)}{note}")
    return "\n".join(lines)


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)


def as_png(nodes: Sequence[str], edges: Sequence[Edge], background: str) -> bytes:
    images, pens, fonts = (import_extra(f"PIL.Image{part}", "draw") for part in ("", "Draw", "Font"))
    font, rows = fonts.load_default(15), _rows(nodes, edges)
    halves = {name: font.getlength(_printable(name)) / 2 + 14 for name in nodes}
    spans = [sum(2 * halves[name] + _GAP for name in row) for row in rows]
    width, centres = max(spans) + 4 * _BEND, dict[str, Point]()
    for depth, (row, span) in enumerate(zip(rows, spans, strict=True)):
        x = (width - span) / 2
        for name in row:
            centres[name] = x + halves[name] + _GAP / 2, (depth + 0.5) * _ROW
            x += 2 * halves[name] + _GAP
    image = images.new(
        "RGBA", (int(width), len(rows) * _ROW), (0, 0, 0, 0) if background == "transparent" else background
    )
    pen = pens.Draw(image)

    def is_outside(point: Point, name: str) -> bool:
        return (
            abs(point[0] - centres[name][0]) > halves[name] or abs(point[1] - centres[name][1]) > _HALF_HEIGHT
        )

    for source, target, label, is_conditional in edges:
        curve = _curve(centres[source], centres[target], halves[source])
        points = [point for point in curve if is_outside(point, source) and is_outside(point, target)]
        _arrow(pen, points, is_conditional)
        pen.text(
            points[len(points) // 2],
            _printable(label or ""),
            "black",
            font,
            "mm",
            stroke_width=3,
            stroke_fill="white",
        )
    for name, (x, y) in centres.items():
        box = x - halves[name], y - _HALF_HEIGHT, x + halves[name], y + _HALF_HEIGHT
        pen.rounded_rectangle(box, 8, "#eef1f6", "#44506b", 2)
        pen.text((x, y), _printable(name), "black", font, "mm")
    image.save(out := BytesIO(), "PNG")
    return out.getvalue()


def _curve(start: Point, end: Point, half_width: float) -> list[Point]:
    """An edge to the next row is straight. Any other bends, to pass the nodes and the edges between."""
    (x0, y0), (x3, y3) = start, end
    if start == end:
        x1, y1, x2, y2 = x0 + half_width + _BEND, y0 - _BEND, x0 + half_width + _BEND, y0 + _BEND
    else:
        aside = 0 if y3 - y0 in (0, _ROW) else (half_width + _BEND) * (1 if y3 < y0 else -1)
        above = 0 if y0 != y3 else _BEND * (1 if x3 < x0 else -1)
        x1, y1, x2, y2 = x0 + aside, y0 + above, x3 + aside, y3 + above

    def at(t: float, a: float, b: float, c: float, d: float) -> float:
        return (1 - t) ** 3 * a + 3 * (1 - t) * t * ((1 - t) * b + t * c) + t**3 * d

    return [(at(n / 120, x0, x1, x2, x3), at(n / 120, y0, y1, y2, y3)) for n in range(121)]


def _arrow(pen: Any, points: list[Point], is_dotted: bool) -> None:
    for place in range(0, len(points) - 1, 6):
        pen.line(points[place : place + (4 if is_dotted else 7)], "#44506b", 2)
    (x0, y0), (x, y) = points[-3], points[-1]
    angle = atan2(y - y0, x - x0)
    pen.polygon(
        [(x, y), *((x - 11 * cos(angle + t), y - 11 * sin(angle + t)) for t in (-0.4, 0.4))], "#44506b"
    )
