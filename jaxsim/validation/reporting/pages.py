"""A report as one HTML file that needs nothing else, and has no scripts."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

from jaxsim.validation.checks import CONSERVATION
from jaxsim.validation.reporting import figures
from jaxsim.validation.reporting.outcome import Outcome

_MOST_PLOTS = 120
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
_LEGEND = (
    "Z scores the mean, Y the variance and D the whole distribution. A correct simulator leaves "
    "their usual ranges now and then, so the verdict comes from p-values that allow for the number "
    "of tests. A deterministic case passes if every error is within its tolerance."
)


def page(outcomes: Sequence[Outcome], summary: str, setting: Mapping[str, Any]) -> str:
    passed = all(outcome.passed for outcome in outcomes)
    numbered = sorted(enumerate(outcomes), key=lambda pair: pair[1].passed)
    plotted = dict([pair for pair in numbered if pair[1].checks][:_MOST_PLOTS])
    rows = [
        (
            f'<a href="#case-{index}">{escape(each.name)}</a>'
            if index in plotted
            else escape(each.name),
            _marked(each.status, each.passed),
            escape(each.finding()),
        )
        for index, each in numbered
    ]
    facts = [
        (escape(name.replace("_", " ")), escape(str(value))) for name, value in setting.items()
    ]
    left_out = sum(bool(outcome.checks) for outcome in outcomes) - len(plotted)
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>jaxsim validation report</title><style>{_STYLE}</style>",
            f"<h1>Validation: {_marked('PASS' if passed else 'FAIL', passed)}</h1>",
            _paragraphs(summary.splitlines()),
            f"<h2>Cases</h2>{_paragraphs([_LEGEND])}{_table(('Case', 'Status', 'Finding'), rows)}",
            f"<h2>Setting</h2>{_table((), facts)}",
            "<h2>Evidence</h2>" * bool(plotted),
            _paragraphs([f"{left_out:,} more cases are not plotted."] * bool(left_out)),
            *(_section(index, outcome, len(outcomes) > 1) for index, outcome in plotted.items()),
            "</html>",
        ]
    )


def _marked(word: str, passed: bool) -> str:
    return f'<span class="{"passed" if passed else "failed"}">{word}</span>'


def _paragraphs(lines: Iterable[str]) -> str:
    return "".join(f"<p>{escape(line)}</p>" for line in lines if line)


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are HTML already."""
    head = "".join(f"<th>{title}</th>" for title in titles)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f"<table><tr>{head}</tr>{body}</table>"


def _section(index: int, outcome: Outcome, among_others: bool) -> str:
    from matplotlib.figure import Figure

    image = io.BytesIO()
    figures.draw(outcome, Figure).savefig(image, format="png", dpi=100, metadata={"Software": None})
    laws = [
        f"{check.quantity} {'is broken' if outcome.rejects(check) else 'holds in every replicate'}."
        for check in outcome.checks
        if check.statistic == CONSERVATION
    ]
    # The summary of a lone case has its note.
    text = _paragraphs([*[outcome.note, *outcome.ratios()] * among_others, *laws])
    source = f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"
    return (
        f'<section id="case-{index}"><h3>{escape(outcome.name)}</h3>{text}'
        f'<img src="{source}" alt="{escape(outcome.finding())}"></section>'
    )
