"""The plan as an SVG: stages from top to bottom, and a line for each tensor."""

from xml.etree.ElementTree import Element, SubElement, tostring

from rowcall.splitting.report import SplitReport
from rowcall.text import printable

_MARGIN, _LINE, _BOX, _LANE = 16, 22, 50, 14  # pixels
_LETTER = 7.9  # the width of one, in the 13-pixel monospace font
_INK, _FAINT, _FILL, _WIRE = "#1c2430", "#5b6676", "#e8f0fb", "#2f6fc4"


def draw(report: SplitReport) -> bytes:
    """A tensor is written under the stage that makes it, and a line runs to each stage that reads it."""
    heights: dict[str, float] = {}  # of the label that was written last for each tensor
    wires: dict[tuple[str, float], list[float]] = {}
    boxes: list[float] = []
    labels: list[tuple[float, str, str]] = []
    y = _MARGIN
    for stage in (None, *report.stages):
        if stage is not None:
            boxes.append(y := y + 8)
            for place, name in enumerate(stage.inputs, 1):
                wires.setdefault((name, heights[name]), []).append(y + _BOX * place / (len(stage.inputs) + 1))
            y += _BOX + 4
        for name in report.inputs if stage is None else stage.outputs:
            role = "input " if stage is None else "output " if name in report.outputs else ""
            heights[name] = y + _LINE / 2
            labels.append((heights[name], role + printable(name), report.tensors[name]))
            y += _LINE

    # A line takes the first lane that is free from its start.
    lanes: list[float] = []
    routes = []
    for (_, start), ends in sorted(wires.items(), key=lambda wire: wire[0][1]):
        lane = next((lane for lane, busy in enumerate(lanes) if busy < start), len(lanes))
        lanes[lane : lane + 1] = [ends[-1]]
        routes.append((lane, start, ends))

    titles = [f"{stage.name} on {printable(stage.device)}" for stage in report.stages]
    texts = [*titles, *map(report.figures, report.stages), *(f"{a}  {b}" for _, a, b in labels)]
    left, width = _MARGIN + _LANE * (len(lanes) + 1), round(_LETTER * max(map(len, texts))) + 24
    size = {"width": left + width + _MARGIN, "height": y + _MARGIN}
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox="0 0 {width} {height}".format(**size))
    svg.attrib |= _attributes(**size, font_family="monospace", font_size=13, fill=_INK)
    _add(svg, "title").text = f"A model in {len(report.stages)} stages"
    _add(svg, "rect", **size, fill="white")
    for stage, title, top in zip(report.stages, titles, boxes, strict=True):
        _add(svg, "rect", x=left, y=top, width=width, height=_BOX, rx=6, fill=_FILL, stroke=_WIRE)
        _add(svg, "text", x=left + 12, y=top + 21, font_weight="bold").text = title
        _add(svg, "text", x=left + 12, y=top + 39, fill=_FAINT).text = report.figures(stage)
    for middle, name, facts in labels:
        label = _add(svg, "text", x=left + 12, y=middle + 4)
        label.text = name
        _add(label, "tspan", dx=2 * _LETTER, fill=_FAINT).text = facts
    for lane, start, ends in routes:
        x = left - _LANE * (lane + 1) - 4
        path = f"M{left + 6} {start}H{x}V{ends[-1]}" + "".join(f"M{x} {end}H{left - 6}" for end in ends)
        _add(svg, "path", d=path, fill="none", stroke=_WIRE)
        _add(svg, "path", d="".join(f"M{left} {end}l-7 -3.5v7z" for end in ends), fill=_WIRE)
    return bytes(tostring(svg, encoding="utf-8"))


def _add(parent: Element, tag: str, **attributes: object) -> Element:
    return SubElement(parent, tag, _attributes(**attributes))


def _attributes(**attributes: object) -> dict[str, str]:
    return {name.replace("_", "-"): str(value) for name, value in attributes.items()}
