"""Runs a suite of cases under one false-alarm rate."""

import os
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

from jaxsim.ensemble.arguments import DTYPES, one_of, positive_count
from jaxsim.ensemble.keys import typed_key
from jaxsim.model.errors import ModelError, SimulationError
from jaxsim.validation.builtin import builtin_cases
from jaxsim.validation.case import Case, Options
from jaxsim.validation.folders import folder_cases
from jaxsim.validation.report import FALSE_ALARM_RATE, Outcome, Report


def validate(
    folder: str | os.PathLike[str] | None = None,
    *,
    key: jax.Array,
    replicates: int = 10_000,
    precision: str = "single",
    sbml_version: str | None = None,
) -> Report:
    """Simulate models whose true moments or distributions are known, and judge the results.

    Args:
        folder: One case, or a folder of cases, in the layout of the SBML Test Suite's
            stochastic cases. By default, the built-in suite.
        key: Each case derives its own key from this and its name.
        replicates: For each case.
        precision: As for `simulate`.
        sbml_version: Such as `"l3v1"`. By default every version present is a case of its own.
    """
    # Checked here, or a bad argument would be reported as a failure of every case.
    options = Options(
        key=typed_key(key),
        replicates=positive_count(replicates, "replicates"),
        precision=one_of(precision, "precision", DTYPES),
        progress=None,
    )
    return run_cases(find_cases(folder, sbml_version), options)


def find_cases(folder: str | os.PathLike[str] | None, sbml_version: str | None) -> Sequence[Case]:
    if folder is not None:
        return folder_cases(Path(folder).expanduser(), sbml_version)
    if sbml_version is not None:
        raise ModelError("an SBML version needs a folder of cases; the built-in suite has no SBML")
    return builtin_cases()


def run_cases(
    cases: Sequence[Case], options: Options, show: Callable[[str], None] | None = None
) -> Report:
    """`show` is given each case's line as it finishes."""
    tests = sum(case.tests for case in cases)
    # Bonferroni's division holds however strongly the points of one path are correlated.
    level = FALSE_ALARM_RATE / max(tests, 1)
    width = max(len(case.name) for case in cases)
    outcomes = []
    for index, case in enumerate(cases):
        own = replace(
            options,
            # By name, so that a case that is run alone repeats what it did in the suite.
            key=jax.random.fold_in(options.key, np.uint32(zlib.crc32(os.fsencode(case.name)))),
            progress=_share(options.progress, index, len(cases)),
        )
        try:
            outcome = Outcome(case.name, level, tuple(case.run(own)))
        except ModelError as error:
            outcome = Outcome(case.name, level, error=f"refused: {error}")
        except SimulationError as error:
            outcome = Outcome(case.name, level, error=f"run failed: {error}")
        outcomes.append(outcome)
        if show:
            show(outcome.line(width))
    return Report(tuple(outcomes), options.replicates, tests)


def _share(
    progress: Callable[[float], None] | None, index: int, cases: int
) -> Callable[[float], None] | None:
    return None if progress is None else lambda done: progress((index + done) / cases)
