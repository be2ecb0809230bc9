"""A report's figures, and the report as one HTML file that needs nothing else."""

from collections.abc import Callable, Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING

import numpy as np

from jaxsim.results import pages
from jaxsim.validation.checks import CONSERVATION, Check
from jaxsim.validation.outcome import Outcome, severity

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_QUANTITIES = 4
_COLOURS = {"Z": "C0", "Y": "C1", "D": "C2"}

_MOST_PLOTS = 120
_LEGEND = (
    "Z scores the mean, Y the variance and D the whole distribution. A correct simulator leaves "
    "their usual ranges now and then, so the verdict comes from p-values that allow for the number "
    "of tests. A deterministic case passes if every error is within its tolerance."
)


def draw(outcome: Outcome, new_figure: Callable[..., "Figure"]) -> "Figure":
    """A figure of one case's evidence, with a row for each of its worst quantities."""
    rows: dict[str, dict[str, Check]] = {}
    laws_alone = all(check.statistic == CONSERVATION for check in outcome.checks)
    for check in sorted(outcome.checks, key=severity):
        if check.statistic != CONSERVATION or laws_alone or outcome.rejects(check):
            rows.setdefault(check.quantity, {})[check.statistic] = check
    shown = list(rows.items())[:_MOST_QUANTITIES]
    figure = new_figure(figsize=(12, 0.5 + 2.5 * len(shown)), layout="constrained")
    for index, (quantity, checks) in enumerate(shown):
        panels = _panels(checks, outcome.level)
        for place, panel in enumerate(panels):
            axes = figure.add_subplot(len(shown), len(panels), index * len(panels) + place + 1)
            axes.set_xlabel("time")
            axes.set_title(f"{quantity}: {panel(axes)}", parse_math=False, fontsize=10)
            axes.spines[["top", "right"]].set_visible(False)
    title = f"{outcome.name}: {outcome.status}"
    if len(rows) > len(shown):
        title += f" (the {len(shown)} most doubtful of {len(rows)} quantities)"
    figure.suptitle(title, parse_math=False)
    return figure


def _panels(checks: dict[str, Check], level: float) -> list[Callable[["Axes"], str]]:
    if CONSERVATION in checks:
        return [lambda axes: _scores(axes, checks, level, 0, "replicates that break it")]
    if "Z" not in checks:
        return [
            lambda axes: _values(axes, checks["error"]),
            lambda axes: _scores(axes, checks, level, 1, "error over its tolerance"),
        ]
    panels: list[Callable[[Axes], str]] = [
        lambda axes: _values(axes, checks["Z"], checks["Y"]),
        lambda axes: _percentages(axes, checks),
        lambda axes: _scores(axes, checks, level, 3, "scores"),
    ]
    if "D" in checks:
        panels.append(lambda axes: _distribution(axes, checks["D"]))
    return panels


def _values(axes: "Axes", check: Check, spread: Check | None = None) -> str:
    axes.plot(check.times, check.expected, "_-", color="0.3", linewidth=1, label="reference")
    axes.plot(check.times, check.found, ".", color="C0", label="found")
    for sign in (-1, 1) if spread else ():
        assert spread is not None
        axes.plot(check.times, check.expected + sign * spread.expected, color="0.6", linewidth=1)
        axes.plot(check.times, check.found + sign * spread.found, ".", color="C1", markersize=3)
    axes.legend(frameon=False, fontsize=8)
    return "mean ± 1 SD" if spread else "value"


def _percentages(axes: "Axes", checks: dict[str, Check]) -> str:
    axes.axhline(100, color="0.6", linewidth=1)
    for name, label in (("Z", "mean"), ("Y", "SD")):
        axes.plot(checks[name].times, checks[name].percent, ".-", color=_COLOURS[name], label=label)
        if (error := checks[name].uncertainty) is not None:
            band = checks[name].times, 100 - 2 * error, 100 + 2 * error
            axes.fill_between(
                *band, color=_COLOURS[name], alpha=0.15, label=f"± 2 SE of the {label}"
            )
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.legend(frameon=False, fontsize=8)
    return "% of the reference"


def _scores(axes: "Axes", checks: dict[str, Check], level: float, usual: float, title: str) -> str:
    axes.axhspan(-usual, usual, color="0.92")
    finite = np.concatenate([np.abs(x.scores[np.isfinite(x.scores)]) for x in checks.values()])
    edge, marked = 1.1 * finite.max(initial=max(usual, 1)), False
    for name in sorted(checks, reverse=True):
        check = checks[name]
        scores, rejected = check.scores.clip(-edge, edge), check.p_values < level
        axes.plot(
            check.times, scores, ".-", color=_COLOURS.get(name, "C0"), linewidth=0.7, label=name
        )
        if rejected.any():
            label, marked = None if marked else "rejected", True
            axes.plot(check.times[rejected], scores[rejected], "x", color="C3", label=label)
    axes.legend(frameon=False, fontsize=8, ncols=2)
    return title


def _distribution(axes: "Axes", check: Check) -> str:
    assert check.counts is not None
    found, expected = check.found.cumsum(), check.expected.cumsum()
    matters = np.flatnonzero((check.found > 0) | (check.expected > 1e-5))
    part = slice(max(matters[0] - 1, 0), matters[-1] + 2) if len(matters) else slice(None)
    axes.step(
        check.counts[part],
        expected[part],
        where="post",
        color="0.6",
        linewidth=3,
        label="reference",
    )
    axes.step(check.counts[part], found[part], where="post", color="C2", linewidth=1, label="found")
    axes.set_xlabel("value")
    axes.legend(frameon=False, fontsize=8)
    return f"share at or below, t = {check.times[check.worst]:g}"


def page(outcomes: Sequence[Outcome], summary: str, setting: Mapping[str, object]) -> str:
    """The report as one HTML page, with its figures inside it."""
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
    return pages.whole(
        "jaxsim validation report",
        f"<h1>Validation: {_marked('PASS' if passed else 'FAIL', passed)}</h1>",
        pages.paragraphs(summary.splitlines()),
        f"<h2>Cases</h2>{pages.paragraphs([_LEGEND])}",
        pages.table(("Case", "Status", "Finding"), rows),
        f"<h2>Setting</h2>{pages.table((), facts)}",
        "<h2>Evidence</h2>" if plotted else "",
        pages.paragraphs([f"{left_out:,} more cases are not plotted."] if left_out else []),
        *(_section(index, outcome, len(outcomes) > 1) for index, outcome in plotted.items()),
    )


def _marked(word: str, passed: bool) -> str:
    return f'<span class="{"passed" if passed else "failed"}">{word}</span>'


def _section(index: int, outcome: Outcome, among_others: bool) -> str:
    from matplotlib.figure import Figure

    laws = [
        f"{check.quantity} {'is broken' if outcome.rejects(check) else 'holds in every replicate'}."
        for check in outcome.checks
        if check.statistic == CONSERVATION
    ]
    # The summary of a lone case has its note.
    text = pages.paragraphs([*[outcome.note, *outcome.ratios()] * among_others, *laws])
    image = pages.image(draw(outcome, Figure), outcome.finding())
    return f'<section id="case-{index}"><h3>{escape(outcome.name)}</h3>{text}{image}</section>'
