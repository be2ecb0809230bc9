"""The parts of a report, as one HTML file that needs nothing else."""

import base64
import io
from collections.abc import Iterable, Sequence
from html import escape
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem;
  color: #1d2329; background: white; overflow-wrap: anywhere }
table { border-collapse: collapse; width: 100% }
td, th { text-align: left; vertical-align: top; padding: .25rem .8rem .25rem 0;
  border-bottom: 1px solid #dde1e5 }
th, td:not(:last-child) { white-space: nowrap }
td:not(:last-child) { width: 1% }
img { width: 100% } section { break-inside: avoid } p { margin: .3rem 0 }
.passed { color: #17692f } .failed { color: #b3261e; font-weight: bold }
"""


def whole(title: str, *parts: str) -> str:
    """A page of these parts, which are HTML already."""
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{escape(title)}</title><style>{_STYLE}</style>",
            *parts,
            "</html>",
        ]
    )


def paragraphs(lines: Iterable[str]) -> str:
    return "".join(f"<p>{escape(line)}</p>" for line in lines if line)


def table(titles: Sequence[str], rows: Iterable[Iterable[str]]) -> str:
    """The cells are HTML already."""
    head = "".join(f"<th>{escape(title)}</th>" for title in titles)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f"<table><tr>{head}</tr>{body}</table>"


def text_table(titles: Sequence[str], rows: Iterable[Iterable[str]]) -> str:
    return table(titles, (map(escape, row) for row in rows))


def image(figure: "Figure", description: str) -> str:
    """With the picture inside the page."""
    drawn = io.BytesIO()
    figure.savefig(drawn, format="png", dpi=100, metadata={"Software": None})
    source = f"data:image/png;base64,{base64.b64encode(drawn.getvalue()).decode()}"
    return f'<img src="{source}" alt="{escape(description)}">'
