"""Draw the README's chart from the table in docs/performance.md, where the figures stand."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"^\| ([^|]+) \|.*\| \*\*([\d.]+)\*\* \|", re.MULTILINE)
LEFT, UNIT, STEP, TOP = 190, 76, 28, 34


def main() -> None:
    gains = ROW.findall((DOCS / "performance.md").read_text(encoding="utf-8"))
    bottom, parts = TOP + STEP * len(gains), ['<text x="12" y="20">Times as fast as TRL at its best setting</text>']
    for place, (work, gain) in enumerate(gains):
        y, width = TOP + STEP * place, round(UNIT * float(gain))
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 16}" text-anchor="end">{work}</text>',
            f'<rect x="{LEFT}" y="{y + 2}" width="{width}" height="19" rx="2" fill="#3d7edb"/>',
            f'<text x="{LEFT + width + 6}" y="{y + 16}" font-weight="bold">{gain}</text>',
        ]
    parts.append(f'<path d="M{LEFT + UNIT} {TOP - 2}V{bottom}" stroke="#1c2128" stroke-dasharray="3"/>')
    parts.append(f'<text x="{LEFT + UNIT}" y="{bottom + 15}" text-anchor="middle">TRL</text>')
    frame = f'<svg xmlns="http://www.w3.org/2000/svg" width="650" height="{bottom + 24}" style="font:13px sans-serif">'
    lines = [frame, '<rect width="100%" height="100%" rx="6" fill="#fff"/>', *parts, "</svg>\n"]
    (DOCS / "images").mkdir(exist_ok=True)
    (DOCS / "images" / "speed.svg").write_text("\n".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main()
