"""`python -m bench.chart` draws docs/speed.svg from the first table in docs/performance.md."""

import math
import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
ROW = re.compile(r"^\| ([^|]+) \| [^|]+ \| ([^|:]+): [^|]+ \| ([\d.]+) \(", re.MULTILINE)
ONE, DOUBLING, LINE, TOP, WIDTH = 360, 60, 22, 44, 760  # pixels; the bars start where the two are level


def rows():
    return ROW.findall((DOCS / "performance.md").read_text().split("\n## ")[1])


def drawn():
    bottom = TOP + LINE * len(rows())
    title = "rowcall's speed over the strongest peer's, on 2 cores (log scale)"
    parts = [f'<text x="10" y="22" font-weight="bold">{title}</text>']
    for number, (workload, peer, ratio) in enumerate(rows()):
        y, end = TOP + LINE * number, ONE + round(DOUBLING * math.log2(float(ratio)))
        colour = "#1f6feb" if end >= ONE else "#d29922"
        name = f'{escape(workload)}<tspan fill="#57606a"> &#183; {escape(peer)}</tspan>'
        parts += [
            f'<text x="10" y="{y + 12}">{name}</text>',
            f'<rect x="{min(ONE, end)}" y="{y}" width="{abs(end - ONE)}" height="16" fill="{colour}"/>',
            f'<text x="{max(ONE, end) + 6}" y="{y + 12}">{ratio}&#215;</text>',
        ]
    parts.append(f'<path d="M{ONE} {TOP - 6}V{bottom}" stroke="#57606a"/>')
    size = f'width="{WIDTH}" height="{bottom + 8}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(drawn())
