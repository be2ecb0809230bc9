"""A fit in words."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jaxsim.fitting.estimates import Fit

_MOST_MINIMA_SHOWN = 5
_STRONG_CORRELATION = 0.95


def cautions(fit: "Fit") -> Iterator[str]:
    from scipy import stats

    outcomes, losses = fit.starts["fit.outcome"], fit.minima["fit.loss"]
    if not fit.converged:
        yield "The best start did not converge, so the errors are not reliable. Raise iterations."
    elif len(outcomes) > 1 and fit.minima["fit.starts"].iloc[0] == 1:
        yield "Only one start reached the best minimum, so a better one may exist. Raise starts."
    if rivals := int((losses[1:] < fit.deviance + fit._sample.threshold(0.95)).sum()):
        yield f"Other minima that fit about as well: {rivals}. The errors describe the best alone."
    for outcome, count in outcomes[outcomes.str.startswith("failed")].value_counts().items():
        yield f"{count} of {len(outcomes)} starts {outcome}."
    spare = len(fit.residuals) - len(fit.params)
    if spare <= 0:
        yield "There are no more measurements than free parameters."
    elif not fit.error_sizes and stats.chi2.sf(fit.chi2, spare) < 1e-4:
        yield "Chi-square is far too large: the model or the SDs are wrong, and so are the errors."
    names = list(fit.params)
    for row, first in enumerate(names):
        for second in names[row + 1 :]:
            if abs(value := fit.correlation.loc[first, second]) > _STRONG_CORRELATION:
                yield f"{first} and {second} are strongly correlated ({value:+.3f})."


def table(fit: "Fit") -> str:
    import pandas

    def remarks(name: str) -> str:
        found = {"on a bound": fit.at_bound, "poorly determined": fit.unidentified}
        return ", ".join(remark for remark, names in found.items() if name in names)

    rows = {
        name: {
            "estimate": f"{value:.5g}",
            "std. error": f"{fit.stderr[name]:.3g}",
            "": remarks(name),
        }
        for name, value in fit.params.items()
    }
    for name, size in fit.error_sizes.items():
        rows[name] = {"estimate": f"{size:.3g}", "std. error": "", "": ""}
    converged = int((fit.starts["fit.outcome"] == "converged").sum())
    measure = "loss" if fit.error_sizes else "chi-square"
    lines = [
        f"{fit._objective.design.model.name}: {measure} {fit.deviance:.3f} on {len(fit.residuals)} "
        f"points; {converged} of {len(fit.starts)} starts converged",
        pandas.DataFrame(rows).T.to_string(),
    ]
    if len(fit.minima) > 1:
        best = fit.minima.head(_MOST_MINIMA_SHOWN).rename(
            columns={"fit.loss": measure, "fit.starts": "starts"}
        )
        text = best.to_string(index=False, float_format="{:.5g}".format)
        lines += ["", f"Distinct minima, the best {len(best)} of {len(fit.minima)}:", text]
    return "\n".join(
        line.rstrip() for part in [*lines, "", *fit.notes] for line in part.split("\n")
    ).rstrip()
