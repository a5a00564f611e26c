"""`python -m bench.chart` draws docs/serving.svg from the serving table in docs/performance.md."""

import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
COLOURS = {"rowcall": "#1f6feb", "mosec": "#8b949e", "Triton's Python backend": "#d29922"}
ROW = re.compile(r"^\| (\w+): [^|]+\| \d+ \| ([\d,]+) \| ([\d,]+) \| ([\d,]+) \|", re.MULTILINE)
LEFT, WIDTH, BAR, TOP = 70, 480, 16, 60


def drawn():
    rows = ROW.findall((DOCS / "performance.md").read_text())
    parts = [
        '<text x="10" y="20" font-weight="bold">Requests a second, each workload to its own scale</text>'
    ]
    for number, (name, colour) in enumerate(COLOURS.items()):
        x = LEFT + 90 * number
        parts.append(f'<rect x="{x}" y="32" width="12" height="12" fill="{colour}"/>')
        parts.append(f'<text x="{x + 17}" y="42">{name}</text>')
    for number, (workload, *cells) in enumerate(rows):
        rates, top = [int(cell.replace(",", "")) for cell in cells], TOP + 4 * BAR * number
        parts.append(f'<text x="10" y="{top + 1.75 * BAR}">{workload}</text>')
        for place, (rate, colour) in enumerate(zip(rates, COLOURS.values(), strict=True)):
            y, length = top + BAR * place, round(WIDTH * rate / max(rates))
            parts.append(f'<rect x="{LEFT}" y="{y}" width="{length}" height="{BAR - 2}" fill="{colour}"/>')
            parts.append(f'<text x="{LEFT + length + 5}" y="{y + BAR - 5}">{rate:,}</text>')
    size = f'width="{LEFT + WIDTH + 60}" height="{TOP + 4 * BAR * len(rows)}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "serving.svg").write_text(drawn())
